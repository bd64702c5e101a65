/* What kernels are planned for: a CPU, or a GPU and its row in the table of devices. */
#ifndef FW_TARGET_TARGET_H
#define FW_TARGET_TARGET_H

#include <stdbool.h>
#include <stdint.h>

/* A source that starts with this is compiled for sm_90a, say, and not for sm_90. */
#define FW_FOR_ONE_ARCHITECTURE "/* For one architecture. */"

enum { FW_WARP = 32 };

typedef struct fw_target {
    bool is_gpu;
    int architecture; /* 90 for sm_90 */
    int multiprocessors, threads_per_multiprocessor;
} fw_target;

/* What the cost models assume of one multiprocessor. */
typedef struct fw_gpu_rates {
    double clock, tensor_clock; /* in Hz; busy tensor cores draw the power that lowers it */
    double bandwidth;           /* its share of the memory's, in bytes a second */
    double launch_time;         /* of a kernel in a stream, in seconds */
} fw_gpu_rates;

typedef struct fw_gpu {
    fw_target typical;    /* the card that stands for the architecture where none is present */
    int64_t shared_bytes; /* of a multiprocessor */
    bool has_tf32, has_fast_tf32; /* on tensor cores; and faster there than float32 is elsewhere */
    bool is_hopper;               /* our kernels may use clusters, bulk copies and wgmma */
    const fw_gpu_rates *rates;
} fw_gpu;

extern const fw_gpu fw_gpus[];
extern const int fw_gpu_count;

/* A CPU gets a row with none of the features. */
const fw_gpu *fw_gpu_of(const fw_target *target);
/* Whether a kernel can start before the one ahead of it has ended, and wait for that itself. */
static inline bool fw_has_dependent_launch(const fw_target *target) {
    return target->architecture >= 90;
}
/* FUSEWRIGHT_ARCHITECTURE, or 0. A newer GPU is taken to have this one, and runs its PTX. */
int fw_imposed_architecture(void);
/* Of a GPU's memory, in bytes a second. */
double fw_bandwidth(const fw_target *target);
/* Of a kernel that moves so many bytes and does so many simple ops, in seconds. */
double fw_pass_time(const fw_target *target, double bytes, double ops);

/* A CPU's cost models count cycles of this length, whatever the machine, so that its results do
 * not depend on the machine. */
#define FW_CPU_CYCLE (1 / 3e9)

#endif
