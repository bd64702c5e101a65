#include "runtime/device.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/cuda.h"

enum { MOST_THREADS = 1024 };

fw_status fw_device_open(int type, int id, fw_device *device) {
    *device = (fw_device){.type = type, .id = type == FW_DEVICE_CUDA ? id : 0};
    if (type == FW_DEVICE_CUDA)
        return fw_cuda_open(id, &device->target, &device->context);
    return type == FW_DEVICE_CPU
               ? FW_OK
               : fw_fail(FW_INVALID, "device type %d is neither CPU nor CUDA", type);
}

static fw_status allocate_on_gpu(size_t bytes, const void *initial, void **memory) {
    fw_status status = fw_cuda_allocate(bytes ? bytes : 1, memory);
    if (status == FW_OK && initial && bytes)
        status = fw_cuda_upload(*memory, initial, bytes, NULL);
    /* The copy must be there for a stream that does not wait for the default one. */
    return status == FW_OK && initial ? fw_cuda_download(NULL, NULL, 0, NULL) : status;
}

fw_status fw_device_allocate(const fw_device *device, size_t bytes, const void *initial,
                             void **memory) {
    *memory = NULL;
    if (!device->context) {
        *memory = aligned_alloc(FW_LINE_BYTES, (bytes / FW_LINE_BYTES + 1) * FW_LINE_BYTES);
        if (*memory && initial)
            memcpy(*memory, initial, bytes);
        return *memory ? FW_OK
                       : fw_fail(FW_OUT_OF_MEMORY, "out of memory: %zu bytes are needed", bytes);
    }
    bool entered = false;
    fw_status status = fw_cuda_enter(device->context, &entered);
    if (status == FW_OK)
        status = allocate_on_gpu(bytes, initial, memory);
    if (status != FW_OK && *memory) {
        fw_cuda_free(*memory);
        *memory = NULL;
    }
    if (entered)
        fw_cuda_leave();
    return status;
}

void fw_device_free(const fw_device *device, void *memory) {
    bool entered = false;
    if (!device->context)
        free(memory);
    else if (memory && fw_cuda_enter(device->context, &entered) == FW_OK)
        fw_cuda_free(memory);
    if (entered)
        fw_cuda_leave();
}

fw_status fw_device_read(const fw_device *device, void *host, const void *memory, size_t bytes) {
    if (!device->context) {
        if (bytes)
            memcpy(host, memory, bytes);
        return FW_OK;
    }
    bool entered = false;
    fw_status status = fw_cuda_enter(device->context, &entered);
    if (status == FW_OK)
        status = fw_cuda_download(host, memory, bytes, NULL);
    if (entered)
        fw_cuda_leave();
    return status;
}

int fw_usable_threads(void) {
    const char *chosen = getenv("OMP_NUM_THREADS");
    long threads = chosen ? strtol(chosen, NULL, 10) : 0;
    cpu_set_t usable;
    if (threads < 1 && sched_getaffinity(0, sizeof usable, &usable) == 0)
        threads = CPU_COUNT(&usable);
    return (int)fw_clamp(threads, 1, MOST_THREADS);
}
