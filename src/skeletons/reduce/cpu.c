/* Tiling rules for kernels/cpu/cpu_map_reduce.h. None looks at the number of threads, so results
 * do not depend on it. */
#include "base/integer.h"
#include "skeletons/reduce/map_reduce.h"

enum {
    NARROW_VECTOR = 8,
    WIDE_VECTOR = 16,
    CHUNK = 8,
    MAP_STRIP = 1024,
    REDUCE_STRIP = 256,
    /* Short rows are taken several at a time, so that what follows their reductions vectorises. */
    SHORT_ROW_TILE = 1024,
    MOST_SHORT_ROWS = 32,
    /* A tile lives on the stack. */
    TILE_BYTES = 128 * 1024,
    /* Runs shorter than this are not worth cutting a loop for. */
    SHORTEST_PERIOD = 4,
    FEWEST_ELEMENTS_TO_PREFETCH = 1 << 19,
    ENOUGH_TASKS = 128,
    ELEMENTS_IN_A_SPLIT = 1 << 16
};

int64_t fw_choose_period(const fw_survey *survey, bool along_rows) {
    const int variable = along_rows ? FW_ROW : FW_COLUMN;
    const fw_indexes *indexes = &survey->program->indexes;
    int64_t period = 0;
    for (int i = 0; i < survey->accesses.count; i++) {
        int index = survey->accesses.items[i].index;
        int64_t both =
            fw_gcd(period, fw_index_stride(indexes, index, variable, survey->alignment).period);
        if (both >= SHORTEST_PERIOD)
            period = both;
    }
    /* A test for padding is then the same throughout a run, too. */
    for (int i = 0; i < survey->program->values.count; i++) {
        const fw_value *value = &survey->program->values.items[i];
        if (value->kind != FW_VALUE_INSIDE)
            continue;
        const int64_t both = fw_gcd(
            period, fw_index_stride(indexes, value->index, variable, survey->alignment).period);
        if (both >= WIDE_VECTOR)
            period = both;
    }
    return period;
}

/* An upper bound on the tile's bytes for each element. */
static int64_t element_bytes(const fw_survey *survey) {
    int64_t fields = survey->program->stores.count + 2 * survey->reducer_count + survey->draw_count;
    return survey->kept_bytes + fields * (int64_t)sizeof(float);
}

static void tile_along_rows(const fw_survey *survey, fw_tiling *tiling) {
    tiling->chunk = tiling->tile_columns =
        survey->most_columns <= WIDE_VECTOR ? survey->most_columns : CHUNK;
    int64_t strip = survey->reduces ? REDUCE_STRIP : MAP_STRIP;
    while (strip > WIDE_VECTOR && strip * tiling->chunk * element_bytes(survey) > TILE_BYTES)
        strip /= 2;
    const fw_indexes *indexes = &survey->program->indexes;
    tiling->vector = tiling->tile_rows =
        fw_min(strip, fw_size_at(indexes->rows, indexes->ranges.high));
    tiling->keeps_row = survey->most_columns <= tiling->chunk;
}

static void tile_along_columns(const fw_survey *survey, fw_tiling *tiling) {
    tiling->vector = survey->columns >= (int64_t)CHUNK * WIDE_VECTOR ? WIDE_VECTOR : NARROW_VECTOR;
    tiling->chunk = fw_min(CHUNK, fw_ceil_divide(survey->most_columns, tiling->vector));
    int64_t chunk_columns = tiling->chunk * tiling->vector;
    int64_t padded = fw_ceil_divide(survey->most_columns, chunk_columns) * chunk_columns;
    bool pays = survey->sweep_count > 1 || padded <= SHORT_ROW_TILE / 2;
    tiling->keeps_row = pays && padded <= TILE_BYTES / element_bytes(survey);
    tiling->tile_columns = tiling->keeps_row ? padded : chunk_columns;
    tiling->tile_rows =
        tiling->keeps_row ? fw_clamp(SHORT_ROW_TILE / padded, 1, MOST_SHORT_ROWS) : 1;
}

fw_tiling fw_tile_for_cpu(const fw_survey *survey, const fw_target *target, fw_text *source) {
    (void)target;
    fw_tiling tiling = {.groups = 1, .splits = 1, .block_threads = 1};
    bool few_rows = survey->rows < NARROW_VECTOR && survey->columns > WIDE_VECTOR;
    tiling.along_rows = (survey->rows_adjacent && !few_rows) || survey->most_columns < WIDE_VECTOR;
    if (tiling.along_rows)
        tile_along_rows(survey, &tiling);
    else
        tile_along_columns(survey, &tiling);
    tiling.period = fw_choose_period(survey, tiling.along_rows);
    tiling.gap = tiling.block_rows = tiling.tile_rows;

    int64_t chunk_columns = tiling.chunk * (tiling.along_rows ? 1 : tiling.vector);
    if (!tiling.keeps_row && survey->reducer_count) {
        /* A split row is swept again from memory, and a whole one from the cache. */
        int64_t tasks = survey->sweep_count > 1 ? ENOUGH_TASKS / 8 : ENOUGH_TASKS;
        int64_t wanted = tasks / fw_ceil_divide(survey->rows, tiling.tile_rows);
        int64_t possible = survey->columns * tiling.tile_rows / ELEMENTS_IN_A_SPLIT;
        tiling.splits = fw_max(fw_min(wanted, possible), 1);
    }
    int64_t merges = fw_max(fw_ceil_divide(survey->most_columns, chunk_columns), tiling.splits);
    fw_define(source, "PERIOD", tiling.period);
    fw_define(source, "LEVELS", 64 - __builtin_clzll((uint64_t)merges));
    return tiling;
}

void fw_emit_prefetches(fw_text *source, const fw_survey *survey, const fw_tiling *tiling,
                        const fw_parameters *parameters) {
    const fw_indexes *indexes = &survey->program->indexes;
    bool pays = tiling->along_rows && survey->reduces &&
                survey->rows * survey->columns >= FEWEST_ELEMENTS_TO_PREFETCH;
    fw_append(source, "#define FW_PREFETCHES(X)");
    for (int i = 0; pays && i < survey->accesses.count; i++) {
        const fw_access *access = &survey->accesses.items[i];
        fw_stride stride = fw_index_stride(indexes, access->index, FW_ROW, survey->alignment);
        int buffer = fw_ints_find(&parameters->buffers, access->node);
        if (access->is_load && buffer >= 0 && fw_index_at(indexes, access->index)->uses_column &&
            fw_size_is(stride.step, 1))
            fw_append(source, " X(buffer%d, %s)", buffer,
                      fw_emit_plain_index(source->arena, indexes, access->index));
    }
    fw_append(source, "\n");
}
