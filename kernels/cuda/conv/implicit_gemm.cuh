/* The implicit-GEMM skeleton: a float32 convolution on Hopper's tensor cores, and a pointwise
 * epilogue.
 *
 * A tile is 64 output channels by a box of positions. The patch of input under it is staged with
 * its rows end to end and four channels in each slot, so every tap's operand is the same patch from
 * another slot on; the columns between rows are computed and dropped. A transposed convolution has
 * a set of sums for each residue of the last axis, so that it stores whole lines.
 *
 * The first launch packs the weights. In the second, two warpgroups stage patches into a ring, one
 * multiplies and leaves each tile's sums in shared memory, and two do the epilogue. Operands are
 * rounded to TF32, or with FW_PARTS of 2 are split so as to keep float32's accuracy. */
#include "hopper.cuh"
#include "patch_layout.cuh"

#include "patch_epilogue.cuh"
#include "patch_staging.cuh"

#define ACCUMULATORS (FW_PIECES * FW_PRODUCT_COLUMNS / 2)
#define ALL_ACCUMULATORS (FW_RESIDUES * ACCUMULATORS)
#define EACH_SUM FW_UNROLL for (int i = 0; i < ALL_ACCUMULATORS; i++)

/* 64 channels by FW_PRODUCT_COLUMNS slots by 8 deep, with sums as in hopper.cuh. */
FW_INLINE void add_product(float *sums, fw_u64 weights, fw_u64 patch, int adds) {
#define SUM(i) "+f"(sums[i])
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " FW_ADDS_NAME ", 0; "
                 "wgmma.mma_async.sync.aligned." FW_PRODUCT_SHAPE ".f32.tf32.tf32 " FW_OPERAND_NAMES
                 ", adds, 1, 1; }"
                 : FW_EACH_SUM(SUM)
                 : "l"(weights), "l"(patch), "r"(adds));
}

/* Keeps the compiler from moving a use of the sums past this place. */
FW_INLINE void pin(float *sums) {
    EACH_SUM {
        asm volatile("" : "+f"(sums[i])::"memory");
    }
}

/* With `restarts`, each residue's first product replaces its sums. */
FW_INLINE void add_taps(float *sums, ring at, step_place step, int weight_part, int patch_part,
                        bool restarts) {
    const patch_axis high = axis_of(HIGH), wide = axis_of(WIDE);
    const fw_u32 stage = at.address + stage_offset(at);
    FW_UNROLL for (int row = 0; row < FW_STEP_ROWS; row++) {
        if (row > 0 && row >= rows_of(step))
            break;
        const int y =
            FW_STEP_ROWS == 1
                ? 0
                : (offset_of_tap(HIGH, step.high + row * high.period) - high.lowest) / high.gap;
        const fw_u64 weights = matrix_descriptor(
            (FW_KEPT_WEIGHT_BYTES ? at.address + weight_row(step, row) * ROW_BYTES
                                  : stage + FW_PARTS * PART_BYTES + row * ROW_BYTES) +
                weight_part * TAP_BYTES,
            TAP_BYTES / 2, 8 * QUAD_BYTES);
        const fw_u64 patch =
            matrix_descriptor(stage + patch_part * PART_BYTES + slot_of(y, 0) * QUAD_BYTES,
                              FW_SLOTS * QUAD_BYTES, 8 * QUAD_BYTES);
        FW_UNROLL for (int tap = 0; tap < wide.taps; tap++) {
            const int slot = slot_of(0, (offset_of_tap(WIDE, tap) - wide.lowest) / wide.gap);
            FW_UNROLL for (int i = 0; i < GROUPS * FW_PIECES; i++) {
                const int group = i / FW_PIECES, column = i % FW_PIECES * FW_PRODUCT_COLUMNS;
                add_product(sums + residue_of(WIDE, tap) * ACCUMULATORS + column / 2,
                            weights + (tap * GROUPS + group) * FW_PARTS * (TAP_BYTES / QUAD_BYTES),
                            patch + 2 * group * FW_SLOTS + slot + column,
                            !restarts || row > 0 || tap >= wide.period || group > 0);
            }
        }
    }
}

