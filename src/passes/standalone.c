#include "passes/standalone.h"

#include "graph/build.h"

/* The stream that kernels/cpu/cpu_draws.h generates fastest has this many threads. */
enum { CPU_DRAW_THREADS = 8 };

typedef struct converter {
    const fw_graph *graph;
    bool is_gpu;
    fw_standalone made;
    int *value_of; /* for an old external node, the new node that has its product */
} converter;

static bool spans(fw_size pitch, fw_size line) {
    return pitch.fixed >= line.fixed && pitch.per_batch >= line.per_batch;
}

static bool fit_lines(fw_size along, fw_size across, fw_size line, fw_size lines, fw_size *pitch) {
    *pitch = fw_size_is(lines, 1) ? line : across;
    return (fw_size_is(line, 1) || fw_size_is(along, 1)) && spans(*pitch, line);
}

/* Returns the node to read: what a view shows, if BLAS can step through it, or else the operand. */
static int lay_out(const fw_graph *graph, int operand, fw_matrices *laid) {
    const fw_node *node = fw_node_at(graph, operand);
    const fw_size *extents = node->shape.extents, *strides = node->attributes.strides;
    if (node->op == FW_VIEW && spans(strides[0], fw_fixed(0))) {
        *laid = (fw_matrices){.offset = node->attributes.offset, .stride = strides[0]};
        if (fit_lines(strides[2], strides[1], extents[2], extents[1], &laid->pitch))
            return node->operands[0];
        laid->is_transposed = true;
        if (fit_lines(strides[1], strides[2], extents[1], extents[2], &laid->pitch))
            return node->operands[0];
    }
    *laid = (fw_matrices){.stride = fw_size_multiply(extents[1], extents[2]), .pitch = extents[2]};
    return operand;
}

static int add(fw_graph *graph, fw_node node, int a, int b) {
    const int operands[] = {a, b};
    node.operands = operands;
    node.operand_count = node.op == FW_RESULT ? 1 : 2;
    return fw_graph_add(graph, node);
}

static int add_product(converter *in, fw_graph *graph, const fw_node *external) {
    int left = external->operands[0], right = external->operands[1];
    const fw_dtype given = fw_node_at(graph, left)->dtype;
    const fw_dtype dtype = in->is_gpu ? given : fw_dtypes[given].held_as;
    if (dtype != given) {
        left = fw_add_pointwise(graph, FW_CAST, dtype, &left);
        right = fw_add_pointwise(graph, FW_CAST, dtype, &right);
    }
    const fw_size *extents = fw_node_at(graph, left)->shape.extents;
    fw_product product = {.dtype = dtype,
                          .count = extents[0],
                          .rows = extents[1],
                          .inner = extents[2],
                          .columns = fw_node_at(graph, right)->shape.extents[2]};
    fw_node node = *external;
    node.attributes.value.integer = in->made.products.count;
    node.attributes.is_laid_out = true;
    int left_read = lay_out(graph, left, &product.left);
    int step = add(graph, node, left_read, lay_out(graph, right, &product.right));
    FW_PUSH(graph->arena, in->made.products, product);

    node = (fw_node){.op = FW_RESULT,
                     .dtype = dtype,
                     .shape = {3, {product.count, product.rows, product.columns}},
                     .origin = external->origin};
    int value = add(graph, node, step, 0);
    if (given == FW_F32 && product.inner.fixed && product.columns.fixed &&
        (product.rows.fixed || fw_size_is(product.count, 1))) {
        node.op = FW_MATMUL;
        int ours = add(graph, node, left, right);
        node.op = FW_CHOICE;
        value = add(graph, node, ours, value);
    }
    return dtype == given ? value : fw_add_pointwise(graph, FW_CAST, given, &value);
}

static int convert(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    converter *in = state;
    if (node->op == FW_EXTERNAL && node->attributes.is_product)
        return in->value_of[number] = add_product(in, graph, node);
    if (node->op == FW_EXTERNAL || node->op == FW_CHOICE || node->attributes.by_value ||
        (node->dtype == FW_OPAQUE && node->op != FW_SEED))
        fw_throw(FW_INVALID, "node %%%d (%s) needs the Python host", number, fw_ops[node->op].name);
    if (node->op == FW_RESULT)
        return in->value_of[fw_node_at(in->graph, number)->operands[0]];
    if (fw_is_draw(node->op)) {
        node->attributes.width = in->is_gpu ? FW_VECTOR_BYTES / fw_dtypes[node->dtype].bytes : 1;
        node->attributes.threads = in->is_gpu ? 1 : CPU_DRAW_THREADS;
    }
    return fw_graph_add(graph, *node);
}

fw_standalone fw_make_standalone(fw_arena *arena, const fw_graph *graph, bool is_gpu) {
    converter in = {graph, is_gpu, {0}, FW_NEW(arena, int, graph->nodes.count)};
    fw_graph *converted = fw_rebuild(arena, graph, convert, &in, NULL);
    converted->batches = graph->batches;
    in.made.graph = converted;
    return in.made;
}
