/* The GEMV skeleton: products of a few rows on Hopper, with their prologues and epilogues. Products
 * that share their left factor may share a launch. */
#include "skeletons/gemv/gemv.h"

#include <inttypes.h>
#include <math.h>

#include "lower/layout.h"
#include "skeletons/gemm/epilogue.h"

enum {
    /* Converting weights in a pass of their own would cost more than so many rows do. */
    MOST_CONVERTING_ROWS = 64,
    /* In float32, fewer are a row network's. */
    FEWEST_EXACT_WEIGHTS = 1 << 16,
    DEPTH_MULTIPLE = 16,
    MOST_LINES = 1 << 30,
    MOST_PRODUCTS = 4,
    MOST_NODES = 64
};

/* Whether a factor's lines run along K, and start at whole vectors. */
static bool has_lines(const fw_offer *offer, int side) {
    const fw_operand *factor = &offer->group->operands.items[side];
    const fw_node *node = fw_node_at(offer->graph, fw_buffer_owner(offer->graph, factor->node));
    return fw_size_is(factor->strides[2 - side], 1) &&
           fw_is_whole_vectors(factor->offset, node->dtype) &&
           (fw_size_is(factor->shape.extents[1 + side], 1) ||
            fw_is_whole_vectors(factor->strides[1 + side], node->dtype)) &&
           (node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES) &&
           !node->attributes.by_value;
}

static fw_match match(const fw_offer *offer) {
    const fw_node *anchor = fw_anchor_of(offer);
    if (anchor->op != FW_MATMUL || !fw_gpu_of(offer->planning->target)->is_hopper ||
        offer->planning->preference != FW_PREFER_FASTER || fw_patches_of(offer->graph, anchor))
        return (fw_match){0};
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, anchor);
    const int64_t n = fw_if_fixed(shape.n), k = fw_if_fixed(shape.k);
    const bool is_half = fw_dtypes[shape.dtype].bytes == 2;
    /* A plan keeps to a cell of rows only where the TMA GEMM is a rival. */
    const bool has_cell =
        fw_suits_tma_gemm(offer->planning->target, offer->graph, anchor, &offer->planning->ranges);
    const int64_t rows = has_cell ? fw_tuned_extents(offer).most_m
                                  : fw_size_at(shape.m, offer->planning->ranges.high);
    return (fw_match){.fits =
                          fw_size_is(shape.count, 1) && n > 1 && k && k % DEPTH_MULTIPLE == 0 &&
                          fw_max(n, k) <= MOST_LINES &&
                          (is_half || (shape.dtype == FW_F32 && n * k >= FEWEST_EXACT_WEIGHTS)) &&
                          rows <= (is_half && fw_may_convert_weights(offer) ? MOST_CONVERTING_ROWS
                                                                            : FW_GEMV_ROWS) &&
                          has_lines(offer, 0) && has_lines(offer, 1)};
}

/* Products that could share a launch must all come here, so it has no term that parts them. */
static double cost(const fw_offer *offer) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const fw_gemv_tiling tiling = fw_tile_gemv(offer);
    if (offer->group->level_count > 1 || !tiling.n)
        return INFINITY;
    const double bytes = (double)(shape.n.fixed * shape.k.fixed * fw_dtypes[shape.dtype].bytes);
    return 1.4e-6 + 0.9 * bytes / fw_bandwidth(offer->planning->target) +
           fw_time_left_to_do(offer, tiling.most_m * shape.n.fixed);
}

static bool joins(const fw_offer *offer, const fw_group *other) {
    const fw_group *first = offer->group;
    int products = 2, nodes = first->levels->nodes.count + other->levels->nodes.count;
    for (const fw_group *group = first->sibling; group; group = group->sibling, products++)
        nodes += group->levels->nodes.count;
    return products <= MOST_PRODUCTS && nodes <= MOST_NODES &&
           fw_operands_equal(first->operands.items, other->operands.items) &&
           !first->prologues[0] == !other->prologues[0] &&
           first->weight_bytes == other->weight_bytes;
}

/* One product's programs. Those of factors that are read as they lie are NULL. */
typedef struct lowered_product {
    const fw_group *group;
    const fw_program *epilogue, *own_weights, *partners_weights;
} lowered_product;

typedef struct builder {
    const fw_offer *offer;
    fw_lowering lowering;
    fw_alignment *alignment;
    fw_gemv_tiling tiling;
    fw_kernel kernel;
    fw_text source;
    FW_LIST(const fw_program *) programs;
    int64_t reach;
} builder;

