#include "emit/hooks.h"

#include <inttypes.h>
#include <string.h>

#include "base/integer.h"

/* The stream that kernels/cpu/cpu_draws.h fills runs of. */
enum { CPU_DRAW_THREADS = 8 };

typedef struct emitter {
    fw_arena *arena;
    fw_text *out;
    const fw_program *program;
    const fw_usage *usage;
    const fw_hook_options *options;
    const fw_parameters *parameters;
} emitter;

static const char *const level_names[] = {"ROW", "ELEMENT"};
static const char *const slot_names[] = {"at.r", "at.e"};

static const char *dtype_name(fw_dtype dtype) {
    return fw_dtypes[dtype].name;
}

static const char *index_text(const emitter *in, int index) {
    return fw_emit_index(in->arena, in->program, &in->options->lanes, index);
}

/* Whether the lanes are adjacent at the index, from a multiple of their number. */
static bool is_a_run(const fw_program *program, const fw_lanes *lanes, int index) {
    fw_stride stride;
    return lanes->period > 1 && fw_lane_stride(program, lanes, index, &stride) &&
           fw_size_is(stride.step, 1) && stride.alignment % lanes->period == 0;
}

bool fw_is_vector_access(const fw_program *program, const fw_lanes *lanes, int node, int index) {
    const fw_node *buffer = fw_node_at(program->graph, fw_buffer_owner(program->graph, node));
    int64_t bytes = fw_min(lanes->period * fw_dtypes[buffer->dtype].bytes, FW_VECTOR_BYTES);
    return is_a_run(program, lanes, index) &&
           (buffer->op != FW_INPUT || buffer->attributes.alignment % bytes == 0);
}

int64_t fw_sibling_gap(const fw_program *program, const fw_value *draw) {
    const fw_attributes *stream = &fw_node_at(program->graph, draw->node)->attributes;
    const fw_index *index = fw_index_at(&program->indexes, draw->index);
    fw_size columns = program->indexes.columns;
    if (draw->dtype != FW_F32 || stream->width != 1 || columns.varying ||
        stream->threads % columns.fixed || !fw_size_is(index->offset, 0) ||
        index->term_count != 1 + (columns.fixed > 1))
        return 0;
    /* The index must be row * columns + column. */
    for (int i = 0; i < index->term_count; i++) {
        const fw_term *term = &index->terms[i];
        if (term->source >= 0 || !fw_size_is(term->divisor, 1) ||
            fw_term_wraps(&program->indexes, term) ||
            !fw_size_is(term->scale, term->source == FW_ROW ? columns.fixed : 1))
            return 0;
    }
    return stream->threads / columns.fixed;
}

/* Whether the skeleton fetches the value into the tile before the hook runs. */
static bool is_staged(const emitter *in, const fw_value *value) {
    if (*in->options->level)
        return false;
    if (in->options->on_gpu)
        return value->kind == FW_VALUE_LOAD || value->kind == FW_VALUE_PIPE ||
               (value->kind == FW_VALUE_DRAW && !value->per_element &&
                in->options->lanes.variable == FW_COLUMN);
    if (value->kind != FW_VALUE_DRAW || value->dtype != FW_F32)
        return false;
    const fw_attributes *stream = &fw_node_at(in->program->graph, value->node)->attributes;
    fw_stride stride;
    return stream->width == 1 && stream->threads == CPU_DRAW_THREADS &&
           fw_lane_stride(in->program, &in->options->lanes, value->index, &stride) &&
           fw_size_is(stride.step, 1);
}

static void emit_field(const emitter *in, const char *type, const char *name, int number,
                       bool per_element) {
    fw_append(in->out, "    FW_FIELD fw_%s %s%d[FW_TILE_%sS];\n", type, name, number,
              level_names[per_element]);
}

