/* The map-and-reduce skeleton: pointwise ops, with reductions over one set of axes. */
#include "skeletons/reduce/map_reduce.h"

#include "base/integer.h"
#include "skeletons/statistics.h"

enum {
    /* Groups are not merged past these. */
    MAX_SIZE = 768,
    MAX_BUFFERS = 32,
    MAX_PHASES = 6,
    MAX_REDUCTIONS = 16,
    OPS_IN_A_NAME = 3
};

bool fw_map_reduce_accepts(const fw_program *program) {
    int reductions = 0;
    for (int i = 0; i < program->values.count; i++)
        reductions += fw_value_at(program, i)->kind == FW_VALUE_REDUCE;
    return program->size <= MAX_SIZE && program->phase_count <= MAX_PHASES &&
           program->loaded.count + program->stores.count <= MAX_BUFFERS &&
           reductions <= MAX_REDUCTIONS;
}

static void add_access(fw_arena *arena, fw_survey *survey, int node, int index, bool is_load) {
    const fw_indexes *indexes = &survey->program->indexes;
    const fw_index *address = fw_index_at(indexes, index);
    double distinct = 1, domain = (double)survey->rows * (double)survey->columns;
    for (int i = 0; i < address->term_count; i++)
        distinct *= (double)fw_size_at(address->terms[i].extent, indexes->ranges.low);
    int bytes = fw_dtypes[fw_node_at(survey->program->graph, node)->dtype].bytes;
    fw_access access = {node, index, bytes, bytes * (distinct < domain ? distinct / domain : 1),
                        is_load};
    FW_PUSH(arena, survey->accesses, access);
}

static uint64_t step_length(const fw_program *program, int index, int variable) {
    /* Only the step is used, which no alignment changes. */
    fw_stride stride = fw_index_stride(&program->indexes, index, variable, &(fw_alignment){0});
    int64_t step = fw_size_at(stride.step, program->indexes.ranges.high);
    return step ? (uint64_t)fw_max(step, -step) : UINT64_MAX;
}

static bool are_rows_adjacent(const fw_survey *survey) {
    double lead = 0;
    for (int i = 0; i < survey->accesses.count; i++) {
        const fw_access *access = &survey->accesses.items[i];
        uint64_t down = step_length(survey->program, access->index, FW_ROW);
        uint64_t across = step_length(survey->program, access->index, FW_COLUMN);
        lead += down < across ? access->traffic : -access->traffic;
    }
    return !survey->reduces || (lead > 0 && !survey->column_sum_count);
}

static fw_survey survey_group(fw_arena *arena, const fw_program *streamed, const fw_program *kept,
                              fw_alignment *alignment) {
    const fw_indexes *indexes = &streamed->indexes;
    fw_usage usage = fw_find_usage(arena, streamed, false),
             on_chip = fw_find_usage(arena, kept, true);
    fw_survey survey = {.program = streamed,
                        .alignment = alignment,
                        .rows = fw_size_at(indexes->rows, indexes->ranges.low),
                        .columns = fw_size_at(indexes->columns, indexes->ranges.low),
                        .most_columns = fw_size_at(indexes->columns, indexes->ranges.high),
                        .reduces = usage.sweep_count > 0,
                        .reducer_count = usage.reducers.count,
                        .sweep_count = usage.sweep_count,
                        .kept_bytes = on_chip.kept_bytes,
                        .live_bytes = on_chip.live_bytes};
    for (int i = 0; i < streamed->values.count; i++) {
        const fw_value *value = fw_value_at(streamed, i);
        survey.draw_count += value->kind == FW_VALUE_DRAW;
        if (value->kind == FW_VALUE_LOAD && value->per_element == survey.reduces)
            add_access(arena, &survey, value->node, value->index, true);
    }
    for (int i = 0; i < streamed->stores.count; i++) {
        const fw_store *store = &streamed->stores.items[i];
        if (store->node == FW_STAYS_ON_CHIP)
            survey.column_sum_count++;
        else if (store->per_element == survey.reduces)
            add_access(arena, &survey, store->node, store->index, false);
    }
    survey.rows_adjacent = are_rows_adjacent(&survey);
    return survey;
}

static int64_t element_cost(const fw_program *program) {
    int64_t cost = program->stores.count;
    for (int i = 0; i < program->values.count; i++)
        cost += fw_op_cost(fw_value_at(program, i)->op);
    return cost;
}

