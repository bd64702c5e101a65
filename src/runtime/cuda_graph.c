#include "runtime/cuda_graph.h"

#include <pthread.h>

#include "jit/library.h"
#include "runtime/cuda.h"
#include "vendor/nvidia.h"

static struct {
    FW_GRAPH_FUNCTIONS(FW_AS_FIELD)
    bool is_open;
} driver;

static void open_driver(void) {
#define SYMBOL(result, name, parameters) {#name, &driver.name},
    const fw_symbol symbols[] = {FW_GRAPH_FUNCTIONS(SYMBOL)};
    driver.is_open =
        fw_open_library((const char *[]){"libcuda.so.1"}, 1, symbols, FW_COUNT(symbols));
}

bool fw_cuda_has_graphs(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_driver);
    return driver.is_open;
}

fw_status fw_cuda_new_stream(void **stream) {
    return fw_cuda_check(driver.cuStreamCreate(stream, FW_CU_STREAM_NON_BLOCKING), "make a stream");
}

void fw_cuda_destroy_stream(void *stream) {
    driver.cuStreamDestroy_v2(stream);
}

/* In the relaxed mode, a capture forbids no thread to allocate memory or to load a kernel. */
fw_status fw_cuda_begin_capture(void *stream) {
    return fw_cuda_check(driver.cuStreamBeginCapture_v2(stream, FW_CU_STREAM_CAPTURE_MODE_RELAXED),
                         "begin a capture");
}

fw_status fw_cuda_last_nodes(void *stream, void *const **nodes, size_t *count) {
    int status;
    const void *edges;
    return fw_cuda_check(
        driver.cuStreamGetCaptureInfo_v3(stream, &status, NULL, NULL, nodes, &edges, count),
        "inspect a capture");
}

fw_status fw_cuda_follow_nodes(void *stream, void **nodes, size_t count) {
    return fw_cuda_check(driver.cuStreamUpdateCaptureDependencies_v2(
                             stream, nodes, NULL, count, FW_CU_STREAM_SET_CAPTURE_DEPENDENCIES),
                         "branch a capture");
}

/* While any thread captures in the global mode, as torch.cuda.graph does, a call that frees or
 * allocates would spoil that capture, unless its own thread is in the relaxed mode. */
static int exchange_mode(int mode) {
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

fw_status fw_cuda_end_capture(void *stream, fw_cuda_graph *graph) {
    const int mode = exchange_mode(FW_CU_STREAM_CAPTURE_MODE_RELAXED);
    fw_cuda_graph made = {0};
    int result = driver.cuStreamEndCapture(stream, &made.nodes);
    if (!result && graph)
        result = driver.cuGraphInstantiateWithFlags(&made.executable, made.nodes, 0);
    exchange_mode(mode);
    if (!result && graph)
        *graph = made;
    else
        fw_cuda_destroy_graph(&made);
    return fw_cuda_check(result, "make a graph");
}

fw_status fw_cuda_set_arguments(const fw_cuda_graph *graph, void *node, const fw_launch *launch,
                                fw_sizes sizes, void **parameters) {
    const fw_kernel_node changed = {
        .function = launch->function,
        .grid = {(unsigned)fw_count_at(&launch->blocks, sizes), (unsigned)launch->splits, 1},
        .block = {(unsigned)launch->threads, 1, 1},
        .shared_bytes = (unsigned)launch->shared_bytes,
        .parameters = parameters};
    return fw_cuda_check(
        driver.cuGraphExecKernelNodeSetParams_v2(graph->executable, node, &changed),
        "update a graph");
}

fw_status fw_cuda_launch_graph(const fw_cuda_graph *graph, void *stream) {
    return fw_cuda_check(driver.cuGraphLaunch(graph->executable, stream), "launch a graph");
}

void fw_cuda_destroy_graph(fw_cuda_graph *graph) {
    const int mode = exchange_mode(FW_CU_STREAM_CAPTURE_MODE_RELAXED);
    if (graph->executable)
        driver.cuGraphExecDestroy(graph->executable);
    if (graph->nodes)
        driver.cuGraphDestroy(graph->nodes);
    exchange_mode(mode);
    *graph = (fw_cuda_graph){0};
}
