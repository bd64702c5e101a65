/* The TMA GEMM skeleton: a product in half precision or TF32 on Hopper, which reads its operands
 * where they lie. Products that share their left operand may share a launch. */
#include "skeletons/gemm/tma_gemm.h"

#include <inttypes.h>
#include <math.h>

#include "lower/layout.h"
#include "skeletons/gemm/epilogue.h"
#include "skeletons/gemm/taps.h"
#include "skeletons/mapping.h"
#include "skeletons/statistics.h"

enum {
    /* TMA's coordinates have 32 bits, and a tile may overhang. */
    MOST_LINES = 1 << 30,
    FEWEST_TF32_ROWS = 32,
    SECTOR_BYTES = 32,
    /* Each product of a launch brings its own. */
    MOST_BUFFERS = 64,
    /* What a thread of the epilogue takes at once. */
    MOST_VECTORS = 8,
    FEWEST_ELEMENTS = 16,
    POOLED_ELEMENTS = 32,
    /* As in tma_mapping.cuh, and what an element costs there beside the hooks. */
    MAPPED_ROWS = 4,
    OPS_ROUND_A_MAPPING = 2,
    /* As in tma_statistics.cuh. */
    SLAB_ROWS = 64,
    OPS_OF_STATISTICS = 4,
    OPS_IF_HANDED_BACK = 16
};

/* An operand as TMA sees it: lines of adjacent elements. */
typedef struct factor {
    bool fits, is_transposed, is_batched;
    fw_tensor_map map; /* but for its buffer and its box */
} factor;

/* `inner` is the axis along which the lines would run. */
static factor factor_along(const fw_offer *offer, const fw_operand *operand, int inner) {
    const fw_ranges *ranges = &offer->planning->ranges;
    const fw_size *extents = operand->shape.extents, *strides = operand->strides, none = {0};
    const fw_node *node = fw_node_at(offer->graph, fw_buffer_owner(offer->graph, operand->node));
    const int outer = 3 - inner;
    const bool has_lines = !fw_size_is(extents[outer], 1);
    const bool is_batched = !fw_size_is(strides[0], 0) && !fw_size_is(extents[0], 1);
    const fw_tensor_map map = {
        .dtype = node->dtype,
        .offset = operand->offset,
        .rank = 3,
        .extents = {extents[inner], extents[outer], is_batched ? extents[0] : fw_fixed(1)},
        .strides = {has_lines ? strides[outer] : none, is_batched ? strides[0] : none}};
    bool fits = (fw_size_is(strides[inner], 1) || fw_size_is(extents[inner], 1)) &&
                fw_is_whole_vectors(map.offset, map.dtype) &&
                (!has_lines || fw_is_at_most(extents[inner], strides[outer], ranges)) &&
                (node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES);
    for (int i = 0; i < map.rank - 1; i++)
        fits &= fw_suits_tma(map.strides[i], map.dtype, ranges);
    /* A group has a copy of an operand whose strides vary, which the library would not need. */
    fits &=
        node->op != FW_VIEW || !fw_viewed_operand(offer->graph, operand->node).strides[2].varying;
    return (factor){fits, .is_batched = is_batched, .map = map};
}

/* The tensor cores transpose half precision alone. */
static factor factor_of(const fw_offer *offer, const fw_group *group, int side) {
    const fw_operand *operand = &group->operands.items[side];
    const bool is_batched =
        !fw_size_is(fw_node_at(offer->graph, group->anchor)->shape.extents[0], 1);
    if (fw_has_patches(offer->graph, group, side))
        return (factor){true, side, is_batched, fw_map_of_patches(offer->graph, group)};
    if (fw_convolves_by_gemm(offer->graph, group))
        return (factor){true, false, is_batched, fw_map_of_taps(offer->graph, group)};
    factor found = factor_along(offer, operand, 2 - side);
    if (found.fits || found.map.dtype == FW_F32)
        return found;
    found = factor_along(offer, operand, 1 + side);
    found.is_transposed = true;
    return found;
}

/* The capture saw cuBLAS round to TF32 at one size. It may not in a smaller product, or with a K
 * that is not whole vectors, and eager's error bounds ours. */
