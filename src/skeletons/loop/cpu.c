/* Tiling rules for kernels/cpu/cpu_loop.h. */
#include "skeletons/loop/loop.h"

enum { MOST_SAMPLES = 4 };

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = !offer->planning->target->is_gpu &&
                              fw_loop_shape_of(offer->graph, fw_anchor_of(offer)).width <=
                                  FW_WIDEST_LOOP};
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_node *loop = fw_anchor_of(offer);
    const fw_loop_shape shape = fw_loop_shape_of(offer->graph, loop);
    fw_text source = fw_text_new(arena);
    fw_kernel kernel =
        fw_start_loop(&source, offer, fw_lower_body(arena, &lowering, loop), alignment);
    fw_define(&source, "SAMPLES",
              fw_min(fw_size_at(shape.samples, lowering.ranges.high), MOST_SAMPLES));
    fw_include(&source, "loop", false);
    kernel.source = source.bytes;
    kernel.elements = fw_size_multiply(shape.steps, shape.samples);
    kernel.cost = shape.gates * shape.mixed_states * shape.width * shape.width;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){.entry = kernel.name, .blocks = fw_count_of(1), .splits = 1}));
    return kernel;
}

const fw_skeleton fw_cpu_loop = {FW_TAKES_LOOP, match, fw_cost_of_loop, .build = build};
