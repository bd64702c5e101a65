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
    FEED_REGISTERS = 8,
    LONG_BODY_REGISTERS = 24,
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
/* What a launch of its own costs the input's products: for each multiply-add, and for each step of
 * a usual sequence. */
static const double seconds_of_a_term = 3e-14, seconds_of_a_launch = 1e-7;
static const double seconds_of_a_cycle = 1 / 1.7e9;

typedef struct tiling {
    int64_t blocks, samples; /* of a cluster */
    int64_t units;           /* of a block */
    int64_t vectors, held;   /* of each gate's weights: that a thread has, and has in registers */
    int64_t shared_bytes;
    int64_t rounds; /* in which the GPU takes all the clusters */
    double time;
} tiling;

/* Loops of one shape that run side by side. */
typedef struct workload {
    const fw_target *target;
    fw_loop_shape shape;
    int64_t samples, loops;
    bool is_fed;
    int64_t reductions; /* over a sample's units */
} workload;

static double step_time(const workload *work, const tiling *tile) {
    const double warps = (double)(tile->units * LANES) / WARP, samples = (double)tile->samples;
    const double gates = (double)work->shape.gates, stages = (double)work->shape.stages;
    const double vectors = (double)tile->vectors / stages, held = (double)tile->held / stages;
    const double shuffles =
        (1 + work->is_fed) * gates * (double)(fw_power_of_two_at_least(tile->samples) + 2);
    const double issuing =
        (first_warp + further_warp * (ceil(warps / 4) - 1)) *
        (samples * vectors * (gates * VECTOR + 1) + body_instructions + 4 * shuffles);
    const double loading = warps * (2 * samples * vectors + 4 * gates * (vectors - held));
    return latency + fmax(issuing, loading) +
           (double)((tile->blocks > 1) * (1 + work->reductions)) * exchange;
}

/* Its time is infinite if it does not fit. */
static tiling tile_by(const workload *work, int64_t blocks, int64_t each) {
    const fw_loop_shape *shape = &work->shape;
    const int64_t multiple = fw_max((int64_t)LANES * VECTOR / blocks, VECTOR);
    tiling tile = {blocks, each,
                   .units = fw_ceil_divide(shape->width, blocks * multiple) * multiple};
    const int64_t threads = tile.units * LANES,
                  line = (shape->mixed_states + work->is_fed) * tile.units * blocks;
    /* The registers are dealt out to four warps at a time. */
    const int64_t dealt = fw_max(fw_ceil_divide(threads / WARP, 4), 1) * 4 * WARP;
    const int64_t registers = fw_min(REGISTER_FILE / dealt / 8 * 8, MOST_REGISTERS);
    const int64_t for_feed = fw_ceil_divide(each * blocks, LANES) + shape->gates + FEED_REGISTERS;
    const int64_t room = registers - SPARE_REGISTERS - each * (fw_max(shape->gates, 2) + VECTOR) -
                         4 * shape->states - work->is_fed * for_feed -
                         (work->reductions || shape->stages > 1 ? LONG_BODY_REGISTERS : 0);
    tile.vectors = shape->stages * line / LANES / VECTOR;
    tile.held = fw_clamp(room / VECTOR / fw_max(shape->gates, 1), 0, tile.vectors);
    tile.shared_bytes = BARRIER_BYTES + 4 * (2 * each * line + (tile.vectors - tile.held) * VECTOR *
                                                                   shape->gates * threads);
    const int64_t partials = threads * blocks / WARP * fw_power_of_two_at_least(each);
    tile.shared_bytes += work->reductions * (BARRIER_BYTES + (int64_t)sizeof(double) * partials);
    const double usable = work->target->multiprocessors * (blocks > 2 ? share_in_clusters : 1);
    tile.rounds = fw_ceil_divide(work->loops * fw_ceil_divide(work->samples, each),
                                 fw_max((int64_t)usable / blocks, 1));
    const bool fits =
        threads <= MOST_THREADS && (!work->is_fed || tile.rounds == 1) &&
        tile.shared_bytes <= fw_gpu_of(work->target)->shared_bytes - FW_RESERVED_SHARED_BYTES;
    tile.time = fits ? (double)tile.rounds * step_time(work, &tile) : INFINITY;
    return tile;
}

static tiling choose_tiling(const workload *work) {
    const int64_t most_blocks = FW_LARGEST_PORTABLE_CLUSTER << (work->target->multiprocessors >=
                                                                MULTIPROCESSORS_OF_A_WHOLE_CARD);
    tiling best = {.time = INFINITY};
    const bool is_taken = work->target->is_gpu && fw_gpu_of(work->target)->is_hopper &&
                          work->shape.width <= FW_WIDEST_LOOP &&
                          work->reductions <= FW_MOST_UNIT_REDUCTIONS;
    for (int64_t blocks = 1; is_taken && blocks <= most_blocks; blocks *= 2)
        for (int64_t each = 1; each <= LANES; each++) {
            const tiling next = tile_by(work, blocks, each);
            best = next.time < best.time ? next : best;
        }
    return best;
}