static void emit_tile(const emitter *in) {
    const fw_program *program = in->program;
    fw_append(in->out, "\ntypedef struct {\n%s", in->options->sublayer ? "    char *chip;\n" : "");
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        if (value->kind == FW_VALUE_PIPE && !is_staged(in, value))
            fw_append(in->out, "    FW_FIELD fw_%s piped[FW_TILE_ELEMENTS];\n",
                      dtype_name(value->dtype));
        if (in->usage->values[i].kept || is_staged(in, value))
            emit_field(in, dtype_name(value->dtype), "v", i, value->per_element);
    }
    for (int i = 0; i < in->usage->reducers.count; i++) {
        const fw_reducer *reducer = &in->usage->reducers.items[i];
        emit_field(in, dtype_name(fw_value_at(program, reducer->operand)->dtype), "term", i, true);
        emit_field(in, reducer->name, "state", i, false);
    }
    for (int i = 0; i < program->stores.count; i++) {
        const fw_store *store = &program->stores.items[i];
        emit_field(in, dtype_name(fw_value_at(program, store->value)->dtype), "out",
                   in->options->first_store + i, store->per_element);
    }
    fw_append(in->out, "} fw_tile%s;\n#define FW_REDUCERS(X)", in->options->level);
    for (int i = 0; i < in->usage->reducers.count; i++)
        fw_append(in->out, " X(%d, %d, fw_%s)", in->usage->reducers.items[i].phase, i,
                  in->usage->reducers.items[i].name);
    fw_append(in->out, "\n\n");
}

static void emit_function(const emitter *in, const char *type, const char *what, const char *field,
                          const char *expression) {
    fw_append(in->out,
              "FW_INLINE fw_%s %s_of_%s(const fw_arguments *a, fw_place at) { return %s; }\n", type,
              what, field, expression);
}

static void list_access(const emitter *in, fw_text *list, int phase, const char *field, int node,
                        int index) {
    fw_append(list, " X(%d, %s, %s, buffer%d, %d)", phase, field,
              dtype_name(fw_node_at(in->program->graph, node)->dtype),
              fw_ints_find(&in->parameters->buffers, node),
              fw_is_vector_access(in->program, &in->options->vector, node, index));
}

static const char *spot_text(const emitter *in, const fw_value *draw) {
    const fw_attributes *layout = &fw_node_at(in->program->graph, draw->node)->attributes;
    const fw_lanes *lanes = &in->options->lanes;
    if (in->options->sibling_gap && fw_sibling_gap(in->program, draw) == in->options->sibling_gap) {
        const char *first = lanes->variable == FW_ROW
                                ? "(at.first_row + at.lane) * FW_COLUMNS + at.column"
                                : "at.first_row * FW_COLUMNS + at.column + at.lane";
        return fw_format(in->arena, "fw_sibling_spot(%s, %" PRId64 ", at.group)", first,
                         layout->threads);
    }
    /* PyTorch's kernel for pairs of floats leaves half of each block unused. */
    int per_block = layout->width == 2 ? 2 : FW_VECTOR_BYTES / fw_dtypes[draw->dtype].bytes;
    const char *stream = fw_format(in->arena, "%" PRId64 ", %" PRId64 ", %d", layout->width,
                                   layout->threads, per_block);
    const char *element = index_text(in, draw->index);
    int run = (int)fw_min(fw_min(layout->width, per_block), lanes->period);
    fw_stride stride;
    if (!in->options->on_gpu || run == 1 ||
        !fw_lane_stride(in->program, lanes, draw->index, &stride) || !fw_size_is(stride.step, 1) ||
        stride.alignment % run)
        return fw_format(in->arena, "fw_spot_of(%s, %s)", element, stream);
    return fw_format(in->arena,
                     "fw_spot_after(fw_spot_of((%s - at.lane %% %d) / %d * %d, %s), at.lane %% %d)",
                     element, run, run, run, stream, run);
}

static const char *draw_text(const emitter *in, const fw_value *draw) {
    return fw_format(in->arena, "fw_%s_%s(a->stream%d, %s)", fw_ops[draw->op].name,
                     dtype_name(draw->dtype), fw_ints_find(&in->parameters->draws, draw->node),
                     spot_text(in, draw));
}

/* Narrow loads would each be unpacked under their test, and wait for it. */
static void emit_offset(const emitter *in, const char *field, const fw_value *value) {
    fw_text test = fw_text_new(in->arena);
    const char *unguarded =
        in->options->skips_padding && in->options->lanes.period == 1 &&
                fw_dtypes[value->dtype].bytes >= 4
            ? fw_emit_unguarded(in->arena, &in->program->indexes, value->index, &test)
            : NULL;
    emit_function(in, unguarded ? "i64" : "index", "offset", field,
                  unguarded ? unguarded : index_text(in, value->index));
    if (in->options->skips_padding)
        emit_function(in, "bool", "inside", field,
                      fw_format(in->arena, "1%s", unguarded ? test.bytes : ""));
}

