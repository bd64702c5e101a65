/* What the convolution skeleton shares between GPUs and CPUs.
 *
 * A task takes a few positions of the last level, for a tile of channels. Each level asks the one
 * before for the positions that its windows cover, a tile at a time, and level 0 convolves. The
 * positions of a tile lie at constant offsets from its corner. A tile that would overhang the last
 * level, or the channels, is moved back; some results are then stored twice, with the same bits. */
#include "conv_padding.h"

#define FW_FUSED_ADD FW_EXPAND(fw_fma_, FW_SUM_TYPE, )
#define FW_WIDEN FW_EXPAND(fw_widen_, FW_OPERAND_TYPE, )
typedef FW_EXPAND(fw_, FW_SUM_TYPE, ) scalar;
#ifdef __CUDACC__
typedef FW_EXPAND(fw_stored_, FW_OPERAND_TYPE, ) operand;
#else
typedef FW_EXPAND(fw_misaligned_, FW_OPERAND_TYPE, ) operand;
#endif

typedef struct corner {
    fw_signed_index at[3];
} corner;

/* Output o and tap k meet at input (o * down + shift + k * step) / up, if that is whole. So `up` is
 * a transposed convolution's stride, and an output's remainder by it is its phase. */
typedef struct tap_axis {
    int taps, up, down, shift, step;
    int is_unrolled, cases; /* on a GPU: see src/skeletons/conv/direct_gpu.h */
    fw_signed_index extent, input_stride, weight_stride;
} tap_axis;

typedef struct level_axis {
    fw_signed_index extent;
    int strays;    /* a tile may hold positions outside the extent, which count for nothing */
    int size, box; /* of the window that makes this level, and of the part in one tile below */
    int stride, padding, dilation;
} level_axis;

/* A task takes each residue in turn, so that all positions of a tile, and of a warp, share a phase.
 * The next three count in steps of `residues` positions. */
typedef struct task_axis {
    int residues;
    fw_signed_index tasks, step, span;
} task_axis;

typedef struct worker {
    fw_index sample, first_channel;
    int repeated; /* channels at the front that another lane has too */
    const operand *input;
    const void *weights;
    int has_odd_weight; /* one that is not finite; kept for a transposed convolution on a GPU */
} worker;

/* Generated: these three, and offset_in_level<n>(axis, position in the tile). */
FW_INLINE tap_axis taps_along(int axis);
FW_INLINE level_axis level_along(int level, int axis);
FW_INLINE task_axis tasks_along(int axis);
FW_INLINE fw_signed_index offset_in_level0(int axis, int r);
/* The last level's. */
FW_INLINE void compute_and_store(const fw_arguments *a, const worker *self, corner origin);

FW_INLINE fw_signed_index lesser(fw_signed_index a, fw_signed_index b) {
    return a < b ? a : b;
}

FW_INLINE int phase_of(tap_axis axis, fw_signed_index output) {
    if ((axis.up & (axis.up - 1)) == 0)
        return (int)((output * axis.down + axis.shift) & (axis.up - 1));
    int phase = (int)((output * axis.down + axis.shift) % axis.up);
    return phase < 0 ? phase + axis.up : phase;
}

FW_INLINE fw_signed_index first_input(tap_axis axis, fw_signed_index output) {
    if (axis.up == 2)
        return (output * axis.down + axis.shift) >> 1;
    return (output * axis.down + axis.shift - phase_of(axis, output)) / axis.up;
}

FW_INLINE int meets(tap_axis axis, int phase, int tap) {
    return (phase + tap * axis.step) % axis.up == 0;
}

/* From first_input of an output to what a tap reads for it. */
FW_INLINE fw_signed_index input_offset(tap_axis axis, int phase, int tap) {
    return (phase + tap * axis.step) / axis.up;
}

FW_INLINE fw_signed_index weight_offset(fw_index channel, int input_channel) {
    fw_signed_index group = (fw_signed_index)(channel / FW_GROUP_OUTPUTS),
                    within = (fw_signed_index)(channel % FW_GROUP_OUTPUTS);
    return FW_WEIGHT_GROUP_STRIDE * group + FW_WEIGHT_OUTPUT_STRIDE * within +
           FW_WEIGHT_INPUT_STRIDE * input_channel;
}

FW_INLINE fw_signed_index tap_offset(fw_u32 tap) {
    const fw_signed_index deep = taps_along(0).weight_stride, high = taps_along(1).weight_stride,
                          wide = taps_along(2).weight_stride;
    /* The last two terms vanish for dense weights. */
    return (fw_signed_index)tap * wide +
           (fw_signed_index)(tap / FW_TAPS_WIDE) * (high - FW_TAPS_WIDE * wide) +
           (fw_signed_index)(tap / FW_TAPS_WIDE / FW_TAPS_HIGH) * (deep - FW_TAPS_HIGH * high);
}

/* Of the element `e` of the tile of level 0 at `origin`. */
FW_INLINE scalar resum(const fw_arguments *a, const worker *self, corner origin, int e) {
    fw_signed_index place[3];
    FW_UNROLL for (int axis = 0; axis < 3; axis++) {
        place[axis] = origin.at[axis] + offset_in_level0(axis, e % FW_POSITIONS);
    }
    return sum_within_input(a, self->sample, self->first_channel + e / FW_POSITIONS, place);
}

FW_INLINE fw_index first_channel_of(fw_index tile) {
    return tile / FW_GROUP_TILES * FW_GROUP_OUTPUTS +
           lesser((fw_signed_index)(tile % FW_GROUP_TILES) * FW_TILE_CHANNELS,
                  FW_GROUP_OUTPUTS - FW_TILE_CHANNELS);
}

FW_INLINE fw_signed_index first_position(int axis, fw_index task, int residue) {
    const task_axis along = tasks_along(axis);
    fw_signed_index count =
        (level_along(FW_LAST_LEVEL, axis).extent - residue + along.residues - 1) / along.residues;
    return lesser((fw_signed_index)task * along.step, count - along.span) * along.residues +
           residue;
}

FW_INLINE void run_task(const fw_arguments *a, worker *self, fw_index task) {
    const task_axis deep = tasks_along(0), high = tasks_along(1), wide = tasks_along(2);
    self->sample = task / (deep.tasks * high.tasks * wide.tasks);
    self->input =
        FW_INPUT + (fw_i64)self->sample * FW_SAMPLE_STRIDE +
        (fw_i64)(self->first_channel / FW_GROUP_OUTPUTS) * FW_GROUP_INPUTS * FW_CHANNEL_STRIDE;
    FW_ROLLED for (int turn = 0; turn < deep.residues * high.residues * wide.residues; turn++) {
        corner origin = {{first_position(0, task / (high.tasks * wide.tasks) % deep.tasks,
                                         turn / (high.residues * wide.residues)),
                          first_position(1, task / wide.tasks % high.tasks,
                                         turn / wide.residues % high.residues),
                          first_position(2, task % wide.tasks, turn % wide.residues)}};
        compute_and_store(a, self, origin);
    }
}
