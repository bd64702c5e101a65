/* A plan: a graph's steps, compiled for one device and a range of each run-time size. */
#ifndef FW_RUNTIME_PLAN_H
#define FW_RUNTIME_PLAN_H

#include "jit/files.h"
#include "passes/passes.h"

/* The most 8-byte words that a kernel's arguments may take. */
enum { FW_MAX_ARGUMENTS = 500, FW_NO_SCRATCH = -1 };

typedef struct fw_plan_step {
    fw_step_kind kind;
    fw_ints buffers;  /* a kernel's arguments, or an external step's operands */
    fw_ints results;  /* the buffers that it writes */
    int scratch;      /* a buffer in the workspace, or FW_NO_SCRATCH */
    fw_ints draws;    /* that a kernel uses, or that a seed step seeds */
    fw_ints expired;  /* the host's buffers that no later step uses */
    fw_callee callee; /* an external step's */
    /* The host's number for it. Its own ops come first, and then the libraries that it calls. */
    int external;
    fw_library_call *library; /* unless it is one of the host's own ops */

    fw_kernel kernel; /* it has no launches if there is nothing to do */
    fw_ints origins;
    /* In a plan for inspection: the compiler's notes, and what it made. */
    const char *notes;
    fw_bytes code;
} fw_plan_step;

static inline bool fw_convolves(const fw_plan_step *step) {
    return step->library && step->library->product.op == FW_CONVOLUTION;
}

typedef struct fw_plan_draw {
    fw_size elements;
    int64_t per_block; /* elements that one count of the stream's counter serves */
} fw_plan_draw;

static inline uint64_t fw_draw_blocks(const fw_plan_draw *draw, fw_sizes sizes) {
    return (uint64_t)fw_ceil_divide(fw_size_at(draw->elements, sizes), draw->per_block);
}

typedef struct fw_plan {
    fw_arena arena;
    fw_target target;
    int device;
    void *context; /* CUDA's */
    int symbol_count;
    fw_ranges ranges;
    fw_conditions conditions; /* it serves only the sizes at which none is negative */
    fw_alignment alignment;
    FW_LIST(fw_plan_step) steps;
    FW_LIST(fw_plan_draw) draws;
    fw_memory memory;
    int input_count;
    fw_ints outputs;    /* buffers */
    int compiled_count; /* kernels that were in no cache */
} fw_plan;

void fw_plan_destroy(fw_plan *plan);
/* Opens the libraries that the plan calls from C. This comes before a run. */
fw_status fw_open_libraries(const fw_plan *plan);
/* One bit for each that is a multiple of FW_ALIGNED_SIZE. */
unsigned fw_aligned_among(fw_sizes sizes);
bool fw_plan_serves(const fw_plan *plan, fw_sizes sizes);

/* What a run asks of its caller. A callback that returns false ends the run with FW_RUN_FAILED. */
typedef struct fw_host {
    /* The address of a buffer outside the workspace. A hosted one is allocated when first asked
     * for. */
    bool (*address)(struct fw_host *host, int buffer, void **data);
    void (*release)(struct fw_host *host, int buffer);
    bool (*run_external)(struct fw_host *host, const fw_plan_step *step);
    /* Sets aside `blocks` counts of a random stream. */
    bool (*reserve)(struct fw_host *host, uint64_t blocks, bool capturing, fw_stream *stream);
    /* Optional. Between these two, the run may block, and calls nothing else of the host's. */
    void (*before_launch)(struct fw_host *host, const char *kernel_name);
    void (*after_launch)(struct fw_host *host);
    /* For a replay. Between these two, the host gives its own steps to `stream`, and takes their
     * memory from where nothing but replays on this run's stream will use it. The first may
     * decline. The second returns false if the capture met an error that must end the run. */
    bool (*begin_capture)(struct fw_host *host, void **stream);
    bool (*end_capture)(struct fw_host *host);

    fw_sizes sizes;
    void *workspace, *stream;
    int threads;                            /* for CPU kernels */
    const struct fw_primitives *primitives; /* on a CPU, if C calls oneDNN */
    fw_stream *streams;                     /* room for one for each of the plan's draws */
} fw_host;

/* How many of the offered threads should share so many simple ops. */
int fw_cpu_threads(double ops, int offered);

fw_status fw_plan_execute(const fw_plan *plan, fw_host *host);

#endif
