/* The TMA GEMM's pool of two by two, and what follows it. It is included after that level's hooks,
 * inside the namespace `squares`. */
#include "operands.cuh"

/* `terms` has a vector for each of the square's rows. `first` is the place of its first row. */
FW_INLINE void pool(const fw_arguments *a, fw_place first, bool is_live, const float *terms) {
#define PIPE_POOL(field, ...) tile->field[lane] = FW_POOLED(total);
    constexpr int phase = 0;
    const fw_place at = {first.row / FW_SQUARE_ROWS, first.column};
    fw_tile own, *const tile = &own;
    FW_ROW_LOADS(LOAD_OF_ROW)
    FW_ELEMENT_LOADS(LOAD)
    fw_map_row(phase, a, tile, at);
    EACH_LANE {
        FW_POOL total = terms[lane];
        FW_UNROLL for (int r = 1; r < FW_SQUARE_ROWS; r++) {
            total = FW_EXPAND(, FW_POOL, _merge)(total, terms[r * FW_VECTOR + lane]);
        }
        FW_ELEMENT_PIPES(PIPE_POOL)
        fw_map_element(phase, a, tile, in_lane(at, lane));
    }
    if (is_live) {
        FW_ELEMENT_STORES(STORE_VECTOR)
    }
}

#define FW_POOLS_SQUARES
#undef FW_POOL
#include "forget_hooks.h"
