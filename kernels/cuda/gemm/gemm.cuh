/* The GEMM skeleton: a float32 matrix product on Hopper's tensor cores, and its epilogue.
 *
 * Operands are split into the workspace (split.cuh): the right one once, and the left a chunk
 * of panels at a time. Launches split and multiply in turn; or with FW_OVERLAPS, spare warps split
 * the next chunk while one is multiplied. A cluster takes a panel, which is one tile of rows for
 * each of its blocks, and a tile of columns, which they share. In each block one thread copies
 * tiles into a ring of stages, and two warpgroups multiply half the rows each.
 *
 * An operand that few tiles read is better not stored. With FW_STREAMED of 1 or 2, two more
 * warpgroups split the right one, or both, straight into the stages. */
#include "hopper.cuh"
#include "ring.cuh"
#include "sectors.cuh"
#include "split.cuh"

#define MULTIPLYING_WARPS 8
#define SPARE_WARPS 3
#define STREAMING_WARPS 8
#define STEPS_AHEAD 3
#define ACCUMULATORS 64
#define STAGE_BYTES (2 * TILE_BYTES)
#define K_TILES ((FW_K + FW_TILE_K - 1) / FW_TILE_K)
#define N_TILES ((FW_N + FW_TILE - 1) / FW_TILE)
#define PANEL_ROWS (FW_CLUSTER * FW_TILE)
#define PANELS_IN_A_MATRIX ((FW_M + PANEL_ROWS - 1) / PANEL_ROWS)
/* Panels that run together, and so share the right operand in the L2 cache. */
#define PANELS_IN_A_BAND 8

typedef struct chunk {
    fw_i64 first_panel;
    fw_u32 panels, first_line; /* of the workspace */
} chunk;

FW_INLINE chunk chunk_of(const fw_arguments *a, fw_i64 number) {
    const fw_i64 first = number * FW_CHUNK_PANELS, left = FW_MATRICES * PANELS_IN_A_MATRIX - first;
    chunk own = {first, (fw_u32)max(min(left, (fw_i64)FW_CHUNK_PANELS), (fw_i64)0),
                 (fw_u32)(number & FW_OVERLAPS) * FW_CHUNK_PANELS * FW_CLUSTER};
    return own;
}

FW_INLINE matrix left_matrix(const fw_arguments *a, fw_i64 number) {
    matrix left = {FW_LEFT + number * FW_LEFT_STRIDE, FW_M, FW_LEFT_LAYOUT, FW_K};
    return left;
}

FW_INLINE matrix right_matrix(const fw_arguments *a, fw_i64 number) {
    matrix right = {FW_RIGHT + number * FW_RIGHT_STRIDE, FW_N, FW_RIGHT_LAYOUT, FW_K};
    return right;
}

/* The workspace has the left tiles of a chunk or two, then all the right ones. Each line of tiles
 * is together. */
FW_INLINE char *left_tiles(const fw_arguments *a, fw_i64 line) {
    return a->partials + line * K_TILES * TILE_BYTES;
}

FW_INLINE char *right_tiles(const fw_arguments *a, fw_i64 line) {
    return left_tiles(a, (1 + FW_OVERLAPS) * FW_CHUNK_PANELS * FW_CLUSTER + line);
}

/* A warp's share of a tile: `groups` times 8 lines. */
typedef struct share {
    matrix from;
    fw_i64 first_line;
    int depth, within;
    char *tile;
} share;

FW_INLINE share share_of(const fw_arguments *a, chunk own, fw_u32 task, int groups, bool is_left) {
    const fw_u32 parts = FW_TILE / RUN / groups, line = task / parts / K_TILES;
    const int step = (int)(task / parts % K_TILES), within = (int)(task % parts) * RUN * groups;
    const fw_i64 tile = is_left ? own.first_panel * FW_CLUSTER + line : line;
    const fw_i64 in_matrix = is_left ? PANELS_IN_A_MATRIX * FW_CLUSTER : N_TILES;
    const fw_i64 number = FW_IS_BATCHED ? tile / in_matrix : 0;
    share next = {is_left ? left_matrix(a, number) : right_matrix(a, number),
                  (tile - number * in_matrix) * FW_TILE, step * FW_TILE_K, within,
                  (is_left ? left_tiles(a, own.first_line + line) : right_tiles(a, line)) +
                      step * TILE_BYTES};
    return next;
}