/* Values that may meet at a position take one of a CPU's threads, and one lane. */
static bool combines_values(const fw_program *program) {
    for (int i = 0; i < program->values.count; i++)
        if (fw_value_at(program, i)->kind == FW_VALUE_SCATTER &&
            fw_value_at(program, i)->constant.integer != FW_REPLACES)
            return true;
    return false;
}

/* Named for profilers after its reductions and draws, or failing those its last few ops. */
static const char *name_kernel(fw_arena *arena, const fw_program *program) {
    fw_ints ops = {0};
    for (int i = 0; i < program->values.count; i++) {
        fw_op op = fw_value_at(program, i)->op;
        if (fw_sweeps(op) || fw_is_draw(op))
            fw_ints_include(arena, &ops, (int)op);
    }
    bool distinctive = ops.count > 0;
    for (int i = program->values.count - 1; i >= 0 && !distinctive; i--)
        if (fw_is_pointwise(fw_value_at(program, i)->op))
            fw_ints_include(arena, &ops, (int)fw_value_at(program, i)->op);
    fw_text name = fw_text_new(arena);
    fw_append(&name, "fw_%s", program->scan ? "scan" : program->phase_count > 1 ? "reduce" : "map");
    for (int i = 0; i < ops.count && i < OPS_IN_A_NAME; i++)
        fw_append(&name, "_%s", fw_ops[ops.items[i]].name);
    return name.bytes;
}

static void define_tiling(fw_text *source, const fw_tiling *tiling) {
    fw_define(source, "ALONG_ROWS", tiling->along_rows);
    fw_define(source, "KEEPS_ROW", tiling->keeps_row);
    fw_define(source, "VECTOR", tiling->vector);
    fw_define(source, "CHUNK", tiling->chunk);
    fw_define(source, "SPLITS", tiling->splits);
    fw_define(source, "TILE_ROWS", tiling->tile_rows);
    fw_define(source, "TILE_COLUMNS", tiling->tile_columns);
}

/* Blocks that share a row but not a cluster cannot wait for each other. Each phase is then a
 * launch, which leaves its partial states in the workspace. */
static void add_launches(fw_arena *arena, fw_kernel *kernel, const fw_program *program,
                         const fw_usage *usage, const fw_tiling *tiling) {
    const bool by_phases = tiling->splits > 1 && !tiling->is_cluster;
    fw_launch launch = {
        .entry = kernel->name,
        .blocks = {program->indexes.rows, tiling->gap * tiling->groups, tiling->gap,
                   tiling->block_rows, 0},
        .splits = (int)tiling->splits,
        .cluster = {tiling->is_cluster, tiling->is_cluster ? (int)tiling->splits : 0},
        .threads = (int)tiling->block_threads};
    if (tiling->patches.tile_items)
        launch.blocks = tiling->patches;
    const fw_launch merging = {
        .entry = kernel->name,
        .blocks = fw_count_tiles(program->indexes.rows,
                                 tiling->block_threads / fw_max(tiling->mergers, 1)),
        .splits = 1,
        .threads = launch.threads};
    for (int phase = 1; by_phases && phase < program->phase_count; phase++) {
        FW_PUSH(arena, kernel->launches, launch);
        if (tiling->mergers)
            FW_PUSH(arena, kernel->launches, merging);
    }
    /* A last phase that sweeps no columns has one value to make for each row. */
    if (by_phases && usage->sweep_count != program->phase_count)
        launch.splits = 1;
    FW_PUSH(arena, kernel->launches, launch);
    const int64_t states = by_phases ? tiling->splits * usage->reducers.count : 0;
    kernel->scratch_bytes =
        fw_size_multiply(program->indexes.rows, fw_fixed(states * FW_STATE_BYTES));
}

/* What column_sums.cuh reads, and its launches. */
static void add_column_sums(fw_text *source, const fw_offer *offer, const fw_program *program,
                            const fw_tiling *tiling, fw_kernel *kernel) {
    const fw_indexes *indexes = &program->indexes;
    const int64_t rows = tiling->block_rows * tiling->turns;
    const int64_t lines = fw_ceil_divide(fw_size_at(indexes->rows, indexes->ranges.high), rows);
    int runs = 0;
    fw_append(source, "#define FW_COLUMN_SUMS(X)");
    for (int i = 0; i < program->stores.count; i++)
        if (program->stores.items[i].node == FW_STAYS_ON_CHIP)
            fw_append(source, " X(%d, %d, out%d)",
                      fw_store_phase(program, &program->stores.items[i]), runs++, i);
    fw_append(source, "\n");
    FW_PUSH(source->arena, kernel->launches,
            ((fw_launch){kernel->name, fw_count_tiles(indexes->rows, rows), 1,
                         .threads = (int)tiling->block_threads}));
    FW_PUSH(source->arena, kernel->launches, fw_define_statistics(source, offer, kernel, lines));
    kernel->scratch_bytes = fw_fixed(runs * lines * fw_statistics_line_bytes(offer->group));
}

