/* The implicit-GEMM skeleton: a float32 convolution on Hopper's tensor cores, and a pointwise
 * epilogue. */
#include "skeletons/conv/implicit_gemm.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/integer.h"

/* A thread of the epilogue has about so many elements at once, or half as many past so many ops. */
enum { BLOCK = 640, EPILOGUE_WARPS = 8, EPILOGUE_ELEMENTS = 20, LIGHT_EPILOGUE = 40 };

static void define_axis(fw_text *source, const fw_convolution *conv, const fw_patch_axis *laid,
                        int axis) {
    const fw_taps *taps = &laid->taps;
    const int64_t fields[] = {taps->count,
                              taps->up,
                              taps->down,
                              taps->shift,
                              taps->step,
                              laid->period,
                              laid->box,
                              laid->tiles,
                              laid->lowest,
                              laid->inputs,
                              laid->gap,
                              laid->planes,
                              conv->input.extents[axis],
                              conv->levels[0].extents[axis],
                              conv->input.strides[axis],
                              conv->weights.strides[axis]};
    fw_append(source, "#define FW_AXIS_%d %s\n", axis,
              fw_emit_braced(source->arena, fields, FW_COUNT(fields)));
}

/* The instruction names each of its sums, and then the other operands. */
static void define_product(fw_text *source, int64_t columns) {
    const int sums = (int)columns / 2;
    fw_define(source, "PRODUCT_COLUMNS", columns);
    fw_append(source, "#define FW_PRODUCT_SHAPE \"m64n%" PRId64 "k8\"\n#define FW_OPERAND_NAMES \"",
              columns);
    for (int i = 0; i < sums; i++)
        fw_append(source, "%s%%%d", i ? ", " : "{", i);
    fw_append(source, "}, %%%d, %%%d\"\n#define FW_ADDS_NAME \"%%%d\"\n#define FW_EACH_SUM(X) ",
              sums, sums + 1, sums + 2);
    for (int i = 0; i < sums; i++)
        fw_append(source, "%sX(%d)", i ? ", " : "", i);
    fw_append(source, "\n");
}

static void define_tiling(fw_text *source, const fw_workload *work, const fw_patch_tiling *tiling) {
    const fw_convolution *conv = work->conv;
    const fw_patch_axis *wide = &tiling->axes[FW_SPACE - 1];
    for (int axis = 0; axis < FW_SPACE; axis++)
        define_axis(source, conv, &tiling->axes[axis], axis);
    define_product(source, tiling->columns / tiling->pieces);
    fw_define(source, "PIECES", tiling->pieces);
    fw_define(source, "BLOCK", BLOCK);
    fw_define(source, "RESIDUES", wide->taps.up);
    fw_define(source, "PARTS", tiling->parts);
    fw_define(source, "FLUSHES", tiling->flushes);
    fw_define(source, "STEP_CHANNELS", tiling->step_channels);
    fw_define(source, "STEP_ROWS", tiling->step_rows);
    fw_define(source, "PITCH", tiling->pitch);
    fw_define(source, "PLANE", tiling->plane);
    fw_define(source, "SLOTS", tiling->slots);
    fw_define(source, "INPUTS_AT_ONCE", tiling->inputs_at_once);
    fw_define(source, "SUMS_PITCH", tiling->sums_pitch);
    fw_define(source, "STAGES", tiling->stages);
    fw_define(source, "STAGE_BYTES", tiling->stage_bytes);
    fw_define(source, "KEPT_WEIGHT_BYTES", tiling->keeps_weights ? tiling->weight_bytes : 0);
    fw_define(source, "LINES_ARE_WHOLE", tiling->lines_are_whole);
    fw_define(source, "RUN_LANES", tiling->run_lanes);
    int64_t channels = FW_PATCH_TILE_CHANNELS / EPILOGUE_WARPS;
    while (channels > 1 && (channels * tiling->positions > (work->channel_ops[0] > LIGHT_EPILOGUE
                                                                ? EPILOGUE_ELEMENTS / 2
                                                                : EPILOGUE_ELEMENTS) ||
                            channels * EPILOGUE_WARPS > conv->group_outputs))
        channels /= 2;
    fw_define(source, "TILE_ROWS", tiling->positions);
    fw_define(source, "TILE_COLUMNS", channels);
}

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = fw_anchor_of(offer)->op == FW_CONVOLUTION &&
                              offer->group->levels->channels &&
                              fw_gpu_of(offer->planning->target)->is_hopper &&
                              offer->planning->preference != FW_PREFER_TENSOR_CORES};
}