static bool always_rounds(const fw_offer *offer, const fw_gemm_shape *shape) {
    const fw_planning *planning = offer->planning;
    int64_t fewest = fw_size_at(shape->m, planning->ranges.low);
    if (planning->has_row_cells)
        fewest = fw_max(fewest, fw_row_cell(shape->m, planning->sizes).low);
    const double products = (double)fewest * (double)shape->n.fixed *
                            (double)fw_size_at(shape->k, planning->ranges.low) *
                            (double)fw_size_at(shape->count, planning->ranges.low);
    const bool varies = shape->m.varying || shape->k.varying || shape->count.varying;
    return (!varies || (fewest >= FEWEST_TF32_ROWS && products >= FW_FEWEST_TF32_PRODUCTS)) &&
           fw_is_whole_vectors(shape->k, FW_F32);
}

static bool is_exact(const fw_offer *offer) {
    return fw_is_exact_float32(offer->graph, fw_anchor_of(offer));
}

static fw_match match(const fw_offer *offer) {
    const fw_preference preference = offer->planning->preference;
    if (!fw_suits_tma_gemm(offer->planning->target, offer->graph, fw_anchor_of(offer),
                           &offer->planning->ranges) ||
        (is_exact(offer) &&
         (preference == FW_PREFER_TENSOR_CORES || preference == FW_PREFER_STREAMING)))
        return (fw_match){0};
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const char *reason =
        shape.n.varying || (shape.m.varying && shape.count.varying) ? FW_STAYS
            " when N varies, or both M and the number of matrices"
        : shape.dtype == FW_F32 && !is_exact(offer) &&
                !fw_convolves_by_gemm(offer->graph, offer->group) && !always_rounds(offer, &shape)
            ? FW_STAYS " where that may use TF32 at some sizes alone"
        : !factor_of(offer, offer->group, 0).fits || !factor_of(offer, offer->group, 1).fits
            ? FW_STAYS " unless its operands' lines start at multiples of 16 bytes, and in TF32 "
                       "run along K"
            : NULL;
    return (fw_match){!reason, reason};
}

/* Whether an operand's lines may start at no multiple of so many bytes. */
static bool straddles(const fw_offer *offer, int side, int bytes) {
    const fw_tensor_map map = factor_of(offer, offer->group, side).map;
    const int64_t unit = bytes / fw_dtypes[map.dtype].bytes;
    return !fw_convolves_by_gemm(offer->graph, offer->group) &&
           (map.strides[0].fixed % unit || map.offset.fixed % unit);
}

static bool pools_columns(const fw_offer *offer) {
    return offer->group->level_count > 1 && !fw_pools_rows(offer->graph, offer->group);
}

