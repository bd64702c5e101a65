/* Tiling rules for kernels/cuda/network/network.cuh. Times are fitted to an H100. */
#include <inttypes.h>
#include <math.h>

#include "skeletons/network/network.h"

enum {
    BLOCK = 256,
    WARPS = BLOCK / FW_WARP,
    /* A product has this many rows, and a warp holds the sums of at most so many. */
    PRODUCT_ROWS = 8,
    MOST_LAYER_SAMPLES = 64,
    MOST_CLUSTER = 8,
    /* The columns that a thread takes at once: of any sublayer, of a light one, of a bare sum. */
    STEPS = 12,
    LIGHT_STEPS = 18,
    MOST_STEPS = 32,
    LIGHT_OPS = 16,
    /* A thread's weights for one run of the depth, and the most runs that it holds. */
    RUN_WEIGHTS = 8,
    MOST_AHEAD = 8,
    /* A tile's elements in a part with no layer. */
    LOOSE_ELEMENTS = 4 * BLOCK,
    /* The skeleton's own shared memory, and the driver's. */
    RESERVED_BYTES = 10 << 10
};

/* What one multiprocessor does in a second: bytes from the L2 cache, multiply-adds, simple ops, and
 * bytes sent round a cluster. */
static const double weight_rate = 60e9, product_rate = 0.19e12, wide_product_rate = 0.45e12,
                    op_rate = 0.1e12, send_rate = 60e9;
static const double cache_rate = 4e12;
static const double sublayer_latency = 0.4e-6, cluster_latency = 0.4e-6, crowding = 0.15e-6,
                    dispatch_time = 3e-6;

static int64_t most_sample_bytes(const fw_target *target) {
    return (fw_gpu_of(target)->shared_bytes - RESERVED_BYTES) / PRODUCT_ROWS;
}

static int64_t most_cluster(const fw_target *target) {
    return fw_gpu_of(target)->is_hopper ? MOST_CLUSTER : 1;
}

static int64_t runs_in(int64_t width) {
    return fw_ceil_divide(width, FW_LAYER_COLUMNS);
}

static bool multiplies_wide(const fw_target *target, int64_t samples, int64_t cluster) {
    return fw_gpu_of(target)->is_hopper && samples == MOST_LAYER_SAMPLES && cluster == 1;
}

/* A block's time for a tile: that which other blocks can fill, and that which they cannot. */
typedef struct effort {
    double waiting, busy;
} effort;

static effort layer_effort(const fw_target *target, fw_layer_shape layer, int64_t samples,
                           int64_t cluster) {
    double weights = (double)(runs_in(layer.k) * fw_ceil_divide(runs_in(layer.n), cluster) *
                              FW_LAYER_COLUMNS * FW_LAYER_COLUMNS);
    double fetch = 4 * weights / fmin(weight_rate, cache_rate / target->multiprocessors);
    double send = cluster > 1 ? (double)(4 * samples * layer.n) / send_rate : 0;
    return (effort){
        sublayer_latency + (cluster > 1) * cluster_latency + 4 * weights / weight_rate,
        fmax(weights * (double)samples /
                 (multiplies_wide(target, samples, cluster) ? wide_product_rate : product_rate),
             fetch) +
            send};
}

static double time_of(const fw_target *target, effort each, int64_t blocks) {
    return fmax(each.waiting + each.busy * (double)(blocks > 0) / 2,
                each.busy * (double)fw_ceil_divide(blocks, target->multiprocessors));
}

/* Less what the other ways would add: PyTorch's dispatch and, between layers, a trip to memory. */
static double layer_time(const fw_target *target, fw_layer_shape layer, int64_t rows,
                         bool is_lone) {
    if (!fw_gpu_of(target)->has_tf32)
        return INFINITY;
    double best = INFINITY;
    int64_t bytes = 4 * (layer.k + layer.n);
    for (int64_t samples = PRODUCT_ROWS; samples <= MOST_LAYER_SAMPLES; samples *= 2)
        for (int64_t cluster = 1; cluster <= most_cluster(target); cluster *= 2)
            if (samples == PRODUCT_ROWS || samples * bytes <= fw_gpu_of(target)->shared_bytes / 2)
                best = fmin(best, time_of(target, layer_effort(target, layer, samples, cluster),
                                          fw_ceil_divide(rows, samples) * cluster));
    double traffic = (double)(rows * (is_lone ? bytes : 8 * layer.n)) / fw_bandwidth(target);
    return is_lone ? best + traffic - dispatch_time
                   : best - fmin(best / 2, dispatch_time + traffic);
}

static bool keeps_on_chip(const fw_laid_sublayer *sublayer) {
    for (int i = 0; i < sublayer->program->stores.count; i++)
        if (sublayer->stores[i].slot != FW_NO_SLOT)
            return true;
    return false;
}

