/* Fusewright: compile a graph of tensor ops to fused kernels, and run them.
 *
 * Every function may be called from any thread. None prints, exits or aborts: a failure returns a
 * status, and fw_last_error() says why. */
#ifndef FUSEWRIGHT_H
#define FUSEWRIGHT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FW_API __attribute__((visibility("default")))

typedef enum fw_status {
    FW_OK = 0,
    FW_INVALID,       /* a malformed graph or argument, or a limit exceeded */
    FW_OUT_OF_MEMORY, /* on the host */
    FW_UNAVAILABLE,   /* no C compiler, NVRTC, driver or GPU */
    FW_COMPILE_FAILED,
    FW_RUN_FAILED,
    FW_OUT_OF_RANGE /* an index in the data, on a CPU; on a GPU it fails an assertion */
} fw_status;

enum { FW_DEVICE_CPU = 1, FW_DEVICE_CUDA = 2 };

/* Laid out as DLPack's DLTensor, with the same codes. */
typedef struct fw_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL means row-major */
    uint64_t byte_offset;
} fw_tensor;

typedef struct fw_graph fw_graph;
typedef struct fw_plan fw_plan;

/* The message of this thread's latest failure. */
FW_API const char *fw_last_error(void);

/* Reads and verifies the text form (docs/graph.md). */
FW_API fw_status fw_graph_parse(const char *text, size_t length, fw_graph **graph);
FW_API void fw_graph_destroy(fw_graph *graph);

/* Compiles for a device, tuned for `batch`, which a graph with no batch axis ignores. The plan does
 * not refer to the graph. Random draws and external nodes need the Python host and are refused. */
FW_API fw_status fw_plan_compile(const fw_graph *graph, int device_type, int device_id,
                                 int64_t batch, fw_plan **plan);
FW_API void fw_plan_destroy(fw_plan *plan);

/* The bytes of scratch memory that a run at `batch` needs. */
FW_API size_t fw_plan_workspace_size(const fw_plan *plan, int64_t batch);

/* Runs the plan with no allocation and, on a GPU, no synchronisation. `tensors` holds the inputs
 * and then the outputs, each row-major and as aligned as the graph states (16 bytes for outputs and
 * the workspace). `stream` is a CUstream, ignored on a CPU. */
FW_API fw_status fw_plan_run(const fw_plan *plan, int64_t batch, const fw_tensor *tensors,
                             size_t tensor_count, void *workspace, void *stream);

#ifdef __cplusplus
}
#endif
#endif
