/* What partition.c, cuts.c and writes.c share. */
#ifndef FW_PASSES_PARTITIONER_H
#define FW_PASSES_PARTITIONER_H

#include "passes/passes.h"

typedef struct fw_node_facts {
    bool cut;
    bool in_epilogue;      /* of a product */
    bool near_layer;       /* a layer feeds it or takes it, so its step may become a sublayer */
    const fw_group *group; /* of a product, that stores it */
    int computed_in;       /* the first step that computes it */
    int reads;             /* how many tensors of its size computing it reads */
} fw_node_facts;

typedef struct fw_partitioner {
    fw_arena *arena, *trials, *probes;
    const fw_graph *graph;
    const fw_planning *planning;
    fw_schedule schedule;
    fw_node_facts *facts;
} fw_partitioner;

static inline bool fw_is_empty(const fw_partitioner *in, int node) {
    return fw_size_is(fw_node_elements(in->graph, node), 0);
}

/* Such a node is never worth storing: its operand holds the same values in fewer bytes. */
static inline bool fw_widens(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_CAST && fw_dtypes[node->dtype].bytes >
                                      fw_dtypes[fw_node_at(graph, node->operands[0])->dtype].bytes;
}

/* Lowers one node alone, with its reductions as loads. The result lasts until the next probe. */
fw_program *fw_probe(fw_partitioner *in, int node);
/* Has some step store the node, and earlier ones all that it loads. */
void fw_place(fw_partitioner *in, int root);
/* Places all that a group would load, and returns its program as the next step. */
const fw_program *fw_place_operands(fw_partitioner *in, const fw_group *group);
void fw_place_group(fw_partitioner *in, fw_group group);

void fw_cut_large_expressions(fw_partitioner *in);
/* Places the writes, after everything that reads their inputs. */
void fw_place_writes(fw_partitioner *in, const fw_ints *writes);

#endif
