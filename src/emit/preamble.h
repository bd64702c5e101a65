/* What comes before a kernel's hooks: the prelude, the dtypes' functions and the arguments. */
#ifndef FW_EMIT_PREAMBLE_H
#define FW_EMIT_PREAMBLE_H

#include "lower/program.h"

/* The nodes behind the kernel's arguments, in their order. */
typedef struct fw_parameters {
    fw_ints buffers, draws;
} fw_parameters;

enum { FW_WORD_BYTES = 8 };

/* That a buffer takes among a kernel's arguments. */
static inline int fw_argument_words(int bytes_by_value) {
    return bytes_by_value ? (bytes_by_value + FW_WORD_BYTES - 1) / FW_WORD_BYTES : 1;
}

/* The dtypes and the ops that a kernel uses. */
typedef struct fw_needs {
    bool dtypes[FW_DTYPE_COUNT], calls[FW_OP_COUNT][FW_DTYPE_COUNT];
} fw_needs;

static inline void fw_need(fw_needs *needs, fw_op op, fw_dtype dtype) {
    needs->dtypes[fw_dtypes[dtype].held_as] = needs->calls[op][dtype] = true;
}

/* The preamble without the arguments. */
void fw_emit_prelude(fw_text *out, const fw_needs *needs, bool on_gpu, int64_t reach);

/* For a kernel that runs all of `programs`, and whose indexes stay below `reach`. */
fw_parameters fw_emit_preamble(fw_text *source, const fw_program *const *programs, int count,
                               bool on_gpu, int64_t reach);

void fw_define(fw_text *source, const char *name, int64_t value);
/* As the initialiser of a struct. */
const char *fw_emit_braced(fw_arena *arena, const int64_t *fields, int count);
/* The address of an element of a node's buffer. */
const char *fw_emit_pointer(fw_arena *arena, const fw_parameters *parameters, int node,
                            fw_size offset);
void fw_define_pointer(fw_text *source, const char *name, const fw_parameters *parameters, int node,
                       fw_size offset);
/* Defines FW_POOL as the reducer of a pool, and FW_POOLED as the function that gives its result. */
void fw_define_pool(fw_text *source, const fw_node *pool);
/* Includes <name>.cuh or cpu_<name>.h from kernels/. */
void fw_include(fw_text *source, const char *name, bool on_gpu);

#endif
