/* A saved plan's contents. docs/c.md describes the file. */
#ifndef FW_API_SAVED_H
#define FW_API_SAVED_H

#include "api/formula.h"
#include "compile/compile.h"

enum { FW_SAVED_VERSION = 2, FW_HEADER_BYTES = 32 };

/* Among a file's weights: one that a run may change, and one that none does. */
enum { FW_WEIGHT = -1, FW_CONSTANT_WEIGHT = -2 };

/* A model's sizes are the batch size, and then these. */
typedef struct fw_named_size {
    const char *name;
    int64_t exported; /* its value in the inputs of the export */
} fw_named_size;

typedef struct fw_saved_port {
    const char *name;
    fw_dtype dtype;
    /* In the model's sizes. An input's extent is linear in one of them. An output's is only shown,
     * and has a further symbol for what is no polynomial in them. */
    fw_shape shape;
} fw_saved_port;

/* What one of a graph's inputs is: a port, or a kind of weight and an offset into the weights. */
typedef struct fw_source {
    int port;
    int64_t offset;
} fw_source;

/* The graph for the sizes at which the model takes one path. Its outputs are the output ports. */
typedef struct fw_variant {
    /* With no terms in its formula, it serves these, and its one symbol is the batch size. */
    fw_batches batches;
    fw_blob text;
    FW_LIST(fw_source) sources;
    fw_formula formula;
    fw_shape *shapes; /* of each port, in its own symbols */
} fw_variant;

typedef struct fw_choice {
    const fw_variant *variant;
    fw_sizes symbols;
} fw_choice;

/* A plan with its kernels. A release that does not know its layout compiles the graph again. */
typedef struct fw_compiled {
    int variant, layout;
    fw_target target;
    int64_t processor; /* a hash of the CPU's kind */
    fw_blob plan;
} fw_compiled;

typedef struct fw_saved {
    fw_batches batches;
    int input_count;
    FW_LIST(fw_named_size) named_sizes;
    FW_LIST(fw_saved_port) ports;
    FW_LIST(fw_variant) variants;
    FW_LIST(fw_compiled) compiled;
    fw_blob weights;
} fw_saved;

/* All of these throw. */

/* file.c */

/* Checks the first bytes of a file of `length` bytes, and so refuses most bad ones unread. */
void fw_check_header(const char *bytes, size_t length);
/* The result points into `bytes`, which are aligned to 64. */
fw_saved fw_read_saved(fw_arena *arena, char *bytes, size_t length);
/* Returns the file's length. `bytes` is that many zeros, or NULL to learn it. */
size_t fw_write_saved(fw_saved *saved, char *bytes);
/* Writes a file's header, for what follows it. */
void fw_seal(char *bytes, size_t length);
uint64_t fw_checksum(const char *bytes, size_t length);

/* stored_plan.c */

/* Change it with fw_code_plan, or with how kernels take their arguments. */
enum { FW_PLAN_LAYOUT = 2 };

/* A plan that is read has its steps' code, and no functions yet. A reader takes every layout up to
 * FW_PLAN_LAYOUT. */
void fw_code_plan(fw_codec *codec, fw_plan *plan, int layout);
/* Throws unless the plan's inputs and outputs are the variant's, and returns each buffer's source.
 */
fw_source *fw_bind_plan(fw_plan *plan, const fw_saved *saved, const fw_variant *variant);

/* variants.c */

/* Each port's, for a variant that has no formula. */
fw_shape *fw_shapes_of_ports(fw_arena *arena, const fw_saved *saved);
/* These two only record their errors. Of `options`, the device and the inspected target count. */
fw_status fw_choose_variant(const fw_saved *saved, fw_sizes sizes, fw_choice *choice);
fw_status fw_compile_choice(const fw_choice *choice, fw_plan_options options, fw_plan **plan);
/* Compiles for a target and the model's sizes, unless that plan is there. A tuned one is added only
 * if none serves the sizes, so those come first. */
void fw_add_compiled(fw_arena *arena, fw_saved *saved, const fw_target *target, fw_sizes sizes,
                     bool is_tuned);
/* Reads into an empty plan, and returns true, if there is one for the target and the choice. */
bool fw_find_compiled(const fw_saved *saved, const fw_target *target, const fw_choice *choice,
                      fw_plan *plan);

#endif