FW_INLINE void split_share(share own, int groups) {
    split_lines(own.from, own.first_line, own.depth, own.within, groups, own.tile);
}

FW_INLINE void split_operands(const fw_arguments *a, chunk own) {
    const fw_u32 in_line = K_TILES * FW_TILE / WARP, left = own.panels * FW_CLUSTER * in_line;
    const fw_u32 right =
        !FW_STREAMED && a->launch == 0 ? (fw_u32)(FW_RIGHT_MATRICES * N_TILES) * in_line : 0;
    /* As in a Linear layer. One copy of the code then serves both, and compiles sooner. */
    const bool are_alike = left_matrix(a, 0).in_vectors && right_matrix(a, 0).in_vectors;
    for (fw_u32 task = (blockIdx.x * FW_BLOCK + threadIdx.x) / WARP; task < left + right;
         task += gridDim.x * (FW_BLOCK / WARP)) {
        const bool is_left = task < left;
        if (is_left || are_alike)
            split_share(share_of(a, own, is_left ? task : task - left, RUNS_IN_A_WARP, is_left),
                        RUNS_IN_A_WARP);
        else
            split_share(share_of(a, own, task - left, RUNS_IN_A_WARP, false), RUNS_IN_A_WARP);
    }
}

/* Spare warps have few registers to load into, so they prefetch. */
FW_INLINE void split_beside_products(const fw_arguments *a, chunk own) {
    const fw_u32 tasks = own.panels * FW_CLUSTER * K_TILES * (FW_TILE / RUN);
    const fw_u32 warps = gridDim.x * SPARE_WARPS;
    for (fw_u32 task = blockIdx.x * SPARE_WARPS + threadIdx.x / WARP % SPARE_WARPS; task < tasks;
         task += warps) {
        const share later = share_of(a, own, min(task + 2 * warps, tasks - 1), 1, true);
        prefetch_lines(later.from, later.first_line + later.within, later.depth);
        split_share(share_of(a, own, task, 1, true), 1);
    }
}

/* One block's tile of the result. */
typedef struct job {
    fw_i64 matrix, row;
    fw_u32 left_line, column_tile;
} job;

FW_INLINE job job_of(const fw_arguments *a, chunk own, fw_u32 item) {
    const fw_u32 first = item / (PANELS_IN_A_BAND * N_TILES) * PANELS_IN_A_BAND;
    const fw_u32 within = item % (PANELS_IN_A_BAND * N_TILES),
                 panels = min(own.panels - first, (fw_u32)PANELS_IN_A_BAND);
    const fw_u32 panel = first + within % panels, rank = blockIdx.x % FW_CLUSTER;
    const fw_i64 number = FW_IS_BATCHED ? (own.first_panel + panel) / PANELS_IN_A_MATRIX : 0;
    job next = {number,
                (own.first_panel + panel - number * PANELS_IN_A_MATRIX) * PANEL_ROWS +
                    rank * FW_TILE,
                own.first_line + panel * FW_CLUSTER + rank, within / panels};
    return next;
}

#define EACH_ITEM                                                            \
    for (fw_u32 item = blockIdx.x / FW_CLUSTER; item < own.panels * N_TILES; \
         item += gridDim.x / FW_CLUSTER)

/* The stages, then a barrier that says each is full, then one that says each is empty. */
FW_INLINE fw_u32 full_barrier(ring at) {
    return at.address + FW_STAGES * STAGE_BYTES + 8 * at.stage;
}

FW_INLINE fw_u32 empty_barrier(ring at) {
    return full_barrier(at) + 8 * FW_STAGES;
}

/* Each block of the cluster fetches a share of the right tile's halves for all. It fetches the
 * scales for itself, since its threads read those, and their reads are ordered within a block
 * alone. */
FW_INLINE void fetch_tiles(const fw_arguments *a, chunk own, ring at) {
    const int halves = 2 * PART_BYTES, portion = halves / FW_CLUSTER,
              offset = (int)(blockIdx.x % FW_CLUSTER) * portion;
    EACH_ITEM {
        const job next = job_of(a, own, item);
        const char *left = left_tiles(a, next.left_line);
        const char *right =
            right_tiles(a, (FW_RIGHT_MATRICES > 1 ? next.matrix * N_TILES : 0) + next.column_tile);
        FW_ROLLED for (int step = 0; step < K_TILES; step++, advance(&at)) {
            const fw_u32 to = at.address + at.stage * STAGE_BYTES;
            barrier_wait(empty_barrier(at), at.parity ^ 1);
            barrier_expect(full_barrier(at), STAGE_BYTES);
            bulk_copy(to, left + step * TILE_BYTES, TILE_BYTES, full_barrier(at));
            bulk_copy(to + TILE_BYTES + halves, right + step * TILE_BYTES + halves,
                      TILE_BYTES - halves, full_barrier(at));
            bulk_multicast(to + TILE_BYTES + offset, right + step * TILE_BYTES + offset, portion,
                           full_barrier(at), (1 << FW_CLUSTER) - 1);
        }
    }
}

