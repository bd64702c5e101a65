/* oneDNN, opened at run time, for a CPU's float32 products and convolutions. */
#ifndef FW_RUNTIME_ONEDNN_H
#define FW_RUNTIME_ONEDNN_H

#include "base/error.h"
#include "runtime/blas.h"
#include "vendor/onednn.h"

/* Whether it is installed, and no other library has been chosen. This comes before the rest. */
bool fw_has_onednn(void);

fw_status fw_multiply_by_onednn(const fw_gemm_run *run);

typedef struct fw_onednn_array {
    int64_t rank, extents[DNNL_MOST_AXES], strides[DNNL_MOST_AXES];
} fw_onednn_array;

/* A convolution in oneDNN's terms. Equal ones have equal bytes. */
typedef struct fw_onednn_problem {
    fw_onednn_array input, weights, result;
    int64_t strides[DNNL_MOST_AXES], gaps[DNNL_MOST_AXES]; /* a gap is a dilation less 1 */
    int64_t before[DNNL_MOST_AXES], after[DNNL_MOST_AXES]; /* padding */
    int64_t is_transposed;
} fw_onednn_problem;

/* Copies of constant weights, in the layouts that oneDNN has asked for. Any thread may add one. */
typedef _Atomic(struct fw_packed_copy *) fw_packed_weights;

/* What oneDNN needs to run one problem. One thread at a time may use it. */
typedef struct fw_primitive fw_primitive;

/* If the weights never change, they are `constant`, and their copy is found or put in `packed`.
 * With NULL there, each run makes its own. */
fw_status fw_primitive_create(const fw_onednn_problem *problem, const void *constant,
                              fw_packed_weights *packed, fw_primitive **made);
bool fw_primitive_solves(const fw_primitive *primitive, const fw_onednn_problem *problem);
fw_status fw_primitive_run(fw_primitive *primitive, const void *input, const void *weights,
                           void *result);
/* It takes NULL too. */
void fw_primitive_destroy(fw_primitive *primitive);
void fw_free_packed_weights(fw_packed_weights *packed);

#endif
