/* Any text is a graph or an error, and a graph's own text reads back the same. */
#include <stdlib.h>
#include <string.h>

#include "passes/passes.h"

typedef struct input {
    fw_arena arena, scratch;
    const char *bytes;
    size_t length;
    const fw_graph *graph;
} input;

static void read_graph(void *state) {
    input *in = state;
    in->graph = fw_graph_read(&in->arena, in->bytes, in->length);
}

static void round_trip(void *state) {
    input *in = state;
    fw_text first = fw_text_new(&in->arena), second = fw_text_new(&in->arena);
    fw_graph_write(in->graph, &first);
    fw_graph_write(fw_graph_read(&in->arena, first.bytes, first.length), &second);
    if (strcmp(first.bytes, second.bytes) != 0)
        abort();
}

/* As for a saved plan whose matmuls all go to BLAS. */
static void call_libraries(void *state) {
    extern const fw_skeleton fw_gemm_library;
    input *in = state;
    const fw_target target = {.is_gpu = in->length % 2};
    const fw_planning planning = {
        .target = &target, .ranges = in->graph->ranges, .calls_blas = true};
    const fw_graph *graph = fw_detach_from_host(&in->arena, in->graph, target.is_gpu);
    fw_assignments assignments = fw_list_products(&in->arena, graph);
    for (int i = 0; i < assignments.count; i++)
        if (fw_node_at(graph, assignments.items[i].product)->op == FW_MATMUL)
            assignments.items[i].skeleton = &fw_gemm_library;
    fw_apply_assignments(&(fw_pass_context){&in->arena, &in->scratch, &planning}, graph,
                         &assignments);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    input in = {.bytes = (const char *)bytes, .length = length};
    if (fw_try(read_graph, &in) == FW_OK) {
        if (fw_try(round_trip, &in) != FW_OK)
            abort();
        if (!in.graph->is_polynomial)
            fw_try(call_libraries, &in);
    }
    fw_arena_clear(&in.arena);
    fw_arena_clear(&in.scratch);
    return 0;
}
