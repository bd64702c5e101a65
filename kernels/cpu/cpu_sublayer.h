/* A group as a sublayer of a row network on a CPU. Included after each such sublayer's hooks. */

#define EACH_LANE _Pragma("omp simd") for (int lane = 0; lane < count; lane++)
#define IN_LANE const fw_place at = {row.row, start, lane, 0, lane, 0, 0, row.sample};

FW_INLINE void OWN(map_chunk)(int phase, const fw_arguments *a, OWN(fw_tile) * tile, fw_place row,
                              fw_index start, int count) {
    EACH_LANE {
        IN_LANE
        OWN(fw_map_element)(phase, a, tile, at);
    }
    EACH_LANE {
        IN_LANE
        FW_ELEMENT_KEEPS(KEEP)
        FW_ELEMENT_STORES(STORE)
    }
}

FW_INLINE void OWN(run_phase)(int phase, const fw_arguments *a, OWN(fw_tile) * tile, fw_place at,
                              int is_live) {
    OWN(fw_map_row)(phase, a, tile, at);
    FW_ROW_KEEPS(KEEP)
    FW_ROW_STORES(STORE)
    if (phase >= FW_SWEEPS)
        return;
    FW_REDUCERS(CLEAR)
    const fw_index whole = FW_COLUMNS / FW_CHUNK * FW_CHUNK, span = FW_CHUNK * TURNS_IN_A_RUN,
                   first_term = 0;
    for (fw_index first = 0; first < FW_COLUMNS; first += span) {
        FW_REDUCERS(START_RUN)
        FW_ROLLED for (fw_index start = first;
                       start < (whole < first + span ? whole : first + span); start += FW_CHUNK) {
            const fw_chunk chunk = {FW_CHUNK, 1, start, FW_CHUNK, 0};
            OWN(map_chunk)(phase, a, tile, at, start, chunk.count);
            FW_REDUCERS(ADD_TO_RUN)
        }
        if (whole < FW_COLUMNS && whole < first + span) {
            const fw_chunk chunk = {(int)(FW_COLUMNS - whole), 1, whole, FW_CHUNK, 0};
            OWN(map_chunk)(phase, a, tile, at, whole, chunk.count);
            FW_REDUCERS(ADD_TO_RUN)
        }
        FW_REDUCERS(END_RUN)
    }
}

static __attribute__((noinline)) void OWN(sublayer)(const fw_arguments *given, batch_tile own) {
    /* A copy, which no store can be taken to change. */
    const fw_arguments arguments = *given, *a = &arguments;
    const int is_live = 1;
    OWN(fw_tile) tile;
    tile.chip = own.chip;
    for (int row = 0; row < own.count * FW_SAMPLE_ROWS; row++) {
        const fw_place at = {own.first * FW_SAMPLE_ROWS + row, .sample = row / FW_SAMPLE_ROWS};
        FW_PHASES(RUN_PHASE)
    }
}

#include "forget_hooks.h"