FW_INLINE void stream_tiles(const fw_arguments *a, chunk own, ring at) {
    const int thread = (int)threadIdx.x - MULTIPLYING_WARPS * WARP,
              groups = FW_TILE / RUN / STREAMING_WARPS, within = thread / WARP * groups * RUN;
    EACH_ITEM {
        const job next = job_of(a, own, item);
        const matrix left = left_matrix(a, next.matrix), right = right_matrix(a, next.matrix);
        const fw_i64 column = (fw_i64)next.column_tile * FW_TILE;
        FW_ROLLED for (int step = 0; step < K_TILES; step++, advance(&at)) {
            char *stage = at.start + at.stage * STAGE_BYTES;
            prefetch_tile(right, column, (step + STEPS_AHEAD) * FW_TILE_K, thread);
            if (FW_STREAMED > 1)
                prefetch_tile(left, next.row, step * FW_TILE_K, thread);
            barrier_wait(empty_barrier(at), at.parity ^ 1);
            if (FW_STREAMED == 1 && thread == 0) {
                barrier_expect(full_barrier(at), TILE_BYTES);
                bulk_copy(at.address + at.stage * STAGE_BYTES,
                          left_tiles(a, next.left_line) + step * TILE_BYTES, TILE_BYTES,
                          full_barrier(at));
            }
            split_lines(right, column, step * FW_TILE_K, within, groups, stage + TILE_BYTES);
            if (FW_STREAMED > 1)
                split_lines(left, next.row, step * FW_TILE_K, within, groups, stage);
            publish_to_tensor_cores();
            barrier_arrive(full_barrier(at));
        }
    }
}

FW_INLINE int row_of(int sum) {
    return (int)(threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4) + sum / 2 % 2 * 8;
}

FW_INLINE int column_of(int sum) {
    return (int)(threadIdx.x % 4 * 2) + sum / 4 * 8 + sum % 2;
}

#include "full_range.cuh"

FW_INLINE char *left_in_stage(ring at) {
    return at.start + at.stage * STAGE_BYTES;
}

/* Of the warpgroup's rows. */
FW_INLINE fw_u64 left_descriptor(ring at) {
    return matrix_descriptor(at.address + at.stage * STAGE_BYTES +
                                 threadIdx.x / WARPGROUP * FW_TILE * RUN,
                             RUN_STRIDE, RUN * RUN * 2);
}

FW_INLINE fw_u64 right_descriptor(ring at) {
    return matrix_descriptor(at.address + at.stage * STAGE_BYTES + TILE_BYTES, RUN_STRIDE,
                             RUN * RUN * 2);
}

/* Every multiplying warp of the block finds the same. */
FW_INLINE traits traits_in(ring at) {
    const traits found = {traits_of(left_in_stage(at)), traits_of(left_in_stage(at) + TILE_BYTES)};
    return found;
}

/* The cores round each sum towards zero. So the small products go first, and only four sums of
 * large ones are rounded so. Whether halves serve is found out while the small ones run. If not,
 * nothing is added, and false is returned. */
FW_INLINE bool multiply_halves(ring at, float *accumulators) {
    const fw_u64 left = left_descriptor(at), right = right_descriptor(at);
    const int low = PART_BYTES / 16, deeper = 2 * RUN_STRIDE / 16;
    float step[ACCUMULATORS];
    products_begin(step);
    FW_UNROLL for (int k = 0; k < FW_TILE_K / 16; k++) {
        add_half_product(step, left + low + k * deeper, right + k * deeper, k > 0);
        add_half_product(step, left + k * deeper, right + low + k * deeper, 1);
    }
    products_commit();
    const bool serves = do_halves_serve(traits_in(at));
    products_wait(step, serves);
    if (!serves)
        return false;
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        step[i] *= 1 / LOW_FACTOR;
    }
    products_begin(step);
    FW_UNROLL for (int k = 0; k < FW_TILE_K / 16; k++) {
        add_half_product(step, left + k * deeper, right + k * deeper, 1);
    }
    products_end(step);
    const float *scales = (const float *)(left_in_stage(at) + SCALES_OFFSET);
    const float *columns = scales + TILE_BYTES / 4, rows[] = {scales[row_of(0)], scales[row_of(2)]};
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        accumulators[i] = fmaf(step[i] * rows[i / 2 % 2], columns[column_of(i)], accumulators[i]);
    }
    return true;
}

