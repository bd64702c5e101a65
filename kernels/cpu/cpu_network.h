/* The row-network skeleton on a CPU. A task is a tile, and lives on the stack. */

#define COUNT_TILES(part, samples, size) TILES(samples, size) +
#define TASK_COUNT (FW_PARTS(COUNT_TILES) 0)
#define PARTS_FOR_A_THREAD 8

static void run_tasks(const fw_arguments *a, fw_index first, fw_index end) {
    FW_FIELD char chip[FW_CHIP_BYTES + 1];
    for (fw_index task = first; task < end; task++) {
        fw_i64 number = task;
        FW_PARTS(RUN_OWN_PART)
    }
}

static void run_closing_parts(const fw_arguments *a) {
    FW_FIELD char chip[FW_CHIP_BYTES + 1];
    if (*a->fault)
        return;
    FW_CLOSING_PARTS(RUN_WHOLE_PART)
}

#define AFTER_TASKS run_closing_parts(a);
#include "cpu_tasks.h"
