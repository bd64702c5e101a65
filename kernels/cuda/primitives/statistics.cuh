/* The sums, or the moments, of each column of a result over runs of FW_RUN_ROWS rows.
 *
 * The kernel that makes the result leaves partial states in its scratch memory, in lines that have
 * one for each column. A second launch merges them. That kernel defines first_line(run) and
 * end_line(run), between which a run's lines lie, and terms_in(run, line).
 *
 * With FW_HAS_OWN_RUNS, each of FW_STATISTICS is of one run, and has terms of its own. */

#if FW_KEEPS_MOMENTS
#define statistic_method(name) fw_moments_f32##name
typedef FW_VECTOR_OF(f32, 2) partial; /* the center and the spread */
#else
#define statistic_method(name) fw_sum_f32##name
typedef FW_VECTOR_OF(f32, 1) partial;
#endif
typedef statistic_method() statistic;

/* The columns that fill a sector lie together, line after line, so that a block reads one run of
 * memory. Each multiprocessor can await only so many scattered loads. */
FW_INLINE partial *partial_at(const fw_arguments *a, fw_u32 line, fw_u32 column) {
    constexpr fw_u32 together = 32 / sizeof(partial);
    return (partial *)a->partials +
           ((fw_u64)(column / together) * end_line(a, FW_RUNS - 1) + line) * together +
           column % together;
}

/* Of some terms. Moments may be measured from a shift that is one of them, so that little cancels.
 */
typedef struct running {
    float shift, sum, squares;
} running;

FW_INLINE void add_term(running *total, float term) {
    const float gap = FW_KEEPS_MOMENTS ? term - total->shift : term;
    total->sum += gap;
    total->squares = fmaf(gap, gap, total->squares);
}

FW_INLINE void save_statistic(const fw_arguments *a, fw_u32 line, fw_u32 column, running total,
                              int count) {
#if FW_KEEPS_MOMENTS
    const float step = total.sum / (float)count, spread = fmaf(-step, total.sum, total.squares);
    *partial_at(a, line, column) = {{total.shift + step, spread < 0 ? 0 : spread}};
#else
    *partial_at(a, line, column) = {{total.sum}};
#endif
}

FW_INLINE statistic statistic_of(partial saved, int count) {
#if FW_KEEPS_MOMENTS
    return {(float)count, saved.lanes[0], saved.lanes[1]};
#else
    return saved.lanes[0];
#endif
}

/* A block takes some columns of one run, and FW_MERGING_LANES threads share each column. */
FW_INLINE void merge_statistics(const fw_arguments *a) {
    constexpr fw_u32 width = FW_MERGING_THREADS / FW_MERGING_LANES;
    constexpr fw_u32 across = (FW_STATISTICS_COLUMNS + width - 1) / width;
    __shared__ statistic states[FW_MERGING_THREADS];
    const fw_u32 run = blockIdx.x / across, lane = threadIdx.x / width, end = end_line(a, run);
    const fw_u32 column = blockIdx.x % across * width + threadIdx.x % width;
    statistic state = statistic_method(_none)();
    await_previous_kernel();
    FW_ROLLED for (fw_u32 first = first_line(a, run) + lane; first < end;
                   first += FW_MERGING_TURNS * FW_MERGING_LANES) {
        /* All are loaded before any is merged, so that their latencies overlap. */
        partial loaded[FW_MERGING_TURNS];
        FW_UNROLL for (int turn = 0; turn < FW_MERGING_TURNS; turn++) {
            loaded[turn] = *partial_at(a, min(first + turn * FW_MERGING_LANES, end - 1),
                                       min(column, FW_STATISTICS_COLUMNS - 1U));
        }
        __syncwarp(__activemask());
        FW_UNROLL for (int turn = 0; turn < FW_MERGING_TURNS; turn++) {
            const fw_u32 line = first + turn * FW_MERGING_LANES;
            state = line < end ? statistic_method(_merge)(
                                     state, statistic_of(loaded[turn], terms_in(a, run, line)))
                               : state;
        }
    }
    FW_UNROLL for (fw_u32 half = FW_MERGING_LANES / 2; half > 0; half /= 2) {
        if (lane >= half && lane < 2 * half)
            states[threadIdx.x] = state;
        __syncthreads();
        if (lane < half)
            state = statistic_method(_merge)(state, states[threadIdx.x + half * width]);
    }
#define STORE_STATISTIC(place, buffer, result)                                            \
    if (!FW_HAS_OWN_RUNS || run == (place))                                               \
        a->buffer[(fw_u64)(FW_HAS_OWN_RUNS ? 0 : run) * FW_STATISTICS_COLUMNS + column] = \
            statistic_method(_##result)(state);
    if (lane == 0 && column < FW_STATISTICS_COLUMNS) {
        FW_STATISTICS(STORE_STATISTIC)
    }
}
