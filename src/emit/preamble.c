#include "emit/preamble.h"

#include <inttypes.h>
#include <string.h>

#include "emit/expression.h"

/* Indexes below this fit 32 bits, with room for a block's overhang. */
static const int64_t narrow_reach = INT32_MAX;

void fw_define(fw_text *source, const char *name, int64_t value) {
    fw_append(source, "#define FW_%s %" PRId64 "\n", name, value);
}

const char *fw_emit_braced(fw_arena *arena, const int64_t *fields, int count) {
    fw_text text = fw_text_new(arena);
    for (int i = 0; i < count; i++)
        fw_append(&text, "%s%" PRId64, i ? ", " : "{", fields[i]);
    fw_append(&text, "}");
    return text.bytes;
}

const char *fw_emit_pointer(fw_arena *arena, const fw_parameters *parameters, int node,
                            fw_size offset) {
    return fw_format(arena, "a->buffer%d + %s", fw_ints_find(&parameters->buffers, node),
                     fw_emit_size(arena, offset, "fw_i64"));
}

void fw_define_pointer(fw_text *source, const char *name, const fw_parameters *parameters, int node,
                       fw_size offset) {
    fw_append(source, "#define FW_%s (%s)\n", name,
              fw_emit_pointer(source->arena, parameters, node, offset));
}

void fw_define_pool(fw_text *source, const fw_node *pool) {
    const char *form = fw_op_form(pool->op, pool->dtype), *result = strchr(form, ' ') + 1;
    const char *reducer = fw_format(source->arena, "fw_%.*s_%s", (int)(result - 1 - form), form,
                                    fw_dtypes[pool->dtype].name);
    fw_append(source, "#define FW_POOL %s\n#define FW_POOLED %s_%s\n", reducer, reducer, result);
}

void fw_include(fw_text *source, const char *name, bool on_gpu) {
    fw_append(source, on_gpu ? "#include \"%s.cuh\"\n" : "#include \"cpu_%s.h\"\n", name);
}

void fw_emit_prelude(fw_text *out, const fw_needs *needs, bool on_gpu, int64_t reach) {
    if (on_gpu)
        fw_define(out, "WIDE_INDEX", reach > narrow_reach);
    fw_include(out, "prelude", on_gpu);
    const bool(*calls)[FW_DTYPE_COUNT] = needs->calls;
    for (int op = 0; op < FW_OP_COUNT; op++)
        for (int dtype = FW_F32; dtype <= FW_F64; dtype++)
            if (calls[op][dtype] && fw_ops[op].class == FW_CLASS_LIBRARY)
                fw_append(out, "FW_USE_MATH_%d(%s%s, %s)\n", fw_ops[op].arity, fw_ops[op].name,
                          dtype == FW_F32 ? "f" : "", fw_dtypes[dtype].name);
    for (int dtype = 0; dtype < FW_DTYPE_COUNT; dtype++) {
        if (!needs->dtypes[dtype])
            continue;
        fw_append(out, "#define FW_T %s\n#include \"%s.h\"\n#undef FW_T\n", fw_dtypes[dtype].name,
                  fw_dtypes[dtype].floating ? "floating" : "integer");
        if (calls[FW_UNIFORM][dtype] || calls[FW_NORMAL][dtype])
            fw_append(out, "#include \"draws_%s.h\"\n", fw_dtypes[dtype].name);
    }
}

static void add_parameters(fw_arena *arena, fw_parameters *parameters, const fw_program *program) {
    for (int i = 0; i < program->loaded.count; i++)
        fw_ints_include(arena, &parameters->buffers, program->loaded.items[i]);
    for (int i = 0; i < program->values.count; i++)
        if (fw_value_at(program, i)->kind == FW_VALUE_DRAW)
            fw_ints_include(arena, &parameters->draws, fw_value_at(program, i)->node);
    for (int i = 0; i < program->values.count; i++)
        if (fw_value_at(program, i)->kind == FW_VALUE_SCATTER)
            fw_ints_include(arena, &parameters->buffers, fw_value_at(program, i)->node);
    for (int i = 0; i < program->stores.count; i++)
        if (program->stores.items[i].node != FW_STAYS_ON_CHIP)
            fw_ints_include(arena, &parameters->buffers, program->stores.items[i].node);
    for (int i = 0; i < program->repeated_buffers.count; i++)
        FW_PUSH(arena, parameters->buffers, program->repeated_buffers.items[i]);
}

static void emit_arguments(fw_text *out, const fw_graph *graph, const fw_parameters *parameters) {
    fw_append(out, "\ntypedef struct fw_arguments {\n    FW_LAUNCH_ARGUMENTS\n");
    for (int i = 0; i < parameters->buffers.count; i++) {
        const fw_node *node = fw_node_at(graph, parameters->buffers.items[i]);
        const fw_dtype_info *dtype = &fw_dtypes[node->dtype];
        if (node->attributes.by_value)
            fw_append(out, "    fw_stored_%s buffer%d[%d];\n", dtype->name, i,
                      fw_argument_words(fw_bytes_by_value(node)) * FW_WORD_BYTES / dtype->bytes);
        else
            fw_append(out, "    fw_%s_%s *buffer%d;\n",
                      fw_is_misaligned(
                          fw_node_at(graph, fw_buffer_owner(graph, parameters->buffers.items[i])))
                          ? "misaligned"
                          : "stored",
                      dtype->name, i);
    }
    for (int i = 0; i < parameters->draws.count; i++)
        fw_append(out, "    fw_stream stream%d;\n", i);
    for (int symbol = 1; symbol < fw_count_symbols(graph->symbols); symbol++)
        fw_append(out, "    long long size%d;\n", symbol);
    fw_append(out, "} fw_arguments;\n#define FW_STREAMS(X)");
    for (int i = 0; i < parameters->draws.count; i++)
        fw_append(out, " X(stream%d)", i);
    fw_append(out, "\n");
}

fw_parameters fw_emit_preamble(fw_text *source, const fw_program *const *programs, int count,
                               bool on_gpu, int64_t reach) {
    fw_needs needs = {0};
    for (int p = 0; p < count; p++)
        for (int i = 0; i < programs[p]->values.count; i++)
            fw_need(&needs, fw_value_at(programs[p], i)->op, fw_value_at(programs[p], i)->dtype);
    fw_emit_prelude(source, &needs, on_gpu, reach);
    fw_parameters parameters = {{0}, {0}};
    for (int i = 0; i < count; i++)
        add_parameters(source->arena, &parameters, programs[i]);
    emit_arguments(source, programs[0]->graph, &parameters);
    return parameters;
}
