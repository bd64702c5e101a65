/* A CUDA driver whose kernels are a CPU's functions, for testing replays where there is no GPU. */
#ifndef FW_TESTS_MOCK_DRIVER_H
#define FW_TESTS_MOCK_DRIVER_H

typedef struct mock_counts {
    int plain_launches, live_graphs, updates;
    int reorderings; /* nodes that ran before one that was captured earlier */
} mock_counts;

__attribute__((visibility("default"))) extern mock_counts mock;

#endif
