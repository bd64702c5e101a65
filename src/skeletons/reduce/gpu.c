/* Tiling rules for kernels/cuda/reduce/map_reduce.cuh. */
#include <math.h>

#include "base/integer.h"
#include "skeletons/reduce/map_reduce.h"

enum {
    BLOCK = 256,
    LARGEST_BLOCK = 1024,
    MAX_VECTOR = 8,
    /* What a thread should have in flight to keep memory busy. */
    MAP_BYTES_IN_FLIGHT = 16,
    REDUCE_BYTES_IN_FLIGHT = 64,
    /* What a thread may hold in registers: loaded values, and values kept between phases. */
    LOADED_BYTES = 192,
    KEPT_BYTES = 128,
    /* A split is worth its second launch if each thread still has this many chunks. */
    CHUNKS_IN_A_SPLIT = 4,
    MAX_SPLITS_A_LANE = 16,
    /* Gathering more states than this costs a block more than a launch that merges them. */
    FEW_SPLITS_A_LANE = 2,
    /* Whole waves, whether a multiprocessor has room for two blocks or three. */
    BLOCKS_A_MULTIPROCESSOR = 6,
    STATES_OF_A_MERGER = 4,
    WAVES = 4,
    MANY_VECTORS = 8192,
    FEWEST_SLOTS = 8, /* of vectors, which fill a line of the cache */
    /* Serial sums longer than this go in two levels. */
    MOST_ADDITIONS = 16,
    SHORT_CHAIN = 8,
    FEW_ACCESSES = 6,
    WORDS_IN_A_BLOCK = 4,
    SUMMING_THREADS = 512, /* that a multiprocessor has registers for */
    MOST_TURNS = 48,
    CLUSTER = 8,
    MOST_CACHED_VECTORS = 4,
    CACHED_COLUMNS_OF_A_BLOCK = 3 << 13,
    MOST_CACHED_COLUMNS = 3 << 18
};

typedef struct plan {
    const fw_survey *survey;
    fw_tiling tiling;
    int64_t machine_threads;
    int64_t lanes;   /* threads that share a row */
    int64_t unroll;  /* vectors of a row that a thread takes at once */
    int64_t cluster; /* blocks that share a row, if any do */
} plan;

int64_t fw_choose_vector(const fw_survey *survey, bool along_rows) {
    const fw_indexes *indexes = &survey->program->indexes;
    int64_t factor =
        fw_known_factor(along_rows ? indexes->rows : indexes->columns, survey->alignment);
    int widest = 1;
    for (int i = 0; i < survey->accesses.count; i++)
        if (survey->accesses.items[i].traffic >= 1)
            widest = (int)fw_max(widest, survey->accesses.items[i].bytes);
    fw_lanes lanes = {along_rows ? FW_ROW : FW_COLUMN, 0, survey->alignment};
    int64_t most = fw_min(MAX_VECTOR, FW_VECTOR_BYTES / (survey->accesses.count ? widest : 4));
    for (lanes.period = fw_gcd(most, factor); lanes.period > 1; lanes.period /= 2) {
        double lead = 0;
        for (int i = 0; i < survey->accesses.count; i++) {
            const fw_access *access = &survey->accesses.items[i];
            bool vector = fw_is_vector_access(survey->program, &lanes, access->node, access->index);
            lead += vector ? access->traffic : -access->traffic;
        }
        if (lead >= 0)
            break;
    }
    return lanes.period;
}

/* The bytes that an element loads from memory. A sliding window's loads mostly hit the L1 cache. */
static double loaded_traffic(const fw_survey *survey) {
    const fw_program *program = survey->program;
    double total = 0;
    for (int n = 0; n < program->loaded.count; n++) {
        const int node = program->loaded.items[n];
        const double bytes = (double)fw_size_at(fw_node_elements(program->graph, node),
                                                program->indexes.ranges.low) *
                             fw_dtypes[fw_node_at(program->graph, node)->dtype].bytes;
        double traffic = 0;
        for (const fw_access *access = survey->accesses.items;
             access < survey->accesses.items + survey->accesses.count; access++)
            traffic += access->is_load && access->node == node ? access->traffic : 0;
        total += survey->reduces ? traffic : fmin(traffic, round(bytes / (double)survey->rows));
    }
    return total;
}

