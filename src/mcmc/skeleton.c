#include "mcmc/skeleton.h"

#include <math.h>

#include "mcmc/density.h"
#include "mcmc/routine_source.h"

enum {
    BLOCK = 64,
    MOST_LANES = 256,
    LARGEST_TEAM = 512,
    /* That the kernel declares itself. */
    OTHER_SHARED_BYTES = 256,
    /* With fewer threads than this, a GPU waits for each one's own instructions. */
    BUSY_THREADS = 1 << 14,
    /* Of data, which a thread may then keep in registers from step to step. */
    MOST_HELD_BYTES = 256,
    CPU_TILE = 16,
    MOST_ASKED_CHAINS = 1024,
    DRAW_WORK = 40,
    MERGE_WORK = 10,
    /* As in kernels/common/nuts.h. */
    TREE_VECTORS = 8 + 2 * (FW_MOST_DOUBLINGS - 1),
    /* Of NUTS at each leap, for each dimension. */
    TREE_WORK = 20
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

/* The lanes of a team, or 0 if the chain has too little work to share. */
static int64_t choose_team(const fw_sampler_shape *shape, const fw_routine_cost *costs,
                           double move_work) {
    const fw_routine_cost *commonest = &costs[shape->method == FW_METROPOLIS ? 0 : FW_GRADIENT];
    const bool shares_moves = shape->dimensions > FW_MOST_UNROLLED;
    const double shared = commonest->shared_work + shares_moves * move_work;
    const double repeated =
        commonest->own_work + !shares_moves * move_work + MERGE_WORK * (commonest->merges + 2);
    /* Without a team, each byte of an array goes through global memory. */
    const bool pays = shared + (double)commonest->scratch_bytes >= repeated / 2;
    int64_t lanes = shares_moves || pays ? FW_WARP : 0;
    while (lanes && lanes < LARGEST_TEAM && shared / (double)(2 * lanes) >= repeated)
        lanes *= 2;
    return lanes;
}

static double time_of(const fw_target *target, const fw_sampler_shape *shape, int64_t lanes,
                      const fw_routine_cost *cost, double own_work) {
    const double sharers = shape->dimensions > FW_MOST_UNROLLED ? (double)lanes : 1;
    double work = own_work / sharers + cost->own_work + cost->shared_work / (double)lanes;
    if (!target->is_gpu)
        return 0.5e-9 * work * (double)fw_ceil_divide(shape->chains, CPU_TILE);
    return (shape->dimensions > FW_MOST_UNROLLED ? 5e-9 : 1.5e-9) * work *
           fmax(1, (double)(shape->chains * lanes) / BUSY_THREADS);
}

typedef struct hooks {
    fw_text text;
    fw_needs needs;
    fw_routine_cost costs[FW_DENSITY_OUTPUTS];
    int64_t reach, scratch_bytes, warp_bytes;
    bool has_team;
} hooks;

static void emit_routine(hooks *out, const fw_sampler_shape *shape, const fw_graph *density,
                         int outputs, const char *name) {
    const fw_routine *routine =
        fw_lower_routine(out->text.arena, density, outputs, shape->dtype, out->has_team);
    const fw_routine_cost cost = fw_emit_routine(&out->text, routine, name, out->has_team);
    /* That of a routine with two results counts as the gradient's. */
    out->costs[outputs >> FW_GRADIENT ? FW_GRADIENT : __builtin_ctz((unsigned)outputs)] = cost;
    fw_routine_needs(routine, &out->needs);
    out->reach = fw_max(out->reach, fw_indexes_reach(&routine->indexes));
    out->scratch_bytes = fw_max(out->scratch_bytes, cost.scratch_bytes);
    out->warp_bytes = fw_max(out->warp_bytes, cost.warp_bytes);
}

static void emit_hooks(hooks *out, const fw_sampler_shape *shape, const fw_graph *density) {
    const int64_t lengths[FW_DENSITY_OUTPUTS] = {1, shape->values, shape->dimensions};
    if (density->inputs.count - 1 > FW_MOST_DATA)
        fw_throw(FW_INVALID, "it reads more than %d arrays of data", FW_MOST_DATA);
    for (int i = 0; i < (shape->method == FW_METROPOLIS ? FW_GRADIENT : FW_DENSITY_OUTPUTS); i++)
        if (i >= density->outputs.count ||
            !fw_size_is(fw_node_elements(density, density->outputs.items[i]), lengths[i]))
            fw_throw(FW_INVALID, "the density's output %d is missing, or has the wrong size", i);
    emit_routine(out, shape, density, 1 << FW_CONSTRAINED_POINT, "fw_constrain");
    if (shape->method == FW_NUTS) {
        emit_routine(out, shape, density, 1 << FW_LOG_DENSITY | 1 << FW_GRADIENT,
                     "fw_density_and_gradient");
        return;
    }
    emit_routine(out, shape, density, 1 << FW_LOG_DENSITY, "fw_log_density");
    if (shape->method != FW_METROPOLIS)
        emit_routine(out, shape, density, 1 << FW_GRADIENT, "fw_gradient");
}

static void include_in_place_ops(fw_text *source, const fw_needs *needs) {
    for (fw_dtype dtype = FW_F32; dtype <= FW_F64; dtype++) {
        bool is_needed = false;
        for (fw_op op = 0; op < FW_OP_COUNT; op++)
            is_needed |= needs->calls[op][dtype] && (fw_is_scan(op) || fw_is_matrix_op(op));
        if (is_needed)
            fw_append(source, "#define FW_T %s\n#include \"in_place.h\"\n#undef FW_T\n",
                      fw_dtypes[dtype].name);
    }
}

static int64_t room_for(const fw_sampler_shape *shape, int64_t length) {
    return fw_ceil_divide(length * fw_dtypes[shape->dtype].bytes, FW_WORD_BYTES) * FW_WORD_BYTES;
}

static double move_work_of(const fw_sampler_shape *shape) {
    const double dimensions = (double)shape->dimensions;
    return dimensions *
           ((shape->is_dense ? 2 * dimensions : 6) + TREE_WORK * (shape->method == FW_NUTS));
}

static hooks make_hooks(fw_arena *arena, const fw_sampler_shape *shape, const fw_graph *density,
                        bool has_team) {
    hooks made = {.text = fw_text_new(arena), .has_team = has_team};
    fw_need(&made.needs, FW_NORMAL, shape->dtype);
    if (shape->method == FW_NUTS)
        fw_need(&made.needs, FW_UNIFORM, FW_F32);
    if (density)
        emit_hooks(&made, shape, density);
    return made;
}

/* On a GPU, a chain with long arrays gets a team: its point, or those of its routines if enough of
 * their work can be shared. */
static hooks choose_hooks(fw_arena *arena, const fw_target *target, const fw_sampler_shape *shape,
                          const fw_graph *density) {
    const hooks first =
        make_hooks(arena, shape, density, target->is_gpu && shape->dimensions > FW_MOST_UNROLLED);
    if (!target->is_gpu || first.has_team || !first.scratch_bytes)
        return first;
    const hooks second = make_hooks(arena, shape, density, true);
    return choose_team(shape, second.costs, move_work_of(shape)) ? second : first;
}

fw_sampler_kernel fw_sampler_build(fw_arena *arena, const fw_target *target,
                                   const fw_sampler_shape *shape, const fw_graph *density) {
    const hooks made = choose_hooks(arena, target, shape, density);
    const bool grows_trees = shape->method == FW_NUTS, has_team = made.has_team;
    const double dimensions = (double)shape->dimensions, move_work = move_work_of(shape);
    const int64_t lanes = !target->is_gpu ? 1
                          : has_team      ? choose_team(shape, made.costs, move_work)
                                          : choose_lanes(shape, made.costs, move_work);
    int64_t block = has_team ? lanes : fw_max(lanes, BLOCK), tile = target->is_gpu ? 1 : CPU_TILE;
    if (!density)
        tile = fw_ceil_divide(shape->chains, fw_ceil_divide(shape->chains, MOST_ASKED_CHAINS));
    bool is_near = density && shape->dimensions <= FW_MOST_UNROLLED;
    bool has_gradient = shape->method != FW_METROPOLIS;
    bool holds_data =
        shape->chains * lanes <= BUSY_THREADS &&
        made.costs[has_gradient ? FW_GRADIENT : FW_LOG_DENSITY].lone_data_bytes <= MOST_HELD_BYTES;
    bool values_are_near = density && shape->values <= FW_MOST_UNROLLED;
    int64_t values_room = values_are_near ? 0 : room_for(shape, shape->values);
    int64_t own_vectors = is_near ? 0 : grows_trees ? 7 : has_gradient ? 5 : 3;
    int64_t tree_vectors = grows_trees ? TREE_VECTORS : 0;
    int64_t room = values_room + own_vectors * room_for(shape, shape->dimensions);

    /* A block's or a task's memory has the trees, and then the rest unless that is on chip. */
    const int64_t threads = target->is_gpu ? block : tile, pitch = has_team ? 1 : threads;
    const int64_t tree_pitch = is_near ? threads : pitch;
    const int64_t tree_bytes = tree_vectors * room_for(shape, shape->dimensions) * tree_pitch;
    const int64_t other_bytes =
        (room + made.scratch_bytes) * pitch + made.warp_bytes * (lanes / FW_WARP);
    const bool is_on_chip =
        has_team && other_bytes + OTHER_SHARED_BYTES + FW_RESERVED_SHARED_BYTES <=
                        fw_gpu_of(target)->shared_bytes;
    const int64_t tile_bytes = tree_bytes + !is_on_chip * other_bytes;

    fw_text source = fw_text_new(arena);
    const struct {
        const char *name;
        int64_t value;
    } constants[] = {{"TRANSITION", shape->method},
                     {"HAS_GRADIENT", has_gradient},
                     {"GROWS_TREES", grows_trees},
                     {"DIMENSIONS", shape->dimensions},
                     {"VALUES", shape->values},
                     {"VALUES_ARE_NEAR", values_are_near},
                     {"IS_DOUBLE", shape->dtype == FW_F64},
                     {"DENSE", shape->is_dense},
                     {"IS_NEAR", is_near},
                     {"HOLDS_DATA", holds_data},
                     {"ASKS_HOST", !density},
                     {"TILE_CHAINS", tile},
                     {"LANES", lanes},
                     {"BLOCK", block},
                     {"TREE_VECTORS", tree_vectors},
                     {"VECTOR_ROOM", room_for(shape, shape->dimensions)},
                     {"VALUES_ROOM", values_room},
                     {"SAMPLER_ROOM", room},
                     {"HAS_TEAM", has_team},
                     {"IS_ON_CHIP", is_on_chip},
                     {"PITCH", pitch},
                     {"TREE_PITCH", tree_pitch},
                     {"TREE_BYTES", tree_bytes},
                     {"TILE_BYTES", tile_bytes},
                     {"ROUTINE_ROOM", made.scratch_bytes},
                     {"WARP_BYTES", made.warp_bytes},
                     {"CHUNK", 1}};
    fw_append(&source, "#define FW_KERNEL fw_chains\n");
    for (int i = 0; i < FW_COUNT(constants); i++)
        fw_define(&source, constants[i].name, constants[i].value);
    fw_emit_prelude(&source, &made.needs, target->is_gpu, made.reach);
    fw_include(&source, "routine", target->is_gpu);
    include_in_place_ops(&source, &made.needs);
    fw_append(&source, "#define FW_T %s\ntypedef FW_SCALAR fw_real;\n",
              fw_dtypes[shape->dtype].name);
    fw_append(&source, "%s\n", made.text.bytes);
    fw_include(&source, "sampler", target->is_gpu);

    int64_t tile_chains = target->is_gpu ? block / lanes : tile;
    double draw_work = DRAW_WORK * (dimensions / (double)lanes + 4);
    return (fw_sampler_kernel){
        .source = source.bytes,
        .launch = {.entry = "fw_chains",
                   .blocks = fw_count_tiles(fw_fixed(shape->chains), tile_chains),
                   .splits = 1,
                   .threads = (int)block,
                   .shared_bytes = is_on_chip ? (int)other_bytes : 0},
        .tile_chains = tile_chains,
        .scratch_bytes = fw_ceil_divide(shape->chains, tile_chains) * tile_bytes,
        .step_time =
            time_of(target, shape, lanes, &made.costs[FW_LOG_DENSITY], draw_work + move_work),
        .leap_time =
            has_gradient * time_of(target, shape, lanes, &made.costs[FW_GRADIENT], move_work)};
}
