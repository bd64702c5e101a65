/* The TMA GEMM's statistics, which its finishers take from a part in shared memory.
 *
 * A slab is GROUP_ROWS rows of the result. It has a line of partial states for each run that it
 * meets, whose number is the slab's plus the run's. */

FW_INLINE fw_u32 first_line(const fw_arguments *a, fw_u32 run) {
    return run * FW_RUN_ROWS / GROUP_ROWS + run;
}

FW_INLINE fw_u32 end_line(const fw_arguments *a, fw_u32 run) {
    return ((run + 1) * FW_RUN_ROWS - 1) / GROUP_ROWS + run + 1;
}

FW_INLINE int terms_in(const fw_arguments *a, fw_u32 run, fw_u32 line) {
    const fw_u32 top = (line - run) * GROUP_ROWS;
    return (int)(min(top + GROUP_ROWS, (run + 1) * FW_RUN_ROWS) - max(top, run * FW_RUN_ROWS));
}

#include "statistics.cuh"

#define CHUNK_COLUMNS (CHUNK_BYTES / (int)sizeof(handed))

/* Puts the terms in the place of the accumulators that they came from. */
template <int count, typename Part>
FW_INLINE void hand_back(Part to, int row, int column, const float *terms) {
    constexpr int at_once = count < CHUNK_COLUMNS ? count : CHUNK_COLUMNS;
    struct __align__(at_once * sizeof(handed)) run {
        handed lanes[at_once];
    };
    FW_UNROLL for (int first = 0; first < count; first += at_once) {
        run written;
        FW_UNROLL for (int i = 0; i < at_once; i++) {
            const auto rounded = FW_EXPAND(fw_narrow_, FW_TERM_TYPE, )(terms[first + i]);
#if FW_ROUNDS
            written.lanes[i] = rounded;
#else
            written.lanes[i] = FW_EXPAND(fw_widen_, FW_TERM_TYPE, )(rounded);
#endif
        }
        *(run *)(to.start + handed_offset(row, column + first, Part::COLUMNS)) = written;
    }
}

/* Each of these gives the totals of LANE_COLUMNS columns, over the part's rows from `begin` up to
 * `end`, which lie in the slab at `top`. ROW_LANES threads share them, and some return one each. */
#if FW_ROUNDS
#define ROW_LANES WARP
#define LANE_COLUMNS 16
#define OWN_COLUMN (THREAD % WARP / 4 + THREAD % 2 * 8)
#define HAS_COLUMN (THREAD % 4 < 2)

#define STRING(text) #text
#define NAME_OF(type) STRING(type)
FW_INLINE void add_product(float *sums, const fw_u32 *left, fw_u32 first, fw_u32 second) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." NAME_OF(FW_FACTOR) "." NAME_OF(
            FW_FACTOR) ".f32 "
                       "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(first), "r"(second));
}

/* On the tensor cores: the columns times ones, and times themselves. Moments come here in
 * bfloat16 alone, whose rounding far exceeds the error of squares that have no shift. */