static effort part_effort(const fw_target *target, const fw_graph *graph, fw_ranges ranges,
                          const fw_laid_part *part, int64_t samples, int64_t cluster) {
    effort all = {0};
    for (int i = 0; i < part->sublayers.count; i++) {
        const fw_laid_sublayer *sublayer = &part->sublayers.items[i];
        effort next =
            sublayer->program
                ? (effort){sublayer_latency, (double)samples * fw_sublayer_ops(sublayer) / op_rate /
                                                 (double)(keeps_on_chip(sublayer) ? 1 : cluster)}
                : layer_effort(target, fw_shape_of_layer(graph, sublayer->layer, ranges), samples,
                               cluster);
        all = (effort){all.waiting + next.waiting, all.busy + next.busy};
    }
    return all;
}

static int64_t usual_samples(const fw_laid_part *part, fw_ranges ranges) {
    return fw_size_at(part->part->samples, fw_usual_sizes(ranges));
}

static int64_t loose_samples(const fw_laid_part *part, fw_ranges ranges) {
    int64_t widest = 1;
    for (int i = 0; i < part->sublayers.count; i++)
        widest = fw_max(widest, part->sublayers.items[i].sample_rows *
                                    fw_size_at(part->sublayers.items[i].program->indexes.columns,
                                               fw_usual_sizes(ranges)));
    int64_t samples = fw_power_of_two_at_least(
        fw_clamp(LOOSE_ELEMENTS / widest, 1,
                 fw_min(FW_MOST_TILE_SAMPLES, fw_size_at(part->part->samples, ranges.high))));
    while (samples > PRODUCT_ROWS && samples * part->sample_bytes > (48 << 10))
        samples /= 2;
    return samples;
}

static int64_t samples_for(const fw_target *target, const fw_graph *graph, fw_ranges ranges,
                           const fw_laid_part *part, int64_t cluster) {
    if (!fw_part_has_layer(part))
        return loose_samples(part, ranges);
    int64_t rows = usual_samples(part, ranges), best = PRODUCT_ROWS;
    double least = INFINITY;
    /* Two blocks share a multiprocessor, so that one's maths hides the other's waits. */
    for (int64_t samples = PRODUCT_ROWS;
         samples <= MOST_LAYER_SAMPLES &&
         samples * part->sample_bytes + RESERVED_BYTES <= fw_gpu_of(target)->shared_bytes / 2;
         samples *= 2) {
        double time = time_of(target, part_effort(target, graph, ranges, part, samples, cluster),
                              fw_ceil_divide(rows, samples) * cluster);
        best = time < least ? samples : best;
        least = fmin(least, time);
    }
    return best;
}

/* Blocks that share a tile but read no layer's result need not be launched as a cluster, and can
 * then use every multiprocessor. */
static bool reads_products(const fw_laid_part *parts, int count) {
    for (const fw_laid_part *part = parts; part < parts + count; part++)
        for (int i = 0; i < part->slots.count; i++)
            if (part->slots.items[i].is_product && part->slots.items[i].first_reader > 0)
                return true;
    return false;
}

static fw_network_tiling tile(const fw_target *target, const fw_graph *graph, fw_ranges ranges,
                              fw_laid_part *parts, int count, fw_text *source, fw_kernel *kernel) {
    (void)kernel;
    fw_network_tiling best = {0};
    double least = INFINITY;
    int64_t best_blocks = 0;
    bool trades = reads_products(parts, count);
    for (int64_t cluster = 1; cluster <= most_cluster(target); cluster *= 2) {
        fw_network_tiling next = {FW_NEW(source->arena, int64_t, count), .cluster = cluster};
        double longest = 0, busy = 0, sublayers = 0;
        int64_t all_blocks = 0;
        for (int i = 0; i < count; i++) {
            fw_place_slots(source->arena, &parts[i], cluster > 1);
            if (parts[i].sample_bytes > most_sample_bytes(target))
                longest = INFINITY;
            next.samples[i] = samples_for(target, graph, ranges, &parts[i], cluster);
            if (parts[i].part->closes)
                continue;
            effort each = part_effort(target, graph, ranges, &parts[i], next.samples[i], cluster);
            int64_t blocks =
                cluster * fw_ceil_divide(usual_samples(&parts[i], ranges), next.samples[i]);
            longest = fmax(longest, time_of(target, each, blocks));
            busy += (each.busy + each.waiting / 2) * (double)blocks / target->multiprocessors;
            all_blocks += blocks;
            sublayers = fmax(sublayers, parts[i].sublayers.count);
        }
        /* Clusters that take over half of the GPU are slower than their work explains. */
        if (trades && cluster > 1 && 2 * all_blocks > target->multiprocessors)
            longest += crowding * sublayers;
        if (!best.samples || fmax(longest, busy) < least) {
            least = fmax(longest, busy);
            best = next;
            best_blocks = all_blocks;
        }
    }
    for (int i = 0; i < count; i++)
        fw_place_slots(source->arena, &parts[i], best.cluster > 1);
    bool is_crowded = best.is_crowded = best_blocks > target->multiprocessors;
    best.early_weights = is_crowded ? RUN_WEIGHTS : 12 * RUN_WEIGHTS;
    bool is_wide = false;
    for (int i = 0; i < count; i++)
        is_wide |=
            fw_part_has_layer(&parts[i]) && multiplies_wide(target, best.samples[i], best.cluster);
    best.in_clusters = trades && best.cluster > 1;
    fw_append(source, "%s\n", is_wide ? FW_FOR_ONE_ARCHITECTURE : "");
    fw_define(source, "IS_WIDE", is_wide);
    fw_define(source, "BLOCK", BLOCK);
    fw_define(source, "BLOCKS_AT_ONCE", is_crowded ? 2 : 1);
    fw_define(source, "CLUSTER", best.cluster);
    fw_define(source, "TRADES", best.in_clusters);
    fw_define(source, "CHUNK", 4);
    fw_define(source, "TILE_ROWS", 1);
    fw_define(source, "TILE_COLUMNS", MOST_STEPS);
    return best;
}

