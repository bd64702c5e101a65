/* Any text is a graph or an error, and a graph's own text reads back the same. */
#include <stdlib.h>
#include <string.h>

#include "passes/standalone.h"

typedef struct input {
    fw_arena arena;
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

static void make_standalone(void *state) {
    input *in = state;
    fw_make_standalone(&in->arena, in->graph, in->length % 2);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    input in = {.bytes = (const char *)bytes, .length = length};
    if (fw_try(read_graph, &in) == FW_OK) {
        if (fw_try(round_trip, &in) != FW_OK)
            abort();
        fw_try(make_standalone, &in);
    }
    fw_arena_clear(&in.arena);
    return 0;
}
