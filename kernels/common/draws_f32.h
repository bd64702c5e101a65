/* Floats from Philox words, rounded as cuRAND rounds them. */
#include "philox.h"

/* In (0, 1]. */
FW_INLINE float fw_unit_f32(fw_u32 word) {
    return fw_fma_f32((float)word, 0x1p-32F, 0x1p-33F);
}

FW_INLINE float fw_uniform_f32(fw_stream stream, fw_spot spot) {
    fw_words words = fw_words_at(stream, spot);
    fw_u32 even = spot.number & 2 ? words.z : words.x, odd = spot.number & 2 ? words.w : words.y;
    return fw_unit_f32(spot.number & 1 ? odd : even);
}

/* Box and Muller's transform of two words. */
FW_INLINE float fw_gaussian_f32(fw_u32 radial, fw_u32 angular, int takes_cosine) {
    const float step = 0x1p-32F * 6.2831855F;
    float radius = FW_DRAW_ROOT(-2.0F * FW_MATH(logf)(fw_unit_f32(radial)));
    float angle = fw_fma_f32((float)angular, step, step / 2);
    float sine = FW_DRAW_SINE(angle), cosine = FW_DRAW_COSINE(angle);
    return radius * (takes_cosine ? cosine : sine);
}

FW_INLINE float fw_normal_f32(fw_stream stream, fw_spot spot) {
    fw_words words = fw_words_at(stream, spot);
    return fw_gaussian_f32(spot.number & 2 ? words.z : words.x, spot.number & 2 ? words.w : words.y,
                           spot.number & 1);
}

#ifndef __CUDACC__
#include "cpu_draws.h"
#endif
