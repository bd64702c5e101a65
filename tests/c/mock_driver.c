/* One stream captures at a time. A graph runs its nodes in the latest-first order that their
 * dependencies allow, so that a missing dependency changes the result. */
#include "mock_driver.h"

#include <stdlib.h>
#include <string.h>

#include "runtime/run.h"
#include "vendor/nvidia.h"

enum { MOST_NODES = 16, REFUSED = 1 };

typedef struct graph_node {
    void (*function)(const fw_packed *);
    fw_packed arguments;
    struct graph_node *needs[MOST_NODES];
    size_t need_count;
    bool has_run;
} graph_node;

typedef struct node_graph {
    graph_node nodes[MOST_NODES];
    int count;
} node_graph;

static struct {
    void *stream;
    node_graph *graph;
    void *last[MOST_NODES];
    size_t last_count;
} capture;

mock_counts mock;

#define DECLARE(result, name, parameters) \
    __attribute__((visibility("default"))) result name parameters;
FW_GRAPH_FUNCTIONS(DECLARE)

static void set_kernel(graph_node *node, void *function, void *const *parameters) {
    memcpy(&node->function, &function, sizeof function);
    memcpy(&node->arguments, parameters[0], sizeof node->arguments);
    node->arguments.threads = 1;
}

FW_API int cuLaunchKernelEx(const fw_launch_config *config, void *function, void **parameters,
                            void **extra) {
    (void)extra;
    graph_node plain, *node = capture.graph && config->stream == capture.stream
                                  ? &capture.graph->nodes[capture.graph->count++]
                                  : &plain;
    set_kernel(node, function, parameters);
    if (node == &plain) {
        mock.plain_launches++;
        node->function(&node->arguments);
        return 0;
    }
    memcpy(node->needs, capture.last, sizeof node->needs);
    node->need_count = capture.last_count;
    capture.last[0] = node;
    capture.last_count = 1;
    return 0;
}

int cuStreamBeginCapture_v2(void *stream, int mode) {
    (void)mode;
    if (capture.graph)
        return REFUSED;
    capture.stream = stream;
    capture.graph = calloc(1, sizeof *capture.graph);
    capture.last_count = 0;
    mock.live_graphs++;
    return 0;
}

int cuStreamEndCapture(void *stream, void **graph) {
    *graph = capture.graph;
    capture.graph = NULL;
    return stream != capture.stream;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): the signature is the driver's */
int cuStreamGetCaptureInfo_v3(void *stream, int *status, unsigned long long *id, void **graph,
                              void *const **nodes, const void **edges, size_t *count) {
    (void)status, (void)id, (void)graph, (void)edges;
    *nodes = capture.last;
    *count = capture.last_count;
    return stream != capture.stream;
}

int cuStreamUpdateCaptureDependencies_v2(void *stream, void **nodes, const void *edges,
                                         size_t count, unsigned flags) {
    (void)edges, (void)flags;
    for (capture.last_count = 0; capture.last_count < count; capture.last_count++)
        capture.last[capture.last_count] = nodes[capture.last_count];
    return stream != capture.stream;
}

int cuGraphInstantiateWithFlags(void **executable, void *graph, unsigned long long flags) {
    (void)flags;
    *executable = graph;
    return 0;
}

int cuGraphExecKernelNodeSetParams_v2(void *executable, void *node,
                                      const fw_kernel_node *parameters) {
    (void)executable;
    set_kernel(node, parameters->function, parameters->parameters);
    mock.updates++;
    return 0;
}

static bool is_ready(const graph_node *node) {
    bool ready = !node->has_run;
    for (size_t i = 0; i < node->need_count; i++)
        ready &= node->needs[i]->has_run;
    return ready;
}

int cuGraphLaunch(void *executable, void *stream) {
    (void)stream;
    node_graph *graph = executable;
    for (int i = 0; i < graph->count; i++)
        graph->nodes[i].has_run = false;
    for (int done = 0; done < graph->count; done++) {
        int next = graph->count - 1;
        while (!is_ready(&graph->nodes[next]))
            next--;
        graph->nodes[next].function(&graph->nodes[next].arguments);
        graph->nodes[next].has_run = true;
        mock.reorderings += next > done;
    }
    return 0;
}

int cuGraphDestroy(void *graph) {
    free(graph);
    mock.live_graphs--;
    return 0;
}

/* The rest succeed, and do nothing. They are called with arguments that they need not see. */
#define IDLE(name)                               \
    FW_API int idle_##name(void) __asm__(#name); \
    int idle_##name(void) {                      \
        return 0;                                \
    }
/* clang-format off */
IDLE(cuInit) IDLE(cuGetErrorString) IDLE(cuDeviceGet) IDLE(cuDeviceGetAttribute)
IDLE(cuDevicePrimaryCtxRetain) IDLE(cuCtxGetCurrent) IDLE(cuCtxPushCurrent_v2)
IDLE(cuCtxPopCurrent_v2)
IDLE(cuModuleLoadData) IDLE(cuModuleGetFunction) IDLE(cuFuncSetAttribute) IDLE(cuStreamIsCapturing)
IDLE(cuStreamSynchronize) IDLE(cuMemAlloc_v2) IDLE(cuMemFree_v2) IDLE(cuMemcpyHtoDAsync_v2)
IDLE(cuMemcpyDtoHAsync_v2) IDLE(cuStreamCreate) IDLE(cuTensorMapEncodeTiled)
IDLE(cuTensorMapEncodeIm2col) IDLE(cuStreamDestroy_v2)
IDLE(cuThreadExchangeStreamCaptureMode) IDLE(cuGraphExecDestroy)
    /* clang-format on */
