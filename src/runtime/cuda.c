#include "runtime/cuda.h"

#include <pthread.h>

#include "jit/library.h"
#include "runtime/cuda_graph.h"
#include "vendor/nvidia.h"

static struct { FW_DRIVER_FUNCTIONS(FW_AS_FIELD) } driver;

fw_status fw_cuda_check(int result, const char *action) {
    if (!result)
        return FW_OK;
    const char *text = NULL;
    driver.cuGetErrorString(result, &text);
    return fw_fail(FW_RUN_FAILED, "CUDA failed to %s: %s", action, text ? text : "unknown error");
}

static bool open_driver(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static bool opened;
    const char *const names[] = {"libcuda.so.1"};
#define SYMBOL(result, name, parameters) {#name, &driver.name},
    const fw_symbol symbols[] = {FW_DRIVER_FUNCTIONS(SYMBOL)};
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
    int device = 0, major = 0, minor = 0, result = driver.cuInit(0);
    *target = (fw_target){.is_gpu = true};
    if (!result)
        result = driver.cuDeviceGet(&device, ordinal);
    if (!result)
        result = driver.cuDevicePrimaryCtxRetain(context, device);
    if (fw_cuda_check(result, "open the GPU") != FW_OK)
        return FW_UNAVAILABLE;
    driver.cuDeviceGetAttribute(&major, FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
    driver.cuDeviceGetAttribute(&minor, FW_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
    driver.cuDeviceGetAttribute(&target->multiprocessors,
                                FW_CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    driver.cuDeviceGetAttribute(&target->threads_per_multiprocessor,
                                FW_CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, device);
    const int imposed = fw_imposed_architecture();
    target->architecture = (int)fw_min(10 * major + minor, imposed > 0 ? imposed : INT32_MAX);
    return FW_OK;
}

fw_status fw_cuda_enter(void *context, bool *entered) {
    void *current = NULL;
    driver.cuCtxGetCurrent(&current);
    fw_status status = current == context
                           ? FW_OK
                           : fw_cuda_check(driver.cuCtxPushCurrent_v2(context), "select the GPU");
    *entered = current != context && status == FW_OK;
    return status;
}

void fw_cuda_leave(void) {
    void *context;
    driver.cuCtxPopCurrent_v2(&context);
}

fw_status fw_cuda_load(const void *cubin, void **module) {
    return fw_cuda_check(driver.cuModuleLoadData(module, cubin), "load a kernel");
}

fw_status fw_cuda_find(void *module, fw_launch *launch) {
    int result = driver.cuModuleGetFunction(&launch->function, module, launch->entry);
    if (!result && launch->shared_bytes)
        result = driver.cuFuncSetAttribute(launch->function,
                                           FW_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                           launch->shared_bytes);
    if (!result && launch->cluster[0] > FW_LARGEST_PORTABLE_CLUSTER)
        result = driver.cuFuncSetAttribute(
            launch->function, FW_CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    return fw_cuda_check(result, "load a kernel");
}

fw_status fw_cuda_launch(const fw_launch *launch, fw_sizes sizes, void *stream, void **parameters) {
    const int64_t blocks = fw_count_at(&launch->blocks, sizes);
    if (blocks > INT32_MAX)
        return fw_fail(FW_INVALID, "a kernel would need more than 2^31 blocks");
    fw_launch_attribute attributes[2];
    unsigned count = 0;
    if (launch->cluster[0])
        attributes[count++] =
            (fw_launch_attribute){FW_CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                  {(unsigned)launch->cluster[0], (unsigned)launch->cluster[1], 1}};
    /* An older driver cannot put such a launch in a graph, which the caller may be capturing. */
    if (launch->awaits && fw_cuda_has_graphs())
        attributes[count++] =
            (fw_launch_attribute){FW_CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    const fw_launch_config config = {.grid = {(unsigned)blocks, (unsigned)launch->splits, 1},
                                     .block = {(unsigned)launch->threads, 1, 1},
                                     .shared_bytes = (unsigned)launch->shared_bytes,
                                     .stream = stream,
                                     .attributes = attributes,
                                     .attribute_count = count};
    return fw_cuda_check(driver.cuLaunchKernelEx(&config, launch->function, parameters, NULL),
                         "launch a kernel");
}

fw_status fw_cuda_encode_map(const fw_tensor_map *map, void *buffer, fw_sizes sizes,
                             fw_encoded_map *encoded) {
    const int bytes = fw_dtypes[map->dtype].bytes;
    unsigned long long extents[FW_MOST_MAP_AXES], strides[FW_MOST_MAP_AXES];
    unsigned box[FW_MOST_MAP_AXES] = {0}, steps[FW_MOST_MAP_AXES];
    for (int axis = 0; axis < map->rank; axis++) {
        extents[axis] = (unsigned long long)fw_size_at(map->extents[axis], sizes);
        strides[axis] =
            axis ? (unsigned long long)(fw_size_at(map->strides[axis - 1], sizes) * bytes) : 0;
        box[axis] = (unsigned)fw_box_extent(map, axis);
        steps[axis] = 1;
    }
    const int type = map->rounds            ? FW_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                     : map->dtype == FW_F32 ? FW_CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                                            : FW_CU_TENSOR_MAP_DATA_TYPE_UINT16;
    void *start = (char *)buffer + fw_size_at(map->offset, sizes) * bytes;
    const int swizzle = FW_CU_TENSOR_MAP_SWIZZLE_128B,
              promotion = FW_CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    int lower[FW_SPACE] = {0}, upper[FW_SPACE] = {0};
    for (int axis = 0; map->windows->size && axis < map->rank - 2; axis++) {
        lower[axis] = -map->windows[axis].padding;
        upper[axis] = fw_upper_corner(map->windows[axis]);
        steps[axis + 1] = (unsigned)map->windows[axis].stride;
    }
    return fw_cuda_check(
        map->windows->size
            ? driver.cuTensorMapEncodeIm2col(encoded, type, (unsigned)map->rank, start, extents,
                                             strides + 1, lower, upper, box[0], box[1], steps, 0,
                                             swizzle, promotion, 0)
            : driver.cuTensorMapEncodeTiled(encoded, type, (unsigned)map->rank, start, extents,
                                            strides + 1, box, steps, 0, swizzle, promotion, 0),
        "describe a matrix");
}

bool fw_cuda_is_capturing(void *stream) {
    int status = 0;
    return driver.cuStreamIsCapturing(stream, &status) == 0 && status != 0;
}

fw_status fw_cuda_allocate(size_t bytes, void **memory) {
    return fw_cuda_check(driver.cuMemAlloc_v2(memory, bytes), "allocate") == FW_OK
               ? FW_OK
               : FW_OUT_OF_MEMORY;
}

void fw_cuda_free(void *memory) {
    driver.cuMemFree_v2(memory);
}

fw_status fw_cuda_upload(void *device, const void *host, size_t bytes, void *stream) {
    return fw_cuda_check(driver.cuMemcpyHtoDAsync_v2(device, host, bytes, stream),
                         "copy to the GPU");
}

fw_status fw_cuda_download(void *host, const void *device, size_t bytes, void *stream) {
    int result = bytes ? driver.cuMemcpyDtoHAsync_v2(host, device, bytes, stream) : 0;
    return fw_cuda_check(result ? result : driver.cuStreamSynchronize(stream), "run a kernel");
}
