/* The parts of a run, which plain launches and replays share. A GPU's context is current. */
#ifndef FW_RUNTIME_RUN_H
#define FW_RUNTIME_RUN_H

#include "runtime/plan.h"

/* What a kernel is launched with. The words are its buffers, its random streams and further sizes.
 */
typedef struct fw_packed {
    FW_LAUNCH_ARGUMENTS
    void *words[FW_MAX_ARGUMENTS];
    fw_encoded_map maps[FW_MOST_TENSOR_MAPS];
} fw_packed;

/* As the driver takes them. It reads only as many as the kernel has. */
#define FW_PARAMETERS(packed) ((void *[]){(packed), (packed)->maps})

fw_status fw_host_failed(void);
bool fw_find_buffer(const fw_plan *plan, fw_host *host, int buffer, void **data);
bool fw_find_buffers(const fw_plan *plan, fw_host *host, const fw_ints *buffers, void **addresses);

/* `addresses` are those of the step's buffers. */
fw_status fw_pack(const fw_plan *plan, const fw_plan_step *step, const fw_host *host,
                  void *const *addresses, fw_packed *packed);
/* Readies the arguments for the launch at this place in the kernel's run, and returns that launch.
 */
const fw_launch *fw_pack_launch(const fw_kernel *kernel, int64_t place, fw_packed *packed);

fw_status fw_run_step(const fw_plan *plan, const fw_plan_step *step, fw_host *host);
void fw_release_expired(const fw_plan_step *step, fw_host *host);

static inline bool fw_does_work(const fw_plan_step *step) {
    return step->kind == FW_STEP_EXTERNAL || step->kernel.launches.count;
}

static inline bool fw_is_hosted(const fw_plan_step *step) {
    return step->kind == FW_STEP_EXTERNAL && step->callee != FW_LIBRARY;
}

#endif
