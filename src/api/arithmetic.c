/* The steps that make numbers, and combine them pointwise or along an axis. */
#include <math.h>

#include "api/graphs.h"

static int add_constant(const fw_request *request) {
    bool is_floating = fw_dtypes[request->dtype].floating;
    if (!is_floating && !(fabs(request->value) < 0x1p63))
        fw_throw(FW_INVALID, "%g is no integer", request->value);
    fw_node model = {.dtype = is_floating ? FW_F64 : FW_I64, .origin = FW_NO_ORIGIN};
    if (request->dtype == FW_F32)
        model.dtype = FW_F32;
    return fw_add_cast(request->graph, fw_add_constant(request->graph, &model, request->value),
                       request->dtype);
}

fw_array fw_graph_constant(fw_graph *graph, fw_dtype dtype, double value) {
    return fw_take_step(__func__, add_constant,
                        (fw_request){graph, .dtype = dtype, .value = value});
}

static int add_batch_size(const fw_request *request) {
    fw_node size = {.op = FW_SIZE,
                    .dtype = FW_I64,
                    .attributes.offset = fw_linear(0, 1),
                    .origin = FW_NO_ORIGIN};
    return fw_add_cast(request->graph, fw_graph_add(request->graph, size), request->dtype);
}

fw_array fw_graph_batch_size(fw_graph *graph, fw_dtype dtype) {
    return fw_take_step(__func__, add_batch_size, (fw_request){graph, .dtype = dtype});
}

/* The device's own layout of the stream is filled in when the graph is compiled. */
static int add_draw(const fw_request *request) {
    fw_graph *graph = request->graph;
    int seed = 0;
    while (seed < graph->nodes.count && fw_node_at(graph, seed)->op != FW_SEED)
        seed++;
    if (seed == graph->nodes.count)
        fw_graph_add(graph, (fw_node){.op = FW_SEED, .dtype = FW_OPAQUE, .origin = FW_NO_ORIGIN});
    return fw_graph_add(graph, (fw_node){.op = fw_op_named(request->name, fw_is_draw),
                                         .dtype = request->dtype,
                                         .shape = fw_shape_given(request),
                                         .attributes = {.width = 1, .threads = 1},
                                         .operand_count = 1,
                                         .origin = FW_NO_ORIGIN,
                                         .operands = &seed});
}

fw_array fw_graph_draw(fw_graph *graph, const char *op, fw_dtype dtype, int rank,
                       const int64_t *shape) {
    return fw_take_step(__func__, add_draw,
                        (fw_request){graph, op, .dtype = dtype, .rank = rank, .shape = shape});
}

static fw_shape common_shape(const fw_request *request) {
    fw_shape common = {0};
    for (int i = 0; i < request->array_count; i++)
        if (fw_array_given(request, i).shape.rank > common.rank)
            common = fw_array_given(request, i).shape;
    for (int i = 0; i < request->array_count; i++) {
        const fw_shape own = fw_array_given(request, i).shape;
        fw_size *extents = common.extents + (common.rank - own.rank);
        for (int axis = 0; axis < own.rank; axis++) {
            if (fw_size_is(extents[axis], 1))
                extents[axis] = own.extents[axis];
            if (!fw_size_is(own.extents[axis], 1) &&
                !fw_size_equal(own.extents[axis], extents[axis]))
                fw_throw(FW_INVALID, "the shapes do not broadcast along axis %d",
                         axis - (int)own.rank);
        }
    }
    return common;
}

static int broadcast(fw_graph *graph, int array, const fw_shape *shape) {
    const fw_shape own = fw_node_at(graph, array)->shape;
    if (!own.rank || fw_shape_equal(&own, shape))
        return array;
    fw_size dense[FW_MAX_RANK], strides[FW_MAX_RANK] = {{0}};
    fw_shape_strides(&own, dense);
    for (int axis = 0; axis < own.rank; axis++)
        if (!fw_size_is(own.extents[axis], 1))
            strides[shape->rank - own.rank + axis] = dense[axis];
    return fw_add_view(graph, array, shape, strides, fw_fixed(0));
}

static int add_pointwise(const fw_request *request) {
    const fw_op op = fw_op_named(request->name, fw_is_pointwise);
    if (op == FW_CAST || fw_ops[op].arity != request->array_count)
        fw_throw(FW_INVALID, "%s does not take %d arrays", request->name, request->array_count);
    const fw_shape shape = common_shape(request);
    int operands[3] = {0};
    for (int i = 0; i < request->array_count; i++)
        operands[i] = broadcast(request->graph, request->arrays[i], &shape);
    const fw_dtype last = fw_array_given(request, request->array_count - 1).dtype;
    return fw_add_pointwise(request->graph, op, fw_ops[op].rule == FW_RULE_COMPARE ? FW_BOOL : last,
                            operands);
}

fw_array fw_graph_unary(fw_graph *graph, const char *op, fw_array x) {
    return fw_take_step(__func__, add_pointwise, (fw_request){graph, op, {x}, .array_count = 1});
}

fw_array fw_graph_binary(fw_graph *graph, const char *op, fw_array x, fw_array y) {
    return fw_take_step(__func__, add_pointwise, (fw_request){graph, op, {x, y}, .array_count = 2});
}

fw_array fw_graph_where(fw_graph *graph, fw_array condition, fw_array x, fw_array y) {
    return fw_take_step(__func__, add_pointwise,
                        (fw_request){graph, "where", {condition, x, y}, .array_count = 3});
}

static int add_cast(const fw_request *request) {
    return fw_add_cast(request->graph, request->arrays[0], request->dtype);
}

fw_array fw_graph_cast(fw_graph *graph, fw_array x, fw_dtype dtype) {
    return fw_take_step(__func__, add_cast, (fw_request){graph, NULL, {x}, 1, .dtype = dtype});
}

static int add_reduction(const fw_request *request) {
    const fw_op op = fw_op_named(request->name, fw_is_reduce);
    const fw_node whole = fw_array_given(request, 0);
    fw_node reduction = {.op = op,
                         .dtype = fw_ops[op].rule == FW_RULE_POSITION ? FW_I64 : whole.dtype,
                         .attributes.axes = (INT64_C(1) << whole.shape.rank) - 1,
                         .operand_count = 1,
                         .origin = FW_NO_ORIGIN,
                         .operands = request->arrays};
    if (request->axes[0] == FW_ALL_AXES)
        return fw_graph_add(request->graph, reduction);
    const int reduced = fw_axis_given(&whole.shape, request->axes[0]);
    reduction.attributes.axes = INT64_C(1) << reduced;
    for (int axis = 0; axis < whole.shape.rank; axis++)
        if (axis != reduced)
            reduction.shape.extents[reduction.shape.rank++] = whole.shape.extents[axis];
    fw_shape kept = whole.shape;
    kept.extents[reduced] = fw_fixed(1);
    return fw_add_reshape(request->graph, fw_graph_add(request->graph, reduction), &kept);
}

fw_array fw_graph_reduce(fw_graph *graph, const char *op, fw_array x, int axis) {
    return fw_take_step(__func__, add_reduction, (fw_request){graph, op, {x}, 1, .axes = {axis}});
}