/* Every thread that read the scales arrives; the other blocks wrote only halves. */
FW_INLINE void release_stage(ring *at) {
    barrier_arrive(empty_barrier(*at));
    if (threadIdx.x % WARP > 0 && threadIdx.x % WARP < FW_CLUSTER)
        barrier_arrive_in(empty_barrier(*at), (blockIdx.x + threadIdx.x % WARP) % FW_CLUSTER);
    advance(at);
}

/* Goes on for as long as steps need pieces, and returns the depth of the first that does not. The
 * next values are loaded during the products, if the registers allow. */
FW_INLINE int multiply_in_full_range(const fw_arguments *a, job own, int depth, ring *at,
                                     float *accumulators) {
    const strip left = {left_matrix(a, own.matrix), own.row},
                right = {right_matrix(a, own.matrix), (fw_i64)own.column_tile * FW_TILE};
    float values[2][OWN_RUNS * RUN], step[ACCUMULATORS];
    traits of = traits_in(*at);
    /* The other warpgroup's small products may still be reading the stage. */
    sync_multiplying_warps();
    FW_ROLLED for (bool is_stored = false;; is_stored = true) {
        if (!FW_STREAMED) {
            load_strip(left, depth + is_stored * PIECE_K, values[0]);
            load_strip(right, depth + is_stored * PIECE_K, values[1]);
        }
        if (is_stored) {
            sync_multiplying_warps();
            multiply_pieces(left_descriptor(*at), right_descriptor(*at), of, step);
            add_pieces(left, right, depth, of, step, accumulators);
            depth += PIECE_K;
            if (depth % FW_TILE_K) {
                sync_multiplying_warps();
            } else {
                release_stage(at);
                if (depth >= FW_K)
                    return depth;
                barrier_wait(full_barrier(*at), at->parity);
                of = traits_in(*at);
                if (do_halves_serve(of))
                    return depth;
            }
        }
        if (FW_STREAMED) {
            load_strip(left, depth, values[0]);
            load_strip(right, depth, values[1]);
        }
        store_pieces(left, of.left, values[0], left_in_stage(*at));
        store_pieces(right, of.right, values[1], left_in_stage(*at) + TILE_BYTES);
        publish_to_tensor_cores();
    }
}

/* A place past an edge is moved to it, and its result is dropped. */
FW_INLINE fw_place place_of(const fw_arguments *a, job own, int sum) {
    const fw_i64 row = min(own.row + row_of(sum), FW_M - 1);
    const int column = (int)own.column_tile * FW_TILE + column_of(sum);
    fw_place at = {(fw_index)(own.matrix * FW_M + row),
                   (fw_index)(FW_N % FW_TILE ? min(column, FW_N - 1) : column), 0,
                   (fw_index)(sum / 2 % 2), (fw_index)sum};
    return at;
}

FW_INLINE bool has_column(job own, int sum) {
    return FW_N % FW_TILE == 0 || (int)own.column_tile * FW_TILE + column_of(sum) < FW_N;
}

#ifdef FW_POOL
/* Reduces each row of the tile to one value. */
FW_INLINE void store_pools(const fw_arguments *a, job own, const float *values) {
    FW_UNROLL for (int first = 0; first <= 2; first += 2) {
        float terms[FW_CHUNK];
        fw_chunk live = {0, 1, 0, 1, 1};
        FW_UNROLL for (int k = 0; k < FW_CHUNK; k++) {
            const int sum = first + k / 2 * 4 + k % 2;
            terms[k] = values[sum];
            live.count += has_column(own, sum);
        }
        FW_POOL state = FW_EXPAND(, FW_POOL, _of)(terms, live);
#define MERGE(type) FW_BUTTERFLY(type, state, 4, 1)
        MERGE(FW_POOL)
        if (threadIdx.x % 4 == 0 && own.row + row_of(first) < FW_M)
            FW_POOLS[(fw_i64)place_of(a, own, first).row * N_TILES + own.column_tile] =
                FW_POOLED(state);
    }
}
#endif