static const fw_program *add_program(builder *in, const fw_program *program) {
    fw_arena *arena = in->source.arena;
    FW_PUSH(arena, in->programs, program); /* NOLINT(*-sizeof-expression): of pointers */
    for (int i = 0; i < program->computed.count; i++)
        FW_PUSH(arena, in->kernel.computed, program->computed.items[i]);
    in->reach = fw_max(in->reach, fw_indexes_reach(&program->indexes));
    return program;
}

/* The kernel makes floats of a word of int8 weights in half the instructions that hooks would. */
static void pipe_casts(fw_program *program) {
    const int number = fw_find_weights(program);
    const fw_value *weights = fw_value_at(program, number);
    for (int i = number + 1; weights->dtype == FW_I8 && i < program->values.count; i++) {
        fw_value *value = &program->values.items[i];
        if (value->kind == FW_VALUE_APPLY && value->op == FW_CAST && value->operands[0] == number &&
            fw_dtypes[value->dtype].held_as == FW_F32)
            *value = (fw_value){FW_VALUE_PIPE, .dtype = value->dtype, .index = weights->index,
                                .per_element = true};
    }
}

static const fw_program *lower_prologue(builder *in, const fw_group *product, int side) {
    if (!product || !product->prologues[side])
        return NULL;
    fw_program *program = fw_lower(in->source.arena, &in->lowering, product->prologues[side]);
    program->stores.items[0].node = FW_STAYS_ON_CHIP;
    if (side)
        pipe_casts(program);
    return add_program(in, program);
}

static void emit_hooks(builder *in, const fw_program *program, int64_t vector, int64_t vectors) {
    fw_append(&in->source, "#undef FW_VECTOR\n#undef FW_TILE_ROWS\n");
    fw_define(&in->source, "VECTOR", vector);
    fw_define(&in->source, "TILE_ROWS", vectors);
    fw_emit_vector_hooks(&in->source, program, vector, &in->kernel.parameters, in->alignment);
}

static void define_lines(builder *in, const char *name, const char *pitch, const fw_operand *factor,
                         int side) {
    fw_define_pointer(&in->source, name, &in->kernel.parameters, factor->node, factor->offset);
    fw_append(&in->source, "#define FW_%s (%s)\n", pitch,
              fw_emit_size(in->source.arena, factor->strides[1 + side], "fw_i64"));
}

static void emit_weights(builder *in, const char *name, const fw_group *product,
                         const fw_program *program) {
    fw_operand stored = product->operands.items[1];
    fw_append(&in->source, "namespace %s {\n", name);
    if (program) {
        const int number = fw_find_weights(program);
        const fw_value *load = fw_value_at(program, number);
        stored.node = load->node;
        stored.offset = fw_index_at(&program->indexes, load->index)->offset;
        fw_append(&in->source, "#define FW_SOURCE(X) X(v%d, %s)\n", number,
                  fw_dtypes[load->dtype].name);
        emit_hooks(in, program, in->tiling.weight_vector, 1);
    }
    define_lines(in, "WEIGHTS", "PITCH", &stored, 1);
    fw_append(&in->source, "#include \"gemv_weights.cuh\"\n}\n");
    in->kernel.reads_early &= fw_node_at(in->offer->graph, stored.node)->op == FW_INPUT;
}

static void emit_product(builder *in, const lowered_product *product, int number) {
    const fw_group *group = product->group;
    const fw_gemv_tiling *tiling = &in->tiling;
    const int64_t pieces = fw_gemv_pieces(group, tiling->n);
    fw_append(&in->source, "namespace product%d {\n", number);
    emit_weights(in, "own_weights", group, product->own_weights);
    if (group->partner)
        emit_weights(in, "partners_weights", group->partner, product->partners_weights);
    else
        fw_append(&in->source, "namespace partners_weights = own_weights;\n");
    fw_define(&in->source, "N", group->levels->channels);
    fw_define(&in->source, "PIECES", pieces);
    fw_define(&in->source, "PIECE_PITCH", pieces > 1 ? group->span.fold : tiling->n);
    emit_hooks(in, product->epilogue, 1,
               fw_ceil_divide(tiling->most_m * tiling->n, tiling->warps * FW_WARP));
    fw_append(&in->source, "#include \"gemv_product.cuh\"\n}\n\n");
}

