/* A product's bias in the TMA GEMM. It is included inside a namespace of its own, after the hooks
 * that add the bias if there is one. Adding -0 changes no value. */
FW_INLINE float at_column(const fw_arguments *a, int column) {
#ifdef FW_PHASES
    fw_tile0 tile;
    const fw_place at = {0, (fw_index)min(column, FW_N - 1)};
    tile.piped[0] = -0.F;
    fw_map_row0(0, a, &tile, at);
    fw_map_element0(0, a, &tile, at);
    return tile.out0[0];
#else
    return -0.F;
#endif
}

#include "forget_hooks.h"
