/* A CPU's part of routine.h. */
#include "routine.h"

#define FW_EACH_CHAIN _Pragma("omp simd") for (int c = 0; c < FW_TILE_CHAINS; c++)
#define FW_PITCH FW_TILE_CHAINS
#define FW_THREAD 0
#define FW_LANE 0
#define FW_AFRESH(address) (address)
#define FW_MERGE_LANES(count, type, place, merged)
#define FW_FROM_LANE(value, lane) (value)
#define FW_UNROLL_DIMENSIONS

#if FW_ASKS_HOST
#define fw_log_density(a, scratch, point, result) (a)->evaluate((a)->host, 0, point, result)
#define fw_constrain(a, scratch, point, result) (a)->evaluate((a)->host, 1, point, result)
#define fw_gradient(a, scratch, point, result) (a)->evaluate((a)->host, 2, point, result)
#endif
