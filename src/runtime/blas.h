/* cuBLASLt and a CPU's BLAS, opened at run time, for the matmuls that no kernel takes. Both are
 * column-major, so they are asked for the transposed product: right times left. */
#ifndef FW_RUNTIME_BLAS_H
#define FW_RUNTIME_BLAS_H

#include "passes/library_calls.h"

/* fw_matrices at one set of sizes. Sizes are in elements. */
typedef struct fw_stack {
    char *first;
    int64_t stride, pitch;
} fw_stack;

/* An fw_gemm_call at one set of sizes. */
typedef struct fw_gemm_run {
    const fw_gemm_call *call;
    int64_t count, m, k, n;
    fw_stack left, right, addend, result;
} fw_gemm_run;

/* blas.c */

fw_status fw_open_blas(fw_dtype dtype);
fw_status fw_multiply_on_cpu(const fw_gemm_run *run);

/* cublas.c. `gpu` is a device number, whose context is current. */

fw_status fw_open_cublas(int gpu);
fw_status fw_multiply_on_gpu(const fw_gemm_run *run, int gpu, void *scratch, void *stream);

#endif
