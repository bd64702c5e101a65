/* The TMA GEMM: products in half precision or TF32 on Hopper, with their epilogues.
 *
 * One or two warpgroups multiply, and hand their accumulators to others, which run the epilogue.
 * FW_PRODUCTS lists the products that share the left operand. Their columns of tiles follow each
 * other. There are two forms:
 *
 * - A persistent block takes tile after tile, so each epilogue overlaps the next tile's products.
 * - For a small result, a block takes one tile. FW_SPLITS blocks of a cluster may share its K. */
#include "tma_mainloop.cuh"

#define COUNT_TILES(number, columns) +TILES_IN(columns, COLUMN_STEP)
#define PANELS_M ((fw_u32)TILES_IN(FW_M, FW_TILE_M * FW_CLUSTER_M))
#define PANELS_N TILES_IN(0 FW_PRODUCTS(COUNT_TILES), FW_CLUSTER_N)
/* The rows of a band run together, and so share the right operand in the L2 cache. */
#define PANELS_IN_A_BAND (16 / FW_CLUSTER_M)

typedef struct tensor_maps {
    fw_encoded_map items[1 + FW_PRODUCT_COUNT + FW_IS_PAIRED];
} tensor_maps;

/* A cluster takes an item, which is a panel of tiles. Those past the result's edges add nothing. */
FW_INLINE job job_of(const fw_arguments *a, fw_u32 item) {
    const fw_u32 in_matrix = PANELS_M * PANELS_N, matrix = FW_IS_BATCHED ? item / in_matrix : 0;
    const fw_u32 panel = item - matrix * in_matrix, within = panel % (PANELS_IN_A_BAND * PANELS_N);
    const fw_u32 first = panel / (PANELS_IN_A_BAND * PANELS_N) * PANELS_IN_A_BAND;
    const fw_u32 height = min(PANELS_M - first, (fw_u32)PANELS_IN_A_BAND);
    const fw_u32 row = (first + within % height) * FW_CLUSTER_M + blockIdx.x % FW_CLUSTER_M;
    const fw_u32 column = within / height * FW_CLUSTER_N + blockIdx.x % FW_CLUSTER_N;
    job own = {0, (int)matrix, (int)row * FW_TILE_M, (int)column * COLUMN_STEP};
#define PASS_PRODUCT(number, columns)                                                            \
    if ((number) + 1 < FW_PRODUCT_COUNT && own.product == (number) && own.column >= (columns)) { \
        own.product++;                                                                           \
        own.column -= TILES_IN(columns, OWN_COLUMNS) * OWN_COLUMNS;                              \
    }
    FW_PRODUCTS(PASS_PRODUCT)
    own.first_window = FW_WINDOWS_ARE_TERMS ? own.matrix * FW_K : 0;
    own.first_own_row = own.row;
    own.first_own_column = own.column;
#ifdef FW_STATISTICS
    const int last_row = (FW_M - 1) / FW_TILE_M * FW_TILE_M;
#else
    /* A box starts at a whole vector of a line. */
    const int last_row = FW_LEFT_IS_TRANSPOSED ? (FW_M - FW_TILE_M + 7) & ~7 : FW_M - FW_TILE_M;
#endif
    own.row = min(own.row, max(last_row, 0));
#define MOVE_BACK(number, columns)                   \
    if (FW_MOVES_COLUMNS && own.product == (number)) \
        own.column = min(own.column, max((columns)-OWN_COLUMNS, 0));
    FW_PRODUCTS(MOVE_BACK)
    return own;
}

/* Products whose epilogues differ in their buffers alone still get a copy of the code each. */
template <typename Part, typename Rows, typename Wait>
FW_INLINE void finish(const fw_arguments *a, job own, Part from, int thread, Rows row_in_tile,
                      Wait await_part) {
#define FINISH(number, columns)  \
    if (own.product == (number)) \
        product##number::finish(a, own, from, thread, row_in_tile, await_part);
    FW_PRODUCTS(FINISH)
}

/* Touches no global memory but to prefetch, and so may run before the kernel ahead has ended. */
FW_INLINE void prepare_loads(const fw_encoded_map *maps, job own, int first_step, int end_step) {
    prefetch_map(maps);
    FW_UNROLL for (int half = 0; half <= FW_IS_PAIRED; half++) {
        prefetch_map(right_of(maps, own, half).map);
        if (own.first_own_row == 0 && !FW_WINDOWS_ARE_TERMS)
            prefetch_weights(right_of(maps, own, half), first_step, end_step);
    }
}

#ifdef FW_GROUP_INPUTS
#include "tma_stray_terms.cuh"
#else
#define drop_stray_terms(...)
#endif

#ifdef FW_STATISTICS
extern "C" __global__ void __launch_bounds__(FW_MERGING_THREADS)
    fw_merge_statistics(const __grid_constant__ fw_arguments arguments,
                        const __grid_constant__ tensor_maps) {
    merge_statistics(&arguments);
}
#endif

#if FW_IS_PERSISTENT
#include "tma_persistent.cuh"
#else
#include "tma_one_tile.cuh"
#endif
