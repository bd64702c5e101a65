/* From a graph to a plan: the passes in order, then code generation, compiling and loading. */
#include <stdlib.h>
#include <string.h>

#include "base/integer.h"
#include "lower/layout.h"
#include "runtime/device.h"
#include "runtime/loader.h"
#include "runtime/plan.h"

/* A plan serves the batch sizes from a power of this up to the next. */
enum { BATCH_RANGE = 8 };
/* Only from this batch size and so many elements on are aligned batches worth plans of their own.
 */
enum { SMALLEST_ALIGNED_BATCH = 64, FEWEST_ALIGNED_ELEMENTS = 1 << 20 };

typedef struct compilation {
    const fw_graph *graph;
    const fw_plan_options *options;
    fw_plan *plan;
    fw_arena arena, scratch[2]; /* what the plan does not keep */
    FW_LIST(fw_build) builds;
    fw_ints build_of; /* for each step; -1 if it needs none */
} compilation;

static fw_batches batches_around(const fw_graph *graph, int64_t batch) {
    if (!fw_uses_batch(graph))
        return graph->batches;
    if (batch < graph->batches.low || batch > graph->batches.high)
        fw_throw(FW_INVALID, "the graph is valid for batch sizes from %lld to %lld, not %lld",
                 (long long)graph->batches.low, (long long)graph->batches.high, (long long)batch);
    int64_t low = 1;
    while (low * BATCH_RANGE <= batch)
        low *= BATCH_RANGE;
    return (fw_batches){fw_max(low, graph->batches.low),
                        fw_min(low * BATCH_RANGE - 1, graph->batches.high)};
}

static bool alignment_pays(const fw_graph *graph, fw_batches batches) {
    for (int number = 0; number < graph->nodes.count && batches.low >= SMALLEST_ALIGNED_BATCH;
         number++)
        if (fw_node_elements(graph, number).per_batch >= FEWEST_ALIGNED_ELEMENTS / batches.high)
            return true;
    return false;
}

static fw_ints buffers_of(fw_plan *plan, const fw_ints *nodes) {
    fw_ints buffers = {0};
    for (int i = 0; i < nodes->count; i++)
        FW_PUSH(&plan->arena, buffers, plan->memory.buffer_of[nodes->items[i]]);
    return buffers;
}

static fw_kernel generate(compilation *in, const fw_schedule *schedule, const fw_step *step) {
    const fw_target *target = &in->plan->target;
    fw_batch_alignment *alignment = &in->plan->alignment;
    fw_lowering lowering = {.graph = schedule->graph,
                            .batches = schedule->batches,
                            .step_of = schedule->step_of,
                            .step = step->number};
    if (step->network)
        return fw_network_build(in->scratch, target, lowering, step->network, alignment);
    if (step->region.chain)
        return fw_chain_build(in->scratch, target, lowering, step->region.chain, alignment);
    return fw_map_reduce_build(in->scratch, target, lowering, &step->region, alignment);
}

static void add_kernel(compilation *in, const fw_schedule *schedule, int number,
                       const int *draw_number, fw_plan_step *step) {
    fw_plan *plan = in->plan;
    fw_arena_clear(in->scratch);
    fw_kernel kernel = generate(in, schedule, &schedule->steps.items[number]);
    step->buffers = buffers_of(plan, &kernel.operands.buffers);
    int words = kernel.operands.draws.count * (int)sizeof(fw_stream) / FW_WORD_BYTES;
    for (int i = 0; i < step->buffers.count; i++)
        words +=
            fw_argument_words(plan->memory.buffers.items[step->buffers.items[i]].bytes_by_value);
    if (words > FW_MAX_ARGUMENTS)
        fw_throw(FW_INVALID, "a kernel would take too many arguments");
    for (int i = 0; i < kernel.operands.draws.count; i++)
        FW_PUSH(&plan->arena, step->draws, draw_number[kernel.operands.draws.items[i]]);
    for (int i = 0; i < kernel.computed.count; i++) {
        const fw_node *node = fw_node_at(schedule->graph, kernel.computed.items[i]);
        /* Equal constants and reshapes merge, so theirs may be another kernel's op. */
        if (node->origin != FW_NO_ORIGIN && node->op != FW_CONSTANT &&
            !fw_is_reshape(schedule->graph, node))
            fw_ints_include(&plan->arena, &step->origins, node->origin);
    }
    kernel.name = fw_duplicate_text(&plan->arena, kernel.name);
    kernel.source = fw_duplicate_text(&plan->arena, kernel.source);
    kernel.operands = (fw_operands){{0}, {0}};
    kernel.computed = (fw_ints){0};
    step->kernel = kernel;
}

