/* Pointwise work that transposes. A warp takes a patch of its elements, so that loads and stores
 * both use whole sectors, and nothing passes through shared memory. */
#include <stdlib.h>

#include "base/integer.h"
#include "skeletons/reduce/map_reduce.h"

enum {
    BLOCK = 256,
    WARPS = BLOCK / FW_WARP,
    SECTOR_BYTES = 32,
    MOST_THREADS_ACROSS = 8,
    LONGEST_STEP = 2, /* between neighbours, as under a pool's stride */
    FEWEST_LINES = 16,
    BYTES_IN_FLIGHT = 32
};

int64_t fw_distance_of_neighbours(const fw_indexes *indexes, int index) {
    const fw_index *sum = fw_index_at(indexes, index);
    int64_t least = 0;
    for (const fw_term *term = sum->terms; term < sum->terms + sum->term_count; term++) {
        if (term->scale.varying || llabs(term->scale.fixed) > LONGEST_STEP)
            continue;
        const bool passes_on = term->kind == FW_GUARD || fw_size_is(term->divisor, 1);
        const int64_t distance = term->source == FW_ROW ? fw_if_fixed(term->divisor)
                                 : term->source >= 0 && passes_on
                                     ? fw_distance_of_neighbours(indexes, term->source)
                                     : 0;
        least = distance && (!least || distance < least) ? distance : least;
    }
    return least;
}

/* The first access that goes down the lines, and that matters. */
static const fw_access *find_crossing(const fw_survey *survey, int64_t *line) {
    const fw_indexes *indexes = &survey->program->indexes;
    for (const fw_access *access = survey->accesses.items;
         access < survey->accesses.items + survey->accesses.count; access++) {
        fw_size lines;
        *line = fw_distance_of_neighbours(indexes, access->index);
        /* A warp covers several shorter lines as it is. */
        if (access->traffic >= 1 && *line > FW_VECTOR_BYTES &&
            survey->rows / *line >= FEWEST_LINES &&
            fw_size_divide(indexes->rows, fw_fixed(*line), &lines))
            return access;
    }
    return NULL;
}

static bool has_effects_by_place(const fw_program *program) {
    for (int i = 0; i < program->values.count; i++)
        if (fw_value_at(program, i)->kind == FW_VALUE_DRAW ||
            fw_value_at(program, i)->kind == FW_VALUE_SCATTER)
            return true;
    return false;
}

bool fw_tile_transposition(const fw_survey *survey, fw_tiling *tiling, fw_text *source) {
    int64_t line;
    const fw_access *crossing = find_crossing(survey, &line);
    if (!crossing || has_effects_by_place(survey->program))
        return false;
    fw_survey along = *survey;
    along.accesses.count = along.accesses.capacity = 0;
    int64_t bytes = crossing->bytes, loaded = 0;
    for (const fw_access *access = survey->accesses.items;
         access < survey->accesses.items + survey->accesses.count; access++) {
        loaded += access->is_load && access->traffic >= 1 ? access->bytes : 0;
        if (fw_distance_of_neighbours(&survey->program->indexes, access->index) == line)
            continue;
        FW_PUSH(source->arena, along.accesses, *access);
        bytes = access->is_load ? bytes : access->bytes;
    }
    const int64_t vector = fw_gcd(fw_choose_vector(&along, true), line);
    const int64_t across =
        fw_clamp(fw_max(SECTOR_BYTES / (vector * bytes), crossing->bytes), 1, MOST_THREADS_ACROSS);
    const int64_t down = FW_WARP / across, lines = survey->rows / line;
    int64_t warps_across = line > across * vector && fw_ceil_divide(line, across * vector) % 2 == 0;
    warps_across =
        fw_max(1 + warps_across, WARPS / fw_power_of_two_at_least(fw_ceil_divide(lines, down)));
    const int64_t block_lines = WARPS / warps_across * down;
    tiling->period = tiling->vector = vector;
    tiling->block_threads = BLOCK;
    tiling->groups = 1;
    while (tiling->groups * vector * fw_max(loaded, 2) < BYTES_IN_FLIGHT && tiling->groups < 4 &&
           lines >= 2 * tiling->groups * block_lines)
        tiling->groups *= 2;
    tiling->patches = (fw_count){survey->program->indexes.rows, block_lines * tiling->groups * line,
                                 fw_ceil_divide(line, warps_across * across * vector), 1, 0};
    fw_define(source, "LINE", line);
    fw_define(source, "THREADS_ACROSS", across);
    fw_define(source, "WARPS_ACROSS", warps_across);
    fw_define(source, "BLOCKS_ACROSS", tiling->patches.tile_units);
    return true;
}
