/* BLAS is column-major, so it is asked for the transposed product: right times left. */
#include "runtime/blas.h"

#include <pthread.h>
#include <stdlib.h>

#include "jit/library.h"
#include "vendor/nvidia.h"

enum { MOST_GPUS = 64 };

typedef void fortran_gemm(const char *, const char *, const int *, const int *, const int *,
                          const void *alpha, const void *a, const int *, const void *b, const int *,
                          const void *beta, void *c, const int *, size_t, size_t);

static struct {
    fortran_gemm *single, *twofold;
    bool is_open;
} blas;

static struct {
    FW_CUBLAS_FUNCTIONS(FW_AS_FIELD)
    bool is_open;
    void *handles[MOST_GPUS];
} cublas;

/* It also keeps a handle's stream for one caller at a time. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static fw_status open_for_cpu(void) {
    const char *const chosen = getenv("FUSEWRIGHT_BLAS");
    const char *const usual[] = {"libopenblas.so.0", "libmkl_rt.so", "libmkl_rt.so.2",
                                 "libblis.so.4", "libblas.so.3"};
    const fw_symbol symbols[] = {{"sgemm_", &blas.single}, {"dgemm_", &blas.twofold}};
    const bool is_chosen = chosen && *chosen;
    blas.is_open = blas.is_open || fw_open_library(is_chosen ? &chosen : usual,
                                                   is_chosen ? 1 : FW_COUNT(usual), symbols, 2);
    return blas.is_open ? FW_OK
                        : fw_fail(FW_UNAVAILABLE, "a matrix product needs BLAS: install OpenBLAS, "
                                                  "or name a library in FUSEWRIGHT_BLAS");
}

static fw_status open_for_gpu(int gpu) {
    const char *const names[] = {"libcublas.so.13", "libcublas.so.12",
                                 "/usr/local/cuda/lib64/libcublas.so"};
#define SYMBOL(result, name, parameters) {#name, &cublas.name},
    const fw_symbol symbols[] = {FW_CUBLAS_FUNCTIONS(SYMBOL)};
    cublas.is_open =
        cublas.is_open || fw_open_library(names, FW_COUNT(names), symbols, FW_COUNT(symbols));
    if (!cublas.is_open)
        return fw_fail(FW_UNAVAILABLE, "a matrix product needs cuBLAS (libcublas.so.13 or 12)");
    if (gpu >= MOST_GPUS ||
        (!cublas.handles[gpu] &&
         (cublas.cublasCreate_v2(&cublas.handles[gpu]) ||
          cublas.cublasSetMathMode(cublas.handles[gpu],
                                   FW_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))))
        return fw_fail(FW_UNAVAILABLE, "cuBLAS failed to start on GPU %d", gpu);
    return FW_OK;
}

fw_status fw_open_blas(int gpu) {
    pthread_mutex_lock(&lock);
    fw_status status = gpu < 0 ? open_for_cpu() : open_for_gpu(gpu);
    pthread_mutex_unlock(&lock);
    return status;
}

typedef struct stack {
    char *first;
    int64_t stride;
    int pitch;
} stack;

typedef struct call {
    int count, m, k, n;
    stack left, right, result;
    const void *one, *zero;
} call;

static int narrowed(fw_size size, int64_t batch, bool *fits) {
    *fits &= fw_size_at(size, batch) <= INT32_MAX;
    return (int)fw_size_at(size, batch);
}

static stack stack_of(void *buffer, const fw_matrices *laid, int bytes, int64_t batch, bool *fits) {
    return (stack){(char *)buffer + fw_size_at(laid->offset, batch) * bytes,
                   fw_size_at(laid->stride, batch), narrowed(laid->pitch, batch, fits)};
}

static void multiply_on_cpu(const fw_gemm_call *product, const call *in) {
    int bytes = fw_dtypes[product->dtype].bytes;
    for (int64_t i = 0; i < in->count; i++)
        (product->dtype == FW_F64 ? blas.twofold : blas.single)(
            product->right.is_transposed ? "T" : "N", product->left.is_transposed ? "T" : "N",
            &in->n, &in->m, &in->k, in->one, in->right.first + i * in->right.stride * bytes,
            &in->right.pitch, in->left.first + i * in->left.stride * bytes, &in->left.pitch,
            in->zero, in->result.first + i * in->result.stride * bytes, &in->result.pitch, 1, 1);
}

static fw_status multiply_on_gpu(const fw_gemm_call *product, const call *in, int gpu,
                                 void *stream) {
    const int types[FW_DTYPE_COUNT] = {[FW_F16] = FW_CUDA_R_16F,
                                       [FW_BF16] = FW_CUDA_R_16BF,
                                       [FW_F32] = FW_CUDA_R_32F,
                                       [FW_F64] = FW_CUDA_R_64F};
    const int type = types[product->dtype];
    pthread_mutex_lock(&lock);
    int result = cublas.cublasSetStream_v2(cublas.handles[gpu], stream);
    if (!result)
        result = cublas.cublasGemmStridedBatchedEx(
            cublas.handles[gpu], product->right.is_transposed, product->left.is_transposed, in->n,
            in->m, in->k, in->one, in->right.first, type, in->right.pitch, in->right.stride,
            in->left.first, type, in->left.pitch, in->left.stride, in->zero, in->result.first, type,
            in->result.pitch, in->result.stride, in->count,
            type == FW_CUDA_R_64F ? FW_CUBLAS_COMPUTE_64F : FW_CUBLAS_COMPUTE_32F,
            FW_CUBLAS_GEMM_DEFAULT);
    pthread_mutex_unlock(&lock);
    return result ? fw_fail(FW_RUN_FAILED, "cuBLAS failed with status %d", result) : FW_OK;
}

fw_status fw_multiply(const fw_gemm_call *product, int64_t batch, void *const buffers[3], int gpu,
                      void *stream) {
    static const float singles[] = {1, 0};
    static const double doubles[] = {1, 0};
    const int bytes = fw_dtypes[product->dtype].bytes;
    bool fits = true;
    call in = {.one = singles, .zero = singles + 1};
    in.count = narrowed(product->count, batch, &fits);
    in.m = narrowed(product->m, batch, &fits);
    in.k = narrowed(product->k, batch, &fits);
    in.n = narrowed(product->n, batch, &fits);
    in.left = stack_of(buffers[0], &product->left, bytes, batch, &fits);
    in.right = stack_of(buffers[1], &product->right, bytes, batch, &fits);
    in.result = (stack){buffers[2], (int64_t)in.m * in.n, in.n};
    if (product->dtype == FW_F64) {
        in.one = doubles;
        in.zero = doubles + 1;
    }
    if (!fits)
        return fw_fail(FW_INVALID, "BLAS takes no matrix with a side of 2^31 or more");
    if (gpu >= 0)
        return multiply_on_gpu(product, &in, gpu, stream);
    multiply_on_cpu(product, &in);
    return FW_OK;
}
