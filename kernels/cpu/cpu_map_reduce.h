/* The map-and-reduce skeleton on a CPU.
 *
 * A task is one tile of rows, or one split of its columns. Vectors run along the rows or the
 * columns. Each of FW_VECTOR lanes reduces its own terms, and chunks merge pairwise, so that the
 * rounding error grows with the logarithm of the length. Threads share out whole tasks, so their
 * number does not change a bit of the result. */
#include "cpu_rows.h"

#define CHUNK_COLUMNS (FW_ALONG_ROWS ? FW_CHUNK : FW_CHUNK * FW_VECTOR)

#define DECLARE_STATE(at_phase, number, type) type state##number[FW_VECTOR];
typedef struct states {
    FW_REDUCERS(DECLARE_STATE)
    char never_empty;
} states;

/* A binary counter of states: level n holds the merge of 2^n of them. */
typedef struct cascade {
    states levels[FW_LEVELS];
    fw_index count;
} cascade;

/* Merges `count` lanes of `a`, and of `b` from lane `from`, into `both`. */
FW_INLINE void merge(int phase, states *both, const states *a, const states *b, fw_index from,
                     fw_index count) {
#define MERGE(at_phase, number, type)                                                \
    if (phase == (at_phase)) {                                                       \
        EACH_LANE(count) {                                                           \
            both->state##number[lane] =                                              \
                type##_merge(a->state##number[lane], b->state##number[from + lane]); \
        }                                                                            \
    }
    FW_REDUCERS(MERGE)
}

/* Where the next state belongs: the first empty level. */
FW_INLINE states *next_level(cascade *sums) {
    return &sums->levels[__builtin_ctzll(~(fw_u64)sums->count)];
}

FW_INLINE void carry(int phase, cascade *sums, fw_index lanes) {
    states *newest = next_level(sums);
    for (const states *level = sums->levels; level < newest; level++)
        merge(phase, newest, level, newest, 0, lanes);
    sums->count++;
}

FW_INLINE states *total_of(int phase, cascade *sums, fw_index lanes) {
    int lowest = __builtin_ctzll((fw_u64)sums->count);
    states *total = &sums->levels[lowest];
    for (int level = lowest + 1; level < FW_LEVELS; level++)
        if (sums->count >> level & 1)
            merge(phase, total, &sums->levels[level], total, 0, lanes);
    return total;
}

FW_INLINE fw_chunk chunk_of_lane(fw_index start, int columns, fw_index lane) {
    if (FW_ALONG_ROWS)
        return (fw_chunk){columns, FW_VECTOR, start, 1, 1};
    int count =
        columns == CHUNK_COLUMNS ? FW_CHUNK : (columns - (int)lane + FW_VECTOR - 1) / FW_VECTOR;
    return (fw_chunk){count, FW_VECTOR, start + lane, 1, FW_VECTOR};
}

/* Asks for the strip that is read a chunk after this one. */
FW_INLINE void prefetch(const fw_arguments *a, fw_place at) {
    const int is_last = at.column + FW_CHUNK >= FW_COLUMNS;
    at.row += is_last ? FW_TILE_ROWS : 0;
    at.column = is_last ? at.column % FW_CHUNK : at.column + FW_CHUNK;
#define PREFETCH(buffer, index)                                                       \
    FW_UNROLL for (fw_u64 byte = 0; byte < FW_VECTOR * sizeof *a->buffer; byte += 64) \
        __builtin_prefetch((const char *)(a->buffer + (index)) + byte);
    FW_PREFETCHES(PREFETCH)
}

FW_INLINE void map_chunk(int phase, const fw_arguments *a, fw_tile *tile, fw_place at, int columns,
                         fw_index lanes, cascade *sums) {
    if (FW_ALONG_ROWS)
        for (fw_index column = 0; column < columns; column++) {
            const fw_place strip = {
                .row = at.row, .column = at.column + column, .e = column * FW_VECTOR};
            prefetch(a, strip);
            map_elements(phase, a, tile, strip, lanes);
        }
    else
        map_elements(phase, a, tile, at, columns);
    states *found = next_level(sums);
#define REDUCE(at_phase, number, type)                                                       \
    if (phase == (at_phase)) {                                                               \
        EACH_LANE(lanes) {                                                                   \
            found->state##number[lane] = type##_of(tile->term##number + at.e + lane,         \
                                                   chunk_of_lane(at.column, columns, lane)); \
        }                                                                                    \
    }
    FW_REDUCERS(REDUCE)
    carry(phase, sums, lanes);
}

