/* The scan skeleton on a CPU. A task is a strip of rows, which goes through the columns together,
 * or one row, which goes a chunk at a time. Each row's terms are combined in order. */
#include "cpu_rows.h"
#include "scan.h"

FW_INLINE void scan_strip(const fw_arguments *a, fw_tile *tile, task job) {
    total carried[FW_TILE_ROWS];
    EACH_LANE(job.rows) {
        carried[lane] = NONE;
    }
    for (fw_index turn = 0; turn < FW_COLUMNS; turn++) {
        const fw_place at = {.row = job.row, .column = IN_TURN(turn, FW_COLUMNS)};
        map_elements(0, a, tile, at, job.rows);
        EACH_LANE(job.rows) {
            tile->term0[lane] = carried[lane] = COMBINE(carried[lane], tile->term0[lane]);
        }
        map_elements(1, a, tile, at, job.rows);
    }
}

FW_INLINE void scan_row(const fw_arguments *a, fw_tile *tile, task job) {
    const fw_index chunks = (FW_COLUMNS + FW_VECTOR - 1) / FW_VECTOR;
    total carried = NONE;
    for (fw_index turn = 0; turn < chunks; turn++) {
        const fw_place at = {.row = job.row, .column = IN_TURN(turn, chunks) * FW_VECTOR};
        const fw_index count = smaller(FW_VECTOR, FW_COLUMNS - at.column);
        map_elements(0, a, tile, at, count);
        for (fw_index k = 0; k < count; k++)
            tile->term0[IN_TURN(k, count)] = carried =
                COMBINE(carried, tile->term0[IN_TURN(k, count)]);
        map_elements(1, a, tile, at, count);
    }
}

static __attribute__((noinline)) void run_tasks(const fw_arguments *shared, fw_index first,
                                                fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    fw_tile tile;
    for (fw_index row = first * FW_TILE_ROWS; row < end * FW_TILE_ROWS; row += FW_TILE_ROWS) {
        const task job = {row, smaller(FW_TILE_ROWS, FW_ROWS - row), 0};
        map_rows(0, a, &tile, job);
        map_rows(1, a, &tile, job);
        if (FW_ALONG_ROWS)
            scan_strip(a, &tile, job);
        else
            scan_row(a, &tile, job);
    }
}

#define PARTS_FOR_A_THREAD 1
#define TASK_COUNT ((FW_ROWS + FW_TILE_ROWS - 1) / FW_TILE_ROWS)
#include "cpu_tasks.h"
