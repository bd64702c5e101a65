#include "skeletons/statistics.h"

#include <string.h>

enum { LINES_OF_A_LANE = 4, MOST_LINES_AT_ONCE = 16 };
enum { SECTOR_BYTES = 32, FEWEST_THREADS = 128, MOST_THREADS = 1024 };

static int64_t state_bytes(const fw_group *group) {
    return (1 + group->statistics.keeps_moments) * (int64_t)sizeof(float);
}

int64_t fw_statistics_line_bytes(const fw_group *group) {
    return fw_ceil_divide(group->statistics.columns * state_bytes(group), SECTOR_BYTES) *
           SECTOR_BYTES;
}

double fw_time_to_merge(const fw_offer *offer, double lines) {
    const fw_group *group = offer->group;
    const double bytes = lines * (double)fw_statistics_line_bytes(group);
    return group->statistics.nodes.count ? 2e-6 + 2 * bytes / fw_bandwidth(offer->planning->target)
                                         : 0;
}

const fw_program *fw_lower_statistics(fw_arena *arena, const fw_graph *graph,
                                      const fw_group *group) {
    fw_program *program = FW_NEW(arena, fw_program, 1);
    program->graph = graph;
    for (int i = 0; i < group->statistics.nodes.count; i++)
        FW_PUSH(arena, program->stores, ((fw_store){.node = group->statistics.nodes.items[i]}));
    return program;
}

fw_launch fw_define_statistics(fw_text *source, const fw_offer *offer, fw_kernel *kernel,
                               int64_t lines) {
    const fw_statistics *statistics = &offer->group->statistics;
    const int64_t columns = offer->group->statistics.columns;
    const int64_t together = SECTOR_BYTES / state_bytes(offer->group);
    const int64_t lanes = fw_min(fw_power_of_two_at_least(fw_ceil_divide(lines, LINES_OF_A_LANE)),
                                 MOST_THREADS / together);
    const int64_t threads = fw_max(lanes * together, FEWEST_THREADS);
    const bool has_own_runs = !offer->group->level_count;
    const fw_size runs = has_own_runs ? fw_fixed(statistics->nodes.count) : statistics->runs;
    fw_define(source, "HAS_OWN_RUNS", has_own_runs);
    fw_define(source, "KEEPS_MOMENTS", statistics->keeps_moments);
    fw_define(source, "STATISTICS_COLUMNS", columns);
    fw_define(source, "MERGING_LANES", lanes);
    fw_define(source, "MERGING_TURNS",
              fw_min(fw_ceil_divide(lines + 1, lanes), MOST_LINES_AT_ONCE));
    fw_define(source, "MERGING_THREADS", threads);
    fw_append(source, "#define FW_RUNS (%s)\n", fw_emit_size(source->arena, runs, "fw_u32"));
    fw_append(source, "#define FW_TERM_TYPE %s\n#define FW_RUN_ROWS (%s)\n#define FW_STATISTICS(X)",
              fw_dtypes[fw_node_at(offer->graph, statistics->terms)->dtype].name,
              fw_emit_size(source->arena, statistics->rows, "fw_u32"));
    for (int i = 0; i < statistics->nodes.count; i++) {
        const int node = statistics->nodes.items[i];
        fw_append(source, " X(%d, buffer%d,%s)", i, fw_ints_find(&kernel->parameters.buffers, node),
                  strchr(fw_op_form(fw_node_at(offer->graph, node)->op, FW_F32), ' '));
        FW_PUSH(source->arena, kernel->computed, node);
    }
    fw_append(source, "\n");
    return (fw_launch){.entry = "fw_merge_statistics",
                       .blocks = {runs, 1, fw_ceil_divide(columns, threads / lanes), 1, 0},
                       .splits = 1,
                       .threads = (int)threads};
}
