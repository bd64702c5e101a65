/* The direct convolution skeleton: a convolution, pools, and what lies between and after them. */
#include "skeletons/conv/direct.h"

#include <inttypes.h>
#include <math.h>

#include "base/integer.h"

enum { STORE_VECTOR = 4 };

static const fw_direct_rules *rules_of(const fw_target *target) {
    return target->is_gpu ? &fw_gpu_convolution : &fw_cpu_convolution;
}

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = fw_anchor_of(offer)->op == FW_CONVOLUTION &&
                              offer->group->levels->channels &&
                              offer->planning->preference != FW_PREFER_IMPLICIT_GEMM};
}

static double cost(const fw_offer *offer) {
    const fw_convolution conv = fw_convolution_of(offer->graph, offer->group);
    const fw_workload work = fw_survey_convolution(offer, &conv);
    return work.terms > FW_MAX_TERMS
               ? INFINITY
               : fw_time_with_rest(offer, &work, rules_of(work.target)->tile(&work).time);
}

typedef struct builder {
    fw_arena *arena;
    fw_text *out;
    const fw_workload *work;
    const fw_convolution *conv;
    fw_direct_tiling tiling;
    fw_direct_axis axes[FW_SPACE];
    const fw_program *programs[FW_MAX_LEVELS];
    fw_parameters parameters;
} builder;

/* The furthest that an index goes, but for those of the input's samples and groups. */
static int64_t reach_of(const builder *in, fw_ranges ranges, fw_size tasks) {
    const fw_conv_operand *input = &in->conv->input;
    double reach = 2.0 * (double)fw_size_at(tasks, ranges.high) * (double)in->tiling.passes;
    double within_sample = 0;
    for (int axis = 0; axis < FW_SPACE; axis++)
        within_sample += 2.0 * (double)in->axes[axis].reach * fabs((double)input->strides[axis]);
    reach = fmax(
        fmax(reach, within_sample),
        (double)fw_size_at(fw_node_elements(in->work->graph, in->conv->weights.node), ranges.high));
    for (int level = 0; level < in->conv->level_count; level++)
        reach = fmax(reach, (double)fw_indexes_reach(&in->programs[level]->indexes));
    return (int64_t)fmin(reach, (double)FW_MAX_ELEMENTS);
}

static void define_convolution(const builder *in, fw_size tasks) {
    const fw_convolution *conv = in->conv;
    fw_text *out = in->out;
    fw_define_convolved(out, &in->parameters, conv);
    fw_append(out, "#define FW_TASKS (%s)\n", fw_emit_size(in->arena, tasks, "fw_index"));
    fw_define(out, "TAPS_DEEP", in->axes[0].taps.count);
    fw_define(out, "TAPS_HIGH", in->axes[1].taps.count);
    fw_define(out, "TAPS_WIDE", in->axes[2].taps.count);
    fw_define(out, "TILE_CHANNELS", in->tiling.channels);
    fw_define(out, "GROUP_TILES", in->tiling.group_tiles);
    fw_define(out, "PASSES", in->tiling.passes);
    fw_define(out, "POSITIONS", fw_tile_positions(conv, &in->tiling, 0));
    fw_define(out, "LAST_LEVEL", conv->level_count - 1);
    fw_append(out, "#include \"conv_tasks.h\"\n\n");
}

/* A function that picks one of its structs by `selector`. */
static void emit_table(const builder *in, const char *type, const char *declarator,
                       const char *selector, const char *const *entries, int count) {
    fw_append(in->out, "FW_INLINE %s %s {\n", type, declarator);
    for (int i = 0; i < count; i++)
        fw_append(
            in->out, "    if (%s) {\n        const %s along = %s;\n        return along;\n    }\n",
            i + 1 < count ? fw_format(in->arena, "%s == %d", selector, i) : "1", type, entries[i]);
    fw_append(in->out, "}\n");
}

static void emit_axes(const builder *in) {
    const fw_convolution *conv = in->conv;
    const char *taps[FW_SPACE], *tasks[FW_SPACE], *levels[FW_MAX_LEVELS * FW_SPACE] = {0};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        const fw_direct_axis *laid = &in->axes[axis];
        const int64_t tap[] = {laid->taps.count,
                               laid->taps.up,
                               laid->taps.down,
                               laid->taps.shift,
                               laid->taps.step,
                               laid->is_unrolled,
                               laid->cases,
                               conv->input.extents[axis],
                               conv->input.strides[axis],
                               conv->weights.strides[axis]};
        const int64_t task[] = {laid->residues, laid->tasks, laid->step, laid->span};
        taps[axis] = fw_emit_braced(in->arena, tap, FW_COUNT(tap));
        tasks[axis] = fw_emit_braced(in->arena, task, FW_COUNT(task));
        for (int number = 0; number < conv->level_count; number++) {
            fw_window window = conv->levels[number].windows[axis];
            const int64_t level[] = {conv->levels[number].extents[axis],
                                     laid->strays[number],
                                     window.size,
                                     in->tiling.boxes[number][axis],
                                     window.stride,
                                     window.padding,
                                     window.dilation};
            levels[number * FW_SPACE + axis] = fw_emit_braced(in->arena, level, FW_COUNT(level));
        }
    }
    emit_table(in, "tap_axis", "taps_along(int axis)", "axis", taps, FW_SPACE);
    emit_table(in, "task_axis", "tasks_along(int axis)", "axis", tasks, FW_SPACE);
    emit_table(in, "level_axis", "level_along(int level, int axis)", "3 * level + axis", levels,
               conv->level_count * FW_SPACE);
}

