/* What the files of the partition share. */
#ifndef FW_PASSES_PARTITIONER_H
#define FW_PASSES_PARTITIONER_H

#include "lower/layout.h"
#include "passes/passes.h"

typedef struct fw_node_facts {
    bool cut;
    bool in_epilogue;         /* of a product; or it follows from scores */
    bool near_layer;          /* a layer feeds it or takes it, so its step may become a sublayer */
    bool stays_alone;         /* a user that joined its kernel would compute it again */
    bool is_more_than_factor; /* something other than a matmul reads it */
    int uses;
    int readers;           /* the same, but that a view counts as its own readers */
    const fw_group *group; /* of a product, that stores it */
    int computed_in;       /* the first step that computes it */
    int reads;             /* how many tensors of its size computing it reads */
    int companion;         /* of attention, or 0 */
    int fed;               /* the loop that a loop feeds, or 0 */
    fw_ints parts;         /* as in fw_grouping */
} fw_node_facts;

typedef struct fw_deferred {
    int node, since; /* the latter counts steps */
} fw_deferred;

typedef struct fw_partitioner {
    fw_arena *arena, *trials, *probes;
    const fw_graph *graph;
    const fw_planning *planning;
    fw_schedule schedule;
    fw_node_facts *facts;
    bool has_layers;
    FW_LIST(fw_deferred) deferred;
} fw_partitioner;

static inline bool fw_is_empty(const fw_partitioner *in, int node) {
    return fw_size_is(fw_node_elements(in->graph, node), 0);
}

/* As in fw_lowering. */
typedef bool fw_policy(void *state, int node, int step);
fw_policy fw_prefers_memory;
fw_lowering fw_lowering_at(fw_partitioner *in, int step, fw_policy *policy);
int fw_add_step(fw_partitioner *in, fw_step step);

/* Lowers one node alone, with its reductions as loads. The result lasts until the next probe. */
fw_program *fw_probe(fw_partitioner *in, int node);
/* The group that would compute the node as the next step, and its program as a trial. */
fw_program *fw_try_alone(fw_partitioner *in, int node, fw_group *group);
/* The program of a group in the place of a step's, as a trial; and making that the step's. */
fw_program *fw_try_in_step(fw_partitioner *in, const fw_group *group, int step);
bool fw_commit_if_it_fits(fw_partitioner *in, int step, fw_group group, const fw_program *program);
/* Has some step store the node, and earlier ones all that it loads. */
void fw_place(fw_partitioner *in, int root);
/* Places all that a group would load, and returns its program as the next step. */
const fw_program *fw_place_operands(fw_partitioner *in, const fw_group *group);
void fw_place_group(fw_partitioner *in, fw_group group);

/* mappings.c: gives a product a mapping, if that is faster than storing its left operand. */
void fw_find_mapping(fw_partitioner *in, fw_group *product);

void fw_note_factors(fw_partitioner *in);
void fw_note_scatters(fw_partitioner *in, bool *needed);
/* Places a product's group, or else adds to `pending` what must be placed before it. */
void fw_try_to_place_product(fw_partitioner *in, const fw_group *found, fw_ints *pending);
/* Makes the node a further result of a product in that step, if there is one that can take it. */
bool fw_join_epilogue(fw_partitioner *in, int step, int node);
/* Drops the results that nothing came to load, and lists the step's members and what it reads. */
void fw_finish_products(fw_partitioner *in, fw_step *step, const bool *needed);

/* Gives a sum of columns to a recent step that has its terms, and reduces their rows. */
bool fw_join_rows(fw_partitioner *in, int node);
/* Lists the node as deferred, if it is or rounds such a sum, and such a step may soon come. */
bool fw_defer_column_sum(fw_partitioner *in, int node);
/* Places those that can now join, or have waited too long. */
void fw_place_deferred(fw_partitioner *in, bool is_last_chance);

/* Marks what the hooks of attention and of loops load, though they could compute it. */
void fw_note_hooks(fw_partitioner *in);
/* These two do for a loop, attention or its companion what those above do for a product. */
void fw_try_to_place_hooked(fw_partitioner *in, int node, fw_ints *pending);
void fw_finish_hooked(fw_partitioner *in, fw_step *step, const bool *needed);

/* It marks as needed what should be stored before the layers that share it. */
void fw_cut_large_expressions(fw_partitioner *in, bool *needed);
/* Places the writes, after everything that reads their inputs. */
void fw_place_writes(fw_partitioner *in, const fw_ints *writes);

#endif
