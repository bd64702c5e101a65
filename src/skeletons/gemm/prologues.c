#include "skeletons/gemm/prologues.h"

#include "lower/layout.h"

enum {
    /* Of a thread. */
    RIGHT_VECTOR = 16,
    /* Each block computes the left factor, so it must be small and the blocks one wave. */
    MOST_LEFT_ROWS = 32,
    MOST_LEFT_ELEMENTS = 1 << 15,
    MOST_COLUMNS = 1 << 15,
    /* With more rows, several blocks would convert each weight. With fewer weights, a kernel on a
     * side branch converts them at no cost. */
    MOST_CONVERTING_ROWS = 64,
    FEWEST_CONVERTED = 1 << 18,
    MOST_VALUES = 48,
    MOST_LOADS = 4,
    MOST_REDUCTIONS = 4,
    MOST_CONVERTING_OPS = 12
};

/* Whether the index is row * columns + column, and a constant. */
static bool is_dense(const fw_indexes *indexes, int number) {
    const fw_index *index = fw_index_at(indexes, number);
    bool is = !index->offset.varying && index->term_count == 1 + !fw_size_is(indexes->rows, 1);
    for (const fw_term *term = index->terms; term < index->terms + index->term_count; term++)
        is &= term->source < 0 && term->kind == FW_DIGIT && fw_size_is(term->divisor, 1) &&
              !fw_term_wraps(indexes, term) &&
              fw_size_equal(term->scale, term->source == FW_ROW ? indexes->columns : fw_fixed(1));
    return is;
}

/* The load that reads the weights, in whole vectors of a dense matrix; or -1. */
static int find_source(const fw_program *program) {
    const fw_lanes lanes = {FW_COLUMN, RIGHT_VECTOR, &(fw_alignment){0}};
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *load = fw_value_at(program, i);
        if (load->kind == FW_VALUE_LOAD && fw_dtypes[load->dtype].bytes <= 4 &&
            is_dense(&program->indexes, load->index) &&
            fw_is_vector_access(program, &lanes, load->node, load->index))
            return i;
    }
    return -1;
}

int fw_weight_bytes(const fw_program *program) {
    return program ? fw_dtypes[fw_value_at(program, find_source(program))->dtype].bytes : 0;
}

static bool is_plain(const fw_offer *offer, const fw_gemm_shape *shape, int side) {
    const fw_operand *factor = &offer->group->operands.items[side];
    const fw_size lines = factor->shape.extents[1 + side];
    return fw_dtypes[shape->dtype].bytes == 2 && fw_size_is(shape->count, 1) && !shape->k.varying &&
           shape->k.fixed % RIGHT_VECTOR == 0 &&
           !fw_patches_of(offer->graph, fw_anchor_of(offer)) &&
           fw_size_is(factor->strides[2 - side], 1) && fw_size_is(factor->offset, 0) &&
           (fw_size_is(lines, 1) || fw_size_equal(factor->strides[1 + side], shape->k)) &&
           fw_size_equal(fw_node_elements(offer->graph, factor->node),
                         fw_size_multiply(lines, shape->k));
}

bool fw_may_convert_weights(const fw_offer *offer) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    return is_plain(offer, &shape, 1) &&
           fw_is_pointwise(fw_node_at(offer->graph, offer->group->operands.items[1].node)->op) &&
           fw_tuned_extents(offer).most_m <= MOST_CONVERTING_ROWS &&
           fw_if_fixed(shape.n) * shape.k.fixed >= FEWEST_CONVERTED;
}

static bool is_light(const fw_program *program, int side) {
    int reductions = 0, ops = 0;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        const bool applies = value->kind == FW_VALUE_APPLY && value->per_element;
        if (value->kind == FW_VALUE_DRAW || (side && value->kind == FW_VALUE_GATHER) ||
            (applies && fw_ops[value->op].class == FW_CLASS_LIBRARY))
            return false;
        reductions += value->kind == FW_VALUE_REDUCE;
        ops += applies ? fw_op_cost(value->op) : 0;
    }
    return !program->scan && program->values.count <= MOST_VALUES &&
           program->loaded.count <= MOST_LOADS &&
           (side ? !reductions && ops <= MOST_CONVERTING_OPS : reductions <= MOST_REDUCTIONS);
}

bool fw_computes_factor(const fw_offer *offer, int side) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const fw_program *program = offer->program;
    if (!is_plain(offer, &shape, side) || !fw_size_equal(program->indexes.columns, shape.k) ||
        !is_light(program, side) || !is_dense(&program->indexes, program->stores.items[0].index))
        return false;
    if (side)
        return fw_may_convert_weights(offer) && find_source(program) >= 0 && fw_dev("RIGHT", 1);
    const int64_t rows = fw_tuned_extents(offer).most_m;
    return offer->group->level_count == 1 && rows <= MOST_LEFT_ROWS &&
           rows * shape.k.fixed <= fw_dev("LEFT", MOST_LEFT_ELEMENTS) &&
           shape.n.fixed <= MOST_COLUMNS;
}

fw_program *fw_lower_prologue(fw_arena *arena, const fw_lowering *lowering, const fw_group *product,
                              int side) {
    if (!product || !product->prologues[side])
        return NULL;
    fw_lowering on_chip = *lowering;
    on_chip.two_pass = true;
    fw_program *program = fw_lower(arena, &on_chip, product->prologues[side]);
    program->stores.items[0].node = FW_STAYS_ON_CHIP;
    return program;
}

void fw_emit_prologue(fw_text *source, const char *name, const fw_program *program, int side,
                      const fw_parameters *parameters, fw_alignment *alignment) {
    if (!program)
        return;
    const fw_lanes lanes = {FW_COLUMN, side ? RIGHT_VECTOR : FW_PROLOGUE_VECTOR, alignment};
    fw_append(source, "namespace %s {\n#undef FW_VECTOR\n", name);
    fw_define(source, "VECTOR", lanes.period);
    fw_define(source, "TILE_ROWS", 1);
    if (side) {
        const fw_value *load = fw_value_at(program, find_source(program));
        fw_append(source, "#define FW_SOURCE(X) X(v%d, %s, buffer%d)\n", find_source(program),
                  fw_dtypes[load->dtype].name, fw_ints_find(&parameters->buffers, load->node));
    }
    const fw_usage usage = fw_find_usage(source->arena, program, false);
    fw_emit_hooks(source, program, &usage, parameters,
                  &(fw_hook_options){lanes, lanes, .on_gpu = true, .level = ""});
    fw_append(source, "#include \"tma_%s.cuh\"\n}\n", side ? "weights" : "prologue");
}

fw_tensor_map fw_map_of_weights(const fw_program *program, const fw_parameters *parameters) {
    const fw_value *load = fw_value_at(program, find_source(program));
    const int bytes = fw_dtypes[load->dtype].bytes;
    const fw_size line = fw_fixed(program->indexes.columns.fixed * bytes / 2);
    return (fw_tensor_map){
        .buffer = fw_ints_find(&parameters->buffers, load->node),
        .dtype = FW_F16,
        .offset = fw_fixed(fw_index_at(&program->indexes, load->index)->offset.fixed * bytes / 2),
        .rank = 3,
        .extents = {line, program->indexes.rows, fw_fixed(1)},
        .strides = {line}};
}
