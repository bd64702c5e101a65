#include "runtime/blas.h"

#include <pthread.h>
#include <stdlib.h>

#include "jit/library.h"
#include "runtime/onednn.h"

typedef void fortran_gemm(const char *, const char *, const int *, const int *, const int *,
                          const void *alpha, const void *a, const int *, const void *b, const int *,
                          const void *beta, void *c, const int *, size_t, size_t);

static struct {
    fortran_gemm *single, *twofold;
    bool has_blas;
} blas;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* oneDNN comes first. It shares our kernels' threads, and chooses its code by the processor's
 * features, where an OpenBLAS that is older than the processor takes its slowest. */
static fw_status open_for_cpu(fw_dtype dtype) {
    const char *const chosen = getenv("FUSEWRIGHT_BLAS");
    /* Not libblas.so.3, which may be the reference BLAS, and tens of times slower. */
    const char *const usual[] = {"libopenblas.so.0", "libmkl_rt.so", "libmkl_rt.so.2",
                                 "libblis.so.4"};
    const fw_symbol symbols[] = {{"sgemm_", &blas.single}, {"dgemm_", &blas.twofold}};
    const bool is_chosen = chosen && *chosen;
    if (fw_has_onednn() && dtype == FW_F32)
        return FW_OK;
    blas.has_blas = blas.has_blas || fw_open_library(is_chosen ? &chosen : usual,
                                                     is_chosen ? 1 : FW_COUNT(usual), symbols, 2);
    return blas.has_blas ? FW_OK
                         : fw_fail(FW_UNAVAILABLE,
                                   "a matrix product needs BLAS: install %s, or name a library in "
                                   "FUSEWRIGHT_BLAS",
                                   dtype == FW_F32 ? "oneDNN (libdnnl) or OpenBLAS" : "OpenBLAS");
}

fw_status fw_open_blas(fw_dtype dtype) {
    pthread_mutex_lock(&lock);
    fw_status status = open_for_cpu(dtype);
    pthread_mutex_unlock(&lock);
    return status;
}

fw_status fw_multiply_on_cpu(const fw_gemm_run *run) {
    if (fw_has_onednn() && run->call->dtype == FW_F32)
        return fw_multiply_by_onednn(run);
    static const float singles[] = {1, 0};
    static const double doubles[] = {1, 0};
    const int64_t sizes[] = {run->m,          run->k,           run->n,
                             run->left.pitch, run->right.pitch, run->result.pitch};
    for (int i = 0; i < FW_COUNT(sizes); i++)
        if (sizes[i] > INT32_MAX)
            return fw_fail(FW_INVALID, "BLAS takes no matrix with a side of 2^31 or more");
    const int m = (int)run->m, k = (int)run->k, n = (int)run->n;
    const int left_pitch = (int)run->left.pitch, right_pitch = (int)run->right.pitch,
              pitch = (int)run->result.pitch;
    const bool is_double = run->call->dtype == FW_F64;
    const int bytes = fw_dtypes[run->call->dtype].bytes;
    const char *one = is_double ? (const char *)doubles : (const char *)singles,
               *zero = one + bytes;
    for (int64_t i = 0; i < run->count; i++)
        (is_double ? blas.twofold : blas.single)(
            run->call->right.is_transposed ? "T" : "N", run->call->left.is_transposed ? "T" : "N",
            &n, &m, &k, one, run->right.first + i * run->right.stride * bytes, &right_pitch,
            run->left.first + i * run->left.stride * bytes, &left_pitch, zero,
            run->result.first + i * run->result.stride * bytes, &pitch, 1, 1);
    return FW_OK;
}
