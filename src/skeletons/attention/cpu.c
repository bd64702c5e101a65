/* Tiling rules for kernels/cpu/cpu_attention.h. */
#include "skeletons/attention/attention.h"

enum { FEWEST_QUERIES = 16, MOST_QUERIES = 64, LOADING_QUERIES = 8 };

static fw_match match(const fw_offer *offer) {
    return offer->planning->target->is_gpu ? (fw_match){0} : fw_match_attention(offer);
}

/* A tile costs its queries, and as much as a few more to load the keys. */
static int64_t choose_tile(int64_t queries) {
    int64_t best = MOST_QUERIES;
    for (int64_t tile = MOST_QUERIES; tile >= FEWEST_QUERIES; tile -= FEWEST_QUERIES)
        if (fw_ceil_divide(queries, tile) * (tile + LOADING_QUERIES) <
            fw_ceil_divide(queries, best) * (best + LOADING_QUERIES))
            best = tile;
    return best;
}

static void emit_hooks(fw_attention *in, const fw_program *program, const char *level,
                       fw_alignment *alignment) {
    const fw_usage usage = fw_find_usage(in->source.arena, program, true);
    const fw_hook_options options = {.lanes = {FW_COLUMN, 0, alignment}, .level = level};
    fw_emit_hooks(&in->source, program, &usage, &in->kernel.parameters, &options);
    fw_append(&in->source, "#include \"forget_hooks.h\"\n");
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    fw_attention in = fw_start_attention(arena, offer, &lowering, true);
    const bool has_mask = in.logits.mask && in.logits.is_masked;
    fw_define(&in.source, "TILE_QUERIES",
              choose_tile(fw_size_at(in.shape.queries, fw_usual_sizes(lowering.ranges))));
    fw_append(&in.source, "#define FW_TILE_COLUMNS FW_TILE_QUERIES\n");
    fw_define_attention(&in);
    fw_define(&in.source, "HAS_MASK", has_mask);
    fw_define(&in.source, "READS_SCORES", in.logits.reads_scores);
    fw_emit_matrices(&in, 1);
    emit_hooks(&in, in.logits.hook, "0", alignment);
    if (has_mask)
        emit_hooks(&in, in.logits.mask, "1", alignment);
    fw_include(&in.source, "attention", false);
    in.kernel.source = in.source.bytes;
    in.kernel.elements = fw_node_elements(offer->graph, in.node->operands[FW_LOGITS]);
    in.kernel.cost = in.shape.width + in.shape.value_width;
    FW_PUSH(arena, in.kernel.launches,
            ((fw_launch){.entry = in.kernel.name, .blocks = fw_count_of(1), .splits = 1}));
    return in.kernel;
}

const fw_skeleton fw_cpu_attention = {FW_TAKES_ATTENTION, match, fw_cost_of_attention,
                                      .build = build};
