/* The convolution skeleton: a convolution, pools, and what lies between and after them. */
#include "skeletons/convolution.h"

#include <inttypes.h>
#include <math.h>

#include "base/integer.h"
#include "skeletons/patches.h"

enum { STORE_VECTOR = 4 };

static const fw_device_rules *rules_of(const fw_target *target) {
    return target->is_gpu ? &fw_gpu_convolution : &fw_cpu_convolution;
}

static double bytes_of(const fw_graph *graph, int node, int64_t batch) {
    return (double)fw_size_at(fw_node_elements(graph, node), batch) *
           fw_dtypes[fw_node_at(graph, node)->dtype].bytes;
}

static void count_ops(fw_workload *work, int number) {
    const fw_level *level = &work->chain->levels[number];
    for (int i = 1; i < level->nodes.count; i++) {
        fw_op op = fw_node_at(work->graph, level->nodes.items[i].node)->op;
        bool once = level->nodes.items[i].order == FW_POSITIONS_ONLY && !fw_is_reduce(op);
        (once ? work->position_ops : work->channel_ops)[number] += fw_op_cost(op);
    }
    for (int i = 0; i < level->results.count; i++)
        (level->results.items[i].order == FW_POSITIONS_ONLY ? work->position_ops
                                                            : work->channel_ops)[number]++;
    work->reduces |= level->reduces;
}

static fw_workload survey(const fw_target *target, const fw_graph *graph, fw_batches batches,
                          const fw_chain *chain) {
    int64_t batch = (int64_t)sqrt((double)batches.low * (double)batches.high);
    const fw_level *first = chain->levels, *last = fw_last_level(chain);
    const fw_node *convolution = fw_node_at(graph, fw_level_source(first));
    fw_workload work = {.target = target,
                        .graph = graph,
                        .chain = chain,
                        .samples = (double)fw_size_at(first->samples, batch),
                        .operand_bytes =
                            fw_dtypes[fw_node_at(graph, chain->input.node)->dtype].bytes,
                        .sum_bytes = fw_dtypes[convolution->dtype].bytes,
                        .terms = chain->group_inputs,
                        .input_bytes = bytes_of(graph, convolution->operands[0], batch)};
    work.products = work.samples * (double)(fw_level_positions(first) * first->channels);
    for (int axis = 0; axis < FW_SPACE; axis++) {
        work.terms *= first->windows[axis].size;
        work.products /= chain->transposed ? first->windows[axis].stride : 1;
    }
    work.products *= (double)work.terms;
    for (int i = 0; i < last->results.count; i++)
        work.stored_bytes += bytes_of(graph, last->results.items[i].node, batch);
    for (int level = 0; level < chain->level_count; level++)
        count_ops(&work, level);
    return work;
}

/* The simple instructions of the levels from `first` on, done once each. */
static double ops_from(const fw_workload *work, int first) {
    double ops = 0;
    for (int number = first; number < work->chain->level_count; number++) {
        const fw_level *level = &work->chain->levels[number];
        double channels = (double)level->channels, taps = number > 0;
        for (int axis = 0; axis < FW_SPACE; axis++)
            taps *= level->windows[axis].size;
        ops += work->samples * (double)fw_level_positions(level) *
               ((work->channel_ops[number] + 2 * taps) * channels + work->position_ops[number]);
    }
    return ops;
}

typedef struct tilings {
    fw_chain_tiling direct;
    fw_patch_tiling patches;
} tilings;

static tilings tile_both_ways(const fw_workload *work) {
    const fw_products wanted = work->chain->products;
    tilings found = {{.time = INFINITY}, {.time = INFINITY}};
    if (wanted != FW_DIRECT_ON_TENSOR_CORES)
        found.patches = fw_tile_patches(work);
    if (wanted != FW_BY_PATCHES && work->terms <= FW_MAX_TERMS)
        found.direct = rules_of(work->target)->tile(work);
    return found;
}

double fw_convolution_time(const fw_target *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *chain, const fw_chain *whole) {
    fw_workload work = survey(target, graph, batches, chain);
    tilings found = tile_both_ways(&work);
    double time = fmin(found.direct.time, found.patches.time);
    if (chain->level_count == whole->level_count &&
        fw_last_level(chain)->nodes.count == fw_last_level(whole)->nodes.count)
        return time;
    fw_workload all = survey(target, graph, batches, whole);
    /* A near tie goes to the kernel that needs less memory. */
    return 1.05 * time + rules_of(target)->pass_time(target, work.stored_bytes + all.stored_bytes,
                                                     ops_from(&all, 0) - ops_from(&work, 0));
}

