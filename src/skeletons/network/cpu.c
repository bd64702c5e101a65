/* Tiling rules for kernels/cpu/cpu_network.h. */
#include <inttypes.h>
#include <math.h>

#include "skeletons/network/network.h"

/* A tile lives on the stack. Its samples are as many as cpu_layer.h multiplies at once. */
enum { TILE_SAMPLES = 16, MOST_SAMPLE_BYTES = 16 << 10, CHUNK = 32, PRODUCTS_IN_AN_OP = 3 };

static int64_t most_sample_bytes(const fw_target *target) {
    (void)target;
    return MOST_SAMPLE_BYTES;
}

/* A product alone has little to fuse with, and the library knows the machine better. */
static double layer_time(const fw_target *target, fw_layer_shape layer, int64_t rows,
                         bool is_lone) {
    (void)target;
    int64_t padded = fw_ceil_divide(rows, TILE_SAMPLES) * TILE_SAMPLES;
    return is_lone ? INFINITY : (double)(padded * layer.k * layer.n) / 42e9;
}

static fw_network_tiling tile(const fw_target *target, const fw_graph *graph, fw_ranges ranges,
                              fw_laid_part *parts, int count, fw_text *source, fw_kernel *kernel) {
    (void)target;
    fw_network_tiling tiling = {FW_NEW(source->arena, int64_t, count), .cluster = 1};
    kernel->cost = 1;
    for (int i = 0; i < count; i++) {
        tiling.samples[i] = TILE_SAMPLES;
        double ops = 0;
        for (int s = 0; s < parts[i].sublayers.count && !parts[i].part->closes; s++) {
            const fw_laid_sublayer *sublayer = &parts[i].sublayers.items[s];
            ops +=
                sublayer->program
                    ? fw_sublayer_ops(sublayer)
                    : (double)fw_size_at(
                          fw_node_elements(graph, fw_node_at(graph, sublayer->layer)->operands[1]),
                          ranges.low) /
                          PRODUCTS_IN_AN_OP;
        }
        kernel->elements = fw_size_add(
            kernel->elements, fw_size_multiply(parts[i].part->samples, fw_fixed((int64_t)ops)));
    }
    fw_define(source, "CHUNK", CHUNK);
    fw_define(source, "TILE_ROWS", 1);
    fw_define(source, "TILE_COLUMNS", CHUNK);
    return tiling;
}

static void define_group(fw_text *source, const fw_laid_sublayer *sublayer, int64_t samples,
                         int64_t blocks) {
    (void)source, (void)sublayer, (void)samples, (void)blocks;
}

static fw_layer_tiling tile_layer(fw_arena *arena, const fw_graph *graph, fw_layer_shape layer,
                                  int64_t samples, int64_t blocks) {
    (void)arena, (void)graph, (void)layer, (void)samples, (void)blocks;
    return (fw_layer_tiling){"", 0};
}

const fw_network_rules fw_cpu_network = {1,    most_sample_bytes, layer_time,
                                         tile, define_group,      tile_layer};
