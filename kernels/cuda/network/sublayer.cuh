/* A group as a sublayer of a row network on a GPU. Included after each such sublayer's hooks.
 *
 * FW_LANES threads share a row, and each takes FW_STEPS columns at once. A cluster's blocks either
 * share out the rows, or all repeat them so that each has the results on chip. Places past an edge
 * are moved inside and their results dropped, so that loads issue together. */

FW_INLINE void OWN(run_phase)(int phase, const fw_arguments *a, OWN(fw_tile) * tile, fw_place at,
                              bool is_live) {
    const int lane = (int)(threadIdx.x % FW_LANES);
    const bool stores = blockIdx.x % FW_REPEATING == FW_SUBLAYER % FW_REPEATING;
    OWN(fw_map_row)(phase, a, tile, at);
    if (is_live && lane == 0) {
        FW_ROW_KEEPS(KEEP)
        if (stores) {
            FW_ROW_STORES(STORE)
        }
    }
    if (phase >= FW_SWEEPS)
        return;
    FW_REDUCERS(CLEAR)
    const fw_index span = FW_LANES * FW_STEPS;
    FW_ROLLED for (fw_index first = 0; first < FW_COLUMNS; first += span * TURNS_IN_A_RUN) {
        FW_REDUCERS(START_RUN)
        FW_ROLLED for (fw_index start = first;
                       start < min(first + span * TURNS_IN_A_RUN, FW_COLUMNS); start += span) {
            FW_UNROLL for (at.e = 0; at.e < FW_STEPS; at.e++) {
                const fw_index column = start + lane + at.e * FW_LANES;
                at.column = column < FW_COLUMNS ? column : 0;
                OWN(fw_map_element)(phase, a, tile, at);
            }
            FW_UNROLL for (at.e = 0; at.e < FW_STEPS; at.e++) {
                at.column = start + lane + at.e * FW_LANES;
                if (is_live && at.column < FW_COLUMNS) {
                    FW_ELEMENT_KEEPS(KEEP)
                    if (stores) {
                        FW_ELEMENT_STORES(STORE)
                    }
                }
            }
            FW_UNROLL for (int first_term = 0; first_term < FW_STEPS; first_term += FW_CHUNK) {
                fw_chunk chunk = {0, 1, start + lane + first_term * FW_LANES, 1, FW_LANES};
                FW_UNROLL for (int k = 0; k < FW_CHUNK && first_term + k < FW_STEPS; k++) {
                    chunk.count += chunk.first + k * FW_LANES < FW_COLUMNS;
                }
                FW_REDUCERS(ADD_TO_RUN)
            }
        }
        FW_REDUCERS(END_RUN)
    }
    FW_REDUCERS(MERGE_LANES)
}

FW_INLINE void OWN(sublayer)(const fw_arguments *a, batch_tile own) {
    const int rows = own.count * FW_SAMPLE_ROWS, at_once = FW_BLOCK / FW_LANES * FW_SHARING;
    const int place = (int)(threadIdx.x / FW_LANES * FW_SHARING + blockIdx.x % FW_SHARING);
    /* The threads that merge states together must take the same turns. */
    const int leader =
        FW_LANES > WARP ? 0 : (int)(threadIdx.x / WARP) * (WARP / FW_LANES * FW_SHARING);
    FW_LEFT_OPERANDS(CLEAR_PADDING)
    FW_ROLLED for (int first = 0; first + leader < rows; first += at_once) {
        const bool is_live = first + place < rows;
        const int row = is_live ? first + place : 0;
        const fw_place at = {
            own.first * FW_SAMPLE_ROWS + row, 0, 0, 0, 0, 0, 0, row / FW_SAMPLE_ROWS};
        OWN(fw_tile) tile;
        tile.chip = own.chip;
        FW_PHASES(RUN_PHASE)
    }
    __syncthreads();
}

#include "forget_sublayer.cuh"
