/* fw_sample: the sampler skeleton, with its memory managed for a C program. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "api/graphs.h"
#include "api/model.h"
#include "mcmc/sampler.h"

static const double first_step_size = 0.1;

typedef struct job {
    const fw_graph *density;
    fw_sampling options;
    const void *const *data;
    void *points, *draws;
    double *acceptance;
    bool is_precise;

    fw_arena arena;
    fw_device device;
    FW_LIST(void *) held; /* on the device */
    fw_sampler *sampler;
    fw_model *prologue;
    fw_run run;
} job;

static size_t bytes_of(int64_t count, int64_t each) {
    return (size_t)fw_size_multiply(fw_fixed(count), fw_fixed(each)).fixed;
}

static void *allocate(job *in, size_t bytes, const void *initial) {
    FW_PUSH(&in->arena, in->held, NULL); /* NOLINT(*-sizeof-expression): items are pointers */
    void **memory = &in->held.items[in->held.count - 1];
    fw_must(fw_device_allocate(&in->device, bytes, initial, memory));
    return *memory;
}

/* A chain multiplies matrices by itself. */
static int for_chains(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)state, (void)number;
    if (node->op == FW_MATMUL) {
        const fw_size *left = fw_node_at(graph, operands[0])->shape.extents;
        const fw_size inner = left[2], columns = fw_node_at(graph, operands[1])->shape.extents[2];
        const fw_shape shape = {4, {left[0], left[1], inner, columns}};
        const fw_size strides[][4] = {
            {fw_size_multiply(left[1], inner), inner, fw_fixed(1), fw_fixed(0)},
            {fw_size_multiply(inner, columns), fw_fixed(0), columns, fw_fixed(1)}};
        for (int i = 0; i < 2; i++)
            operands[i] = fw_add_view(graph, fw_add_cast(graph, operands[i], node->dtype), &shape,
                                      strides[i], fw_fixed(0));
        int terms =
            fw_add_pointwise(graph, FW_MUL, fw_node_at(graph, operands[0])->dtype, operands);
        int sums = fw_add_reduction(graph, FW_SUM, terms, 1 << 2, FW_NO_ORIGIN);
        return node->operand_count == 2 ? sums
                                        : fw_add_like(graph, node, FW_ADD, sums,
                                                      fw_add_cast(graph, operands[2], node->dtype));
    }
    if (fw_ops[node->op].class == FW_CLASS_HOST)
        fw_throw(FW_INVALID, "a log density has no random draws, and no steps of a host");
    return fw_graph_add(graph, *node);
}

/* With the outputs that abi.h lists. */
static fw_graph *as_density(job *in) {
    const fw_graph *given = in->density;
    if (!given->inputs.count || given->outputs.count < 1 || given->outputs.count > 2 ||
        given->symbols)
        fw_throw(FW_INVALID, "a log density has an input, one or two outputs, and no batch axis");
    fw_graph *graph = fw_rebuild(&in->arena, given, for_chains, NULL, NULL);
    const fw_ints outputs = graph->outputs;
    const fw_node point = *fw_node_at(graph, graph->inputs.items[0]);
    const fw_size dimensions = fw_shape_elements(&point.shape);
    for (int i = 0; i < outputs.count; i++)
        if ((point.dtype != FW_F32 && point.dtype != FW_F64) ||
            fw_node_at(graph, outputs.items[i])->dtype != point.dtype ||
            !fw_size_equal(fw_node_elements(graph, outputs.items[i]), i ? dimensions : fw_fixed(1)))
            fw_throw(FW_INVALID, "the density is one number, and its gradient one for each of the "
                                 "point's, all in f32 or all in f64");
    const fw_shape flat = {1, {dimensions}};
    graph->outputs = (fw_ints){0};
    fw_graph_add_output(graph, fw_add_reshape(graph, outputs.items[0], &(fw_shape){0}));
    fw_graph_add_output(graph, fw_add_reshape(graph, graph->inputs.items[0], &flat));
    if (outputs.count > 1)
        fw_graph_add_output(graph, fw_add_reshape(graph, outputs.items[1], &flat));
    return graph;
}

static void run_prologue(job *in) {
    const fw_sampler *sampler = in->sampler;
    if (!sampler->data_count)
        return;
    const fw_graph *graph = fw_graph_read(&in->arena, sampler->prologue, strlen(sampler->prologue));
    fw_must(fw_model_create(graph, in->device.type, in->device.id, &in->prologue));
    const int inputs = graph->inputs.count, count = inputs + sampler->data_count;
    fw_port *ports = FW_NEW(&in->arena, fw_port, count);
    fw_tensor *tensors = FW_NEW(&in->arena, fw_tensor, count);
    for (int i = 0; i < count; i++) {
        const bool is_data = i && i < inputs;
        fw_must(fw_model_port(in->prologue, (size_t)i, 1, &ports[i]));
        if (is_data && ports[i].bytes && !(in->data && in->data[i - 1]))
            fw_throw(FW_INVALID, "the data for input %d is NULL", i);
        tensors[i] = ports[i].tensor;
        tensors[i].data =
            allocate(in, ports[i].bytes, is_data && in->data ? in->data[i - 1] : NULL);
        if (i >= inputs)
            in->run.arguments.data[i - inputs] = tensors[i].data;
    }
    size_t bytes;
    fw_must(fw_model_prepare(in->prologue, 1, &bytes));
    fw_must(fw_model_run(in->prologue, 1, tensors, (size_t)count, allocate(in, bytes, NULL), NULL));
}