static workload stack_of(const fw_planning *planning, const fw_loop_shape *shape, int64_t height) {
    return (workload){planning->target, *shape,
                      fw_size_at(shape->samples, fw_usual_sizes(planning->ranges)), height,
                      .is_fed = height > 1};
}

double fw_time_of_loops(const fw_planning *planning, const fw_loop_shape *shape, int height) {
    const workload work = stack_of(planning, shape, height);
    const int64_t terms = work.samples * shape->gates * shape->width * shape->width;
    return choose_tiling(&work).time * seconds_of_a_cycle + (double)terms * seconds_of_a_term +
           seconds_of_a_launch;
}

/* The lowest loop of a stack is cut as the others are, and has fewer weights. */
static tiling tiling_of(const fw_offer *offer) {
    const fw_node *loop = fw_anchor_of(offer);
    const fw_loop_shape shape = fw_loop_shape_of(offer->graph, loop);
    workload work = stack_of(offer->planning, &shape, fw_max(loop->attributes.value.integer, 1));
    work.reductions = fw_reductions_of_loop(offer);
    for (int number = 0; work.loops == 1 && number < offer->graph->nodes.count; number++)
        work.loops += fw_are_opposite_loops(loop, fw_node_at(offer->graph, number));
    const tiling tile = choose_tiling(&work);
    if (!work.is_fed || fw_feed_operands(loop))
        return tile;
    work.is_fed = false;
    return tile_by(&work, tile.blocks, tile.samples);
}

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = isfinite(tiling_of(offer).time)};
}

static void define_feed(fw_text *source, const fw_offer *offer, const fw_parameters *parameters) {
    const int *feed = fw_feed_operands(fw_anchor_of(offer));
    fw_define(source, "IS_FED", feed != NULL);
    fw_define(source, "LEADS", offer->group->leads);
    fw_define(source, "FOLLOWS", offer->group->follows);
    if (!feed)
        return;
    const fw_operand weights = fw_kernel_operand(offer->graph, feed[FW_FEED_WEIGHTS]);
    const char *dtype = fw_dtypes[fw_node_at(offer->graph, weights.node)->dtype].name;
    fw_define_pointer(source, "FEED", parameters, feed[FW_LOOP_FEED], fw_fixed(0));
    fw_define_pointer(source, "FEED_WEIGHTS", parameters, weights.node, weights.offset);
    fw_define(source, "FEED_DEPTH_STRIDE", weights.strides[1].fixed);
    fw_define(source, "FEED_UNIT_STRIDE", weights.strides[2].fixed);
    fw_append(source, "#define FW_WIDEN_FEED fw_widen_%s\n#define FW_NARROW_FEED fw_narrow_%s\n",
              dtype, dtype);
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_node *loop = fw_anchor_of(offer);
    const tiling tile = tiling_of(offer);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n", FW_FOR_ONE_ARCHITECTURE);
    fw_kernel kernel = fw_start_loop(&source, offer, &lowering, alignment);
    fw_define(&source, "BLOCKS", tile.blocks);
    fw_define(&source, "SAMPLES", tile.samples);
    fw_define(&source, "UNITS", tile.units);
    fw_define(&source, "HELD_VECTORS", tile.held);
    /* Two blocks on one multiprocessor would hold up their clusters, while others are idle. The
     * size is in the source, since the driver keeps one limit for all launches of a function. */
    const int64_t shared_bytes =
        fw_max(tile.shared_bytes,
               (tile.rounds == 1) * fw_gpu_of(offer->planning->target)->shared_bytes / 2);
    fw_define(&source, "SHARED_BYTES", shared_bytes);
    define_feed(&source, offer, &kernel.parameters);
    fw_include(&source, "loop", true);
    kernel.source = source.bytes;
    kernel.follows = offer->group->follows;
    const bool is_cluster = tile.blocks > 1;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){
                kernel.name,
                {fw_loop_shape_of(offer->graph, loop).samples, tile.samples, tile.blocks, 1, 0},
                1,
                {is_cluster ? (int)tile.blocks : 0, is_cluster},
                (int)(tile.units * LANES),
                .shared_bytes = (int)shared_bytes}));
    return kernel;
}

const fw_skeleton fw_gpu_loop = {FW_TAKES_LOOP, match, fw_cost_of_loop, .build = build};
