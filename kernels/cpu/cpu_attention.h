/* Attention on a CPU. A task takes FW_TILE_QUERIES queries through all the keys, a block at a time,
 * with a running softmax. Vectors run along the queries. So keys and values are read where they
 * lie, and no reduction crosses a vector's lanes. */
#include "cpu_vectors.h"

enum {
    QUERIES = FW_TILE_QUERIES,
    KEYS = 96,
    LANES = WIDEST / sizeof(float),
    /* The sums in registers are so many lines of so many vectors. */
    VECTORS = WIDEST == 64 ? QUERIES / LANES : 2,
    LINES = WIDEST == 64 && VECTORS <= 2 ? 8 : 6
};
typedef float vector __attribute__((vector_size(WIDEST), may_alias));
typedef float line[QUERIES];

#define EACH_QUERY _Pragma("omp simd") for (int q = 0; q < QUERIES; q++)
#define widen FW_EXPAND(fw_widen_, FW_DTYPE, )
#define narrow FW_EXPAND(fw_narrow_, FW_DTYPE, )

typedef struct scalars {
    const float *first;
    fw_i64 line_stride, depth_stride;
} scalars;

/* With `decays`, it adds to what the results held, times those. */
FW_INLINE CONTRACTED void multiply_lines(int lines, int depth, scalars left, const line *right,
                                         const float *decays, line *results) {
    CONTRACT_HERE
    for (int start = 0; start < QUERIES; start += VECTORS * LANES) {
        vector sums[LINES][VECTORS] = {{{0}}};
        _Pragma("GCC unroll 2") for (fw_i64 k = 0; k < depth; k++) {
            FW_UNROLL for (int i = 0; i < lines; i++) {
                const float scalar = left.first[i * left.line_stride + k * left.depth_stride];
                FW_UNROLL for (int v = 0; v < VECTORS; v++) {
                    sums[i][v] += scalar * ((const vector *)(right[k] + start))[v];
                }
            }
        }
        FW_UNROLL for (int i = 0; i < lines; i++) {
            FW_UNROLL for (int v = 0; v < VECTORS; v++) {
                vector *result = (vector *)(results[i] + start) + v;
                if (decays)
                    sums[i][v] += *result * ((const vector *)(decays + start))[v];
                *result = sums[i][v];
            }
        }
    }
}

FW_INLINE CONTRACTED void multiply(int lines, int depth, scalars left, const line *right,
                                   const float *decays, line *results) {
    int i = 0;
    for (; i + LINES <= lines; i += LINES, left.first += LINES * left.line_stride)
        multiply_lines(LINES, depth, left, right, decays, results + i);
    for (; i + 2 <= lines; i += 2, left.first += 2 * left.line_stride)
        multiply_lines(2, depth, left, right, decays, results + i);
    if (i < lines)
        multiply_lines(1, depth, left, right, decays, results + i);
}

/* So many lines of keys or values as floats, which half precision puts in `room`. */
FW_INLINE scalars lines_of(matrix from, fw_index first, int count, int width, float *room) {
    if (sizeof(stored) == sizeof(float))
        return (scalars){(const float *)(from.start + first * from.pitch), from.pitch, 1};
    for (int i = 0; i < count; i++)
        for (int d = 0; d < width; d++)
            room[i * width + d] = widen(from.start[(first + i) * from.pitch + d]);
    return (scalars){room, width, 1};
}

/* A block of the scores. The hooks' rows are keys. */
typedef struct block {
    fw_index matrix, first_query, first_key;
    int queries, keys;
} block;

FW_INLINE fw_place place_of(block own, int key, int query) {
    return (fw_place){own.first_key + key, own.first_query, query, 0, query, .matrix = own.matrix};
}

static int is_masked_whole(const fw_arguments *a, block own) {
#if FW_HAS_MASK
    for (int k = 0; k < own.keys; k++) {
        fw_tile1 tile;
        int are_masked = 1;
        fw_map_row1(0, a, &tile, place_of(own, k, 0));
        for (int q = 0; q < own.queries; q++) {
            fw_place at = place_of(own, k, q);
            at.e = 0;
            fw_map_element1(0, a, &tile, at);
            are_masked &= FW_IS_MASKED(tile);
        }
        if (!are_masked)
            return 0;
    }
#endif
    return FW_HAS_MASK;
}

static int are_finite(matrix from, block own, int width) {
    int all = 1;
    for (int k = 0; k < own.keys; k++)
        for (int d = 0; d < width; d++)
            all &= fabsf(widen(from.start[(own.first_key + k) * from.pitch + d])) < FW_INFINITY;
    return all;
}

/* A NaN or an infinity spreads even through a weight of zero. */
static int may_skip(const fw_arguments *a, block own) {
    return is_masked_whole(a, own) && are_finite(keys_of(a, own.matrix), own, FW_WIDTH) &&
           are_finite(values_of(a, own.matrix), own, FW_VALUE_WIDTH);
}

