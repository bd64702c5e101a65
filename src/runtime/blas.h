/* cuBLAS and a CPU's BLAS, opened at run time, for the products that no kernel takes. */
#ifndef FW_RUNTIME_BLAS_H
#define FW_RUNTIME_BLAS_H

#include "passes/library_calls.h"

/* `gpu` is a device number, whose context is current, or -1. This comes before fw_multiply. */
fw_status fw_open_blas(int gpu);

/* The buffers are the left operand, the right one and the result. */
fw_status fw_multiply(const fw_gemm_call *product, int64_t batch, void *const buffers[3], int gpu,
                      void *stream);

#endif
