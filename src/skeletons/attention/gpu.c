/* The source and the launches of kernels/cuda/attention/attention.cuh. */
#include "skeletons/attention/attention.h"
#include "skeletons/attention/tiling.h"

enum {
    /* The loader looks at a step's mask itself up to so many elements. Past that, a launch ahead
     * makes a table, which pays from so many columns on. */
    MOST_SURVEYED = 1024,
    FEWEST_TABLED_COLUMNS = 384,
    /* In a shorter kernel, skipping saves less than the launch that checks the steps. */
    FEWEST_CYCLES_TO_SKIP = 20000,
    TABLE_THREADS = 512,
    TABLE_BLOCKS_EACH = 4,
    MOST_ROWS = 1 << 30
};

static fw_match match(const fw_offer *offer) {
    return offer->planning->target->is_gpu ? fw_match_attention(offer) : (fw_match){0};
}

static bool is_by_keys(const fw_attention *in) {
    return in->node->op == FW_KEY_GRADIENT;
}

static bool decodes(const fw_attention *in) {
    return in->node->op == FW_ATTENTION && fw_size_is(in->shape.queries, 1);
}

/* A constant that divides a size, whatever its symbols are. */
static int64_t constant_factor(fw_size size) {
    return fw_gcd(size.fixed, size.varying);
}

/* How many matrices in a row have the same keys and values. As rows, they need one mask too. */
static int64_t find_sharing(const fw_attention *in) {
    fw_size sharing = in->shape.matrices;
    if (is_by_keys(in)) {
        const fw_size *extents = in->node->shape.extents;
        fw_size_divide(sharing, fw_size_multiply(extents[0], extents[2]), &sharing);
        return sharing.fixed;
    }
    int64_t factor = constant_factor(in->logits.sharing);
    for (int place = FW_KEYS; place <= FW_VALUES; place++)
        for (int i = 0; i < FW_COUNT(in->operands[place].digits); i++)
            factor = fw_gcd(factor, constant_factor(in->operands[place].digits[i].divisor));
    const int64_t queries = fw_size_at(in->shape.queries, in->offer->planning->ranges.high);
    return factor * queries <= MOST_ROWS ? factor : 1;
}

static fw_attention_work work_of(const fw_attention *in, int64_t sharing) {
    const fw_ranges ranges = in->offer->planning->ranges;
    const fw_sizes usual = fw_usual_sizes(ranges);
    const fw_program *hook = in->logits.hook;
    const int64_t in_rows = is_by_keys(in) ? 1 : sharing;
    fw_attention_work work = {in->node->op,
                              fw_size_at(in->shape.matrices, usual) / sharing,
                              fw_size_at(hook->indexes.rows, usual) * in_rows,
                              fw_size_at(hook->indexes.columns, usual),
                              fw_size_at(hook->indexes.rows, ranges.high) * in_rows,
                              fw_size_at(hook->indexes.columns, ranges.high),
                              sharing / in_rows,
                              in->shape.width,
                              in->shape.value_width,
                              in->shape.dtype == FW_F32 ? 3 : 1,
                              .is_causal = in->node->attributes.is_causal};
    for (int i = 0; i < hook->values.count && (in->logits.mask || !in->logits.is_plain); i++) {
        const fw_value *value = fw_value_at(hook, i);
        if (value->per_element && value->kind == FW_VALUE_APPLY && value->op != FW_CAST)
            work.ops += fw_op_cost(value->op);
        if (value->per_element && value->kind == FW_VALUE_LOAD)
            work.registers += (double)fw_max(fw_dtypes[value->dtype].bytes, 2) /
                              (fw_index_at(&hook->indexes, value->index)->uses_row ? 4.0 : 8.0);
    }
    return work;
}

/* How the kernel learns what the mask does to each step. */
typedef struct survey {
    bool has_mask, has_table;
    bool skips, checks_steps; /* the latter for NaN and infinities, before it skips them */
    int64_t rows;             /* of a tile, that may differ in their masks */
    fw_size sharing;          /* stacks in a row that have the same mask */
} survey;

static survey plan_survey(const fw_attention *in, const fw_attention_work *work,
                          const fw_attention_tiling *tiling, int64_t sharing) {
    const fw_logits *logits = &in->logits;
    const int64_t in_rows = sharing / work->repeats, m = tiling->groups * FW_GROUP_ROWS;
    survey made = {.rows = fw_ceil_divide(fw_min(m, work->most_rows), in_rows) + (m % in_rows > 0)};
    if (!logits->uses_row)
        made.rows = 1;
    if (!fw_size_divide(logits->sharing, fw_fixed(sharing), &made.sharing))
        made.sharing = fw_fixed(1);
    made.has_table = made.rows * (logits->uses_column ? tiling->n : FW_WARP) > MOST_SURVEYED;
    /* A table would read such a mask as often again as the kernel does. */
    const bool is_large = logits->loads_elements && fw_size_is(logits->sharing, 1);
    made.has_mask = logits->mask && work->most_columns > tiling->n &&
                    !(made.has_table && (is_large || work->columns < FEWEST_TABLED_COLUMNS));
    made.has_table &= made.has_mask;
    /* A step of decoding reads only the filled part of its cache. */
    made.skips =
        made.has_mask && (decodes(in) || made.has_table || tiling->time >= FEWEST_CYCLES_TO_SKIP);
    made.checks_steps = made.skips && !decodes(in);
    return made;
}

