/* A graph's life in a C program, and its inputs and outputs. */
#include "api/graphs.h"

#include <stdlib.h>
#include <string.h>

typedef struct making {
    fw_arena *arena;
    const char *text;
    size_t length;
    fw_graph *graph;
} making;

static void make(void *state) {
    making *in = state;
    fw_graph *graph =
        in->text ? fw_graph_read(in->arena, in->text, in->length) : fw_graph_new(in->arena);
    graph->failure = fw_allocate(in->arena, FW_MESSAGE_CAPACITY);
    in->graph = graph;
}

static void destroy_arena(fw_arena *arena) {
    fw_arena_clear(arena);
    free(arena);
}

static fw_status make_graph(const char *text, size_t length, fw_graph **graph) {
    *graph = NULL;
    making in = {calloc(1, sizeof(fw_arena)), text, length, NULL};
    if (!in.arena)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    fw_status status = fw_try(make, &in);
    if (status != FW_OK)
        destroy_arena(in.arena);
    *graph = in.graph;
    return status;
}

fw_status fw_graph_create(fw_graph **graph) {
    return make_graph(NULL, 0, graph);
}

fw_status fw_graph_parse(const char *text, size_t length, fw_graph **graph) {
    return make_graph(text ? text : "", text ? length : 0, graph);
}

void fw_graph_destroy(fw_graph *graph) {
    if (graph)
        destroy_arena(graph->arena);
}

fw_status fw_graph_status(const fw_graph *graph) {
    if (!graph)
        return fw_fail(FW_INVALID, "the graph is NULL");
    return graph->status == FW_OK ? FW_OK : fw_fail(graph->status, "%s", graph->failure);
}

typedef struct attempt {
    int (*step)(const fw_request *);
    const fw_request *request;
    int made;
} attempt;

static void take(void *state) {
    attempt *in = state;
    const fw_request *request = in->request;
    for (int i = 0; i < request->array_count; i++)
        if (request->arrays[i] < 0 || request->arrays[i] >= request->graph->nodes.count ||
            fw_array_given(request, i).dtype == FW_OPAQUE)
            fw_throw(FW_INVALID, "%d is no array of this graph", request->arrays[i]);
    if ((unsigned)request->dtype > FW_F64)
        fw_throw(FW_INVALID, "%d is no dtype", (int)request->dtype);
    in->made = in->step(request);
}

fw_array fw_take_step(const char *function, int (*step)(const fw_request *), fw_request request) {
    fw_graph *graph = request.graph;
    attempt in = {step, &request, FW_NO_ARRAY};
    if (graph && graph->status == FW_OK && (graph->status = fw_try(take, &in)) != FW_OK) {
        fw_fail(graph->status, "%s: %s", function, fw_last_error());
        memcpy(graph->failure, fw_last_error(), strlen(fw_last_error()) + 1);
    }
    return in.made;
}

fw_op fw_op_named(const char *name, bool (*is_allowed)(fw_op)) {
    for (fw_op op = 0; name && op < FW_OP_COUNT; op++)
        if (strcmp(fw_ops[op].name, name) == 0 && is_allowed(op))
            return op;
    fw_throw(FW_INVALID, "it has no op named %.40s", name ? name : "NULL");
}

fw_shape fw_shape_given(const fw_request *request) {
    if (request->rank < 0 || request->rank > FW_MAX_RANK || (request->rank && !request->shape))
        fw_throw(FW_INVALID, "a shape has from 0 to %d extents", FW_MAX_RANK);
    fw_shape shape = {.rank = request->rank};
    for (int axis = 0; axis < request->rank; axis++) {
        int64_t extent = request->shape[axis];
        if (extent < -FW_MAX_ELEMENTS || extent > FW_MAX_ELEMENTS)
            fw_throw(FW_INVALID, "an extent is over 2^48");
        shape.extents[axis] = extent < 0 ? fw_linear(0, extent / FW_BATCH) : fw_fixed(extent);
    }
    return shape;
}

int fw_axis_given(const fw_shape *shape, int axis) {
    if (axis < -shape->rank || axis >= shape->rank)
        fw_throw(FW_INVALID, "an array of rank %d has no axis %d", (int)shape->rank, axis);
    return axis < 0 ? axis + (int)shape->rank : axis;
}

static void add_name(const fw_request *request, fw_names *names) {
    if (!request->name)
        fw_throw(FW_INVALID, "the name is NULL");
    const char *name = fw_duplicate_text(request->graph->arena, request->name);
    FW_PUSH(request->graph->arena, *names, name); /* NOLINT(*-sizeof-expression): pointers */
}

static int add_input(const fw_request *request) {
    add_name(request, &request->graph->input_names);
    return fw_graph_add(request->graph, (fw_node){.op = FW_INPUT,
                                                  .dtype = request->dtype,
                                                  .shape = fw_shape_given(request),
                                                  .attributes.alignment = FW_VECTOR_BYTES,
                                                  .origin = FW_NO_ORIGIN});
}

fw_array fw_graph_input(fw_graph *graph, const char *name, fw_dtype dtype, int rank,
                        const int64_t *shape) {
    return fw_take_step(__func__, add_input,
                        (fw_request){graph, name, .dtype = dtype, .rank = rank, .shape = shape});
}

static int add_output(const fw_request *request) {
    add_name(request, &request->graph->output_names);
    fw_graph_add_output(request->graph, request->arrays[0]);
    return request->arrays[0];
}

fw_status fw_graph_output(fw_graph *graph, const char *name, fw_array x) {
    fw_take_step(__func__, add_output, (fw_request){graph, name, {x}, .array_count = 1});
    return fw_graph_status(graph);
}
