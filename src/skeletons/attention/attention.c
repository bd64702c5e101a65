#include "skeletons/attention/attention.h"

enum { WIDTH_STEP = 8, WIDEST = 256, WIDEST_WITH_GRADIENT = 128, MOST_LINES = 1 << 30 };

bool fw_has_attention_kernel(const fw_planning *planning, const fw_attention_shape *shape,
                             bool has_gradients) {
    const fw_sizes most = planning->ranges.high;
    const double rows =
        (double)fw_size_at(shape->matrices, most) * (double)fw_size_at(shape->queries, most);
    return (planning->target->is_gpu ? fw_gpu_of(planning->target)->is_hopper : !has_gradients) &&
           shape->dtype != FW_F64 && shape->width && shape->value_width &&
           (shape->width | shape->value_width) % WIDTH_STEP == 0 &&
           fw_max(shape->width, shape->value_width) <=
               (has_gradients ? WIDEST_WITH_GRADIENT : WIDEST) &&
           rows <= 0x1p40 && fw_size_at(shape->matrices, most) <= MOST_LINES &&
           fw_size_at(shape->queries, most) <= MOST_LINES &&
           fw_size_at(shape->keys, most) <= MOST_LINES;
}

fw_match fw_match_attention(const fw_offer *offer) {
    const fw_node *node = fw_anchor_of(offer);
    const fw_attention_shape shape = fw_attention_shape_of(offer->graph, node);
    return (fw_match){
        .fits = fw_has_attention_kernel(offer->planning, &shape, node->op != FW_ATTENTION)};
}

double fw_cost_of_attention(const fw_offer *offer) {
    (void)offer;
    return 0;
}

fw_attention fw_start_attention(fw_arena *arena, const fw_offer *offer, const fw_lowering *lowering,
                                bool by_keys) {
    const fw_node *node = fw_anchor_of(offer);
    fw_attention in = {offer,
                       node,
                       fw_attention_shape_of(offer->graph, node),
                       .logits = fw_study_logits(arena, lowering, node, by_keys),
                       .kernel = fw_new_kernel(fw_format(arena, "fw_%s", fw_ops[node->op].name)),
                       .source = fw_text_new(arena),
                       .homes = lowering->homes};
    for (int place = 0; place < fw_min(node->operand_count, FW_COUNT(in.operands)); place++)
        if (place != FW_LOGITS)
            in.operands[place] =
                fw_lay_matrices(arena, offer->graph, lowering->ranges, node->operands[place]);
    FW_PUSH(arena, in.kernel.computed, offer->group->anchor);
    for (int i = 0; i < in.logits.hook->computed.count; i++)
        FW_PUSH(arena, in.kernel.computed, in.logits.hook->computed.items[i]);
    return in;
}

void fw_define_attention(fw_attention *in) {
    fw_text *source = &in->source;
    fw_arena *arena = source->arena;
    const fw_ints *results = &in->offer->group->members;
    fw_program whole = *in->logits.hook;
    whole.loaded.capacity = whole.loaded.count;
    for (int i = 0; i < results->count; i++)
        FW_PUSH(arena, whole.loaded, results->items[i]);
    fw_append(source, "#define FW_KERNEL %s\n#define FW_CHUNK 1\n#define FW_TILE_ROWS 1\n",
              in->kernel.name);
    in->kernel.parameters =
        fw_emit_preamble(source, (const fw_program *[]){&whole}, 1,
                         in->offer->planning->target->is_gpu, fw_hook_reach(&whole));
    fw_append(source, "#define FW_DTYPE %s\n#define FW_MATRICES (%s)\n",
              fw_dtypes[in->shape.dtype].name, fw_emit_size(arena, in->shape.matrices, "fw_u32"));
    fw_append(source, "#define FW_QUERIES (%s)\n#define FW_KEYS (%s)\n",
              fw_emit_size(arena, in->shape.queries, "int"),
              fw_emit_size(arena, in->shape.keys, "int"));
    fw_define(source, "WIDTH", in->shape.width);
    fw_define(source, "VALUE_WIDTH", in->shape.value_width);
    fw_define(source, "IS_CAUSAL", in->node->attributes.is_causal);
    fw_define(source, "HAS_SOFTMAX", in->node->attributes.weighting != FW_AS_GIVEN);
    fw_define(source, "IS_SAFE", in->node->attributes.weighting == FW_SAFE_SOFTMAX);
    if (results->count > 1 && in->node->op == FW_ATTENTION)
        fw_define_pointer(source, "COMPANIONS", &in->kernel.parameters, results->items[1],
                          fw_fixed(0));
    fw_append(source, "#define FW_IS_MASKED(tile) %s\n#define FW_IS_PLAIN_HERE(tile) %s\n",
              in->logits.is_masked ? in->logits.is_masked : "0",
              in->logits.is_plain ? in->logits.is_plain : "0");
    fw_append(source, "#include \"matrix.h\"\n");
}

static void emit_matrix(fw_attention *in, const char *name, const fw_laid_matrices *laid) {
    fw_arena *arena = in->source.arena;
    fw_append(&in->source,
              "FW_INLINE matrix %s_of(const fw_arguments *a, fw_u32 number) {\n"
              "    return matrix_at(%s, %s",
              name, fw_emit_pointer(arena, &in->kernel.parameters, laid->node, laid->offset),
              fw_emit_size(arena, laid->pitch, "fw_i64"));
    for (const fw_digit *digit = laid->digits; digit < laid->digits + FW_COUNT(laid->digits);
         digit++) {
        const char *place =
            fw_format(arena, "number / %s", fw_emit_size(arena, digit->divisor, "fw_u32"));
        if (fw_size_is(digit->extent, 1))
            place = "0";
        else if (!fw_size_equal(fw_size_multiply(digit->divisor, digit->extent),
                                in->shape.matrices))
            place =
                fw_format(arena, "%s %% %s", place, fw_emit_size(arena, digit->extent, "fw_u32"));
        fw_append(&in->source, ", %s, %s", place, fw_emit_size(arena, digit->stride, "fw_i64"));
    }
    fw_append(&in->source, ");\n}\n");
}

void fw_emit_matrices(fw_attention *in, int64_t result_sharing) {
    const fw_ints *results = &in->offer->group->members;
    emit_matrix(in, "queries", &in->operands[FW_QUERIES]);
    emit_matrix(in, "keys", &in->operands[FW_KEYS]);
    emit_matrix(in, "values", &in->operands[FW_VALUES]);
    if (in->node->op != FW_ATTENTION)
        emit_matrix(in, "gradients", &in->operands[FW_GRADIENTS]);
    for (int i = 0; i < (in->node->op == FW_KEY_GRADIENT ? results->count : 1); i++) {
        const fw_laid_matrices laid =
            fw_lay_result(in->offer->graph, results->items[i],
                          fw_home_of(in->homes, results->items[i]), result_sharing);
        emit_matrix(in, i ? "companions" : "results", &laid);
    }
}