static fw_tma_work work_of(const fw_offer *offer) {
    const fw_planning *planning = offer->planning;
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const fw_gemm_extents tuned = fw_tuned_extents(offer);
    fw_tma_work work = {.matrices = tuned.count,
                        .m = tuned.m,
                        .k = tuned.k,
                        .most_m = tuned.most_m,
                        .least_k = fw_size_at(shape.k, planning->ranges.low),
                        .factor_bytes = fw_dtypes[shape.dtype].bytes,
                        .is_left_transposed = factor_of(offer, offer->group, 0).is_transposed,
                        .is_right_transposed = factor_of(offer, offer->group, 1).is_transposed,
                        .is_exact = is_exact(offer),
                        .is_paired = offer->group->partner,
                        .has_squares = fw_has_squares(offer->graph, offer->group),
                        .span = pools_columns(offer) ? FW_POOLED_COLUMNS : 1};
    for (int side = 0; side < FW_FACTORS; side++) {
        work.straddles[side] = straddles(offer, side, SECTOR_BYTES);
        work.spans_two_lines[side] = straddles(offer, side, FW_BOX_LINE_BYTES);
    }
    if (fw_convolves_by_gemm(offer->graph, offer->group)) {
        work.k = fw_depth_of_taps(offer->graph, offer->group, false) / work.matrices;
        work.least_k = fw_depth_of_taps(offer->graph, offer->group, true);
        work.taps = factor_of(offer, offer->group, 1).map.extents[2].fixed;
        work.band = fw_band_columns(offer->graph, offer->group);
    }
    const fw_mapping *mapping = &offer->group->mapping;
    if (mapping->program)
        work.mapping_ops =
            (double)FW_VECTOR_BYTES / work.factor_bytes *
            (MAPPED_ROWS * (mapping->element_ops + OPS_ROUND_A_MAPPING) + mapping->channel_ops);
    work.may_round = !work.is_paired || fw_find_rounding(offer->graph, offer->group->partner) > 0;
    const fw_statistics *statistics = &offer->group->statistics;
    work.has_statistics = statistics->nodes.count;
    /* Rounded terms are squared with no shift, which is exact enough for bfloat16 alone. */
    work.may_round &= !work.has_statistics ||
                      (fw_node_at(offer->graph, statistics->terms)->dtype == shape.dtype &&
                       (shape.dtype == FW_BF16 || !statistics->keeps_moments));
    for (const fw_group *group = offer->group; group && work.product_count < FW_COUNT(work.n);
         group = group->sibling) {
        const fw_epilogue_work epilogue = fw_weigh_epilogue(offer->graph, group);
        const int64_t span = fw_max(group->span.columns, 1);
        work.span *= span / fw_gcd(work.span, span);
        work.n[work.product_count++] = group->levels->channels;
        work.may_round &= fw_find_rounding(offer->graph, group) > 0;
        work.ops = fmax(work.ops, epilogue.ops + (!work.has_statistics ? 0
                                                  : epilogue.is_bare   ? OPS_OF_STATISTICS
                                                                       : OPS_IF_HANDED_BACK));
        work.loaded_bytes = fmax(work.loaded_bytes, epilogue.loaded_bytes);
        work.stored_bytes = fmax(work.stored_bytes, epilogue.stored_bytes);
    }
    return work;
}

static double cost(const fw_offer *offer) {
    const fw_sizes most = offer->planning->ranges.high;
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const int64_t rows = fw_size_at(shape.count, most) * fw_size_at(shape.m, most);
    const int64_t n = shape.n.fixed;
    /* A pool's columns must lie within a warp, in vectors of four. */
    if (rows > MOST_LINES || n > MOST_LINES || fw_size_at(shape.k, most) > MOST_LINES || n < 2 ||
        (double)rows * (double)n > 0x1p36 || (pools_columns(offer) && n % 4))
        return INFINITY;
    const fw_tma_work work = work_of(offer);
    if ((work.has_statistics &&
         (work.is_exact || work.has_squares || !fw_size_is(shape.count, 1))) ||
        (work.band && offer->group->level_count > 1) ||
        (offer->group->mapping.program &&
         (work.is_exact || work.is_left_transposed || !fw_size_is(shape.count, 1) ||
          !fw_is_whole_vectors(shape.k, shape.dtype))))
        return INFINITY;
    return fw_tile_tma_gemm(offer->planning->target, &work).time +
           fw_time_to_merge(offer, (double)work.m / SLAB_ROWS) +
           fw_time_left_to_do(offer, work.matrices * work.m * n);
}

static bool needs_own_launch(const fw_graph *graph, const fw_group *group) {
    return group->level_count > 1 || group->statistics.nodes.count || group->mapping.program ||
           fw_has_stray_terms(graph, group);
}

static bool joins(const fw_offer *offer, const fw_group *other) {
    const factor own = factor_of(offer, offer->group, 1), theirs = factor_of(offer, other, 1);
    int products = 1, nodes = other->levels->nodes.count;
    for (const fw_group *group = offer->group; group; group = group->sibling, products++)
        nodes += group->levels->nodes.count;
    return fw_patches_of(offer->graph, fw_anchor_of(offer)) ==
               fw_patches_of(offer->graph, fw_node_at(offer->graph, other->anchor)) &&
           products < FW_MOST_TENSOR_MAPS && nodes <= MOST_BUFFERS &&
           !needs_own_launch(offer->graph, offer->group) &&
           !needs_own_launch(offer->graph, other) &&
           fw_operands_equal(offer->group->operands.items, other->operands.items) &&
           is_exact(offer) ==
               fw_is_exact_float32(offer->graph, fw_node_at(offer->graph, other->anchor)) &&
           own.is_transposed == theirs.is_transposed && own.is_batched == theirs.is_batched &&
           !fw_find_rounding(offer->graph, offer->group) == !fw_find_rounding(offer->graph, other);
}

