/* The pipeline: every pass from a graph to a plan, in order. */
#include <stdlib.h>

#include "compile/steps.h"
#include "runtime/cuda.h"
#include "runtime/cudnn.h"
#include "runtime/device.h"
#include "runtime/onednn.h"

typedef struct compilation {
    const fw_graph *graph;
    const fw_plan_options *options;
    fw_plan *plan;
    fw_arena arena, scratch[2]; /* what the plan does not keep */
    fw_arena first_grouping;
    fw_builds builds;
    bool has_entered; /* the GPU's context */
} compilation;

static bool has_products(const fw_graph *graph) {
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_is_product(fw_node_at(graph, number)->op))
            return true;
    return false;
}

/* Settles the plan's target and the sizes that it serves. */
static fw_planning start_plan(compilation *in) {
    fw_plan *plan = in->plan;
    const fw_plan_options *options = in->options;
    fw_device device = {0};
    if (!options->inspected)
        fw_must(fw_device_open(options->device_type, options->device, &device));
    plan->target = options->inspected ? *options->inspected : device.target;
    for (int i = 0; i < in->graph->inputs.count && plan->target.is_gpu; i++)
        if (fw_is_misaligned(fw_node_at(in->graph, in->graph->inputs.items[i])))
            fw_throw(FW_INVALID, "on a GPU, an input is aligned to its element's size at least");
    plan->device = options->device;
    plan->context = device.context;
    if (plan->context)
        fw_must(fw_cuda_enter(plan->context, &in->has_entered));
    fw_choose_ranges(in->graph, options, plan);
    /* On a CPU, PyTorch's own libraries are better than any that C could count on. */
    const bool calls_blas =
        !options->has_host || (plan->target.is_gpu && !options->hosts_libraries);
    return (fw_planning){&plan->target,
                         plan->ranges,
                         options->preference,
                         options->has_host,
                         calls_blas,
                         options->sizes,
                         calls_blas && plan->context ? fw_cudnn_scratch : NULL,
                         .device = plan->device,
                         .has_onednn = !options->has_host && !plan->target.is_gpu &&
                                       has_products(in->graph) && fw_has_onednn()};
}

/* The passes that rewrite the graph, and give each product its epilogue. */
static fw_grouping group_products(const fw_pass_context *context, const fw_graph *graph,
                                  const fw_assignments *assignments) {
    const fw_planning *planning = context->planning;
    fw_grouping made = fw_apply_assignments(context, graph, assignments);
    if (planning->preference == FW_PREFER_FASTER)
        made.graph =
            fw_move_matmul_sums(context->scratch, made.graph, planning->ranges, &made.products);
    if (made.network)
        made.graph = fw_split_batch_sums(context->scratch, made.graph, &made.products);
    made.graph = fw_simplify(context->arena, made.graph, &made.products);
    made.graph = fw_order_scatters(context->arena, made.graph, &made.products);
    fw_find_epilogues(context, &made);
    fw_pool_reductions(context, &made);
    fw_pool_softmaxes(context, &made);
    fw_expand_pools(context, &made);
    fw_find_statistics(context, &made);
    return made;
}

static void compile(void *state) {
    compilation *in = state;
    fw_plan *plan = in->plan;
    fw_planning planning = start_plan(in);
    const fw_pass_context context = {&in->arena, in->scratch, &planning};
    const fw_graph *graph = planning.has_host
                                ? in->graph
                                : fw_detach_from_host(&in->arena, in->graph, plan->target.is_gpu);
    graph = fw_roll_loops(&context, graph);
    graph = fw_feed_loops(&in->arena, graph, &planning);
    graph = fw_gather_heads(&in->arena, fw_find_attention(&in->arena, graph, &planning));
    graph = planning.has_host ? graph : fw_widen_unrounded_products(&in->arena, graph);
    graph = fw_scatter_slices(&in->arena, graph, planning.ranges);
    graph = fw_sum_one_hots(&in->arena, graph);
    graph = fw_chunk_logits(&in->arena, graph, planning.ranges);
    graph = fw_turn_tf32_factors(&in->arena, graph, &planning);
    graph = fw_hoist_products(&in->arena, graph);
    graph = fw_put_channels_last(&in->arena, graph, &planning);
    graph = fw_scale_weights(&in->arena, graph, &planning);
    graph = fw_split_group_moments(&in->arena, graph, planning.target);
    graph = fw_multiply_weight_gradients(&in->arena, graph, &planning);
    graph = fw_split_deep_products(&in->arena, graph, &planning);
    graph = fw_pool_patches(&in->arena, graph, &planning);
    planning.has_row_cells = graph->is_polynomial;
    if (planning.has_row_cells)
        fw_keep_rows_in_cells(graph, planning.sizes, plan);

    /* A kernel's cost depends on its epilogue. So products are first grouped as if each had a
     * kernel, and again once some have gone to a library or a row network. */
    fw_assignments assignments = fw_list_products(&in->arena, graph);
    const fw_pass_context trial = {&in->first_grouping, in->scratch, &planning};
    fw_grouping grouping = group_products(&trial, graph, &assignments);
    if (fw_assign_products(&trial, &grouping, &assignments)) {
        fw_arena_clear(&in->first_grouping);
        grouping = group_products(&context, graph, &assignments);
    }

    fw_place_pieces(&context, &grouping);
    fw_schedule schedule = fw_partition(&in->arena, in->scratch, &grouping, &planning);
    schedule =
        fw_gather_networks(&in->arena, in->scratch, &schedule, &plan->target, grouping.network);
    fw_join_repeats(&context, &schedule, &plan->alignment);
    plan->memory = fw_number_buffers(&plan->arena, &schedule);
    fw_overwrite_operands(&context, &schedule, &plan->memory);
    fw_generate_steps(&context, &schedule, &grouping.calls, plan);
    fw_place_buffers(&in->arena, &plan->memory, plan->ranges, in->options->lends_workspace);
    fw_note_expiries(plan);
    plan->alignment.matters &= fw_worth_aligning(in->graph, &plan->ranges);
    if (!in->options->skips_compiler)
        fw_build_kernels(&in->arena, plan, in->options->inspected, &in->builds);
    if (!in->options->inspected)
        fw_must(fw_open_libraries(plan));
}

fw_status fw_plan_create(const fw_graph *graph, const fw_plan_options *options, fw_plan **plan) {
    compilation in = {.graph = graph, .options = options, .plan = calloc(1, sizeof(fw_plan))};
    fw_status status = in.plan ? fw_try(compile, &in) : fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    if (in.has_entered)
        fw_cuda_leave();
    for (int i = 0; i < in.builds.count; i++)
        fw_binary_free(&in.builds.items[i].binary);
    fw_arena_clear(&in.arena);
    fw_arena_clear(&in.first_grouping);
    fw_arena_clear(&in.scratch[0]);
    fw_arena_clear(&in.scratch[1]);
    if (status != FW_OK)
        fw_plan_destroy(in.plan);
    *plan = status == FW_OK ? in.plan : NULL;
    return status;
}
