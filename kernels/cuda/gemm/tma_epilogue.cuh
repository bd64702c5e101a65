/* One product's epilogue in the TMA GEMM. It is included after that product's hooks, inside a
 * namespace of its own. A thread works on FW_TILE_ROWS vectors at a time. Places past an edge are
 * moved to 0, and their results dropped.
 *
 * Beside TMA's traffic a load takes microseconds. So a round first loads FW_HELD_BYTES for each
 * thread, and holds them packed until their turn. */

#include "operands.cuh"

#define EACH_VECTOR FW_UNROLL for (int r = 0; r < at_once; r++)

/* Where one of a thread's vectors lies, in the result and in the part. */
typedef struct spot {
    fw_place at;
    int row, column;
    bool is_inside, is_live; /* the part; the result */
} spot;

FW_INLINE void load_shared_operands(const fw_arguments *a, fw_tile *tile, fw_place at) {
    constexpr int phase = 0;
    FW_SHARED_LOADS(LOAD)
}

/* In words, since halves would be unpacked where they are loaded. */
#define WORDS_OF(type, is_vector) ((is_vector)*FW_VECTOR * (int)sizeof(fw_stored_##type) / 4)

typedef struct held_operands {
#define DECLARE_HELD(phase, field, type, buffer, is_vector) \
    FW_VECTOR_OF(i32, WORDS_OF(type, is_vector) ? WORDS_OF(type, is_vector) : 1) field;
    FW_UNSHARED_LOADS(DECLARE_HELD)
} held_operands;

