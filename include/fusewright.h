/* Fusewright: compile a graph of tensor ops to fused kernels, or load a saved plan, and run it.
 *
 * Errors. No function prints, exits or aborts. A failure returns a status, fw_last_error() says
 * why, and nothing is leaked.
 *
 * Ownership. A graph or a model is the caller's until its destroy function, which takes NULL too.
 * Nothing keeps a pointer that it was given.
 *
 * Threads. One thread at a time builds a graph. All else may be called from any threads at once,
 * each run with its own workspace; but runs of a model that updates its buffers, as a batch norm
 * does in training mode, must not overlap. */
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
    FW_INVALID,       /* a malformed graph, file or argument, or a limit exceeded */
    FW_OUT_OF_MEMORY, /* on the host or the GPU */
    FW_UNAVAILABLE,   /* no such file, C compiler, NVRTC, BLAS, driver or GPU */
    FW_COMPILE_FAILED,
    FW_RUN_FAILED,
    FW_OUT_OF_RANGE /* an index in the data, on a CPU; on a GPU it fails an assertion */
} fw_status;

/* The message of this thread's latest failure. */
FW_API const char *fw_last_error(void);

enum { FW_DEVICE_CPU = 1, FW_DEVICE_CUDA = 2 };
enum { FW_MAX_RANK = 8 };

typedef enum fw_dtype {
    FW_BOOL,
    FW_U8,
    FW_I8,
    FW_I16,
    FW_I32,
    FW_I64,
    FW_F16,
    FW_BF16,
    FW_F32,
    FW_F64
} fw_dtype;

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

/* Graphs ------------------------------------------------------------------------------------- */

typedef struct fw_graph fw_graph;

FW_API fw_status fw_graph_create(fw_graph **graph);
/* Reads and verifies the text form (docs/graph.md). */
FW_API fw_status fw_graph_parse(const char *text, size_t length, fw_graph **graph);
FW_API void fw_graph_destroy(fw_graph *graph);

/* A value in a graph. A step that fails gives FW_NO_ARRAY, as does every later one; fw_graph_output
 * and whatever compiles the graph then report the first failure. Negative axes count from the last.
 */
typedef int32_t fw_array;

/* In a shape, FW_BATCH is the batch size, and 3 * FW_BATCH three times that. */
enum { FW_NO_ARRAY = -1, FW_BATCH = -1, FW_ALL_AXES = FW_MAX_RANK };

FW_API fw_array fw_graph_input(fw_graph *graph, const char *name, fw_dtype dtype, int rank,
                               const int64_t *shape);
FW_API fw_array fw_graph_constant(fw_graph *graph, fw_dtype dtype, double value);
FW_API fw_array fw_graph_batch_size(fw_graph *graph, fw_dtype dtype);
/* "normal", or "uniform" in (0, 1]. */
FW_API fw_array fw_graph_draw(fw_graph *graph, const char *op, fw_dtype dtype, int rank,
                              const int64_t *shape);

/* Pointwise ops, such as "exp", "add" or "lt" (docs/c.md). Shapes broadcast, and dtypes agree. */
FW_API fw_array fw_graph_unary(fw_graph *graph, const char *op, fw_array x);
FW_API fw_array fw_graph_binary(fw_graph *graph, const char *op, fw_array x, fw_array y);
FW_API fw_array fw_graph_where(fw_graph *graph, fw_array condition, fw_array x, fw_array y);
FW_API fw_array fw_graph_cast(fw_graph *graph, fw_array x, fw_dtype dtype);
/* "sum", "prod", "amax", "amin", "argmax", "argmin" or "logsumexp". The axis stays, with one
 * element; FW_ALL_AXES gives rank 0. */
FW_API fw_array fw_graph_reduce(fw_graph *graph, const char *op, fw_array x, int axis);

FW_API fw_array fw_graph_reshape(fw_graph *graph, fw_array x, int rank, const int64_t *shape);
FW_API fw_array fw_graph_transpose(fw_graph *graph, fw_array x, int axis, int other_axis);
FW_API fw_array fw_graph_concatenate(fw_graph *graph, fw_array x, fw_array y, int axis);

/* x of any rank from 2 times a matrix, or a stack of matrices times another. */
FW_API fw_array fw_graph_matmul(fw_graph *graph, fw_array x, fw_array y);

