/* A product's bias in the TMA GEMM. It is included inside a namespace of its own, after the hooks
 * that add the bias if there is one. */
#ifdef FW_PHASES
FW_INLINE fw_place place_of(int column) {
    return {0, (fw_index)min(column, FW_N - 1)};
}

FW_INLINE void prefetch(const fw_arguments *a, int column) {
#define PREFETCH_BIAS(phase, field, type, buffer, is_vector) \
    asm volatile(                                            \
        "prefetch.global.L1 [%0];" ::"l"(a->buffer + offset_of_##field(a, place_of(column))));
    FW_ELEMENT_LOADS(PREFETCH_BIAS)
}

/* Adding -0 changes no value. */
FW_INLINE float at_column(const fw_arguments *a, int column) {
    fw_tile tile;
#define LOAD_BIAS(phase, field, type, buffer, is_vector) \
    tile.field[0] = fw_widen_##type(a->buffer[offset_of_##field(a, place_of(column))]);
#define PIPE_NOTHING(field, is_partners, is_vector) tile.field[0] = -0.F;
    FW_ROW_LOADS(LOAD_BIAS)
    FW_ELEMENT_LOADS(LOAD_BIAS)
    FW_ELEMENT_PIPES(PIPE_NOTHING)
    fw_map_row(0, a, &tile, place_of(column));
    fw_map_element(0, a, &tile, place_of(column));
    return tile.out0[0];
}
#else
FW_INLINE void prefetch(const fw_arguments *a, int column) {}

FW_INLINE float at_column(const fw_arguments *a, int column) {
    return -0.F;
}
#endif

#include "forget_hooks.h"
