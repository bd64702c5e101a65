#include "target/target.h"

#include <math.h>
#include <stdlib.h>

/* Measured on an H100 SXM. Other GPUs are taken to differ in their multiprocessors alone. */
static const fw_gpu_rates h100 = {
    .clock = 1.9e9, .tensor_clock = 1.7e9, .bandwidth = 2.7e12 / 132, .launch_time = 4e-6};

/* A T4, an A100, an H100 SXM, a B200 and an RTX 5090. */
const fw_gpu fw_gpus[] = {
    {{true, 75, 40, 1024}, 64 << 10, .rates = &h100},
    {{true, 80, 108, 2048}, 164 << 10, .has_tf32 = true, .has_fast_tf32 = true, .rates = &h100},
    {{true, 90, 132, 2048},
     228 << 10,
     .has_tf32 = true,
     .has_fast_tf32 = true,
     .is_hopper = true,
     .rates = &h100},
    {{true, 100, 148, 2048}, 228 << 10, .has_tf32 = true, .has_fast_tf32 = true, .rates = &h100},
    {{true, 120, 170, 1536}, 100 << 10, .has_tf32 = true, .rates = &h100}};

const int fw_gpu_count = sizeof fw_gpus / sizeof *fw_gpus;

/* An architecture with no row gets the most modest one of its age: the first, or the last. */
const fw_gpu *fw_gpu_of(const fw_target *target) {
    for (int i = 0; i < fw_gpu_count; i++)
        if (fw_gpus[i].typical.architecture == target->architecture)
            return &fw_gpus[i];
    return &fw_gpus[target->architecture < 80 ? 0 : fw_gpu_count - 1];
}

int fw_imposed_architecture(void) {
    const char *chosen = getenv("FUSEWRIGHT_ARCHITECTURE");
    return chosen ? (int)strtol(chosen, NULL, 10) : 0;
}

double fw_bandwidth(const fw_target *target) {
    return fw_gpu_of(target)->rates->bandwidth * target->multiprocessors;
}

double fw_pass_time(const fw_target *target, double bytes, double ops) {
    if (!target->is_gpu)
        return 1e-6 + FW_CPU_CYCLE * (0.3 * bytes + ops / 8);
    const fw_gpu_rates *rates = fw_gpu_of(target)->rates;
    const double ops_a_cycle = 100.0 * target->multiprocessors;
    return rates->launch_time +
           fmax(bytes / fw_bandwidth(target), ops / ops_a_cycle / rates->clock);
}
