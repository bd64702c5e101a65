/* Turns a schedule's steps into a plan's. */
#include "compile/steps.h"
#include "lower/layout.h"

typedef struct generator {
    const fw_pass_context *context;
    const fw_schedule *schedule;
    fw_plan *plan;
    int *draw_number; /* for each node that is a draw, its place among the plan's */
} generator;

static fw_ints buffers_of(fw_plan *plan, const fw_ints *nodes) {
    fw_ints buffers = {0};
    for (int i = 0; i < nodes->count; i++)
        FW_PUSH(&plan->arena, buffers, plan->memory.buffer_of[nodes->items[i]]);
    return buffers;
}

static void check_arguments(const fw_plan *plan, const fw_plan_step *step) {
    int words = plan->symbol_count + step->draws.count * (int)sizeof(fw_stream) / FW_WORD_BYTES;
    for (int i = 0; i < step->buffers.count; i++)
        words +=
            fw_argument_words(plan->memory.buffers.items[step->buffers.items[i]].bytes_by_value);
    if (words > FW_MAX_ARGUMENTS)
        fw_throw(FW_INVALID, "a kernel would take too many arguments");
}

/* Copies what a run needs of a kernel. */
static fw_kernel kept_kernel(fw_arena *arena, const fw_kernel *kernel) {
    fw_kernel kept = *kernel;
    kept.name = fw_duplicate_text(arena, kernel->name);
    kept.source = fw_duplicate_text(arena, kernel->source);
    kept.parameters = (fw_parameters){{0}, {0}};
    kept.computed = (fw_ints){0};
    kept.launches.items = fw_duplicate(arena, kernel->launches.items,
                                       (size_t)kernel->launches.count * sizeof(fw_launch));
    kept.launches.capacity = kernel->launches.count;
    kept.maps.items =
        fw_duplicate(arena, kernel->maps.items, (size_t)kernel->maps.count * sizeof(fw_tensor_map));
    kept.maps.capacity = kernel->maps.count;
    for (int i = 0; i < kept.launches.count; i++)
        kept.launches.items[i].entry = fw_duplicate_text(arena, kept.launches.items[i].entry);
    return kept;
}

fw_kernel fw_build_step(const fw_pass_context *context, const fw_schedule *schedule,
                        const fw_step *step, fw_alignment *alignment) {
    const fw_offer offer = {context->planning, schedule->graph, .group = &step->group};
    fw_arena_clear(context->scratch);
    return step->group.skeleton->build(context->scratch, &offer, fw_lowering_of(schedule, step),
                                       alignment);
}

static void add_kernel(const generator *in, const fw_step *scheduled, fw_plan_step *step) {
    fw_plan *plan = in->plan;
    const fw_graph *graph = in->schedule->graph;
    const fw_kernel kernel = fw_build_step(in->context, in->schedule, scheduled, &plan->alignment);
    step->kernel = kept_kernel(&plan->arena, &kernel);
    step->buffers = buffers_of(plan, &kernel.parameters.buffers);
    for (int i = 0; i < kernel.parameters.draws.count; i++)
        FW_PUSH(&plan->arena, step->draws, in->draw_number[kernel.parameters.draws.items[i]]);
    step->results = buffers_of(plan, &scheduled->writes);
    for (int i = 0; i < step->kernel.launches.count; i++)
        step->kernel.launches.items[i].awaits = fw_has_dependent_launch(&plan->target);
    check_arguments(plan, step);
    for (int i = 0; i < kernel.computed.count; i++) {
        const fw_node *node = fw_node_at(graph, kernel.computed.items[i]);
        /* Equal constants and reshapes merge, so theirs may be another kernel's op. */
        if (node->origin != FW_NO_ORIGIN && node->op != FW_CONSTANT && !fw_is_reshape(graph, node))
            fw_ints_include(&plan->arena, &step->origins, node->origin);
    }
}

static int count_host_ops(const fw_graph *graph) {
    int count = 0;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        count += node->op == FW_EXTERNAL && node->attributes.callee == FW_HOST_OP;
    }
    return count;
}

