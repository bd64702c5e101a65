/* The row-network skeleton: small layers and the maths between them, with activations on chip.
 * lower/network.h explains parts and sublayers. */
#include "skeletons/network/network.h"

#include <inttypes.h>
#include <math.h>

#include "skeletons/gemm/shape.h"

/* Both sides of a layer must fit on chip, and every tile reads all its weights. */
enum { MOST_WIDTH = 1280, MOST_WEIGHTS = 1 << 19 };

static const fw_network_rules *rules_for(const fw_target *target) {
    return target->is_gpu ? &fw_gpu_network : &fw_cpu_network;
}

int64_t fw_most_sample_bytes(const fw_target *target) {
    return rules_for(target)->most_sample_bytes(target);
}

fw_layer_shape fw_shape_of_layer(const fw_graph *graph, int layer, fw_ranges ranges) {
    int right = fw_node_at(graph, layer)->operands[1];
    const fw_size *extents = fw_node_at(graph, right)->shape.extents;
    return (fw_layer_shape){fw_size_at(extents[1], fw_usual_sizes(ranges)), extents[2].fixed,
                            fw_size_at(extents[1], ranges.high),
                            extents[1].fixed + extents[1].varying, fw_kernel_operand(graph, right)};
}

/* Alone and with TF32 allowed, a matmul is quicker in the library. So is a convolution's, which has
 * groups, in the TMA GEMM. */
static fw_match match(const fw_offer *offer) {
    const fw_node *matmul = fw_anchor_of(offer);
    const fw_preference preference = offer->planning->preference;
    if (matmul->op != FW_MATMUL || matmul->attributes.groups || offer->graph->is_polynomial ||
        (preference != FW_PREFER_FASTER && preference != FW_PREFER_NETWORKS))
        return (fw_match){0};
    const fw_gemm_shape shape = fw_gemm_shape_of(offer->graph, matmul);
    return (fw_match){.fits = shape.dtype == FW_F32 && fw_size_is(shape.count, 1) &&
                              fw_gemm_varies_simply(&shape) &&
                              !(offer->is_lone && matmul->attributes.library_allows_tf32)};
}

static double cost(const fw_offer *offer) {
    const fw_planning *planning = offer->planning;
    const fw_sizes smallest = planning->ranges.low;
    fw_layer_shape layer = fw_shape_of_layer(offer->graph, offer->group->anchor, planning->ranges);
    if (layer.most_k > MOST_WIDTH || layer.n > MOST_WIDTH || layer.k * layer.n > MOST_WEIGHTS)
        return INFINITY;
    /* The other skeletons are timed at the smallest batch. */
    layer = fw_shape_of_layer(offer->graph, offer->group->anchor, (fw_ranges){smallest, smallest});
    const bool is_preferred = planning->preference == FW_PREFER_NETWORKS;
    const double time =
        rules_for(planning->target)
            ->layer_time(planning->target, layer,
                         fw_size_at(fw_anchor_of(offer)->shape.extents[1], smallest),
                         offer->is_lone && !is_preferred);
    return is_preferred && !isinf(time) ? 0 : time;
}

double fw_sublayer_ops(const fw_laid_sublayer *sublayer) {
    const fw_program *program = sublayer->program;
    int64_t ops = 2 * (int64_t)program->stores.count;
    for (int i = 0; i < program->values.count; i++)
        ops += fw_op_cost(fw_value_at(program, i)->op);
    return (double)(ops * sublayer->sample_rows *
                    fw_size_at(program->indexes.columns, fw_usual_sizes(program->indexes.ranges)));
}

bool fw_part_has_layer(const fw_laid_part *part) {
    for (int i = 0; i < part->sublayers.count; i++)
        if (!part->sublayers.items[i].program)
            return true;
    return false;
}

typedef struct builder {
    fw_arena *arena;
    const fw_target *target;
    const fw_graph *graph;
    fw_ranges ranges;
    const bool *in_memory;
    fw_alignment *alignment;
    fw_text source;
    fw_kernel kernel;
    int sublayer_count, store_count;
    const fw_laid_sublayer *tile_sums; /* a closing sublayer that each tile begins */
} builder;

/* What a part's sublayers need to know of it. */
typedef struct setting {
    const fw_laid_part *laid;
    int64_t samples, blocks, early_weights;
} setting;

