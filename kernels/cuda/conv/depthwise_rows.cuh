/* The depthwise kernel's reductions over the channels, such as a layer norm's. A row is a position.
 * Its lanes leave their states in shared memory, and a few threads merge those. */

#define BLOCK_ROWS (BLOCK_TILES * FW_TILE_ROWS)
#define FEW_LANES (FW_LANES / FW_TILE_ROWS)
#define MERGERS             \
    (FEW_LANES >= 32   ? 32 \
     : FEW_LANES >= 16 ? 16 \
     : FEW_LANES >= 8  ? 8  \
     : FEW_LANES >= 4  ? 4  \
     : FEW_LANES >= 2  ? 2  \
                       : 1)
/* So padded, the mergers of neighbouring rows use different banks. */
#define ROW_PITCH (FW_LANES + MERGERS)

#define REDUCE(at_phase, number, type)                                                          \
    if (phase == (at_phase)) {                                                                  \
        type *const states = (type *)shared, *const totals = states + BLOCK_ROWS * ROW_PITCH;   \
        static_assert(sizeof(type) == sizeof(float), "the launch has room for floats");         \
        FW_EACH(r, FW_TILE_ROWS) {                                                              \
            states[(first_row + r) * ROW_PITCH + threadIdx.x % FW_LANES] = type##_of(           \
                tile.term##number + r * FW_VECTOR, {FW_VECTOR, 1, own.channel, FW_VECTOR, 0});  \
        }                                                                                       \
        __syncthreads();                                                                        \
        FW_EACH(turn, TILES_IN(BLOCK_ROWS *MERGERS, FW_THREADS)) {                              \
            const fw_u32 wanted = (turn * FW_THREADS + threadIdx.x) / MERGERS;                  \
            const type *const row = states + min(wanted, BLOCK_ROWS - 1U) * ROW_PITCH + merger; \
            type total = *row;                                                                  \
            FW_UNROLL for (int lane = MERGERS; lane < FW_LANES; lane += MERGERS) {              \
                if (lane + merger < FW_LANES)                                                   \
                    total = type##_merge(total, row[lane]);                                     \
            }                                                                                   \
            FW_BUTTERFLY(type, total, MERGERS, 1)                                               \
            if (wanted < BLOCK_ROWS && merger == 0)                                             \
                totals[wanted] = total;                                                         \
        }                                                                                       \
        __syncthreads();                                                                        \
        FW_EACH(r, FW_TILE_ROWS) {                                                              \
            tile.state##number[r] = totals[first_row + r];                                      \
        }                                                                                       \
    }

FW_INLINE void run_later_phases(const fw_arguments *a, job own, fw_tile &tile) {
    const fw_u32 first_row = threadIdx.x / FW_LANES * FW_TILE_ROWS, merger = threadIdx.x % MERGERS;
    FW_EACH(phase, FW_LAST_PHASE) {
        FW_REDUCERS(REDUCE)
        FW_EACH(r, FW_TILE_ROWS) {
            fw_map_row(phase + 1, a, &tile, place_of(own, r, 0));
            EACH_LANE {
                fw_map_element(phase + 1, a, &tile, place_of(own, r, lane));
            }
        }
    }
}
