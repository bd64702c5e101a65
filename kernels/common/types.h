/* The dtypes: how a kernel holds each, and how memory stores it. */
#ifndef FW_TYPES_H
#define FW_TYPES_H

typedef unsigned int fw_u32;
typedef unsigned long long fw_u64;

#define FW_PLAIN_TYPE(name, type)                 \
    typedef type fw_##name;                       \
    typedef type fw_stored_##name;                \
    FW_INLINE type fw_widen_##name(type stored) { \
        return stored;                            \
    }                                             \
    FW_INLINE type fw_narrow_##name(type held) {  \
        return held;                              \
    }

FW_PLAIN_TYPE(bool, unsigned char)
FW_PLAIN_TYPE(u8, unsigned char)
FW_PLAIN_TYPE(i8, signed char)
FW_PLAIN_TYPE(i16, short)
FW_PLAIN_TYPE(i32, int)
FW_PLAIN_TYPE(i64, long long)
FW_PLAIN_TYPE(f32, float)
FW_PLAIN_TYPE(f64, double)

/* A half is held as a float that is already rounded. Each prelude converts. */
typedef float fw_f16, fw_bf16;
typedef unsigned short fw_stored_f16, fw_stored_bf16;
#define fw_round_f16(x) fw_widen_f16(fw_narrow_f16(x))
#define fw_round_bf16(x) fw_widen_bf16(fw_narrow_bf16(x))

#define FW_LOWEST_bool 0
#define FW_HIGHEST_bool 1
#define FW_LOWEST_u8 0
#define FW_HIGHEST_u8 255
#define FW_LOWEST_i8 (-128)
#define FW_HIGHEST_i8 127
#define FW_LOWEST_i16 (-32768)
#define FW_HIGHEST_i16 32767
#define FW_LOWEST_i32 (-FW_HIGHEST_i32 - 1)
#define FW_HIGHEST_i32 2147483647
#define FW_LOWEST_i64 (-FW_HIGHEST_i64 - 1)
#define FW_HIGHEST_i64 9223372036854775807LL
#define FW_LOWEST_f32 (-FW_INFINITY)
#define FW_HIGHEST_f32 FW_INFINITY
#define FW_LOWEST_f64 (-FW_INFINITY)
#define FW_HIGHEST_f64 FW_INFINITY

#define FW_FINITE_f32 0x1.fffffep127F
#define FW_FINITE_f64 0x1.fffffffffffffp1023

#define FW_LIBM_f32(name) name##f
#define FW_LIBM_f64(name) name

/* floating.h and integer.h are included once for each dtype, with FW_T as its name. There,
 * FW_TYPED(fw_max_, ) is fw_max_f32 and FW_TYPED(fw_sum_, _merge) is fw_sum_f32_merge. */
#define FW_PASTE(before, type, after) before##type##after
#define FW_EXPAND(before, type, after) FW_PASTE(before, type, after)
#define FW_TYPED(before, after) FW_EXPAND(before, FW_T, after)
#define FW_SCALAR FW_TYPED(fw_, )

#endif