static void define_layout(builder *in) {
    const fw_gemm_shape shape = fw_gemm_shape_of(in->offer->graph, fw_anchor_of(in->offer));
    const fw_gemv_tiling *tiling = &in->tiling;
    fw_text *source = &in->source;
    fw_append(source, "#define FW_FACTOR %s\n#define FW_M (%s)\n", fw_dtypes[shape.dtype].name,
              fw_emit_size(source->arena, shape.m, "int"));
    fw_define(source, "K", shape.k.fixed);
    fw_define(source, "IS_EXACT", shape.dtype == FW_F32);
    fw_define(source, "IS_PAIRED", in->offer->group->partner != NULL);
    fw_define(source, "COMPUTES_LEFT", in->offer->group->prologues[0] != NULL);
    fw_define(source, "MOST_M", tiling->most_m);
    fw_define(source, "TILE_N", tiling->n);
    fw_define(source, "WEIGHT_VECTOR", tiling->weight_vector);
    fw_define(source, "WARPS", tiling->warps);
    fw_define(source, "LANES", tiling->prologue_lanes);
    fw_define(source, "STAGES", tiling->stages);
    fw_define(source, "RESIDENT_BLOCKS", tiling->resident_blocks);
    fw_define(source, "WARP_BYTES", tiling->warp_bytes);
    fw_define(source, "LEFT_OFFSET", tiling->left_offset);
    fw_define(source, "EXCHANGE_OFFSET", tiling->exchange_offset);
    fw_include(source, "gemv_layout", true);
    fw_include(source, "gemv_sums", true);
}

/* Returns the number of tiles. */
static int64_t list_products(builder *in) {
    int64_t tiles = 0;
    int number = 0;
    fw_append(&in->source, "#define FW_PRODUCTS(X)");
    for (const fw_group *group = in->offer->group; group; group = group->sibling, number++) {
        const int64_t first = tiles;
        tiles += fw_ceil_divide(group->levels->channels, in->tiling.n);
        fw_append(&in->source, " X(%d, %" PRId64 ", %" PRId64 ")", number, first, tiles - 1);
    }
    fw_append(&in->source, "\n");
    return tiles;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    builder in = {offer,
                  lowering,
                  alignment,
                  fw_tile_gemv(offer),
                  fw_new_kernel("fw_gemv"),
                  .source = fw_text_new(arena)};
    in.lowering.two_pass = in.kernel.reads_early = true;
    const fw_operand *left_factor = offer->group->operands.items;
    const fw_program *left = lower_prologue(&in, offer->group, 0);
    FW_LIST(lowered_product) products = {0};
    for (const fw_group *group = offer->group; group; group = group->sibling) {
        lowered_product product = {
            group, .epilogue = add_program(&in, fw_lower_level(arena, &lowering, group, 0))};
        product.own_weights = lower_prologue(&in, group, 1);
        product.partners_weights = lower_prologue(&in, group->partner, 1);
        FW_PUSH(arena, products, product);
    }

    fw_text *source = &in.source;
    fw_append(source, "#define FW_KERNEL %s\n#define FW_TILE_COLUMNS FW_VECTOR\n", in.kernel.name);
    fw_define(source, "CHUNK", FW_PROLOGUE_VECTOR);
    in.kernel.parameters =
        fw_emit_preamble(source, in.programs.items, in.programs.count, true, in.reach);
    define_layout(&in);
    if (left) {
        fw_append(source, "namespace prologue {\n");
        emit_hooks(&in, left, FW_PROLOGUE_VECTOR, in.tiling.prologue_vectors);
        fw_append(source, "#include \"gemv_prologue.cuh\"\n}\n");
    } else {
        define_lines(&in, "LEFT", "LEFT_PITCH", left_factor, 0);
    }
    for (int i = 0; i < products.count; i++)
        emit_product(&in, &products.items[i], i);
    fw_define(source, "READS_EARLY", in.kernel.reads_early);
    const int64_t tiles = list_products(&in);
    fw_include(source, "gemv", true);
    in.kernel.source = source->bytes;
    FW_PUSH(arena, in.kernel.launches,
            ((fw_launch){in.kernel.name, fw_count_of(tiles), .splits = 1,
                         .threads = (int)(in.tiling.warps * FW_WARP),
                         .shared_bytes = (int)in.tiling.shared_bytes}));
    return in.kernel;
}

const fw_skeleton fw_gemv = {
    FW_TAKES_EPILOGUE, match,          cost,
    .build = build,    .joins = joins, .takes_prologue = fw_gemv_takes_prologue};