static void set_up(job *in, size_t point_bytes) {
    const fw_sampler_shape *shape = &in->sampler->shape;
    const int64_t scales = fw_scale_length(shape), word = sizeof(double);
    fw_sampler_arguments *arguments = &in->run.arguments;
    const size_t tally_bytes = bytes_of(shape->chains, FW_TALLIES * word);
    arguments->seed = in->options.seed;
    arguments->warmup = in->options.warmup;
    arguments->thin = in->options.thin;
    arguments->draws = in->options.draws;
    arguments->scale = allocate(in, bytes_of(scales, word), NULL);
    arguments->position = allocate(in, point_bytes, in->points);
    arguments->gradient = allocate(in, point_bytes, NULL);
    arguments->kept = allocate(in, bytes_of((int64_t)point_bytes, in->options.draws), NULL);
    arguments->tallies = allocate(in, tally_bytes, fw_allocate(&in->arena, tally_bytes));
    arguments->reports =
        allocate(in, bytes_of(fw_watched_chains(shape) * fw_report_length(shape), word), NULL);
    arguments->scratch = allocate(in, (size_t)in->sampler->built.scratch_bytes, NULL);
    fw_tuning *tuning = fw_allocate(&in->arena, sizeof *tuning + bytes_of(scales, word));
    tuning->step_size = in->options.step_size;
    tuning->trajectory = 1;
    for (int64_t i = 0; i < scales; i += shape->is_dense ? shape->dimensions + 1 : 1)
        tuning->scale[i] = 1;
    if (tuning->step_size == 0) {
        tuning->step_size = first_step_size;
        in->run.adaptation = fw_allocate(&in->arena, bytes_of(fw_adaptation_length(shape), word));
    }
    in->run.tuning = tuning;
    in->run.threads = fw_usable_threads();
}

static const double *tallies_of(job *in) {
    double *tallies = FW_NEW(&in->arena, double, in->options.chains *FW_TALLIES);
    fw_must(fw_device_read(&in->device, tallies, in->run.arguments.tallies,
                           bytes_of(in->options.chains, FW_TALLIES * sizeof *tallies)));
    return tallies;
}

static void check_options(job *in) {
    fw_sampling *options = &in->options;
    options->thin += !options->thin;
    if (options->warmup < 0 || options->warmup > FW_MAX_ELEMENTS || options->draws < 1 ||
        options->thin < 1 || options->thin > FW_MAX_ELEMENTS / options->draws ||
        !(options->step_size >= 0 && isfinite(options->step_size)))
        fw_throw(FW_INVALID,
                 "the warm-up, the draws, the thinning or the step size is out of range");
    if (!in->points || !in->draws)
        fw_throw(FW_INVALID, "the points or the draws are NULL");
}

static void sample(void *state) {
    job *in = state;
    const fw_sampling *options = &in->options;
    check_options(in);
    fw_must(fw_device_open(options->device_type, options->device_id, &in->device));
    const fw_graph *graph = as_density(in);
    const fw_node *point = fw_node_at(graph, graph->inputs.items[0]);
    const int64_t dimensions = fw_shape_elements(&point->shape).fixed;
    const fw_sampler_shape shape = {graph->outputs.count > FW_GRADIENT ? FW_HMC : FW_METROPOLIS,
                                    point->dtype,
                                    options->chains,
                                    dimensions,
                                    dimensions,
                                    options->step_size == 0 && dimensions <= FW_MOST_UNROLLED};
    const fw_sampler_options wanted = {shape, in->is_precise,
                                       in->device.context ? in->device.id : -1, NULL};
    fw_must(fw_sampler_create(graph, &wanted, &in->sampler, &(fw_obstacle){0}));
    const size_t point_bytes = bytes_of(shape.chains, dimensions * fw_dtypes[shape.dtype].bytes);
    run_prologue(in);
    set_up(in, point_bytes);
    fw_must(fw_sampler_start(in->sampler, &in->run));
    const double *tallies = tallies_of(in);
    for (int64_t chain = 0; chain < shape.chains; chain++)
        if (!isfinite(tallies[chain * FW_TALLIES + FW_DENSITY_NOW]))
            fw_throw(FW_INVALID, "the log density is not finite where chain %" PRId64 " starts",
                     chain);
    fw_must(fw_sampler_advance(in->sampler, &in->run, INFINITY));
    if (in->run.has_stalled)
        return;
    tallies = tallies_of(in);
    fw_must(fw_device_read(&in->device, in->draws, in->run.arguments.kept,
                           point_bytes * (size_t)options->draws));
    fw_must(fw_device_read(&in->device, in->points, in->run.arguments.position, point_bytes));
    double accepted = 0;
    for (int64_t chain = 0; chain < shape.chains; chain++)
        accepted += tallies[chain * FW_TALLIES + FW_ACCEPTANCE] / (double)shape.chains;
    if (in->acceptance)
        *in->acceptance = accepted / (double)(options->draws * options->thin);
}

/* Where warm-up stalls, it is tried again with the density in float64. */
static fw_status attempt(const job *asked) {
    job in = *asked;
    const fw_status status = fw_try(sample, &in);
    for (int i = 0; i < in.held.count; i++)
        fw_device_free(&in.device, in.held.items[i]);
    fw_model_destroy(in.prologue);
    fw_sampler_destroy(in.sampler);
    fw_arena_clear(&in.arena);
    if (status != FW_OK || !in.run.has_stalled)
        return status;
    in = *asked;
    in.is_precise = true;
    return attempt(&in);
}

fw_status fw_sample(const fw_graph *density, const fw_sampling *sampling, const void *const *data,
                    void *points, void *draws, double *acceptance) {
    const job in = {density, sampling ? *sampling : (fw_sampling){0},
                    data,    points,
                    draws,   .acceptance = acceptance};
    const fw_status status = fw_graph_status(density);
    return status == FW_OK ? attempt(&in) : status;
}
