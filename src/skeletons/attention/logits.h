/* What attention's hook does to the scores: where it masks them, and where it only scales them. */
#ifndef FW_SKELETONS_ATTENTION_LOGITS_H
#define FW_SKELETONS_ATTENTION_LOGITS_H

#include "skeletons/skeleton.h"

typedef struct fw_logits {
    fw_program *hook;
    bool reads_scores;
    /* Conditions on the results of `mask` in a tile, as source text; NULL for one that never holds.
     * Under the first a score has no weight, and under the second the hook multiplies it by
     * `scale`, which is positive. */
    const char *is_masked, *is_plain;
    double scale;
    bool is_faint;    /* a masked logit may be finite, and so has weight in a row with no others */
    fw_program *mask; /* NULL if neither condition needs it */
    /* What the mask depends on. So many matrices in a row have the same one. */
    bool uses_row, uses_column, loads_elements;
    fw_size sharing;
} fw_logits;

/* With `by_keys`, the programs' rows are keys and their columns queries. */
fw_logits fw_study_logits(fw_arena *arena, const fw_lowering *lowering, const fw_node *attention,
                          bool by_keys);

#endif
