/* The sampler skeleton on a GPU. */
#include "sampler.h"

extern "C" __global__ void __launch_bounds__(FW_BLOCK, FW_HAS_TEAM)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    extern __shared__ double on_chip[];
    char *trees = arguments.scratch + (fw_i64)blockIdx.x * FW_TILE_BYTES;
    run_tile(&arguments, ((fw_i64)blockIdx.x * FW_BLOCK + threadIdx.x) / FW_LANES, trees,
             FW_IS_ON_CHIP ? (char *)on_chip : trees + FW_TREE_BYTES);
}