static const char *slot_text(const builder *in, const fw_slot *slot, int64_t samples) {
    return fw_format(in->arena, "{%" PRId64 ", %" PRId64 ", %s}", slot->offset * samples,
                     slot->pitch / (int64_t)sizeof(float),
                     fw_emit_size(in->arena, slot->width, "int"));
}

/* Returns the weights that a thread can load early. */
static int64_t emit_layer(builder *in, const setting *part, const fw_laid_sublayer *sublayer) {
    fw_layer_shape layer = fw_shape_of_layer(in->graph, sublayer->layer, in->ranges);
    const fw_slot *slots = part->laid->slots.items, *product = &slots[sublayer->product];
    fw_layer_tiling tiling =
        rules_for(in->target)->tile_layer(in->arena, in->graph, layer, part->samples, part->blocks);
    const fw_parameters *parameters = &in->kernel.parameters;
    bool is_stored = in->in_memory[sublayer->layer];
    fw_append(
        &in->source,
        "FW_LAYER(%d, %" PRId64 ", {%s, %s, %s, %" PRId64 ", %" PRId64 ", %s, %d, %d}, %s)\n",
        in->sublayer_count, layer.most_k, slot_text(in, &slots[sublayer->left], part->samples),
        slot_text(in, product, part->samples),
        fw_emit_pointer(in->arena, parameters, layer.weights.node, layer.weights.offset),
        layer.weights.strides[1].fixed, layer.weights.strides[2].fixed,
        is_stored ? fw_emit_pointer(in->arena, parameters, sublayer->layer, fw_fixed(0)) : "0",
        is_stored, product->first_reader > 0, tiling.fields);
    return tiling.early_weights;
}

static void emit_group(builder *in, const setting *part, const fw_laid_sublayer *sublayer) {
    fw_define(&in->source, "SUBLAYER", in->sublayer_count);
    fw_define(&in->source, "SAMPLES", part->samples);
    fw_define(&in->source, "SAMPLE_ROWS", sublayer->sample_rows);
    rules_for(in->target)->define_group(&in->source, sublayer, part->samples, part->blocks);
    fw_append(&in->source, "#define FW_LEFT_OPERANDS(X)");
    for (int i = 0; i < sublayer->program->stores.count; i++) {
        int slot = sublayer->stores[i].slot;
        if (slot != FW_NO_SLOT && part->laid->slots.items[slot].is_left)
            fw_append(&in->source, " X(%s)",
                      slot_text(in, &part->laid->slots.items[slot], part->samples));
    }
    fw_append(&in->source, "\n");
    fw_usage usage = fw_find_usage(in->arena, sublayer->program, false);
    fw_hook_options options = {.lanes = {FW_COLUMN, in->target->is_gpu, in->alignment},
                               .level = fw_format(in->arena, "%d", in->sublayer_count),
                               .sublayer = sublayer,
                               .slots = part->laid->slots.items,
                               .first_store = in->store_count};
    fw_emit_hooks(&in->source, sublayer->program, &usage, &in->kernel.parameters, &options);
    fw_include(&in->source, sublayer == in->tile_sums ? "tile_sums" : "sublayer",
               in->target->is_gpu);
    in->store_count += sublayer->program->stores.count;
}

/* Each layer's first weights are asked for as soon as there are registers for them, and its result
 * is awaited only when a sublayer reads it. */
