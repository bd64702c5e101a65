/* What generated hooks may count on, on a GPU. Kernels are built without contraction, so a multiply
 * and an add are fused only where the source says fma. */
#define FW_INLINE static __device__ __forceinline__
#define FW_UNROLL _Pragma("unroll")
#define FW_EACH(i, count) FW_UNROLL for (int i = 0; (i) < (count); (i)++)
#define FW_ROLLED _Pragma("unroll 1")
#define FW_FIELD
#define WARP 32
#define FW_INFINITY __int_as_float(0x7f800000)
#define FW_NAN __int_as_float(0x7fffffff)

#include "types.h"

#if FW_WIDE_INDEX
typedef fw_u64 fw_index;
typedef fw_i64 fw_signed_index;
#else
typedef fw_u32 fw_index;
typedef fw_i32 fw_signed_index;
#endif
typedef fw_index fw_unsigned_index;
#define FW_NO_POSITION (~(fw_index)0)

/* An index with a negative term is hidden from the compiler. CUDA 13.0's would move its offset into
 * the address, and widen the rest, which has wrapped round, as if it had not. */
FW_INLINE fw_index FW_DESCENDING(fw_index index) {
#if !FW_WIDE_INDEX
    asm("" : "+r"(index));
#endif
    return index;
}

#include "place.h"

/* The next kernel is launched once a thread of each block has called this, or has ended. */
FW_INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* A kernel may have been launched while those ahead of it still run. Until they have ended, it may
 * only prefetch, or read inputs that the plan does not change. */
FW_INLINE void await_kernels_ahead() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* What a kernel starts with, unless it has a better time to admit the next. */
FW_INLINE void await_previous_kernel() {
    await_kernels_ahead();
    admit_next_kernel();
}

#define FW_VECTOR_OF(type, count)                                                                 \
    struct __align__(sizeof(fw_stored_##type) * (count) < 16 ? sizeof(fw_stored_##type) * (count) \
                                                             : 16) {                              \
        fw_stored_##type lanes[count];                                                            \
    }

/* Merges a reducer's states among `lanes` threads of a warp, `stride` apart. All get the result. */
#define FW_BUTTERFLY(type, state, lanes, stride)                            \
    FW_UNROLL for (int distance = 1; distance < (lanes); distance *= 2) {   \
        fw_u32 words[(sizeof(type) + 3) / 4] = {0};                         \
        type other;                                                         \
        memcpy(words, &(state), sizeof(type));                              \
        FW_UNROLL for (int i = 0; i < (int)(sizeof words / 4); i++) {       \
            words[i] = __shfl_xor_sync(~0U, words[i], distance * (stride)); \
        }                                                                   \
        memcpy(&other, words, sizeof(type));                                \
        (state) = type##_merge((state), other);                             \
    }

#define FW_MATH(name) name
#define FW_USE_MATH_1(name, type)
#define FW_USE_MATH_2(name, type)
/* As in PyTorch, an integer divided by zero is whatever the GPU makes of it. */
#define FW_DIVISOR(divisor) (divisor)

/* And an index out of range fails an assertion on the device. */
/* NOLINTNEXTLINE(*-reserved-identifier,cert-dcl*): the name is CUDA's own. */
extern "C" __device__ void __assertfail(const char *message, const char *file, unsigned line,
                                        const char *function, size_t character_bytes);
FW_INLINE fw_i64 fw_checked(fw_i64 index, fw_i64 extent) {
    if ((fw_u64)index >= (fw_u64)extent)
        __assertfail("an index is in range", "fusewright", 0, "kernel", 1);
    return index;
}
#define FW_CHECKED fw_checked
#define FW_MAY_SCATTER(position, length) ((fw_u64)(position) < (fw_u64)(length))
#define FW_ADD_TO(place, value)                               \
    if (at.first_row + (fw_index)at.group * FW_GAP < FW_ROWS) \
    atomicAdd((fw_u64 *)&(place), (fw_u64)(value))
/* Floats that are not negative have the order of their bits, and NaN comes last. */
#define FW_KEEP_LARGEST(place, value)                    \
    if (__float_as_uint(value) > __float_as_uint(place)) \
    atomicMax((fw_u32 *)&(place), __float_as_uint(value))

/* The byte plus `bias` is not negative. This has four times the rate of a conversion. */
FW_INLINE float fw_float_of_byte(int byte, int bias) {
    return __uint_as_float((byte & 0xff) ^ (0x4b000000 | bias)) - (0x1p23F + (float)bias);
}

FW_INLINE float fw_widen_f16(fw_stored_f16 stored) {
    float held;
    asm("cvt.f32.f16 %0, %1;" : "=f"(held) : "h"(stored));
    return held;
}

FW_INLINE fw_stored_f16 fw_narrow_f16(float held) {
    fw_stored_f16 stored;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(stored) : "f"(held));
    return stored;
}

