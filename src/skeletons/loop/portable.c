/* The launch of kernels/cuda/loop/portable_loop.cuh. A saved plan has no library to turn to on a
 * GPU that loop.cuh does not take. */
#include "skeletons/loop/loop.h"

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = offer->planning->target->is_gpu && fw_loop_is_small(offer) &&
                              !fw_anchor_of(offer)->attributes.later_stages &&
                              !fw_reductions_of_loop(offer)};
}

static double cost(const fw_offer *offer) {
    return fw_cost_of_loop(offer) + 1;
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_node *loop = fw_anchor_of(offer);
    const fw_loop_shape shape = fw_loop_shape_of(offer->graph, loop);
    fw_text source = fw_text_new(arena);
    fw_kernel kernel = fw_start_loop(&source, offer, &lowering, alignment);
    fw_include(&source, "portable_loop", true);
    kernel.source = source.bytes;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){kernel.name, fw_count_tiles(shape.samples, 1), 1,
                         .threads = (int)shape.width}));
    return kernel;
}

const fw_skeleton fw_portable_loop = {FW_TAKES_LOOP, match, cost, .build = build,
                                      .is_last_resort = true};