/* The cores round each sum towards zero, so the small products go first. */
FW_INLINE void start_products(float *sums, ring at, step_place step) {
    barrier_wait(full_barrier(at), at.parity);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    if (FW_PARTS > 1) {
        add_taps(sums, at, step, 1, 0, FW_FLUSHES);
        add_taps(sums, at, step, 0, 1, false);
    }
    add_taps(sums, at, step, 0, 0, false);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

FW_INLINE void release(fw_u32 barrier) {
    if (barrier && threadIdx.x % WARP == 0)
        barrier_arrive(barrier);
}

/* With FW_FLUSHES, each step's sums are added to the totals with a proper rounding. */
FW_INLINE void multiply_tile(tile_place own, ring *at, float *totals) {
    float sums[ALL_ACCUMULATORS];
    EACH_SUM {
        totals[i] = sums[i] = 0;
    }
    fw_u32 in_use = 0;
    step_place step;
    pin(FW_FLUSHES ? sums : totals);
    EACH_STEP(own, step) {
        start_products(FW_FLUSHES ? sums : totals, *at, step);
        if (FW_FLUSHES) {
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            pin(sums);
            release(empty_barrier(*at));
            EACH_SUM {
                totals[i] += sums[i];
            }
            pin(sums);
        } else {
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            release(in_use);
            in_use = empty_barrier(*at);
        }
        advance(at);
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(totals);
    release(in_use);
}

/* A channel's sums lie in the order of their positions: the residues of each slot together. */
FW_INLINE void leave_sums(ring at, const float *totals) {
    enum { run = FW_RESIDUES % 2 ? 2 : 4 };
    typedef FW_VECTOR_OF(f32, run) vector;
    float *first = (float *)(at.start + SUMS_OFFSET) +
                   (threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4) * FW_SUMS_PITCH +
                   threadIdx.x % 4 * 2 * FW_RESIDUES;
    FW_UNROLL for (int pair = 0; pair < ACCUMULATORS; pair += 2) {
        float *place = first + pair / 2 % 2 * 8 * FW_SUMS_PITCH + pair / 4 * 8 * FW_RESIDUES;
        FW_UNROLL for (int column = 0; column < 2 * FW_RESIDUES; column += run) {
            vector values;
            FW_UNROLL for (int i = column; i < column + run; i++) {
                values.lanes[i - column] =
                    totals[i % FW_RESIDUES * ACCUMULATORS + pair + i / FW_RESIDUES];
            }
            *(vector *)(place + column) = values;
        }
    }
}

FW_INLINE void multiply_tiles(const fw_arguments *a, ring at) {
    if (FW_KEPT_WEIGHT_BYTES)
        barrier_wait(barrier_at(at, WEIGHTS_KEPT), 0);
    fw_u32 parity = 0;
    EACH_TILE {
        float totals[ALL_ACCUMULATORS];
        multiply_tile(tile_of(item, turn), &at, totals);
        barrier_wait(barrier_at(at, SUMS_TAKEN), parity ^= 1);
        leave_sums(at, totals);
        barrier_arrive(barrier_at(at, SUMS_READY));
    }
}

extern "C" __global__ void __launch_bounds__(FW_BLOCK, 1) FW_KERNEL(fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    if (a->launch == 0) {
        pack_weights(a);
        return;
    }
    extern __shared__ quad shared[];
    const ring first = {(char *)shared, (fw_u32)__cvta_generic_to_shared(shared), 0, 0};
    if (threadIdx.x == 0) {
        FW_UNROLL for (int stage = 0; stage < FW_STAGES; stage++) {
            barrier_init(barrier_at(first, stage), WARPGROUP + !FW_KEPT_WEIGHT_BYTES);
            barrier_init(barrier_at(first, FW_STAGES + stage), WARPGROUP / WARP);
        }
        barrier_init(barrier_at(first, SUMS_READY), WARPGROUP);
        barrier_init(barrier_at(first, SUMS_TAKEN), EPILOGUE_WARPS * WARP);
        barrier_init(barrier_at(first, WEIGHTS_KEPT), 1);
        publish_to_tensor_cores();
    }
    __syncthreads();
    const fw_u32 warpgroup = __shfl_sync(~0U, threadIdx.x / WARPGROUP, 0, WARP);
    if (warpgroup == 0) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
        multiply_tiles(a, first);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
        if (warpgroup <= STAGING_WARPGROUPS)
            stage_steps(a, first, warpgroup - 1);
        else
            run_epilogues(a, first);
    }
}
