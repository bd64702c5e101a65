/* By a maximum flow. Each vertex has an entry and an exit, with its cost as the capacity between.
 */
#include "base/vertex_cut.h"

#include <string.h>

#include "base/integer.h"

typedef struct edge {
    int from;
    int64_t room;
} edge;

/* Edges 2 i and 2 i + 1 are each other's reverse. */
typedef struct network {
    fw_arena *arena;
    edge *edges;
    int edge_count;
    fw_ints *into;
    bool *is_seen;
    int source;
} network;

static void connect(network *in, int from, int to, int64_t capacity) {
    FW_PUSH(in->arena, in->into[to], in->edge_count);
    in->edges[in->edge_count++] = (edge){from, capacity};
    FW_PUSH(in->arena, in->into[from], in->edge_count);
    in->edges[in->edge_count++] = (edge){to, 0};
}

/* Sends up to `most` from the source to a point, along one path. Returns how much. */
static int64_t augment(network *in, int point, int64_t most) {
    if (point == in->source)
        return most;
    in->is_seen[point] = true;
    for (int i = 0; i < in->into[point].count; i++) {
        const int number = in->into[point].items[i];
        edge *way = &in->edges[number];
        const int64_t sent = way->room && !in->is_seen[way->from]
                                 ? augment(in, way->from, fw_min(most, way->room))
                                 : 0;
        if (sent) {
            way->room -= sent;
            in->edges[number ^ 1].room += sent;
            return sent;
        }
    }
    return 0;
}

const bool *fw_find_vertex_cut(fw_arena *arena, const fw_vertex *vertices, int count) {
    const int points = 2 * count + 2, sink = points - 1;
    int most_connections = 3 * count;
    for (int i = 0; i < count; i++)
        most_connections += vertices[i].predecessors.count;
    network in = {arena, FW_NEW(arena, edge, 2 * most_connections),
                  .into = FW_NEW(arena, fw_ints, points), FW_NEW(arena, bool, points), sink - 1};
    for (int i = 0; i < count; i++) {
        connect(&in, i, count + i, vertices[i].cost);
        if (vertices[i].is_source)
            connect(&in, in.source, i, FW_UNCUTTABLE);
        if (vertices[i].is_sink)
            connect(&in, count + i, sink, FW_UNCUTTABLE);
        for (int p = 0; p < vertices[i].predecessors.count; p++)
            connect(&in, count + vertices[i].predecessors.items[p], i, FW_UNCUTTABLE);
    }
    while (augment(&in, sink, FW_UNCUTTABLE))
        memset(in.is_seen, 0, (size_t)points);
    bool *is_cut = FW_NEW(arena, bool, count);
    for (int i = 0; i < count; i++)
        is_cut[i] = in.is_seen[count + i] && !in.is_seen[i];
    return is_cut;
}
