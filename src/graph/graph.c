#include "graph/graph.h"

#include <string.h>

fw_graph *fw_graph_new(fw_arena *arena) {
    fw_graph *graph = FW_NEW(arena, fw_graph, 1);
    graph->arena = arena;
    graph->interned.arena = arena;
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++) {
        graph->ranges.low.of[symbol] = 1;
        graph->ranges.high.of[symbol] = FW_MAX_ELEMENTS;
    }
    return graph;
}

/* Nodes that stand for a buffer or an effect stay apart from their equals. */
static bool has_identity(fw_op op) {
    return op == FW_SCATTER || op == FW_COPY || fw_stays_unused(op);
}

typedef struct node_key {
    int op, dtype, operands[FW_MOST_LOOP_OPERANDS]; /* a loop has the most */
    fw_shape shape;
    fw_attributes attributes;
} node_key;

enum { KEY_WORDS = sizeof(node_key) / sizeof(uint64_t) };
_Static_assert(KEY_WORDS <= 128, "two words say which of a key's words are kept");

/* Most of a key is zeros. This keeps a bit for each word, and then the words that are not zero.
 * Returns the length in bytes. */
static size_t pack_key(const node_key *key, uint64_t packed[2 + KEY_WORDS]) {
    uint64_t words[KEY_WORDS];
    memcpy(words, key, sizeof words);
    size_t count = 2;
    packed[0] = packed[1] = 0;
    for (int i = 0; i < KEY_WORDS; i++)
        if (words[i]) {
            packed[i / 64] |= UINT64_C(1) << i % 64;
            packed[count++] = words[i];
        }
    return count * sizeof *packed;
}

void fw_graph_reserve(fw_graph *graph, int nodes) {
    graph->nodes.items = FW_NEW(graph->arena, fw_node, nodes);
    graph->nodes.capacity = nodes;
}

int fw_graph_add(fw_graph *graph, fw_node node) {
    if (graph->nodes.count >= FW_MAX_NODES)
        fw_throw(FW_INVALID, "the graph exceeds the limit of %d nodes", FW_MAX_NODES);
    fw_verify_node(graph, &node);
    int number = graph->nodes.count;
    size_t operand_bytes = (size_t)node.operand_count * sizeof(int);
    node.operands = fw_duplicate(graph->arena, node.operands, operand_bytes);
    if (!has_identity(node.op)) {
        node_key key = {node.op, node.dtype, {0}, node.shape, node.attributes};
        memcpy(key.operands, node.operands, operand_bytes);
        uint64_t packed[2 + KEY_WORDS];
        size_t length = pack_key(&key, packed);
        int equal = fw_table_find(&graph->interned, packed, length);
        if (equal >= 0)
            return equal;
        fw_table_add(&graph->interned, packed, length, number);
    }
    if (node.op == FW_INPUT)
        FW_PUSH(graph->arena, graph->inputs, number);
    FW_PUSH(graph->arena, graph->nodes, node);
    return number;
}

void fw_graph_add_output(fw_graph *graph, int node) {
    if (node < 0)
        fw_throw(FW_INVALID, "an output has no node");
    fw_op op = fw_node_at(graph, node)->op;
    if (op == FW_SEED || op == FW_EXTERNAL || op == FW_WRITE)
        fw_throw(FW_INVALID, "%s has no value to output", fw_ops[op].name);
    FW_PUSH(graph->arena, graph->outputs, node);
}

fw_size fw_shape_elements(const fw_shape *shape) {
    fw_size elements = fw_fixed(1);
    for (int axis = 0; axis < shape->rank; axis++)
        elements = fw_size_multiply(elements, shape->extents[axis]);
    return elements;
}

int fw_count_unit_reductions(fw_arena *arena, const fw_graph *graph, const fw_node *loop) {
    bool *is_body = FW_NEW(arena, bool, graph->nodes.count);
    for (int place = FW_LOOP_BODY; place < fw_end_of_body(loop); place++)
        is_body[loop->operands[place]] = true;
    int count = 0;
    for (int number = graph->nodes.count - 1; number >= 0; number--) {
        const fw_node *node = fw_node_at(graph, number);
        count += is_body[number] && fw_reduces_units(node->op);
        for (int i = 0; is_body[number] && node->op != FW_LOOP && i < node->operand_count; i++)
            is_body[node->operands[i]] = true;
    }
    return count;
}

bool fw_are_opposite_loops(const fw_node *one, const fw_node *other) {
    return one->op == FW_LOOP && other->op == FW_LOOP &&
           one->attributes.is_backwards != other->attributes.is_backwards &&
           fw_shape_equal(&one->shape, &other->shape);
}

bool fw_shape_equal(const fw_shape *a, const fw_shape *b) {
    return a->rank == b->rank &&
           memcmp(a->extents, b->extents, (size_t)a->rank * sizeof(fw_size)) == 0;
}

void fw_shape_strides(const fw_shape *shape, fw_size strides[FW_MAX_RANK]) {
    fw_size stride = fw_fixed(1);
    for (int64_t axis = shape->rank - 1; axis >= 0; axis--) {
        strides[axis] = stride;
        stride = fw_size_multiply(stride, shape->extents[axis]);
    }
}

fw_size fw_node_elements(const fw_graph *graph, int node) {
    return fw_shape_elements(&fw_node_at(graph, node)->shape);
}

int fw_bytes_by_value(const fw_node *node) {
    int64_t elements = node->attributes.by_value ? fw_shape_elements(&node->shape).fixed : 0;
    return (int)elements * fw_dtypes[node->dtype].bytes;
}

fw_size fw_reduced_length(const fw_graph *graph, const fw_node *reduction) {
    const fw_shape *shape = &fw_node_at(graph, reduction->operands[0])->shape;
    fw_size length = fw_fixed(1);
    for (int axis = 0; axis < shape->rank; axis++)
        if (reduction->attributes.axes >> axis & 1)
            length = fw_size_multiply(length, shape->extents[axis]);
    return length;
}

bool fw_is_misaligned(const fw_node *node) {
    return node->op == FW_INPUT && node->attributes.alignment < fw_dtypes[node->dtype].bytes;
}