static double cost(const fw_offer *offer) {
    const fw_convolution conv = fw_convolution_of(offer->graph, offer->group);
    const fw_workload work = fw_survey_convolution(offer, &conv);
    return fw_time_with_rest(offer, &work, fw_tile_patches(&work).time);
}

static fw_kernel generate(fw_arena *arena, const fw_workload *work, const fw_patch_tiling *tiling,
                          const fw_program *program, fw_alignment *alignment) {
    const fw_convolution *conv = work->conv;
    fw_size items = fw_size_multiply(conv->levels[0].samples, fw_fixed(tiling->channel_tiles));
    int64_t within_plane = 0;
    for (int axis = 0; axis < FW_SPACE; axis++) {
        items = fw_size_multiply(items, fw_fixed(tiling->axes[axis].tiles));
        within_plane += conv->input.extents[axis] * llabs(conv->input.strides[axis]);
    }
    int64_t weights =
        fw_size_at(fw_node_elements(work->graph, conv->weights.node), program->indexes.ranges.high);
    fw_text source = fw_text_new(arena);
    fw_append(&source, "%s\n#define FW_KERNEL fw_implicit_gemm\n#define FW_CHUNK 1\n",
              FW_FOR_ONE_ARCHITECTURE);
    fw_parameters parameters = fw_emit_preamble(
        &source, &program, 1, true,
        fw_max(fw_indexes_reach(&program->indexes), fw_max(within_plane, weights)));
    fw_define_convolved(&source, &parameters, conv);
    fw_define(&source, "INPUTS", conv->group_inputs);
    fw_define(&source, "OUTPUTS", conv->group_outputs);
    fw_append(&source, "#define FW_ITEMS (%s)\n", fw_emit_size(arena, items, "fw_index"));
    define_tiling(&source, work, tiling);
    fw_usage usage = fw_find_usage(arena, program, true);
    fw_hook_options options = {.lanes = {FW_ROW, conv->levels[0].extents[FW_SPACE - 1], alignment},
                               .vector = {FW_COLUMN, 0, alignment},
                               .level = "0"};
    fw_emit_hooks(&source, program, &usage, &parameters, &options);
    fw_include(&source, "implicit_gemm", true);
    fw_kernel kernel = fw_new_kernel("fw_implicit_gemm");
    kernel.source = source.bytes;
    kernel.parameters = parameters;
    kernel.computed = program->computed;
    return kernel;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_convolution conv = fw_convolution_of(offer->graph, offer->group);
    const fw_workload work = fw_survey_convolution(offer, &conv);
    const fw_patch_tiling tiling = fw_tile_patches(&work);
    fw_kernel kernel = generate(arena, &work, &tiling,
                                fw_lower_level(arena, &lowering, offer->group, 0), alignment);
    /* The first launch packs the weights into the scratch memory, and the second convolves. */
    const fw_launch launch = {.entry = kernel.name,
                              .blocks = fw_count_of(tiling.blocks),
                              .splits = 1,
                              .threads = BLOCK,
                              .shared_bytes = (int)tiling.shared_bytes};
    FW_PUSH(arena, kernel.launches, launch);
    FW_PUSH(arena, kernel.launches, launch);
    /* After the weights comes a flag from each block. */
    kernel.scratch_bytes = fw_fixed(tiling.weight_bytes * tiling.channel_tiles + 4 * tiling.blocks);
    return kernel;
}

const fw_skeleton fw_implicit_gemm = {FW_TAKES_EPILOGUE, match, cost, .build = build};
