/* The CUDA driver, opened at run time. */
#ifndef FW_RUNTIME_CUDA_H
#define FW_RUNTIME_CUDA_H

#include "abi.h"
#include "skeletons/kernel.h"
#include "target/target.h"

/* Describes a GPU, and gives its primary context, which is the one that PyTorch uses. */
fw_status fw_cuda_open(int ordinal, fw_target *target, void **context);

/* Turns the driver's result into a status. The action follows "CUDA failed to". */
fw_status fw_cuda_check(int result, const char *action);

/* Makes the context current if it is not. `entered` says whether fw_cuda_leave is due. */
fw_status fw_cuda_enter(void *context, bool *entered);
void fw_cuda_leave(void);

fw_status fw_cuda_load(const void *cubin, void **module);
/* Gives a launch its function. */
fw_status fw_cuda_find(void *module, fw_launch *launch);
fw_status fw_cuda_launch(const fw_launch *launch, fw_sizes sizes, void *stream, void **parameters);
fw_status fw_cuda_encode_map(const fw_tensor_map *map, void *buffer, fw_sizes sizes,
                             fw_encoded_map *encoded);
bool fw_cuda_is_capturing(void *stream);

fw_status fw_cuda_allocate(size_t bytes, void **memory);
void fw_cuda_free(void *memory);

/* The host's memory must not be pinned: it is then free again when this returns. */
fw_status fw_cuda_upload(void *device, const void *host, size_t bytes, void *stream);
/* Waits for the stream, even with no bytes to copy. */
fw_status fw_cuda_download(void *host, const void *device, size_t bytes, void *stream);

#endif
