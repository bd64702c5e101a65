/* The depthwise skeleton: tiling rules for kernels/cuda/conv/depthwise.cuh. */
#include <math.h>

#include "skeletons/conv/workload.h"
#include "skeletons/gemm/epilogue.h"
#include "skeletons/mapping.h"
#include "skeletons/statistics.h"

enum {
    Y = FW_SPACE - 2,
    X = FW_SPACE - 1,
    BLOCK = 128,
    MOST_LANES = 64,
    WIDEST_VECTOR = 4,
    LONGEST_TILE = 8,
    MOST_REGISTERS = 176,
    OTHER_REGISTERS = 28,
    CHANNELS_VALUES = 4, /* as a batch norm has */
    /* Of a reduction over the channels. */
    OPS_TO_MERGE_A_ROW = 10,
    OPS_OF_BARRIERS = 150,
    /* These bound the time to compile: a thread's multiply-adds, and the places under its tile. */
    MOST_PRODUCTS = 2500,
    MOST_PLACES = 1024,
    MOST_MAPPED_PLACES = 64, /* of more, the compiler has few loads under way */
    MOST_UNSPILLED_PLACES = 160,
    MOST_POSITIONS = 1 << 30
};

typedef struct tiling {
    int64_t vector, y, x;
    int64_t lanes, threads, resident_blocks, shared_bytes;
    double time, tiles;
} tiling;

static bool reduces_floats_alone(const fw_graph *graph, const fw_level *level) {
    bool does = true;
    for (int i = 0; i < level->nodes.count; i++) {
        const fw_node *node = fw_node_at(graph, level->nodes.items[i].node);
        does &= !fw_is_reduce(node->op) || node->dtype == FW_F32;
    }
    return does;
}

static fw_match match(const fw_offer *offer) {
    const fw_group *group = offer->group;
    const fw_preference preference = offer->planning->preference;
    if (fw_anchor_of(offer)->op != FW_CONVOLUTION || !offer->planning->target->is_gpu ||
        fw_anchor_of(offer)->dtype != FW_F32 || group->levels->channels < 2 ||
        group->level_count > 1 || !reduces_floats_alone(offer->graph, group->levels) ||
        preference == FW_PREFER_TENSOR_CORES)
        return (fw_match){0};
    const fw_convolution conv = fw_convolution_of(offer->graph, group);
    const fw_level *level = group->levels;
    bool fits =
        conv.group_inputs == 1 && conv.group_outputs == 1 && conv.input.channel == 1 &&
        conv.input.extents[0] == 1 && fw_window_is_still(level->windows[0]) &&
        fw_size_at(level->samples, offer->planning->ranges.high) * fw_level_positions(level) <=
            MOST_POSITIONS &&
        fw_max(conv.input.extents[Y], conv.input.extents[X]) <= MOST_POSITIONS &&
        !(conv.transposed && group->mapping.program);
    for (int axis = Y; axis <= X; axis++)
        fits &= (!conv.transposed || level->windows[axis].stride == 1) &&
                level->extents[axis] * level->windows[axis].stride <= MOST_POSITIONS;
    for (int i = 0; i < level->results.count; i++)
        fits &= level->results.items[i].order != FW_CHANNELS_FIRST;
    return (fw_match){.fits = fits};
}

/* The most channels that one access of the input may take. */
static int64_t widest_vector(const fw_workload *work) {
    const fw_conv_operand *input = &work->conv->input;
    const fw_node *owner = fw_node_at(work->graph, fw_buffer_owner(work->graph, input->node));
    const int64_t factors[] = {
        work->conv->levels->channels,
        input->offset.fixed,
        input->offset.varying,
        input->outer.fixed,
        input->outer.varying,
        input->strides[Y],
        input->strides[X],
        owner->op == FW_INPUT ? owner->attributes.alignment / work->operand_bytes : 0};
    int64_t vector = WIDEST_VECTOR;
    for (int i = 0; i < FW_COUNT(factors); i++)
        vector = fw_gcd(vector, factors[i]);
    return vector;
}

static int64_t places_under(fw_window window, int64_t tile) {
    return (tile - 1) * window.stride + fw_window_span(window);
}

/* Whole warps along the channels are best, if they waste few. */
static int64_t choose_lanes(int64_t vectors) {
    if (vectors % FW_WARP == 0)
        return FW_WARP;
    if (vectors % (FW_WARP / 2) == 0)
        return FW_WARP / 2;
    return fw_ceil_divide(vectors, fw_ceil_divide(vectors, MOST_LANES));
}

