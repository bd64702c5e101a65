/* What the C tests share. Each is a program that exits nonzero at its first failure. */
#ifndef FW_TESTS_CHECK_H
#define FW_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fusewright.h"

static inline void check_at(int holds, const char *text, const char *file, int line) {
    if (holds)
        return;
    (void)fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, fw_last_error());
    exit(EXIT_FAILURE);
}

#define CHECK(condition) check_at(!!(condition), #condition, __FILE__, __LINE__)

#define HEADER "fusewright-graph 2\n"

static inline fw_graph *parsed(const char *text) {
    fw_graph *graph;
    CHECK(fw_graph_parse(text, strlen(text), &graph) == FW_OK);
    return graph;
}

/* For the CPU. It destroys the graph. */
static inline fw_model *model_of(fw_graph *graph) {
    fw_model *model;
    CHECK(fw_model_create(graph, FW_DEVICE_CPU, 0, &model) == FW_OK);
    fw_graph_destroy(graph);
    return model;
}

/* With a buffer for each port, of which there are few. */
static inline fw_status run_on(fw_model *model, int64_t batch, void *const *buffers) {
    _Alignas(16) char workspace[1 << 14];
    fw_port ports[8];
    fw_tensor tensors[8];
    size_t count = fw_model_input_count(model) + fw_model_output_count(model), bytes;
    fw_status status = fw_model_prepare(model, batch, &bytes);
    CHECK(count <= 8 && bytes <= sizeof workspace);
    for (size_t i = 0; i < count && status == FW_OK; i++) {
        status = fw_model_port(model, i, batch, &ports[i]);
        tensors[i] = ports[i].tensor;
        tensors[i].data = buffers[i]; /* NOLINT(clang-analyzer-*): the caller knows the ports. */
    }
    return status == FW_OK ? fw_model_run(model, batch, tensors, count, workspace, NULL) : status;
}

/* In [0, bound), from a fixed seed. */
static inline int64_t random_below(int64_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % bound;
}

#endif
