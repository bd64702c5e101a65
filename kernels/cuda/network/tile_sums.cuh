/* In place of sublayer.cuh, for a closing sublayer that reduces one value of each of many samples.
 * Each block reduces those of its own tile, and leaves the states after its flag. */

#define STATE_OF(block, number, type)                                           \
    (*(type *)(a->partials + (fw_u64)(block)*FW_RECORD_BYTES + sizeof(fw_u64) + \
               (number)*FW_STATE_BYTES))

FW_INLINE void sum_own_tile(const fw_arguments *a, batch_tile own) {
    if (threadIdx.x >= WARP)
        return;
    const int phase = 0;
    OWN(fw_tile) held, *tile = &held;
    fw_place at = {0};
    OWN(fw_map_row)(phase, a, tile, at);
    FW_REDUCERS(CLEAR)
    for (at.column = own.first + threadIdx.x; at.column < own.first + own.count;
         at.column += WARP) {
        const fw_chunk one = {1, 1, at.column, 1, 1};
        OWN(fw_map_element)(phase, a, tile, at);
#define ADD_TERM(at_phase, number, type) \
    tile->state##number[0] =             \
        type##_merge(tile->state##number[0], type##_of(tile->term##number, one));
        FW_REDUCERS(ADD_TERM)
    }
#define LEAVE_STATE(at_phase, number, type)             \
    FW_BUTTERFLY(type, tile->state##number[0], WARP, 1) \
    if (threadIdx.x == 0)                               \
        STATE_OF(blockIdx.x, number, type) = tile->state##number[0];
    FW_REDUCERS(LEAVE_STATE)
}
#define SUMS_TILES

FW_INLINE void OWN(sublayer)(const fw_arguments *a, batch_tile own) {
    OWN(fw_tile) held, *tile = &held;
    tile->chip = own.chip;
    const fw_place at = {0};
    int phase = 0;
    OWN(fw_map_row)(phase, a, tile, at);
    FW_REDUCERS(CLEAR)
#pragma unroll 4
    for (fw_u32 block = threadIdx.x; block < gridDim.x; block += FW_BLOCK) {
#define ADD_STATE(at_phase, number, type) \
    tile->state##number[0] = type##_merge(tile->state##number[0], STATE_OF(block, number, type));
        FW_REDUCERS(ADD_STATE)
    }
    FW_REDUCERS(MERGE_LANES)
    OWN(fw_map_row)(++phase, a, tile, at);
    if (threadIdx.x == 0) {
        FW_ROW_KEEPS(KEEP)
        FW_ROW_STORES(STORE)
    }
    __syncthreads();
}

#include "forget_sublayer.cuh"
