/* What the direct convolution's rules for GPUs and for CPUs share. kernels/common/conv_tasks.h
 * explains tasks, tiles, phases and residues. */
#ifndef FW_SKELETONS_CONV_DIRECT_H
#define FW_SKELETONS_CONV_DIRECT_H

#include "skeletons/conv/workload.h"

/* The most products in one sum. It bounds a kernel's scratch memory and its rounding error. */
enum { FW_MAX_TERMS = 1024 };

typedef struct fw_direct_tiling {
    int64_t channels, group_tiles; /* a tile's channels of one group; how many tiles cover that */
    int64_t passes;                /* over the input, each for other channels */
    /* How much of level n's window one tile of level n - 1 holds. After the last level's come the
     * positions of a task. */
    int64_t boxes[FW_MAX_LEVELS + 1][FW_SPACE];
    bool is_spread; /* a task's positions lie far apart along the last axis, and not side by side */
    int unrolled_axes;
    double time; /* infinite if no tiling fits */

    int64_t tile_groups; /* on a CPU */
    /* On a GPU. */
    bool on_tensor_cores;
    int64_t lanes, unrolled_inputs, resident_blocks, most_blocks;
} fw_direct_tiling;

/* What follows from a tiling along one axis. */
typedef struct fw_direct_axis {
    fw_taps taps;
    int64_t residues, tasks, step, span;
    int64_t gap; /* between a task's positions */
    bool strays[FW_MAX_LEVELS];
    bool is_checked; /* some tap reads outside the input */
    bool is_unrolled;
    int64_t cases, first_phase; /* the corners' phases are evenly spaced; one case if rolled */
    int64_t lowest_corner, highest_corner; /* times `down`, plus `shift` */
    int64_t input_extent;
    int64_t reach; /* no position of the input is further from 0 */
} fw_direct_axis;

/* Returns false if the boxes do not fit the axis, or mix the phases of a rolled one. */
bool fw_lay_out_axis(const fw_convolution *conv, const fw_direct_tiling *tiling, int axis,
                     fw_direct_axis *laid);
/* How far one step in box `box` moves a position of `level`, which is below it. */
int64_t fw_box_step(const fw_convolution *conv, const fw_direct_axis *laid, int axis, int box,
                    int level);
/* A position's number in its tile has a digit for each box above and each axis, the nearest box's
 * lowest. This gives the axis of a box's digit, from the lowest. */
int fw_digit_axis(const fw_convolution *conv, int box, int digit);
/* The positions in a tile of a level. */
int64_t fw_tile_positions(const fw_convolution *conv, const fw_direct_tiling *tiling, int level);
/* How many tiles of the level below make one of `level`. */
double fw_tiles_pooled(const fw_convolution *conv, const fw_direct_tiling *tiling, int level);
/* The simple instructions of one tile of the last level, but for the convolution's. */
double fw_epilogue_ops(const fw_workload *work, const fw_direct_tiling *tiling, int64_t channels);

/* The rules of one kind of device. */
typedef struct fw_direct_rules {
    fw_direct_tiling (*tile)(const fw_workload *work);
    /* Defines the constants that the device's kernel alone reads, and says how to launch it. */
    void (*configure)(const fw_workload *work, const fw_direct_tiling *tiling,
                      const fw_direct_axis *axes, fw_text *source, fw_kernel *kernel,
                      fw_launch *launch);
} fw_direct_rules;

extern const fw_direct_rules fw_gpu_convolution, fw_cpu_convolution;

#endif
