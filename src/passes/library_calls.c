#include "passes/library_calls.h"

#include <math.h>

#include "graph/build.h"
#include "passes/onednn_calls.h"
#include "passes/unfold.h"

static bool fit_lines(const fw_ranges *ranges, fw_size along, fw_size across, fw_size line,
                      fw_size lines, fw_size *pitch) {
    *pitch = fw_size_is(lines, 1) ? line : across;
    return (fw_size_is(line, 1) || fw_size_is(along, 1)) && fw_is_at_most(line, *pitch, ranges);
}

static fw_matrices dense_matrices(const fw_size *extents) {
    return (fw_matrices){.stride = fw_size_multiply(extents[1], extents[2]), .pitch = extents[2]};
}

/* Returns the node to read: what a view shows, if BLAS can step through it, or else the operand. */
static int lay_out(const fw_graph *graph, const fw_ranges *ranges, int number, fw_matrices *laid) {
    const fw_operand operand = fw_viewed_operand(graph, number);
    const fw_size *extents = operand.shape.extents, *strides = operand.strides;
    if (fw_is_at_most(fw_fixed(0), strides[0], ranges)) {
        *laid = (fw_matrices){.offset = operand.offset, .stride = strides[0]};
        if (fit_lines(ranges, strides[2], strides[1], extents[2], extents[1], &laid->pitch))
            return operand.node;
        laid->is_transposed = true;
        if (fit_lines(ranges, strides[1], strides[2], extents[1], extents[2], &laid->pitch))
            return operand.node;
    }
    *laid = dense_matrices(extents);
    return number;
}

static int lay_out_addend(const fw_graph *graph, const fw_ranges *ranges, int number,
                          fw_gemm_call *call) {
    const fw_operand addend = fw_viewed_operand(graph, number);
    const bool is_one_row = fw_size_is(addend.strides[1], 0) || fw_size_is(call->m, 1);
    if (fw_size_is(call->count, 1) && is_one_row && !fw_size_is(call->n, 1) &&
        fw_size_is(addend.strides[2], 1)) {
        call->addend_kind = FW_BIAS;
        call->addend.offset = addend.offset;
        return addend.node;
    }
    call->addend_kind = FW_ADDED_MATRICES;
    const int read = lay_out(graph, ranges, number, &call->addend);
    if (!call->addend.is_transposed)
        return read;
    call->addend = dense_matrices(addend.shape.extents);
    return number;
}

/* cuBLASLt gives a result with too few tiles to fill the GPU to several blocks each, which share K
 * and leave partial sums in scratch memory. That is both faster and more accurate. */
static int64_t scratch_bytes(const fw_gemm_call *call, const fw_planning *planning) {
    enum { TILE = 128 * 128, K_OF_A_SPLIT = 128, MOST_SPLITS = 64, FEWEST_BYTES = 4096 };
    enum { DEEP = 1 << 16, BYTES_IF_DEEP = 32 << 20 };
    const fw_sizes sizes = planning->ranges.high;
    /* With less than PyTorch gives it, a deep product's many blocks take turns at the result. */
    if (fw_size_at(call->k, planning->ranges.low) > DEEP)
        return FEWEST_BYTES + BYTES_IF_DEEP;
    const double outputs = (double)fw_size_at(call->count, sizes) *
                           (double)fw_size_at(call->m, sizes) * (double)fw_size_at(call->n, sizes);
    const double splits =
        fmin(floor((double)fw_size_at(call->k, sizes) / K_OF_A_SPLIT), MOST_SPLITS);
    const double sums = fmin(outputs * splits, 2.0 * planning->target->multiprocessors * TILE);
    return FEWEST_BYTES +
           (splits > 1 ? (int64_t)sums * fw_dtypes[fw_dtypes[call->dtype].held_as].bytes : 0);
}

/* A CPU's BLAS has no half precision. */
static fw_gemm_call gemm_call(fw_graph *graph, const fw_node *matmul, const fw_planning *planning,
                              int *reads) {
    const fw_ranges *ranges = &planning->ranges;
    const bool on_gpu = planning->target->is_gpu;
    const fw_node left = *fw_node_at(graph, matmul->operands[0]);
    const fw_size *extents = matmul->shape.extents;
    fw_gemm_call call = {.dtype = on_gpu ? left.dtype : matmul->dtype,
                         .count = extents[0],
                         .m = extents[1],
                         .k = left.shape.extents[2],
                         .n = extents[2],
                         .allows_tf32 = matmul->attributes.library_allows_tf32};
    reads[0] =
        lay_out(graph, ranges, fw_add_cast(graph, matmul->operands[0], call.dtype), &call.left);
    reads[1] =
        lay_out(graph, ranges, fw_add_cast(graph, matmul->operands[1], call.dtype), &call.right);
    if (matmul->operand_count > 2)
        reads[2] = lay_out_addend(graph, ranges, matmul->operands[2], &call);
    call.scratch_bytes = on_gpu ? scratch_bytes(&call, planning) : 0;
    return call;
}

