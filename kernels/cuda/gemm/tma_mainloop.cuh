/* The TMA GEMM's main loop. One thread has TMA fill a ring of stages, straight from where the
 * operands lie, and each multiplying warpgroup takes 64 rows of every stage.
 *
 * A stage has a step of K: 128 bytes of FW_LEFT_LINES rows, and of FW_TILE_N columns. If those are
 * fewer than 64 rows, the tensor cores read on into other memory, for results that are dropped.
 * In a cluster of two that multicasts, each block loads half of the operand that they share. */
#include "wgmma.cuh"

#define TILE_K (FW_BOX_LINE_BYTES / (int)sizeof(FW_EXPAND(fw_stored_, FW_FACTOR, )))
#define K_STEPS ((FW_K + TILE_K - 1) / TILE_K)
#define PRODUCTS_IN_A_STEP 4
#define LEFT_BYTES (FW_LEFT_LINES * FW_BOX_LINE_BYTES)
#define LOADED_BYTES (LEFT_BYTES + FW_TILE_N * FW_BOX_LINE_BYTES)
#define STAGE_BYTES (LOADED_BYTES << FW_IS_EXACT)
#define STAGE_BARRIER_BYTES 24
#define TRANSPOSED_BOX_BYTES (TILE_K * FW_BOX_LINE_BYTES)
#define MULTICAST_BLOCKS (FW_CLUSTER_M * FW_CLUSTER_N)
/* Of the right operand, which a block asks of the L2 cache before the kernel ahead has ended. */
#define PREFETCHED_BYTES (128 << 10)

#ifdef FW_WINDOWS
#include "tma_taps.cuh"
#else
#define FW_WINDOWS_ARE_TERMS 0
#define among_taps(at) (at)
#define steps_of(a, own) K_STEPS
#endif

/* A stage is full when its bytes have come, and empty when each warp that reads it has arrived. */
FW_INLINE fw_u32 full_barrier(ring at) {
    return at.address + FW_BARRIERS_OFFSET + STAGE_BARRIER_BYTES * at.stage;
}

FW_INLINE fw_u32 empty_barrier(ring at) {
    return full_barrier(at) + 8;
}

/* A stage that is split or mapped where it lies is ready when each thread has done its share. */
FW_INLINE fw_u32 ready_barrier(ring at) {
    return full_barrier(at) + 16;
}

FW_INLINE void init_stage(ring at) {
    barrier_init(full_barrier(at), 1);
    barrier_init(empty_barrier(at), MULTICAST_BLOCKS * MULTIPLYING_THREADS / WARP);
#if FW_IS_EXACT || defined(FW_HAS_MAPPING)
    barrier_init(ready_barrier(at), FW_IS_EXACT ? FW_FINISHERS : MULTIPLYING_THREADS);
#endif
}

typedef struct operand {
    const fw_encoded_map *map;
    int first_line, lines, matrix, sharers;
    bool is_transposed, is_left;
} operand;

FW_INLINE operand left_of(const fw_encoded_map *maps, job own) {
    const int matrix = FW_BAND ? own.column / COLUMN_STEP : FW_LEFT_IS_BATCHED ? own.matrix : 0;
    return {maps, own.row, FW_LEFT_LINES, matrix, FW_CLUSTER_N, FW_LEFT_IS_TRANSPOSED, true};
}

FW_INLINE operand right_of(const fw_encoded_map *maps, job own, int is_partners) {
    const int matrix = FW_WINDOWS_ARE_TERMS  ? own.first_window
                       : FW_RIGHT_IS_BATCHED ? own.matrix
                                             : 0;
    return {maps + 1 + own.product + is_partners,
            own.column,
            OWN_COLUMNS,
            matrix,
            FW_CLUSTER_M,
            FW_RIGHT_IS_TRANSPOSED};
}

/* Calls `take` with each box that this block fetches of a step, and its offset in shared memory. */
template <typename Take> FW_INLINE void each_box(operand from, int step, Take take) {
    const int boxes = from.is_transposed ? from.lines / TILE_K : 1;
    const int share = (from.is_transposed ? TILE_K : from.lines) / from.sharers;
    const int skipped = (int)(blockIdx.x % from.sharers) * share;
    FW_UNROLL for (int box = 0; box < boxes; box++) {
        const corner at =
            from.is_transposed
                ? corner{from.first_line + box * TILE_K, step * TILE_K + skipped, from.matrix}
                : corner{step * TILE_K, from.first_line + skipped, from.matrix};
        take(at, box * TRANSPOSED_BOX_BYTES + skipped * FW_BOX_LINE_BYTES);
    }
}

