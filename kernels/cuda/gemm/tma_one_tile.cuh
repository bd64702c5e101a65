/* The TMA GEMM's form for a small result, where latency counts. A block takes one tile, or one of
 * FW_SPLITS runs of its K. FW_FINISHERS threads run the epilogue, and load its operands while they
 * wait. One more warp loads the stages.
 *
 * The blocks that share a tile take its rows in turn, and send each other their sums for those. */

#if FW_IS_EXACT
#include "tma_exact.cuh"
#endif

#define OWN_ROWS TILES_IN(FW_LEFT_LINES, FW_SPLITS)
#define PART_OFFSET (FW_STAGES * STAGE_BYTES)
#define THREADS_IN_A_BLOCK (MULTIPLYING_THREADS + FW_FINISHERS + WARP)

/* Every thread comes here once. After it, the part is written. */
FW_INLINE void sync_part(bool has_written) {
    if (FW_SPLITS == 1)
        asm volatile("bar.sync 1, %0;" ::"n"(THREADS_IN_A_BLOCK) : "memory");
    else if (has_written)
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

FW_INLINE void send_sums(fw_u32 part_address, int split, const float *sums) {
    FW_UNROLL for (int half = 0; half < 2; half++) {
        const int row = THREAD / WARP * 16 + half * 8 + THREAD % WARP / 4;
        const fw_u32 theirs = address_in_block(part_address, row % FW_SPLITS);
        if (row >= FW_LEFT_LINES)
            return;
        FW_UNROLL for (int column = 0; column < FW_TILE_N; column += 8) {
            const float *pair = sums + column / 2 + half * 2;
            const int offset = handed_offset(split * OWN_ROWS + row / FW_SPLITS,
                                             column + THREAD % 4 * 2, FW_TILE_N);
            if (FW_SPLITS > 1)
                asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(theirs + offset),
                             "f"(pair[0]), "f"(pair[1]));
            else
                asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(part_address + offset),
                             "f"(pair[0]), "f"(pair[1]));
        }
    }
}

extern "C" __global__ void __cluster_dims__(FW_SPLITS, 1, 1)
    __launch_bounds__(THREADS_IN_A_BLOCK, FW_RESIDENT_BLOCKS)
        FW_KERNEL(const __grid_constant__ fw_arguments arguments,
                  const __grid_constant__ tensor_maps maps) {
    extern __shared__ __attribute__((aligned(SWIZZLE_ATOM))) char shared[];
    const fw_arguments *a = &arguments;
    ring at = {shared, (fw_u32)__cvta_generic_to_shared(shared), 0, 0};
    const int warp = __shfl_sync(~0U, THREAD / WARP, 0, WARP),
              split = (int)(blockIdx.x % FW_SPLITS);
    const bool loads = warp == THREADS_IN_A_BLOCK / WARP - 1;
    const job own = job_of(a, blockIdx.x / FW_SPLITS);
    const int steps = steps_of(a, own);
    const int first = split * steps / FW_SPLITS, end = (split + 1) * steps / FW_SPLITS;
    if (THREAD < FW_STAGES)
        init_stage({at.start, at.address, threadIdx.x, 0});
    if (loads && is_elected())
        prepare_loads(maps.items, own, first, end);
    __syncwarp();
    publish_barriers(FW_SPLITS);
    await_previous_kernel();
    if (warp < MULTIPLYING_THREADS / WARP) {
        float sums[ACCUMULATORS];
#if FW_IS_EXACT
        multiply_split_steps(at, end - first, sums);
        redo_unbounded(a, own, first, end, sums);
#else
        prefetch_channels(a, first, end - first);
        multiply_steps(a, own, &at, warp / 4, first, end - first, sums);
        drop_stray_terms(a, own, first, end, sums);
#endif
        send_sums(at.address + PART_OFFSET, split, sums);
        __syncwarp();
        sync_part(true);
    } else if (!loads) {
#if FW_IS_EXACT
        split_steps(at, end - first, THREAD - MULTIPLYING_THREADS);
#endif
        finish(
            a, own, part<OWN_ROWS, FW_TILE_N, FW_FINISHERS>{shared + PART_OFFSET, 0},
            THREAD - MULTIPLYING_THREADS, [&](int row) { return row * FW_SPLITS + split; },
            [] { sync_part(false); });
    } else {
        if (is_elected())
            load_steps(maps.items, own, first, end, &at);
        __syncwarp();
        sync_part(false);
    }
}