static void emit_staged(const emitter *in, bool per_element) {
    fw_text loads = fw_text_new(in->arena), draws = fw_text_new(in->arena);
    fw_text pipes = fw_text_new(in->arena), unshared = fw_text_new(in->arena);
    fw_text shared = fw_text_new(in->arena); /* by all rows */
    for (int i = 0; i < in->program->values.count; i++) {
        const fw_value *value = fw_value_at(in->program, i);
        if (value->per_element != per_element || !is_staged(in, value))
            continue;
        const char *field = fw_format(in->arena, "v%d", i), *dtype = dtype_name(value->dtype);
        if (value->kind == FW_VALUE_DRAW && in->options->on_gpu)
            emit_function(in, dtype, "draw", field, draw_text(in, value));
        else
            emit_offset(in, field, value);
        for (int phase = 0; phase < in->program->phase_count; phase++) {
            if (!(in->usage->values[i].computed >> phase & 1))
                continue;
            if (value->kind == FW_VALUE_LOAD) {
                const bool uses_row = fw_index_at(&in->program->indexes, value->index)->uses_row;
                list_access(in, uses_row ? &unshared : &shared, phase, field, value->node,
                            value->index);
                list_access(in, &loads, phase, field, value->node, value->index);
            } else if (value->kind == FW_VALUE_PIPE) {
                fw_append(&pipes, " X(%s, %d, %d)", field, value->node,
                          is_a_run(in->program, &in->options->vector, value->index));
            } else {
                fw_append(&draws, " X(%d, %s, %s, %s, stream%d)", phase, field, dtype,
                          fw_ops[value->op].name,
                          fw_ints_find(&in->parameters->draws, value->node));
            }
        }
    }
    const char *level = level_names[per_element];
    fw_append(in->out, "#define FW_%s_LOADS(X)%s\n#define FW_%s_DRAWS(X)%s\n", level, loads.bytes,
              level, draws.bytes);
    if (pipes.length)
        fw_append(in->out, "#define FW_%s_PIPES(X)%s\n", level, pipes.bytes);
    if (per_element && in->options->on_gpu)
        fw_append(in->out, "#define FW_SHARED_LOADS(X)%s\n#define FW_UNSHARED_LOADS(X)%s\n",
                  shared.bytes, unshared.bytes);
}

/* In bytes. */
static const char *place_on_chip(const emitter *in, fw_chip_access access, fw_dtype dtype) {
    const fw_slot *slot = &in->options->slots[access.slot];
    return fw_format(in->arena, "FW_SAMPLES * %" PRId64 " + at.sample * %" PRId64 " + (%s) * %d",
                     slot->offset, slot->pitch, index_text(in, access.column),
                     fw_dtypes[dtype].bytes);
}

static void emit_stores(const emitter *in, bool per_element) {
    fw_text list = fw_text_new(in->arena), kept = fw_text_new(in->arena);
    const fw_laid_sublayer *sublayer = in->options->sublayer;
    for (int i = 0; i < in->program->stores.count; i++) {
        const fw_store *store = &in->program->stores.items[i];
        if (store->per_element != per_element)
            continue;
        const char *field = fw_format(in->arena, "out%d", in->options->first_store + i);
        int phase = fw_store_phase(in->program, store);
        if (sublayer && sublayer->stores[i].slot != FW_NO_SLOT) {
            fw_dtype dtype = fw_value_at(in->program, store->value)->dtype;
            emit_function(in, "index", "slot", field,
                          place_on_chip(in, sublayer->stores[i], dtype));
            fw_append(&kept, " X(%d, %s, %s)", phase, field, dtype_name(dtype));
        }
        if (store->node != FW_STAYS_ON_CHIP) {
            emit_function(in, "index", "offset", field, index_text(in, store->index));
            list_access(in, &list, phase, field, store->node, store->index);
        }
    }
    fw_append(in->out, "#define FW_%s_STORES(X)%s\n", level_names[per_element], list.bytes);
    if (sublayer)
        fw_append(in->out, "#define FW_%s_KEEPS(X)%s\n", level_names[per_element], kept.bytes);
}

