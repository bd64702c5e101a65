/* Keeps a cross-entropy from holding all its logits. Each chunk of rows goes through the softmax,
 * the loss and their gradients before the next is made. The gradients of the weights and of the
 * bias add up from chunk to chunk. */
#include "graph/build.h"
#include "passes/logits_region.h"
#include "passes/passes.h"

enum {
    CHUNK_BYTES = 256 << 20,
    /* Each chunk reads all the weights, and adds to all of their gradient. */
    FEWEST_ROWS = 2048,
    MOST_CHUNKS = 32,
    MOST_SHARES = 4,
    TILE_ROWS = 128
};

typedef struct chunker {
    fw_arena *arena;
    const fw_graph *old;
    fw_graph *graph;
    fw_logits_region region;
    fw_size step;        /* rows in a chunk, but for the last */
    fw_size first, rows; /* of the current one */
    int count;           /* of those before it */
    int *renamed;        /* for the nodes outside; and for those that are wanted, so far */
    int *in_chunk;
} chunker;

static fw_shape chunk_shape(const chunker *in, int64_t width) {
    return width > 1 ? (fw_shape){2, {in->rows, fw_fixed(width)}} : (fw_shape){1, {in->rows}};
}

/* The chunk's part of a matmul's operand that lies outside. */
static int slice(const chunker *in, int operand, int axis) {
    fw_operand part = fw_viewed_operand(in->graph, in->renamed[operand]);
    part.shape.extents[axis] = in->rows;
    return fw_add_view(in->graph, part.node, &part.shape, part.strides,
                       fw_size_add(part.offset, fw_size_multiply(in->first, part.strides[axis])));
}

/* The chunk's rows of any other operand. */
static int rows_of(const chunker *in, int operand) {
    fw_size width;
    if (in->region.nodes[operand].role)
        return in->in_chunk[operand];
    if (!fw_node_at(in->old, operand)->shape.rank)
        return in->renamed[operand];
    fw_size_divide(fw_node_elements(in->old, operand), in->region.rows, &width);
    const fw_shape shape = chunk_shape(in, width.fixed);
    return fw_add_view(in->graph, in->renamed[operand], &shape, (fw_size[]){width, fw_fixed(1)},
                       fw_size_multiply(in->first, width));
}

static int add_matmul(const chunker *in, fw_node matmul, bool sums_rows) {
    const fw_size one = fw_fixed(1), classes = fw_fixed(in->region.classes);
    int operands[3];
    for (int i = 0; i < matmul.operand_count; i++) {
        const int old = matmul.operands[i];
        const fw_row_role role = in->region.nodes[old].role;
        if (role == FW_TURNED)
            operands[i] =
                fw_add_view(in->graph, in->in_chunk[old], &(fw_shape){3, {one, classes, in->rows}},
                            (fw_size[]){fw_fixed(0), one, classes}, fw_fixed(0));
        else if (role)
            operands[i] = fw_add_reshape(in->graph, in->in_chunk[old],
                                         &(fw_shape){3, {one, in->rows, classes}});
        else
            operands[i] = sums_rows ? slice(in, old, 2 - i)
                          : i == 1  ? in->renamed[old]
                                    : slice(in, old, 1);
    }
    matmul.shape.extents[1] = sums_rows ? matmul.shape.extents[1] : in->rows;
    matmul.operands = operands;
    return fw_graph_add(in->graph, matmul);
}

static int add_gather(const chunker *in, fw_node gather) {
    const int positions = rows_of(in, gather.operands[1]);
    const fw_node model = *fw_node_at(in->graph, positions);
    const fw_node skipped = {FW_SIZE, FW_I64,
                             .attributes.offset =
                                 fw_size_multiply(in->first, fw_fixed(in->region.classes)),
                             .origin = gather.origin};
    gather.shape = model.shape;
    return fw_add_like(
        in->graph, &gather, FW_GATHER, in->in_chunk[gather.operands[0]],
        fw_add_like(in->graph, &model, FW_SUB, positions, fw_graph_add(in->graph, skipped)));
}

static int add_to_chunk(const chunker *in, int number) {
    fw_node node = *fw_node_at(in->old, number);
    const bool sums_rows = in->region.nodes[number].role == FW_SUMS_ROWS;
    const fw_shape shape = chunk_shape(in, in->region.nodes[number].width);
    if (node.op == FW_MATMUL) {
        const int product = add_matmul(in, node, sums_rows);
        return sums_rows ? product : fw_add_reshape(in->graph, product, &shape);
    }
    if (node.op == FW_GATHER)
        return add_gather(in, node);
    int operands[3] = {0};
    for (int i = 0; i < node.operand_count; i++)
        operands[i] = rows_of(in, node.operands[i]);
    if (node.op == FW_VIEW)
        return in->region.nodes[node.operands[0]].width > 1 || shape.rank == 1
                   ? operands[0]
                   : fw_add_view(in->graph, operands[0], &shape,
                                 (fw_size[]){fw_fixed(1), fw_fixed(0)}, fw_fixed(0));
    if (fw_is_reduce(node.op)) {
        node.shape = (fw_shape){1, {sums_rows ? fw_fixed(in->region.classes) : in->rows}};
        node.attributes.axes = sums_rows ? 1 : 2;
    } else {
        node.shape = shape;
    }
    node.operands = operands;
    return fw_graph_add(in->graph, node);
}

