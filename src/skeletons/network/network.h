/* What the row-network skeleton asks of a device's rules. */
#ifndef FW_SKELETONS_NETWORK_H
#define FW_SKELETONS_NETWORK_H

#include "skeletons/skeleton.h"

typedef struct fw_network_tiling {
    int64_t *samples; /* in a tile of each part: a power of two, FW_MOST_TILE_SAMPLES or less */
    int64_t cluster;  /* blocks that share a tile */
    int64_t early_weights; /* a thread may hold so many for layers to come */
    bool in_clusters;      /* they trade results, and so must be launched as a cluster */
    bool is_crowded;       /* there are more blocks than multiprocessors */
} fw_network_tiling;

enum { FW_MOST_TILE_SAMPLES = 256 };

typedef struct fw_layer_shape {
    int64_t k, n;             /* K is at the usual batch size */
    int64_t most_k, k_factor; /* at every batch size */
    fw_operand weights;
} fw_layer_shape;

typedef struct fw_layer_tiling {
    const char *fields;    /* that end the layer's description */
    int64_t early_weights; /* that a thread can load before the layer's turn */
} fw_layer_tiling;

fw_layer_shape fw_shape_of_layer(const fw_graph *graph, int layer, fw_ranges ranges);
/* Simple instructions for each sample of a sublayer that is no layer. */
double fw_sublayer_ops(const fw_laid_sublayer *sublayer);
bool fw_part_has_layer(const fw_laid_part *part);

typedef struct fw_network_rules {
    int block_threads;
    int64_t (*most_sample_bytes)(const fw_target *target);
    /* Of a matmul that is small enough, as a layer; perhaps the only one. */
    double (*layer_time)(const fw_target *target, fw_layer_shape layer, int64_t rows, bool is_lone);
    /* Also defines the kernel's constants, and on a CPU its cost. */
    fw_network_tiling (*tile)(const fw_target *target, const fw_graph *graph, fw_ranges ranges,
                              fw_laid_part *parts, int count, fw_text *source, fw_kernel *kernel);
    void (*define_group)(fw_text *source, const fw_laid_sublayer *sublayer, int64_t samples,
                         int64_t blocks);
    fw_layer_tiling (*tile_layer)(fw_arena *arena, const fw_graph *graph, fw_layer_shape layer,
                                  int64_t samples, int64_t blocks);
} fw_network_rules;

extern const fw_network_rules fw_cpu_network, fw_gpu_network;

#endif
