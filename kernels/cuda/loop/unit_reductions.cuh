/* A body's reductions over the units of a sample. Every warp sends a partial result to every block,
 * and then merges all of them in one order, so that all units get the same bits.
 *
 * One buffer is enough: a warp's next partial needs the states that each warp sends only after it
 * has read this one. */

enum { SHARERS = WARP / SLOTS };

template <typename real> FW_INLINE void send_partial(real *place, fw_u32 barrier, real partial) {
#if FW_BLOCKS == 1
    if (SHARER == 0)
        *place = partial;
#else
    FW_EACH(turn, (FW_BLOCKS + SHARERS - 1) / SHARERS) {
        const int block = SHARER + turn * SHARERS;
        if (block < FW_BLOCKS)
            send_to_block(block, address_of(place), barrier, partial);
    }
#endif
}

#define MERGE_LANES(reducer, value, first, end)                           \
    FW_UNROLL for (int apart = first; apart < (end); apart *= 2)(value) = \
        reducer##_merge(value, __shfl_xor_sync(~0U, value, apart))

#define SEND_PARTIAL(own_phase, number, reducer)                                               \
    if ((own_phase) == phase) {                                                                \
        reducer partial = unit < FW_WIDTH ? tile->term##number[0] : reducer##_none();          \
        MERGE_LANES(reducer, partial, 1, UNITS_OF_A_WARP);                                     \
        send_partial(&shared->partials##number[unit / UNITS_OF_A_WARP][LANE % SLOTS], barrier, \
                     partial);                                                                 \
        bytes += sizeof shared->partials##number;                                              \
    }

#define MERGE_PARTIALS(own_phase, number, reducer)                                                \
    if ((own_phase) == phase) {                                                                   \
        reducer totals[2] = {reducer##_none(), reducer##_none()};                                 \
        FW_EACH(turn, (CLUSTER_WARPS + SHARERS - 1) / SHARERS) {                                  \
            const int warp = SHARER + turn * SHARERS;                                             \
            if (warp < CLUSTER_WARPS)                                                             \
                totals[turn % 2] = reducer##_merge(totals[turn % 2],                              \
                                                   shared->partials##number[warp][LANE % SLOTS]); \
        }                                                                                         \
        reducer total = reducer##_merge(totals[0], totals[1]);                                    \
        MERGE_LANES(reducer, total, 1, UNITS_OF_A_WARP);                                          \
        MERGE_LANES(reducer, total, UNITS_OF_A_WARP *SLOTS, WARP);                                \
        tile->state##number[0] = total;                                                           \
    }

FW_INLINE void reduce_units(exchange *shared, fw_tile *tile, int phase, fw_index turn, int unit) {
    const fw_u32 barrier = address_of(&shared->barriers[2 + phase]);
    int bytes = 0;
    FW_REDUCERS(SEND_PARTIAL)
    if (FW_BLOCKS > 1) {
        if (threadIdx.x == 0)
            barrier_expect(barrier, bytes);
        barrier_wait(barrier, (fw_u32)turn % 2);
    } else {
        __syncthreads();
    }
    FW_REDUCERS(MERGE_PARTIALS)
}
