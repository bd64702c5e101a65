/* Cuts a plan into pieces: runs of steps that replay as one CUDA graph, and the steps between them.
 *
 * A graph holds the addresses that it was captured with. Our own kernels can be given new ones, but
 * a library's and the host's cannot. So such a step goes in a graph only if all its buffers stay
 * where they are from run to run. */
#ifndef FW_RUNTIME_PIECES_H
#define FW_RUNTIME_PIECES_H

#include "runtime/run.h"

typedef struct fw_piece {
    int first, end; /* steps */
    bool is_graph;
    fw_ints
        outer; /* of a graph: the host's buffers that outlive it, other than the plan's inputs */
} fw_piece;

typedef struct fw_pieces {
    FW_LIST(fw_piece) list;
    int graph_steps;
    /* For each buffer: whether it is the host's, and lives and dies within one graph; and whether
     * some graph holds its address for good. */
    bool *is_inner, *is_baked;
} fw_pieces;

typedef struct fw_cutting {
    fw_sizes sizes;
    const bool *can_capture; /* for each step of the host's */
    const bool *moves;       /* for each input: its address changes from run to run */
    /* The host keeps a graph's inner buffers for as long as the graph. Past so many bytes at once,
     * its steps stay out of graphs. */
    int64_t most_inner_bytes;
} fw_cutting;

/* With fewer steps that do work, a graph saves nothing. */
enum { FW_FEWEST_GRAPH_STEPS = 3 };

/* Throws. */
fw_pieces fw_cut_into_pieces(fw_arena *arena, const fw_plan *plan, const fw_cutting *cutting);

#endif
