/* One piece of a plan as a CUDA graph. The GPU's context is current. */
#ifndef FW_RUNTIME_RECORDING_H
#define FW_RUNTIME_RECORDING_H

#include "runtime/cuda_graph.h"
#include "runtime/pieces.h"

/* One of our kernels in the graph. */
typedef struct fw_recorded_kernel {
    const fw_plan_step *step;
    void **addresses;  /* of its buffers, as the graph has them */
    void **nodes;      /* one for each launch */
    bool takes_values; /* random streams or inputs by value, which are new at each run */
} fw_recorded_kernel;

typedef struct fw_recording {
    fw_cuda_graph graph;
    FW_LIST(fw_recorded_kernel) kernels;
} fw_recording;

/* Captures the piece's steps, but for its seeds, on `host->stream`. Nothing runs. On a failure,
 * `failed_step` is the step at fault, or -1. */
fw_status fw_record(fw_arena *arena, const fw_plan *plan, const fw_pieces *pieces,
                    const fw_piece *piece, fw_host *host, fw_recording *recording,
                    int *failed_step);

/* `addresses` has those of the plan's inputs and of the piece's outer buffers, by their numbers. */
fw_status fw_launch_recording(const fw_plan *plan, const fw_pieces *pieces, fw_recording *recording,
                              fw_host *host, void *const *addresses);

#endif