static void define_group(fw_text *source, const fw_laid_sublayer *sublayer, int64_t samples,
                         int64_t blocks) {
    const fw_indexes *domain = &sublayer->program->indexes;
    /* A sum over the batch in one row is all that its block does, so it takes the longest at once.
     */
    const bool is_one_row = fw_size_is(domain->rows, 1);
    const int64_t columns = fw_size_at(domain->columns, fw_usual_sizes(domain->ranges));
    int64_t sharing = keeps_on_chip(sublayer) ? 1 : blocks;
    int64_t rows = fw_ceil_divide(samples * sublayer->sample_rows, sharing);
    bool is_light =
        fw_sublayer_ops(sublayer) <= (double)(LIGHT_OPS * sublayer->sample_rows * columns);
    int64_t steps = !is_light ? STEPS : is_one_row ? MOST_STEPS : LIGHT_STEPS;
    /* Enough lanes to fill the block and a sector, and up to a warp if the row is long. */
    int64_t lanes =
        fw_max(fw_max(BLOCK / fw_power_of_two_at_least(rows), 8),
               fw_min(fw_power_of_two_at_least(fw_ceil_divide(columns, steps)), FW_WARP));
    if (sublayer->program->phase_count > 1 && columns <= (int64_t)FW_WARP * STEPS)
        lanes = fw_min(lanes, FW_WARP);
    lanes = fw_min(lanes, fw_power_of_two_at_least(columns));
    int64_t each = fw_ceil_divide(
        is_one_row ? fw_size_at(domain->columns, domain->ranges.high) : columns, lanes);
    fw_define(source, "LANES", lanes);
    fw_define(source, "STEPS", fw_ceil_divide(each, fw_ceil_divide(each, steps)));
    fw_define(source, "SHARING", sharing);
    fw_define(source, "REPEATING", blocks / sharing);
}

/* How many floats one load may take along a stride of 1, with `other` between lines. */
static int64_t run_length(const fw_graph *graph, const fw_operand *weights, int64_t stride,
                          int64_t other, int64_t length) {
    const fw_node *node = fw_node_at(graph, fw_buffer_owner(graph, weights->node));
    int64_t aligned = node->op == FW_INPUT ? node->attributes.alignment : FW_VECTOR_BYTES;
    int64_t offset = fw_gcd(weights->offset.fixed, weights->offset.varying);
    return stride == 1 ? fw_gcd(fw_gcd(aligned / 4, offset), fw_gcd(other, length)) : 1;
}

static fw_layer_tiling tile_layer(fw_arena *arena, const fw_graph *graph, fw_layer_shape layer,
                                  int64_t samples, int64_t blocks) {
    int64_t down = layer.weights.strides[1].fixed, across = layer.weights.strides[2].fixed;
    int64_t own_runs = fw_ceil_divide(runs_in(layer.n), blocks);
    int64_t team = fw_max(WARPS / fw_power_of_two_at_least(own_runs), 1);
    int64_t row_splits = fw_min(team, samples / PRODUCT_ROWS);
    int64_t depth_splits = fw_min(team / row_splits, fw_power_of_two_at_least(runs_in(layer.k)));
    int64_t products = samples / PRODUCT_ROWS / row_splits;
    int64_t turns = fw_ceil_divide(runs_in(layer.k), depth_splits);
    int64_t most_ahead =
        MOST_AHEAD / (samples < MOST_LAYER_SAMPLES && products <= 2 ? 1 : fw_max(products, 2));
    int64_t ahead = fw_ceil_divide(turns, fw_ceil_divide(turns, most_ahead));
    return (fw_layer_tiling){
        fw_format(arena, "%d, %d, %d, %d, %d, %d",
                  (int)run_length(graph, &layer.weights, down, across, layer.k_factor),
                  run_length(graph, &layer.weights, across, down, layer.n) > 1, (int)row_splits,
                  (int)depth_splits, (int)products, (int)ahead),
        ahead * RUN_WEIGHTS};
}

const fw_network_rules fw_gpu_network = {BLOCK, most_sample_bytes, layer_time,
                                         tile,  define_group,      tile_layer};
