/* What the convolution skeletons and the library's cost model share. */
#ifndef FW_SKELETONS_CONV_WORKLOAD_H
#define FW_SKELETONS_CONV_WORKLOAD_H

#include "skeletons/skeleton.h"

/* The input or the weights, with three axes of space as in fw_level. */
typedef struct fw_conv_operand {
    int node;
    fw_size offset, outer; /* the outer stride is the batch's, or the weights' first axis's */
    int64_t channel, strides[FW_SPACE], extents[FW_SPACE];
} fw_conv_operand;

typedef struct fw_convolution {
    fw_conv_operand input, weights;
    int64_t groups, group_inputs, group_outputs; /* PyTorch's groups, and the channels of each */
    bool transposed;
    fw_dtype operand_dtype, sum_dtype;
    int level_count;
    const fw_level *levels;
} fw_convolution;

fw_convolution fw_convolution_of(const fw_graph *graph, const fw_group *group);

static inline const fw_level *fw_output_level(const fw_convolution *conv) {
    return &conv->levels[conv->level_count - 1];
}

/* A convolution and its epilogue as the rules see it. Counts are those at the middle of the plan's
 * batch sizes. */
typedef struct fw_workload {
    const fw_target *target;
    fw_preference preference;
    const fw_graph *graph;
    const fw_convolution *conv;
    double samples;
    int operand_bytes, sum_bytes;
    int64_t terms; /* of one output, in all phases together */
    double products, input_bytes, stored_bytes;
    bool reduces;
    /* Simple instructions at each level, for a position: for each channel, and for all. */
    double channel_ops[FW_MAX_LEVELS], position_ops[FW_MAX_LEVELS];
} fw_workload;

/* The result points to `conv`. */
fw_workload fw_survey_convolution(const fw_offer *offer, const fw_convolution *conv);
/* The simple instructions of all the levels, done once each. */
double fw_all_epilogue_ops(const fw_workload *work);
/* Adds to a kernel's time that of a further one for what it leaves of the offer's epilogue. */
double fw_time_with_rest(const fw_offer *offer, const fw_workload *work, double time);

/* As tap_axis in kernels/common/conv_tasks.h. */
typedef struct fw_taps {
    int64_t count, up, down, shift, step;
} fw_taps;

fw_taps fw_taps_of(const fw_convolution *conv, int axis);
/* Defines the dtypes, the addresses of the input and the weights, their strides between channels,
 * and what kernels/common/conv_padding.h reads. */
void fw_define_convolved(fw_text *source, const fw_parameters *parameters,
                         const fw_convolution *conv);

#endif