/* How many vectors a thread should take at once to have `bytes` in flight. */
static int64_t vectors_at_once(const plan *in, int64_t bytes) {
    const double traffic = loaded_traffic(in->survey);
    int64_t held = 0;
    for (int i = 0; i < in->survey->accesses.count; i++) {
        const fw_access *access = &in->survey->accesses.items[i];
        held += access->is_load ? fw_max(access->bytes, 4) : 0;
    }
    int64_t vector = in->tiling.vector;
    int64_t wanted = bytes / (fw_max((int64_t)traffic, 2) * vector);
    int64_t affordable = LOADED_BYTES / (fw_max(held, 4) * vector);
    return fw_power_of_two_at_least(fw_max(fw_min(wanted, affordable), 1) + 1) / 2;
}

/* Large draws cost a quarter if a thread takes the four rows that share each Philox block. */
static void share_draws(plan *in) {
    const fw_survey *survey = in->survey;
    /* A scatter's places past the edge store too, and so must draw what the first place does. */
    if (!survey->program->stores.count)
        return;
    for (int i = 0; i < survey->program->values.count && !in->tiling.shares_draws; i++) {
        const fw_value *value = fw_value_at(survey->program, i);
        int64_t gap = value->kind == FW_VALUE_DRAW ? fw_sibling_gap(survey->program, value) : 0;
        if (gap && survey->rows >= gap &&
            (!in->tiling.along_rows || gap % in->tiling.vector == 0)) {
            in->tiling.shares_draws = true;
            in->tiling.groups = WORDS_IN_A_BLOCK;
            in->tiling.gap = gap;
        }
    }
}

static void tile_map(plan *in, fw_text *source) {
    if (fw_tile_transposition(in->survey, &in->tiling, source))
        return;
    int64_t vectors = in->survey->rows / in->tiling.vector;
    if (!in->tiling.shares_draws)
        in->tiling.groups =
            fw_clamp(vectors / in->machine_threads, 1, vectors_at_once(in, MAP_BYTES_IN_FLIGHT));
    in->tiling.block_threads = vectors < in->machine_threads ? BLOCK / 2 : BLOCK;
}

/* Neighbouring threads take neighbouring columns. */
static void tile_inner(plan *in) {
    const fw_survey *survey = in->survey;
    fw_tiling *tiling = &in->tiling;
    int64_t vectors = survey->columns / tiling->vector;
    int64_t most_vectors = survey->most_columns / tiling->vector;
    int64_t at_once = vectors_at_once(in, REDUCE_BYTES_IN_FLIGHT);
    in->unroll = fw_max(at_once / tiling->groups, 1);
    /* Fewer lanes than fill a 32-byte sector would fetch it twice. */
    int64_t fewest_lanes = fw_min(fw_power_of_two_at_least(vectors) / 2, 2);
    in->lanes = fw_power_of_two_at_least(fw_max(fw_ceil_divide(vectors, in->unroll), fewest_lanes));
    while (in->lanes < vectors && survey->rows * in->lanes < in->machine_threads / 2)
        in->lanes *= 2;
    in->lanes = fw_min(in->lanes, BLOCK);
    /* Merging lanes costs as much for half precision, whose rows take half the time to load. */
    if (survey->sweep_count == 1 && tiling->vector == MAX_VECTOR && in->lanes >= FW_WARP &&
        survey->rows * in->lanes >= WAVES * in->machine_threads)
        in->lanes /= 2;
    if (survey->sweep_count > 1) {
        int64_t most_unroll = KEPT_BYTES / (fw_max(survey->live_bytes, 4) * tiling->vector);
        most_unroll = fw_max(most_unroll / tiling->groups, 1);
        int64_t lanes = fw_power_of_two_at_least(fw_ceil_divide(most_vectors, most_unroll));
        /* The largest block leaves a thread 64 registers, too few for a generator as well. */
        if (lanes <= (survey->draw_count ? LARGEST_BLOCK / 2 : LARGEST_BLOCK) &&
            vectors == most_vectors) {
            in->lanes = fw_max(in->lanes, lanes);
            in->unroll = most_unroll;
        }
    }
    in->unroll = fw_min(in->unroll, fw_ceil_divide(most_vectors, in->lanes));
    tiling->block_threads = fw_max(in->lanes, BLOCK / 2);
    if (!tiling->shares_draws)
        tiling->groups = fw_clamp(survey->rows * in->lanes / in->machine_threads, 1,
                                  fw_clamp(at_once / in->unroll, 1, 2));
}

/* A thread holds each sum of each of its columns, so it takes few columns of one row at a time. The
 * blocks come in whole waves, and each takes so few turns that its sums stay accurate. */