FW_INLINE void load_step(operand from, int step, fw_u32 to, fw_u32 barrier) {
    each_box(from, step, [&](corner at, int offset) {
#ifdef FW_WINDOWS
        if (from.is_left != FW_WINDOWS_ARE_TERMS)
            return load_tap(to + offset, from.map, at, barrier, (1 << from.sharers) - 1);
#endif
        if (from.sharers > 1)
            multicast_box(to + offset, from.map, among_taps(at), barrier, (1 << from.sharers) - 1);
        else
            load_box(to + offset, from.map, among_taps(at), barrier);
    });
}

FW_INLINE void prefetch_weights(operand right, int first, int end) {
    end = min(end, first + PREFETCHED_BYTES / (FW_TILE_N * FW_BOX_LINE_BYTES));
    FW_ROLLED for (int step = first; step < end; step++) {
        each_box(right, step, [&](corner at, int) { prefetch_box(right.map, among_taps(at)); });
    }
}

FW_INLINE void load_steps(const fw_encoded_map *maps, job own, int first, int end, ring *at) {
    FW_ROLLED for (int step = first; step < end; step++, advance(at)) {
        const fw_u32 to = at->address + at->stage * STAGE_BYTES;
        barrier_wait(empty_barrier(*at), at->parity ^ 1);
        barrier_expect(full_barrier(*at), LOADED_BYTES);
        load_step(left_of(maps, own), step, to, full_barrier(*at));
        FW_UNROLL for (int half = 0; half <= FW_IS_PAIRED; half++) {
            load_step(right_of(maps, own, half), step,
                      to + LEFT_BYTES + half * OWN_COLUMNS * FW_BOX_LINE_BYTES, full_barrier(*at));
        }
    }
}

/* A block must not end while another may still arrive at its barriers. */
FW_INLINE void await_last_readers(ring at) {
    FW_ROLLED for (int i = 0; MULTICAST_BLOCKS > 1 && i < FW_STAGES; i++, advance(&at)) {
        barrier_wait(empty_barrier(at), at.parity ^ 1);
    }
}

FW_INLINE void release_stage(ring at) {
    if (MULTICAST_BLOCKS == 1 && THREAD % WARP == 0)
        barrier_arrive(empty_barrier(at));
    if (MULTICAST_BLOCKS > 1 && THREAD % WARP < MULTICAST_BLOCKS)
        barrier_arrive_in(empty_barrier(at), THREAD % WARP);
}

FW_INLINE void fence_products(float *sums) {
    FENCE_PRODUCTS(FW_TILE_N, "wgmma.fence.sync.aligned;");
}

/* Until at most so many committed groups are still under way. */
template <int pending> FW_INLINE void await_products(float *sums) {
    if (pending)
        FENCE_PRODUCTS(FW_TILE_N, "wgmma.wait_group.sync.aligned 1;");
    else
        FENCE_PRODUCTS(FW_TILE_N, "wgmma.wait_group.sync.aligned 0;");
}

/* Starts a step's products. The operands' addresses are in shared memory. */
FW_INLINE void add_products(fw_u32 left_lines, fw_u32 right_lines, bool is_first, float *sums) {
    const fw_u64 rows = swizzled_descriptor(left_lines, TRANSPOSED_BOX_BYTES);
    const fw_u64 columns = swizzled_descriptor(right_lines, TRANSPOSED_BOX_BYTES);
    /* In the descriptors' units of 16 bytes. */
    const int deeper[] = {FW_BOX_LINE_BYTES / PRODUCTS_IN_A_STEP / 16,
                          TRANSPOSED_BOX_BYTES / PRODUCTS_IN_A_STEP / 16};
    FW_UNROLL for (int k = 0; k < PRODUCTS_IN_A_STEP; k++) {
        fw_u64 left = rows + k * deeper[FW_LEFT_IS_TRANSPOSED];
        fw_u64 right = columns + k * deeper[FW_RIGHT_IS_TRANSPOSED];
        int adds = k > 0 || !is_first;
        ADD_PRODUCT(FW_TILE_N, FW_PRODUCT_SHAPE, FW_PRODUCT_OPTIONS, left, right, adds);
    }
}

#ifdef FW_HAS_MAPPING
#include "tma_mapping.cuh"
#else
#define prefetch_channels(...)
#define map_stage(a, own, step, at, group) barrier_wait(full_barrier(at), (at).parity)
#endif

/* There is at least one step. A stage is released once the next one's products are under way. */
FW_INLINE void multiply_steps(const fw_arguments *a, job own, ring *at, int group, int first,
                              int steps, float *sums) {
    ring before = *at;
    FW_ROLLED for (int step = 0; step < steps; step++, before = *at, advance(at)) {
        map_stage(a, own, first + step, *at, group);
        const fw_u32 stage = at->address + at->stage * STAGE_BYTES;
        fence_products(sums);
        add_products(stage + group * GROUP_ROWS * FW_BOX_LINE_BYTES, stage + LEFT_BYTES, step == 0,
                     sums);
        products_commit();
        await_products<1>(sums);
        if (step > 0)
            release_stage(before);
    }
    await_products<0>(sums);
    release_stage(before);
}
