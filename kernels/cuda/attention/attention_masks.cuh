/* Finds out which steps a mask removes whole, and which it leaves as they are. It is included after
 * the hooks that compute what FW_IS_MASKED and FW_IS_PLAIN_HERE look at, inside a namespace of its
 * own. */

/* A step covers its tile if every row has an element there that is not masked. */
enum { IS_LIVE = 1, IS_ROUGH = 2, IS_UNCOVERED = 4 };

/* What this thread finds of a step. So many warps take its rows in turn, and rows or columns that
 * the mask cannot tell apart count as one. */
template <int warps>
FW_INLINE fw_u32 look_at_step(const fw_arguments *a, item own, fw_u32 step, fw_u32 warp) {
    constexpr fw_u32 columns = FW_MASK_USES_COLUMN ? FW_TILE_N : 1;
    fw_u32 found = 0;
    _Pragma("unroll 4") for (int turn = 0; turn < TILES_IN(FW_MASK_ROWS, warps); turn++) {
        const fw_u32 row = min(turn * warps + warp, FW_MASK_ROWS - 1U);
        fw_place at = place_of_row(a, own, min(row * ROW_SHARING, TILE_M - 1U));
        at.matrix += step % STEP_SHARING;
        bool is_live = false;
        FW_UNROLL for (fw_u32 first = 0; first < columns; first += WARP) {
            const fw_u32 column = min(first + THREAD % WARP, columns - 1);
            at.column = min(step / STEP_SHARING * FW_TILE_N + column, (fw_u32)COLUMNS - 1);
            fw_tile tile;
#define LOAD_FOR_MASK(phase, field, type, buffer, is_vector) \
    tile.field[0] = fw_widen_##type(a->buffer[offset_of_##field(a, at)]);
            FW_ROW_LOADS(LOAD_FOR_MASK)
            FW_ELEMENT_LOADS(LOAD_FOR_MASK)
            fw_map_row(0, a, &tile, at);
            fw_map_element(0, a, &tile, at);
            is_live |= !(FW_IS_MASKED(tile));
            found |= FW_IS_PLAIN_HERE(tile) ? 0 : IS_ROUGH;
        }
        found |= (is_live ? IS_LIVE : 0) |
                 (FW_MASK_IS_FAINT && !__any_sync(~0U, is_live) ? IS_UNCOVERED : 0);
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
        const fw_u32 found =
            look_at_step<FW_TABLE_THREADS / WARP>(a, own, entry % STEPS, THREAD / WARP);
        int all = 0;
        FW_UNROLL for (int flag = IS_LIVE; flag <= IS_UNCOVERED; flag *= 2) {
            all |= __syncthreads_or((int)found & flag) ? flag : 0;
        }
        if (THREAD == 0)
            a->partials[entry] = (char)all;
    }
}

FW_INLINE const char *entries_of(const fw_arguments *a, item own) {
    return a->partials + (fw_u64)(own.stack / FW_MASK_SHARING * TILES + own.tile) * STEPS;
}

FW_INLINE bool is_covered(const fw_arguments *a, item own) {
    for (int step = THREAD % WARP; step / WARP * WARP < STEPS; step += WARP)
        if (__any_sync(~0U, step < STEPS && !(entries_of(a, own)[step] & IS_UNCOVERED)))
            return true;
    return false;
}

/* A whole warp calls this. The steps are FW_SPLITS apart. */
FW_INLINE survey survey_steps(const fw_arguments *a, item own, fw_u32 first, int count) {
    const int lane = THREAD % WARP;
    const int found = lane < count ? entries_of(a, own)[first + lane * FW_SPLITS] : 0;
    return {__ballot_sync(~0U, found & IS_LIVE), __ballot_sync(~0U, found & IS_ROUGH)};
}
#else
FW_INLINE bool is_covered(const fw_arguments *a, item own) {
    FW_ROLLED for (int step = 0; step < BLOCKS; step++) {
        if (!(look_at_step<1>(a, own, step, 0) & IS_UNCOVERED))
            return true;
    }
    return false;
}

FW_INLINE survey survey_steps(const fw_arguments *a, item own, fw_u32 first, int count) {
    survey all = {0, 0};
    _Pragma("unroll 2") for (int i = 0; i < count; i++) {
        const fw_u32 found = look_at_step<1>(a, own, first + i * FW_SPLITS, 0);
        all.live |= (found & IS_LIVE) << i;
        all.rough |= (found & IS_ROUGH) / IS_ROUGH << i;
    }
    return {__reduce_or_sync(~0U, all.live), __reduce_or_sync(~0U, all.rough)};
}
#endif

#include "forget_hooks.h"
