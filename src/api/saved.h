/* A saved plan's contents. docs/c.md describes the file. */
#ifndef FW_API_SAVED_H
#define FW_API_SAVED_H

#include "api/codec.h"
#include "compile/compile.h"

enum { FW_SAVED_VERSION = 1, FW_HEADER_BYTES = 32, FW_WEIGHT = -1 };

typedef struct fw_saved_port {
    const char *name;
    fw_dtype dtype;
    fw_shape shape;
} fw_saved_port;

/* What one of a graph's inputs is: a port, or FW_WEIGHT and an offset into the weights. */
typedef struct fw_source {
    int port;
    int64_t offset;
} fw_source;

/* The graph for a range of batch sizes. Its outputs are the output ports. */
typedef struct fw_variant {
    fw_batches batches;
    fw_blob text;
    FW_LIST(fw_source) sources;
} fw_variant;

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

/* This one only records its error. */
fw_status fw_refuse_batch(const fw_saved *saved, int64_t batch);
const fw_variant *fw_variant_for(const fw_saved *saved, int64_t batch);
/* Of `options`, the device, the batch size and the inspected target count. */
fw_status fw_compile_variant(const fw_variant *variant, fw_plan_options options, fw_plan **plan);
/* Compiles for a target and a batch size, unless what is there serves them. */
void fw_add_compiled(fw_arena *arena, fw_saved *saved, const fw_target *target, int64_t batch);
/* Reads into an empty plan, and returns true, if there is one for the target and the batch size. */
bool fw_find_compiled(const fw_saved *saved, const fw_target *target, int64_t batch, fw_plan *plan);

#endif