FW_INLINE void run_epilogue(const fw_arguments *a, job own, fw_tile0 *tile) {
    fw_map_row0(0, a, tile, place_of(a, own, 0));
    fw_map_row0(0, a, tile, place_of(a, own, 2));
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        fw_map_element0(0, a, tile, place_of(a, own, i));
    }
    const int first_column = (int)own.column_tile * FW_TILE;
#define IN_SECTORS(type) (FW_N % 8 && sizeof(fw_stored_##type) == 4)
#define STORE(at_phase, field, type, buffer, is_vector)                                          \
    FW_UNROLL for (int i = 0; IN_SECTORS(type) && i <= 2; i += 2) {                              \
        store_in_sectors(                                                                        \
            (float *)(a->buffer + (fw_i64)place_of(a, own, i).row * FW_N + first_column),        \
            own.row + row_of(i) < FW_M ? min(FW_N - first_column, FW_TILE) : 0,                  \
            (const float *)tile->field + i);                                                     \
    }                                                                                            \
    FW_UNROLL for (int i = 0; !IN_SECTORS(type) && i < ACCUMULATORS; i += (is_vector) ? 2 : 1) { \
        typedef FW_VECTOR_OF(type, (is_vector) ? 2 : 1) vector;                                  \
        vector stored;                                                                           \
        stored.lanes[0] = fw_narrow_##type(tile->field[i]);                                      \
        stored.lanes[is_vector] = fw_narrow_##type(tile->field[i + (is_vector)]);                \
        const fw_index first = offset_of_##field(a, place_of(a, own, i & 2));                    \
        if (own.row + row_of(i) < FW_M && has_column(own, i))                                    \
            *(vector *)(a->buffer + first + (column_of(i) - column_of(0))) = stored;             \
    }
    FW_ELEMENT_STORES(STORE)
#ifdef FW_POOL
    store_pools(a, own, tile->out0);
#endif
}

FW_INLINE void multiply_tiles(const fw_arguments *a, chunk own, ring at) {
    EACH_ITEM {
        const job next = job_of(a, own, item);
        fw_tile0 tile;
        FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
            tile.piped[i] = 0;
        }
        FW_ROLLED for (int depth = 0; depth < FW_K;) {
            barrier_wait(full_barrier(at), at.parity);
            if (multiply_halves(at, tile.piped)) {
                release_stage(&at);
                depth += FW_TILE_K;
            } else {
                depth = multiply_in_full_range(a, next, depth, &at, tile.piped);
            }
        }
        run_epilogue(a, next, &tile);
    }
}

extern "C" __global__ void __cluster_dims__(FW_CLUSTER, 1, 1) __launch_bounds__(FW_BLOCK, 1)
    FW_KERNEL(fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    if (FW_STREAMED < 2 && (FW_OVERLAPS ? a->launch == 0 : a->launch % 2 == 0)) {
        split_operands(a, chunk_of(a, a->launch / 2));
        return;
    }
    const chunk own = chunk_of(a, FW_OVERLAPS ? a->launch - 1 : a->launch / 2);
    extern __shared__ four_floats shared[];
    const ring first = {(char *)shared, (fw_u32)__cvta_generic_to_shared(shared), 0, 0};
    if (threadIdx.x < FW_STAGES) {
        const ring at = {first.start, first.address, threadIdx.x, 0};
        barrier_init(full_barrier(at),
                     (FW_STREAMED ? STREAMING_WARPS * WARP : 0) + (FW_STREAMED < 2));
        barrier_init(empty_barrier(at), MULTIPLYING_WARPS * (WARP + FW_CLUSTER - 1));
    }
    cluster_sync();
    if (__shfl_sync(~0U, threadIdx.x / WARP, 0, WARP) < MULTIPLYING_WARPS) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(FW_STREAMED ? 184 : 224));
        multiply_tiles(a, own, first);
        cluster_sync();
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FW_STREAMED ? 72 : 56));
        if (FW_STREAMED)
            stream_tiles(a, own, first);
        else if (threadIdx.x == MULTIPLYING_WARPS * WARP)
            fetch_tiles(a, own, first);
        else if (FW_OVERLAPS && threadIdx.x / WARP > MULTIPLYING_WARPS)
            split_beside_products(a, chunk_of(a, a->launch));
        /* A block must not end while another may still arrive at its barriers. */
        __syncwarp();
        cluster_sync();
    }
}
