/* The generated part of a kernel: its tile, and the hooks that a skeleton calls.
 * docs/architecture.md lists the names. */
#ifndef FW_EMIT_HOOKS_H
#define FW_EMIT_HOOKS_H

#include "emit/expression.h"
#include "emit/preamble.h"
#include "emit/usage.h"
#include "lower/network.h"

typedef struct fw_hook_options {
    fw_lanes lanes;
    fw_lanes vector; /* what one access may move; a period of 0 for single elements */
    bool on_gpu;     /* the skeleton does all loads and each row's draws; on a CPU, runs of draws */
    bool skips_padding;  /* the skeleton makes no single load that `inside_of` denies */
    int64_t sibling_gap; /* if not 0, the row groups are this far apart, to share Philox blocks */
    /* Empty, or the number of a level or a sublayer: it ends the hooks' names, and they do their
     * own loads. */
    const char *level;
    /* In a row network. Stores are numbered through the whole kernel. */
    const fw_laid_sublayer *sublayer;
    const fw_slot *slots;
    int first_store;
} fw_hook_options;

void fw_emit_hooks(fw_text *source, const fw_program *program, const fw_usage *usage,
                   const fw_parameters *parameters, const fw_hook_options *options);

/* The same for a GPU's skeleton that keeps its rows, and takes vectors of their columns. */
void fw_emit_vector_hooks(fw_text *source, const fw_program *program, int64_t vector,
                          const fw_parameters *parameters, fw_alignment *alignment);

/* Whether an access of `node` at `index` can move all the lanes as one aligned vector. */
bool fw_is_vector_access(const fw_program *program, const fw_lanes *lanes, int node, int index);

/* The distance between rows whose draws are the words of one Philox block, or 0 if there is none.
 */
int64_t fw_sibling_gap(const fw_program *program, const fw_value *draw);

#endif
