#include "mcmc/skeleton.h"

#include <math.h>

#include "mcmc/density.h"
#include "mcmc/routine_source.h"

enum {
    BLOCK = 64,
    MOST_LANES = 256,
    /* With fewer threads than this, a GPU waits for each one's own instructions. */
    BUSY_THREADS = 1 << 14,
    /* Of data, which a thread may then keep in registers from step to step. */
    MOST_HELD_BYTES = 256,
    CPU_TILE = 16,
    MOST_ASKED_CHAINS = 1024,
    DRAW_WORK = 40,
    MERGE_WORK = 10,
    ROUTINES = FW_GRADIENT + 1
};

/* The lanes fix the order of the sums that they share, so the number of chains has no say in them.
 * Without such sums they share only the draws, and are there to fill the GPU. */
static int64_t choose_lanes(const fw_sampler_shape *shape, const fw_routine_cost *costs,
                            double own_work) {
    const fw_routine_cost *commonest = &costs[shape->method == FW_METROPOLIS ? 0 : FW_GRADIENT];
    int64_t lanes = 1;
    if (!costs[FW_LOG_DENSITY].merges && !costs[FW_GRADIENT].merges &&
        !costs[FW_CONSTRAINED_POINT].merges) {
        int64_t bytes = shape->dimensions * fw_dtypes[shape->dtype].bytes;
        while (shape->dimensions <= FW_MOST_UNROLLED && lanes * FW_VECTOR_BYTES < bytes &&
               2 * lanes * shape->chains <= BUSY_THREADS)
            lanes *= 2;
        return lanes;
    }
    double repeated = own_work + commonest->own_work + MERGE_WORK * commonest->merges;
    while (lanes < MOST_LANES &&
           commonest->shared_work / (double)(2 * lanes) >= (lanes < FW_WARP ? 0.5 : 8) * repeated)
        lanes *= 2;
    return lanes;
}

static double time_of(const fw_target *target, const fw_sampler_shape *shape, int64_t lanes,
                      const fw_routine_cost *cost, double own_work) {
    double work = own_work + cost->own_work + cost->shared_work / (double)lanes;
    if (!target->is_gpu)
        return 0.5e-9 * work * (double)fw_ceil_divide(shape->chains, CPU_TILE);
    return (shape->dimensions > FW_MOST_UNROLLED ? 10e-9 : 1.5e-9) * work *
           fmax(1, (double)(shape->chains * lanes) / BUSY_THREADS);
}

typedef struct hooks {
    fw_text text;
    fw_needs needs;
    fw_routine_cost costs[ROUTINES];
    int64_t reach, scratch_bytes;
} hooks;

static void emit_hooks(hooks *out, const fw_sampler_shape *shape, const fw_graph *density) {
    const char *const names[ROUTINES] = {"fw_log_density", "fw_constrain", "fw_gradient"};
    int count = shape->method == FW_METROPOLIS ? FW_GRADIENT : ROUTINES;
    if (density->inputs.count - 1 > FW_MOST_DATA)
        fw_throw(FW_INVALID, "it reads more than %d arrays of data", FW_MOST_DATA);
    for (int i = 0; i < count; i++) {
        bool is_density = i == FW_LOG_DENSITY;
        if (i >= density->outputs.count ||
            !fw_size_is(fw_node_elements(density, density->outputs.items[i]),
                        is_density ? 1 : shape->dimensions))
            fw_throw(FW_INVALID, "the density's output %d is missing, or has the wrong size", i);
        const fw_routine *routine =
            fw_lower_routine(out->text.arena, density, i, is_density ? FW_F64 : shape->dtype);
        out->costs[i] = fw_emit_routine(&out->text, routine, names[i]);
        fw_routine_needs(routine, &out->needs);
        out->reach = fw_max(out->reach, fw_indexes_reach(&routine->indexes));
        out->scratch_bytes = fw_max(out->scratch_bytes, out->costs[i].scratch_bytes);
    }
}