static void tile_with_column_sums(plan *in, int64_t multiprocessors, fw_text *source) {
    const fw_indexes *indexes = &in->survey->program->indexes;
    fw_tiling *tiling = &in->tiling;
    const int64_t vectors = in->survey->columns / tiling->vector;
    const int64_t columns = in->survey->column_sum_count > 2 ? 12 : 16;
    in->lanes =
        fw_power_of_two_at_least(fw_ceil_divide(vectors, fw_ceil_divide(columns, tiling->vector)));
    in->unroll = fw_ceil_divide(vectors, in->lanes);
    tiling->block_threads = fw_max(in->lanes, BLOCK);
    const int64_t resident = SUMMING_THREADS / tiling->block_threads;
    const int64_t turns =
        fw_ceil_divide(fw_size_at(indexes->rows, fw_usual_sizes(indexes->ranges)) * in->lanes,
                       SUMMING_THREADS * multiprocessors);
    tiling->turns = fw_ceil_divide(turns, fw_ceil_divide(turns, MOST_TURNS));
    fw_define(source, "TURNS", tiling->turns);
    fw_define(source, "RESIDENT_BLOCKS", resident);
}

/* A row that is swept again, and is too long for a block, is shared by a cluster. It stays in
 * registers if it fits. If not, so few rows are under way that the L2 cache keeps much of it. */
static void share_among_a_cluster(plan *in) {
    const fw_survey *survey = in->survey;
    fw_tiling *tiling = &in->tiling;
    int64_t vectors = survey->columns / tiling->vector;
    if (survey->sweep_count < 2 || survey->columns != survey->most_columns ||
        tiling->shares_draws || vectors <= in->lanes * in->unroll || survey->rows < CLUSTER)
        return;
    int64_t most_unroll = fw_max(KEPT_BYTES / (fw_max(survey->live_bytes, 4) * tiling->vector), 1);
    int64_t threads = fw_power_of_two_at_least(fw_ceil_divide(vectors, most_unroll));
    /* The largest block leaves few registers for anything but the row. */
    int64_t largest =
        survey->accesses.count > 2 || survey->draw_count ? LARGEST_BLOCK / 2 : LARGEST_BLOCK;
    in->cluster = CLUSTER;
    const bool is_kept = threads / CLUSTER <= BLOCK && !survey->draw_count;
    if (tiling->vector == MAX_VECTOR && !is_kept && survey->columns <= MOST_CACHED_COLUMNS) {
        /* Registers hold half precision widened, so a longer row leaves too few under way. */
        in->lanes = BLOCK;
        in->unroll = MOST_CACHED_VECTORS;
        in->cluster = fw_clamp(
            fw_power_of_two_at_least(survey->columns / CACHED_COLUMNS_OF_A_BLOCK), 2, CLUSTER);
    } else if (threads <= CLUSTER * largest && !survey->draw_count) {
        in->lanes = fw_max(threads / CLUSTER, BLOCK);
        in->unroll = fw_ceil_divide(vectors, in->lanes * CLUSTER);
    } else if (tiling->vector > 1 && survey->columns <= MOST_CACHED_COLUMNS) {
        in->lanes = survey->draw_count ? LARGEST_BLOCK / 2 : LARGEST_BLOCK;
        in->unroll = vectors_at_once(in, REDUCE_BYTES_IN_FLIGHT);
    } else {
        return;
    }
    tiling->is_cluster = true;
    tiling->groups = 1;
    tiling->block_threads = in->lanes;
}

/* With fewer elements than the GPU has threads, the time is that of one thread's work. So a thread
 * takes one row, and as little of it as the longest in the plan's range allows. */
static void tile_small_outer(plan *in) {
    const int64_t columns = in->survey->most_columns;
    in->tiling.period = in->tiling.vector = 1;
    in->tiling.block_threads = BLOCK;
    in->lanes = fw_min(fw_power_of_two_at_least(fw_ceil_divide(columns, SHORT_CHAIN)), FW_WARP);
    in->unroll = fw_ceil_divide(columns, in->lanes);
}

static bool is_small(const plan *in) {
    const fw_survey *survey = in->survey;
    const fw_indexes *indexes = &survey->program->indexes;
    const int64_t columns = survey->most_columns;
    return !in->tiling.shares_draws && columns > 0 &&
           columns <= (int64_t)FW_WARP * MOST_ADDITIONS &&
           fw_size_at(indexes->rows, indexes->ranges.high) <= in->machine_threads / columns &&
           columns * survey->live_bytes <= (int64_t)FW_WARP * KEPT_BYTES &&
           survey->accesses.count <= FEW_ACCESSES;
}