double fw_convolution_library_time(const fw_target *target, const fw_graph *graph,
                                   fw_batches batches, const fw_chain *whole, bool allows_tf32) {
    fw_workload work = survey(target, graph, batches, whole);
    const fw_level *first = whole->levels;
    double time = rules_of(target)->library_time(&work, allows_tf32);
    /* A CPU's library adds the bias itself, and half precision is rounded by either. */
    int free_ops = !work.target->is_gpu + (work.operand_bytes < work.sum_bytes);
    if (whole->level_count == 1 && work.channel_ops[0] + work.position_ops[0] <= 1 + free_ops)
        return time;
    double bytes =
        work.samples * (double)(fw_level_positions(first) * first->channels) * work.operand_bytes;
    return time +
           rules_of(target)->pass_time(target, bytes + work.stored_bytes, ops_from(&work, 0));
}

typedef struct builder {
    fw_arena *arena;
    fw_text *out;
    const fw_workload *work;
    const fw_chain *chain;
    fw_chain_tiling tiling;
    fw_chain_axis axes[FW_SPACE];
    const fw_program *programs[FW_MAX_LEVELS];
    fw_operands operands;
} builder;

/* The furthest that an index goes, but for those of the input's samples and groups. */
static int64_t reach_of(const builder *in, fw_batches batches, fw_size tasks) {
    const fw_strided *input = &in->chain->input;
    double reach = 2.0 * (double)fw_size_at(tasks, batches.high) * (double)in->tiling.passes;
    double within_sample = 0;
    for (int axis = 0; axis < FW_SPACE; axis++)
        within_sample += 2.0 * (double)in->axes[axis].reach * fabs((double)input->strides[axis]);
    reach = fmax(fmax(reach, within_sample),
                 (double)fw_size_at(fw_node_elements(in->work->graph, in->chain->weights.node),
                                    batches.high));
    for (int level = 0; level < in->chain->level_count; level++)
        reach = fmax(reach, (double)fw_indexes_reach(&in->programs[level]->indexes));
    return (int64_t)fmin(reach, (double)FW_MAX_ELEMENTS);
}

void fw_define_convolved(fw_text *source, const fw_operands *operands, const fw_chain *chain) {
    fw_define_pointer(source, "INPUT", operands, &chain->input);
    fw_define_pointer(source, "WEIGHTS", operands, &chain->weights);
    fw_append(source, "#define FW_SAMPLE_STRIDE (%s)\n",
              fw_emit_size(source->arena, chain->input.outer, "fw_i64"));
    int64_t outer = chain->weights.outer.fixed, inner = chain->weights.channel;
    fw_define(source, "CHANNEL_STRIDE", chain->input.channel);
    fw_define(source, "WEIGHT_GROUP_STRIDE",
              outer * (chain->transposed ? chain->group_inputs : chain->group_outputs));
    fw_define(source, "WEIGHT_OUTPUT_STRIDE", chain->transposed ? inner : outer);
    fw_define(source, "WEIGHT_INPUT_STRIDE", chain->transposed ? outer : inner);
}

