/* The factors that the TMA GEMM computes itself where it has few rows: a left one such as a norm's
 * result, and a right one that is converted from weights of another dtype. */
#ifndef FW_SKELETONS_GEMM_PROLOGUES_H
#define FW_SKELETONS_GEMM_PROLOGUES_H

#include "skeletons/gemm/tma_gemm.h"

/* Of a thread, in the left factor. */
enum { FW_PROLOGUE_VECTOR = 8 };

bool fw_computes_factor(const fw_offer *offer, int side);
/* Whether the right factor looks like one, before its program is known. */
bool fw_may_convert_weights(const fw_offer *offer);

/* NULL if the product has no such prologue. */
fw_program *fw_lower_prologue(fw_arena *arena, const fw_lowering *lowering, const fw_group *product,
                              int side);
/* In a namespace of that name. */
void fw_emit_prologue(fw_text *source, const char *name, const fw_program *program, int side,
                      const fw_parameters *parameters, fw_alignment *alignment);
/* These two are of the weights that a right factor is made from: an element, or 0 for NULL; and
 * their map, but for its box. */
int fw_weight_bytes(const fw_program *program);
fw_tensor_map fw_map_of_weights(const fw_program *program, const fw_parameters *parameters);

#endif