static void define_tiling(fw_text *source, const fw_attention_tiling *tiling) {
    fw_define(source, "GROUPS", tiling->groups);
    fw_define(source, "TILE_N", tiling->n);
    fw_define(source, "SPLITS", tiling->splits);
    fw_define(source, "RESIDENT_BLOCKS", tiling->resident_blocks);
    fw_define(source, "OVERLAPS", tiling->overlaps);
    fw_define(source, "PAIRS_TILES", tiling->pairs_tiles);
    fw_define(source, "THREADS", tiling->threads);
    fw_define(source, "REGISTERS", tiling->registers);
    fw_define(source, "LOADERS_REGISTERS", tiling->loaders_registers);
    fw_define(source, "STAGES", tiling->stages);
    fw_define(source, "STAGE_BYTES", tiling->stage_bytes);
    fw_define(source, "OWN_BUFFERS", tiling->own_buffers);
    fw_define(source, "OWN_BYTES", tiling->own_bytes);
    fw_define(source, "OWN_OFFSET", tiling->own_offset);
    fw_define(source, "SPARE_OFFSET", tiling->spare_offset);
    fw_define(source, "BARRIERS_OFFSET", tiling->barriers_offset);
}

static void define_pass(fw_attention *in, const fw_attention_work *work) {
    fw_text *source = &in->source;
    const char *factor = fw_dtypes[work->pieces > 1 ? FW_BF16 : in->shape.dtype].name;
    fw_define(source, "PASS", in->node->op - FW_ATTENTION);
    fw_define(source, "PIECES", work->pieces);
    fw_append(source, "#define FW_FACTOR %s\n#define FW_PRODUCT_SHAPE \"k16.f32.%s.%s\"\n", factor,
              factor, factor);
    fw_append(source, "#define FW_SCALE ((float)%#.9g)\n", in->logits.scale);
    fw_define(source, "KEEPS_PEAKS", in->node->attributes.keeps_peaks);
    fw_define(source, "HOOKS_SLOPES", fw_has_hooked_slopes(in->node));
    if (in->node->op == FW_ATTENTION)
        return;
    fw_append(source, "#define FW_SLOPE %s\n",
              fw_emit_constant(
                  source->arena,
                  &(fw_value){.dtype = FW_F32, .constant.real = in->node->attributes.value.real}));
    fw_define(source, "HAS_COMPANION", in->offer->group->members.count > 1);
    for (int place = FW_LOGSUMEXPS; place <= FW_CENTERS; place++)
        if (fw_node_at(in->offer->graph, in->node->operands[place])->shape.rank)
            fw_define_pointer(source, place == FW_CENTERS ? "CENTERS" : "LOGSUMEXPS",
                              &in->kernel.parameters,
                              fw_stored_operand(source->arena, in->offer->graph,
                                                in->offer->planning->ranges, in->node, place),
                              fw_fixed(0));
}

static void emit_hooks(fw_attention *in, const char *name, const fw_program *program,
                       fw_lanes lanes, int64_t vector) {
    fw_append(&in->source, "namespace %s {\n", name);
    if (program) {
        const fw_usage usage = fw_find_usage(in->source.arena, program, true);
        const fw_hook_options options = {
            lanes, {FW_COLUMN, vector, lanes.alignment}, .on_gpu = true, .level = ""};
        fw_emit_hooks(&in->source, program, &usage, &in->kernel.parameters, &options);
    }
    fw_append(&in->source, "#include \"attention_%s.cuh\"\n}\n", name);
}

static void emit_survey(fw_attention *in, const survey *masks, fw_alignment *alignment) {
    fw_text *source = &in->source;
    fw_define(source, "HAS_TABLE", masks->has_table);
    fw_define(source, "SKIPS", masks->skips);
    fw_define(source, "CHECKS_STEPS", masks->checks_steps);
    fw_define(source, "MASK_USES_ROW", in->logits.uses_row);
    fw_define(source, "MASK_IS_FAINT", in->logits.is_faint);
    fw_define(source, "TABLE_THREADS", TABLE_THREADS);
    fw_define(source, "MASK_ROWS", masks->rows);
    fw_define(source, "MASK_USES_COLUMN", in->logits.uses_column);
    fw_append(source, "#define FW_MASK_SHARING (%s)\n#define FW_TABLE_KERNEL %s_masks\n",
              fw_emit_size(source->arena, masks->sharing, "fw_u32"), in->kernel.name);
    emit_hooks(in, "masks", in->logits.mask, (fw_lanes){FW_COLUMN, 1, alignment}, 1);
}

