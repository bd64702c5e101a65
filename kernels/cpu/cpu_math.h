/* Maths functions that vectorise, and that give the same bits in a vector loop, in its remainder
 * and in scalar code. A value computed twice must be equal to itself: think of y == y.max(). */

#ifdef __FP_FAST_FMAF
#define fw_fma_f32 fmaf
#define fw_fma_f64 fma
#else
#define fw_fma_f32(a, b, c) ((a) * (b) + (c))
#define fw_fma_f64(a, b, c) ((a) * (b) + (c))
#endif

FW_INLINE fw_u32 fw_bits_of(float value) {
    fw_u32 bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

FW_INLINE float fw_float_of(fw_u32 bits) {
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

/* exp(x) for |x| <= log(2) / 2, given the Taylor series from its sixth power on. */
FW_INLINE float fw_exp_series(float x, float epilogue) {
    float series = fw_fma_f32(fw_fma_f32(epilogue, x, 1.0F / 120), x, 1.0F / 24);
    series = fw_fma_f32(fw_fma_f32(series, x, 1.0F / 6), x, 0.5F);
    return fw_fma_f32(fw_fma_f32(series, x, 1), x, 1);
}

/* exp(x) for a term of a sum whose largest term is 1, to which exp(-43) adds nothing. */
FW_INLINE float fw_decay_f32(float x) {
    const float lowest = -43, rounder = 0x1.8p23F;
    float bounded = x > lowest ? x : lowest, shifted = fw_fma_f32(bounded, 1.442695041F, rounder);
    float series = fw_exp_series(fw_fma_f32(shifted - rounder, -0.693147181F, bounded), 1.0F / 720);
    return fw_float_of(fw_bits_of(series) + (fw_bits_of(shifted) << 23));
}

/* Inline, as it is the commonest, and libmvec takes the -inf of a mask one lane at a time. */
FW_INLINE float fw_exp_f32(float x) {
    const float lowest = -104, highest = 89, rounder = 0x1.8p23F;
    float bounded = x < lowest ? lowest : x;
    bounded = bounded > highest ? highest : bounded;
    float shifted = fw_fma_f32(bounded, 1.442695041F, rounder), whole = shifted - rounder;
    float rest = fw_fma_f32(whole, 2.12194440e-4F, fw_fma_f32(whole, -0.693359375F, bounded));
    float series = fw_exp_series(rest, fw_fma_f32(rest, 1.0F / 5040, 1.0F / 720));
    /* An exact zero spares the slow path of an underflowing product. */
    series = x < lowest ? 0 : series;
    /* The power of two goes in as two halves, to reach the subnormals and infinity. */
    fw_u32 biased = fw_bits_of(shifted) - fw_bits_of(rounder) + 2 * 127, half = biased / 2;
    return series * fw_float_of(half << 23) * fw_float_of((biased - half) << 23);
}

/* No less than 2^-125. The series is for twice the power, so that overflow comes where it should.
 */
FW_INLINE float fw_power_of_two(float x) {
    const float lowest = -125, highest = 129, rounder = 0x1.8p23F + 126;
    float bounded = lowest > x ? lowest : x;
    bounded = highest < bounded ? highest : bounded;
    float shifted = bounded + rounder, rest = bounded - (shifted - rounder);
    float series =
        fw_fma_f32(fw_fma_f32(0.00030741431F, rest, 0.00267997157F), rest, 0.0192367466F);
    series = fw_fma_f32(fw_fma_f32(series, rest, 0.11100658F), rest, 0.480452969F);
    return fw_fma_f32(fw_fma_f32(series, rest, 1.38629441F), rest, 2) *
           fw_float_of(fw_bits_of(shifted) << 23);
}

/* Squaring reaches the subnormals. */
FW_INLINE float fw_quick_exp(float x) {
    float root = fw_power_of_two(x * 0.7213475204F);
    return root * root;
}

#if defined(FW_LIBMVEC) && defined(__AVX2__) && defined(__GLIBC__) && !defined(__clang__)

/* GCC vectorises a call of fw_tanhf as one of _ZGV<isa>N<lanes>v_fw_tanhf. Every width, and the
 * scalar form too, is defined here through libmvec's widest, since their last bits differ. */
#define FW_MATH(name) FW_MATH_NAMED(name)
#define FW_MATH_NAMED(name) fw_##name

#define FW_VECTOR_TYPE(type, bytes) fw_##type __attribute__((vector_size(bytes)))
#define FW_HIDDEN __attribute__((visibility("hidden")))
#define FW_SPREAD(type, wide, from)                                                \
    FW_VECTOR_TYPE(type, FW_WIDEST) wide;                                          \
    FW_UNROLL for (unsigned start = 0; start < FW_WIDEST; start += sizeof(from)) { \
        __builtin_memcpy((char *)&(wide) + start, &(from), sizeof(from));          \
    }

#define FW_PARAMETERS_v(type) type x
#define FW_PARAMETERS_vv(type) type x, type y
#define FW_CALL_v(type, function) \
    FW_SPREAD(type, first, x)     \
    FW_VECTOR_TYPE(type, FW_WIDEST) result = function(first);
#define FW_CALL_vv(type, function) \
    FW_SPREAD(type, first, x)      \
    FW_SPREAD(type, second, y)     \
    FW_VECTOR_TYPE(type, FW_WIDEST) result = function(first, second);

#define FW_VARIANT(symbol, form, type, arguments, widest)                          \
    FW_HIDDEN form symbol(FW_PARAMETERS_##arguments(form)) {                       \
        FW_CALL_##arguments(type, widest) __builtin_memcpy(&x, &result, sizeof x); \
        return x;                                                                  \
    }

#ifdef __AVX512F__
#define FW_WIDEST 64
#define FW_WIDEST_f32(suffix) _ZGVeN16##suffix
#define FW_WIDEST_f64(suffix) _ZGVeN8##suffix
#define FW_VARIANT_512(symbol, type, arguments, widest) \
    FW_VARIANT(symbol, FW_VECTOR_TYPE(type, 64), type, arguments, widest)
#else
#define FW_WIDEST 32
#define FW_WIDEST_f32(suffix) _ZGVdN8##suffix
#define FW_WIDEST_f64(suffix) _ZGVdN4##suffix
#define FW_VARIANT_512(symbol, type, arguments, widest)
#endif

#define FW_VARIANTS(name, type, arguments, widest, sse, avx2, avx512)                          \
    FW_VECTOR_TYPE(type, FW_WIDEST)                                                            \
    widest(FW_PARAMETERS_##arguments(FW_VECTOR_TYPE(type, FW_WIDEST)));                        \
    FW_HIDDEN __attribute__((simd("notinbranch"), const, nothrow))                             \
    fw_##type fw_##name(FW_PARAMETERS_##arguments(fw_##type));                                 \
    fw_##type scalar_##name(FW_PARAMETERS_##arguments(fw_##type)) __asm__("fw_" #name);        \
    FW_VARIANT(scalar_##name, fw_##type, type, arguments, widest)                              \
    FW_VARIANT(_ZGVbN##sse##arguments##_fw_##name, FW_VECTOR_TYPE(type, 16), type, arguments,  \
               widest)                                                                         \
    FW_VARIANT(_ZGVdN##avx2##arguments##_fw_##name, FW_VECTOR_TYPE(type, 32), type, arguments, \
               widest)                                                                         \
    FW_VARIANT_512(_ZGVeN##avx512##arguments##_fw_##name, type, arguments, widest)

#define FW_USE_f32(name, arguments) \
    FW_VARIANTS(name, f32, arguments, FW_WIDEST_f32(arguments##_##name), 4, 8, 16)
#define FW_USE_f64(name, arguments) \
    FW_VARIANTS(name, f64, arguments, FW_WIDEST_f64(arguments##_##name), 2, 4, 8)
#define FW_USE_MATH_1(name, type) FW_USE_##type(name, v)
#define FW_USE_MATH_2(name, type) FW_USE_##type(name, vv)

#else

#define FW_MATH(name) name
#define FW_USE_MATH_1(name, type)
#define FW_USE_MATH_2(name, type)

#endif

FW_USE_MATH_1(logf, f32)
FW_USE_MATH_1(log, f64)
FW_USE_MATH_1(exp, f64)

/* sin(x) for a normal draw's angle in [0, 2 pi], or a quarter turn more, to about 2e-7. */
FW_INLINE float fw_draw_sine(float angle, float quarter_turns) {
    float half_turns = fw_fma_f32(angle, 0.318309886F, quarter_turns / 2);
    float shifted = half_turns + 0x1.8p23F, x = (half_turns - (shifted - 0x1.8p23F)) * 3.141592654F;
    float square = x * x, series = fw_fma_f32(square, -1.0F / 39916800, 1.0F / 362880);
    series = fw_fma_f32(series, square, -1.0F / 5040);
    series = fw_fma_f32(series, square, 1.0F / 120);
    series = fw_fma_f32(series, square, -1.0F / 6);
    return fw_float_of(fw_bits_of(fw_fma_f32(series * square, x, x)) ^ fw_bits_of(shifted) << 31);
}
#define FW_DRAW_ROOT sqrtf
#define FW_DRAW_SINE(angle) fw_draw_sine(angle, 0)
#define FW_DRAW_COSINE(angle) fw_draw_sine(angle, 1)