static const char *load_text(const emitter *in, int number, const char *index) {
    const fw_value *load = fw_value_at(in->program, number);
    const char *dtype = dtype_name(load->dtype);
    const fw_laid_sublayer *sublayer = in->options->sublayer;
    if (sublayer && sublayer->loads[number].slot != FW_NO_SLOT)
        return fw_format(in->arena, "fw_widen_%s(*(const fw_stored_%s *)(tile->chip + %s))", dtype,
                         dtype, place_on_chip(in, sublayer->loads[number], load->dtype));
    return fw_format(in->arena, "fw_widen_%s(a->buffer%d[%s])", dtype,
                     fw_ints_find(&in->parameters->buffers, load->node), index);
}

/* How the hook of one phase and level names a value. */
static const char *name_of(const emitter *in, int number, int phase, bool per_element) {
    const fw_value *value = fw_value_at(in->program, number);
    if (value->kind == FW_VALUE_CONSTANT)
        return fw_emit_constant(in->arena, value);
    if (value->per_element == per_element && in->usage->values[number].computed >> phase & 1 &&
        !is_staged(in, value))
        return fw_format(in->arena, "v%d", number);
    return fw_format(in->arena, "tile->v%d[%s]", number, slot_names[value->per_element]);
}

static const char *value_text(const emitter *in, int number, int phase) {
    const fw_value *value = fw_value_at(in->program, number);
    switch (value->kind) {
    case FW_VALUE_INDEX: {
        const fw_index *index = fw_index_at(&in->program->indexes, value->index);
        return index->term_count ? index_text(in, value->index)
                                 : fw_emit_size(in->arena, index->offset, "fw_i64");
    }
    case FW_VALUE_INSIDE:
        return fw_format(in->arena, "fw_inside(%s, %s)", index_text(in, value->index),
                         fw_emit_size(in->arena, value->extent, "fw_index"));
    case FW_VALUE_LOAD:
        return load_text(in, number, index_text(in, value->index));
    case FW_VALUE_GATHER: {
        fw_size length = fw_node_elements(in->program->graph, value->node);
        return load_text(in, number,
                         fw_format(in->arena, "fw_guard_position(%s, %s)",
                                   name_of(in, value->operands[0], phase, value->per_element),
                                   fw_emit_size(in->arena, length, "fw_i64")));
    }
    case FW_VALUE_PIPE:
        return fw_format(in->arena, "tile->piped[%s]", slot_names[value->per_element]);
    case FW_VALUE_DRAW:
        return draw_text(in, value);
    case FW_VALUE_REDUCE: {
        int reducer = in->usage->values[number].reducer;
        /* A scan leaves its results in place of its terms. */
        if (value->per_element)
            return fw_format(in->arena, "tile->term%d[at.e]", reducer);
        fw_dtype dtype = fw_value_at(in->program, value->operands[0])->dtype;
        return fw_format(in->arena, "fw_%s_%s(tile->state%d[at.r])",
                         in->usage->reducers.items[reducer].name,
                         strchr(fw_op_form(value->op, dtype), ' ') + 1, reducer);
    }
    default: {
        const char *operands[3];
        for (int i = 0; i < value->operand_count; i++)
            operands[i] = name_of(in, value->operands[i], phase, value->per_element);
        return fw_emit_apply(
            in->arena, value,
            fw_value_at(in->program, value->operands[value->operand_count - 1])->dtype, operands);
    }
    }
}

/* The hook stores it itself. A place past the edge repeats the first place's store, which does no
 * harm unless it adds. */
