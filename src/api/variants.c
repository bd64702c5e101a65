/* From a saved plan's graphs to plans: by compiling them, or by finding them compiled. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "api/saved.h"
#include "jit/compilers.h"

fw_shape *fw_shapes_of_ports(fw_arena *arena, const fw_saved *saved) {
    fw_shape *shapes = FW_NEW(arena, fw_shape, saved->ports.count);
    for (int i = 0; i < saved->ports.count; i++)
        shapes[i] = saved->ports.items[i].shape;
    return shapes;
}

static fw_status refuse(const fw_saved *saved, const fw_sizes *sizes) {
    if (!saved->named_sizes.count)
        return fw_fail(FW_INVALID,
                       "the model takes batch sizes from %" PRId64 " to %" PRId64 ", not %" PRId64,
                       saved->batches.low, saved->batches.high, sizes->of[0]);
    char said[64 * FW_MOST_SYMBOLS];
    int length = 0;
    for (int i = 0; i < saved->named_sizes.count; i++)
        length += snprintf(said + length, sizeof said - (size_t)length, ", %.32s = %" PRId64,
                           saved->named_sizes.items[i].name, sizes->of[i + 1]);
    return fw_fail(FW_INVALID,
                   "the plan does not take batch = %" PRId64
                   "%s. If the model does, export it with those among its sizes",
                   sizes->of[0], said);
}

fw_status fw_choose_variant(const fw_saved *saved, fw_sizes sizes, fw_choice *choice) {
    for (int i = 0; i < saved->variants.count; i++) {
        const fw_variant *next = &saved->variants.items[i];
        *choice = (fw_choice){next, fw_batch_alone(sizes.of[0])};
        if (next->formula.terms.count
                ? fw_apply_formula(&next->formula, &sizes, &choice->symbols)
                : sizes.of[0] >= next->batches.low && sizes.of[0] <= next->batches.high)
            return FW_OK;
    }
    return refuse(saved, &sizes);
}

typedef struct compilation {
    const fw_variant *variant;
    fw_plan_options options;
    fw_plan **plan;
    fw_arena arena;
} compilation;

static void compile(void *state) {
    compilation *in = state;
    const fw_variant *variant = in->variant;
    fw_graph *graph = fw_graph_read(&in->arena, variant->text.data, variant->text.length);
    if (!variant->formula.terms.count) {
        const fw_batches valid = fw_batches_of_graph(graph);
        graph->ranges.low.of[0] = fw_max(valid.low, variant->batches.low);
        graph->ranges.high.of[0] = fw_min(valid.high, variant->batches.high);
    }
    fw_must(fw_plan_create(graph, &in->options, in->plan));
}

fw_status fw_compile_choice(const fw_choice *choice, fw_plan_options options, fw_plan **plan) {
    options.sizes = choice->symbols;
    compilation in = {choice->variant, options, plan, {0}};
    fw_status status = fw_try(compile, &in);
    fw_arena_clear(&in.arena);
    return status;
}

/* A GPU's kernels are tuned for its count of multiprocessors, and a CPU's use all its features. */
static fw_compiled label_for(const fw_saved *saved, const fw_target *target,
                             const fw_choice *choice) {
    return (fw_compiled){.variant = (int)(choice->variant - saved->variants.items),
                         .layout = FW_PLAN_LAYOUT,
                         .target = *target,
                         .processor = target->is_gpu ? 0 : (int64_t)fw_hash_processor()};
}

bool fw_find_compiled(const fw_saved *saved, const fw_target *target, const fw_choice *choice,
                      fw_plan *plan) {
    const fw_compiled wanted = label_for(saved, target, choice);
    for (int i = 0; i < saved->compiled.count; i++) {
        const fw_compiled *next = &saved->compiled.items[i];
        if (next->variant != wanted.variant || next->layout > wanted.layout ||
            next->processor != wanted.processor ||
            next->target.architecture != target->architecture ||
            next->target.multiprocessors != target->multiprocessors)
            continue;
        fw_code_plan(
            &(fw_codec){&plan->arena, (char *)next->plan.data, .length = next->plan.length}, plan,
            next->layout);
        if (fw_plan_serves(plan, choice->symbols))
            return true;
        fw_arena_clear(&plan->arena);
        *plan = (fw_plan){0};
    }
    return false;
}

typedef struct addition {
    fw_arena *arena;
    fw_saved *saved;
    const fw_target *target;
    bool is_tuned;
    fw_choice choice;
    fw_plan found, *made;
} addition;

static bool are_equal(const fw_compiled *one, const fw_compiled *other) {
    return one->variant == other->variant && one->plan.length == other->plan.length &&
           one->target.architecture == other->target.architecture &&
           one->target.multiprocessors == other->target.multiprocessors &&
           memcmp(one->plan.data, other->plan.data, one->plan.length) == 0;
}

static void add_compiled(void *state) {
    addition *in = state;
    if (in->is_tuned && fw_find_compiled(in->saved, in->target, &in->choice, &in->found))
        return;
    const fw_plan_options options = {.inspected = in->target, .is_tuned = in->is_tuned};
    fw_must(fw_compile_choice(&in->choice, options, &in->made));
    fw_bind_plan(in->made, in->saved, in->choice.variant);
    fw_codec counter = {0};
    fw_code_plan(&counter, in->made, FW_PLAN_LAYOUT);
    char *bytes = fw_allocate(in->arena, counter.place);
    fw_code_plan(&(fw_codec){.bytes = bytes, .length = counter.place}, in->made, FW_PLAN_LAYOUT);
    fw_compiled compiled = label_for(in->saved, in->target, &in->choice);
    compiled.plan = (fw_blob){bytes, counter.place};
    for (int i = 0; i < in->saved->compiled.count; i++)
        if (are_equal(&in->saved->compiled.items[i], &compiled))
            return;
    FW_PUSH(in->arena, in->saved->compiled, compiled);
}

void fw_add_compiled(fw_arena *arena, fw_saved *saved, const fw_target *target, fw_sizes sizes,
                     bool is_tuned) {
    addition in = {arena, saved, target, .is_tuned = is_tuned};
    fw_must(fw_choose_variant(saved, sizes, &in.choice));
    fw_status status = fw_try(add_compiled, &in);
    fw_arena_clear(&in.found.arena);
    fw_plan_destroy(in.made);
    fw_must(status);
}
