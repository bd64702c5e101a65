/* Small integer helpers. */
#ifndef FW_BASE_INTEGER_H
#define FW_BASE_INTEGER_H

#include <stdint.h>

static inline int64_t fw_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}
static inline int64_t fw_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t fw_clamp(int64_t value, int64_t low, int64_t high) {
    return fw_max(low, fw_min(value, high));
}

/* The divisor is positive. */
static inline int64_t fw_floor_divide(int64_t a, int64_t b) {
    return a / b - (a % b < 0);
}
static inline int64_t fw_ceil_divide(int64_t a, int64_t b) {
    return -fw_floor_divide(-a, b);
}

static inline int64_t fw_gcd(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a < 0 ? -a : a;
}

static inline int64_t fw_power_of_two_at_least(int64_t value) {
    int64_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

#endif