FW_INLINE float fw_widen_bf16(fw_stored_bf16 stored) {
    return __uint_as_float((fw_u32)stored << 16);
}

/* nvcc also reads the kernels for the host, with no architecture. */
#if __CUDA_ARCH__ >= 800 || !defined(__CUDA_ARCH__)
FW_INLINE fw_stored_bf16 fw_narrow_bf16(float held) {
    fw_stored_bf16 stored;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(stored) : "f"(held));
    return stored;
}

/* The first value goes in the low half. This has four times the rate of a single conversion. */
FW_INLINE fw_u32 fw_pack_bf16(float first, float second) {
    fw_u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

FW_INLINE fw_u32 fw_pack_f16(float first, float second) {
    fw_u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

#undef fw_round_bf16
#define fw_round_bf16(x) __uint_as_float(fw_pack_bf16(0, x))

FW_INLINE float fw_max_f32(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

FW_INLINE float fw_min_f32(float a, float b) {
    float smaller;
    asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
    return smaller;
}
#else
FW_INLINE fw_stored_bf16 fw_narrow_bf16(float held) {
    fw_u32 bits = __float_as_uint(held);
    return held != held ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

FW_INLINE float fw_max_f32(float a, float b) {
    return a != a || b != b ? FW_NAN : fmaxf(a, b);
}
FW_INLINE float fw_min_f32(float a, float b) {
    return a != a || b != b ? FW_NAN : fminf(a, b);
}
#endif

FW_INLINE double fw_max_f64(double a, double b) {
    return a != a || b != b ? FW_NAN : fmax(a, b);
}
FW_INLINE double fw_min_f64(double a, double b) {
    return a != a || b != b ? FW_NAN : fmin(a, b);
}

/* A reciprocal and one correction: exact when the quotient is, and otherwise correctly rounded in
 * all but about one case in a million. Unlike `/` it has no branch, and equal divisors share work.
 */
FW_INLINE float fw_divide_f32(float a, float b) {
    float scale = fabsf(b) < 0x1p-100F ? 0x1p40F : fabsf(b) > 0x1p100F ? 0x1p-40F : 1;
    float top = a * scale, bottom = b * scale, reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(bottom));
    float first = top * reciprocal, second = fmaf(fmaf(-bottom, first, top), reciprocal, first);
    /* The correction of a zero loses its sign, and that of an infinity is NaN. */
    return fabsf(second) > 0 ? second : first;
}
#define fw_divide_f64(a, b) ((a) / (b))

#define fw_fma_f32 fmaf
#define fw_fma_f64 fma
#define fw_rsqrt_f32 rsqrtf
#define fw_rsqrt_f64 rsqrt
#define fw_exp_f32 expf
#define fw_exp_f64 exp

/* It flushes subnormals. */
FW_INLINE float fw_power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/* exp(x) for a term of a sum whose largest term is 1. The approximation's relative error grows
 * with -x, but more slowly than the term shrinks. */
FW_INLINE float fw_decay_f32(float x) {
    return fw_power_of_two(x * 1.442695041F);
}
#define fw_decay_f64 exp

/* Squaring reaches the subnormals, which the instruction would flush. */
FW_INLINE float fw_quick_exp(float x) {
    const float root = fw_power_of_two(x * 0.7213475204F);
    return root * root;
}

FW_INLINE float fw_quick_share(float a, float sum) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(sum));
    return a * reciprocal;
}

/* a / (1 + exp(x)). The quarters keep the reciprocal from being flushed before exp(x) overflows. */
FW_INLINE float fw_quick_sigmoid(float a, float x) {
    const float quarter = fw_power_of_two(fmaf(x, 1.442695041F, -2));
    return a * fw_quick_share(0.25F, quarter + 0.25F);
}

/* The same for any divisor that is not tiny. */
FW_INLINE float fw_quick_ratio(float a, float b) {
    return a * fw_quick_share(0.25F, 0.25F * b);
}

/* tanh(log(1 + e)) is a ratio of polynomials in e, and 1 to any precision past x = 20. */
FW_INLINE float fw_quick_mish_factor(float x) {
    const float power = fw_quick_exp(x), top = power * (power + 2);
    return x > 20 ? 1 : fw_quick_share(top, top + 2);
}

/* The normal distribution at x. The terms are those of a polynomial in |x| that is fitted to the
 * tail's logarithm, and falls without bound. */
FW_INLINE float fw_distribution_by(float x, const float *terms, int count) {
    float sum = terms[0];
    FW_UNROLL for (int i = 1; i < count; i++) {
        sum = fmaf(sum, fabsf(x), terms[i]);
    }
    const float tail = fw_power_of_two(sum);
    return x < 0 ? tail : 1 - tail;
}

/* It is within 2^-23. */
FW_INLINE float fw_quick_distribution(float x) {
    const float terms[] = {-9.96915725e-7F, 1.74144173e-5F, -8.47486621e-5F,
                           -3.68324598e-4F, 7.33952794e-3F, -0.0526635947F,
                           -0.459162575F,   -1.15110918F,   -1};
    return fw_distribution_by(x, terms, sizeof terms / sizeof *terms);
}

FW_INLINE float fw_quick_gelu(float x) {
    return x * fw_quick_distribution(x);
}

FW_INLINE float fw_quick_gelu_slope(float x) {
    return fmaf(x * 0.398942280F, fw_power_of_two(x * x * -0.721347520F), fw_quick_distribution(x));
}

/* The distribution is within 2^-17, and down to -4.5 within 2^-9 of itself. */
FW_INLINE float fw_rough_gelu(float x) {
    const float terms[] = {-3.72650854e-4F, 6.47019457e-3F, -0.0507749757F,
                           -0.460477042F,   -1.1508565F,    -1};
    return x * fw_distribution_by(x, terms, sizeof terms / sizeof *terms);
}

/* The tanh form's factor on x, written as a sigmoid. */
FW_INLINE float fw_tanh_distribution(float x) {
    return fw_quick_share(1, 1 + fw_power_of_two(x * fmaf(x * x, -0.102943240F, -2.30220820F)));
}

FW_INLINE float fw_quick_tanh_gelu(float x) {
    return x * fw_tanh_distribution(x);
}

FW_INLINE float fw_quick_tanh_gelu_slope(float x) {
    const float share = fw_tanh_distribution(x);
    return fmaf(x * fmaf(-share, share, share), fmaf(x * x, 0.214064449F, 1.59576912F), share);
}

/* The steps of sqrtf for zero or a number of ordinary size, without its branch for the others. */
FW_INLINE float fw_draw_root(float x) {
    float reciprocal;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
    float first = x * reciprocal;
    return x == 0 ? x : fmaf(fmaf(-first, first, x), 0.5F * reciprocal, first);
}
#define FW_DRAW_ROOT fw_draw_root
#define FW_DRAW_SINE __sinf
#define FW_DRAW_COSINE __cosf

FW_INLINE double fw_sine_or_cosine_pi(double half_turns, int takes_cosine) {
    double sine, cosine;
    sincospi(half_turns, &sine, &cosine);
    return takes_cosine ? cosine : sine;
}
