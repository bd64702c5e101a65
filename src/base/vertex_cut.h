/* The cheapest set of vertices that parts a directed graph's sources from its sinks. */
#ifndef FW_BASE_VERTEX_CUT_H
#define FW_BASE_VERTEX_CUT_H

#include <stdbool.h>
#include <stdint.h>

#include "base/arena.h"

#define FW_UNCUTTABLE (INT64_MAX / 4)

typedef struct fw_vertex {
    int64_t cost;
    bool is_source, is_sink; /* the cut may hold either */
    fw_ints predecessors;
} fw_vertex;

/* For each vertex, whether it is in the cut. Of equally cheap cuts, it is the nearest to the sinks.
 * Every source must be cuttable. */
const bool *fw_find_vertex_cut(fw_arena *arena, const fw_vertex *vertices, int count);

#endif
