/* Matmuls by cuBLASLt. Descriptors live on the stack, and the library caches its own choices. */
#include <pthread.h>

#include "jit/library.h"
#include "runtime/blas.h"
#include "vendor/nvidia.h"

enum {
    MOST_GPUS = 64,
    /* Some of the library's kernels lay the matrices of a stack along the grid's z. */
    MOST_MATRICES = 65535
};

static struct {
    FW_CUBLAS_LT_FUNCTIONS(FW_AS_FIELD)
    bool is_open;
    void *handles[MOST_GPUS];
} lt;

static fw_status open_library(int gpu) {
    const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12",
                                 "/usr/local/cuda/lib64/libcublasLt.so"};
#define SYMBOL(result, name, parameters) {#name, &lt.name},
    const fw_symbol symbols[] = {FW_CUBLAS_LT_FUNCTIONS(SYMBOL)};
    lt.is_open = lt.is_open || fw_open_library(names, FW_COUNT(names), symbols, FW_COUNT(symbols));
    if (!lt.is_open)
        return fw_fail(FW_UNAVAILABLE, "a matrix product needs cuBLAS (libcublasLt.so.13 or 12)");
    if (gpu >= MOST_GPUS || (!lt.handles[gpu] && lt.cublasLtCreate(&lt.handles[gpu])))
        return fw_fail(FW_UNAVAILABLE, "cuBLAS failed to start on GPU %d", gpu);
    return FW_OK;
}

fw_status fw_open_cublas(int gpu) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    fw_status status = open_library(gpu);
    pthread_mutex_unlock(&lock);
    return status;
}

/* The library computes D = op(A) op(B) + C, so A is our right operand and B our left. */
enum { A, B, C, D, MATRICES };

typedef struct description {
    fw_lt_descriptor matmul, layouts[MATRICES], preference;
    const void *addresses[MATRICES];
    int failed; /* the library's status, for the first call that was refused */
} description;

static void note(description *in, int result) {
    in->failed = in->failed ? in->failed : result;
}

#define SET(in, kind, descriptor, name, type, value)                                         \
    note(in, lt.cublasLt##kind##SetAttribute(descriptor, FW_CUBLASLT_##name, &(type){value}, \
                                             sizeof(type)))

static int type_of(fw_dtype dtype) {
    const int types[FW_DTYPE_COUNT] = {[FW_F16] = FW_CUDA_R_16F,
                                       [FW_BF16] = FW_CUDA_R_16BF,
                                       [FW_F32] = FW_CUDA_R_32F,
                                       [FW_F64] = FW_CUDA_R_64F};
    return types[dtype];
}

/* No kernel needs more than a vector's. Saying no more keeps the choice of kernel, and so the
 * result's bits, the same wherever the allocator puts a tensor. */
static uint32_t alignment_of(const fw_gemm_run *run, const fw_stack *stack) {
    const int64_t stride = run->count > 1 ? stack->stride * fw_dtypes[run->call->dtype].bytes : 0;
    const uintptr_t bits = (uintptr_t)stack->first | (uintptr_t)stride | FW_VECTOR_BYTES;
    return (uint32_t)(bits & (~bits + 1));
}

/* A line is a run of adjacent elements: a column, to the library. */
static void describe_stack(description *in, int which, const fw_gemm_run *run,
                           const fw_stack *stack, int64_t line_length, int64_t lines) {
    fw_lt_descriptor *layout = &in->layouts[which];
    note(in, lt.cublasLtMatrixLayoutInit_internal(layout, sizeof *layout, type_of(run->call->dtype),
                                                  (uint64_t)line_length, (uint64_t)lines,
                                                  stack->pitch));
    if (run->count > 1) {
        SET(in, MatrixLayout, layout, MATRIX_LAYOUT_BATCH_COUNT, int32_t, (int32_t)run->count);
        SET(in, MatrixLayout, layout, MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t, stack->stride);
    }
    in->addresses[which] = stack->first;
}

/* Without `uses_epilogue`, a bias is added as matrices whose rows are all the same memory. */
static void describe_matmul(description *in, const fw_gemm_run *run, bool uses_epilogue) {
    const fw_gemm_call *call = run->call;
    /* Eager's error bounds ours. Its call may not round a small product, and none with a vector. */
    const bool rounds =
        call->allows_tf32 && call->dtype == FW_F32 && run->m > 1 && run->n > 1 &&
        (double)(run->count * run->m * run->n) * (double)run->k >= FW_FEWEST_TF32_PRODUCTS;
    const int compute = call->dtype == FW_F64 ? FW_CUBLAS_COMPUTE_64F
                        : rounds              ? FW_CUBLAS_COMPUTE_32F_FAST_TF32
                                              : FW_CUBLAS_COMPUTE_32F;
    note(in, lt.cublasLtMatmulDescInit_internal(&in->matmul, sizeof in->matmul, compute,
                                                type_of(fw_dtypes[call->dtype].held_as)));
    const bool right_is_transposed = call->right.is_transposed,
               left_is_transposed = call->left.is_transposed;
    SET(in, MatmulDesc, &in->matmul, MATMUL_DESC_TRANSA, int32_t, right_is_transposed);
    SET(in, MatmulDesc, &in->matmul, MATMUL_DESC_TRANSB, int32_t, left_is_transposed);
    if (uses_epilogue) {
        SET(in, MatmulDesc, &in->matmul, MATMUL_DESC_EPILOGUE, uint32_t, FW_CUBLASLT_EPILOGUE_BIAS);
        SET(in, MatmulDesc, &in->matmul, MATMUL_DESC_BIAS_POINTER, const void *, run->addend.first);
    }
    describe_stack(in, A, run, &run->right, right_is_transposed ? run->k : run->n,
                   right_is_transposed ? run->n : run->k);
    describe_stack(in, B, run, &run->left, left_is_transposed ? run->m : run->k,
                   left_is_transposed ? run->k : run->m);
    describe_stack(in, C, run, call->addend_kind && !uses_epilogue ? &run->addend : &run->result,
                   run->n, run->m);
    describe_stack(in, D, run, &run->result, run->n, run->m);
}

