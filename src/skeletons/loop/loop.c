#include "skeletons/loop/loop.h"

#include "lower/layout.h"

int fw_reductions_of_loop(const fw_offer *offer) {
    return fw_count_unit_reductions(offer->graph->arena, offer->graph, fw_anchor_of(offer));
}

bool fw_loop_is_small(const fw_offer *offer) {
    return fw_loop_shape_of(offer->graph, fw_anchor_of(offer)).width <= FW_WIDEST_LOOP &&
           fw_reductions_of_loop(offer) <= FW_MOST_UNIT_REDUCTIONS;
}

fw_operand fw_loop_weights(const fw_graph *graph, const fw_node *loop, const fw_target *target) {
    const int weights = loop->operands[FW_LOOP_WEIGHTS];
    const fw_operand viewed = fw_kernel_operand(graph, weights);
    if ((!target->is_gpu || fw_gpu_of(target)->is_hopper) && !viewed.strides[0].varying)
        return viewed;
    fw_operand dense = fw_dense_operand(graph, weights);
    dense.node = fw_under_reshapes(graph, weights);
    return dense;
}

fw_kernel fw_start_loop(fw_text *source, const fw_offer *offer, const fw_lowering *lowering,
                        fw_alignment *alignment) {
    fw_arena *arena = source->arena;
    const fw_graph *graph = offer->graph;
    const fw_node *loop = fw_anchor_of(offer);
    const fw_loop_shape shape = fw_loop_shape_of(graph, loop);
    const fw_operand weights = fw_loop_weights(graph, loop, offer->planning->target);
    fw_program *body = fw_lower_body(arena, lowering, loop, weights.node);
    fw_kernel kernel = fw_new_kernel("fw_loop");
    kernel.computed = body->computed;
    FW_PUSH(arena, kernel.computed, offer->group->anchor);

    fw_program whole = *body;
    whole.loaded.capacity = whole.loaded.count;
    FW_PUSH(arena, whole.loaded, offer->group->anchor);
    fw_append(source, "#define FW_KERNEL fw_loop\n#define FW_CHUNK 1\n#define FW_TILE_ROWS 1\n");
    const bool keeps_rows = body->phase_count > 1 && !offer->planning->target->is_gpu;
    fw_define(source, "TILE_COLUMNS", keeps_rows ? shape.width : 1);
    kernel.parameters =
        fw_emit_preamble(source, (const fw_program *[]){&whole}, 1, offer->planning->target->is_gpu,
                         fw_max(fw_hook_reach(body), fw_size_at(fw_shape_elements(&loop->shape),
                                                                offer->planning->ranges.high)));
    fw_append(source, "#define FW_STEPS (%s)\n", fw_emit_size(arena, shape.steps, "fw_index"));
    fw_define(source, "WIDTH", shape.width);
    fw_define(source, "GATES", shape.gates);
    fw_define(source, "STATES", shape.states);
    fw_define(source, "MIXED_STATES", shape.mixed_states);
    fw_define(source, "STAGES", shape.stages);
    fw_define(source, "IS_BACKWARDS", loop->attributes.is_backwards);
    fw_define_pointer(source, "WEIGHTS", &kernel.parameters, weights.node, weights.offset);
    const char *const strides[] = {"STATE_STRIDE", "DEPTH_STRIDE", "GATE_STRIDE", "UNIT_STRIDE"};
    for (int axis = 0; axis < FW_COUNT(strides); axis++)
        fw_define(source, strides[axis], weights.strides[axis].fixed);
    fw_define_pointer(source, "STARTS", &kernel.parameters,
                      fw_under_reshapes(graph, loop->operands[FW_LOOP_STARTS]), fw_fixed(0));
    fw_define_pointer(source, "RESULTS", &kernel.parameters, offer->group->anchor, fw_fixed(0));
    fw_append(source, "#define FW_EACH_STATE(X)");
    for (int state = 0; state < shape.states; state++)
        fw_append(source, " X(%d)", state);
    fw_append(source, "\n");

    /* A CPU's skeleton too does the loads, and gives each carried value a field of its own. */
    const fw_usage usage = fw_find_usage(arena, body, true);
    const fw_lanes lanes = {FW_COLUMN, 0, alignment};
    fw_emit_hooks(source, body, &usage, &kernel.parameters,
                  &(fw_hook_options){lanes, lanes, .on_gpu = true, .level = ""});
    return kernel;
}

double fw_cost_of_loop(const fw_offer *offer) {
    (void)offer;
    return 0;
}
