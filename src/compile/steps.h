/* The last passes, which fill in a plan's steps. They throw. */
#ifndef FW_COMPILE_STEPS_H
#define FW_COMPILE_STEPS_H

#include "compile/compile.h"
#include "jit/jit.h"

/* Has each group's skeleton generate its kernel. */
void fw_generate_steps(const fw_pass_context *context, const fw_schedule *schedule,
                       const fw_library_calls *calls, fw_plan *plan);
/* Lists with each step the host's buffers that it is the last to use. */
void fw_note_expiries(fw_plan *plan);

typedef FW_LIST(fw_build) fw_builds;

/* Compiles the kernels that are in no cache, and loads them unless the plan `is_inspected`. The
 * caller frees the binaries of `builds`, whatever the outcome. */
void fw_build_kernels(fw_arena *arena, fw_plan *plan, bool is_inspected, fw_builds *builds);

/* Sets the plan's ranges round these sizes, its conditions and its alignment. Throws unless the
 * graph is valid there. */
void fw_choose_ranges(const fw_graph *graph, const fw_plan_options *options, fw_plan *plan);
/* Has the plan require what fw_row_cell says of each matmul, those of convolutions too. */
void fw_keep_rows_in_cells(const fw_graph *graph, fw_sizes sizes, fw_plan *plan);
/* The symbols whose multiples of FW_ALIGNED_SIZE may have plans of their own. */
unsigned fw_worth_aligning(const fw_graph *graph, const fw_ranges *ranges);

/* A step's kernel, which lasts until the context's scratch is cleared. */
fw_kernel fw_build_step(const fw_pass_context *context, const fw_schedule *schedule,
                        const fw_step *step, fw_alignment *alignment);
/* On a GPU, has the writes to inputs whose kernels are the same share launches. */
void fw_join_repeats(const fw_pass_context *context, fw_schedule *schedule,
                     fw_alignment *alignment);

#endif
