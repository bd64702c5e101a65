/* Tiling rules for kernels/cpu/cpu_loop.h. */
#include "skeletons/loop/loop.h"

enum {
    /* On any processor, a panel's units divide this. */
    PANEL_UNITS = 64,
    WIDEST_VECTOR_BYTES = 64,
    /* With more weights, a step takes longer than the threads need to meet. */
    MOST_UNSHARED_WEIGHTS = 1 << 15
};

static fw_match match(const fw_offer *offer) {
    return (fw_match){.fits = !offer->planning->target->is_gpu && fw_loop_is_small(offer)};
}

static fw_kernel build(fw_arena *arena, const fw_offer *offer, fw_lowering lowering,
                       fw_alignment *alignment) {
    const fw_node *loop = fw_anchor_of(offer);
    const fw_loop_shape shape = fw_loop_shape_of(offer->graph, loop);
    fw_text source = fw_text_new(arena);
    fw_kernel kernel = fw_start_loop(&source, offer, &lowering, alignment);
    const int64_t lines = shape.gates * shape.mixed_states * shape.width;
    fw_define(&source, "SHARES_PANELS", lines * shape.width > MOST_UNSHARED_WEIGHTS);
    const int64_t padded = fw_ceil_divide(shape.width, PANEL_UNITS) * PANEL_UNITS;
    const int64_t line_bytes = padded * (int64_t)sizeof(float);
    const int64_t kept_bytes = fw_reductions_of_loop(offer) ? shape.gates * line_bytes : 0;
    kernel.scratch_bytes =
        fw_size_add(fw_fixed(shape.stages * lines * line_bytes + WIDEST_VECTOR_BYTES),
                    fw_size_multiply(shape.samples, fw_fixed(kept_bytes)));
    fw_include(&source, "loop", false);
    kernel.source = source.bytes;
    kernel.elements = fw_size_multiply(shape.steps, shape.samples);
    kernel.cost = lines * shape.width;
    FW_PUSH(arena, kernel.launches,
            ((fw_launch){.entry = kernel.name, .blocks = fw_count_of(1), .splits = 1}));
    return kernel;
}

const fw_skeleton fw_cpu_loop = {FW_TAKES_LOOP, match, fw_cost_of_loop, .build = build};
