/* What the lanes of a team do together. Each sum has a fixed order, so a run can be repeated. */

#define FW_MEET() __syncthreads()
#define FW_SUM_OF_EARLIER_LANES fw_sum_of_earlier_lanes
#define FW_SHARE_ROWS_BY_WARPS(count) \
    for (at.row = FW_LANE / WARP; at.row < (count); at.row += FW_LANES / WARP)
#define FW_SHARE_COLUMNS(count) \
    _Pragma("unroll 4") for (at.column = FW_LANE % WARP; at.column < (count); at.column += WARP)

FW_INLINE double fw_sum_of_earlier_lanes(double own) {
    const int lane = (int)FW_LANE % WARP, warp = (int)FW_LANE / WARP;
    FW_UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
        const double other = __shfl_up_sync(~0U, own, distance);
        own += lane >= distance ? other : 0;
    }
    if (lane == WARP - 1)
        fw_warp_totals[warp] = own;
    const double before = __shfl_up_sync(~0U, own, 1);
    double sum = lane ? before : 0;
    FW_MEET();
    for (int earlier = 0; earlier < warp; earlier++)
        sum += fw_warp_totals[earlier];
    FW_MEET();
    return sum;
}

/* A scatter adds to sums that are the warp's own. They come after the routine's arrays. */
#define FW_WARP_ROOM(type, offset) \
    ((type *)(scratch + FW_ROUTINE_ROOM + (fw_i64)(FW_LANE / WARP) * FW_WARP_BYTES + (offset)))

template <typename real> FW_INLINE void fw_clear_sums(real *sums, int length) {
    for (int i = (int)FW_LANE % WARP; i < length; i += WARP)
        sums[i] = 0;
    __syncwarp();
}

/* The lanes that have one position add their terms pairwise, and the first of them stores. `left`
 * counts the loop's rows from this lane's on, since the last turn may not have all the lanes. */
template <typename real>
FW_INLINE void fw_add_to_sums(real *sums, fw_i64 position, real term, fw_index left) {
    const int lane = (int)FW_LANE % WARP;
    const fw_u32 present = left + lane < WARP ? (1U << (left + lane)) - 1 : ~0U;
    const fw_u32 alike = __match_any_sync(present, (int)position);
    const int rank = __popc(alike & ((1U << lane) - 1));
    fw_u32 later = alike & ~1U << lane;
    for (int bit = 1; __any_sync(present, later != 0); bit *= 2) {
        const real other = __shfl_sync(present, term, later ? __ffs((int)later) - 1 : lane);
        term += later ? other : 0;
        later &= ~__ballot_sync(present, rank & bit);
    }
    if (!rank)
        sums[position] += term;
    __syncwarp(present);
}

template <typename real> FW_INLINE void fw_merge_sums(real *totals, const real *sums, int length) {
    const fw_i64 pitch = FW_WARP_BYTES / sizeof(real);
    sums -= FW_LANE / WARP * pitch;
    FW_MEET();
    for (int i = (int)FW_LANE; i < length; i += FW_LANES) {
        real total = sums[i];
        FW_UNROLL for (int warp = 1; warp < FW_LANES / WARP; warp++) total +=
            sums[warp * pitch + i];
        totals[i] = total;
    }
}
