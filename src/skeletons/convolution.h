/* What the convolution skeleton's rules for GPUs and for CPUs share. kernels/common/chain.h
 * explains tasks, tiles, phases and residues. */
#ifndef FW_SKELETONS_CONVOLUTION_H
#define FW_SKELETONS_CONVOLUTION_H

#include "skeletons/skeleton.h"

/* The most products in one sum. It bounds a kernel's scratch memory and its rounding error. */
enum { FW_MAX_TERMS = 1024 };

/* A chain as the rules see it. Counts are those at the middle of the plan's batch sizes. */
typedef struct fw_workload {
    const fw_target *target;
    const fw_graph *graph;
    const fw_chain *chain;
    double samples;
    int operand_bytes, sum_bytes;
    int64_t terms; /* of one output, in all phases together */
    double products, input_bytes, stored_bytes;
    bool reduces;
    /* Simple instructions at each level, for a position: for each channel, and for all. */
    double channel_ops[FW_MAX_LEVELS], position_ops[FW_MAX_LEVELS];
} fw_workload;

typedef struct fw_chain_tiling {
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
} fw_chain_tiling;

/* As tap_axis in kernels/common/chain.h. */
typedef struct fw_taps {
    int64_t count, up, down, shift, step;
} fw_taps;

fw_taps fw_taps_of(const fw_chain *chain, int axis);
/* Defines the addresses of the input and the weights, and their strides between channels. */
void fw_define_convolved(fw_text *source, const fw_operands *operands, const fw_chain *chain);

/* What follows from a tiling along one axis. */
typedef struct fw_chain_axis {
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
} fw_chain_axis;

/* Returns false if the boxes do not fit the axis, or mix the phases of a rolled one. */
bool fw_lay_out_axis(const fw_chain *chain, const fw_chain_tiling *tiling, int axis,
                     fw_chain_axis *laid);
/* How far one step in box `box` moves a position of `level`, which is below it. */
int64_t fw_box_step(const fw_chain *chain, const fw_chain_axis *laid, int axis, int box, int level);
/* A position's number in its tile has a digit for each box above and each axis, the nearest box's
 * lowest. This gives the axis of a box's digit, from the lowest. */
int fw_digit_axis(const fw_chain *chain, int box, int digit);
/* The positions in a tile of a level. */
int64_t fw_tile_positions(const fw_chain *chain, const fw_chain_tiling *tiling, int level);
/* How many tiles of the level below make one of `level`. */
double fw_tiles_pooled(const fw_chain *chain, const fw_chain_tiling *tiling, int level);
/* The simple instructions of one tile of the last level, but for the convolution's. */
double fw_tail_ops(const fw_workload *work, const fw_chain_tiling *tiling, int64_t channels);

/* The rules of one kind of device. */
typedef struct fw_device_rules {
    fw_chain_tiling (*tile)(const fw_workload *work);
    /* Defines the constants that the device's kernel alone reads, and says how to launch it. */
    void (*configure)(const fw_workload *work, const fw_chain_tiling *tiling,
                      const fw_chain_axis *axes, fw_text *source, fw_kernel *kernel);
    double (*library_time)(const fw_workload *work, bool allows_tf32);
    /* Of a map-and-reduce kernel. */
    double (*pass_time)(const fw_target *target, double bytes, double ops);
} fw_device_rules;

extern const fw_device_rules fw_gpu_convolution, fw_cpu_convolution;

#endif