static void define_convolution(const builder *in, fw_size tasks) {
    const fw_chain *chain = in->chain;
    const fw_graph *graph = in->work->graph;
    fw_text *out = in->out;
    fw_append(out, "#define FW_OPERAND_TYPE %s\n#define FW_SUM_TYPE %s\n",
              fw_dtypes[fw_node_at(graph, chain->input.node)->dtype].name,
              fw_dtypes[fw_node_at(graph, fw_level_source(chain->levels))->dtype].name);
    fw_define_convolved(out, &in->operands, chain);
    fw_append(out, "#define FW_TASKS (%s)\n", fw_emit_size(in->arena, tasks, "fw_index"));
    fw_define(out, "GROUP_INPUTS", chain->group_inputs);
    fw_define(out, "GROUP_OUTPUTS", chain->group_outputs);
    fw_define(out, "TAPS_DEEP", in->axes[0].taps.count);
    fw_define(out, "TAPS_HIGH", in->axes[1].taps.count);
    fw_define(out, "TAPS_WIDE", in->axes[2].taps.count);
    fw_define(out, "TILE_CHANNELS", in->tiling.channels);
    fw_define(out, "GROUP_TILES", in->tiling.group_tiles);
    fw_define(out, "PASSES", in->tiling.passes);
    fw_define(out, "POSITIONS", fw_tile_positions(chain, &in->tiling, 0));
    fw_define(out, "LAST_LEVEL", chain->level_count - 1);
    fw_append(out, "#include \"chain.h\"\n\n");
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
    const fw_chain *chain = in->chain;
    const char *taps[FW_SPACE], *tasks[FW_SPACE], *levels[FW_MAX_LEVELS * FW_SPACE] = {0};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        const fw_chain_axis *laid = &in->axes[axis];
        const int64_t tap[] = {laid->taps.count,
                               laid->taps.up,
                               laid->taps.down,
                               laid->taps.shift,
                               laid->taps.step,
                               laid->is_unrolled,
                               laid->cases,
                               chain->input.extents[axis],
                               chain->input.strides[axis],
                               chain->weights.strides[axis]};
        const int64_t task[] = {laid->residues, laid->tasks, laid->step, laid->span};
        taps[axis] = fw_emit_braced(in->arena, tap, FW_COUNT(tap));
        tasks[axis] = fw_emit_braced(in->arena, task, FW_COUNT(task));
        for (int number = 0; number < chain->level_count; number++) {
            fw_window window = chain->levels[number].windows[axis];
            const int64_t level[] = {chain->levels[number].extents[axis],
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
               chain->level_count * FW_SPACE);
}

typedef struct digit {
    int axis;
    int64_t divisor, size, step;
} digit;

/* Digits that count on from each other are joined, so that a CPU's compiler sees one even step. */
static void emit_offsets(const builder *in, int level) {
    digit digits[FW_MAX_LEVELS * FW_SPACE + 1] = {{.axis = -1, .divisor = 1, .size = 1}},
                                            *last = digits;
    for (int box = level + 1; box <= in->chain->level_count; box++)
        for (int i = 0; i < FW_SPACE; i++) {
            int axis = fw_digit_axis(in->chain, box, i);
            digit next = {axis, last->divisor * last->size, in->tiling.boxes[box][axis],
                          fw_box_step(in->chain, &in->axes[axis], axis, box, level)};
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

static void emit_level(const builder *in, int number, fw_batch_alignment *alignment) {
    const fw_level *level = &in->chain->levels[number];
    const fw_node *source = fw_node_at(in->work->graph, fw_level_source(level));
    fw_append(in->out, "\n");
    fw_define(in->out, "LEVEL", number);
    if (number) {
        fw_define(in->out, "LEVEL_BELOW", number - 1);
        fw_define_pool(in->out, source);
    }
    fw_define(in->out, "TILE_ROWS", fw_tile_positions(in->chain, &in->tiling, number));
    fw_define(in->out, "TILE_COLUMNS",
              level->channels > 1 ? in->tiling.channels * in->tiling.tile_groups : 1);
    bool in_vectors = in->work->target->is_gpu && in->tiling.channels % STORE_VECTOR == 0 &&
                      in->chain->group_outputs % STORE_VECTOR == 0;
    fw_hook_options options = {.lanes = {FW_ROW, level->extents[FW_SPACE - 1], alignment},
                               .vector = {FW_COLUMN, in_vectors ? STORE_VECTOR : 0, alignment},
                               .level = fw_format(in->arena, "%d", number)};
    fw_usage usage = fw_find_usage(in->arena, in->programs[number], true);
    fw_emit_hooks(in->out, in->programs[number], &usage, &in->operands, &options);
    fw_append(in->out, "#include \"level.h\"\n");
}

static const char *name_kernel(const builder *in) {
    fw_text name = fw_text_new(in->arena);
    fw_append(&name, "fw_%sconvolution", in->chain->transposed ? "transposed_" : "");
    for (int level = 1; level < in->chain->level_count; level++)
        fw_append(
            &name, "_%s",
            fw_ops[fw_node_at(in->work->graph, fw_level_source(&in->chain->levels[level]))->op]
                .name);
    return name.bytes;
}

fw_kernel fw_convolution_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                               const fw_chain *chain, fw_batch_alignment *alignment) {
    fw_workload work = survey(target, lowering.graph, lowering.batches, chain);
    tilings found = tile_both_ways(&work);
    if (found.patches.time < found.direct.time)
        return fw_patches_build(arena, &work, &found.patches, lowering, alignment);
    fw_text source = fw_text_new(arena);
    builder in = {
        .arena = arena, .out = &source, .work = &work, .chain = chain, .tiling = found.direct};
    fw_kernel kernel = {
        .name = name_kernel(&in), .rows = chain->levels[0].samples, .groups = 1, .launch_count = 1};
    for (int axis = 0; axis < FW_SPACE; axis++) {
        fw_lay_out_axis(chain, &in.tiling, axis, &in.axes[axis]);
        kernel.rows = fw_size_multiply(kernel.rows, fw_fixed(in.axes[axis].tasks));
    }
    for (int level = 0; level < chain->level_count; level++) {
        in.programs[level] = fw_lower_level(arena, &lowering, chain, level);
        for (int i = 0; i < in.programs[level]->computed.count; i++)
            FW_PUSH(arena, kernel.computed, in.programs[level]->computed.items[i]);
    }
    fw_append(&source, "#define FW_KERNEL %s\n#define FW_CHUNK 1\n", kernel.name);
    fw_define(&source, "STORE_VECTOR", STORE_VECTOR);
    in.operands = fw_emit_preamble(&source, in.programs, chain->level_count, target->is_gpu,
                                   reach_of(&in, lowering.batches, kernel.rows));
    define_convolution(&in, kernel.rows);
    emit_axes(&in);
    for (int level = 0; level < chain->level_count; level++)
        emit_offsets(&in, level);
    rules_of(target)->configure(&work, &in.tiling, in.axes, &source, &kernel);
    fw_include(&source, "convolution", target->is_gpu);
    for (int level = 0; level < chain->level_count; level++)
        emit_level(&in, level, alignment);
    kernel.source = source.bytes;
    kernel.operands = in.operands;
    return kernel;
}
