#include "runtime/cuda.h"

#include <pthread.h>

#include "jit/library.h"

enum {
    ATTRIBUTE_MULTIPROCESSORS = 16,
    ATTRIBUTE_THREADS_PER_MULTIPROCESSOR = 39,
    ATTRIBUTE_MAJOR = 75,
    ATTRIBUTE_MINOR = 76,
    FUNCTION_SHARED_BYTES = 8
};

static struct {
    int (*init)(unsigned flags);
    int (*device)(int *device, int ordinal);
    int (*attribute)(int *value, int attribute, int device);
    int (*retain_context)(void **context, int device);
    int (*current_context)(void **context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*load_module)(void **module, const void *image);
    int (*function)(void **function, void *module, const char *name);
    int (*set_attribute)(void *function, int attribute, int value);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                  void *stream, void **parameters, void **extra);
    int (*is_capturing)(void *stream, int *status);
    int (*allocate)(void **memory, size_t bytes);
    int (*release)(void *memory);
    int (*upload)(void *device, const void *host, size_t bytes, void *stream);
    int (*download)(void *host, const void *device, size_t bytes, void *stream);
    int (*synchronize)(void *stream);
    int (*describe)(int result, const char **text);
} driver;

static fw_status check(int result, const char *action) {
    if (!result)
        return FW_OK;
    const char *text = NULL;
    driver.describe(result, &text);
    return fw_fail(FW_RUN_FAILED, "CUDA failed to %s: %s", action, text ? text : "unknown error");
}

static bool open_driver(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool opened;
    const char *const names[] = {"libcuda.so.1"};
    const fw_symbol symbols[] = {{"cuInit", &driver.init},
                                 {"cuDeviceGet", &driver.device},
                                 {"cuDeviceGetAttribute", &driver.attribute},
                                 {"cuDevicePrimaryCtxRetain", &driver.retain_context},
                                 {"cuCtxGetCurrent", &driver.current_context},
                                 {"cuCtxPushCurrent_v2", &driver.push_context},
                                 {"cuCtxPopCurrent_v2", &driver.pop_context},
                                 {"cuModuleLoadData", &driver.load_module},
                                 {"cuModuleGetFunction", &driver.function},
                                 {"cuFuncSetAttribute", &driver.set_attribute},
                                 {"cuLaunchKernel", &driver.launch},
                                 {"cuStreamIsCapturing", &driver.is_capturing},
                                 {"cuMemAlloc_v2", &driver.allocate},
                                 {"cuMemFree_v2", &driver.release},
                                 {"cuMemcpyHtoDAsync_v2", &driver.upload},
                                 {"cuMemcpyDtoHAsync_v2", &driver.download},
                                 {"cuStreamSynchronize", &driver.synchronize},
                                 {"cuGetErrorString", &driver.describe}};
    pthread_mutex_lock(&lock);
    if (!opened)
        opened = fw_open_library(names, FW_COUNT(names), symbols, FW_COUNT(symbols));
    bool found = opened;
    pthread_mutex_unlock(&lock);
    return found;
}

fw_status fw_cuda_open(int ordinal, fw_target *target, void **context) {
    if (!open_driver())
        return fw_fail(FW_UNAVAILABLE, "the NVIDIA driver (libcuda.so.1) was not found");
    int device = 0, major = 0, minor = 0, result = driver.init(0);
    *target = (fw_target){.is_gpu = true};
    if (!result)
        result = driver.device(&device, ordinal);
    if (!result)
        result = driver.retain_context(context, device);
    if (check(result, "open the GPU") != FW_OK)
        return FW_UNAVAILABLE;
    driver.attribute(&major, ATTRIBUTE_MAJOR, device);
    driver.attribute(&minor, ATTRIBUTE_MINOR, device);
    driver.attribute(&target->multiprocessors, ATTRIBUTE_MULTIPROCESSORS, device);
    driver.attribute(&target->threads_per_multiprocessor, ATTRIBUTE_THREADS_PER_MULTIPROCESSOR,
                     device);
    target->architecture = 10 * major + minor;
    return FW_OK;
}

fw_status fw_cuda_enter(void *context, bool *entered) {
    void *current = NULL;
    driver.current_context(&current);
    fw_status status =
        current == context ? FW_OK : check(driver.push_context(context), "select the GPU");
    *entered = current != context && status == FW_OK;
    return status;
}

void fw_cuda_leave(void) {
    void *context;
    driver.pop_context(&context);
}

fw_status fw_cuda_load(const void *cubin, const fw_kernel *kernel, void **function) {
    void *module;
    int result = driver.load_module(&module, cubin);
    if (!result)
        result = driver.function(function, module, kernel->name);
    if (!result && kernel->shared_bytes)
        result = driver.set_attribute(*function, FUNCTION_SHARED_BYTES, kernel->shared_bytes);
    return check(result, "load a kernel");
}

fw_status fw_cuda_launch(void *function, const fw_kernel *kernel, int64_t blocks, int splits,
                         void *stream, void *arguments) {
    if (blocks > INT32_MAX)
        return fw_fail(FW_INVALID, "a kernel would need more than 2^31 blocks");
    return check(driver.launch(function, (unsigned)blocks, (unsigned)splits, 1,
                               (unsigned)kernel->block_threads, 1, 1,
                               (unsigned)kernel->shared_bytes, stream, &arguments, NULL),
                 "launch a kernel");
}

bool fw_cuda_is_capturing(void *stream) {
    int status = 0;
    return driver.is_capturing(stream, &status) == 0 && status != 0;
}

fw_status fw_cuda_allocate(size_t bytes, void **memory) {
    return check(driver.allocate(memory, bytes), "allocate") == FW_OK ? FW_OK : FW_OUT_OF_MEMORY;
}

void fw_cuda_free(void *memory) {
    driver.release(memory);
}

fw_status fw_cuda_upload(void *device, const void *host, size_t bytes, void *stream) {
    return check(driver.upload(device, host, bytes, stream), "copy to the GPU");
}

fw_status fw_cuda_download(void *host, const void *device, size_t bytes, void *stream) {
    int result = bytes ? driver.download(host, device, bytes, stream) : 0;
    return check(result ? result : driver.synchronize(stream), "run a kernel");
}