/* Whether it fits the registers that the largest block leaves a thread. */
static bool is_light(const fw_survey *survey) {
    return survey->sweep_count == 1 && survey->reducer_count == 1 && survey->accesses.count == 1 &&
           !survey->draw_count && survey->program->values.count <= MOST_ADDITIONS;
}

/* Neighbouring threads take neighbouring rows. */
static void tile_outer(plan *in) {
    const fw_survey *survey = in->survey;
    fw_tiling *tiling = &in->tiling;
    /* A short row that is swept again is best held whole by one thread, with a narrower vector. */
    int64_t row_bytes = survey->most_columns * fw_max(survey->live_bytes, 4) * tiling->groups;
    bool held_whole =
        survey->sweep_count > 1 && row_bytes <= KEPT_BYTES && survey->rows >= in->machine_threads;
    while (held_whole && row_bytes * tiling->vector > KEPT_BYTES)
        tiling->period = tiling->vector /= 2;
    tiling->block_threads = BLOCK;
    if (held_whole) {
        in->unroll = survey->most_columns;
        return;
    }
    /* A longer one is held by a thread in each of a few warps. */
    int64_t holders = fw_power_of_two_at_least(fw_ceil_divide(row_bytes, KEPT_BYTES));
    if (survey->sweep_count > 1 && holders <= BLOCK / FW_WARP && !tiling->shares_draws &&
        survey->rows * holders >= in->machine_threads) {
        tiling->period = tiling->vector = 1;
        in->lanes = holders;
        in->unroll = fw_ceil_divide(survey->most_columns, holders);
        return;
    }
    int64_t vectors = fw_ceil_divide(survey->rows, tiling->vector);
    const bool lacks_vectors = !tiling->shares_draws && tiling->vector == 1;
    /* Rows that start anywhere in a sector stream best in many short-lived blocks. */
    if (lacks_vectors && vectors >= in->machine_threads / WAVES &&
        survey->columns >= LARGEST_BLOCK && is_light(survey)) {
        tiling->block_threads = LARGEST_BLOCK;
        in->lanes = in->unroll = SHORT_CHAIN;
        return;
    }
    if (lacks_vectors && vectors >= in->machine_threads)
        tiling->groups = 2;
    int64_t at_once = vectors_at_once(in, (int64_t)2 * REDUCE_BYTES_IN_FLIGHT);
    in->unroll = fw_clamp(at_once / tiling->groups, 1, MOST_ADDITIONS);
    if (survey->sweep_count > 1)
        in->unroll =
            fw_clamp(KEPT_BYTES / (fw_max(survey->live_bytes, 4) * tiling->vector * tiling->groups),
                     1, in->unroll);
    /* Longer runs of memory are faster, once there are rows enough to go without many lanes. */
    int64_t slots =
        fw_min(fw_power_of_two_at_least(vectors), vectors >= MANY_VECTORS ? BLOCK / 2 : FW_WARP);
    /* Where the rows are too short to split among blocks, narrower blocks fill the GPU. */
    while (slots > FEWEST_SLOTS && tiling->vector >= 4 && survey->reducer_count &&
           vectors * (BLOCK / slots) < in->machine_threads / WAVES &&
           survey->columns >= BLOCK / slots * in->unroll * 2 &&
           survey->columns < BLOCK / slots * in->unroll * CHUNKS_IN_A_SPLIT * CHUNKS_IN_A_SPLIT)
        slots /= 2;
    while (in->lanes * slots < tiling->block_threads && in->lanes * in->unroll < survey->columns &&
           vectors * in->lanes < WAVES * in->machine_threads)
        in->lanes *= 2;
    in->unroll = fw_min(in->unroll, fw_ceil_divide(survey->most_columns, in->lanes));
}

static int64_t blocks_in_a_split(const plan *in) {
    return fw_ceil_divide(in->survey->rows, in->tiling.block_rows * in->tiling.groups);
}

static int64_t choose_splits(const plan *in, int64_t chunks, int64_t multiprocessors) {
    const fw_tiling *tiling = &in->tiling;
    int64_t blocks = blocks_in_a_split(in);
    int64_t resident = in->machine_threads / tiling->block_threads;
    /* With nothing to merge, they fill the GPU in even shares. */
    if (!in->survey->reducer_count && chunks > 1)
        return fw_ceil_divide(chunks, fw_ceil_divide(chunks * fw_max(blocks, 1),
                                                     BLOCKS_A_MULTIPROCESSOR * multiprocessors));
    if (blocks >= resident || chunks < (int64_t)CHUNKS_IN_A_SPLIT * CHUNKS_IN_A_SPLIT)
        return 1;
    int64_t splits = fw_min(WAVES * resident / blocks, chunks / CHUNKS_IN_A_SPLIT);
    return fw_min(splits, MAX_SPLITS_A_LANE * in->lanes);
}

