/* A GPU's part of routine.h. */
#include "routine.h"

#define FW_EACH_CHAIN for (int c = 0; c < 1; c++)
#define FW_THREAD threadIdx.x
#define FW_LANE (threadIdx.x % FW_LANES)
#define FW_WARP_LANES (FW_LANES < WARP ? FW_LANES : WARP)
#define FW_FROM_LANE(value, lane) \
    (FW_LANES > 1 ? __shfl_sync(~0U, value, lane, FW_WARP_LANES) : (value))

/* Keeps an array from being loaded ahead of a loop, into registers that are not there. */
FW_INLINE const void *FW_AFRESH(const void *address) {
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}

#if FW_IS_NEAR
#define FW_UNROLL_DIMENSIONS FW_UNROLL
#else
#define FW_UNROLL_DIMENSIONS
#endif
#if FW_VALUES_ARE_NEAR
#define FW_UNROLL_VALUES FW_UNROLL
#else
#define FW_UNROLL_VALUES
#endif

/* Of the warp's chains. One with more lanes than a warp has the same mask in all of them. */
FW_INLINE int fw_any(const int *mask) {
    return __any_sync(~0U, mask[0]);
}

/* A chain with more lanes than a warp has a block to itself. Every thread takes the same steps. */
__shared__ double fw_warp_totals[FW_BLOCK / WARP];

/* `merged` combines `own` and `other`. It commutes, so all the lanes end with the same bits. */
#define FW_MERGE_WARP(type, place, merged)                                          \
    FW_EACH_CHAIN {                                                                 \
        type own = place;                                                           \
        FW_UNROLL for (int distance = 1; distance < FW_WARP_LANES; distance *= 2) { \
            const type other = __shfl_xor_sync(~0U, own, distance);                 \
            own = merged;                                                           \
        }                                                                           \
        place = own;                                                                \
    }

#define FW_MERGE_LANES(count, type, place, merged)                             \
    FW_EACH_ROW(FW_LANES > 1 ? (count) : 0) {                                  \
        FW_MERGE_WARP(type, place, merged)                                     \
        if (FW_LANES > WARP)                                                   \
            FW_EACH_CHAIN {                                                    \
                type *const totals = (type *)fw_warp_totals;                   \
                if (threadIdx.x % WARP == 0)                                   \
                    totals[threadIdx.x / WARP] = place;                        \
                __syncthreads();                                               \
                type own = totals[0];                                          \
                FW_UNROLL for (int warp = 1; warp < FW_LANES / WARP; warp++) { \
                    const type other = totals[warp];                           \
                    own = merged;                                              \
                }                                                              \
                __syncthreads();                                               \
                place = own;                                                   \
            }                                                                  \
    }

#if FW_HAS_TEAM
#include "team.cuh"
#else
#define FW_MEET()
#define FW_SUM_OF_EARLIER_LANES(value) 0
#endif