FW_INLINE fw_place place_of_chunk(fw_place row, fw_index chunk) {
    row.column = chunk * CHUNK_COLUMNS;
    row.e = FW_ALONG_ROWS ? 0 : row.r * FW_TILE_COLUMNS + (FW_KEEPS_ROW ? row.column : 0);
    return row;
}

/* Sweeps one split of the columns: of all the task's rows at once, or of row `r` alone. */
FW_INLINE states *sweep(int phase, const fw_arguments *a, fw_tile *tile, task job, fw_index r,
                        cascade *sums) {
    const fw_index lanes = FW_ALONG_ROWS ? job.rows : FW_VECTOR;
    const fw_index whole_chunks = FW_COLUMNS / CHUNK_COLUMNS;
    const fw_place row = place_of_row(job.row, r);
    sums->count = 0;
    for (fw_index chunk = whole_chunks * job.split / FW_SPLITS;
         chunk < whole_chunks * (job.split + 1) / FW_SPLITS; chunk++)
        map_chunk(phase, a, tile, place_of_chunk(row, chunk), CHUNK_COLUMNS, lanes, sums);
    if (job.split == FW_SPLITS - 1 && FW_COLUMNS % CHUNK_COLUMNS != 0)
        map_chunk(phase, a, tile, place_of_chunk(row, whole_chunks),
                  (int)(FW_COLUMNS % CHUNK_COLUMNS), lanes, sums);
    states *total = total_of(phase, sums, lanes);
    if (!FW_ALONG_ROWS) {
        FW_UNROLL for (int half = FW_VECTOR / 2; half > 0; half /= 2) {
            merge(phase, total, total, total, half, half);
        }
    }
    return total;
}

FW_INLINE states *gather_partials(int phase, const fw_arguments *a, fw_index row, fw_index rows,
                                  cascade *sums) {
#define FETCH(at_phase, number, type)                                       \
    if (phase == (at_phase))                                                \
        __builtin_memcpy(next_level(sums)->state##number,                   \
                         FW_PARTIALS(number, type) + split * FW_ROWS + row, \
                         (fw_u64)rows * sizeof(type));
    sums->count = 0;
    for (fw_index split = 0; split < FW_SPLITS; split++) {
        FW_REDUCERS(FETCH)
        carry(phase, sums, rows);
    }
    return total_of(phase, sums, rows);
}

/* Returns 0 when this launch is done with the task. With splits, launch n sweeps phase n alone, and
 * takes the earlier phases' states from the launches before it. */
FW_INLINE int run_phase(int phase, const fw_arguments *a, fw_tile *tile, cascade *sums, task job) {
    map_rows(phase, a, tile, job);
    if (phase >= FW_SWEEPS)
        return 0;
    const int swept_before = FW_SPLITS > 1 && phase < FW_LAST_PHASE && phase < a->launch;
    const int goes_on = FW_SPLITS == 1 || swept_before;
    const fw_index rows = FW_ALONG_ROWS ? job.rows : 1;
    for (fw_index r = 0; r < job.rows; r += rows) {
        const states *total = swept_before ? gather_partials(phase, a, job.row + r, rows, sums)
                                           : sweep(phase, a, tile, job, r, sums);
#define PUBLISH(at_phase, number, type)                                                           \
    if (phase == (at_phase))                                                                      \
        __builtin_memcpy(goes_on ? tile->state##number + r                                        \
                                 : FW_PARTIALS(number, type) + job.split * FW_ROWS + job.row + r, \
                         total->state##number, (fw_u64)rows * sizeof(type));
        FW_REDUCERS(PUBLISH)
    }
    return goes_on;
}

static __attribute__((noinline)) void run_tasks(const fw_arguments *shared, fw_index first,
                                                fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    const fw_index splits = FW_SPLITS > 1 ? a->splits : 1;
    fw_tile tile;
    _Alignas(64) cascade sums;
    for (fw_index number = first; number < end; number++) {
        task job = {number / splits * FW_TILE_ROWS, FW_TILE_ROWS, number % splits};
        if (FW_ROWS % FW_TILE_ROWS != 0)
            job.rows = smaller(FW_TILE_ROWS, FW_ROWS - job.row);
#define RUN(phase)                               \
    if (!run_phase(phase, a, &tile, &sums, job)) \
        continue;
        FW_PHASES(RUN)
    }
}

#define PARTS_FOR_A_THREAD 1
#define TASK_COUNT ((FW_ROWS + FW_TILE_ROWS - 1) / FW_TILE_ROWS * a->splits)
#include "cpu_tasks.h"
