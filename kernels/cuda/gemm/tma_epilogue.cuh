/* One product's epilogue in the TMA GEMM. It is included after that product's hooks, inside a
 * namespace of its own. A thread takes FW_TILE_ROWS vectors at a time, and their loads issue
 * together. Places past an edge are moved to 0, and their results dropped. */

#include "operands.cuh"

#define EACH_VECTOR FW_UNROLL for (int r = 0; r < at_once; r++)

FW_INLINE void load_shared_operands(const fw_arguments *a, fw_tile *tile, fw_place at) {
    constexpr int phase = 0;
    FW_SHARED_LOADS(LOAD)
}

FW_INLINE void load_own_operands(const fw_arguments *a, fw_tile *tile, fw_place at) {
    constexpr int phase = 0;
    FW_ROW_LOADS(LOAD_OF_ROW)
    FW_UNSHARED_LOADS(LOAD)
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
#define STORE(phase, field, type, buffer, is_vector)                         \
    {                                                                        \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                        \
        vector stored;                                                       \
        EACH_LANE {                                                          \
            stored.lanes[lane] = fw_narrow_##type(tile->field[at.e + lane]); \
        }                                                                    \
        *(vector *)(a->buffer + offset_of_##field(a, at)) = stored;          \
    }
    FW_ELEMENT_STORES(STORE)
}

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
FW_INLINE void store_pools(const fw_arguments *a, const fw_tile *tile, const fw_place *places,
                           const bool *live) {
    constexpr int in_a_row = (FW_N + FW_POOLED_COLUMNS - 1) / FW_POOLED_COLUMNS;
    pooled pools[at_once];
    EACH_VECTOR {
        pools[r] = pool_of(tile->out0 + places[r].e, live[r]);
    }
    EACH_VECTOR {
        if (live[r] && places[r].column % FW_POOLED_COLUMNS == 0)
            ((pooled *)FW_POOLS)[(fw_i64)places[r].row * in_a_row +
                                 places[r].column / FW_POOLED_COLUMNS] = pools[r];
    }
}
#endif

/* `row_in_tile` tells where a row of the part lies. `await_part` returns once the part is written,
 * and is called after the first loads, so that those overlap the wait. */
template <typename Part, typename Rows, typename Wait>
FW_INLINE void finish(const fw_arguments *a, job own, Part from, int thread, Rows row_in_tile,
                      Wait await_part) {
#define ANY(...) || true
    constexpr int all = (Part::COLUMNS >> FW_IS_PAIRED) / FW_VECTOR;
    constexpr int in_a_row = IS_POOLED || all * FW_VECTOR < FW_N ? all : FW_N / FW_VECTOR;
    constexpr int vectors = Part::ROWS * in_a_row;
    /* A thread that keeps to its columns loads their own values once, and works on them once. */
    constexpr bool keeps_columns =
        Part::THREADS % in_a_row == 0 ||
        (!IS_POOLED && 2 * in_a_row <= Part::THREADS && (false FW_SHARED_LOADS(ANY)));
    constexpr int threads = Part::THREADS - (keeps_columns ? Part::THREADS % in_a_row : 0);
    constexpr int each = (vectors + threads - 1) / threads;
    constexpr int rounds = (each + FW_TILE_ROWS - 1) / FW_TILE_ROWS;
    constexpr int at_once = (each + rounds - 1) / rounds;
    constexpr bool is_even = rounds * at_once * threads == vectors;
    const bool works = threads == Part::THREADS || thread < threads;
    fw_tile tile;
    EACH_VECTOR {
        const int column = own.column + from.first_column + (fw_u32)thread % in_a_row * FW_VECTOR;
        if (keeps_columns)
            load_shared_operands(a, &tile,
                                 {0, (fw_index)(column < FW_N ? column : 0), 0, (fw_index)r,
                                  (fw_index)(r * FW_VECTOR)});
    }
    FW_ROLLED for (int round = 0; round < rounds; round++) {
        fw_place places[at_once];
        int rows[at_once], columns[at_once];
        bool live[at_once];
        EACH_VECTOR {
            const fw_u32 number = (round * at_once + r) * threads + thread;
            const bool is_inside = works && (is_even || number < vectors);
            rows[r] = is_inside ? number / in_a_row : 0;
            columns[r] = (keeps_columns ? (fw_u32)thread : number) % in_a_row * FW_VECTOR;
            const int within = row_in_tile(rows[r]), row = own.row + within;
            const int column = own.column + from.first_column + columns[r];
            const bool has_row = is_inside && (FW_SPLITS == 1 || within < FW_LEFT_LINES) &&
                                 row >= own.first_own_row && row < FW_M;
            live[r] = has_row && owns_column(own, column, FW_N);
            places[r] = {has_row ? (fw_index)own.matrix * FW_M + row : 0,
                         (fw_index)(column < FW_N ? column : 0), 0, (fw_index)r,
                         (fw_index)(r * FW_VECTOR)};
            if (!keeps_columns)
                load_shared_operands(a, &tile, places[r]);
            load_own_operands(a, &tile, places[r]);
        }
        if (round == 0)
            await_part();
        EACH_VECTOR {
#if FW_HANDS_BACK
            /* It would read a place that another thread is about to write. */
            if (!live[r])
                continue;
#endif
            read_products(a, &tile, places[r], live[r], from, rows[r], columns[r]);
        }
        EACH_VECTOR {
            /* A hook stores what it scatters itself. */
            if (FW_SCATTERS && !live[r])
                continue;
            fw_map_row(0, a, &tile, places[r]);
            EACH_LANE {
                fw_map_element(0, a, &tile, in_lane(places[r], lane));
            }
        }
        EACH_VECTOR {
            if (live[r])
                store_results(a, &tile, places[r]);
        }
#ifdef FW_POOL
        store_pools<at_once>(a, &tile, places, live);
#endif
#ifdef FW_STATISTICS
        EACH_VECTOR {
            if (FW_HANDS_BACK && live[r])
                hand_back<FW_VECTOR>(from, rows[r], columns[r], tile.out0 + places[r].e);
        }
#endif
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
