/* How attention is tiled on Hopper. kernels/cuda/attention/attention.cuh explains the kernel. */
#ifndef FW_SKELETONS_ATTENTION_TILING_H
#define FW_SKELETONS_ATTENTION_TILING_H

#include "skeletons/skeleton.h"

enum { FW_GROUP_ROWS = 64 };

/* One pass, at the sizes that its plan is tuned for. */
typedef struct fw_attention_work {
    fw_op op;
    int64_t stacks, rows, columns;
    int64_t most_rows, most_columns; /* in the plan's ranges */
    int64_t repeats;                 /* of the columns, for the matrices that share them */
    int64_t width, value_width;
    int64_t pieces;
    bool is_causal;
    /* Of the hook, for each score. */
    double ops, registers;
} fw_attention_work;

typedef struct fw_attention_tiling {
    int64_t groups, n;
    int64_t splits; /* blocks that share an item's steps */
    int64_t resident_blocks;
    bool overlaps; /* a step's softmax with the products of the step before */

    /* These follow from the rest. */
    bool pairs_tiles;
    int64_t threads, registers, loaders_registers;
    int64_t stages, stage_bytes, own_buffers, own_bytes;
    int64_t own_offset, spare_offset, barriers_offset, shared_bytes;
    double time;
} fw_attention_tiling;

fw_attention_tiling fw_tile_attention(const fw_target *target, const fw_attention_work *work);

#endif
