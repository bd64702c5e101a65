/* A right factor of the GEMV. It is included inside a namespace of its own, after the hooks that
 * convert its weights if there are any, as from int8. */

FW_INLINE const void *address_of(const fw_arguments *a, int line, int k) {
    return FW_WEIGHTS + line * FW_PITCH + k;
}

#ifdef FW_PHASES
#include "operands.cuh"

/* The hooks' other operands, such as scales, are small and come from the L1 cache. */
FW_INLINE factors convert(const fw_arguments *a, int line, int k, weights held) {
#define UNPACK(field, type)                                   \
    fw_stored_##type weight;                                  \
    const int byte = lane * (int)sizeof weight;               \
    const fw_u32 bits = held.words[byte / 4] >> byte % 4 * 8; \
    memcpy(&weight, &bits, sizeof weight);                    \
    tile->field[lane] = fw_widen_##type(weight);
#define CAST(field, ...) tile->field[lane] = float_of_int8(held.words[lane / 4], lane % 4);
    constexpr int phase = 0;
    const bool exists = FILLS_STEPS || k < FW_K;
    const fw_place at = {(fw_index)line, (fw_index)(exists ? k : 0)};
    fw_tile values, *tile = &values;
    FW_ROW_LOADS(LOAD_OF_ROW)
    FW_ELEMENT_LOADS(LOAD)
    fw_map_row(phase, a, tile, at);
    EACH_LANE {
        FW_SOURCE(UNPACK)
#ifdef FW_ELEMENT_PIPES
        FW_ELEMENT_PIPES(CAST)
#endif
        fw_map_element(phase, a, tile, in_lane(at, lane));
    }
    return exists ? pack<FW_VECTOR>(tile->out0) : factors{};
}
#else
FW_INLINE factors convert(const fw_arguments *a, int line, int k, weights held) {
    return held;
}
#endif

#undef FW_WEIGHTS
#undef FW_PITCH
#undef FW_SOURCE
#include "forget_hooks.h"
