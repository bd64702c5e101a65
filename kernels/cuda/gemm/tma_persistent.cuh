/* The TMA GEMM's persistent form. Two warpgroups multiply, FW_FINISHERS threads run epilogues, and
 * one more warp loads.
 *
 * Shared memory has room for one part of a tile. If a whole tile would leave too few stages, it is
 * handed over in several passes. A block's last tile has nothing
 * to overlap, so the multiplying warpgroups lay it in the stages, and finish it themselves. */

#define PART_ROWS (FW_TILE_M / FW_ROW_PASSES)
#define PART_COLUMNS (FW_TILE_N / FW_COLUMN_PASSES)
#define PART_BYTES (PART_ROWS * PART_COLUMNS * (int)sizeof(handed))
#define PASSES (FW_ROW_PASSES * FW_COLUMN_PASSES)
#define PART_OFFSET (FW_STAGES * STAGE_BYTES)
#define BIAS_OFFSET (PART_OFFSET + PART_BYTES)

#define ITEMS (FW_MATRICES * PANELS_M * PANELS_N)
#define FIRST_ITEM (blockIdx.x / MULTICAST_BLOCKS)
#define CLUSTERS (gridDim.x / MULTICAST_BLOCKS)

/* A part is free when the last one has been finished and the tile's bias is in place. */
FW_INLINE fw_u32 written_barrier(ring at) {
    return at.address + FW_BARRIERS_OFFSET + STAGE_BARRIER_BYTES * FW_STAGES;
}

FW_INLINE fw_u32 free_barrier(ring at) {
    return written_barrier(at) + 8;
}

FW_INLINE float *bias_of(ring at) {
    return (float *)(at.start + BIAS_OFFSET);
}

FW_INLINE void sync_multiplying_groups(void) {
    asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLYING_THREADS) : "memory");
}

FW_INLINE void multiply_tiles(const fw_arguments *a, ring at, int warp) {
    const int group = warp / 4, halves = 2 / FW_ROW_PASSES;
    float sums[ACCUMULATORS];
    fw_u32 item = FIRST_ITEM, parity = 0;
    prefetch_channels(a, 0, K_STEPS);
    FW_ROLLED for (;; item += CLUSTERS) {
        const int steps = steps_of(a, job_of(a, item));
        multiply_steps(a, job_of(a, item), &at, group, 0, steps, sums);
        drop_stray_terms(a, job_of(a, item), 0, steps, sums);
        if (item + CLUSTERS >= ITEMS)
            break;
        FW_UNROLL for (int pass = 0; pass < PASSES; pass++, parity ^= 1) {
            barrier_wait(free_barrier(at), parity);
            write_handed({at.address + PART_OFFSET, PART_COLUMNS,
                          pass / FW_ROW_PASSES * PART_COLUMNS, pass % FW_ROW_PASSES, halves,
                          warp * 8 * halves},
                         sums, bias_of(at));
            barrier_arrive(written_barrier(at));
        }
    }
    if (FW_ADDS_BIAS)
        barrier_wait(free_barrier(at), parity);
    sync_multiplying_groups();
    write_handed({at.address, FW_TILE_N, 0, 0, 2, warp * 16}, sums, bias_of(at));
    finish(
        a, job_of(a, item), part<FW_TILE_M, FW_TILE_N, MULTIPLYING_THREADS>{at.start, 0}, THREAD,
        [](int row) { return row; }, [] { sync_multiplying_groups(); });
}

#define EACH_BIAS_COLUMN                                                      \
    FW_UNROLL for (int column = thread, i = 0; FW_ADDS_BIAS && i < FW_TILE_N; \
                   i += FW_FINISHERS, column += FW_FINISHERS)

