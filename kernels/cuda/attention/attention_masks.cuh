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

/* A launch ahead of the main one leaves two kinds of byte. With FW_HAS_TABLE, there is one for each
 * step of each tile; FW_MASK_SHARING stacks have the same mask. With FW_CHECKS_STEPS, one for each
 * step of each stack follows, which tells whether it is spoiled. */
#define STEPS (BLOCKS * STEP_SHARING)
#define TABLE_ENTRIES (FW_HAS_TABLE ? (fw_u64)(STACKS / FW_MASK_SHARING) * TILES * STEPS : 0)

#if FW_HAS_TABLE || FW_CHECKS_STEPS
FW_INLINE int table_entry(const fw_arguments *a, fw_u32 tile, fw_u32 step) {
    const item own = {0, tile / TILES * FW_MASK_SHARING, tile % TILES};
    const fw_u32 found = look_at_step<FW_TABLE_THREADS / WARP>(a, own, step, THREAD / WARP);
    int all = 0;
    FW_UNROLL for (int flag = IS_LIVE; flag <= IS_UNCOVERED; flag *= 2) {
        all |= __syncthreads_or((int)found & flag) ? flag : 0;
    }
    return all;
}

/* This thread's share of a block of lines, times zero. */
template <int width>
FW_INLINE float weightless_sum(const fw_arguments *a, matrix of, fw_u32 first) {
    constexpr fw_u32 run = 16 / sizeof(stored), runs = width / run;
    struct __align__(16) vector {
        stored lanes[run];
    };
    float sum = 0;
    FW_UNROLL for (fw_u32 i = 0; i < FW_TILE_N * runs; i += FW_TABLE_THREADS) {
        const fw_u32 line = min(first + min((i + THREAD) / runs, FW_TILE_N - 1U), COLUMNS - 1U);
        const vector read = ((const vector *)(of.start + line * of.pitch))[(i + THREAD) % runs];
        FW_UNROLL for (fw_u32 lane = 0; lane < run; lane++) {
            sum = fmaf(FW_EXPAND(fw_widen_, FW_DTYPE, )(read.lanes[lane]), 0, sum);
        }
    }
    return sum;
}

/* A NaN or an infinity spreads even through a weight of zero, so its step must not be skipped. In
 * the keys' pass, a query's center is finite only if its result and its gradient are. */
FW_INLINE int is_spoiled(const fw_arguments *a, fw_u32 stack, fw_u32 step) {
    const fw_u32 number = stack * FW_SHARING + step % STEP_SHARING;
    const fw_u32 first = step / STEP_SHARING * FW_TILE_N;
#if BY_KEYS
    const fw_u32 query = min(first + THREAD % FW_TILE_N, COLUMNS - 1U);
    const float sum = FW_CENTERS[(fw_i64)number * FW_QUERIES + query] * 0;
#else
    if (!FW_MASK_USES_ROW && __any_sync(~0U, look_at_step<1>(a, {0, stack}, step, 0) & IS_LIVE))
        return 0;
    const float sum = weightless_sum<FW_WIDTH>(a, keys_of(a, number), first) +
                      weightless_sum<FW_VALUE_WIDTH>(a, values_of(a, number), first);
#endif
    return __syncthreads_or(sum != 0) != 0;
}

extern "C" __global__ void __launch_bounds__(FW_TABLE_THREADS) FW_TABLE_KERNEL(KERNEL_PARAMETERS) {
    const fw_arguments *a = &arguments;
    const fw_u64 entries = TABLE_ENTRIES + (fw_u64)FW_CHECKS_STEPS * STACKS * STEPS;
    await_previous_kernel();
    FW_ROLLED for (fw_u64 entry = blockIdx.x; entry < entries; entry += gridDim.x) {
        const bool is_check = FW_CHECKS_STEPS && (!FW_HAS_TABLE || entry >= TABLE_ENTRIES);
        const fw_u32 line = (fw_u32)((entry - is_check * TABLE_ENTRIES) / STEPS);
        const int found =
            is_check ? is_spoiled(a, line, entry % STEPS) : table_entry(a, line, entry % STEPS);
        if (THREAD == 0)
            a->partials[entry] = (char)found;
    }
}
#endif

/* A whole warp calls this and survey_steps. The steps are FW_SPLITS apart. */
FW_INLINE fw_u32 spoiled_steps(const fw_arguments *a, item own, fw_u32 first, int count) {
    const int lane = THREAD % WARP;
    const char *entries = a->partials + TABLE_ENTRIES + (fw_u64)own.stack * STEPS;
    return FW_CHECKS_STEPS ? __ballot_sync(~0U, lane < count && entries[first + lane * FW_SPLITS])
                           : 0;
}

#if FW_HAS_TABLE
FW_INLINE const char *entries_of(const fw_arguments *a, item own) {
    return a->partials + (fw_u64)(own.stack / FW_MASK_SHARING * TILES + own.tile) * STEPS;
}

FW_INLINE bool is_covered(const fw_arguments *a, item own) {
    for (int step = THREAD % WARP; step / WARP * WARP < STEPS; step += WARP)
        if (__any_sync(~0U, step < STEPS && !(entries_of(a, own)[step] & IS_UNCOVERED)))
            return true;
    return false;
}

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
