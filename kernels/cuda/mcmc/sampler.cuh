/* The sampler skeleton on a GPU. */
#include "sampler.h"

extern "C" __global__ void __launch_bounds__(FW_BLOCK)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    const fw_i64 first_thread = (fw_i64)blockIdx.x * FW_BLOCK;
    run_tile(&arguments, (first_thread + threadIdx.x) / FW_LANES,
             arguments.scratch + first_thread * FW_SCRATCH_BYTES);
}