/* PyTorch takes any strides but negative ones. */
static fw_operand operand_for_host(const fw_graph *graph, const fw_ranges *ranges, int number) {
    const fw_operand operand = fw_viewed_operand(graph, number);
    for (int axis = 0; axis < operand.shape.rank; axis++)
        if (!fw_is_at_most(fw_fixed(0), operand.strides[axis], ranges))
            return fw_dense_operand(graph, number);
    return operand;
}

/* The result's axes from the outermost to the innermost, as the library stores it. */
static fw_shape shape_in_memory(const fw_node *product) {
    fw_shape shape = product->shape;
    for (int place = 0; place < shape.rank; place++)
        shape.extents[place] =
            product->shape.extents[fw_axis_in_memory(product, place, shape.rank)];
    return shape;
}

static fw_operand result_of(const fw_node *product) {
    const fw_shape stored = shape_in_memory(product);
    fw_size dense[FW_MAX_RANK];
    fw_shape_strides(&stored, dense);
    fw_operand result = {.shape = product->shape};
    for (int64_t axis = 0; axis < stored.rank; axis++) {
        const bool moves = product->attributes.channels_last && axis > 0;
        result.strides[axis] = dense[!moves ? axis : axis == 1 ? stored.rank - 1 : axis - 1];
    }
    return result;
}

/* For half-precision lines that are not whole vectors, cuBLASLt may choose a kernel that does not
 * split K, and is many times slower than the one that PyTorch gets from cuBLAS. */
static bool has_ragged_lines(const fw_graph *graph, const fw_ranges *ranges,
                             const fw_node *matmul) {
    const int64_t vector = FW_VECTOR_BYTES / 2;
    bool is_ragged = false;
    for (int i = 0; i < 2 && fw_node_at(graph, matmul->operands[0])->dtype != matmul->dtype; i++) {
        fw_matrices laid;
        fw_size vectors;
        lay_out(graph, ranges, matmul->operands[i], &laid);
        is_ragged |= !fw_size_divide(laid.pitch, fw_fixed(vector), &vectors);
    }
    return is_ragged;
}

/* Whether it is dense in the result's layout, aligned, and small enough for all of cuDNN's kernels.
 */
static bool suits_cudnn(const fw_graph *graph, const fw_ranges *ranges, const fw_node *product,
                        const fw_operand *operand) {
    const fw_node *node = fw_node_at(graph, fw_buffer_owner(graph, operand->node));
    fw_size stride = fw_fixed(1), vectors;
    bool suits = (node->op != FW_INPUT || node->attributes.alignment == FW_VECTOR_BYTES) &&
                 fw_size_divide(operand->offset, fw_fixed(FW_VECTOR_BYTES), &vectors);
    for (int64_t place = operand->shape.rank - 1; place >= 0; place--) {
        const int64_t axis = fw_axis_in_memory(product, place, operand->shape.rank);
        suits &= fw_size_is(operand->shape.extents[axis], 1) ||
                 fw_size_equal(operand->strides[axis], stride);
        stride = fw_size_multiply(stride, operand->shape.extents[axis]);
    }
    return suits && fw_size_at(stride, ranges->high) <= INT32_MAX;
}

/* A network's channels may have moved last round a convolution that keeps them first. PyTorch goes
 * by the strides, and in that layout cuDNN may round float32 where eager's call does not. */
static bool would_mislead_cudnn(const fw_graph *graph, const fw_planning *planning,
                                const fw_node *product, const fw_operand *input) {
    return planning->target->is_gpu && product->op == FW_CONVOLUTION &&
           fw_node_at(graph, input->node)->dtype == FW_F32 && !product->attributes.channels_last &&
           !suits_cudnn(graph, &planning->ranges, product, input);
}

/* Gives the call what cuDNN asks at the two ends of the range of batch sizes, and in proportion
 * between them, with some to spare. Returns false if PyTorch has to make the call. */