static void emit_part(builder *in, const setting *part, int number) {
    const fw_laid_part *laid = part->laid;
    int first = in->sublayer_count, count = laid->sublayers.count, begun = 0;
    int64_t *early = FW_NEW(in->arena, int64_t, count), held = 0;
    for (int i = 0; i < count; i++, in->sublayer_count++)
        if (laid->sublayers.items[i].program)
            emit_group(in, part, &laid->sublayers.items[i]);
        else
            early[i] = emit_layer(in, part, &laid->sublayers.items[i]);
    fw_text *out = &in->source;
    fw_append(out, "FW_INLINE void part%d(const fw_arguments *a, batch_tile own) {\n", number);
    if (fw_part_has_layer(laid))
        fw_append(out, "    FW_JOIN_CLUSTER\n");
    for (int i = 0; i < count; held -= early[i++]) {
        /* The first sublayer's own loads must not queue behind many. */
        int64_t room = i ? part->early_weights : 0;
        for (; begun < count && (begun <= i || begun < 2 || held + early[begun] <= room);
             held += early[begun++])
            if (!laid->sublayers.items[begun].program)
                fw_append(out, "    FW_BEGIN_LAYER(%d)\n", first + begun);
        if (i == 1 && fw_part_has_layer(laid))
            fw_append(out, "    FW_MEET_CLUSTER\n");
        for (const fw_slot *slot = laid->slots.items; slot < laid->slots.items + laid->slots.count;
             slot++)
            if (i && slot->is_product && slot->first_reader == i)
                fw_append(out, "    FW_AWAIT_LAYER(%d)\n", first + slot->first_sublayer);
        fw_append(out,
                  laid->sublayers.items[i].program ? "    sublayer%d(a, own);\n"
                                                   : "    FW_RUN_LAYER(%d)\n",
                  first + i);
    }
    fw_append(out, "}\n");
}

static void emit_preamble(builder *in, const fw_laid_part *parts, int count) {
    FW_LIST(const fw_program *) programs = {0};
    /* It stands for the layers, whose operands are all that it has. */
    fw_program *layers = FW_NEW(in->arena, fw_program, 1);
    layers->graph = in->graph;
    FW_PUSH(in->arena, programs, layers); /* NOLINT(*-sizeof-expression): items are pointers */
    int64_t reach = 0;
    for (const fw_laid_part *part = parts; part < parts + count; part++)
        for (int i = 0; i < part->sublayers.count; i++) {
            const fw_laid_sublayer *sublayer = &part->sublayers.items[i];
            if (sublayer->program) {
                FW_PUSH(in->arena, programs, sublayer->program); /* NOLINT(*-sizeof-expression) */
                reach = fw_max(reach, fw_indexes_reach(&sublayer->program->indexes));
                for (int n = 0; n < sublayer->program->computed.count; n++)
                    FW_PUSH(in->arena, in->kernel.computed, sublayer->program->computed.items[n]);
                continue;
            }
            FW_PUSH(in->arena, in->kernel.computed, sublayer->layer);
            FW_PUSH(in->arena, layers->loaded,
                    fw_shape_of_layer(in->graph, sublayer->layer, in->ranges).weights.node);
            if (in->in_memory[sublayer->layer])
                FW_PUSH(in->arena, layers->loaded, sublayer->layer);
        }
    in->kernel.parameters =
        fw_emit_preamble(&in->source, programs.items, programs.count, in->target->is_gpu, reach);
}

/* FW_MOST_TILE_SAMPLES times the number of tiles, which makes it linear in the batch size. A launch
 * rounds it up once, so each further part whose samples vary gets a tile to spare. */
static fw_size rows_for_tiles(const fw_laid_part *parts, int count, const int64_t *samples) {
    fw_size rows = {0};
    for (int i = 0; i < count && !parts[i].part->closes; i++) {
        fw_size all = parts[i].part->samples;
        int64_t tiles = fw_ceil_divide(all.fixed, samples[i]) + (all.varying && rows.varying);
        rows = fw_size_add(rows, fw_linear(tiles * FW_MOST_TILE_SAMPLES,
                                           all.varying * FW_MOST_TILE_SAMPLES / samples[i]));
    }
    return rows;
}

