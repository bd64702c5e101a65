/* Pointwise work on a product's operand, as a kernel loads it. It is included after that work's
 * hooks, inside the namespace `mapping`. */
#include "operands.cuh"

FW_INLINE void prefetch_channels(const fw_arguments *a, fw_index channel) {
#define PREFETCH_CHANNEL(phase, field, type, buffer, is_vector) \
    asm volatile("prefetch.global.L1 [%0];" ::"l"(a->buffer + offset_of_##field(a, {0, channel})));
    FW_SHARED_LOADS(PREFETCH_CHANNEL)
}

/* What all positions have in common. The compiler also works on that once for all. */
FW_INLINE void load_channels(const fw_arguments *a, fw_index channel, fw_tile *tile) {
    constexpr int phase = 0;
    const fw_place at = {0, channel};
    FW_SHARED_LOADS(LOAD)
}

/* The results are yet to be rounded to the operand's dtype. */
FW_INLINE void map(const fw_arguments *a, fw_tile *tile, fw_place at, float *values) {
#define PIPE_OPERAND(field, ...) tile->field[lane] = values[lane];
    constexpr int phase = 0;
    FW_ROW_LOADS(LOAD_OF_ROW)
    FW_UNSHARED_LOADS(LOAD)
    fw_map_row(phase, a, tile, at);
    EACH_LANE {
        FW_ELEMENT_PIPES(PIPE_OPERAND)
        fw_map_element(phase, a, tile, in_lane(at, lane));
        values[lane] = tile->out0[lane];
    }
}

#undef EACH_LANE
#undef LOAD
#undef LOAD_OF_ROW
#undef FW_VECTOR
#undef FW_TILE_ROWS
#include "forget_hooks.h"
