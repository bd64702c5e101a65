/* A matmul's sizes, as its kernels and its library see them. */
#ifndef FW_SKELETONS_GEMM_SHAPE_H
#define FW_SKELETONS_GEMM_SHAPE_H

#include "skeletons/skeleton.h"

/* So many products of an M by K matrix and a K by N one. */
typedef struct fw_gemm_shape {
    fw_size count, m, n, k;
    fw_dtype dtype; /* of the factors */
} fw_gemm_shape;

static inline fw_gemm_shape fw_gemm_shape_of(const fw_graph *graph, const fw_node *matmul) {
    const fw_node *left = fw_node_at(graph, matmul->operands[0]);
    const fw_size *extents = matmul->shape.extents;
    return (fw_gemm_shape){extents[0], extents[1], extents[2], left->shape.extents[2], left->dtype};
}

/* Whether only the count varies, or only M or K of a single product. */
static inline bool fw_gemm_varies_simply(const fw_gemm_shape *shape) {
    return !shape->n.varying &&
           !!shape->m.varying + !!shape->k.varying <= fw_size_is(shape->count, 1);
}

static inline bool fw_is_whole_vectors(fw_size elements, fw_dtype dtype) {
    fw_size vectors;
    return fw_size_divide(elements, fw_fixed(FW_VECTOR_BYTES / fw_dtypes[dtype].bytes), &vectors);
}

/* The GEMV takes up to so many rows. */
enum { FW_GEMV_ROWS = 8 };

#define FW_STAYS "a matrix product stays with the vendor's library"

/* The sizes that a plan is tuned for, and the largest M that it serves. */
typedef struct fw_gemm_extents {
    int64_t count, m, n, k, most_m;
} fw_gemm_extents;

fw_gemm_extents fw_tuned_extents(const fw_offer *offer);

#endif
