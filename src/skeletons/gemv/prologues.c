/* The factors that the GEMV computes itself: a left one such as a norm's result, and a right one
 * that is converted from weights of another dtype. */
#include "skeletons/gemv/gemv.h"

enum {
    /* Each block computes the left factor. With more columns, a launch ahead costs less. */
    MOST_COLUMNS = 1 << 15,
    /* Elements of the left factor: what a block's threads hold, and what pays past two rows. */
    MOST_HELD = 8192,
    MOST_OF_MORE_ROWS = 4096,
    /* With fewer weights, a kernel on a side branch converts them at no cost. */
    FEWEST_CONVERTED = 1 << 16,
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

int fw_find_weights(const fw_program *program) {
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *load = fw_value_at(program, i);
        const int bytes = fw_dtypes[load->dtype].bytes;
        const fw_lanes lanes = {FW_COLUMN, FW_VECTOR_BYTES / bytes, &(fw_alignment){0}};
        if (load->kind == FW_VALUE_LOAD && bytes <= 4 && is_dense(&program->indexes, load->index) &&
            fw_is_vector_access(program, &lanes, load->node, load->index))
            return i;
    }
    return -1;
}

/* Whether the factor is all of its node, with its lines end to end. */
static bool is_whole(const fw_offer *offer, int side) {
    const fw_operand *factor = &offer->group->operands.items[side];
    const fw_size lines = factor->shape.extents[1 + side], k = factor->shape.extents[2 - side];
    return fw_size_is(factor->offset, 0) &&
           (fw_size_is(lines, 1) || fw_size_equal(factor->strides[1 + side], k)) &&
           fw_size_equal(fw_node_elements(offer->graph, factor->node), fw_size_multiply(lines, k));
}

bool fw_may_convert_weights(const fw_offer *offer) {
    const int node = offer->group->operands.items[1].node;
    return is_whole(offer, 1) && fw_is_pointwise(fw_node_at(offer->graph, node)->op) &&
           fw_if_fixed(fw_node_elements(offer->graph, node)) >= FEWEST_CONVERTED;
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

bool fw_gemv_takes_prologue(const fw_offer *offer, int side, int *weight_bytes) {
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, fw_anchor_of(offer));
    const fw_program *program = offer->program;
    if (!is_whole(offer, side) || !fw_size_equal(program->indexes.columns, shape.k) ||
        !is_light(program, side) || !is_dense(&program->indexes, program->stores.items[0].index))
        return false;
    if (!side) {
        const int64_t rows = fw_power_of_two_at_least(fw_tuned_extents(offer).most_m);
        const int64_t k = fw_power_of_two_at_least(shape.k.fixed);
        return rows <= FW_GEMV_ROWS && rows * k <= (rows <= 2 ? MOST_HELD : MOST_OF_MORE_ROWS) &&
               shape.n.fixed <= MOST_COLUMNS;
    }
    const int load = fw_may_convert_weights(offer) ? fw_find_weights(program) : -1;
    if (load >= 0)
        *weight_bytes = fw_dtypes[fw_value_at(program, load)->dtype].bytes;
    return load >= 0;
}
