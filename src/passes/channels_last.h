/* What channels_last.c and patches.c share. */
#ifndef FW_PASSES_CHANNELS_LAST_H
#define FW_PASSES_CHANNELS_LAST_H

#include "passes/twins.h"
#include "skeletons/skeleton.h"

/* So many must gain from having their channels last, to pay for a transposing copy. */
enum { FW_CONVOLUTIONS_FOR_A_COPY = 4 };

/* Whether the TMA GEMM can take the convolution, once its channels are last. */
bool fw_suits_patches(const fw_target *target, const fw_ranges *ranges, const fw_graph *graph,
                      const fw_node *convolution);
/* The convolution as a matmul. Its input is given, and its result is returned, channels last. */
int fw_multiply_patches(const fw_planning *planning, fw_graph *graph, const fw_node *convolution,
                        int input);

#endif