/* Every block that sweeps again needs the states of all the splits, for all its rows. Once those
 * are merged apart, there may be as many splits as fill the GPU. */
static void merge_apart(plan *in, int64_t chunks, int64_t multiprocessors) {
    fw_tiling *tiling = &in->tiling;
    if (in->survey->sweep_count < 2 || tiling->splits <= FEW_SPLITS_A_LANE * in->lanes)
        return;
    const int64_t filling = BLOCKS_A_MULTIPROCESSOR * multiprocessors / blocks_in_a_split(in);
    tiling->splits = fw_max(tiling->splits, fw_min(filling, chunks / CHUNKS_IN_A_SPLIT));
    tiling->mergers = fw_clamp(fw_power_of_two_at_least(tiling->splits) / STATES_OF_A_MERGER,
                               FW_WARP, tiling->block_threads);
}

/* Long rows that are swept again stream best in many short-lived blocks. */
static void shorten_splits(plan *in, int64_t chunks) {
    fw_tiling *tiling = &in->tiling;
    if (in->survey->sweep_count < 2 || tiling->is_cluster || tiling->splits < 2 ||
        in->lanes < BLOCK || chunks < tiling->splits * CHUNKS_IN_A_SPLIT * CHUNKS_IN_A_SPLIT)
        return;
    tiling->mergers = tiling->block_threads;
    tiling->splits = fw_min(chunks / CHUNKS_IN_A_SPLIT, MAX_SPLITS_A_LANE * tiling->mergers);
}

fw_tiling fw_tile_for_gpu(const fw_survey *survey, const fw_target *target, fw_text *source) {
    plan in = {.survey = survey,
               .tiling = {.along_rows = survey->rows_adjacent, .groups = 1},
               .machine_threads =
                   (int64_t)target->multiprocessors * target->threads_per_multiprocessor,
               .lanes = 1,
               .unroll = 1};
    fw_tiling *tiling = &in.tiling;
    tiling->period = tiling->vector = fw_choose_vector(survey, tiling->along_rows);
    share_draws(&in);
    if (!survey->reduces)
        tile_map(&in, source);
    else if (survey->column_sum_count)
        tile_with_column_sums(&in, target->multiprocessors, source);
    else if (tiling->along_rows && is_small(&in))
        tile_small_outer(&in);
    else if (tiling->along_rows)
        tile_outer(&in);
    else
        tile_inner(&in);
    if (!tiling->along_rows && fw_gpu_of(target)->is_hopper)
        share_among_a_cluster(&in);

    int64_t row_vector = tiling->along_rows ? tiling->vector : 1;
    tiling->tile_rows = tiling->groups * row_vector;
    tiling->chunk = tiling->tile_columns = in.unroll * tiling->vector / row_vector;
    tiling->block_rows = tiling->block_threads / in.lanes * row_vector;
    if (!tiling->shares_draws)
        tiling->gap = tiling->block_rows;
    int64_t chunk_columns = tiling->chunk * in.lanes;
    tiling->keeps_row =
        survey->most_columns <= chunk_columns * (tiling->is_cluster ? in.cluster : 1);
    tiling->splits = tiling->is_cluster ? in.cluster
                                        : choose_splits(&in, survey->columns / chunk_columns,
                                                        target->multiprocessors);

    if (tiling->along_rows)
        merge_apart(&in, survey->columns / chunk_columns, target->multiprocessors);
    else
        shorten_splits(&in, survey->columns / chunk_columns);

    int64_t additions = fw_ceil_divide(survey->most_columns, chunk_columns * tiling->splits);
    fw_define(source, "SHORTENS",
              tiling->keeps_row && survey->columns < survey->most_columns && in.lanes > 1 &&
                  in.unroll % 4 == 0);
    fw_define(source, "IS_CLUSTER", tiling->is_cluster);
    fw_define(source, "MERGES_APART", tiling->mergers > 0);
    if (tiling->mergers)
        fw_define(source, "MERGERS", tiling->mergers);
    fw_define(source, "BLOCK", tiling->block_threads);
    fw_define(source, "LANES", in.lanes);
    fw_define(source, "GROUPS", tiling->groups);
    fw_define(source, "GAP", tiling->gap);
    fw_define(source, "FLUSH",
              additions > MOST_ADDITIONS
                  ? fw_power_of_two_at_least((int64_t)sqrt((double)additions))
                  : 0);
    return *tiling;
}
