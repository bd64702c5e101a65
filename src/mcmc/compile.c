/* From a captured log density to a sampler. */
#include <stdlib.h>

#include "mcmc/sampler.h"
#include "runtime/cuda.h"
#include "runtime/loader.h"

typedef struct compilation {
    const fw_graph *captured;
    const fw_sampler_options *options;
    fw_sampler *sampler;
    fw_obstacle *obstacle;
    fw_arena arena;
    fw_build build;
} compilation;

static void check(const compilation *in) {
    const fw_sampler_shape *shape = &in->options->shape;
    if (shape->method < FW_METROPOLIS || shape->method > FW_NUTS || shape->chains < 1 ||
        shape->values < 1 || shape->chains > INT32_MAX || shape->dimensions < 1 ||
        shape->dimensions > (shape->is_dense ? FW_MOST_UNROLLED : FW_MOST_DIMENSIONS))
        fw_throw(FW_INVALID, "the method, the chains or the dimensions are out of range");
    const fw_graph *graph = in->captured;
    if (graph &&
        !(graph->inputs.count && fw_node_at(graph, graph->inputs.items[0])->dtype == shape->dtype &&
          fw_size_is(fw_node_elements(graph, graph->inputs.items[0]), shape->dimensions)))
        fw_throw(FW_INVALID, "the density's first input is not the point");
    if (!graph && in->options->gpu >= 0)
        fw_throw(FW_INVALID, "only a CPU's kernel can ask the host for a density");
}

static const fw_graph *prepare_density(compilation *in, const fw_target *target) {
    fw_density parts = fw_split_density(&in->arena, in->captured, target->is_gpu, in->obstacle);
    fw_text prologue = fw_text_new(&in->sampler->arena);
    fw_graph_write(parts.prologue, &prologue);
    in->sampler->prologue = prologue.bytes;
    in->sampler->data_count = parts.prologue->outputs.count;
    return fw_widen_density(&in->arena, fw_make_reductions_plain(&in->arena, parts.graph),
                            in->options->is_precise);
}

static void compile(void *state) {
    compilation *in = state;
    fw_sampler *sampler = in->sampler;
    const fw_target *inspected = in->options->inspected;
    fw_target target = inspected ? *inspected : (fw_target){0};
    check(in);
    if (!inspected && in->options->gpu >= 0)
        fw_must(fw_cuda_open(in->options->gpu, &target, &sampler->context));
    sampler->shape = in->options->shape;
    sampler->has_float32_density =
        in->captured && sampler->shape.dtype == FW_F32 && !in->options->is_precise;
    sampler->built = fw_sampler_build(&in->arena, &target, &sampler->shape,
                                      in->captured ? prepare_density(in, &target) : NULL);
    in->build.source = sampler->built.source =
        fw_duplicate_text(&sampler->arena, sampler->built.source);
    fw_must(fw_load_one(&in->arena, &target, sampler->context, &in->build,
                        inspected ? NULL : &sampler->built.launch));
    if (inspected)
        sampler->notes = fw_duplicate_text(&sampler->arena, in->build.binary.notes.data);
}

fw_status fw_sampler_create(const fw_graph *density, const fw_sampler_options *options,
                            fw_sampler **sampler, fw_obstacle *obstacle) {
    *obstacle = (fw_obstacle){FW_NO_ORIGIN, -1};
    compilation in = {.captured = density,
                      .options = options,
                      .sampler = calloc(1, sizeof(fw_sampler)),
                      .obstacle = obstacle};
    fw_status status =
        in.sampler ? fw_try(compile, &in) : fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    fw_binary_free(&in.build.binary);
    fw_arena_clear(&in.arena);
    if (status != FW_OK)
        fw_sampler_destroy(in.sampler);
    *sampler = status == FW_OK ? in.sampler : NULL;
    return status;
}

void fw_sampler_destroy(fw_sampler *sampler) {
    if (sampler)
        fw_arena_clear(&sampler->arena);
    free(sampler);
}