/* One product's programs. If the hand-off rounds, the epilogue starts after the bias and that. */
typedef struct lowered_product {
    const fw_group *group;
    fw_program *whole, *epilogue, *pool;
    fw_program *biases[2]; /* its own, and its partner's */
    bool pools_rows;
} lowered_product;

static lowered_product lower_product(fw_arena *arena, const fw_lowering *lowering,
                                     const fw_group *group, bool rounds) {
    lowered_product made = {group, .whole = fw_lower_level(arena, lowering, group, 0)};
    made.epilogue = rounds ? fw_lower_after_rounding(arena, lowering, group) : made.whole;
    made.biases[0] = rounds ? fw_lower_bias(arena, lowering, group) : NULL;
    made.biases[1] =
        rounds && group->partner ? fw_lower_bias(arena, lowering, group->partner) : NULL;
    made.pool = group->level_count > 1 ? fw_lower_level(arena, lowering, group, 1) : NULL;
    made.pools_rows = fw_pools_rows(lowering->graph, group);
    return made;
}

/* A vector of the widest result fills 16 bytes, so that a warp's store covers whole sectors. */
static int64_t choose_vector(const lowered_product *product) {
    int64_t bytes = 2;
    /* The terms of a pool of columns come first, and stay on chip. */
    const bool has_terms = product->pool && !product->pools_rows;
    const fw_program *storing = product->pool && !has_terms ? product->pool : product->epilogue;
    for (int i = has_terms; i < storing->stores.count; i++) {
        const int value = storing->stores.items[i].value;
        bytes = fw_max(bytes, fw_dtypes[fw_value_at(storing, value)->dtype].bytes);
    }
    return fw_gcd(product->group->levels->channels,
                  FW_VECTOR_BYTES / (has_terms ? fw_min(bytes, 4) : bytes));
}

static void emit_bias(fw_text *source, const char *name, const fw_program *bias,
                      const fw_parameters *parameters, fw_alignment *alignment) {
    fw_append(source, "namespace %s {\n", name);
    if (bias) {
        const fw_usage usage = fw_find_usage(source->arena, bias, true);
        const fw_hook_options options = {
            .lanes = {FW_COLUMN, 1, alignment}, .on_gpu = true, .level = ""};
        fw_emit_hooks(source, bias, &usage, parameters, &options);
    }
    fw_append(source, "#include \"tma_bias.cuh\"\n}\n");
}

static bool scatters(const fw_program *program) {
    bool any = false;
    for (int i = 0; i < program->values.count; i++)
        any |= fw_value_at(program, i)->kind == FW_VALUE_SCATTER;
    return any;
}

static void emit_product(fw_text *source, const lowered_product *product, int number,
                         const fw_parameters *parameters, fw_alignment *alignment) {
    const int64_t vector = choose_vector(product);
    fw_append(source, "namespace product%d {\n#undef FW_VECTOR\n", number);
    fw_define(source, "N", product->group->levels->channels);
    fw_define(source, "SCATTERS", scatters(product->epilogue));
    fw_define(source, "VECTOR", vector);
    fw_define(source, "TILE_ROWS",
              product->pools_rows
                  ? FW_POOLED_ROWS
                  : fw_clamp((product->pool ? POOLED_ELEMENTS : FEWEST_ELEMENTS) / vector, 1,
                             MOST_VECTORS));
    emit_bias(source, "own_bias", product->biases[0], parameters, alignment);
    emit_bias(source, "partners_bias", product->biases[1], parameters, alignment);
    if (product->pools_rows) {
        fw_append(source, "namespace squares {\n");
        fw_define_pool(source, fw_node_at(product->pool->graph,
                                          fw_level_source(fw_last_level(product->group))));
        fw_emit_vector_hooks(source, product->pool, vector, parameters, alignment);
        fw_append(source, "#include \"tma_squares.cuh\"\n}\n");
    } else if (product->pool) {
        const int pool = fw_level_source(fw_last_level(product->group));
        fw_define(source, "POOLED_COLUMNS", FW_POOLED_COLUMNS);
        fw_define(source, "POOLS_SOFTMAX", fw_pools_softmax(product->pool->graph, product->group));
        fw_define_pool(source, fw_node_at(product->pool->graph, pool));
        fw_define_pointer(source, "POOLS", parameters, pool, fw_fixed(0));
    }
    fw_emit_vector_hooks(source, product->epilogue, vector, parameters, alignment);
    fw_append(source, "#include \"tma_epilogue.cuh\"\n}\n\n");
}