static void add_steps(compilation *in, const fw_schedule *schedule, const char **reasons) {
    fw_plan *plan = in->plan;
    const fw_graph *graph = schedule->graph;
    int *step_of_seed = FW_NEW(&in->arena, int, graph->nodes.count);
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_step *step = &schedule->steps.items[number];
        FW_PUSH(&plan->arena, plan->steps, ((fw_plan_step){.kind = step->kind}));
        if (step->kind == FW_STEP_SEED)
            step_of_seed[step->node] = number;
    }
    int *draw_number = FW_NEW(&in->arena, int, graph->nodes.count);
    for (int number = 0; number < graph->nodes.count; number++) {
        const fw_node *node = fw_node_at(graph, number);
        if (!fw_is_draw(node->op))
            continue;
        draw_number[number] = plan->draws.count;
        FW_PUSH(&plan->arena, plan->steps.items[step_of_seed[node->operands[0]]].draws,
                plan->draws.count);
        int64_t per_block =
            node->attributes.threads * FW_VECTOR_BYTES / fw_dtypes[node->dtype].bytes;
        FW_PUSH(&plan->arena, plan->draws,
                ((fw_plan_draw){fw_shape_elements(&node->shape), per_block}));
    }
    fw_size partial_bytes = {0};
    for (int number = 0; number < schedule->steps.count; number++) {
        const fw_step *scheduled = &schedule->steps.items[number];
        fw_plan_step *step = &plan->steps.items[number];
        if (step->kind == FW_STEP_EXTERNAL) {
            step->external = (int)fw_node_at(graph, scheduled->node)->attributes.value.integer;
            step->is_product = fw_node_at(graph, scheduled->node)->attributes.is_product;
            if (step->is_product && !in->options->products)
                fw_throw(FW_INVALID, "a product node is for a standalone plan");
            if (step->is_product)
                step->product = in->options->products[step->external];
            step->reason = reasons[step->external];
            step->buffers = buffers_of(plan, &scheduled->reads);
            step->results = buffers_of(plan, &scheduled->writes);
        } else if (scheduled->region.members.count || scheduled->network) {
            add_kernel(in, schedule, number, draw_number, step);
            fw_size bytes = step->kernel.partial_bytes;
            partial_bytes = (fw_size){fw_max(partial_bytes.fixed, bytes.fixed),
                                      fw_max(partial_bytes.per_batch, bytes.per_batch)};
        }
    }
    plan->partials_offset = fw_reserve_workspace(&plan->memory, partial_bytes);
    for (int i = 0; i < plan->memory.buffers.count; i++) {
        const fw_buffer *buffer = &plan->memory.buffers.items[i];
        if (buffer->kind != FW_BUFFER_WORKSPACE && buffer->last_step != FW_NO_STEP)
            FW_PUSH(&plan->arena, plan->steps.items[buffer->last_step].expired, i);
    }
}