static void add_map(fw_attention *in, int place, int64_t width, int64_t box_lines) {
    const fw_laid_matrices *laid = &in->operands[place];
    const fw_digit *digits = laid->digits;
    FW_PUSH(in->source.arena, in->kernel.maps,
            ((fw_tensor_map){.buffer = fw_ints_find(&in->kernel.parameters.buffers, laid->node),
                             .dtype = in->shape.dtype,
                             .offset = laid->offset,
                             .rank = 4,
                             .extents = {fw_fixed(width), in->logits.hook->indexes.columns,
                                         digits[0].extent, digits[1].extent},
                             .strides = {laid->pitch, digits[0].stride, digits[1].stride},
                             .box_lines = (int)box_lines}));
}

/* Blocks and table are counted for the plan's longest rows and columns. Spare blocks end at once.
 */
static void add_launches(fw_attention *in, const fw_attention_work *work,
                         const fw_attention_tiling *tiling, const survey *masks, fw_size stacks) {
    fw_arena *arena = in->source.arena;
    const int64_t multiprocessors = in->offer->planning->target->multiprocessors;
    const int64_t tiles = fw_ceil_divide(work->most_rows, tiling->groups * FW_GROUP_ROWS);
    if (masks->has_table || masks->checks_steps) {
        fw_size tables;
        fw_size_divide(stacks, masks->sharing, &tables);
        const fw_size lines =
            fw_size_add(fw_size_multiply(tables, fw_fixed(tiles * masks->has_table)),
                        masks->checks_steps ? stacks : fw_fixed(0));
        in->kernel.scratch_bytes = fw_size_multiply(
            lines, fw_fixed(fw_ceil_divide(work->most_columns, tiling->n) * work->repeats));
        FW_PUSH(
            arena, in->kernel.launches,
            ((fw_launch){fw_format(arena, "%s_masks", in->kernel.name),
                         {in->kernel.scratch_bytes, 1, 1, 1, TABLE_BLOCKS_EACH * multiprocessors},
                         .splits = 1,
                         .threads = TABLE_THREADS}));
    }
    const bool is_split = tiling->splits > 1;
    const fw_count blocks = {stacks, 1,
                             fw_ceil_divide(tiles, 1 + tiling->pairs_tiles) * tiling->splits, 1,
                             is_split ? 0 : multiprocessors * tiling->resident_blocks};
    FW_PUSH(arena, in->kernel.launches,
            ((fw_launch){in->kernel.name,
                         blocks,
                         1,
                         {is_split ? (int)tiling->splits : 0, is_split},
                         (int)tiling->threads,
                         .shared_bytes = (int)tiling->shared_bytes}));
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    fw_attention in =
        fw_start_attention(arena, offer, &lowering, fw_anchor_of(offer)->op == FW_KEY_GRADIENT);
    const int64_t sharing = find_sharing(&in);
    const fw_attention_work work = work_of(&in, sharing);
    const fw_attention_tiling tiling = fw_tile_attention(offer->planning->target, &work);
    const survey masks = plan_survey(&in, &work, &tiling, sharing);
    const bool has_plain_steps = in.logits.is_plain && (masks.has_mask || !in.logits.mask);
    const fw_size columns = in.logits.hook->indexes.columns;

    fw_text *source = &in.source;
    fw_append(source, "%s\n#define FW_TILE_COLUMNS 1\n", FW_FOR_ONE_ARCHITECTURE);
    fw_define_attention(&in);
    define_tiling(source, &tiling);
    define_pass(&in, &work);
    fw_define(source, "SHARING", sharing);
    fw_define(source, "FILLS_BLOCKS", constant_factor(columns) % tiling.n == 0);
    fw_define(source, "HAS_ONE_BLOCK", work.most_columns <= tiling.n);
    fw_define(source, "HAS_MASK", masks.has_mask);
    fw_define(source, "HAS_PLAIN_STEPS", has_plain_steps);
    fw_emit_matrices(&in, is_by_keys(&in) ? sharing : 1);
    fw_include(source, "attention_layout", true);
    const bool is_hooked = masks.has_mask || !has_plain_steps;
    emit_hooks(&in, "hook", is_hooked ? in.logits.hook : NULL, (fw_lanes){FW_COLUMN, 2, alignment},
               fw_gcd(constant_factor(columns), 2));
    if (masks.has_mask)
        emit_survey(&in, &masks, alignment);
    fw_include(source, "attention", true);
    in.kernel.source = source->bytes;

    if (work.pieces == 1) {
        add_map(&in, is_by_keys(&in) ? FW_QUERIES : FW_KEYS, work.width, tiling.n);
        add_map(&in, is_by_keys(&in) ? FW_GRADIENTS : FW_VALUES, work.value_width, tiling.n);
    }
    fw_size stacks;
    fw_size_divide(in.shape.matrices, fw_fixed(sharing), &stacks);
    add_launches(&in, &work, &tiling, &masks, stacks);
    return in.kernel;
}

const fw_skeleton fw_gpu_attention = {FW_TAKES_ATTENTION, match, fw_cost_of_attention,
                                      .build = build};
