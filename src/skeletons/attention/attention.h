/* What attention's skeletons for a GPU and a CPU share. */
#ifndef FW_SKELETONS_ATTENTION_ATTENTION_H
#define FW_SKELETONS_ATTENTION_ATTENTION_H

#include "lower/attention.h"
#include "skeletons/attention/logits.h"

/* A kernel that is being built. */
typedef struct fw_attention {
    const fw_offer *offer;
    const fw_node *node;
    fw_attention_shape shape;
    fw_laid_matrices operands[FW_LOGSUMEXPS]; /* by their places; the logits have none */
    fw_logits logits;
    fw_kernel kernel;
    fw_text source;
    const fw_home *homes;
} fw_attention;

/* With `by_keys`, the hooks' rows are keys. */
fw_attention fw_start_attention(fw_arena *arena, const fw_offer *offer, const fw_lowering *lowering,
                                bool by_keys);
/* The preamble, and the sizes and settings that both kernels know. */
void fw_define_attention(fw_attention *in);
/* The functions that find each matrix of the operands and the results. */
void fw_emit_matrices(fw_attention *in, int64_t result_sharing);

fw_match fw_match_attention(const fw_offer *offer);
/* Only one skeleton matches on any device. */
double fw_cost_of_attention(const fw_offer *offer);

#endif
