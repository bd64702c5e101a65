/* A CPU's part of routine.h. */
#include "routine.h"

#define FW_EACH_CHAIN _Pragma("omp simd") for (int c = 0; c < FW_TILE_CHAINS; c++)
#define FW_THREAD 0
#define FW_LANE 0
#define FW_MEET()
#define FW_SUM_OF_EARLIER_LANES(value) 0
#define FW_AFRESH(address) (address)
#define FW_MERGE_LANES(count, type, place, merged)
#define FW_FROM_LANE(value, lane) (value)
#define FW_UNROLL_DIMENSIONS
#define FW_UNROLL_VALUES

FW_INLINE int fw_any(const int *mask) {
    int any = 0;
#pragma omp simd reduction(| : any)
    for (int c = 0; c < FW_TILE_CHAINS; c++)
        any |= mask[c];
    return any;
}

#if FW_ASKS_HOST
#define ASK(a, output, point, result) (a)->evaluate((a)->host, output, point, result)
#define fw_log_density(a, scratch, point, result) ASK(a, FW_LOG_DENSITY, point, result)
#define fw_constrain(a, scratch, point, result) ASK(a, FW_CONSTRAINED_POINT, point, result)
#define fw_gradient(a, scratch, point, result) ASK(a, FW_GRADIENT, point, result)
#define fw_density_and_gradient(a, scratch, point, density, gradient) \
    (ASK(a, FW_GRADIENT, point, gradient), ASK(a, FW_LOG_DENSITY, point, density))
#endif
