/* The sampler skeleton on a CPU: a task is a tile. */
#include "sampler.h"

#define TASK_COUNT ((a->chains + FW_TILE_CHAINS - 1) / FW_TILE_CHAINS)
#define PARTS_FOR_A_THREAD 4

static void run_tasks(const fw_arguments *a, fw_index first, fw_index end) {
    for (fw_index task = first; task < end; task++) {
        char *trees = a->scratch + (fw_i64)task * FW_TILE_BYTES;
        run_tile(a, task * FW_TILE_CHAINS, trees, trees + FW_TREE_BYTES);
    }
}

#include "cpu_tasks.h"