/* Lists the distinct kernels that the process has not loaded yet. */
static void list_builds(compilation *in) {
    fw_plan *plan = in->plan;
    fw_identity identity = {{0}};
    fw_table listed = {.arena = &in->arena};
    for (int i = 0; i < plan->steps.count; i++) {
        fw_plan_step *step = &plan->steps.items[i];
        FW_PUSH(&in->arena, in->build_of, -1);
        if (!step->kernel.source)
            continue;
        if (!*identity.text)
            fw_must(fw_identify(&plan->target, &identity));
        const char *key = fw_build_key(&in->arena, &identity, step->kernel.source);
        if (!in->options->inspected && (step->function = fw_find_loaded(plan->context, key)))
            continue;
        if (fw_table_find(&listed, key, strlen(key)) < 0) {
            fw_table_add(&listed, key, strlen(key), in->builds.count);
            FW_PUSH(&in->arena, in->builds,
                    ((fw_build){.key = key, .source = step->kernel.source}));
        }
        in->build_of.items[i] = fw_table_find(&listed, key, strlen(key));
    }
}

static void build_kernels(compilation *in) {
    fw_plan *plan = in->plan;
    list_builds(in);
    fw_must(fw_build_all(&plan->target, in->builds.items, in->builds.count));
    for (int i = 0; i < in->builds.count; i++)
        plan->compiled_count += in->builds.items[i].compiled;
    for (int i = 0; i < in->build_of.count; i++) {
        if (in->build_of.items[i] < 0)
            continue;
        const fw_build *build = &in->builds.items[in->build_of.items[i]];
        fw_plan_step *step = &plan->steps.items[i];
        const fw_bytes *code = &build->binary.code;
        if (!in->options->inspected) {
            fw_must(fw_load(plan->context, build, &step->kernel, &step->function));
            continue;
        }
        step->notes = fw_duplicate_text(&plan->arena, build->binary.notes.data);
        step->code = (fw_bytes){fw_duplicate(&plan->arena, code->data, code->length), code->length};
    }
}

static void compile(void *state) {
    compilation *in = state;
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
    plan->batches = batches_around(in->graph, options->batch);
    const bool aligns = alignment_pays(in->graph, plan->batches);
    plan->alignment.aligned = aligns && options->batch % FW_BATCH_MULTIPLE == 0;

    fw_chain_rules rules = fw_rules_for_chains(&plan->target, options->preference);
    fw_chained chained = fw_make_chains(&in->arena, in->scratch, in->graph, plan->batches, &rules);
    const fw_graph *graph = chained.graph;
    fw_schedule schedule =
        fw_partition(&in->arena, in->scratch, &chained, plan->batches, fw_map_reduce_accepts);
    schedule =
        fw_gather_networks(&in->arena, in->scratch, &schedule, fw_most_sample_bytes(&plan->target));
    plan->memory = fw_plan_memory(&plan->arena, &schedule);
    plan->input_count = graph->inputs.count;
    plan->outputs = buffers_of(plan, &graph->outputs);
    add_steps(in, &schedule, chained.reasons);
    plan->alignment.matters &= aligns;
    if (!options->skips_compiler)
        build_kernels(in);
}

fw_status fw_plan_create(const fw_graph *graph, const fw_plan_options *options, fw_plan **plan) {
    compilation in = {.graph = graph, .options = options, .plan = calloc(1, sizeof(fw_plan))};
    fw_status status = in.plan ? fw_try(compile, &in) : fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    for (int i = 0; i < in.builds.count; i++)
        fw_binary_free(&in.builds.items[i].binary);
    fw_arena_clear(&in.arena);
    fw_arena_clear(&in.scratch[0]);
    fw_arena_clear(&in.scratch[1]);
    if (status != FW_OK)
        fw_plan_destroy(in.plan);
    *plan = status == FW_OK ? in.plan : NULL;
    return status;
}

void fw_plan_destroy(fw_plan *plan) {
    if (plan)
        fw_arena_clear(&plan->arena);
    free(plan);
}

bool fw_plan_serves(const fw_plan *plan, int64_t batch) {
    bool aligned = batch % FW_BATCH_MULTIPLE == 0;
    return batch >= plan->batches.low && batch <= plan->batches.high &&
           (!plan->alignment.matters || aligned == plan->alignment.aligned);
}
