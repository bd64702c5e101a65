/* What the examples share: they run a model on the CPU, on made-up inputs. */
#include <fusewright.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_PORTS = 16, ALIGNMENT = 16 };

static inline void must(fw_status status) {
    if (status == FW_OK)
        return;
    (void)fprintf(stderr, "%s\n", fw_last_error());
    exit(EXIT_FAILURE);
}

static inline void *allocate(size_t bytes) {
    void *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
    if (!memory)
        exit(EXIT_FAILURE);
    return memory;
}

static inline void fill(const fw_port *port, size_t number) {
    if (port->dtype != FW_F32)
        exit(EXIT_FAILURE);
    for (size_t i = 0; i < port->bytes / sizeof(float); i++)
        ((float *)port->tensor.data)[i] = (float)((i * i + 7 * number) % 101) / 500 - 0.1F;
}

/* Prints the mean square of each float32 output, and destroys the model. */
static inline void run_and_print(fw_model *model, int64_t batch) {
    const size_t inputs = fw_model_input_count(model),
                 count = inputs + fw_model_output_count(model);
    fw_port ports[MOST_PORTS];
    fw_tensor tensors[MOST_PORTS];
    if (count > MOST_PORTS)
        exit(EXIT_FAILURE);
    for (size_t i = 0; i < count; i++) {
        must(fw_model_port(model, i, batch, &ports[i]));
        ports[i].tensor.data = allocate(ports[i].bytes);
        tensors[i] = ports[i].tensor;
        if (i < inputs)
            fill(&ports[i], i);
    }
    size_t workspace_bytes;
    must(fw_model_prepare(model, batch, &workspace_bytes));
    void *workspace = allocate(workspace_bytes);
    must(fw_model_run(model, batch, tensors, count, workspace, NULL));
    for (size_t i = 0; i < count; i++) {
        const float *values = (const float *)tensors[i].data;
        const size_t length =
            i >= inputs && ports[i].dtype == FW_F32 ? ports[i].bytes / sizeof *values : 0;
        double squares = 0;
        for (size_t at = 0; at < length; at++)
            squares += (double)values[at] * values[at];
        if (length)
            printf("%s %.9g\n", ports[i].name, squares / (double)length);
        free(tensors[i].data);
    }
    free(workspace);
    fw_model_destroy(model);
}

/* Also destroys the graph. */
static inline void compile_and_run(fw_graph *graph, int64_t batch) {
    fw_model *model;
    must(fw_model_create(graph, FW_DEVICE_CPU, 0, &model));
    fw_graph_destroy(graph);
    run_and_print(model, batch);
}
