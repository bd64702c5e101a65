/* The map-and-reduce skeleton on a GPU.
 *
 * Each phase maps the rows, sweeps the columns, and merges the lanes' states. FW_SPLITS blocks may
 * share a row: as a cluster, or with a launch for each phase. With FW_MERGES_APART, a launch
 * between every two of those merges the splits' states, so that each block need not. */
#include "rows.cuh"

#define HAS_LAUNCHES (FW_SPLITS > 1 && !FW_IS_CLUSTER)
#define LAUNCHED_PHASE (a->launch >> FW_MERGES_APART)

#define DECLARE_STATE(at_phase, number, type) type state##number[FW_TILE_ROWS];
typedef struct states {
    FW_REDUCERS(DECLARE_STATE)
    char never_empty;
} states;

/* Leaves the reducers' states for one chunk of columns in `found`. */
FW_INLINE void map_chunk(int phase, const fw_arguments *a, fw_tile *tile, const worker *self,
                         fw_index start, bool whole, states *found) {
    const int live_steps = map_elements(phase, a, tile, self, start, whole);
    const fw_index first = start + self->lane * COLUMN_VECTOR;
    fw_chunk chunk = {live_steps * COLUMN_VECTOR, 1, first, COLUMN_VECTOR,
                      FW_LANES * COLUMN_VECTOR};
#define REDUCE(at_phase, number, type) \
    if (phase == (at_phase))           \
        found->state##number[r] = type##_of(tile->term##number + r * FW_CHUNK, chunk);
    EACH_ROW {
        FW_REDUCERS(REDUCE)
    }
}

FW_INLINE void clear(int phase, states *all) {
#define CLEAR(at_phase, number, type) \
    if (phase == (at_phase))          \
        all->state##number[r] = type##_none();
    EACH_ROW {
        FW_REDUCERS(CLEAR)
    }
}

/* A thread's rows have equally many terms. Told so, the compiler divides once for all of them. The
 * last parameter prefers the first overload, for a state that has a count. */
template <typename State>
FW_INLINE State counted_as(State own, State first, decltype(sizeof(State::count))) {
    own.count = first.count;
    return own;
}

template <typename State> FW_INLINE State counted_as(State own, State, int) {
    return own;
}

FW_INLINE void merge(int phase, states *total, const states *more) {
    const states before = *total;
#define COUNTED(of, number) counted_as((of).state##number[r], (of).state##number[0], sizeof(int))
#define MERGE(at_phase, number, type) \
    if (phase == (at_phase))          \
        total->state##number[r] = type##_merge(COUNTED(before, number), COUNTED(*more, number));
    EACH_ROW {
        FW_REDUCERS(MERGE)
    }
}

/* A chunk is sized for the phase that loads most. A first one that loads little, as a batch norm's
 * does, takes two at once. */
#define COUNT_FIRST_LOAD(at_phase, ...) +((at_phase) == 0)
#define FIRST_CHUNKS \
    (FW_MERGES_APART && (0 FW_UNSHARED_LOADS(COUNT_FIRST_LOAD)) * UNROLL <= 4 ? 2 : 1)

