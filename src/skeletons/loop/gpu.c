/* Tiling rules for kernels/cuda/loop/loop.cuh. */
#include <math.h>

#include "skeletons/loop/loop.h"

enum {
    WARP = 32,
    LANES = 8, /* that share a unit */
    VECTOR = 4,
    MOST_THREADS = 512,
    MOST_REGISTERS = 248,
    REGISTER_FILE = 1 << 16,
    /* For addresses, and for the body's own values. */
    SPARE_REGISTERS = 64,
    BARRIER_BYTES = 16,
    /* The largest clusters need a whole group of multiprocessors, which smaller cards lack. */
    MULTIPROCESSORS_OF_A_WHOLE_CARD = 128
};

/* A step's latency in cycles; and what a cluster adds to that. */
static const double latency = 300, exchange = 150;
/* A warp's instructions for the body. A scheduler's first warp has none to hide its stalls. */
static const double body_instructions = 150, first_warp = 1.5, further_warp = 0.75;
/* A cluster lies within a group of multiprocessors, so some stay idle. */
static const double share_in_clusters = 0.85;

typedef struct tiling {
    int64_t blocks, samples; /* of a cluster */
    int64_t units;           /* of a block */
    int64_t vectors, held;   /* of each gate's weights: that a thread has, and has in registers */
    int64_t shared_bytes;
    double time;
} tiling;

static int count_directions(const fw_graph *graph, const fw_node *loop) {
    for (int number = 0; number < graph->nodes.count; number++)
        if (fw_are_opposite_loops(loop, fw_node_at(graph, number)))
            return 2;
    return 1;
}

static double step_time(const fw_loop_shape *shape, const tiling *tile) {
    const double warps = (double)(tile->units * LANES) / WARP, samples = (double)tile->samples;
    const double gates = (double)shape->gates, vectors = (double)tile->vectors;
    const double issuing =
        (first_warp + further_warp * (ceil(warps / 4) - 1)) *
        (samples * vectors * (gates * VECTOR + 1) + body_instructions + 4 * gates * (samples + 2));
    const double loading =
        warps * (2 * samples * vectors + 4 * gates * (vectors - (double)tile->held));
    return latency + fmax(issuing, loading) + (tile->blocks > 1) * exchange;
}

static tiling choose_tiling(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    const fw_loop_shape shape = fw_loop_shape_of(offer->graph, fw_anchor_of(offer));
    const int64_t samples = fw_size_at(shape.samples, fw_usual_sizes(offer->planning->ranges));
    const int64_t most_blocks = FW_LARGEST_PORTABLE_CLUSTER
                                << (target->multiprocessors >= MULTIPROCESSORS_OF_A_WHOLE_CARD);
    const int directions = count_directions(offer->graph, fw_anchor_of(offer));
    tiling best = {.time = INFINITY};
    for (int64_t blocks = 1; blocks <= most_blocks; blocks *= 2)
        for (int64_t each = 1; each <= LANES; each *= 2) {
            const int64_t multiple = fw_max((int64_t)LANES * VECTOR / blocks, VECTOR);
            tiling next = {blocks, each,
                           .units = fw_ceil_divide(shape.width, blocks * multiple) * multiple};
            const int64_t threads = next.units * LANES,
                          line = shape.mixed_states * next.units * blocks;
            /* The registers are dealt out to four warps at a time. */
            const int64_t dealt = fw_max(fw_ceil_divide(threads / WARP, 4), 1) * 4 * WARP;
            const int64_t registers = fw_min(REGISTER_FILE / dealt / 8 * 8, MOST_REGISTERS);
            const int64_t room = registers - SPARE_REGISTERS -
                                 each * (fw_max(shape.gates, 2) + VECTOR) - 4 * shape.states;
            next.vectors = line / LANES / VECTOR;
            next.held = fw_clamp(room / VECTOR / fw_max(shape.gates, 1), 0, next.vectors);
            next.shared_bytes =
                BARRIER_BYTES +
                4 * (2 * each * line + (next.vectors - next.held) * VECTOR * shape.gates * threads);
            const double together =
                fmax(floor(target->multiprocessors * (blocks > 2 ? share_in_clusters : 1) /
                           (double)blocks),
                     1);
            next.time = ceil((double)(directions * fw_ceil_divide(samples, each)) / together) *
                        step_time(&shape, &next);
            if (threads <= MOST_THREADS && next.time < best.time &&
                next.shared_bytes <= fw_gpu_of(target)->shared_bytes - FW_RESERVED_SHARED_BYTES)
                best = next;
        }
    return best;
}

static fw_match match(const fw_offer *offer) {
    const fw_target *target = offer->planning->target;
    return (fw_match){.fits = target->is_gpu && fw_gpu_of(target)->is_hopper &&
                              fw_loop_is_narrow(offer) && isfinite(choose_tiling(offer).time)};
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_node *loop = fw_anchor_of(offer);
    const tiling tile = choose_tiling(offer);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n", FW_FOR_ONE_ARCHITECTURE);
    fw_kernel kernel = fw_start_loop(&source, offer, &lowering, alignment);
    fw_define(&source, "BLOCKS", tile.blocks);
    fw_define(&source, "SAMPLES", tile.samples);
    fw_define(&source, "UNITS", tile.units);
    fw_define(&source, "HELD_VECTORS", tile.held);
    fw_include(&source, "loop", true);
    kernel.source = source.bytes;
    const bool is_cluster = tile.blocks > 1;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){
                kernel.name,
                {fw_loop_shape_of(offer->graph, loop).samples, tile.samples, tile.blocks, 1, 0},
                1,
                {is_cluster ? (int)tile.blocks : 0, is_cluster},
                (int)(tile.units * LANES),
                .shared_bytes = (int)tile.shared_bytes}));
    return kernel;
}

const fw_skeleton fw_gpu_loop = {FW_TAKES_LOOP, match, fw_cost_of_loop, .build = build};
