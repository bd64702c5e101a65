/* What the map-and-reduce skeleton's rules for GPUs and for CPUs share, with each other and with
 * the scan skeleton. */
#ifndef FW_SKELETONS_MAP_REDUCE_H
#define FW_SKELETONS_MAP_REDUCE_H

#include "skeletons/skeleton.h"

/* A load or a store that moves with the domain's innermost work. */
typedef struct fw_access {
    int node, index;
    int bytes;      /* of one element */
    double traffic; /* the share of the domain's elements that are distinct, times `bytes` */
    bool is_load;
} fw_access;

/* A group as the rules see it. Sizes are those at the plan's smallest batch, so that every batch
 * size in the plan's range gets the same configuration. */
typedef struct fw_survey {
    const fw_program *program;
    fw_alignment *alignment;
    FW_LIST(fw_access) accesses;
    int64_t rows, columns, most_columns;
    bool reduces;
    bool rows_adjacent; /* memory runs along the rows, not along the columns */
    int reducer_count, sweep_count;
    int kept_bytes, live_bytes; /* as in fw_usage, if the rows stay on chip */
    int draw_count, column_sum_count;
} fw_survey;

typedef struct fw_tiling {
    bool along_rows; /* the direction of a vector */
    bool keeps_row;  /* element values stay on chip from one phase to the next */
    int64_t vector;
    int64_t period; /* see fw_lanes */
    int64_t chunk;  /* elements of a row that a lane reduces at once */
    int64_t splits;
    bool is_cluster; /* the splits run together, in one launch */
    /* If a launch of its own merges the splits' states after each phase, its threads for a row. */
    int64_t mergers;
    int64_t tile_rows, tile_columns;
    /* Rows are dealt out in spans of `groups` runs of `gap` rows. A block takes `block_rows` rows
     * from each run of its span. */
    int64_t groups, gap, block_rows;
    int64_t block_threads;
    bool shares_draws;
    int64_t turns;    /* with sums of columns, how many times a block takes its rows */
    fw_count patches; /* if it has items, the blocks take patches of a transposition instead */
} fw_tiling;

/* It also defines, in `source`, the constants that its kernel alone reads. */
typedef fw_tiling fw_tiler(const fw_survey *survey, const fw_target *target, fw_text *source);
fw_tiler fw_tile_for_gpu, fw_tile_for_cpu;

/* A skeleton's `build` and `cost`. `file` is as for fw_include. */
fw_kernel fw_build_rows(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                        fw_alignment *alignment, fw_tiler *tile, const char *file);
double fw_cost_of_rows(const fw_offer *offer);

/* How far the row counts to take an index on to the next element in memory; or 0. */
int64_t fw_distance_of_neighbours(const fw_indexes *indexes, int index);
/* Returns false, with nothing changed, unless the pointwise work transposes. */
bool fw_tile_transposition(const fw_survey *survey, fw_tiling *tiling, fw_text *source);

/* The group, perhaps with rows that are its channels, if it is pointwise work. */
fw_group fw_choose_sweep(fw_arena *arena, const fw_lowering *lowering, const fw_group *group);

/* The widest vector that divides the extent and that half of the contiguous traffic can use. */
int64_t fw_choose_vector(const fw_survey *survey, bool along_rows);
/* The longest run of lanes over which the program's indexes step evenly. */
int64_t fw_choose_period(const fw_survey *survey, bool along_rows);
/* A CPU does not see the next strip of rows coming when a reduction hops from column to column. */
void fw_emit_prefetches(fw_text *source, const fw_survey *survey, const fw_tiling *tiling,
                        const fw_parameters *parameters);

#endif