/* An epilogue that loaded a float32 sum would hold up a product of half precision. So such a share
 * is stored rounded, and a pass adds up several at a time. */
static int add_to_sum(const chunker *in, int number, bool is_last) {
    const fw_node *old = fw_node_at(in->old, number);
    const fw_dtype stored = fw_node_at(in->old, old->operands[0])->dtype;
    const fw_node model = *fw_node_at(in->graph, in->in_chunk[number]);
    const bool is_rounded = stored != model.dtype;
    int sum = in->in_chunk[number];
    if (is_rounded)
        sum = fw_add_cast(in->graph,
                          fw_add_prompt_copy(in->graph, fw_add_cast(in->graph, sum, stored)),
                          model.dtype);
    if (in->count)
        sum = fw_add_like(in->graph, &model, FW_ADD, sum, in->renamed[number]);
    return is_last || (is_rounded && (in->count + 1) % MOST_SHARES)
               ? sum
               : fw_add_prompt_copy(in->graph, sum);
}

/* Puts the chunk's rows among those that the earlier chunks have made. */
static int add_to_rows(const chunker *in, int number) {
    const int share = in->in_chunk[number];
    const bool is_first = !in->count;
    fw_node whole = *fw_node_at(in->graph, share);
    whole.shape.extents[0] = in->region.rows;
    const int base = is_first ? fw_add_view(in->graph, fw_add_constant(in->graph, &whole, 0),
                                            &whole.shape, NULL, fw_fixed(0))
                              : in->renamed[number];
    const int operands[] = {base, fw_add_prompt_copy(in->graph, share)};
    return fw_graph_add(in->graph, (fw_node){FW_INSERT,
                                             whole.dtype,
                                             whole.shape,
                                             {.starts = {in->first}},
                                             2,
                                             whole.origin,
                                             operands});
}

static void add_chunks(chunker *in) {
    for (bool is_last = false; !is_last; in->count++) {
        in->first = fw_size_multiply(in->step, fw_fixed(in->count));
        const fw_size left = fw_size_subtract(in->region.rows, in->first);
        is_last = left.varying ? fw_size_equal(left, in->step) : left.fixed <= in->step.fixed;
        in->rows = is_last ? left : in->step;
        for (int number = in->region.product; number < in->old->nodes.count; number++) {
            if (!in->region.nodes[number].role)
                continue;
            in->in_chunk[number] = add_to_chunk(in, number);
            if (in->region.nodes[number].is_wanted)
                in->renamed[number] = in->region.nodes[number].role == FW_SUMS_ROWS
                                          ? add_to_sum(in, number, is_last)
                                          : add_to_rows(in, number);
        }
    }
}

static int rewrite(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    chunker *in = state;
    in->graph = graph;
    if (number == in->region.product)
        add_chunks(in);
    if (in->region.nodes[number].role)
        return in->region.nodes[number].is_wanted
                   ? fw_add_reshape(graph, in->renamed[number], &node->shape)
                   : FW_DROPPED;
    for (int i = 0; i < node->operand_count; i++)
        if (operands[i] == FW_DROPPED)
            return FW_DROPPED;
    return in->renamed[number] = fw_graph_add(graph, *node);
}

/* The rows of a chunk, or 0 if the product is not to be cut. */
static fw_size choose_step(const fw_graph *graph, const fw_node *product, fw_sizes sizes) {
    const fw_size *extents = product->shape.extents, none = {0};
    if (product->op != FW_MATMUL || !fw_size_is(extents[0], 1) || extents[2].varying)
        return none;
    const int64_t rows = fw_size_at(extents[1], sizes);
    const int64_t bytes =
        rows * extents[2].fixed * fw_dtypes[fw_node_at(graph, product->operands[0])->dtype].bytes;
    int64_t count =
        fw_min(fw_min(fw_ceil_divide(bytes, CHUNK_BYTES), rows / FEWEST_ROWS), MOST_CHUNKS);
    if (!extents[1].varying)
        return count < 2 ? none : fw_fixed(fw_ceil_divide(rows, count * TILE_ROWS) * TILE_ROWS);
    fw_size step = none;
    while (count > 1 && !fw_size_divide(extents[1], fw_fixed(count), &step))
        count--;
    return count < 2 ? none : step;
}

const fw_graph *fw_chunk_logits(fw_arena *arena, const fw_graph *graph, fw_ranges ranges) {
    /* From the last on, since a rewrite renumbers only what follows its product. */
    for (int product = graph->nodes.count - 1; product >= 0; product--) {
        const fw_size step = choose_step(graph, fw_node_at(graph, product), fw_usual_sizes(ranges));
        if (fw_size_is(step, 0))
            continue;
        const fw_logits_region found = fw_find_logits_region(arena, graph, ranges, product);
        if (!found.nodes)
            continue;
        int moved = 0;
        for (int number = 0; number < graph->nodes.count; number++)
            moved += found.goes_first[number];
        const fw_graph *ordered = fw_reorder(arena, graph, found.goes_first);
        const int count = ordered->nodes.count;
        chunker in = {arena,
                      ordered,
                      .region = fw_find_logits_region(arena, ordered, ranges, moved),
                      step,
                      .renamed = FW_NEW(arena, int, count),
                      FW_NEW(arena, int, count)};
        graph = fw_rebuild(arena, ordered, rewrite, &in, NULL);
    }
    return graph;
}