/* PyTorch's arguments, for each axis of space. A stride, dilation or groups of 0 means 1. */
typedef struct fw_sliding {
    int32_t size[3]; /* of a pool's window */
    int32_t stride[3], padding[3], dilation[3], output_padding[3];
    int32_t groups, transposed;
} fw_sliding;

/* x is [batch, channels, space...], and the weights are laid out as PyTorch's. */
FW_API fw_array fw_graph_convolve(fw_graph *graph, fw_array x, fw_array weights,
                                  const fw_sliding *sliding);
/* "max_pool", "min_pool" or "sum_pool". */
FW_API fw_array fw_graph_pool(fw_graph *graph, const char *op, fw_array x,
                              const fw_sliding *sliding);

FW_API fw_status fw_graph_output(fw_graph *graph, const char *name, fw_array x);

/* Models ------------------------------------------------------------------------------------- */

/* A graph on one device, with its weights and the kernels for the sizes met so far. */
typedef struct fw_model fw_model;

FW_API fw_status fw_model_create(const fw_graph *graph, int device_type, int device_id,
                                 fw_model **model);
/* A saved plan holds executable code: load only one that you trust. */
FW_API fw_status fw_model_load(const char *path, int device_type, int device_id, fw_model **model);
/* Runs on a GPU must have finished. */
FW_API void fw_model_destroy(fw_model *model);

/* Ports are numbered: the inputs, and then the outputs. */
FW_API size_t fw_model_input_count(const fw_model *model);
FW_API size_t fw_model_output_count(const fw_model *model);
/* The batch sizes that it takes, both ends included. If no port depends on one, both are 1, and the
 * functions below ignore theirs. */
FW_API void fw_model_batches(const fw_model *model, int64_t *lowest, int64_t *highest);

typedef struct fw_port {
    const char *name; /* lives as long as the model */
    fw_dtype dtype;
    size_t bytes;
    int64_t shape[FW_MAX_RANK];
    fw_tensor tensor; /* ready but for its data; its shape points into this struct */
} fw_port;

FW_API fw_status fw_model_port(const fw_model *model, size_t number, int64_t batch, fw_port *port);

/* Finds or compiles the kernels for a batch size, and gives the bytes of scratch memory they need.
 */
FW_API fw_status fw_model_prepare(fw_model *model, int64_t batch, size_t *workspace_bytes);

/* A saved plan may have further run-time sizes, such as a length. The two functions above take them
 * as they were exported. For others, write each input's shape into its port, and call this with all
 * the ports. It fills them in, and does what fw_model_prepare does. */
FW_API fw_status fw_model_reshape(fw_model *model, fw_port *ports, size_t port_count,
                                  size_t *workspace_bytes);

/* Runs at prepared sizes. It allocates no memory for tensors, and on a GPU does not synchronise.
 * There, repeated runs of three kernels or more replay as a CUDA graph, unless `stream` is
 * capturing. There is a row-major tensor for each port, and no output overlaps another tensor. They
 * and the workspace are on the model's device, aligned to 16 bytes. `stream` is a CUstream, ignored
 * on a CPU. */
FW_API fw_status fw_model_run(fw_model *model, int64_t batch, const fw_tensor *tensors,
                              size_t tensor_count, void *workspace, void *stream);

/* Restarts the stream of random draws, whose seed is at first 0. It is not PyTorch's stream. */
FW_API void fw_model_seed(fw_model *model, uint64_t seed);

/* MCMC --------------------------------------------------------------------------------------- */

typedef struct fw_sampling {
    int32_t device_type, device_id;
    int64_t chains, warmup, draws;
    int64_t thin;     /* 0 means 1 */
    double step_size; /* 0 to adapt it, and the scale, during the warm-up */
    uint64_t seed;
} fw_sampling;

/* Runs chains on a log density, and waits for them. The graph's first input is one point, in f32 or
 * f64, and its first output the log density there. The method is Metropolis, or HMC if a second
 * output gives the gradient.
 *
 * All the arrays are on the host: `data`, one for each further input; `points`, [chains, point],
 * which go from the starts to the ends; and `draws`, [chains, draws, point]. `acceptance` gets the
 * mean probability, and may be NULL. */
FW_API fw_status fw_sample(const fw_graph *density, const fw_sampling *sampling,
                           const void *const *data, void *points, void *draws, double *acceptance);

#ifdef __cplusplus
}
#endif
#endif
