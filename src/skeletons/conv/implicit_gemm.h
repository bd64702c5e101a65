/* What the implicit-GEMM skeleton's rules and its source share. kernels/cuda/conv/implicit_gemm.cuh
 * explains tiles and patches, and patch_layout.cuh the axes. */
#ifndef FW_SKELETONS_CONV_IMPLICIT_GEMM_H
#define FW_SKELETONS_CONV_IMPLICIT_GEMM_H

#include "skeletons/conv/workload.h"

enum {
    FW_WARPGROUP = 4 * FW_WARP,
    FW_SECTOR = 8, /* in floats */
    FW_PATCH_TILE_CHANNELS = 64,
    FW_PRODUCT_DEPTH = 8,
    /* The weights of one product. */
    FW_TAP_BYTES = FW_PATCH_TILE_CHANNELS * FW_PRODUCT_DEPTH * 4,
    FW_PATCH_BARRIER_BYTES = 256
};

typedef struct fw_patch_axis {
    fw_taps taps;
    int64_t period, box, tiles, lowest, inputs, gap, planes;
    int64_t most_taps; /* of a residue */
} fw_patch_axis;

typedef struct fw_patch_tiling {
    fw_patch_axis axes[FW_SPACE];
    int64_t parts; /* of each operand */
    int64_t step_channels, step_rows;
    bool keeps_weights, flushes;
    int64_t pitch, plane, slots, columns; /* of a patch, and of one product */
    int64_t pieces;                       /* instructions that share a product's columns */
    bool lines_are_whole;
    int64_t run_lanes, positions;       /* in the epilogue: for a run of outputs, and of a thread */
    int64_t inputs_at_once;             /* that a staging thread loads, of each channel */
    int64_t sums_pitch, stages, blocks; /* the blocks persist */
    int64_t weight_bytes, stage_bytes;  /* the weights are one channel tile's */
    int64_t channel_tiles, shared_bytes;
    double time; /* infinite if no tiling fits */
} fw_patch_tiling;

/* The furthest into a sector that a run of outputs starts, if tiles are so wide. */
int64_t fw_patch_misalignment(const fw_convolution *conv, int64_t width);
double fw_time_patches(const fw_workload *work, const fw_patch_tiling *tiling);
fw_patch_tiling fw_tile_patches(const fw_workload *work);

#endif
