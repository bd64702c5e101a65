/* Finds out which steps a mask removes whole, and which it leaves as they are. It is included after
 * the hooks that compute what FW_IS_MASKED and FW_IS_PLAIN_HERE look at, inside a namespace of its
 * own. */

enum { IS_LIVE = 1, IS_ROUGH = 2 };

/* Of the elements of a step that this thread looks at. Those that the mask cannot tell apart count
 * as one. */
template <int threads>
FW_INLINE fw_u32 look_at_step(const fw_arguments *a, item own, fw_u32 step, fw_u32 thread) {
    constexpr fw_u32 columns = FW_MASK_USES_COLUMN ? FW_TILE_N : 1;
    constexpr int count = FW_MASK_ROWS * columns;
    fw_u32 found = 0;
    _Pragma("unroll 8") for (int i = 0; i < TILES_IN(count, threads); i++) {
        const fw_u32 element = min(i * threads + thread, count - 1U);
        fw_place at = place_of_row(a, own, min(element / columns * ROW_SHARING, TILE_M - 1U));
        at.matrix += step % STEP_SHARING;
        at.column = min(step / STEP_SHARING * FW_TILE_N + element % columns, (fw_u32)COLUMNS - 1);
        fw_tile tile;
#define LOAD_FOR_MASK(phase, field, type, buffer, is_vector) \
    tile.field[0] = fw_widen_##type(a->buffer[offset_of_##field(a, at)]);
        FW_ROW_LOADS(LOAD_FOR_MASK)
        FW_ELEMENT_LOADS(LOAD_FOR_MASK)
        fw_map_row(0, a, &tile, at);
        fw_map_element(0, a, &tile, at);
        found |= (FW_IS_MASKED(tile) ? 0 : IS_LIVE) | (FW_IS_PLAIN_HERE(tile) ? 0 : IS_ROUGH);
    }
    return found;
}

/* One bit for each of so many steps. */
typedef struct survey {
    fw_u32 live, rough;
} survey;

#if FW_HAS_TABLE
/* A launch ahead of the main one leaves a byte for each step of each tile. FW_MASK_SHARING stacks
 * have the same mask. */
#define STEPS (BLOCKS * STEP_SHARING)

extern "C" __global__ void __launch_bounds__(FW_TABLE_THREADS) FW_TABLE_KERNEL(KERNEL_PARAMETERS) {
    const fw_arguments *a = &arguments;
    const fw_u64 entries = (fw_u64)(STACKS / FW_MASK_SHARING) * TILES * STEPS;
    await_previous_kernel();
    FW_ROLLED for (fw_u64 entry = blockIdx.x; entry < entries; entry += gridDim.x) {
        const fw_u32 tile = (fw_u32)(entry / STEPS);
        const item own = {0, tile / TILES * FW_MASK_SHARING, tile % TILES};
        const fw_u32 found = look_at_step<FW_TABLE_THREADS>(a, own, entry % STEPS, THREAD);
        const int is_live = __syncthreads_or((int)found & IS_LIVE);
        const int is_rough = __syncthreads_or((int)found & IS_ROUGH);
        if (THREAD == 0)
            a->partials[entry] = (char)((is_live ? IS_LIVE : 0) | (is_rough ? IS_ROUGH : 0));
    }
}

/* A whole warp calls this. The steps are FW_SPLITS apart. */
FW_INLINE survey survey_steps(const fw_arguments *a, item own, fw_u32 first, int count) {
    const fw_u64 tile = own.stack / FW_MASK_SHARING * TILES + own.tile;
    const int lane = THREAD % WARP;
    const int found = lane < count ? a->partials[tile * STEPS + first + lane * FW_SPLITS] : 0;
    return {__ballot_sync(~0U, found & IS_LIVE), __ballot_sync(~0U, found & IS_ROUGH)};
}
#else
FW_INLINE survey survey_steps(const fw_arguments *a, item own, fw_u32 first, int count) {
    survey all = {0, 0};
    _Pragma("unroll 2") for (int i = 0; i < count; i++) {
        const fw_u32 found = look_at_step<WARP>(a, own, first + i * FW_SPLITS, THREAD % WARP);
        all.live |= (found & IS_LIVE) << i;
        all.rough |= found / IS_ROUGH << i;
    }
    return {__reduce_or_sync(~0U, all.live), __reduce_or_sync(~0U, all.rough)};
}
#endif

#include "forget_hooks.h"
