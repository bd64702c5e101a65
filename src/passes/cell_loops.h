/* A cell as cells.c finds it, and the nodes of its loop. All of it throws.
 *
 * Where a step's product reads another of the same step, the step has several *stages*. The loop
 * takes each as a step of its own, with that stage's weights and bodies. */
#ifndef FW_PASSES_CELL_LOOPS_H
#define FW_PASSES_CELL_LOOPS_H

#include "passes/cell_slices.h"
#include "passes/stacks.h"

/* A state times a square of a matmul's right operand. */
typedef struct fw_cell_term {
    int weights, state;
    int64_t row, column;
} fw_cell_term;

typedef struct fw_stage {
    /* Before the stage, at each step. The first stage has them after the last step too. */
    const fw_slice *states[FW_MOST_STATES];
    int bodies[FW_MOST_STATES]; /* by which the stage before makes them */
    fw_cell_term terms[FW_MOST_GATES];
    int state_count, term_count;
    int mixed_states; /* 0 until it is settled. With several, the terms are one gate */
} fw_stage;

typedef struct fw_cell {
    fw_graph *graph;
    fw_size samples;
    int64_t width;
    int steps, origin;
    fw_stage stages[FW_MOST_STAGES];
    int stage_count;
    int gates, mixed_states; /* the most of any stage; 0 until it is settled */
} fw_cell;

/* Once all terms and states are known, puts them in a loop's order. The bodies must then be made
 * again. Returns whether a loop can take the cell. */
bool fw_settle_cell(fw_arena *arena, fw_cell *cell);

/* These give nodes of a body. */
int fw_add_state(const fw_cell *cell, const fw_stage *stage, int state);
int fw_add_term(const fw_cell *cell, const fw_stage *stage, int term);
/* From a node of the shape [steps, samples, width], or of rank 0. */
int fw_repeat_for_stages(const fw_cell *cell, int stacked);
/* Of the rows that the pieces make side by side. Returns FW_NO_NODE if a loop cannot. */
int fw_reduce_units(const fw_cell *cell, fw_op op, const int *pieces, int count);
/* Gives every unit the value of one; or likewise FW_NO_NODE. */
int fw_pick_unit(const fw_cell *cell, int node, int64_t unit);

fw_shape fw_body_shape(const fw_cell *cell);

/* The place of a stage's state among the loop's. */
int fw_slot_of_state(const fw_cell *cell, const fw_stage *stage, int state);

/* From column `column` and row `row` of a matmul's right operand, along axis 1 and the last. */
int fw_view_weights(fw_graph *graph, int weights, int64_t row, int64_t column, fw_shape shape);

int fw_add_cell_loop(const fw_cell *cell);

#endif