static void define_tiling(fw_text *source, const fw_tma_tiling *tiling) {
    fw_define(source, "TILE_M", tiling->m);
    fw_define(source, "TILE_N", tiling->n);
    fw_define(source, "IS_PERSISTENT", tiling->is_persistent);
    fw_define(source, "CLUSTER_M", tiling->cluster_m);
    fw_define(source, "CLUSTER_N", tiling->cluster_n);
    fw_define(source, "SPLITS", tiling->splits);
    fw_define(source, "ROW_PASSES", tiling->row_passes);
    fw_define(source, "COLUMN_PASSES", tiling->column_passes);
    fw_define(source, "FINISHERS", tiling->finishers);
    fw_define(source, "HELD_BYTES", tiling->held_bytes);
    fw_define(source, "ROUNDS", tiling->rounds);
    fw_define(source, "LEFT_LINES", tiling->left_lines);
    fw_define(source, "STAGES", tiling->stages);
    fw_define(source, "BARRIERS_OFFSET", tiling->barriers_offset);
    fw_define(source, "RESIDENT_BLOCKS", tiling->resident_blocks);
}

static void define_operands(fw_text *source, const fw_offer *offer, const fw_tma_work *work,
                            const fw_parameters *parameters) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const char *type = fw_dtypes[shape.dtype].name;
    fw_append(source, "#define FW_FACTOR %s\n", type);
    if (shape.dtype == FW_F32)
        fw_append(source, "#define FW_PRODUCT_SHAPE \"k8.f32.tf32.tf32\"\n"
                          "#define FW_PRODUCT_OPTIONS \"1, 1\"\n");
    else
        fw_append(source,
                  "#define FW_PRODUCT_SHAPE \"k16.f32.%s.%s\"\n"
                  "#define FW_PRODUCT_OPTIONS \"1, 1, %d, %d\"\n",
                  type, type, work->is_left_transposed, work->is_right_transposed);
    fw_define(source, "LEFT_IS_TRANSPOSED", work->is_left_transposed);
    fw_define(source, "RIGHT_IS_TRANSPOSED", work->is_right_transposed);
    fw_define(source, "LEFT_IS_BATCHED", factor_of(offer, offer->group, 0).is_batched);
    fw_define(source, "RIGHT_IS_BATCHED", factor_of(offer, offer->group, 1).is_batched);
    fw_define(source, "IS_BATCHED", !fw_size_is(shape.count, 1));
    fw_append(source, "#define FW_MATRICES (%s)\n#define FW_M (%s)\n#define FW_K (%s)\n",
              fw_emit_size(source->arena, shape.count, "fw_u32"),
              fw_emit_size(source->arena, shape.m, "int"),
              fw_emit_size(source->arena, shape.k, "int"));
    if (fw_patches_of(offer->graph, fw_anchor_of(offer)))
        fw_define_taps(source, offer->graph, offer->group, parameters);
    fw_define(source, "SQUARE_ROWS", work->has_squares ? FW_POOLED_ROWS : 1);
    fw_define(source, "BAND", work->band);
    bool moves_columns = !pools_columns(offer) && !work->band;
    for (int i = 0; i < work->product_count; i++)
        moves_columns &=
            !work->is_right_transposed || fw_is_whole_vectors(fw_fixed(work->n[i]), shape.dtype);
    fw_define(source, "MOVES_COLUMNS", moves_columns);
    fw_define(source, "IS_EXACT", work->is_exact);
    fw_define(source, "IS_PAIRED", work->is_paired);
    fw_define(source, "PRODUCT_COUNT", work->product_count);
    fw_append(source, "#define FW_PRODUCTS(X)");
    for (int i = 0; i < work->product_count; i++)
        fw_append(source, " X(%d, %" PRId64 ")", i, work->n[i]);
    fw_append(source, "\n");
}

