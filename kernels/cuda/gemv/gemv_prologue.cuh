/* Computes the GEMV's left factor, such as a norm's result, in each block. It is included after
 * that factor's hooks, inside a namespace of its own.
 *
 * FW_LANES threads share a row, and each holds FW_TILE_ROWS vectors of it through all the phases.
 */
#include "operands.cuh"

#define STATE_BYTES 16
#define EACH_VECTOR FW_UNROLL for (int vector = 0; vector < FW_TILE_ROWS; vector++)

FW_INLINE int column_of(int vector) {
    return (vector * FW_LANES + THREAD % FW_LANES) * FW_VECTOR;
}

/* Places past an edge are moved, and their results dropped. */
FW_INLINE fw_place place_of(const fw_arguments *a, int vector) {
    return {(fw_index)min(THREAD / FW_LANES, FW_M - 1),
            (fw_index)min(column_of(vector), FW_K - FW_VECTOR), 0, 0,
            (fw_index)(vector * FW_VECTOR)};
}

/* Each reducer has a state for each warp in `exchange`. */
FW_INLINE void reduce_row(int phase, fw_tile *tile, char *exchange) {
#define STATE_OF(type, number, warp) \
    *(type *)(exchange + ((number)*FW_WARPS + (warp)) * STATE_BYTES)
#define WITHIN_WARPS(at_phase, number, type)                                                    \
    if (phase == (at_phase)) {                                                                  \
        type state = type##_none();                                                             \
        EACH_VECTOR {                                                                           \
            const fw_chunk terms = {column_of(vector) < FW_K ? FW_VECTOR : 0, 1,                \
                                    (fw_index)column_of(vector), FW_VECTOR, 0};                 \
            state =                                                                             \
                type##_merge(state, type##_of(tile->term##number + vector * FW_VECTOR, terms)); \
        }                                                                                       \
        FW_BUTTERFLY(type, state, FW_LANES < WARP ? FW_LANES : WARP, 1)                         \
        if (FW_LANES > WARP && LANE == 0)                                                       \
            STATE_OF(type, number, THREAD / WARP) = state;                                      \
        tile->state##number[0] = state;                                                         \
    }
#define ACROSS_WARPS(at_phase, number, type)                                                \
    if (phase == (at_phase)) {                                                              \
        const int first = THREAD / FW_LANES * (FW_LANES / WARP);                            \
        tile->state##number[0] = STATE_OF(type, number, first);                             \
        FW_UNROLL for (int warp = 1; warp < FW_LANES / WARP; warp++) {                      \
            tile->state##number[0] =                                                        \
                type##_merge(tile->state##number[0], STATE_OF(type, number, first + warp)); \
        }                                                                                   \
    }
    FW_REDUCERS(WITHIN_WARPS)
    if (FW_LANES <= WARP)
        return;
    __syncthreads();
    FW_REDUCERS(ACROSS_WARPS)
}

FW_INLINE void store_row(const fw_tile *tile, char *left) {
    typedef packed<FW_VECTOR * FACTOR_BYTES> stored;
    const int row = THREAD / FW_LANES;
    EACH_VECTOR {
        const int column = column_of(vector);
        char *place =
            left + (column / RUN * FW_MOST_M + row) * RUN_BYTES + column % RUN * FACTOR_BYTES;
        if (row < FW_MOST_M && column < STEPS * 2 * RUN)
            *(stored *)place =
                column < FW_K ? pack<FW_VECTOR>(tile->out0 + vector * FW_VECTOR) : stored{};
    }
}

FW_INLINE void compute(const fw_arguments *a, char *shared) {
    fw_tile held, *tile = &held;
    /* The loads of all phases issue together. */
    FW_UNROLL for (int phase = 0; phase <= FW_LAST_PHASE; phase++) {
        EACH_VECTOR {
            const fw_place at = place_of(a, vector);
            FW_ROW_LOADS(LOAD_OF_ROW)
            FW_ELEMENT_LOADS(LOAD)
        }
    }
    FW_UNROLL for (int phase = 0; phase <= FW_LAST_PHASE; phase++) {
        fw_map_row(phase, a, tile, place_of(a, 0));
        EACH_VECTOR EACH_LANE {
            fw_map_element(phase, a, tile, in_lane(place_of(a, vector), lane));
        }
        if (phase < FW_LAST_PHASE)
            reduce_row(phase, tile, shared + FW_EXCHANGE_OFFSET);
    }
    store_row(tile, shared + FW_LEFT_OFFSET);
    __syncthreads();
}

/* A norm's weights would otherwise come from memory, with every block waiting. */
FW_INLINE void prefetch(const fw_arguments *a) {
    EACH_VECTOR {
        const fw_place at = place_of(a, vector);
        FW_SHARED_LOADS(PREFETCH)
    }
}

#undef EACH_VECTOR
#include "forget_hooks.h"
