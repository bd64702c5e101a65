/* The scan skeleton on a GPU. A row's lanes lie in one warp, and carry its total from chunk to
 * chunk. With splits, the first launch finds each one's total, and the second starts from those. */
#include "rows.cuh"
#include "scan.h"

FW_INLINE total from_turn(total own, int turn) {
    return FW_LANES > 1 ? __shfl_sync(~0U, own, IN_TURN(turn, FW_LANES), FW_LANES) : own;
}

/* Turns a vector of terms into running totals, and returns the total after all lanes' vectors. */
FW_INLINE total scan_step(const worker *self, total *terms, bool is_live, total carried) {
    const int turn = IN_TURN(self->lane, FW_LANES);
    total run = NONE;
    EACH_LANE(COLUMN_VECTOR) {
        total *term = terms + IN_TURN(lane, COLUMN_VECTOR);
        const total next = is_live ? *term : NONE;
        *term = run = lane ? COMBINE(run, next) : next;
    }
    FW_UNROLL for (int distance = 1; distance < FW_LANES; distance *= 2) {
        const total earlier = from_turn(run, max(turn - distance, 0));
        run = turn >= distance ? COMBINE(earlier, run) : run;
    }
    run = COMBINE(carried, run);
    const total before = from_turn(run, max(turn - 1, 0));
    EACH_LANE(COLUMN_VECTOR) {
        terms[lane] = COMBINE(turn ? before : carried, terms[lane]);
    }
    return from_turn(run, FW_LANES - 1);
}

FW_INLINE total total_of_earlier_splits(const fw_arguments *a, const worker *self, int r) {
    total carried = NONE;
#pragma unroll 4
    for (fw_u32 split = self->lane; split < blockIdx.y; split += FW_LANES)
        carried = COMBINE(carried, FW_PARTIALS(0, total)[partial_at(a, self, split, r)]);
#define MERGE_LANES(at_phase, number, type) FW_BUTTERFLY(type, carried, FW_LANES, 1)
    FW_REDUCERS(MERGE_LANES)
    return carried;
}

extern "C" __global__ void __launch_bounds__(FW_BLOCK) FW_KERNEL(fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    const worker self = start_worker(arguments);
    const bool is_final = FW_SPLITS == 1 || a->launch > 0;
    fw_tile tile;
    map_rows(0, a, &tile, &self);
    map_rows(1, a, &tile, &self);
    total carried[FW_TILE_ROWS];
    EACH_ROW {
        carried[r] = FW_SPLITS > 1 && is_final ? total_of_earlier_splits(a, &self, r) : NONE;
    }
    const fw_index chunks = (FW_COLUMNS + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS;
    const fw_index share = (chunks + FW_SPLITS - 1) / FW_SPLITS, first = blockIdx.y * share;
    FW_ROLLED for (fw_index turn = first; turn < min(first + share, chunks); turn++) {
        const fw_index start = IN_TURN(turn, chunks) * CHUNK_COLUMNS;
        const bool whole = FW_COLUMNS % CHUNK_COLUMNS == 0;
        const int live_steps = map_elements(0, a, &tile, &self, start, whole);
        EACH_STEP EACH_ROW {
            const int own = IN_TURN(step, UNROLL);
            carried[r] = scan_step(&self, tile.term0 + r * FW_CHUNK + own * COLUMN_VECTOR,
                                   own < live_steps, carried[r]);
        }
        if (is_final)
            map_elements(1, a, &tile, &self, start, whole);
    }
    EACH_ROW {
        if (!is_final && self.lane == 0 && self.live[0])
            FW_PARTIALS(0, total)[partial_at(a, &self, blockIdx.y, r)] = carried[r];
    }
}