/* A long sweep sums in two levels, FW_FLUSH chunks at a time, to keep its rounding error small. */
FW_INLINE void sweep(int phase, const fw_arguments *a, fw_tile *tile, const worker *self,
                     states *total) {
    if (FW_KEEPS_ROW) {
        const bool whole = FW_IS_CLUSTER && FW_COLUMNS == FW_SPLITS * CHUNK_COLUMNS;
        map_chunk(phase, a, tile, self, FW_IS_CLUSTER ? blockIdx.y * CHUNK_COLUMNS : 0, whole,
                  total);
        return;
    }
    states older, found;
    clear(phase, total);
    clear(phase, &older);
    const fw_index whole_chunks = FW_COLUMNS / CHUNK_COLUMNS;
    fw_index chunk = FW_SPLITS > 1 ? blockIdx.y : 0;
    /* A cluster sweeps to and fro, since the L2 cache has what came last. */
    const bool goes_back = FW_IS_CLUSTER && phase % 2;
    const fw_index both_ends = 2 * chunk + (whole_chunks - 1 - chunk) / FW_SPLITS * FW_SPLITS;
    fw_u32 done = 0;
    const auto take_chunks = [&](int count) {
        FW_UNROLL for (int i = 0; i < count; i++, chunk += FW_SPLITS) {
            map_chunk(phase, a, tile, self, (goes_back ? both_ends - chunk : chunk) * CHUNK_COLUMNS,
                      true, &found);
            merge(phase, total, &found);
        }
        done += count;
        if (FW_FLUSH && (done & (FW_FLUSH - 1)) == 0) {
            merge(phase, &older, total);
            clear(phase, total);
        }
    };
    FW_ROLLED while (FIRST_CHUNKS > 1 && phase == 0 &&
                     chunk + (FIRST_CHUNKS - 1) * FW_SPLITS < whole_chunks)
        take_chunks(FIRST_CHUNKS);
    FW_ROLLED while (chunk < whole_chunks) {
        take_chunks(1);
    }
    if (chunk == whole_chunks && FW_COLUMNS % CHUNK_COLUMNS != 0) {
        map_chunk(phase, a, tile, self, chunk * CHUNK_COLUMNS, false, &found);
        merge(phase, total, &found);
    }
    if (FW_FLUSH)
        merge(phase, total, &older);
}