fw_sampler_kernel fw_sampler_build(fw_arena *arena, const fw_target *target,
                                   const fw_sampler_shape *shape, const fw_graph *density) {
    hooks made = {.text = fw_text_new(arena)};
    fw_need(&made.needs, FW_NORMAL, shape->dtype);
    if (density)
        emit_hooks(&made, shape, density);
    double dimensions = (double)shape->dimensions;
    double move_work = dimensions * (shape->is_dense ? 2 * dimensions : 6);
    int64_t lanes = target->is_gpu ? choose_lanes(shape, made.costs, move_work) : 1;
    int64_t block = fw_max(lanes, BLOCK), tile = target->is_gpu ? 1 : CPU_TILE;
    if (!density)
        tile = fw_ceil_divide(shape->chains, fw_ceil_divide(shape->chains, MOST_ASKED_CHAINS));
    bool is_near = density && shape->dimensions <= FW_MOST_UNROLLED;
    bool has_gradient = shape->method != FW_METROPOLIS;
    bool holds_data =
        shape->chains * lanes <= BUSY_THREADS &&
        made.costs[has_gradient ? FW_GRADIENT : FW_LOG_DENSITY].lone_data_bytes <= MOST_HELD_BYTES;
    int64_t vector_bytes = shape->dimensions * fw_dtypes[shape->dtype].bytes;
    int64_t room = is_near ? 0 : fw_ceil_divide(vector_bytes, FW_WORD_BYTES) * FW_WORD_BYTES;
    int64_t vectors = has_gradient ? 5 : 3, scratch_bytes = vectors * room + made.scratch_bytes;

    fw_text source = fw_text_new(arena);
    const struct {
        const char *name;
        int64_t value;
    } constants[] = {{"TRANSITION", shape->method},
                     {"HAS_GRADIENT", has_gradient},
                     {"DIMENSIONS", shape->dimensions},
                     {"IS_DOUBLE", shape->dtype == FW_F64},
                     {"DENSE", shape->is_dense},
                     {"IS_NEAR", is_near},
                     {"HOLDS_DATA", holds_data},
                     {"ASKS_HOST", !density},
                     {"TILE_CHAINS", tile},
                     {"LANES", lanes},
                     {"BLOCK", block},
                     {"VECTORS", vectors},
                     {"VECTOR_ROOM", room},
                     {"SCRATCH_BYTES", scratch_bytes},
                     {"CHUNK", 1}};
    fw_append(&source, "#define FW_KERNEL fw_chains\n");
    for (int i = 0; i < FW_COUNT(constants); i++)
        fw_define(&source, constants[i].name, constants[i].value);
    fw_emit_prelude(&source, &made.needs, target->is_gpu, made.reach);
    fw_append(&source, "#define FW_T %s\ntypedef FW_SCALAR fw_real;\n",
              fw_dtypes[shape->dtype].name);
    fw_include(&source, "routine", target->is_gpu);
    fw_append(&source, "%s\n", made.text.bytes);
    fw_include(&source, "sampler", target->is_gpu);

    int64_t tile_chains = target->is_gpu ? block / lanes : tile;
    int64_t threads = fw_ceil_divide(shape->chains, tile_chains) * tile_chains * lanes;
    double draw_work = DRAW_WORK * (dimensions / (double)lanes + 4);
    return (fw_sampler_kernel){
        .source = source.bytes,
        .launch = {.entry = "fw_chains",
                   .blocks = fw_count_tiles(fw_fixed(shape->chains), tile_chains),
                   .splits = 1,
                   .threads = (int)block},
        .tile_chains = tile_chains,
        .scratch_bytes = threads * scratch_bytes,
        .step_time =
            time_of(target, shape, lanes, &made.costs[FW_LOG_DENSITY], draw_work + move_work),
        .leap_time =
            has_gradient * time_of(target, shape, lanes, &made.costs[FW_GRADIENT], move_work)};
}