FW_INLINE held_operands hold_operands(const fw_arguments *a, fw_place at) {
#define HOLD(phase, field, type, buffer, is_vector) \
    if (WORDS_OF(type, is_vector))                  \
        held.field = *(const decltype(held.field) *)(a->buffer + offset_of_##field(a, at));
    held_operands held;
    FW_UNSHARED_LOADS(HOLD)
    return held;
}

FW_INLINE void load_own_operands(const fw_arguments *a, fw_tile *tile, fw_place at,
                                 held_operands held) {
#define UNPACK(at_phase, field, type, buffer, is_vector)                    \
    if constexpr (WORDS_OF(type, is_vector) > 0) {                          \
        FW_VECTOR_OF(type, FW_VECTOR) loaded;                               \
        memcpy(&loaded, &held.field, sizeof loaded);                        \
        EACH_LANE {                                                         \
            tile->field[at.e + lane] = fw_widen_##type(loaded.lanes[lane]); \
        }                                                                   \
    } else {                                                                \
        LOAD(at_phase, field, type, buffer, is_vector)                      \
    }
    constexpr int phase = 0;
    FW_ROW_LOADS(LOAD_OF_ROW)
    FW_UNSHARED_LOADS(UNPACK)
}

/* A value may be the partner's, or that of a nearby column. `row` and `column` are in the part. */
template <typename Part>
FW_INLINE void read_products(const fw_arguments *a, fw_tile *tile, fw_place at, bool is_live,
                             Part from, int row, int column) {
#define READ(field, is_partners, is_vector)                                                    \
    FW_UNROLL for (int lane = 0; lane < ((is_vector) ? 1 : FW_VECTOR); lane++) {               \
        const fw_index read = offset_of_##field(a, in_lane(at, lane));                         \
        const int shift = is_live ? (int)(read - at.row * FW_N - at.column) : 0;               \
        read_handed<(is_vector) ? FW_VECTOR : 1>(                                              \
            from, row, column + shift + (is_partners)*OWN_COLUMNS, tile->field + at.e + lane); \
    }
#ifdef FW_ELEMENT_PIPES
    FW_ELEMENT_PIPES(READ)
#endif
}

FW_INLINE void store_results(const fw_arguments *a, const fw_tile *tile, fw_place at) {
    FW_ELEMENT_STORES(STORE_VECTOR)
}

#ifdef FW_POOLS_SQUARES
constexpr int ROWS_TOGETHER = FW_SQUARE_ROWS;
#else
constexpr int ROWS_TOGETHER = 1;
#endif

#ifndef FW_POOL
constexpr bool IS_POOLED = false;
#else
constexpr bool IS_POOLED = true;

#define MERGE(type, state) FW_BUTTERFLY(type, state, FW_POOLED_COLUMNS / FW_VECTOR, 1)
#define TERMS(is_live) (fw_chunk{(is_live) ? FW_VECTOR : 0, 1, 0, 1, 1})

/* Neighbouring threads hold the columns of one pool. */
#if FW_POOLS_SOFTMAX
typedef FW_VECTOR_OF(f32, 2) pooled;

/* The peak is shared first, which spares the merges their exponentials. */
FW_INLINE pooled pool_of(const float *terms, bool is_live) {
    float peak = fw_largest_f32_of(terms, TERMS(true)), sum = 0;
    peak = is_live ? peak : -FW_INFINITY;
    MERGE(fw_largest_f32, peak)
    EACH_LANE {
        sum += fw_decay_f32(terms[lane] - fw_exponentials_f32_shift(peak));
    }
    sum = is_live ? sum : 0;
    MERGE(fw_sum_f32, sum)
    return {{peak, sum}};
}
#else
typedef float pooled;

FW_INLINE pooled pool_of(const float *terms, bool is_live) {
    FW_POOL state = FW_EXPAND(, FW_POOL, _of)(terms, TERMS(is_live));
    MERGE(FW_POOL, state)
    return FW_POOLED(state);
}
#endif

/* No store comes between the vectors' shuffles, so that those overlap. */
template <int at_once>
FW_INLINE void store_pools(const fw_arguments *a, const fw_tile *tile, const spot *spots) {
    constexpr int in_a_row = (FW_N + FW_POOLED_COLUMNS - 1) / FW_POOLED_COLUMNS;
    pooled pools[at_once];
    EACH_VECTOR {
        pools[r] = pool_of(tile->out0 + spots[r].at.e, spots[r].is_live);
    }
    EACH_VECTOR {
        if (spots[r].is_live && spots[r].at.column % FW_POOLED_COLUMNS == 0)
            ((pooled *)FW_POOLS)[(fw_i64)spots[r].at.row * in_a_row +
                                 spots[r].at.column / FW_POOLED_COLUMNS] = pools[r];
    }
}
#endif

template <int at_once, typename Part>
FW_INLINE void finish_vectors(const fw_arguments *a, Part from, fw_tile *tile, const spot *spots) {
    EACH_VECTOR {
#if FW_HANDS_BACK
        /* It would read a place that another thread is about to write. */
        if (!spots[r].is_inside)
            continue;
#endif
        read_products(a, tile, spots[r].at, spots[r].is_live, from, spots[r].row, spots[r].column);
    }
    EACH_VECTOR {
        /* A hook stores what it scatters itself. */
        if (FW_SCATTERS && !spots[r].is_live)
            continue;
        fw_map_row(0, a, tile, spots[r].at);
        EACH_LANE {
            fw_map_element(0, a, tile, in_lane(spots[r].at, lane));
        }
    }
    EACH_VECTOR {
        if (spots[r].is_live)
            store_results(a, tile, spots[r].at);
#if FW_HANDS_BACK
        if (spots[r].is_inside)
            hand_back<FW_VECTOR>(from, spots[r].row, spots[r].column, tile->out0 + spots[r].at.e);
#endif
    }
#ifdef FW_POOL
    store_pools<at_once>(a, tile, spots);
#elif defined(FW_POOLS_SQUARES)
    squares::pool(a, spots->at, spots->is_live, tile->out0);
#endif
}

/* `row_in_tile` tells where a row of the part lies. `await_part` returns once the part is written,
 * and is called after the first loads, so that those overlap the wait. */
template <typename Part, typename Rows, typename Wait>
FW_INLINE void finish(const fw_arguments *a, job own, Part from, int thread, Rows row_in_tile,
                      Wait await_part) {
#define ANY(...) || true
#define ADD_WORDS(phase, field, type, buffer, is_vector) +WORDS_OF(type, is_vector)
    constexpr int all = (Part::COLUMNS >> FW_IS_PAIRED) / FW_VECTOR;
    constexpr int in_a_row = IS_POOLED || all * FW_VECTOR < FW_N ? all : FW_N / FW_VECTOR;
    /* For a pool of squares, a thread takes a vector from each quarter of the rows at once. */
    constexpr int rows = Part::ROWS / ROWS_TOGETHER, vectors = rows * in_a_row;
    /* A thread that keeps to its columns loads their own values once, and works on them once. */
    constexpr bool keeps_columns =
        Part::THREADS % in_a_row == 0 ||
        (!IS_POOLED && 2 * in_a_row <= Part::THREADS && (false FW_SHARED_LOADS(ANY)));
    constexpr int threads = Part::THREADS - (keeps_columns ? Part::THREADS % in_a_row : 0);
    constexpr int each = TILES_IN(vectors, threads) * ROWS_TOGETHER;
    constexpr int at_once = TILES_IN(each, TILES_IN(each, FW_TILE_ROWS));
    constexpr int batch_bytes = (0 FW_UNSHARED_LOADS(ADD_WORDS)) * 4 * at_once;
    constexpr int most_batches =
        batch_bytes && batch_bytes < FW_HELD_BYTES ? FW_HELD_BYTES / batch_bytes : 1;
    constexpr int rounds = TILES_IN(each, at_once * most_batches);
    constexpr int batches = TILES_IN(each, at_once * rounds);
    const auto spot_of = [&](int thread, int turn, int r) {
        const int step = (turn * at_once + r) / ROWS_TOGETHER;
        const fw_u32 number = step * threads + thread;
        const bool is_inside = (threads == Part::THREADS || thread < threads) &&
                               (rounds * batches * at_once * threads == vectors * ROWS_TOGETHER ||
                                (step + 1) * threads <= vectors || number < vectors);
        const int in_part = (keeps_columns ? step * (threads / in_a_row) + (fw_u32)thread / in_a_row
                                           : number / in_a_row) +
                            r % ROWS_TOGETHER * rows;
        const int along = (keeps_columns ? (fw_u32)thread : number) % in_a_row * FW_VECTOR;
        const int within = row_in_tile(in_part), row = own.row + among_squares(within);
        const int column = own.column + from.first_column + along;
        const bool has_row = is_inside && (FW_SPLITS == 1 || within < FW_LEFT_LINES) &&
                             row >= own.first_own_row && row < FW_M;
        return spot{{has_row ? (fw_index)own.matrix * FW_M + row : 0,
                     (fw_index)(column < FW_N ? column : 0), 0, (fw_index)r,
                     (fw_index)(r * FW_VECTOR)},
                    is_inside ? in_part : 0,
                    along,
                    is_inside,
                    has_row && owns_column(own, column, FW_N)};
    };
    const auto afresh = [&] {
        return batches > 1 ? (int)fresh_thread() - (THREAD - thread) : thread;
    };
    fw_tile tile;
    EACH_VECTOR {
        if (keeps_columns)
            load_shared_operands(a, &tile, spot_of(thread, 0, r).at);
    }
    FW_ROLLED for (int round = 0; round < rounds; round++) {
        const int holder = afresh();
        held_operands held[batches][at_once];
        FW_UNROLL for (int batch = 0; batch < batches; batch++) EACH_VECTOR {
            held[batch][r] = hold_operands(a, spot_of(holder, round * batches + batch, r).at);
        }
        if (round == 0)
            await_part();
        FW_UNROLL for (int batch = 0; batch < batches; batch++) {
            const int again = afresh();
            spot spots[at_once];
            EACH_VECTOR {
                spots[r] = spot_of(again, round * batches + batch, r);
                if (!keeps_columns)
                    load_shared_operands(a, &tile, spots[r].at);
                load_own_operands(a, &tile, spots[r].at, held[batch][r]);
            }
            finish_vectors<at_once>(a, from, &tile, spots);
        }
    }
#ifdef FW_STATISTICS
    take_statistics(a, own, from, thread, own.row + row_in_tile(0));
#endif
}

/* Has the L2 cache fetch what a later tile's epilogue will load, as the few threads that run it
 * could not hide the memory's latency. An operand's line of the cache serves several vectors. */
FW_INLINE void prefetch_operands(const fw_arguments *a, job own, int thread) {
#define PREFETCH(phase, field, type, buffer, is_vector)                                      \
    if (is_vector) {                                                                         \
        constexpr int run = FW_BOX_LINE_BYTES / sizeof(fw_stored_##type),                    \
                      runs = (OWN_COLUMNS + run - 1) / run;                                  \
        FW_ROLLED for (fw_u32 i = thread; i < FW_TILE_M * runs; i += FW_FINISHERS) {         \
            const int row = own.row + i / runs, column = own.column + i % runs * run;        \
            const fw_place at = {(fw_index)own.matrix * FW_M + row, (fw_index)column};       \
            if (row < FW_M && column < FW_N)                                                 \
                asm volatile(                                                                \
                    "prefetch.global.L2 [%0];" ::"l"(a->buffer + offset_of_##field(a, at))); \
        }                                                                                    \
    }
    FW_UNSHARED_LOADS(PREFETCH)
}

FW_INLINE void prefetch_bias(const fw_arguments *a, job own, int in_tile) {
    if (in_tile < OWN_COLUMNS)
        own_bias::prefetch(a, own.column + in_tile);
    else
        partners_bias::prefetch(a, own.column + in_tile - OWN_COLUMNS);
}

FW_INLINE float bias_at(const fw_arguments *a, job own, int in_tile) {
    return in_tile < OWN_COLUMNS ? own_bias::at_column(a, own.column + in_tile)
                                 : partners_bias::at_column(a, own.column + in_tile - OWN_COLUMNS);
}

#undef FW_N
#undef FW_SCATTERS
#undef FW_TILE_ROWS
#include "forget_hooks.h"
