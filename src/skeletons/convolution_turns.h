/* The innermost code of kernels/cuda/cuda_convolution.cuh. A turn adds, for one input channel, all
 * the taps of the unrolled axes to a tile, and loads each input once. A case is a turn for one
 * phase of the tile's corner. */
#ifndef FW_SKELETONS_CONVOLUTION_TURNS_H
#define FW_SKELETONS_CONVOLUTION_TURNS_H

#include "skeletons/convolution.h"

enum { FW_MOST_POSITIONS = 32, FW_MOST_UNROLLED_TAPS = 64 };

/* One axis's part in a turn, on average over its cases. The parts multiply. */
typedef struct fw_turn_size {
    double loads, unchecked_loads, taps, products;
} fw_turn_size;

fw_turn_size fw_size_turn(const fw_chain *chain, const fw_chain_tiling *tiling,
                          const fw_chain_axis *laid, int axis);

/* Defines FW_CASES, and FW_TURN_<n> for each. */
void fw_emit_turns(fw_text *source, const fw_chain *chain, const fw_chain_tiling *tiling,
                   const fw_chain_axis *axes);

#endif