/* Blocks that share an operand each load a share of a box's lines. */
static void add_map(fw_arena *arena, fw_kernel *kernel, const fw_offer *offer,
                    const fw_group *group, int side, const fw_tma_tiling *tiling) {
    factor found = factor_of(offer, group, side);
    const int64_t lines =
        found.is_transposed ? FW_BOX_LINE_BYTES / fw_dtypes[found.map.dtype].bytes
        : side              ? tiling->n >> (offer->group->partner != NULL)
               : tiling->left_lines / (fw_has_squares(offer->graph, group) ? FW_POOLED_ROWS : 1);
    found.map.buffer = fw_ints_find(&kernel->parameters.buffers, group->operands.items[side].node);
    found.map.box_lines = (int)(lines / (side ? tiling->cluster_m : tiling->cluster_n));
    found.map.rounds =
        found.map.dtype == FW_F32 && !is_exact(offer) && (side || !group->mapping.program);
    FW_PUSH(arena, kernel->maps, found.map);
}

/* Each operand's number among the maps, its first element, and its lines' distance and number. */
static void define_lines(fw_text *source, const fw_kernel *kernel) {
    fw_append(source, "#define FW_LINES(X)");
    for (int i = 0; i < kernel->maps.count; i++) {
        const fw_tensor_map *map = &kernel->maps.items[i];
        fw_append(source, " X(%d, a->buffer%d + %s, %s, %s)", i, map->buffer,
                  fw_emit_size(source->arena, map->offset, "fw_i64"),
                  fw_emit_size(source->arena, map->strides[0], "fw_i64"),
                  fw_emit_size(source->arena, map->extents[1], "int"));
    }
    fw_append(source, "\n");
}

static fw_launch launch_of(const fw_offer *offer, const fw_tma_work *work,
                           const fw_tma_tiling *tiling, const char *entry) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const int64_t cluster = tiling->cluster_m * tiling->cluster_n * tiling->splits;
    const int64_t across = fw_ceil_divide(fw_tma_column_tiles(work, tiling), tiling->cluster_n);
    const int64_t panel = tiling->m * tiling->cluster_m;
    fw_count blocks = fw_count_tiles(shape.m, panel);
    if (shape.count.varying)
        blocks = (fw_count){shape.count, 1, fw_ceil_divide(shape.m.fixed, panel), 1, 0};
    blocks.tile_units *= fw_max(fw_if_fixed(shape.count), 1) * across * cluster;
    if (tiling->is_persistent)
        blocks.most = offer->planning->target->multiprocessors / cluster * cluster;
    return (fw_launch){.entry = entry,
                       .blocks = blocks,
                       .splits = 1,
                       .cluster = {cluster > 1 ? (int)cluster : 0, cluster > 1},
                       .threads = (int)(2 * tiling->m + tiling->finishers + FW_WARP),
                       .shared_bytes = (int)tiling->shared_bytes};
}