/* To reduce the channels, a block has them all, and whole warps. Returns whether it can. */
static bool lay_out_block(const fw_workload *work, int64_t registers, tiling *next) {
    const fw_level *level = work->conv->levels;
    const int64_t vectors = level->channels / next->vector;
    const int64_t blocks = registers <= 76 ? 6 : registers <= 96 ? 5 : registers <= 130 ? 4 : 3;
    next->lanes = level->reduces ? vectors : choose_lanes(vectors);
    next->threads = level->reduces ? vectors * FW_WARP / fw_gcd(vectors, FW_WARP) : next->lanes;
    next->threads *= fw_max(BLOCK / next->threads, 1);
    const int64_t staged = work->terms * (next->lanes + 1) * next->vector;
    const int64_t rows = next->threads / next->lanes * next->y * next->x;
    const int64_t exchanged = level->reduces * (rows * (next->lanes + 1) + next->threads + rows);
    next->shared_bytes = fw_max(staged, exchanged) * (int64_t)sizeof(float);
    next->resident_blocks = fw_min(level->reduces ? blocks * BLOCK / next->threads : blocks,
                                   fw_gpu_of(work->target)->shared_bytes /
                                       (next->shared_bytes + FW_RESERVED_SHARED_BYTES));
    return next->resident_blocks > 0;
}

static void time_tiling(const fw_workload *work, const fw_mapping *mapping, double loaded_bytes,
                        tiling *next) {
    const fw_level *level = work->conv->levels;
    const int64_t outputs = next->y * next->x * next->vector;
    const int64_t across = places_under(level->windows[X], next->x),
                  down = places_under(level->windows[Y], next->y);
    const int64_t read_across = fw_min(across, next->x * level->windows[X].size);
    const int64_t loads = read_across * fw_min(down, next->y * level->windows[Y].size);
    const int64_t registers = OTHER_REGISTERS +
                              next->vector * (work->terms + 2 * read_across + CHANNELS_VALUES) +
                              (int64_t)((double)outputs * (1 + loaded_bytes / 4)) +
                              (mapping->program ? next->vector * CHANNELS_VALUES : 0) +
                              level->reduces * next->y * next->x;
    next->time = INFINITY;
    if (registers > MOST_REGISTERS || outputs * work->terms > MOST_PRODUCTS ||
        across * down > (mapping->program ? MOST_MAPPED_PLACES : MOST_PLACES) ||
        !lay_out_block(work, registers, next))
        return;
    const int64_t vectors = level->channels / next->vector;
    const double tiles = work->samples * (double)(fw_ceil_divide(level->extents[Y], next->y) *
                                                  fw_ceil_divide(level->extents[X], next->x));
    const double blocks = ceil(tiles * (double)next->lanes / (double)next->threads) *
                          (double)fw_ceil_divide(vectors, next->lanes);
    /* A thread's instructions. Each warp of a block has a scheduler of its own. */
    const double instructions =
        (double)outputs * ((double)work->terms + work->channel_ops[0] / 2) +
        (double)(loads * (4 + next->vector) + 6 * next->y * next->x) +
        (double)(work->terms * next->vector) * (1 + 12.0 * fmin((double)next->lanes / BLOCK, 0.5)) +
        150 + (mapping->program ? (double)(loads * next->vector * (mapping->element_ops + 2)) : 0) +
        level->reduces *
            ((double)(next->y * next->x) * (work->position_ops[0] + OPS_TO_MERGE_A_ROW) +
             OPS_OF_BARRIERS);
    const double crowd = ceil(blocks / work->target->multiprocessors);
    const double share = level->reduces ? (double)next->threads / BLOCK : 1;
    const int64_t *extents = work->conv->input.extents;
    const bool spills =
        fw_min(across, extents[X]) * fw_min(down, extents[Y]) > MOST_UNSPILLED_PLACES;
    const double cycles = (spills ? 1.25 : 1) * instructions * fmax(1.25 * crowd * share, 2.5) +
                          1500 * ceil(crowd / (double)next->resident_blocks);
    /* Narrow accesses keep too few bytes under way. */
    const double streaming = (work->input_bytes + work->stored_bytes) / fw_bandwidth(work->target) *
                             (1 + 0.6 / (double)(next->vector * work->operand_bytes));
    /* With all the channels, a block takes long to stage its weights, and few blocks hide its
     * barriers. */
    const double staging =
        level->reduces * 0.1e-6 * (double)(work->terms * level->channels) / (double)next->threads;
    next->time = 2e-6 + staging +
                 (level->reduces || mapping->program ? 1.25 : 1) *
                     hypot(cycles / fw_gpu_of(work->target)->rates->clock, 0.8 * streaming);
    next->tiles = tiles;
}

static tiling choose_tiling(const fw_offer *offer, const fw_workload *work) {
    const fw_level *level = work->conv->levels;
    const double loaded_bytes = fw_weigh_epilogue(offer->graph, offer->group).loaded_bytes;
    tiling best = {1, 1, 1, 1, 1, 1, .time = INFINITY};
    for (int64_t vector = widest_vector(work); vector > 0; vector /= 2)
        for (int64_t y = 1; y <= fw_min(level->extents[Y], LONGEST_TILE); y++)
            for (int64_t x = 1; x <= fw_min(level->extents[X], LONGEST_TILE); x++) {
                tiling next = {.vector = vector, y, x};
                time_tiling(work, &offer->group->mapping, loaded_bytes, &next);
                if (next.time < best.time)
                    best = next;
            }
    return best;
}

