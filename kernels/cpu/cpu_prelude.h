/* What generated hooks may count on, on a CPU. All of it is free of branches, so that the loops
 * round the hooks vectorise. Kernels are built without contraction, so a multiply and an add are
 * fused only where the source says fma. */
#include <math.h>

#define FW_INLINE static inline __attribute__((always_inline))
#define FW_UNROLL _Pragma("GCC unroll 16")
#define FW_ROLLED _Pragma("GCC unroll 1")
/* No vector of a tile straddles two cache lines. */
#define FW_FIELD _Alignas(64)
#define FW_INFINITY INFINITY
#define FW_NAN NAN

#include "types.h"

/* Weights that are mapped from a file may lie at any address. */
#define FW_MISALIGNED(name) \
    typedef fw_stored_##name __attribute__((aligned(1))) fw_misaligned_##name;
FW_MISALIGNED(i16)
FW_MISALIGNED(i32)
FW_MISALIGNED(i64)
FW_MISALIGNED(f16)
FW_MISALIGNED(bf16)
FW_MISALIGNED(f32)
FW_MISALIGNED(f64)

typedef fw_i64 fw_index, fw_signed_index;
typedef fw_u64 fw_unsigned_index;
#define FW_NO_POSITION FW_HIGHEST_i64
#define FW_DESCENDING(index) (index)

#include "cpu_math.h"
#include "place.h"

#define FW_FAULT(kind) __atomic_store_n(a->fault, kind, __ATOMIC_RELAXED)
#define FW_DIVISOR(divisor) ((divisor) ? (divisor) : (FW_FAULT(FW_DIVIDED_BY_ZERO), 1))
#define fw_float_of_byte(byte, bias) ((float)(byte))
#define FW_CHECKED(index, extent) \
    ((fw_u64)(index) < (fw_u64)(extent) ? (index) : (FW_FAULT(FW_INDEXED_OUTSIDE), 0))
/* An index that failed its check has become 0, where it must not overwrite the caller's data. */
#define FW_ADD_TO(place, value) ((place) += (value))
#define FW_KEEP_LARGEST(place, value) ((place) = fw_max_f32(place, value))
#define FW_MAY_SCATTER(position, length) \
    ((fw_u64)(position) < (fw_u64)(length) && !__atomic_load_n(a->fault, __ATOMIC_RELAXED))

FW_INLINE float fw_widen_bf16(fw_stored_bf16 stored) {
    return fw_float_of((fw_u32)stored << 16);
}

FW_INLINE fw_stored_bf16 fw_narrow_bf16(float held) {
    fw_u32 bits = fw_bits_of(held), rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (fw_stored_bf16)(held != held ? 0x7fc0 : rounded);
}

FW_INLINE float fw_widen_f16(fw_stored_f16 stored) {
    fw_u32 magnitude = stored & 0x7fffU, shifted = magnitude << 13;
    fw_u32 normal = shifted + (magnitude >= 0x7c00 ? 224U << 23 : 112U << 23);
    fw_u32 subnormal = fw_bits_of((float)(int)magnitude * 0x1p-24F);
    return fw_float_of((magnitude < 0x400 ? subnormal : normal) | (stored & 0x8000U) << 16);
}

FW_INLINE fw_stored_f16 fw_narrow_f16(float held) {
    fw_u32 bits = fw_bits_of(held), magnitude = bits & 0x7fffffff;
    /* Adding a half rounds at 2^-24, the spacing of subnormal halves. */
    fw_u32 subnormal = fw_bits_of(fw_float_of(magnitude) + 0.5F) - fw_bits_of(0.5F);
    fw_u32 normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    fw_u32 finite = magnitude < 113U << 23 ? subnormal : normal;
    fw_u32 special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
    return (fw_stored_f16)((magnitude >= 143U << 23 ? special : finite) | (bits >> 16 & 0x8000));
}

#define FW_EXTREMES(type)                                         \
    FW_INLINE fw_##type fw_max_##type(fw_##type a, fw_##type b) { \
        fw_##type larger = a > b ? a : b;                         \
        return a != a ? a : larger;                               \
    }                                                             \
    FW_INLINE fw_##type fw_min_##type(fw_##type a, fw_##type b) { \
        fw_##type smaller = a < b ? a : b;                        \
        return a != a ? a : smaller;                              \
    }
FW_EXTREMES(f32)
FW_EXTREMES(f64)

#define fw_divide_f32(a, b) ((a) / (b))
#define fw_divide_f64(a, b) ((a) / (b))
#define fw_rsqrt_f32(x) (1 / sqrtf(x))
#define fw_rsqrt_f64(x) (1 / sqrt(x))
#define fw_exp_f64 FW_MATH(exp)
#define fw_decay_f64 fw_exp_f64
#define fw_quick_ratio fw_divide_f32
#define FW_GELUS_ERF(x) FW_MATH(erff)((x)*0.707106781F)
#define FW_GELUS_TANH(x) FW_MATH(tanhf)(((x) + (x) * (x) * (x)*0.044715F) * 0.797884561F)
#define fw_quick_gelu(x) ((x)*0.5F * (FW_GELUS_ERF(x) + 1))
#define fw_rough_gelu fw_quick_gelu
#define fw_quick_tanh_gelu(x) ((x)*0.5F * (FW_GELUS_TANH(x) + 1))
#define fw_quick_gelu_slope(x) \
    ((FW_GELUS_ERF(x) + 1) * 0.5F + (x) * (fw_exp_f32((x) * (x) * -0.5F) * 0.398942280F))
#define fw_quick_tanh_gelu_slope(x)                                                         \
    ((FW_GELUS_TANH(x) + 1) * 0.5F + (x)*0.5F * (1 - FW_GELUS_TANH(x) * FW_GELUS_TANH(x)) * \
                                         (((x) * (x)*0.134145F + 1) * 0.797884561F))
#define fw_quick_mish_factor(x)                           \
    ((x) > 20 ? 1                                         \
              : fw_quick_exp(x) * (fw_quick_exp(x) + 2) / \
                    (fw_quick_exp(x) * (fw_quick_exp(x) + 2) + 2))
#define fw_quick_share fw_divide_f32
#define fw_quick_sigmoid(a, x) ((a) / (fw_power_of_two((x)*1.442695041F) + 1))

FW_INLINE double fw_sine_or_cosine_pi(double half_turns, int takes_cosine) {
    return sin(3.14159265358979323846 * (half_turns + 0.5 * takes_cosine));
}