static bool fit_to_cudnn(const fw_graph *graph, const fw_planning *planning,
                         fw_library_call *call) {
    enum { SPARE_BYTES = 1 << 14 };
    const fw_ranges *ranges = &planning->ranges;
    if (!planning->cudnn_scratch || !call->product.attributes.allows_cudnn ||
        graph->is_polynomial ||
        fw_size_at(fw_shape_elements(&call->product.shape), ranges->high) > INT32_MAX ||
        !suits_cudnn(graph, ranges, &call->product, &call->operands[0]) ||
        !suits_cudnn(graph, ranges, &call->product, &call->operands[1]))
        return false;
    const int64_t least = planning->cudnn_scratch(call, ranges->low, planning->device);
    const int64_t most = planning->cudnn_scratch(call, ranges->high, planning->device);
    const int64_t low = ranges->low.of[0], span = ranges->high.of[0] - low;
    const int64_t slope = most > least ? fw_ceil_divide(most - least, span) : 0;
    call->scratch_bytes = fw_linear(fw_max(least - slope * low, 0) + SPARE_BYTES, slope);
    return least >= 0 && most >= 0;
}

int fw_add_library_call(fw_arena *arena, fw_library_calls *calls, fw_graph *graph,
                        const fw_planning *planning, const fw_node *product, const char *reason) {
    const bool is_onednn = product->op == FW_CONVOLUTION && !planning->has_host &&
                           fw_onednn_runs(planning, graph, product);
    if (is_onednn && !product->attributes.channels_last) {
        fw_node last = *product;
        last.attributes.channels_last = true;
        return fw_add_library_call(arena, calls, graph, planning, &last, reason);
    }
    if (product->op == FW_CONVOLUTION && !planning->has_host && !is_onednn) {
        fw_size steps[FW_MAX_RANK];
        const fw_node matmul = fw_unfold_convolution(graph, product, (int[2]){0}, steps);
        const int result = fw_add_library_call(arena, calls, graph, planning, &matmul, reason);
        return fw_add_view(graph, result, &product->shape, steps, fw_fixed(0));
    }
    fw_library_call call = {.reason = reason, .product = *product, .result = result_of(product)};
    call.product.operands = NULL;
    fw_dtype dtype = fw_node_at(graph, product->operands[0])->dtype;
    const fw_ranges *ranges = &planning->ranges;
    int reads[3] = {0};
    int64_t runs = 1;
    bool is_hosted = product->op != FW_MATMUL || !planning->calls_blas ||
                     (planning->has_host && has_ragged_lines(graph, ranges, product));
    if (is_onednn) {
        runs = fw_lay_out_for_onednn(graph, planning, product, &call, reads);
        dtype = FW_F32;
        is_hosted = false;
    } else if (is_hosted) {
        for (int i = 0; i < product->operand_count; i++) {
            call.operands[i] = operand_for_host(graph, ranges, product->operands[i]);
            if (!i && would_mislead_cudnn(graph, planning, product, call.operands))
                call.operands[0] = fw_dense_operand(graph, product->operands[0]);
            reads[i] = call.operands[i].node;
        }
        /* PyTorch tells that channels are last by the stride of even a single sample. */
        if (!planning->target->is_gpu && product->attributes.channels_last &&
            fw_size_is(product->shape.extents[0], 1))
            call.operands[0].strides[0] = fw_shape_elements(&call.operands[0].shape);
        call.dtype = dtype;
        is_hosted = product->op == FW_MATMUL || !fit_to_cudnn(graph, planning, &call);
    } else {
        call.gemm = gemm_call(graph, product, planning, reads);
        dtype = call.gemm.dtype;
        runs = planning->has_onednn ? fw_cut_product(graph, ranges, reads[1], &call.gemm) : 1;
    }
    const int external = fw_graph_add(
        graph, (fw_node){.op = FW_EXTERNAL,
                         .dtype = FW_OPAQUE,
                         .attributes = {.value.integer = calls->count,
                                        .callee = is_hosted ? FW_HOSTED_LIBRARY : FW_LIBRARY},
                         .operand_count = product->operand_count,
                         .origin = product->origin,
                         .operands = reads});
    if (is_hosted)
        call.scratch_bytes = fw_fixed(0);
    FW_PUSH(arena, *calls, call);
    fw_node stored = {.dtype = dtype, .shape = shape_in_memory(product), .origin = product->origin};
    stored.shape.extents[stored.shape.rank - 1].fixed *= runs;
    int result = fw_add_like(graph, &stored, FW_RESULT, external, 0);
    result = runs > 1 ? fw_add_runs(graph, result, runs) : result;
    return fw_add_view(graph, fw_add_cast(graph, result, product->dtype), &product->shape,
                       call.result.strides, fw_fixed(0));
}
