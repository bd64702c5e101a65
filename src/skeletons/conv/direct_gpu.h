/* What the direct convolution's rules for GPUs share.
 *
 * A turn is the innermost code of kernels/cuda/conv/convolution.cuh. For one input channel, or four
 * on tensor cores, it adds all the taps of the unrolled axes to a tile, and loads each input once.
 * A case is the turn for one phase of the tile's corner. */
#ifndef FW_SKELETONS_CONV_DIRECT_GPU_H
#define FW_SKELETONS_CONV_DIRECT_GPU_H

#include "skeletons/conv/direct.h"

enum {
    FW_CONVOLUTION_BLOCK = 128,
    FW_MOST_POSITIONS = 32,
    FW_MOST_UNROLLED_TAPS = 64,
    /* On tensor cores, this many threads share a position's inputs and its outputs. */
    FW_TENSOR_LANES = 4
};

/* One axis's part in a turn, on average over its cases. The parts multiply. */
typedef struct fw_turn_size {
    double loads, unchecked_loads, taps, products;
} fw_turn_size;

fw_turn_size fw_size_turn(const fw_convolution *conv, const fw_direct_tiling *tiling,
                          const fw_direct_axis *laid, int axis);

/* Whether each position in a tile's first half has the phase of its partner in the second. */
bool fw_halves_match(const fw_convolution *conv, const fw_direct_tiling *tiling,
                     const fw_direct_axis *axes);

/* Defines FW_CASES, and FW_TURN_<n> for each. */
void fw_emit_turns(fw_text *source, const fw_convolution *conv, const fw_direct_tiling *tiling,
                   const fw_direct_axis *axes);

/* How a block's weights lie in shared memory. */
typedef struct fw_staging {
    int64_t vector;      /* the weights that a thread reads at once */
    int64_t fetches;     /* vectors for each thread and tap */
    int64_t tap_stride;  /* in vectors */
    int64_t input_turns; /* to cover a group's input channels */
    int64_t vectors, bytes;
} fw_staging;

fw_staging fw_stage_weights(const fw_workload *work, const fw_direct_tiling *tiling);

/* Completes a tiling whose channels, boxes and unrolled axes are set. Leaves its time as it is if
 * it does not fit. */
void fw_time_gpu_tiling(const fw_workload *work, fw_direct_tiling *tiling);

#endif
