/* Scalar expressions and index arithmetic as source text, the same for CUDA and for C.
 *
 * The text may name the kernel's arguments `a` and a place `at` (kernels/common/place.h). */
#ifndef FW_EMIT_EXPRESSION_H
#define FW_EMIT_EXPRESSION_H

#include "lower/program.h"
#include "lower/stride.h"

/* Lanes count up from a place along one variable, and never cross a multiple of `period`. */
typedef struct fw_lanes {
    int variable;
    int64_t period; /* 0: they may cross anything */
    fw_alignment *alignment;
} fw_lanes;

/* The index's stride over the lanes. Returns false if it has no single one. */
bool fw_lane_stride(const fw_program *program, const fw_lanes *lanes, int index, fw_stride *stride);

/* `type` is the C type to compute in. */
const char *fw_emit_size(fw_arena *arena, fw_size size, const char *type);
const char *fw_emit_index(fw_arena *arena, const fw_program *program, const fw_lanes *lanes,
                          int index);
/* With no lanes. */
const char *fw_emit_plain_index(fw_arena *arena, const fw_indexes *indexes, int index);
/* The index as a 64-bit offset without its guards, whose tests it appends to `test`, each after an
 * `&`. Indexes that differ by a constant then share an address. NULL if that does not apply. */
const char *fw_emit_unguarded(fw_arena *arena, const fw_indexes *indexes, int index, fw_text *test);
const char *fw_emit_constant(fw_arena *arena, const fw_value *constant);
/* A pointwise op of the given operands, each a name or in parentheses. The last is of `dtype`. */
const char *fw_emit_apply(fw_arena *arena, const fw_value *value, fw_dtype dtype,
                          const char *const *operands);

#endif