static void emit_scatter(const emitter *in, const fw_value *scatter, fw_text *body) {
    const fw_size length = fw_node_elements(in->program->graph, scatter->node);
    const char *position = name_of(in, scatter->operands[0], 0, scatter->per_element);
    const char *place = fw_format(in->arena, "a->buffer%d[%s]",
                                  fw_ints_find(&in->parameters->buffers, scatter->node), position);
    const char *value = name_of(in, scatter->operands[1], 0, scatter->per_element);
    const bool adds = scatter->constant.integer == FW_ADDS;
    if (adds && in->options->on_gpu && scatter->dtype != FW_I64)
        fw_throw(FW_INVALID, "scatter: a GPU adds integers alone");
    fw_append(body, "        if (FW_MAY_SCATTER(%s, %s))\n            ", position,
              fw_emit_size(in->arena, length, "fw_i64"));
    if (scatter->constant.integer == FW_REPLACES)
        fw_append(body, "%s = fw_narrow_%s(%s);\n", place, dtype_name(scatter->dtype), value);
    else
        fw_append(body, "%s(%s, %s);\n", adds ? "FW_ADD_TO" : "FW_KEEP_LARGEST", place, value);
}

static void emit_phase(const emitter *in, int phase, bool per_element) {
    const fw_program *program = in->program;
    const char *slot = slot_names[per_element];
    fw_text body = fw_text_new(in->arena);
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        const fw_value_usage *use = &in->usage->values[i];
        if (value->per_element != per_element || !(use->computed >> phase & 1) ||
            is_staged(in, value))
            continue;
        if (value->kind == FW_VALUE_SCATTER) {
            emit_scatter(in, value, &body);
            continue;
        }
        fw_append(&body, "        const fw_%s v%d = %s;\n", dtype_name(value->dtype), i,
                  value_text(in, i, phase));
        if (use->kept)
            fw_append(&body, "        tile->v%d[%s] = v%d;\n", i, slot, i);
    }
    for (int i = 0; per_element && i < in->usage->reducers.count; i++)
        if (in->usage->reducers.items[i].phase == phase)
            fw_append(&body, "        tile->term%d[at.e] = %s;\n", i,
                      name_of(in, in->usage->reducers.items[i].operand, phase, true));
    for (int i = 0; i < program->stores.count; i++) {
        const fw_store *store = &program->stores.items[i];
        if (store->per_element == per_element && fw_store_phase(program, store) == phase)
            fw_append(&body, "        tile->out%d[%s] = %s;\n", in->options->first_store + i, slot,
                      name_of(in, fw_stored_value(program, store), phase, per_element));
    }
    if (body.length)
        fw_append(in->out, "    if (phase == %d) {\n%s    }\n", phase, body.bytes);
}

static void emit_level(const emitter *in, bool per_element) {
    emit_staged(in, per_element);
    emit_stores(in, per_element);
    fw_append(in->out,
              "FW_INLINE void fw_map_%s%s(int phase, const fw_arguments *a, fw_tile%s *tile, "
              "fw_place at) {\n",
              per_element ? "element" : "row", in->options->level, in->options->level);
    for (int phase = 0; phase < in->program->phase_count; phase++)
        emit_phase(in, phase, per_element);
    fw_append(in->out, "}\n\n");
}

void fw_emit_hooks(fw_text *source, const fw_program *program, const fw_usage *usage,
                   const fw_parameters *parameters, const fw_hook_options *options) {
    emitter in = {source->arena, source, program, usage, options, parameters};
    fw_append(source, "#define FW_ROWS (%s)\n#define FW_COLUMNS (%s)\n#define FW_PHASES(X)",
              fw_emit_size(in.arena, program->indexes.rows, "fw_index"),
              fw_emit_size(in.arena, program->indexes.columns, "fw_index"));
    for (int phase = 0; phase < program->phase_count; phase++)
        fw_append(source, " X(%d)", phase);
    fw_append(source, "\n#define FW_LAST_PHASE %d\n#define FW_SWEEPS %d\n",
              program->phase_count - 1, usage->sweep_count);
    emit_tile(&in);
    emit_level(&in, false);
    emit_level(&in, true);
}

void fw_emit_vector_hooks(fw_text *source, const fw_program *program, int64_t vector,
                          const fw_parameters *parameters, fw_alignment *alignment) {
    const fw_usage usage = fw_find_usage(source->arena, program, true);
    const fw_lanes lanes = {FW_COLUMN, vector, alignment};
    fw_emit_hooks(source, program, &usage, parameters,
                  &(fw_hook_options){lanes, lanes, .on_gpu = true, .level = ""});
}
