/* The map-and-reduce kernel where it also sums some of its values over all the rows.
 *
 * A block takes FW_TURNS sets of rows in turn, and each thread keeps the sums of its own columns.
 * Each of FW_COLUMN_SUMS counts as a run of statistics.cuh, in which each block has a line. */

#define LINES ((fw_u32)((FW_ROWS + SLOTS * FW_TURNS - 1) / (SLOTS * FW_TURNS)))

FW_INLINE fw_u32 first_line(const fw_arguments *a, fw_u32 run) {
    return run * LINES;
}

FW_INLINE fw_u32 end_line(const fw_arguments *a, fw_u32 run) {
    return first_line(a, run + 1);
}

#define terms_in(a, run, line) 0
#include "statistics.cuh"

FW_INLINE void add_terms(int phase, const fw_tile *tile, float (*sums)[FW_CHUNK]) {
#define ADD_TERMS(at_phase, run, field)                                   \
    FW_UNROLL for (int e = 0; phase == (at_phase) && e < FW_CHUNK; e++) { \
        sums[run][e] += tile->field[e];                                   \
    }
    FW_COLUMN_SUMS(ADD_TERMS)
}

/* Adds up the sums of the threads that have the same columns. */
FW_INLINE void save_sums(const fw_arguments *a, fw_u32 run, const float *sums) {
    __shared__ float of_slots[SLOTS][CHUNK_COLUMNS];
    __syncthreads();
    EACH_STEP EACH_LANE(FW_VECTOR) {
        const fw_u32 vector = step * FW_LANES + threadIdx.x % FW_LANES;
        of_slots[threadIdx.x / FW_LANES][vector * FW_VECTOR + lane] = sums[step * FW_VECTOR + lane];
    }
    __syncthreads();
    FW_ROLLED for (fw_u32 column = threadIdx.x; column < FW_COLUMNS; column += FW_BLOCK) {
        running total = {};
        FW_UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            add_term(&total, of_slots[slot][column]);
        }
        save_statistic(a, first_line(a, run) + blockIdx.x, column, total, 0);
    }
}

extern "C" __global__ void __launch_bounds__(FW_BLOCK, FW_RESIDENT_BLOCKS)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    float sums[FW_RUNS][FW_CHUNK] = {};
    FW_ROLLED for (fw_u32 turn = 0; turn < FW_TURNS; turn++) {
        const worker self = worker_in(a, turn * gridDim.x + blockIdx.x);
        fw_tile tile;
#define RUN_AND_ADD(phase)                                 \
    if (run_phase(phase, a, &tile, &self) && self.live[0]) \
        add_terms(phase, &tile, sums);
        FW_PHASES(RUN_AND_ADD)
    }
    FW_UNROLL for (fw_u32 run = 0; run < FW_RUNS; run++) {
        save_sums(a, run, sums[run]);
    }
}

extern "C" __global__ void __launch_bounds__(FW_MERGING_THREADS)
    fw_merge_statistics(const __grid_constant__ fw_arguments arguments) {
    merge_statistics(&arguments);
}
