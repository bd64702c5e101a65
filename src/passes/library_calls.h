/* A product as a call of a vendor's library. */
#ifndef FW_PASSES_LIBRARY_CALLS_H
#define FW_PASSES_LIBRARY_CALLS_H

#include "skeletons/skeleton.h"

/* A stack of matrices in a buffer, as BLAS can read it. Sizes are in elements. */
typedef struct fw_matrices {
    fw_size offset, stride, pitch; /* to the first, between matrices, and between lines */
    bool is_transposed;            /* the lines are columns */
} fw_matrices;

typedef enum fw_addend_kind {
    FW_NO_ADDEND,
    FW_BIAS, /* one row, for all the result's */
    FW_ADDED_MATRICES
} fw_addend_kind;

/* A matmul for BLAS. Its result is row-major, and so are the matrices that it adds. */
typedef struct fw_gemm_call {
    fw_dtype dtype;
    fw_size count, m, k, n;
    fw_matrices left, right, addend;
    bool is_side_by_side; /* on a CPU: the result is [m, count, n] */
    /* These three are for a GPU. */
    fw_addend_kind addend_kind;
    bool allows_tf32;
    int64_t scratch_bytes;
} fw_gemm_call;

/* The error of such a sum is under 4 epsilons. */
enum { FW_LONGEST_PRODUCT_RUN = 512 };

/* Whether it is float32, with weights of fixed sizes, and its left factors are adjacent parts of
 * one dense matrix's rows. */
static inline bool fw_has_dense_runs(const fw_gemm_call *call) {
    return call->dtype == FW_F32 && (call->is_side_by_side || fw_size_is(call->count, 1)) &&
           fw_if_fixed(call->k) && fw_if_fixed(call->n) && !fw_size_is(call->m, 0) &&
           !call->left.is_transposed &&
           fw_size_is(call->left.pitch, call->k.fixed * call->count.fixed) &&
           !call->right.pitch.varying;
}

typedef struct fw_library_call {
    const char *reason; /* for a user, why no kernel has it */
    fw_gemm_call gemm;  /* for a matmul that C calls */
    /* For any other call: the product, and how its operands and its result lie in their buffers. */
    fw_node product;
    fw_operand operands[3], result;
    /* These three are for a convolution that C calls. */
    fw_dtype dtype;
    fw_size scratch_bytes;
    int64_t runs; /* as in onednn_calls.h */
} fw_library_call;

/* A library's scratch memory starts at a multiple of this, and a call has room to get there. */
enum { FW_SCRATCH_ALIGNMENT = 256 };

/* Which of a convolution's axes, of so many, lies at this place in the library's layout. */
static inline int64_t fw_axis_in_memory(const fw_node *product, int64_t place, int64_t rank) {
    return !product->attributes.channels_last || !place ? place : place + 1 < rank ? place + 1 : 1;
}

typedef FW_LIST(fw_library_call) fw_library_calls;

/* Adds the external node that makes the call, and returns the node that stands for the product. The
 * call is listed in `arena`. Throws. */
int fw_add_library_call(fw_arena *arena, fw_library_calls *calls, fw_graph *graph,
                        const fw_planning *planning, const fw_node *product, const char *reason);

#endif
