/* The cheapest cut of random graphs, against a trial of every set of vertices. */
#include "base/error.h"
#include "base/vertex_cut.h"
#include "check.h"

enum { COUNT = 9 };

/* The cost of the set, or -1 if some sink can be reached round it. */
static int64_t cost_of(const fw_vertex *vertices, unsigned set) {
    unsigned reached = 0;
    int64_t cost = 0;
    for (int i = 0; i < COUNT; i++) {
        bool is_reached = vertices[i].is_source;
        for (int p = 0; p < vertices[i].predecessors.count; p++)
            is_reached |= reached >> vertices[i].predecessors.items[p] & 1;
        if (set >> i & 1)
            cost += vertices[i].cost;
        else if (is_reached && vertices[i].is_sink)
            return -1;
        else if (is_reached)
            reached |= 1U << i;
    }
    return cost;
}

static void check_graph(void *arena) {
    fw_vertex vertices[COUNT];
    for (int i = 0; i < COUNT; i++) {
        vertices[i] = (fw_vertex){.cost = random_below(6), .is_source = i == 0 || !random_below(9)};
        vertices[i].is_sink = !random_below(3);
        for (int64_t edges = i ? 1 + random_below(2) : 0; edges > 0; edges--)
            FW_PUSH(arena, vertices[i].predecessors, (int)random_below(i));
    }
    const bool *is_cut = fw_find_vertex_cut(arena, vertices, COUNT);
    unsigned found = 0;
    for (int i = 0; i < COUNT; i++)
        found |= is_cut[i] ? 1U << i : 0;
    const int64_t least = cost_of(vertices, found);
    CHECK(least >= 0);
    for (unsigned set = 0; set < 1U << COUNT; set++)
        CHECK(cost_of(vertices, set) < 0 || cost_of(vertices, set) >= least);
}

int main(void) {
    fw_arena arena = {0};
    for (int trial = 0; trial < 500; trial++) {
        CHECK(fw_try(check_graph, &arena) == FW_OK);
        fw_arena_clear(&arena);
    }
    return 0;
}