static double cost(const fw_offer *offer) {
    const fw_convolution conv = fw_convolution_of(offer->graph, offer->group);
    const fw_workload work = fw_survey_convolution(offer, &conv);
    const fw_statistics *statistics = &offer->group->statistics;
    /* A run must be made of whole samples. */
    if (statistics->nodes.count &&
        (conv.levels->reduces || (!fw_size_is(statistics->runs, 1) &&
                                  !fw_size_is(statistics->rows, fw_level_positions(conv.levels)))))
        return INFINITY;
    const tiling chosen = choose_tiling(offer, &work);
    return fw_time_with_rest(offer, &work, chosen.time) + fw_time_to_merge(offer, chosen.tiles);
}

/* With a stride of 1, a transposed convolution is a plain one whose weights are flipped. */
static void define_axis(fw_text *source, const fw_convolution *conv, int axis, int64_t tile) {
    const fw_window window = conv->levels->windows[axis];
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {{"WINDOW", window.size},
                   {"STRIDE", window.stride},
                   {"DILATION", window.dilation},
                   {"PADDING", conv->transposed ? fw_window_span(window) - 1 - window.padding
                                                : window.padding},
                   {"INPUT", conv->input.extents[axis]},
                   {"OUTPUT", conv->levels->extents[axis]},
                   {"TILE", tile},
                   {"INPUT_STRIDE", conv->input.strides[axis]},
                   {"WEIGHT_STRIDE", conv->weights.strides[axis]}};
    for (int i = 0; i < FW_COUNT(numbers); i++)
        fw_define(source, fw_format(source->arena, "%s_%c", numbers[i].name, axis == X ? 'X' : 'Y'),
                  numbers[i].value);
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_convolution conv = fw_convolution_of(offer->graph, offer->group);
    const fw_workload work = fw_survey_convolution(offer, &conv);
    const tiling chosen = choose_tiling(offer, &work);
    const fw_level *level = conv.levels;
    const fw_program *program = fw_lower_level(arena, &lowering, offer->group, 0);
    fw_kernel kernel = fw_new_kernel("fw_depthwise");
    fw_text source = fw_text_new(arena);
    fw_append(&source, "#define FW_KERNEL %s\n", kernel.name);
    fw_define(&source, "CHUNK", chosen.vector);
    fw_define(&source, "TILE_COLUMNS", chosen.vector);
    fw_define(&source, "LANES", chosen.lanes);
    fw_define(&source, "THREADS", chosen.threads);
    fw_define(&source, "RESIDENT_BLOCKS", chosen.resident_blocks);
    fw_define(&source, "CHANNELS", level->channels);
    define_axis(&source, &conv, Y, chosen.y);
    define_axis(&source, &conv, X, chosen.x);
    const fw_program *mapping = offer->group->mapping.program;
    const fw_program *programs[] = {program, fw_lower_statistics(arena, offer->graph, offer->group),
                                    mapping};
    const int64_t reach = fw_max(fw_indexes_reach(&program->indexes),
                                 mapping ? fw_indexes_reach(&mapping->indexes) : 0);
    kernel.parameters = fw_emit_preamble(&source, programs, mapping ? 3 : 2, true, reach);
    kernel.computed = program->computed;
    fw_emit_mapping(&source, offer->group, chosen.vector, &kernel, alignment);
    fw_define(&source, "VECTOR", chosen.vector);
    fw_define(&source, "TILE_ROWS", chosen.y * chosen.x);
    fw_define_convolved(&source, &kernel.parameters, &conv);
    fw_append(&source, "#define FW_SAMPLES (%s)\n", fw_emit_size(arena, level->samples, "fw_u32"));
    fw_emit_vector_hooks(&source, program, chosen.vector, &kernel.parameters, alignment);

    const int64_t tiles =
        fw_ceil_divide(level->extents[Y], chosen.y) * fw_ceil_divide(level->extents[X], chosen.x);
    const int64_t slices = fw_ceil_divide(level->channels, chosen.lanes * chosen.vector);
    fw_count blocks = {fw_size_multiply(level->samples, fw_fixed(tiles)),
                       chosen.threads / chosen.lanes, slices, 1, 0};
    blocks.most =
        fw_max(work.target->multiprocessors * chosen.resident_blocks / slices, 1) * slices;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){kernel.name, blocks, 1, .threads = (int)chosen.threads,
                         .shared_bytes = (int)chosen.shared_bytes}));
    if (offer->group->statistics.nodes.count) {
        const fw_size runs = offer->group->statistics.runs;
        const int64_t lines = tiles * (fw_size_is(runs, 1) ? (int64_t)work.samples : 1);
        FW_PUSH(arena, kernel.launches, fw_define_statistics(&source, offer, &kernel, lines));
        kernel.scratch_bytes =
            fw_size_multiply(blocks.items, fw_fixed(fw_statistics_line_bytes(offer->group)));
    }
    fw_include(&source, "depthwise", true);
    kernel.source = source.bytes;
    return kernel;
}

const fw_skeleton fw_depthwise = {FW_TAKES_EPILOGUE,
                                  match,
                                  cost,
                                  .build = build,
                                  .takes_statistics = true,
                                  .takes_mapping = true,
                                  .stores_anywhere = true};