template <typename Part>
FW_INLINE running add_rows(Part from, int top, int begin, int end, int column) {
    const int lane = THREAD % WARP;
    const fw_u32 ones = FW_EXPAND(fw_pack_, FW_FACTOR, )(1, 1);
    float sums[4] = {}, squares[2][4] = {};
    FW_UNROLL for (int turn = 0; turn < GROUP_ROWS; turn += 16) {
        const int first = top + turn;
        const int offset = handed_offset(first + lane / 16 * 8 + lane % 8,
                                         column + lane / 8 % 2 * 8, Part::COLUMNS);
        fw_u32 pairs[4];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"((fw_u32)__cvta_generic_to_shared(from.start) + offset)
                     : "memory");
        FW_UNROLL for (int i = 0; i < 4; i++) {
            const fw_u32 row = first + i / 2 * 8 + lane % 4 * 2 - begin, count = end - begin;
            pairs[i] &= (row < count ? 0xffffU : 0) | (row + 1 < count ? 0xffff0000U : 0);
        }
        add_product(sums, pairs, ones, ones);
        FW_UNROLL for (int half = 0; half < 2 * FW_KEEPS_MOMENTS; half++) {
            add_product(squares[half], pairs, pairs[half], pairs[half + 2]);
        }
    }
    /* A column's square lies on the diagonal, in one of the four threads that have its sum. */
    const int own = lane / 4, holder = own * 4 + own / 2;
    const float low = __shfl_sync(~0U, own % 2 ? squares[0][1] : squares[0][0], holder);
    const float high = __shfl_sync(~0U, own % 2 ? squares[1][3] : squares[1][2], holder);
    return {0, lane % 2 ? sums[2] : sums[0], lane % 2 ? high : low};
}
#else
#define ROW_LANES 8
#define LANE_COLUMNS CHUNK_COLUMNS
#define OWN_COLUMN (THREAD % ROW_LANES)
#define HAS_COLUMN (OWN_COLUMN < LANE_COLUMNS)

template <typename Part>
FW_INLINE running add_rows(Part from, int top, int begin, int end, int column) {
    const int lane = THREAD % ROW_LANES;
    float terms[CHUNK_COLUMNS];
    running totals[CHUNK_COLUMNS], own = {};
    read_handed<CHUNK_COLUMNS>(from, begin, column, terms);
    FW_UNROLL for (int i = 0; i < CHUNK_COLUMNS; i++) {
        totals[i] = {terms[i], 0, 0};
    }
    FW_UNROLL for (int turn = 0; turn < GROUP_ROWS; turn += ROW_LANES) {
        const int row = top + turn + lane;
        if (row < begin || row >= end)
            continue;
        read_handed<CHUNK_COLUMNS>(from, row, column, terms);
        FW_UNROLL for (int i = 0; i < CHUNK_COLUMNS; i++) {
            add_term(&totals[i], terms[i]);
        }
    }
    FW_UNROLL for (int i = 0; i < CHUNK_COLUMNS; i++) {
        FW_BUTTERFLY(fw_sum_f32, totals[i].sum, ROW_LANES, 1)
        if (FW_KEEPS_MOMENTS)
            FW_BUTTERFLY(fw_sum_f32, totals[i].squares, ROW_LANES, 1)
        own = i == lane ? totals[i] : own;
    }
    return own;
}
#endif

/* The part starts at `first_row` of the result. */
template <typename Part>
FW_INLINE void take_statistics(const fw_arguments *a, job own, Part from, int thread,
                               int first_row) {
    constexpr int in_a_slab = Part::COLUMNS / LANE_COLUMNS * ROW_LANES;
    /* The multiplying warpgroups finish the last tile while the finishers are at the one before. */
    if (FW_HANDS_BACK)
        asm volatile("bar.sync %0, %1;" ::"r"(THREAD < MULTIPLYING_THREADS ? 2 : 3),
                     "n"(Part::THREADS)
                     : "memory");
    FW_ROLLED for (int i = thread; i < (Part::ROWS + GROUP_ROWS - 1) / GROUP_ROWS * in_a_slab;
                   i += Part::THREADS) {
        const int top = i / in_a_slab * GROUP_ROWS,
                  chunk = i % in_a_slab / ROW_LANES * LANE_COLUMNS;
        const int column = own.column + chunk + OWN_COLUMN;
        const int last = min(first_row + top + GROUP_ROWS, FW_M);
        FW_ROLLED for (int begin = max(first_row + top, own.first_own_row), end; begin < last;
                       begin = end) {
            const fw_u32 run = (fw_u32)begin / FW_RUN_ROWS;
            end = min((int)((run + 1) * FW_RUN_ROWS), last);
            const running total = add_rows(from, top, begin - first_row, end - first_row, chunk);
            if (HAS_COLUMN && owns_column(own, column, FW_STATISTICS_COLUMNS))
                save_statistic(a, (fw_u32)begin / GROUP_ROWS + run, column, total, end - begin);
        }
    }
}