typedef struct digit {
    int axis;
    int64_t divisor, size, step;
} digit;

/* Digits that count on from each other are joined, so that a CPU's compiler sees one even step. */
static void emit_offsets(const builder *in, int level) {
    digit digits[FW_MAX_LEVELS * FW_SPACE + 1] = {{.axis = -1, .divisor = 1, .size = 1}},
                                            *last = digits;
    for (int box = level + 1; box <= in->conv->level_count; box++)
        for (int i = 0; i < FW_SPACE; i++) {
            int axis = fw_digit_axis(in->conv, box, i);
            digit next = {axis, last->divisor * last->size, in->tiling.boxes[box][axis],
                          fw_box_step(in->conv, &in->axes[axis], axis, box, level)};
            if (axis == last->axis && next.step == last->step * last->size)
                last->size *= next.size;
            else if (next.size > 1)
                *++last = next;
        }
    fw_append(in->out,
              "FW_INLINE fw_signed_index offset_in_level%d(int axis, int r) {\n    return 0",
              level);
    for (const digit *next = digits + 1; next <= last; next++)
        fw_append(in->out, " + (axis == %d ? r / %" PRId64 "%s * (fw_signed_index)%" PRId64 " : 0)",
                  next->axis, next->divisor,
                  next < last ? fw_format(in->arena, " %% %" PRId64, next->size) : "", next->step);
    fw_append(in->out, ";\n}\n");
}

static void emit_level(const builder *in, int number, fw_alignment *alignment) {
    const fw_level *level = &in->conv->levels[number];
    const fw_node *source = fw_node_at(in->work->graph, fw_level_source(level));
    fw_append(in->out, "\n");
    fw_define(in->out, "LEVEL", number);
    if (number) {
        fw_define(in->out, "LEVEL_BELOW", number - 1);
        fw_define_pool(in->out, source);
    }
    fw_define(in->out, "TILE_ROWS", fw_tile_positions(in->conv, &in->tiling, number));
    fw_define(in->out, "TILE_COLUMNS",
              level->channels > 1 ? in->tiling.channels * in->tiling.tile_groups : 1);
    bool in_vectors = in->work->target->is_gpu && in->tiling.channels % STORE_VECTOR == 0 &&
                      in->conv->group_outputs % STORE_VECTOR == 0;
    fw_hook_options options = {.lanes = {FW_ROW, level->extents[FW_SPACE - 1], alignment},
                               .vector = {FW_COLUMN, in_vectors ? STORE_VECTOR : 0, alignment},
                               .level = fw_format(in->arena, "%d", number)};
    fw_usage usage = fw_find_usage(in->arena, in->programs[number], true);
    fw_emit_hooks(in->out, in->programs[number], &usage, &in->parameters, &options);
    fw_append(in->out, "#include \"conv_level.h\"\n");
}

static const char *name_kernel(const builder *in) {
    fw_text name = fw_text_new(in->arena);
    fw_append(&name, "fw_%sconvolution", in->conv->transposed ? "transposed_" : "");
    for (int level = 1; level < in->conv->level_count; level++)
        fw_append(&name, "_%s",
                  fw_ops[fw_node_at(in->work->graph, fw_level_source(&in->conv->levels[level]))->op]
                      .name);
    return name.bytes;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_convolution convolution = fw_convolution_of(offer->graph, offer->group),
                         *conv = &convolution;
    const fw_workload work = fw_survey_convolution(offer, conv);
    const fw_target *target = work.target;
    fw_text source = fw_text_new(arena);
    builder in = {.arena = arena,
                  .out = &source,
                  .work = &work,
                  .conv = conv,
                  .tiling = rules_of(target)->tile(&work)};
    fw_kernel kernel = fw_new_kernel(name_kernel(&in));
    fw_size tasks = conv->levels[0].samples;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        fw_lay_out_axis(conv, &in.tiling, axis, &in.axes[axis]);
        tasks = fw_size_multiply(tasks, fw_fixed(in.axes[axis].tasks));
    }
    for (int level = 0; level < conv->level_count; level++) {
        in.programs[level] = fw_lower_level(arena, &lowering, offer->group, level);
        for (int i = 0; i < in.programs[level]->computed.count; i++)
            FW_PUSH(arena, kernel.computed, in.programs[level]->computed.items[i]);
    }
    fw_append(&source, "#define FW_KERNEL %s\n#define FW_CHUNK 1\n", kernel.name);
    fw_define(&source, "STORE_VECTOR", STORE_VECTOR);
    in.parameters = fw_emit_preamble(&source, in.programs, conv->level_count, target->is_gpu,
                                     reach_of(&in, lowering.ranges, tasks));
    define_convolution(&in, tasks);
    emit_axes(&in);
    for (int level = 0; level < conv->level_count; level++)
        emit_offsets(&in, level);
    fw_launch launch = {.entry = kernel.name, .blocks = fw_count_tiles(tasks, 1), .splits = 1};
    rules_of(target)->configure(&work, &in.tiling, in.axes, &source, &kernel, &launch);
    FW_PUSH(arena, kernel.launches, launch);
    fw_include(&source, "convolution", target->is_gpu);
    for (int level = 0; level < conv->level_count; level++)
        emit_level(&in, level, alignment);
    kernel.source = source.bytes;
    kernel.parameters = in.parameters;
    return kernel;
}

const fw_skeleton fw_direct_convolution = {FW_TAKES_EPILOGUE, match, cost, .build = build,
                                           .stores_anywhere = true};