/* Gives the merge of a row's lanes' states to all of them, or only to those of its first warp. */
FW_INLINE void merge_lanes(int phase, const worker *self, states *total, bool for_all) {
#define WITHIN_WARPS(at_phase, number, type)                                 \
    if (phase == (at_phase)) {                                               \
        FW_BUTTERFLY(type, total->state##number[r], WARP_LANES, LANE_STRIDE) \
    }
    EACH_ROW{FW_REDUCERS(WITHIN_WARPS)}
#if ROW_WARPS > 1
    __shared__ fw_u64 exchange[ROW_WARPS * SLOTS * FW_STATE_BYTES / 8];
    const int warp = self->lane / WARP_LANES, place_in_warp = self->lane % WARP_LANES;
    /* The first barrier keeps this round's writes behind the last round's reads. */
#define ACROSS_WARPS(at_phase, number, type)                                                    \
    if (phase == (at_phase)) {                                                                  \
        type *shared = (type *)exchange + self->slot;                                           \
        __syncthreads();                                                                        \
        if (place_in_warp == 0)                                                                 \
            shared[warp * SLOTS] = total->state##number[r];                                     \
        __syncthreads();                                                                        \
    }                                                                                           \
    if (phase == (at_phase) && (for_all || warp == 0)) {                                        \
        const type *shared = (const type *)exchange + self->slot;                               \
        type state = shared[place_in_warp % ROW_WARPS * SLOTS];                                 \
        FW_UNROLL for (int next = WARP_LANES; next < ROW_WARPS; next += WARP_LANES) {           \
            state = type##_merge(state, shared[(next + place_in_warp) * SLOTS]);                \
        }                                                                                       \
        FW_BUTTERFLY(type, state, ROW_WARPS < WARP_LANES ? ROW_WARPS : WARP_LANES, LANE_STRIDE) \
        total->state##number[r] = state;                                                        \
    }
    EACH_ROW {
        FW_REDUCERS(ACROSS_WARPS)
    }
#endif
}

#if FW_IS_CLUSTER
#define KERNEL_SHAPE __cluster_dims__(1, FW_SPLITS, 1) __launch_bounds__(FW_BLOCK)

/* Each block writes its states to all. It may once all have started, and none ends before that. */
FW_INLINE void merge_blocks(int phase, states *total) {
    __shared__ states gathered[FW_LAST_PHASE][FW_SPLITS];
    if (phase == 0)
        asm volatile("barrier.cluster.wait;" ::: "memory");
    if (threadIdx.x < FW_SPLITS) {
        states *theirs = &gathered[phase][blockIdx.y];
        asm("mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(threadIdx.x));
#define SEND(at_phase, number, type) \
    if (phase == (at_phase))         \
        theirs->state##number[0] = total->state##number[0];
        FW_REDUCERS(SEND)
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#define RECEIVE(at_phase, number, type)                                                      \
    if (phase == (at_phase)) {                                                               \
        total->state##number[0] = gathered[phase][threadIdx.x % FW_SPLITS].state##number[0]; \
        FW_BUTTERFLY(type, total->state##number[0], FW_SPLITS, 1)                            \
    }
    FW_REDUCERS(RECEIVE)
}
#else
#define KERNEL_SHAPE __launch_bounds__(FW_BLOCK)

FW_INLINE void merge_blocks(int phase, states *total) {}
#endif

FW_INLINE void save_partials(int phase, const fw_arguments *a, const worker *self,
                             const states *total) {
#define SAVE(at_phase, number, type)                                          \
    if (phase == (at_phase) && self->lane == 0 && self->live[r / ROW_VECTOR]) \
        FW_PARTIALS(number, type)[partial_at(a, self, blockIdx.y, r)] = total->state##number[r];
    EACH_ROW {
        FW_REDUCERS(SAVE)
    }
}

FW_INLINE void gather_partials(int phase, const fw_arguments *a, const worker *self,
                               states *total) {
#define FETCH(at_phase, number, type) \
    if (phase == (at_phase))          \
        found.state##number[r] = FW_PARTIALS(number, type)[partial_at(a, self, split, r)];
    clear(phase, total);
#pragma unroll 4
    for (fw_u32 split = self->lane; split < FW_SPLITS; split += FW_LANES) {
        states found;
        EACH_ROW{FW_REDUCERS(FETCH)} merge(phase, total, &found);
    }
}

#if FW_MERGES_APART
/* FW_MERGERS threads merge all the partial states of one row, and leave the result in the first
 * split's. Each has so few that their loads issue together. */
FW_INLINE void merge_splits(int phase, const fw_arguments *a) {
    constexpr fw_u32 turns = (FW_SPLITS + FW_MERGERS - 1) / FW_MERGERS, warps = FW_MERGERS / WARP;
    __shared__ states of_warps[FW_BLOCK / WARP];
    const fw_u32 lane = threadIdx.x % FW_MERGERS, warp = threadIdx.x / WARP;
    const fw_u64 row = (fw_u64)blockIdx.x * (FW_BLOCK / FW_MERGERS) + threadIdx.x / FW_MERGERS;
#define MERGE_SPLITS(at_phase, number, type)                                                       \
    if (phase == (at_phase)) {                                                                     \
        type *const partials = FW_PARTIALS(number, type) + (row < FW_ROWS ? row : 0);              \
        type own[turns];                                                                           \
        FW_UNROLL for (fw_u32 turn = 0, split = lane; turn < turns; turn++, split += FW_MERGERS) { \
            own[turn] = row < FW_ROWS && split < FW_SPLITS ? partials[(fw_u64)split * FW_ROWS]     \
                                                           : type##_none();                        \
        }                                                                                          \
        type state = own[0];                                                                       \
        FW_UNROLL for (fw_u32 turn = 1; turn < turns; turn++) {                                    \
            state = type##_merge(state, own[turn]);                                                \
        }                                                                                          \
        FW_BUTTERFLY(type, state, WARP, 1)                                                         \
        if (threadIdx.x % WARP == 0)                                                               \
            of_warps[warp].state##number[0] = state;                                               \
        __syncthreads();                                                                           \
        state = of_warps[warp - warp % warps + lane % warps].state##number[0];                     \
        FW_BUTTERFLY(type, state, warps, 1)                                                        \
        if (lane == 0 && row < FW_ROWS)                                                            \
            *partials = state;                                                                     \
    }
    FW_REDUCERS(MERGE_SPLITS)
}
#endif

FW_INLINE void fetch_merged(int phase, const fw_arguments *a, const worker *self, states *total) {
#define FETCH_MERGED(at_phase, number, type) \
    if (phase == (at_phase))                 \
        total->state##number[r] = FW_PARTIALS(number, type)[partial_at(a, self, 0, r)];
    EACH_ROW {
        FW_REDUCERS(FETCH_MERGED)
    }
}

/* Returns false when this launch is done. With several, each sweeps one phase alone, and takes the
 * earlier phases' states from the launches before it. */
FW_INLINE bool run_phase(int phase, const fw_arguments *a, fw_tile *tile, const worker *self) {
    map_rows(phase, a, tile, self);
    if (phase >= FW_SWEEPS)
        return false;
    states total;
    const bool swept_before = HAS_LAUNCHES && phase < FW_LAST_PHASE && phase < LAUNCHED_PHASE;
    const bool is_merged = swept_before && FW_MERGES_APART;
    if (is_merged)
        fetch_merged(phase, a, self, &total);
    else if (swept_before)
        gather_partials(phase, a, self, &total);
    else
        sweep(phase, a, tile, self, &total);
    if (!is_merged)
        merge_lanes(phase, self, &total, !HAS_LAUNCHES || swept_before);
    if (phase < FW_LAST_PHASE)
        merge_blocks(phase, &total);
    if (HAS_LAUNCHES && !swept_before) {
        save_partials(phase, a, self, &total);
        return false;
    }
#define PUBLISH(at_phase, number, type) \
    if (phase == (at_phase))            \
        tile->state##number[r] = total.state##number[r];
    EACH_ROW {
        FW_REDUCERS(PUBLISH)
    }
    return true;
}

FW_INLINE void run_phases(const fw_arguments *a, worker self, int steps) {
    self.steps = steps;
    if (FW_IS_CLUSTER)
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    fw_tile tile;
#define RUN(phase)                          \
    if (!run_phase(phase, a, &tile, &self)) \
        return;
    FW_PHASES(RUN)
}

#ifdef FW_COLUMN_SUMS
#include "column_sums.cuh"
#elif defined(FW_FIRST_REPEATED)
/* Each row of blocks has a set of buffers of its own, which it puts in the place of the first. */
extern "C" __global__ void KERNEL_SHAPE FW_KERNEL(const __grid_constant__ fw_arguments all) {
    await_previous_kernel();
    fw_arguments arguments = all;
    const fw_u64 *const first = (const fw_u64 *)&all.buffer0;
    const long words = (const fw_u64 *)&all.FW_FIRST_REPEATED - first;
    FW_UNROLL for (int i = 0; i < words; i++) {
        memcpy((fw_u64 *)&arguments.buffer0 + i, first + blockIdx.y * words + i, sizeof *first);
    }
    run_phases(&arguments, start_worker(arguments), UNROLL);
}
#else
/* A row as long as the batch has copies of the code with fewer steps, for the small batches. */
extern "C" __global__ void KERNEL_SHAPE FW_KERNEL(fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
#if FW_MERGES_APART
    if (a->launch % 2) {
        merge_splits((int)LAUNCHED_PHASE, a);
        return;
    }
#endif
    const worker self = start_worker(arguments);
#if FW_SHORTENS
    if (FW_COLUMNS <= CHUNK_COLUMNS / 4)
        run_phases(a, self, UNROLL / 4);
    else if (FW_COLUMNS <= CHUNK_COLUMNS / 2)
        run_phases(a, self, UNROLL / 2);
    else
#endif
        run_phases(a, self, UNROLL);
}
#endif
