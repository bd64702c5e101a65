#include "runtime/blas.h"

#include <pthread.h>
#include <stdlib.h>

#include "jit/library.h"

typedef void fortran_gemm(const char *, const char *, const int *, const int *, const int *,
                          const void *alpha, const void *a, const int *, const void *b, const int *,
                          const void *beta, void *c, const int *, size_t, size_t);

static struct {
    fortran_gemm *single, *twofold;
    bool is_open;
} blas;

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

fw_status fw_open_blas(void) {
    pthread_mutex_lock(&lock);
    fw_status status = open_for_cpu();
    pthread_mutex_unlock(&lock);
    return status;
}

fw_status fw_multiply_on_cpu(const fw_gemm_run *run) {
    static const float singles[] = {1, 0};
    static const double doubles[] = {1, 0};
    const int64_t sizes[] = {run->m, run->k, run->n, run->left.pitch, run->right.pitch};
    for (int i = 0; i < FW_COUNT(sizes); i++)
        if (sizes[i] > INT32_MAX)
            return fw_fail(FW_INVALID, "BLAS takes no matrix with a side of 2^31 or more");
    const int m = (int)run->m, k = (int)run->k, n = (int)run->n;
    const int left_pitch = (int)run->left.pitch, right_pitch = (int)run->right.pitch;
    const bool is_double = run->call->dtype == FW_F64;
    const int bytes = fw_dtypes[run->call->dtype].bytes;
    const char *one = is_double ? (const char *)doubles : (const char *)singles,
               *zero = one + bytes;
    for (int64_t i = 0; i < run->count; i++)
        (is_double ? blas.twofold : blas.single)(
            run->call->right.is_transposed ? "T" : "N", run->call->left.is_transposed ? "T" : "N",
            &n, &m, &k, one, run->right.first + i * run->right.stride * bytes, &right_pitch,
            run->left.first + i * run->left.stride * bytes, &left_pitch, zero,
            run->result.first + i * run->result.stride * bytes, &n, 1, 1);
    return FW_OK;
}