static void describe_preference(description *in, const fw_gemm_run *run, size_t scratch_bytes) {
    fw_lt_descriptor *preference = &in->preference;
    note(in, lt.cublasLtMatmulPreferenceInit_internal(preference, sizeof *preference));
    SET(in, MatmulPreference, preference, MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t, scratch_bytes);
    /* Partial sums that are kept in the result itself would be rounded to half precision. */
    const bool is_half = fw_dtypes[run->call->dtype].held_as != run->call->dtype;
    SET(in, MatmulPreference, preference, MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
        FW_CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE |
            (is_half ? 0 : FW_CUBLASLT_REDUCTION_SCHEME_INPLACE));
    const uint32_t of_results =
        (uint32_t)fw_min(alignment_of(run, &run->result), alignment_of(run, &run->addend));
    SET(in, MatmulPreference, preference, MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t,
        alignment_of(run, &run->right));
    SET(in, MatmulPreference, preference, MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t,
        alignment_of(run, &run->left));
    SET(in, MatmulPreference, preference, MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t, of_results);
    SET(in, MatmulPreference, preference, MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t, of_results);
}

/* Returns the library's status, or -1 if it has no kernel. */
static int try_to_multiply(const fw_gemm_run *run, bool uses_epilogue, void *handle, char *scratch,
                           void *stream) {
    static const float singles[] = {0, 1};
    static const double doubles[] = {0, 1};
    const int64_t padding = (int64_t)(-(uintptr_t)scratch % FW_SCRATCH_ALIGNMENT);
    const size_t scratch_bytes = (size_t)fw_max(run->call->scratch_bytes - FW_SCRATCH_ALIGNMENT, 0);
    description in;
    in.failed = 0;
    describe_matmul(&in, run, uses_epilogue);
    describe_preference(&in, run, scratch_bytes);
    fw_lt_choice choice;
    int found = 0;
    if (!in.failed)
        note(&in, lt.cublasLtMatmulAlgoGetHeuristic(handle, &in.matmul, &in.layouts[A],
                                                    &in.layouts[B], &in.layouts[C], &in.layouts[D],
                                                    &in.preference, 1, &choice, &found));
    if (!found)
        return in.failed ? in.failed : -1;
    const bool is_double = run->call->dtype == FW_F64,
               adds = run->call->addend_kind && !uses_epilogue;
    const void *alpha = is_double ? (const void *)&doubles[1] : &singles[1];
    const void *beta = is_double ? (const void *)&doubles[adds] : &singles[adds];
    return lt.cublasLtMatmul(handle, &in.matmul, alpha, in.addresses[A], &in.layouts[A],
                             in.addresses[B], &in.layouts[B], beta, in.addresses[C], &in.layouts[C],
                             run->result.first, &in.layouts[D], choice.algorithm,
                             scratch_bytes ? scratch + padding : NULL, scratch_bytes, stream);
}

fw_status fw_multiply_on_gpu(const fw_gemm_run *run, int gpu, void *scratch, void *stream) {
    fw_gemm_run part = *run;
    fw_stack *const stacks[] = {&part.left, &part.right, &part.result,
                                run->call->addend_kind ? &part.addend : NULL, NULL};
    const int bytes = fw_dtypes[run->call->dtype].bytes;
    const bool has_bias = run->call->addend_kind == FW_BIAS;
    int result = 0;
    for (int64_t done = 0; done < run->count && !result; done += part.count) {
        for (fw_stack *const *stack = stacks; done && *stack; stack++)
            (*stack)->first += part.count * (*stack)->stride * bytes;
        part.count = fw_min(run->count - done, MOST_MATRICES);
        result = try_to_multiply(&part, has_bias, lt.handles[gpu], scratch, stream);
        if (result && has_bias)
            result = try_to_multiply(&part, false, lt.handles[gpu], scratch, stream);
    }
    return result
               ? fw_fail(FW_RUN_FAILED,
                         "cuBLAS failed with status %d on a product of M=%lld, N=%lld and K=%lld",
                         result, (long long)run->m, (long long)run->n, (long long)run->k)
               : FW_OK;
}
