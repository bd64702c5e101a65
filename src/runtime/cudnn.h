/* Convolutions by cuDNN, opened at run time. The GPU's context is current. */
#ifndef FW_RUNTIME_CUDNN_H
#define FW_RUNTIME_CUDNN_H

#include "passes/library_calls.h"

/* The scratch memory that cuDNN's first choice takes at these sizes, or -1 if it has none. */
int64_t fw_cudnn_scratch(const fw_library_call *call, fw_sizes sizes, int gpu);

typedef struct fw_convolution_run {
    const fw_library_call *call;
    fw_sizes sizes;
    void *buffers[3]; /* the input's, the weights' and the result's */
    char *scratch;
} fw_convolution_run;

/* Takes cuDNN's first choice that the call has the scratch memory for. */
fw_status fw_convolve_on_gpu(const fw_convolution_run *run, int gpu, void *stream);

#endif