/* Returns the launch that merges them. */
static fw_launch add_statistics(fw_text *source, const fw_offer *offer, const fw_program *epilogue,
                                fw_kernel *kernel) {
    const fw_statistics *statistics = &offer->group->statistics;
    const int64_t line = fw_statistics_line_bytes(offer->group);
    const int64_t rows = fw_size_at(statistics->rows, fw_usual_sizes(offer->planning->ranges));
    const fw_launch merging =
        fw_define_statistics(source, offer, kernel, fw_ceil_divide(rows, SLAB_ROWS));
    fw_define(source, "HANDS_BACK",
              fw_value_at(epilogue, epilogue->stores.items->value)->kind != FW_VALUE_PIPE);
    fw_include(source, "tma_statistics", true);
    kernel->scratch_bytes = fw_size_add(
        fw_size_multiply(offer->group->levels->samples, fw_fixed(fw_ceil_divide(line, SLAB_ROWS))),
        fw_size_multiply(statistics->runs, fw_fixed(line)));
    return merging;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_tma_work work = work_of(offer);
    const fw_tma_tiling tiling = fw_tile_tma_gemm(offer->planning->target, &work);
    fw_kernel kernel = fw_new_kernel("fw_tma_gemm");
    FW_LIST(lowered_product) products = {0};
    FW_LIST(const fw_program *) programs = {0};
    int64_t reach = 0;
    bool adds_bias = false;
    for (const fw_group *group = offer->group; group; group = group->sibling) {
        const lowered_product product = lower_product(arena, &lowering, group, tiling.rounds);
        FW_PUSH(arena, products, product);
        FW_PUSH(arena, programs, product.whole); /* NOLINT(*-sizeof-expression): of pointers */
        if (product.pool) {
            FW_PUSH(arena, programs, product.pool); /* NOLINT(*-sizeof-expression): of pointers */
            for (int i = 0; i < product.pool->computed.count; i++)
                FW_PUSH(arena, kernel.computed, product.pool->computed.items[i]);
            reach = fw_max(reach, fw_indexes_reach(&product.pool->indexes));
        }
        for (int i = 0; i < product.whole->computed.count; i++)
            FW_PUSH(arena, kernel.computed, product.whole->computed.items[i]);
        reach = fw_max(reach, fw_indexes_reach(&product.whole->indexes));
        adds_bias |= product.biases[0] || product.biases[1];
    }
    /* NOLINTNEXTLINE(*-sizeof-expression): of pointers */
    FW_PUSH(arena, programs, fw_lower_statistics(arena, offer->graph, offer->group));
    const fw_program *mapping = offer->group->mapping.program;
    if (mapping) {
        FW_PUSH(arena, programs, mapping); /* NOLINT(*-sizeof-expression): of pointers */
        reach = fw_max(reach, fw_indexes_reach(&mapping->indexes));
    }

    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n#define FW_KERNEL %s\n", FW_FOR_ONE_ARCHITECTURE, kernel.name);
    const int64_t vector = choose_vector(products.items);
    fw_define(&source, "CHUNK", vector);
    fw_append(&source, "#define FW_TILE_COLUMNS FW_VECTOR\n");
    kernel.parameters = fw_emit_preamble(&source, programs.items, programs.count, true, reach);
    define_tiling(&source, &tiling);
    define_operands(&source, offer, &work, &kernel.parameters);
    fw_define(&source, "ADDS_BIAS", adds_bias);
    fw_include(&source, "handoff", true);
    fw_emit_mapping(&source, offer->group, FW_VECTOR_BYTES / work.factor_bytes, &kernel, alignment);
    FW_PUSH(arena, kernel.launches, launch_of(offer, &work, &tiling, kernel.name));
    if (work.has_statistics)
        FW_PUSH(arena, kernel.launches,
                add_statistics(&source, offer, products.items->epilogue, &kernel));
    add_map(arena, &kernel, offer, offer->group, 0, &tiling);
    for (int i = 0; i < products.count; i++) {
        emit_product(&source, &products.items[i], i, &kernel.parameters, alignment);
        add_map(arena, &kernel, offer, products.items[i].group, 1, &tiling);
    }
    if (work.is_paired)
        add_map(arena, &kernel, offer, offer->group->partner, 1, &tiling);
    if (work.is_exact)
        define_lines(&source, &kernel);
    fw_include(&source, "tma_gemm", true);
    kernel.source = source.bytes;
    return kernel;
}

const fw_skeleton fw_tma_gemm = {FW_TAKES_EPILOGUE,
                                 match,
                                 cost,
                                 .build = build,
                                 .joins = joins,
                                 .takes_statistics = true,
                                 .takes_mapping = true,
                                 .stores_anywhere = true};
