/* A loop on any GPU. A block takes one sample through all the steps, with a thread for each unit,
 * and reads the weights through the caches. A thread cannot get two steps ahead of another, so two
 * buffers are enough. */
#include "loop_body.h"

enum {
    DEPTH = FW_MIXED_STATES * FW_WIDTH,
    /* The longest sum that is made one term after another. */
    RUN = 32
};

FW_INLINE void multiply(const fw_arguments *a, int unit, const float *states, float *products) {
    FW_EACH(gate, FW_GATES) products[gate] = 0;
    FW_ROLLED for (int first = 0; first < DEPTH; first += RUN) {
        float sums[FW_GATES] = {};
        _Pragma("unroll 8") for (int k = first; k < min(first + RUN, (int)DEPTH); k++)
            FW_EACH(gate, FW_GATES) sums[gate] =
                fmaf(weight_of(a, k / FW_WIDTH, k % FW_WIDTH, gate, unit), states[k], sums[gate]);
        FW_EACH(gate, FW_GATES) products[gate] += sums[gate];
    }
}

extern "C" __global__ void __launch_bounds__(FW_WIDTH)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    await_kernels_ahead();
    __shared__ float mixed[2][DEPTH];
    const fw_arguments *a = &arguments;
    const int unit = (int)threadIdx.x;
    fw_place at = {(fw_index)blockIdx.x, (fw_index)unit};
    float carried[FW_GATES + FW_STATES];
    FW_EACH(state, FW_STATES)
    carried[FW_GATES + state] = starts_of(a, at.row)[state * FW_WIDTH + unit];
    FW_ROLLED for (fw_index turn = 0; turn < FW_STEPS; turn++) {
        at.matrix = step_in_turn(a, turn);
        const operands loaded = load_operands(a, at);
        FW_EACH(state, FW_MIXED_STATES)
        mixed[turn % 2][state * FW_WIDTH + unit] = carried[FW_GATES + state];
        __syncthreads();
        multiply(a, unit, mixed[turn % 2], carried);
        take_step(a, at, loaded, carried);
        FW_EACH(state, FW_STATES)
        results_of(a, at.matrix, at.row)[state * FW_WIDTH + unit] = carried[FW_GATES + state];
    }
}
