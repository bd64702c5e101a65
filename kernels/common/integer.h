/* Integer arithmetic as PyTorch defines it, included once for each dtype. Overflow wraps. */

#define FW_BITS ((fw_u64)(8 * sizeof(FW_SCALAR)))
#define FW_IS_SIGNED ((FW_SCALAR)-1 < 0)

FW_INLINE FW_SCALAR FW_TYPED(fw_add_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)((fw_u64)a + (fw_u64)b);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_multiply_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)((fw_u64)a * (fw_u64)b);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_max_, )(FW_SCALAR a, FW_SCALAR b) {
    return a > b ? a : b;
}
FW_INLINE FW_SCALAR FW_TYPED(fw_min_, )(FW_SCALAR a, FW_SCALAR b) {
    return a < b ? a : b;
}

/* The lowest value divided by -1 would trap. */
FW_INLINE FW_SCALAR FW_TYPED(fw_quotient_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)(FW_IS_SIGNED && b == (FW_SCALAR)-1 ? 0 - (fw_u64)a : (fw_u64)(a / b));
}

FW_INLINE FW_SCALAR FW_TYPED(fw_fmod_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)(FW_IS_SIGNED && b == (FW_SCALAR)-1 ? 0 : a % b);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_floor_div_, )(FW_SCALAR a, FW_SCALAR b) {
    int rounded_up = FW_TYPED(fw_fmod_, )(a, b) != 0 && (a < 0) != (b < 0);
    return (FW_SCALAR)(FW_TYPED(fw_quotient_, )(a, b) - rounded_up);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_remainder_, )(FW_SCALAR a, FW_SCALAR b) {
    FW_SCALAR rest = FW_TYPED(fw_fmod_, )(a, b);
    return (FW_SCALAR)(rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_shift_left_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)((fw_u64)b < FW_BITS ? (fw_u64)a << b : 0);
}

FW_INLINE FW_SCALAR FW_TYPED(fw_shift_right_, )(FW_SCALAR a, FW_SCALAR b) {
    return (FW_SCALAR)((fw_u64)b < FW_BITS ? a >> b : -(a < 0));
}

FW_INLINE FW_SCALAR FW_TYPED(fw_power_, )(FW_SCALAR base, FW_SCALAR exponent) {
    if (exponent < 0)
        return (FW_SCALAR)(base == (FW_SCALAR)-1 && (exponent & 1)
                               ? -1
                               : base == 1 || base == (FW_SCALAR)-1);
    FW_SCALAR power = 1;
    for (; exponent; exponent /= 2) {
        if (exponent & 1)
            power = FW_TYPED(fw_multiply_, )(power, base);
        base = FW_TYPED(fw_multiply_, )(base, base);
    }
    return power;
}

#include "reducers.h"
