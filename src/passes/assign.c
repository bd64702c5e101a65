/* Gives each matmul and convolution to a kernel of its own, to a row network or to a library. */
#include <math.h>

#include "graph/build.h"
#include "lower/layout.h"
#include "passes/channels_last.h"
#include "passes/products.h"

fw_assignments fw_list_products(fw_arena *arena, const fw_graph *graph) {
    fw_assignments assignments = {0};
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_is_product(fw_node_at(graph, number)->op))
            FW_PUSH(arena, assignments, ((fw_assignment){.product = number}));
    return assignments;
}

/* A bias is added in the order in which the result will lie, so that no transpose comes between. */
static int add_addend(fw_graph *graph, const fw_node *product, int bare) {
    int addend = product->operands[2];
    const bool is_last = product->attributes.channels_last;
    bare = is_last ? fw_move_channels(graph, bare, false) : bare;
    fw_node sum = *product;
    sum.shape = fw_node_at(graph, bare)->shape;
    if (product->op == FW_CONVOLUTION) {
        const fw_operand bias = fw_viewed_operand(graph, addend);
        fw_size strides[FW_MAX_RANK] = {{0}};
        strides[is_last ? sum.shape.rank - 1 : 1] = bias.strides[0];
        addend = fw_add_view(graph, bias.node, &sum.shape, strides, bias.offset);
    }
    const int added = fw_add_like(graph, &sum, FW_ADD, bare, fw_add_cast(graph, addend, sum.dtype));
    return is_last ? fw_move_channels(graph, added, true) : added;
}

/* A view alone would give way to the convolution itself, whose channels are first. */
static int store_last(fw_graph *graph, int convolution) {
    const int moved = fw_move_channels(graph, convolution, false);
    const fw_node model = *fw_node_at(graph, moved);
    return fw_move_channels(graph, fw_add_like(graph, &model, FW_COPY, moved, 0), true);
}

typedef struct applying {
    const fw_pass_context *context;
    fw_grouping *made;
    const fw_assignment *next;
    const int *uses;
} applying;

static int add_product(applying *in, fw_graph *graph, const fw_node *node,
                       const fw_assignment *assignment, int *bare) {
    const fw_planning *planning = in->context->planning;
    const fw_skeleton *skeleton = assignment->skeleton;
    const bool for_library = skeleton && skeleton->role == FW_CALLS_LIBRARY;
    fw_node product = *node;
    if (!for_library || !skeleton->takes_addend(planning))
        product.operand_count = 2;
    product.attributes.is_layer = (int16_t)(skeleton && skeleton->role == FW_TAKES_LAYERS);
    if (fw_is_layer(&product))
        in->made->network = skeleton;
    *bare = for_library ? fw_add_library_call(in->context->arena, &in->made->calls, graph, planning,
                                              &product, assignment->reason)
                        : fw_graph_add(graph, product);
    if (product.operand_count < node->operand_count)
        return add_addend(graph, node, *bare);
    const bool is_bare = !for_library && node->attributes.channels_last &&
                         fw_node_at(graph, node->operands[0])->dtype == node->dtype;
    return is_bare ? store_last(graph, *bare) : *bare;
}

/* It drops the nodes that nothing needs, since the search for epilogues looks only so far. */
static int apply(void *state, fw_graph *graph, int number, fw_node *node, int *operands) {
    (void)operands;
    applying *in = state;
    if (fw_is_product(node->op)) {
        const fw_assignment *assignment = in->next++;
        int bare = FW_DROPPED;
        const int value = in->uses[number] ? add_product(in, graph, node, assignment, &bare) : bare;
        FW_PUSH(in->context->arena, in->made->products, bare);
        return value;
    }
    return in->uses[number] || fw_stays_unused(node->op) ? fw_graph_add(graph, *node) : FW_DROPPED;
}

fw_grouping fw_apply_assignments(const fw_pass_context *context, const fw_graph *graph,
                                 const fw_assignments *assignments) {
    fw_grouping made = {.graph = graph};
    if (!assignments->count)
        return made;
    fw_arena_clear(context->scratch);
    applying in = {context, &made, assignments->items, fw_count_uses(context->scratch, graph)};
    made.graph = fw_rebuild(context->scratch, graph, apply, &in, NULL);
    return made;
}

static bool assign(const fw_offer *offer, fw_bid own, fw_assignment *assignment) {
    const fw_preference preference = offer->planning->preference;
    if (fw_patches_of(offer->graph, fw_anchor_of(offer)))
        return false;
    const fw_bid library = fw_best_bid(offer, FW_CALLS_LIBRARY);
    const fw_bid layer = fw_best_bid(offer, FW_TAKES_LAYERS);
    if (layer.cost < fmin(own.cost, library.cost)) {
        assignment->skeleton = layer.skeleton;
    } else if (!own.skeleton) {
        assignment->skeleton = library.skeleton;
        assignment->reason =
            own.reason ? own.reason
                       : "no kernel takes this shape, so it stays with the vendor's library";
    } else if (preference == FW_PREFER_LIBRARY ||
               (preference == FW_PREFER_FASTER && library.cost < own.cost)) {
        assignment->skeleton = library.skeleton;
        assignment->reason = "the vendor's library is expected to be faster at this shape";
    }
    return assignment->skeleton;
}

bool fw_assign_products(const fw_pass_context *context, const fw_grouping *grouping,
                        fw_assignments *assignments) {
    const fw_graph *graph = grouping->graph;
    const fw_found_group **found_at =
        FW_NEW(context->arena, const fw_found_group *, graph->nodes.count);
    fw_offer offer = {
        .planning = context->planning, .graph = graph, .product_count = grouping->groups.count};
    int small_matmuls = 0;
    for (int i = 0; i < grouping->groups.count; i++) {
        const fw_found_group *found = &grouping->groups.items[i];
        found_at[found->group.anchor] = found;
        offer.group = offer.whole = &found->whole;
        small_matmuls += fw_best_bid(&offer, FW_TAKES_LAYERS).skeleton != NULL;
    }
    offer.is_lone = small_matmuls < 2;
    bool any = false;
    for (int i = 0; i < assignments->count; i++) {
        const int product = grouping->products.items[i];
        const fw_found_group *found = product == FW_DROPPED ? NULL : found_at[product];
        if (!found)
            continue;
        offer.group = offer.whole = &found->whole;
        any |= assign(&offer, found->bid, &assignments->items[i]);
    }
    return any;
}