fw_kernel fw_build_rows(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                        fw_alignment *alignment, fw_tiler *tile, const char *file) {
    const fw_target *target = offer->planning->target;
    const fw_group *group = offer->group;
    const fw_program *streamed = fw_lower(arena, &lowering, group);
    lowering.two_pass = true;
    const fw_program *kept = fw_lower(arena, &lowering, group);
    fw_survey survey = survey_group(arena, streamed, kept, alignment);

    const char *name = name_kernel(arena, streamed);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "#define FW_KERNEL %s\n", name);
    fw_tiling tiling = tile(&survey, target, &source);
    const fw_program *program = tiling.keeps_row ? kept : streamed;
    define_tiling(&source, &tiling);
    if (combines_values(program))
        fw_define(&source, "IN_ORDER", 1);
    const fw_program *programs[] = {program, fw_lower_statistics(arena, offer->graph, group)};
    fw_parameters parameters =
        fw_emit_preamble(&source, programs, 2, target->is_gpu, fw_indexes_reach(&program->indexes));

    fw_usage usage = fw_find_usage(arena, program, tiling.keeps_row);
    fw_lanes lanes = {tiling.along_rows ? FW_ROW : FW_COLUMN, tiling.period, alignment};
    fw_hook_options options = {.lanes = lanes,
                               .vector = target->is_gpu ? lanes : (fw_lanes){0},
                               .on_gpu = target->is_gpu,
                               .skips_padding = target->is_gpu,
                               .sibling_gap = tiling.shares_draws ? tiling.gap : 0,
                               .level = ""};
    fw_emit_hooks(&source, program, &usage, &parameters, &options);
    if (!target->is_gpu)
        fw_emit_prefetches(&source, &survey, &tiling, &parameters);
    const int own_buffers = parameters.buffers.count - group->repeated_buffers.count;
    if (group->repeated_buffers.count)
        fw_append(&source, "#define FW_FIRST_REPEATED buffer%d\n", own_buffers);

    fw_kernel kernel = fw_new_kernel(name);
    kernel.parameters = parameters;
    kernel.computed = program->computed;
    kernel.cost = combines_values(program) ? 0 : element_cost(program);
    kernel.elements = fw_size_multiply(program->indexes.rows, program->indexes.columns);
    if (survey.column_sum_count)
        add_column_sums(&source, offer, program, &tiling, &kernel);
    else
        add_launches(arena, &kernel, program, &usage, &tiling);
    fw_include(&source, file, target->is_gpu);
    kernel.source = source.bytes;
    if (group->repeated_buffers.count)
        kernel.launches.items->splits = parameters.buffers.count / own_buffers;
    return kernel;
}

double fw_cost_of_rows(const fw_offer *offer) {
    const fw_program *program = offer->program;
    const fw_sizes sizes = fw_usual_sizes(offer->planning->ranges);
    const double elements = (double)fw_size_at(program->indexes.rows, sizes) *
                            (double)fw_size_at(program->indexes.columns, sizes);
    const int buffers = program->loaded.count + program->stores.count;
    return fw_pass_time(offer->planning->target, elements * buffers * sizeof(float),
                        elements * (double)element_cost(program));
}

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = !offer->program->scan};
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    if (!offer->planning->target->is_gpu)
        return fw_build_rows(arena, offer, lowering, alignment, fw_tile_for_cpu, "map_reduce");
    const fw_group swept = fw_choose_sweep(arena, &lowering, offer->group);
    const fw_offer own = {offer->planning, offer->graph, .group = &swept};
    return fw_build_rows(arena, &own, lowering, alignment, fw_tile_for_gpu, "map_reduce");
}

const fw_skeleton fw_map_reduce = {FW_TAKES_PROLOGUE, match, fw_cost_of_rows, .build = build};
