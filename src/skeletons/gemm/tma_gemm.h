/* What the TMA GEMM's source and its tiling rules share. kernels/cuda/gemm/tma_gemm.cuh explains
 * the kernel. */
#ifndef FW_SKELETONS_GEMM_TMA_GEMM_H
#define FW_SKELETONS_GEMM_TMA_GEMM_H

#include "skeletons/gemm/shape.h"

/* One launch's products, at the sizes that its plan is tuned for. */
typedef struct fw_tma_work {
    int64_t matrices, m, k;
    int64_t most_m, least_k; /* in the plan's ranges */
    int64_t taps;            /* of a convolution, whose K is then whole steps for each; or 0 */
    int64_t band;            /* of a grouped one, the columns that a tile takes; or 0 */
    bool has_squares;        /* of windows, whose four rows lie a quarter of a tile apart */
    bool has_statistics;
    double mapping_ops; /* a thread's, for each step; or 0 */
    int product_count;
    int64_t n[FW_MOST_TENSOR_MAPS - 1];
    int factor_bytes;
    bool is_left_transposed, is_right_transposed; /* its lines run along M or N, and not along K */
    bool straddles[FW_FACTORS];       /* the operand's lines may start inside a sector */
    bool spans_two_lines[FW_FACTORS]; /* or inside a line of the L2 cache */
    bool may_round; /* each epilogue starts by rounding to the factors' dtype, perhaps after a bias
                     */
    bool is_exact;  /* float32 that may not be rounded */
    bool is_paired; /* the one product has a partner, and each fills half of a tile */
    int64_t span;   /* columns that the epilogue needs in one part */
    /* Of the epilogue, for each element. */
    double ops, loaded_bytes, stored_bytes;
} fw_tma_work;

typedef struct fw_tma_tiling {
    int64_t m, n;
    bool is_persistent;
    int64_t cluster_m, cluster_n; /* blocks that share an operand by multicast */
    int64_t splits;               /* blocks that share a tile's K */
    int64_t row_passes, column_passes;

    /* These follow from the rest. */
    bool rounds;
    int64_t finishers;  /* threads that run the epilogue */
    int64_t held_bytes; /* that each of them has registers to load at once */
    int64_t left_lines, stages, barriers_offset, shared_bytes, resident_blocks;
    double time; /* infinite if no tiling fits */
} fw_tma_tiling;

fw_tma_tiling fw_tile_tma_gemm(const fw_target *target, const fw_tma_work *work);
double fw_time_tma_gemm(const fw_target *target, const fw_tma_work *work,
                        const fw_tma_tiling *tiling);
/* The stages that so many terms of a sum fill. */
int64_t fw_tma_steps(const fw_tma_work *work, int64_t k);
/* The tiles of all the products that lie side by side. */
int64_t fw_tma_column_tiles(const fw_tma_work *work, const fw_tma_tiling *tiling);

#endif
