/* Computes a left operand of few rows, such as a norm's result, in each block that multiplies it.
 * It is included after that operand's hooks, inside a namespace of its own.
 *
 * LANES threads share a row. Each phase reads the row again, from the L1 cache. The last makes only
 * the block's own steps, which stay in shared memory: a chunk of each row, then the next chunk. */
#include "tma_operands.cuh"

#define LANES (PROLOGUE_THREADS / FW_PROLOGUE_ROWS)
#define STATE_BYTES 16

FW_INLINE void map_vector(int phase, const fw_arguments *a, fw_tile *tile, fw_place at) {
    FW_ELEMENT_LOADS(LOAD)
    EACH_LANE {
        fw_map_element(phase, a, tile, in_lane(at, lane));
    }
}

/* Each reducer has a state for each warp in `exchange`. */
FW_INLINE void reduce_row(int phase, const fw_arguments *a, fw_tile *tile, fw_place at,
                          char *exchange) {
#define CLEAR(at_phase, number, type) \
    if (phase == (at_phase))          \
        tile->state##number[0] = type##_none();
#define REDUCE(at_phase, number, type) \
    if (phase == (at_phase))           \
        tile->state##number[0] =       \
            type##_merge(tile->state##number[0], type##_of(tile->term##number, terms));
#define STATE_OF(type, number, warp) \
    *(type *)(exchange + ((number) * (PROLOGUE_THREADS / WARP) + (warp)) * STATE_BYTES)
#define SEND(at_phase, number, type)                                               \
    if (phase == (at_phase)) {                                                     \
        FW_BUTTERFLY(type, tile->state##number[0], LANES < WARP ? LANES : WARP, 1) \
        if (LANES > WARP && THREAD % WARP == 0)                                    \
            STATE_OF(type, number, THREAD / WARP) = tile->state##number[0];        \
    }
#define RECEIVE(at_phase, number, type)          \
    if (phase == (at_phase))                     \
        tile->state##number[0] =                 \
            type##_merge(tile->state##number[0], \
                         STATE_OF(type, number, THREAD / LANES * (LANES / WARP) + warp));
    FW_REDUCERS(CLEAR)
    _Pragma("unroll 8") for (int first = 0; first < FW_K; first += LANES * FW_VECTOR) {
        const int column = first + THREAD % LANES * FW_VECTOR;
        const bool is_live = FW_K % (LANES * FW_VECTOR) == 0 || column < FW_K;
        const fw_chunk terms = {is_live ? FW_VECTOR : 0, 1, (fw_index)column, FW_VECTOR, 0};
        at.column = is_live ? column : 0;
        map_vector(phase, a, tile, at);
        FW_REDUCERS(REDUCE)
    }
    FW_REDUCERS(SEND)
    if (LANES <= WARP)
        return;
    sync_prologue();
    FW_REDUCERS(CLEAR)
    FW_UNROLL for (int warp = 0; warp < LANES / WARP; warp++) {
        FW_REDUCERS(RECEIVE)
    }
}

FW_INLINE void store_steps(const fw_arguments *a, fw_tile *tile, fw_place at, fw_u32 to, int first,
                           int end) {
    const int chunks = (end - first) * CHUNKS_IN_A_STEP;
    _Pragma("unroll 4") for (int turn = 0; turn * LANES < MOST_OWN_STEPS * CHUNKS_IN_A_STEP;
                             turn++) {
        const int chunk = min(turn * LANES + THREAD % LANES, chunks - 1);
        const int column = first * TILE_K + chunk * FW_VECTOR;
        const bool is_own = turn * LANES + THREAD % LANES < chunks && THREAD / LANES < FW_M;
        const bool exists = FW_K % TILE_K == 0 || column < FW_K;
        const fw_u32 place = to + (chunk * FW_LEFT_PITCH + THREAD / LANES) * CHUNK_BYTES;
        at.column = exists ? column : 0;
        map_vector(FW_LAST_PHASE, a, tile, at);
        if (is_own && exists)
            STORE_CHUNK(place, tile->out0);
        if (is_own && !exists)
            clear_chunk(place);
    }
}

FW_INLINE void compute(const fw_arguments *a, ring stages, int first, int end) {
    const fw_place at = {(fw_index)min(THREAD / LANES, FW_M - 1)};
    fw_tile held, *tile = &held;
    FW_UNROLL for (int phase = 0; phase <= FW_LAST_PHASE; phase++) {
        FW_ROW_LOADS(LOAD_OF_ROW)
        fw_map_row(phase, a, tile, at);
        if (phase < FW_LAST_PHASE)
            reduce_row(phase, a, tile, at, stages.start + FW_EXCHANGE_OFFSET);
    }
    store_steps(a, tile, at, stages.address + FW_LEFT_OFFSET, first, end);
    publish_to_tensor_cores();
    sync_prologue();
}

/* A norm's weights would otherwise come from memory, with the whole block waiting. */
FW_INLINE void prefetch(const fw_arguments *a, int first, int end) {
#define PREFETCH_STEP(phase, field, type, buffer, is_vector)  \
    asm volatile("prefetch.global.L2 [%0];" ::"l"(a->buffer + \
                                                  offset_of_##field(a, {0, (fw_index)column})));
    FW_ROLLED for (int column = first * TILE_K + THREAD * 2 * FW_VECTOR;
                   column < min(end * TILE_K, FW_K); column += PROLOGUE_THREADS * 2 * FW_VECTOR) {
        FW_SHARED_LOADS(PREFETCH_STEP)
    }
}

#undef FW_TILE_ROWS
#include "forget_hooks.h"
