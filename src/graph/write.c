/* Prints a graph in the text form (docs/graph.md). */
#include <inttypes.h>

#include "graph/graph.h"

static void write_size(fw_text *text, fw_size size) {
    fw_polynomial expanded;
    fw_expand(size, &expanded);
    if (!expanded.count)
        fw_append(text, "0");
    for (int i = 0; i < expanded.count; i++) {
        fw_append(text, i ? "%+" PRId64 : "%" PRId64, expanded.items[i].coefficient);
        for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
            for (int n = fw_power_of(expanded.items[i].powers, symbol); n > 0; n--)
                fw_append(text, "%c", 'b' + symbol);
    }
}

static void write_sizes(fw_text *text, const char *prefix, const fw_size *sizes, int64_t count) {
    fw_append(text, "%s[", prefix);
    for (int i = 0; i < count; i++) {
        fw_append(text, "%s", i ? "," : "");
        write_size(text, sizes[i]);
    }
    fw_append(text, "]");
}

static void write_windows(fw_text *text, const fw_node *node) {
    const char *const keys[] = {" window=", " strides=", " padding=", " dilation="};
    for (int i = 0; i < FW_COUNT(keys); i++) {
        fw_size list[FW_MAX_WINDOW_RANK];
        for (int axis = 0; axis < node->shape.rank; axis++) {
            fw_window window = node->attributes.windows[axis];
            const int32_t fields[] = {window.size, window.stride, window.padding, window.dilation};
            list[axis] = fw_fixed(fields[i]);
        }
        write_sizes(text, keys[i], list, node->shape.rank);
    }
    if (node->op == FW_CONVOLUTION)
        fw_append(text, " groups=%d%s%s%s", node->attributes.groups,
                  node->attributes.transposed ? " transposed" : "",
                  node->attributes.channels_last ? " channels_last" : "",
                  node->attributes.allows_cudnn ? " cudnn" : "");
}

static void write_attributes(fw_text *text, const fw_node *node) {
    const fw_attributes *attributes = &node->attributes;
    if (node->op == FW_INPUT) {
        fw_append(text, " align=%" PRId64 "%s", attributes->alignment,
                  attributes->by_value ? " by_value" : "");
    } else if (node->op == FW_CONSTANT && fw_dtypes[node->dtype].floating) {
        fw_append(text, " value=%.17g", attributes->value.real);
    } else if (node->op == FW_LOOP) {
        fw_append(text, "%s", attributes->is_backwards ? " backwards" : "");
    } else if (node->op == FW_CONSTANT || node->op == FW_CARRIED) {
        fw_append(text, " value=%" PRId64, attributes->value.integer);
    } else if (node->op == FW_SIZE) {
        fw_append(text, " value=");
        write_size(text, attributes->offset);
    } else if (node->op == FW_VIEW || node->op == FW_WRITE) {
        write_sizes(text, " strides=", attributes->strides, node->shape.rank);
        fw_append(text, " offset=");
        write_size(text, attributes->offset);
    } else if (node->op == FW_INSERT) {
        write_sizes(text, " starts=", attributes->starts, node->shape.rank);
    } else if (node->op == FW_SCATTER && attributes->value.integer != FW_REPLACES) {
        fw_append(text, attributes->value.integer == FW_ADDS ? " adds" : " keeps_largest");
    } else if (fw_is_attention(node->op)) {
        const char *const weightings[] = {"", " softmax", " safe_softmax"};
        fw_append(text, "%s%s", weightings[attributes->weighting],
                  attributes->is_causal ? " causal" : "");
        if (node->op != FW_ATTENTION)
            fw_append(text, " scale=%.17g", attributes->value.real);
    } else if (fw_is_draw(node->op)) {
        fw_append(text, " width=%" PRId64 " threads=%" PRId64, attributes->width,
                  attributes->threads);
    } else if (fw_sweeps(node->op)) {
        fw_size axes[FW_MAX_RANK];
        int count = 0;
        for (int axis = 0; axis < FW_MAX_RANK; axis++)
            if (attributes->axes >> axis & 1)
                axes[count++] = fw_fixed(axis);
        write_sizes(text, " axes=", axes, count);
    } else if (fw_ops[node->op].class == FW_CLASS_WINDOW) {
        write_windows(text, node);
    }
    fw_append(text, "%s%s", attributes->allows_tf32 ? " tf32" : "",
              attributes->library_allows_tf32 ? " library_tf32" : "");
}

void fw_graph_write(const fw_graph *graph, fw_text *text) {
    fw_append(text, "fusewright-graph %d\n", FW_GRAPH_VERSION);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        fw_append(text, "%%%d = %s ", number, fw_ops[node->op].name);
        write_sizes(text, fw_dtypes[node->dtype].name, node->shape.extents, node->shape.rank);
        for (int i = 0; i < node->operand_count; i++)
            fw_append(text, " %%%d", node->operands[i]);
        write_attributes(text, node);
        if (node->origin != FW_NO_ORIGIN)
            fw_append(text, " @%d", node->origin);
        fw_append(text, "\n");
    }
    for (int i = 0; i < graph->outputs.count; i++)
        fw_append(text, "output %%%d\n", graph->outputs.items[i]);
}
