/* Tiling rules for kernels/cuda/scan/scan.cuh and kernels/cpu/cpu_scan.h. */
#include "base/integer.h"
#include "skeletons/reduce/map_reduce.h"

enum {
    BLOCK = 128,
    /* What a thread holds at once, if few values are loaded. */
    ELEMENTS_AT_ONCE = 16,
    FEW_ACCESSES = 4,
    /* A split reads its columns twice, which pays only if most of the GPU would be idle. */
    IDLE_SHARE = 8,
    CHUNKS_IN_A_SPLIT = 8,
    MOST_SPLITS_A_LANE = 256,
    CPU_STRIP = 256,
    FEWEST_CPU_LANES = 4
};

static fw_tiling tile_for_gpu(const fw_survey *survey, const fw_target *target, fw_text *source) {
    const int64_t machine = (int64_t)target->multiprocessors * target->threads_per_multiprocessor;
    fw_tiling tiling = {.along_rows = survey->rows_adjacent && survey->rows >= FW_WARP,
                        .groups = 1};
    tiling.period = tiling.vector = tiling.along_rows && survey->rows < machine
                                        ? 1
                                        : fw_choose_vector(survey, tiling.along_rows);
    const int64_t row_vector = tiling.along_rows ? tiling.vector : 1;
    const int64_t column_vector = tiling.vector / row_vector;
    const int64_t vectors = survey->most_columns / column_vector;
    const int64_t lanes =
        tiling.along_rows ? 1
                          : fw_min(fw_power_of_two_at_least(fw_ceil_divide(vectors, 2)), FW_WARP);
    const int64_t at_once =
        ELEMENTS_AT_ONCE / fw_ceil_divide(survey->accesses.count + 1, FEW_ACCESSES);
    const int64_t unroll = fw_clamp(at_once / tiling.vector, 1, fw_ceil_divide(vectors, lanes));
    const int64_t threads = fw_ceil_divide(survey->rows, row_vector) * lanes;
    tiling.tile_rows = row_vector;
    tiling.chunk = tiling.tile_columns = unroll * column_vector;
    tiling.block_threads = fw_clamp(fw_power_of_two_at_least(threads), FW_WARP, BLOCK);
    tiling.gap = tiling.block_rows = tiling.block_threads / lanes * row_vector;
    const int64_t most_splits = survey->columns / (tiling.chunk * lanes * CHUNKS_IN_A_SPLIT);
    const int64_t splits =
        fw_min(fw_min(machine / 2 / threads, most_splits), MOST_SPLITS_A_LANE * lanes);
    tiling.splits = splits >= IDLE_SHARE / 2 ? splits : 1;
    fw_define(source, "BLOCK", tiling.block_threads);
    fw_define(source, "LANES", lanes);
    fw_define(source, "GROUPS", 1);
    fw_define(source, "GAP", tiling.gap);
    return tiling;
}

static fw_tiling tile_for_cpu(const fw_survey *survey, fw_text *source) {
    const bool along_rows = (survey->rows_adjacent && survey->rows >= FEWEST_CPU_LANES) ||
                            survey->most_columns < FEWEST_CPU_LANES;
    const int64_t rows = along_rows ? CPU_STRIP : 1, period = fw_choose_period(survey, along_rows);
    fw_define(source, "PERIOD", period);
    return (fw_tiling){.along_rows = along_rows,
                       .vector = CPU_STRIP,
                       .period = period,
                       .chunk = 1,
                       .splits = 1,
                       .tile_rows = rows,
                       .tile_columns = CPU_STRIP / rows,
                       .groups = 1,
                       .gap = rows,
                       .block_rows = rows,
                       .block_threads = 1};
}

static fw_tiling tile(const fw_survey *survey, const fw_target *target, fw_text *source) {
    fw_define(source, "BACKWARDS", survey->program->scan == FW_BACKWARDS);
    fw_tiling tiling =
        target->is_gpu ? tile_for_gpu(survey, target, source) : tile_for_cpu(survey, source);
    /* Both phases see each chunk in turn. */
    tiling.keeps_row = true;
    return tiling;
}

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = offer->program->scan};
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    return fw_build_rows(arena, offer, lowering, alignment, tile, "scan");
}

const fw_skeleton fw_scan = {FW_TAKES_PROLOGUE, match, fw_cost_of_rows, .build = build};