static void make_logits(const fw_arguments *a, block own, line *scores) {
    for (int k = 0; k < own.keys; k++) {
        fw_tile0 tile;
#if FW_READS_SCORES
        EACH_QUERY tile.piped[q] = scores[k][q];
#endif
        fw_map_row0(0, a, &tile, place_of(own, k, 0));
        if (own.queries == QUERIES) {
            EACH_QUERY fw_map_element0(0, a, &tile, place_of(own, k, q));
        } else {
            EACH_QUERY tile.out0[q] = 0;
#pragma omp simd
            for (int q = 0; q < own.queries; q++)
                fw_map_element0(0, a, &tile, place_of(own, k, q));
        }
        const fw_index gap = own.first_key + k - own.first_query;
        const int hidden = FW_IS_CAUSAL && gap > 0 ? (int)gap : 0;
        EACH_QUERY scores[k][q] = q >= hidden ? tile.out0[q] : FW_HAS_SOFTMAX ? -FW_INFINITY : 0;
    }
}

typedef struct softmax {
    FW_FIELD line peaks, totals, decays;
} softmax;

/* Masked logits give exact zeros, and no weight is so small that its products are slow. */
FW_INLINE float weight_of(float gap) {
    const float weight = fw_decay_f32(gap), tiny = gap == gap ? 0 : gap;
    return gap > -43 ? weight : tiny;
}

static void weigh(int keys, line *restrict logits, softmax *restrict rows) {
    FW_FIELD line bases, totals;
    EACH_QUERY bases[q] = rows->peaks[q];
    for (int k = 0; k < keys; k++)
        EACH_QUERY bases[q] = logits[k][q] > bases[q] ? logits[k][q] : bases[q];
    EACH_QUERY {
        const float peak = bases[q];
        bases[q] = peak == -FW_INFINITY ? 0 : peak;
        rows->decays[q] = weight_of(rows->peaks[q] - bases[q]);
        rows->peaks[q] = peak;
        totals[q] = 0;
    }
    for (int k = 0; k < keys; k++)
        EACH_QUERY totals[q] += logits[k][q] = weight_of(logits[k][q] - bases[q]);
    EACH_QUERY rows->totals[q] = rows->totals[q] * rows->decays[q] + totals[q];
}

static CONTRACTED void take_block(const fw_arguments *a, block own, const line *queries,
                                  softmax *rows, line *sums) {
    FW_FIELD line scores[KEYS];
    float room[sizeof(stored) == sizeof(float) ? 1 : KEYS * (FW_WIDTH + FW_VALUE_WIDTH)];
    multiply(own.keys, FW_WIDTH,
             lines_of(keys_of(a, own.matrix), own.first_key, own.keys, FW_WIDTH, room), queries, 0,
             scores);
    make_logits(a, own, scores);
    if (FW_HAS_SOFTMAX)
        weigh(own.keys, scores, rows);
    const scalars values =
        lines_of(values_of(a, own.matrix), own.first_key, own.keys, FW_VALUE_WIDTH, room);
    multiply(FW_VALUE_WIDTH, own.keys, (scalars){values.first, 1, values.line_stride},
             (const line *)scores, rows->decays, sums);
}

static void store_results(const fw_arguments *a, block own, const softmax *rows, const line *sums) {
    const matrix results = results_of(a, own.matrix);
    for (int q = 0; q < own.queries; q++) {
        const float total = rows->totals[q];
        const float share = !FW_HAS_SOFTMAX ? 1 : FW_IS_SAFE && total == 0 ? 0 : 1 / total;
        stored *result = results.start + (own.first_query + q) * results.pitch;
        for (int d = 0; d < FW_VALUE_WIDTH; d++)
            result[d] = narrow(sums[d][q] * share);
#ifdef FW_COMPANIONS
        FW_COMPANIONS[own.matrix * FW_QUERIES + own.first_query + q] =
            total == 0 ? 0 : rows->peaks[q] + logf(total);
#endif
    }
}

#define TILES ((FW_QUERIES + QUERIES - 1) / QUERIES)

FW_INLINE int at_most(fw_index count, int most) {
    return count < most ? (int)count : most;
}

static void run_task(const fw_arguments *a, fw_index task) {
    block own = {task / TILES, task % TILES * QUERIES};
    own.queries = at_most(FW_QUERIES - own.first_query, QUERIES);
    FW_FIELD line queries[FW_WIDTH], sums[FW_VALUE_WIDTH] = {{0}};
    softmax rows;
    const matrix given = queries_of(a, own.matrix);
    for (int q = 0; q < QUERIES; q++) {
        const stored *query =
            given.start + (own.first_query + at_most(q, own.queries - 1)) * given.pitch;
        for (int d = 0; d < FW_WIDTH; d++)
            queries[d][q] = widen(query[d]);
        rows.peaks[q] = -FW_INFINITY;
        rows.totals[q] = 0;
        rows.decays[q] = 1;
    }
    const fw_index seen = own.first_query + own.queries;
    const fw_index end = FW_IS_CAUSAL && seen < FW_KEYS ? seen : FW_KEYS;
    for (int has_taken = 0; own.first_key < end; own.first_key += KEYS) {
        own.keys = at_most(end - own.first_key, KEYS);
        /* A query that is NaN spoils even a row that is masked whole. One block shows that. */
        if ((has_taken || own.first_key + KEYS < end) && may_skip(a, own))
            continue;
        take_block(a, own, (const line *)queries, &rows, sums);
        has_taken = 1;
    }
    store_results(a, own, &rows, (const line *)sums);
}

static void run_tasks(const fw_arguments *a, fw_index first, fw_index end) {
    for (fw_index task = first; task < end; task++)
        run_task(a, task);
}

#define TASK_COUNT ((fw_index)FW_MATRICES * TILES)
#define PARTS_FOR_A_THREAD 8
#include "cpu_tasks.h"
