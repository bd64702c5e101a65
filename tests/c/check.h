/* What the C tests share. Each is a program that exits nonzero at its first failure. */
#ifndef FW_TESTS_CHECK_H
#define FW_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fusewright.h"

static inline void check_at(int holds, const char *text, const char *file, int line) {
    if (holds)
        return;
    (void)fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, text, fw_last_error());
    exit(EXIT_FAILURE);
}

#define CHECK(condition) check_at(!!(condition), #condition, __FILE__, __LINE__)

#define HEADER "fusewright-graph 1\n"

static inline fw_graph *parsed(const char *text) {
    fw_graph *graph;
    CHECK(fw_graph_parse(text, strlen(text), &graph) == FW_OK);
    return graph;
}

/* In [0, bound), from a fixed seed. */
static inline int64_t random_below(int64_t bound) {
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % bound;
}

#endif
