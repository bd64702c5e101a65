/* Floating-point arithmetic as PyTorch defines it, and the reducers with a tuple state. Included
 * once for each dtype. */

#define FW_LIBM(name) FW_TYPED(FW_LIBM_, )(name)

FW_INLINE FW_SCALAR FW_TYPED(fw_add_, )(FW_SCALAR a, FW_SCALAR b) {
    return a + b;
}
FW_INLINE FW_SCALAR FW_TYPED(fw_multiply_, )(FW_SCALAR a, FW_SCALAR b) {
    return a * b;
}

FW_INLINE FW_SCALAR FW_TYPED(fw_remainder_, )(FW_SCALAR a, FW_SCALAR b) {
    FW_SCALAR rest = FW_LIBM(fmod)(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

/* As in Python: from the exact remainder, since a / b may round up to a whole number. */
FW_INLINE FW_SCALAR FW_TYPED(fw_floor_div_, )(FW_SCALAR a, FW_SCALAR b) {
    if (b == 0)
        return a / b;
    FW_SCALAR rest = FW_LIBM(fmod)(a, b), quotient = (a - rest) / b;
    if (rest != 0 && (rest < 0) != (b < 0))
        quotient -= 1;
    if (quotient == 0)
        return FW_LIBM(copysign)((FW_SCALAR)0, a / b);
    FW_SCALAR whole = FW_LIBM(floor)(quotient);
    return quotient - whole > (FW_SCALAR)0.5 ? whole + 1 : whole;
}

#include "reducers.h"

/* The largest term, and the sum of exp(term - largest). The sum means nothing unless the largest is
 * finite, but stays finite while that is -inf, so that a later merge can scale it away. */
#define FW_STATE FW_TYPED(fw_exponentials_, )
#define FW_METHOD(name) FW_TYPED(fw_exponentials_, name)
#define FW_DECAY(x) FW_TYPED(fw_decay_, )(x)

typedef struct {
    FW_SCALAR peak, sum;
} FW_STATE;

FW_INLINE FW_SCALAR FW_METHOD(_shift)(FW_SCALAR peak) {
    return peak > -FW_TYPED(FW_FINITE_, ) ? peak : -FW_TYPED(FW_FINITE_, );
}

FW_INLINE FW_STATE FW_METHOD(_none)(void) {
    FW_STATE none = {-FW_INFINITY, 0};
    return none;
}

FW_INLINE FW_STATE FW_METHOD(_of)(const FW_SCALAR *terms, fw_chunk chunk) {
    FW_STATE state = {FW_TYPED(fw_largest_, _of)(terms, chunk), 0};
    FW_SCALAR shift = FW_METHOD(_shift)(state.peak);
    FW_FOLD(state.sum, FW_TYPED(fw_add_, ), FW_DECAY(FW_TERM(k, -FW_INFINITY) - shift));
    return state;
}

FW_INLINE FW_STATE FW_METHOD(_merge)(FW_STATE a, FW_STATE b) {
    FW_SCALAR peak = FW_TYPED(fw_max_, )(a.peak, b.peak), shift = FW_METHOD(_shift)(peak);
    FW_STATE both = {peak, a.sum * FW_DECAY(a.peak - shift) + b.sum * FW_DECAY(b.peak - shift)};
    return both;
}

FW_INLINE FW_SCALAR FW_METHOD(_log)(FW_STATE state) {
    int finite = FW_LIBM(fabs)(state.peak) < FW_INFINITY;
    return FW_MATH(FW_LIBM(log))(finite ? state.sum : 1) + state.peak;
}

FW_INLINE FW_SCALAR FW_METHOD(_peak)(FW_STATE state) {
    return state.peak;
}

/* With an infinite peak, sum(exp(x - peak)) holds inf - inf. */
FW_INLINE FW_SCALAR FW_METHOD(_sum)(FW_STATE state) {
    return state.sum + (state.peak - state.peak);
}

#undef FW_STATE
#undef FW_METHOD

/* The count, the mean, and the sum of squared deviations, merged as by Chan, Golub and LeVeque. */
#define FW_STATE FW_TYPED(fw_moments_, )
#define FW_METHOD(name) FW_TYPED(fw_moments_, name)

typedef struct {
    FW_SCALAR count, center, spread;
} FW_STATE;

FW_INLINE FW_STATE FW_METHOD(_none)(void) {
    FW_STATE none = {0, 0, 0};
    return none;
}

FW_INLINE FW_SCALAR FW_METHOD(_square)(FW_SCALAR x) {
    return x * x;
}

FW_INLINE FW_STATE FW_METHOD(_of)(const FW_SCALAR *terms, fw_chunk chunk) {
    FW_STATE state = {(FW_SCALAR)chunk.count, FW_TYPED(fw_sum_, _of)(terms, chunk), 0};
    state.center /= chunk.count > 0 ? state.count : 1;
    FW_FOLD(state.spread, FW_TYPED(fw_add_, ),
            FW_METHOD(_square)(FW_TERM(k, state.center) - state.center));
    return state;
}

FW_INLINE FW_STATE FW_METHOD(_merge)(FW_STATE a, FW_STATE b) {
    /* The larger part is the base, whichever side it is on. */
    int swap = (b.count > a.count) | ((b.count == a.count) & (b.center < a.center));
    FW_SCALAR base = swap ? b.center : a.center, gap = (swap ? a.center : b.center) - base;
    FW_SCALAR most = b.count > a.count ? b.count : a.count,
              fewest = b.count > a.count ? a.count : b.count;
    FW_SCALAR count = most + fewest, step = gap * (fewest / (count > 0 ? count : 1));
    FW_STATE both = {count, base + step, (a.spread + b.spread) + step * gap * most};
    return both;
}

FW_INLINE FW_SCALAR FW_METHOD(_center)(FW_STATE state) {
    return state.center;
}
FW_INLINE FW_SCALAR FW_METHOD(_spread)(FW_STATE state) {
    return state.spread;
}

#undef FW_STATE
#undef FW_METHOD
