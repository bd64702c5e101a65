#include "skeletons/conv/workload.h"

#include <math.h>

static fw_conv_operand with_three_axes(const fw_operand *given) {
    fw_conv_operand operand = {.node = given->node,
                               .offset = given->offset,
                               .outer = given->strides[0],
                               .channel = given->strides[1].fixed,
                               .extents = {1, 1, 1}};
    for (int64_t axis = 2; axis < given->shape.rank; axis++) {
        operand.strides[axis + FW_SPACE - given->shape.rank] = given->strides[axis].fixed;
        operand.extents[axis + FW_SPACE - given->shape.rank] = given->shape.extents[axis].fixed;
    }
    return operand;
}

fw_convolution fw_convolution_of(const fw_graph *graph, const fw_group *group) {
    const fw_attributes *attributes = &fw_node_at(graph, group->anchor)->attributes;
    const fw_operand *operands = group->operands.items;
    return (fw_convolution){.input = with_three_axes(&operands[0]),
                            .weights = with_three_axes(&operands[1]),
                            .groups = attributes->groups,
                            .group_inputs = operands[0].shape.extents[1].fixed / attributes->groups,
                            .group_outputs = group->levels[0].channels / attributes->groups,
                            .transposed = attributes->transposed,
                            .operand_dtype = fw_node_at(graph, operands[0].node)->dtype,
                            .sum_dtype = fw_node_at(graph, group->anchor)->dtype,
                            .level_count = group->level_count,
                            .levels = group->levels};
}

static double bytes_of(const fw_graph *graph, int node, fw_sizes sizes) {
    return (double)fw_size_at(fw_node_elements(graph, node), sizes) *
           fw_dtypes[fw_node_at(graph, node)->dtype].bytes;
}

static void count_ops(fw_workload *work, int number) {
    const fw_level *level = &work->conv->levels[number];
    for (int i = 1; i < level->nodes.count; i++) {
        fw_op op = fw_node_at(work->graph, level->nodes.items[i].node)->op;
        bool once = level->nodes.items[i].order == FW_POSITIONS_ONLY && !fw_is_reduce(op);
        (once ? work->position_ops : work->channel_ops)[number] += fw_op_cost(op);
    }
    for (int i = 0; i < level->results.count; i++)
        (level->results.items[i].order == FW_POSITIONS_ONLY ? work->position_ops
                                                            : work->channel_ops)[number]++;
    work->reduces |= level->reduces;
}

fw_workload fw_survey_convolution(const fw_offer *offer, const fw_convolution *conv) {
    const fw_graph *graph = offer->graph;
    const fw_ranges ranges = offer->planning->ranges;
    fw_sizes sizes;
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        sizes.of[symbol] =
            (int64_t)sqrt((double)ranges.low.of[symbol] * (double)ranges.high.of[symbol]);
    const fw_level *first = conv->levels, *last = fw_output_level(conv);
    const fw_node *convolution = fw_node_at(graph, fw_level_source(first));
    fw_workload work = {.target = offer->planning->target,
                        .preference = offer->planning->preference,
                        .graph = graph,
                        .conv = conv,
                        .samples = (double)fw_size_at(first->samples, sizes),
                        .operand_bytes = fw_dtypes[conv->operand_dtype].bytes,
                        .sum_bytes = fw_dtypes[convolution->dtype].bytes,
                        .terms = conv->group_inputs,
                        .input_bytes = bytes_of(graph, convolution->operands[0], sizes)};
    work.products = work.samples * (double)(fw_level_positions(first) * first->channels);
    for (int axis = 0; axis < FW_SPACE; axis++) {
        work.terms *= first->windows[axis].size;
        work.products /= conv->transposed ? first->windows[axis].stride : 1;
    }
    work.products *= (double)work.terms;
    for (int i = 0; i < last->results.count; i++)
        work.stored_bytes += bytes_of(graph, last->results.items[i].node, sizes);
    for (int level = 0; level < conv->level_count; level++)
        count_ops(&work, level);
    return work;
}

double fw_all_epilogue_ops(const fw_workload *work) {
    double ops = 0;
    for (int number = 0; number < work->conv->level_count; number++) {
        const fw_level *level = &work->conv->levels[number];
        double channels = (double)level->channels, taps = number > 0;
        for (int axis = 0; axis < FW_SPACE; axis++)
            taps *= level->windows[axis].size;
        ops += work->samples * (double)fw_level_positions(level) *
               ((work->channel_ops[number] + 2 * taps) * channels + work->position_ops[number]);
    }
    return ops;
}

double fw_time_with_rest(const fw_offer *offer, const fw_workload *work, double time) {
    if (offer->group->level_count == offer->whole->level_count &&
        fw_last_level(offer->group)->nodes.count == fw_last_level(offer->whole)->nodes.count)
        return time;
    const fw_convolution whole = fw_convolution_of(offer->graph, offer->whole);
    const fw_workload all = fw_survey_convolution(offer, &whole);
    /* A near tie goes to the kernel that needs less memory. */
    return 1.05 * time + fw_pass_time(work->target, work->stored_bytes + all.stored_bytes,
                                      fw_all_epilogue_ops(&all) - fw_all_epilogue_ops(work));
}

fw_taps fw_taps_of(const fw_convolution *conv, int axis) {
    fw_window window = conv->levels[0].windows[axis];
    return conv->transposed
               ? (fw_taps){window.size, window.stride, 1, window.padding, -window.dilation}
               : (fw_taps){window.size, 1, window.stride, -window.padding, window.dilation};
}

void fw_define_convolved(fw_text *source, const fw_parameters *parameters,
                         const fw_convolution *conv) {
    fw_define_pointer(source, "INPUT", parameters, conv->input.node, conv->input.offset);
    fw_define_pointer(source, "WEIGHTS", parameters, conv->weights.node, conv->weights.offset);
    fw_append(source, "#define FW_SAMPLE_STRIDE (%s)\n",
              fw_emit_size(source->arena, conv->input.outer, "fw_i64"));
    int64_t outer = conv->weights.outer.fixed, inner = conv->weights.channel;
    fw_define(source, "CHANNEL_STRIDE", conv->input.channel);
    fw_define(source, "WEIGHT_GROUP_STRIDE",
              outer * (conv->transposed ? conv->group_inputs : conv->group_outputs));
    fw_define(source, "WEIGHT_OUTPUT_STRIDE", conv->transposed ? inner : outer);
    fw_define(source, "WEIGHT_INPUT_STRIDE", conv->transposed ? outer : inner);
    fw_define(source, "GROUP_INPUTS", conv->group_inputs);
    fw_define(source, "GROUP_OUTPUTS", conv->group_outputs);
    fw_define(source, "IS_TRANSPOSED", conv->transposed);
    fw_append(source, "#define FW_OPERAND_TYPE %s\n#define FW_SUM_TYPE %s\n",
              fw_dtypes[conv->operand_dtype].name, fw_dtypes[conv->sum_dtype].name);
    fw_append(source, "#define FW_TRANSPOSED_AXES {");
    for (int axis = 0; axis < FW_SPACE; axis++) {
        const fw_window window = conv->levels->windows[axis];
        const int64_t fields[] = {window.size,
                                  window.stride,
                                  window.padding,
                                  window.dilation,
                                  conv->input.extents[axis],
                                  conv->input.strides[axis],
                                  conv->weights.strides[axis]};
        fw_append(source, "%s,", fw_emit_braced(source->arena, fields, FW_COUNT(fields)));
    }
    fw_append(source, "}\n");
}