static void add_external(const generator *in, const fw_step *scheduled,
                         const fw_library_calls *calls, int host_ops, fw_plan_step *step) {
    const fw_attributes *attributes = &fw_node_at(in->schedule->graph, scheduled->node)->attributes;
    step->callee = (fw_callee)attributes->callee;
    step->external = (int)attributes->value.integer;
    step->buffers = buffers_of(in->plan, &scheduled->reads);
    step->results = buffers_of(in->plan, &scheduled->writes);
    if (step->callee == FW_HOST_OP)
        return;
    step->library =
        fw_duplicate(&in->plan->arena, &calls->items[step->external], sizeof *step->library);
    step->external += host_ops;
}

/* Numbers the draws in the graph's order, and lists them with the steps that seed them. */
static void add_draws(const generator *in) {
    fw_plan *plan = in->plan;
    const fw_graph *graph = in->schedule->graph;
    int *step_of_seed = FW_NEW(in->context->arena, int, graph->nodes.count);
    for (int number = 0; number < in->schedule->steps.count; number++)
        if (in->schedule->steps.items[number].kind == FW_STEP_SEED)
            step_of_seed[in->schedule->steps.items[number].node] = number;
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (!fw_is_draw(node->op))
            continue;
        in->draw_number[number] = plan->draws.count;
        FW_PUSH(&plan->arena, plan->steps.items[step_of_seed[node->operands[0]]].draws,
                plan->draws.count);
        int64_t per_block =
            node->attributes.threads * FW_VECTOR_BYTES / fw_dtypes[node->dtype].bytes;
        FW_PUSH(&plan->arena, plan->draws,
                ((fw_plan_draw){fw_shape_elements(&node->shape), per_block}));
    }
}

/* Whatever ran before the plan may change its inputs. If a kernel reads those early, the plan's
 * first launch waits for all of that. */
static void guard_early_reads(fw_plan *plan) {
    fw_launch *first = NULL;
    for (fw_plan_step *step = plan->steps.items; step < plan->steps.items + plan->steps.count;
         step++) {
        first = first ? first : step->kernel.launches.items;
        if (step->kernel.reads_early)
            first->awaits = false;
    }
}

void fw_generate_steps(const fw_pass_context *context, const fw_schedule *schedule,
                       const fw_library_calls *calls, fw_plan *plan) {
    const fw_graph *graph = schedule->graph;
    const generator in = {context, schedule, plan, FW_NEW(context->arena, int, graph->nodes.count)};
    plan->input_count = graph->inputs.count;
    plan->outputs = buffers_of(plan, &graph->outputs);
    for (int number = 0; number < schedule->steps.count; number++)
        FW_PUSH(&plan->arena, plan->steps,
                ((fw_plan_step){.kind = schedule->steps.items[number].kind}));
    add_draws(&in);
    const int host_ops = count_host_ops(graph);
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_step *scheduled = &schedule->steps.items[number];
        fw_plan_step *step = &plan->steps.items[number];
        if (step->kind == FW_STEP_EXTERNAL)
            add_external(&in, scheduled, calls, host_ops, step);
        else if (scheduled->group.skeleton)
            add_kernel(&in, scheduled, step);
        const fw_size bytes = !step->library       ? step->kernel.scratch_bytes
                              : fw_convolves(step) ? step->library->scratch_bytes
                                                   : fw_fixed(step->library->gemm.scratch_bytes);
        step->scratch = fw_size_is(bytes, 0)
                            ? FW_NO_SCRATCH
                            : fw_add_scratch(&plan->arena, &plan->memory, bytes, number);
    }
    guard_early_reads(plan);
}

void fw_note_expiries(fw_plan *plan) {
    for (int i = 0; i < plan->memory.buffers.count; i++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[i];
        if (buffer->kind != FW_BUFFER_WORKSPACE && buffer->last_step != FW_NO_STEP)
            FW_PUSH(&plan->arena, plan->steps.items[buffer->last_step].expired, i);
    }
}
