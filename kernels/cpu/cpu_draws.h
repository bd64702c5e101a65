/* Runs of consecutive draws from the stream with width 1 and 8 threads. There, 32 elements are the
 * words of 8 blocks, which a vector unit computes side by side. */

enum { DRAW_THREADS = 8, DRAW_SPAN = 4 * DRAW_THREADS };

FW_INLINE void fw_fill_span(float *span, fw_stream stream, fw_index number, int normal) {
#pragma omp simd
    for (fw_u32 thread = 0; thread < DRAW_THREADS; thread++) {
        fw_words words = fw_philox(stream.key, stream.counter + (fw_u64)number, thread);
        float *out = span + thread;
        out[0] = normal ? fw_gaussian_f32(words.x, words.y, 0) : fw_unit_f32(words.x);
        out[DRAW_THREADS] = normal ? fw_gaussian_f32(words.x, words.y, 1) : fw_unit_f32(words.y);
        out[2 * DRAW_THREADS] =
            normal ? fw_gaussian_f32(words.z, words.w, 0) : fw_unit_f32(words.z);
        out[3 * DRAW_THREADS] =
            normal ? fw_gaussian_f32(words.z, words.w, 1) : fw_unit_f32(words.w);
    }
}

FW_INLINE void fw_fill(float *out, fw_stream stream, fw_index first, fw_index count, int normal) {
    while (count > 0) {
        float span[DRAW_SPAN];
        fw_index skipped = first % DRAW_SPAN;
        fw_index taken = count < DRAW_SPAN - skipped ? count : DRAW_SPAN - skipped;
        fw_fill_span(span, stream, first / DRAW_SPAN, normal);
        if (taken == DRAW_SPAN)
            __builtin_memcpy(out, span, sizeof span);
        else
            __builtin_memcpy(out, span + skipped, (fw_u64)taken * sizeof *span);
        out += taken;
        first += taken;
        count -= taken;
    }
}

#define fw_fill_uniform(out, stream, first, count) fw_fill(out, stream, first, count, 0)
#define fw_fill_normal(out, stream, first, count) fw_fill(out, stream, first, count, 1)