/* Whether there is one part, and the first closing sublayer only reduces a value of each sample. */
static bool sums_samples(const fw_laid_part *parts) {
    fw_program *program = parts[1].sublayers.items[0].program;
    if (!parts[1].part->closes || !fw_size_is(parts[1].part->samples, 1) ||
        program->phase_count != 2 || !fw_size_is(program->indexes.rows, 1) ||
        !fw_size_equal(program->indexes.columns, parts[0].part->samples))
        return false;
    int own = fw_index_variable(&program->indexes, FW_COLUMN);
    bool fits = true;
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        fits &=
            !fw_reads_memory(value) ||
            (value->kind == FW_VALUE_LOAD && value->index == own &&
             fw_size_equal(fw_node_elements(program->graph, value->node), parts[0].part->samples));
        for (int s = 0; s < parts[0].sublayers.count && fw_reads_memory(value); s++)
            fits &= !parts[0].sublayers.items[s].program ||
                    fw_keeps_to_samples(parts[0].sublayers.items[s].program, parts[0].part->samples,
                                        value->node);
    }
    for (int i = 0; i < program->stores.count; i++)
        fits &= !program->stores.items[i].per_element;
    return fits;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_target *target = offer->planning->target;
    const fw_network *network = offer->group->network;
    int count = network->parts.count;
    fw_laid_part *parts = FW_NEW(arena, fw_laid_part, count);
    for (int i = 0; i < count; i++)
        parts[i] = fw_lay_out_part(arena, lowering, &network->parts.items[i], network->in_memory);
    builder in = {.arena = arena,
                  .target = target,
                  .graph = lowering.graph,
                  .ranges = lowering.ranges,
                  .in_memory = network->in_memory,
                  .alignment = alignment,
                  .source = fw_text_new(arena),
                  .kernel = fw_new_kernel("fw_network")};
    fw_network_tiling tiling = rules_for(target)->tile(target, in.graph, lowering.ranges, parts,
                                                       count, &in.source, &in.kernel);
    fw_append(&in.source, "#define FW_KERNEL %s\n", in.kernel.name);
    int64_t record_bytes = FW_WORD_BYTES;
    if (tiling.is_crowded && tiling.cluster == 1 && count > 1 && sums_samples(parts)) {
        in.tile_sums = parts[1].sublayers.items;
        record_bytes += FW_STATE_BYTES *
                        (int64_t)fw_find_usage(arena, in.tile_sums->program, false).reducers.count;
    }
    fw_define(&in.source, "RECORD_BYTES", record_bytes);
    int64_t chip_bytes = 0, sublayers = 0;
    for (int i = 0; i < count; i++) {
        chip_bytes = fw_max(chip_bytes, parts[i].sample_bytes * tiling.samples[i]);
        sublayers += parts[i].sublayers.count;
    }
    fw_define(&in.source, "SUBLAYERS", sublayers);
    fw_define(&in.source, "CHIP_BYTES", chip_bytes);
    emit_preamble(&in, parts, count);
    fw_include(&in.source, "layer", target->is_gpu);
    fw_text lists[] = {fw_text_new(arena), fw_text_new(arena)};
    for (int i = 0; i < count; i++) {
        const fw_part *part = parts[i].part;
        emit_part(&in,
                  &(setting){&parts[i], tiling.samples[i], part->closes ? 1 : tiling.cluster,
                             tiling.early_weights},
                  i);
        fw_append(&lists[part->closes], " X(part%d, %s, %" PRId64 ")", i,
                  fw_emit_size(arena, part->samples, "fw_i64"), tiling.samples[i]);
    }
    fw_append(&in.source, "#define FW_PARTS(X)%s\n#define FW_CLOSING_PARTS(X)%s\n", lists[0].bytes,
              lists[1].bytes);
    fw_define(&in.source, "CLOSES", lists[1].length > 0);
    fw_include(&in.source, "network", target->is_gpu);

    in.kernel.source = in.source.bytes;
    const fw_size rows = rows_for_tiles(parts, count, tiling.samples);
    const fw_launch launch = {
        .entry = in.kernel.name,
        .blocks = {rows, FW_MOST_TILE_SAMPLES, tiling.cluster, 1, 0},
        .splits = 1,
        .cluster = {tiling.in_clusters ? (int)tiling.cluster : 0, tiling.in_clusters},
        .threads = rules_for(target)->block_threads,
        .shared_bytes = target->is_gpu ? (int)chip_bytes : 0};
    FW_PUSH(arena, in.kernel.launches, launch);
    /* Each block's record says that it is done, and may hold its tile's sums. */
    const int64_t block_rows = FW_MOST_TILE_SAMPLES / tiling.cluster;
    if (target->is_gpu && lists[1].length)
        in.kernel.scratch_bytes =
            fw_linear(record_bytes * (rows.fixed / block_rows + tiling.cluster),
                      fw_ceil_divide(record_bytes * rows.varying, block_rows));
    return in.kernel;
}

const fw_skeleton fw_row_network = {FW_TAKES_LAYERS, match, cost, .build = build};
