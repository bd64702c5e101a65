/* Makes a model from a graph or a file. */
#include "api/model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/graphs.h"

typedef struct making {
    fw_model *model;
    const fw_graph *graph;
    const char *path;
    int descriptor;
} making;

static void add_ports(fw_model *model, const fw_graph *graph, const fw_ints *nodes,
                      const fw_names *names, const char *kind) {
    for (int i = 0; i < nodes->count; i++) {
        const fw_node *node = fw_node_at(graph, nodes->items[i]);
        if (node->dtype == FW_OPAQUE)
            fw_throw(FW_INVALID, "%s %d is opaque, and needs the Python host", kind, i);
        const char *name = names->count == nodes->count
                               ? fw_duplicate_text(&model->arena, names->items[i])
                               : fw_format(&model->arena, "%s%d", kind, i);
        FW_PUSH(&model->arena, model->saved.ports,
                ((fw_saved_port){name, node->dtype, node->shape}));
    }
}

static void take_graph(void *state) {
    making *in = state;
    fw_model *model = in->model;
    const fw_graph *graph = in->graph;
    fw_must(fw_graph_status(graph));
    add_ports(model, graph, &graph->inputs, &graph->input_names, "input");
    add_ports(model, graph, &graph->outputs, &graph->output_names, "output");
    fw_text text = fw_text_new(&model->arena);
    fw_graph_write(graph, &text);
    fw_variant variant = {fw_batches_of_graph(graph),
                          {text.bytes, text.length},
                          .shapes = fw_shapes_of_ports(&model->arena, &model->saved)};
    for (int i = 0; i < graph->inputs.count; i++)
        FW_PUSH(&model->arena, variant.sources, ((fw_source){i, 0}));
    FW_PUSH(&model->arena, model->saved.variants, variant);
    model->saved.batches = fw_batches_of(&graph->ranges);
    model->saved.input_count = graph->inputs.count;
    model->is_batched = graph->symbols;
}

static void read_exactly(const making *in, char *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t count = pread(in->descriptor, bytes + done, length - done, (off_t)done);
        if (count == 0 || (count < 0 && errno != EINTR))
            fw_throw(FW_UNAVAILABLE, "%s", count ? strerror(errno) : "it shrank while it was read");
        done += count > 0 ? (size_t)count : 0;
    }
}

static void take_file(void *state) {
    making *in = state;
    fw_model *model = in->model;
    struct stat status;
    /* Opening a pipe must not wait for its writer. */
    in->descriptor = open(in->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (in->descriptor < 0 || fstat(in->descriptor, &status) != 0)
        fw_throw(FW_UNAVAILABLE, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode))
        fw_throw(FW_INVALID, "it is not a regular file");
    size_t length = (size_t)status.st_size;
    char header[FW_HEADER_BYTES];
    read_exactly(in, header, length < sizeof header ? length : sizeof header);
    fw_check_header(header, length);
    void *memory;
    fw_must(fw_device_allocate(&(fw_device){0}, length, NULL, &memory));
    read_exactly(in, model->file = memory, length);
    fw_saved *saved = &model->saved;
    *saved = fw_read_saved(&model->arena, model->file, length);
    for (int i = 0; i < saved->ports.count; i++)
        for (int axis = 0; axis < saved->ports.items[i].shape.rank; axis++)
            model->is_batched |= fw_symbols_in(saved->ports.items[i].shape.extents[axis]) & 1;
    memory = (void *)saved->weights.data;
    if (model->device.context)
        fw_must(fw_device_allocate(&model->device, saved->weights.length, memory, &memory));
    model->weights = memory;
}

static fw_status make(making *in, int device_type, int device_id, fw_model **made) {
    fw_model *model = in->model = calloc(1, sizeof *model);
    *made = NULL;
    if (!model)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    pthread_mutex_init(&model->preparing, NULL);
    model->threads = fw_usable_threads();
    fw_status status = fw_device_open(device_type, device_id, &model->device);
    if (status == FW_OK && (status = fw_try(in->graph ? take_graph : take_file, in)) && in->path)
        fw_fail(status, "cannot load %s: %s", in->path, fw_last_error());
    if (in->descriptor >= 0)
        close(in->descriptor);
    if (status == FW_OK)
        *made = model;
    else
        fw_model_destroy(model);
    return status;
}

fw_status fw_model_create(const fw_graph *graph, int device_type, int device_id, fw_model **model) {
    *model = NULL;
    return graph ? make(&(making){.graph = graph, .descriptor = -1}, device_type, device_id, model)
                 : fw_fail(FW_INVALID, "the graph is NULL");
}

fw_status fw_model_load(const char *path, int device_type, int device_id, fw_model **model) {
    return make(&(making){.path = path ? path : "", .descriptor = -1}, device_type, device_id,
                model);
}

void fw_model_destroy(fw_model *model) {
    if (!model)
        return;
    for (fw_prepared *next = model->newest; next;) {
        fw_plan *plan = next->plan; /* which owns the entry */
        fw_destroy_replays(next);
        fw_destroy_primitives(next->primitives, plan);
        next = next->older;
        fw_plan_destroy(plan);
    }
    if (model->device.context)
        fw_device_free(&model->device, model->weights);
    fw_free_packed_weights(&model->packed);
    pthread_mutex_destroy(&model->preparing);
    fw_arena_clear(&model->arena);
    free(model->file);
    free(model);
}

void fw_model_seed(fw_model *model, uint64_t seed) {
    model->seed = seed;
    model->drawn = 0;
}
