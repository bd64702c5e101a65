/* Doubles from Philox words, rounded as cuRAND rounds them. */
#include "philox.h"

/* In (0, 1]. */
FW_INLINE double fw_unit_f64(fw_u32 low, fw_u32 high) {
    return (double)(low ^ (fw_u64)high << 21) * 0x1p-53 + 0x1p-54;
}

FW_INLINE double fw_uniform_f64(fw_stream stream, fw_spot spot) {
    fw_words words = fw_words_at(stream, spot);
    return fw_unit_f64(spot.number ? words.z : words.x, spot.number ? words.w : words.y);
}

FW_INLINE double fw_normal_f64(fw_stream stream, fw_spot spot) {
    fw_words words = fw_words_at(stream, spot);
    double radius = sqrt(-2.0 * FW_MATH(log)(fw_unit_f64(words.x, words.y)));
    return radius * fw_sine_or_cosine_pi(2 * fw_unit_f64(words.z, words.w), spot.number);
}
