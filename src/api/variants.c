/* From a saved plan's graphs to plans: by compiling them, or by finding them compiled. */
#include <inttypes.h>

#include "api/saved.h"
#include "jit/compilers.h"

fw_status fw_refuse_batch(const fw_saved *saved, int64_t batch) {
    return fw_fail(FW_INVALID,
                   "the model takes batch sizes from %" PRId64 " to %" PRId64 ", not %" PRId64,
                   saved->batches.low, saved->batches.high, batch);
}

const fw_variant *fw_variant_for(const fw_saved *saved, int64_t batch) {
    for (int i = 0; i < saved->variants.count; i++) {
        const fw_variant *variant = &saved->variants.items[i];
        if (batch >= variant->batches.low && batch <= variant->batches.high)
            return variant;
    }
    fw_status status = fw_refuse_batch(saved, batch);
    fw_throw(status, "%s", fw_last_error());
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
    const fw_batches valid = fw_batches_of_graph(graph);
    graph->ranges.low.of[0] = fw_max(valid.low, variant->batches.low);
    graph->ranges.high.of[0] = fw_min(valid.high, variant->batches.high);
    fw_must(fw_plan_create(graph, &in->options, in->plan));
}

fw_status fw_compile_variant(const fw_variant *variant, fw_plan_options options, fw_plan **plan) {
    compilation in = {variant, options, plan, {0}};
    fw_status status = fw_try(compile, &in);
    fw_arena_clear(&in.arena);
    return status;
}

/* A GPU's kernels are tuned for its count of multiprocessors, and a CPU's use all its features. */
static fw_compiled label_for(const fw_saved *saved, const fw_target *target, int64_t batch) {
    return (fw_compiled){.variant = (int)(fw_variant_for(saved, batch) - saved->variants.items),
                         .layout = FW_PLAN_LAYOUT,
                         .target = *target,
                         .processor = target->is_gpu ? 0 : (int64_t)fw_hash_processor()};
}

bool fw_find_compiled(const fw_saved *saved, const fw_target *target, int64_t batch,
                      fw_plan *plan) {
    const fw_compiled wanted = label_for(saved, target, batch);
    for (int i = 0; i < saved->compiled.count; i++) {
        const fw_compiled *next = &saved->compiled.items[i];
        if (next->variant != wanted.variant || next->layout > wanted.layout ||
            next->processor != wanted.processor ||
            next->target.architecture != target->architecture ||
            next->target.multiprocessors != target->multiprocessors)
            continue;
        fw_code_plan(&(fw_codec){&plan->arena, (char *)next->plan.data, next->plan.length, 0}, plan,
                     next->layout);
        if (fw_plan_serves(plan, fw_batch_alone(batch)))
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
    int64_t batch;
    fw_plan found, *made;
} addition;

static void add_compiled(void *state) {
    addition *in = state;
    if (fw_find_compiled(in->saved, in->target, in->batch, &in->found))
        return;
    const fw_variant *variant = fw_variant_for(in->saved, in->batch);
    fw_must(fw_compile_variant(
        variant, (fw_plan_options){.sizes = fw_batch_alone(in->batch), .inspected = in->target},
        &in->made));
    fw_bind_plan(in->made, in->saved, variant);
    fw_codec counter = {0};
    fw_code_plan(&counter, in->made, FW_PLAN_LAYOUT);
    char *bytes = fw_allocate(in->arena, counter.place);
    fw_code_plan(&(fw_codec){.bytes = bytes, .length = counter.place}, in->made, FW_PLAN_LAYOUT);
    fw_compiled compiled = label_for(in->saved, in->target, in->batch);
    compiled.plan = (fw_blob){bytes, counter.place};
    FW_PUSH(in->arena, in->saved->compiled, compiled);
}

void fw_add_compiled(fw_arena *arena, fw_saved *saved, const fw_target *target, int64_t batch) {
    addition in = {.arena = arena, .saved = saved, .target = target, .batch = batch};
    fw_status status = fw_try(add_compiled, &in);
    fw_arena_clear(&in.found.arena);
    fw_plan_destroy(in.made);
    fw_must(status);
}
