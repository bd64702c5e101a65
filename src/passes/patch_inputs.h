/* How a convolution's input becomes patches, for its result or for its weights' gradient. */
#ifndef FW_PASSES_PATCH_INPUTS_H
#define FW_PASSES_PATCH_INPUTS_H

#include "skeletons/skeleton.h"

enum { FW_NO_WEIGHTS = -1, FW_MOST_WINDOWS = 1 << 30 };

typedef struct fw_factors {
    int input, weights; /* channels last */
    fw_window windows[FW_MAX_WINDOW_RANK];
    int64_t phases[FW_MAX_WINDOW_RANK], counts[FW_MAX_WINDOW_RANK]; /* the latter of windows */
    /* If an axis's taps have moved among the channels, how far apart they lie there; or else 0. */
    int64_t folds[FW_MAX_WINDOW_RANK];
    int64_t groups, band;
    bool is_transposed;
} fw_factors;

/* Whether TMA can take such windows along an axis of an input. */
bool fw_tma_walks(fw_window window, int64_t rank, fw_size extent);

/* The node itself if TMA can read its last axis as lines where it lies, and otherwise a copy. */
int fw_in_lines(const fw_planning *planning, fw_graph *graph, int node);
/* Puts the input in such lines, and gives the weights its channels. Returns how many those are. */
int64_t fw_lay_out_factors(const fw_planning *planning, fw_graph *graph, fw_factors *in);

/* The input itself in this shape, if its patches are no more than that; or -1. */
int fw_as_plain_factor(fw_graph *graph, const fw_factors *in, const fw_shape *shape);
int fw_add_patches(fw_graph *graph, const fw_factors *in, const fw_shape *shape, int origin);

#endif