FW_INLINE void prefetch_for_epilogue(const fw_arguments *a, job own, int thread) {
#define PREFETCH_FOR(number, columns)                                    \
    if (own.product == (number)) {                                       \
        product##number::prefetch_operands(a, own, thread);              \
        EACH_BIAS_COLUMN product##number::prefetch_bias(a, own, column); \
    }
    FW_PRODUCTS(PREFETCH_FOR)
}

FW_INLINE void lay_out_bias(const fw_arguments *a, job own, int thread, float *bias) {
    EACH_BIAS_COLUMN {
#define COPY_BIAS(number, columns)                     \
    if (own.product == (number) && column < FW_TILE_N) \
        bias[column] = product##number::bias_at(a, own, column);
        FW_PRODUCTS(COPY_BIAS)
    }
}

FW_INLINE void finish_tiles(const fw_arguments *a, ring at) {
    const int thread = THREAD - MULTIPLYING_THREADS;
    job own = job_of(a, FIRST_ITEM);
    prefetch_for_epilogue(a, own, thread);
    lay_out_bias(a, own, thread, bias_of(at));
    barrier_arrive(free_barrier(at));
    fw_u32 parity = 0;
    FW_ROLLED for (fw_u32 item = FIRST_ITEM + CLUSTERS; item < ITEMS; item += CLUSTERS) {
        const job next = job_of(a, item);
        prefetch_for_epilogue(a, next, thread);
        FW_ROLLED for (int pass = 0; pass < PASSES; pass++, parity ^= 1) {
            const part<PART_ROWS, PART_COLUMNS, FW_FINISHERS> from = {
                at.start + PART_OFFSET, pass / FW_ROW_PASSES * PART_COLUMNS};
            finish(
                a, own, from, thread,
                [&](int row) {
                    return FW_ROW_PASSES > 1 ? row + (row & ~7) + pass % FW_ROW_PASSES * 8 : row;
                },
                [&] { barrier_wait(written_barrier(at), parity); });
            if (pass == PASSES - 1)
                lay_out_bias(a, next, thread, bias_of(at));
            barrier_arrive(free_barrier(at));
        }
        own = next;
    }
}

FW_INLINE void load_tiles(const fw_arguments *a, const fw_encoded_map *maps, ring at) {
    const job first = job_of(a, FIRST_ITEM);
    prepare_loads(maps, first, 0, steps_of(a, first));
    await_previous_kernel();
    FW_ROLLED for (fw_u32 item = FIRST_ITEM; item < ITEMS; item += CLUSTERS) {
        const job own = job_of(a, item);
        load_steps(maps, own, 0, steps_of(a, own), &at);
    }
    await_last_readers(at);
}

extern "C" __global__ void __cluster_dims__(MULTICAST_BLOCKS, 1, 1)
    __launch_bounds__(MULTIPLYING_THREADS + FW_FINISHERS + WARP, 1)
        FW_KERNEL(const __grid_constant__ fw_arguments arguments,
                  const __grid_constant__ tensor_maps maps) {
    extern __shared__ __attribute__((aligned(SWIZZLE_ATOM))) char shared[];
    const ring first = {shared, (fw_u32)__cvta_generic_to_shared(shared), 0, 0};
    if (THREAD < FW_STAGES)
        init_stage({first.start, first.address, threadIdx.x, 0});
    if (THREAD == 0) {
        barrier_init(written_barrier(first), MULTIPLYING_THREADS);
        barrier_init(free_barrier(first), FW_FINISHERS);
    }
    publish_barriers(MULTICAST_BLOCKS);
    const int warp = __shfl_sync(~0U, THREAD / WARP, 0, WARP);
    if (warp < MULTIPLYING_THREADS / WARP) {
        await_previous_kernel();
        multiply_tiles(&arguments, first, warp);
    } else if (warp < (MULTIPLYING_THREADS + FW_FINISHERS) / WARP) {
        await_previous_kernel();
        finish_tiles(&arguments, first);
    } else if (is_elected()) {
        load_tiles(&arguments, maps.items, first);
    }
}
