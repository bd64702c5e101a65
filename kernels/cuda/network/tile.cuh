/* What the threads of a row network's tile do together, within a block and across a cluster. */
#include "network.h"

/* A layer reads and writes columns in runs of this many. */
#define RUN 16

typedef FW_VECTOR_OF(f32, 2) two_floats;
typedef FW_VECTOR_OF(f32, 4) four_floats;

/* For the sums of a split depth, the states of a row that several warps share, or a wide layer's
 * inputs. */
__shared__ __align__(128) four_floats traded[FW_BLOCK * (1 + FW_IS_WIDE)];

#define MERGE_LANES(at_phase, number, type)                                \
    if (phase == (at_phase)) {                                             \
        type *state = tile->state##number, *all = (type *)traded;          \
        FW_BUTTERFLY(type, *state, FW_LANES < WARP ? FW_LANES : WARP, 1)   \
        if (FW_LANES > WARP) {                                             \
            __syncthreads();                                               \
            if (threadIdx.x % WARP == 0)                                   \
                all[threadIdx.x / WARP] = *state;                          \
            __syncthreads();                                               \
            all += threadIdx.x / FW_LANES * (FW_LANES / WARP);             \
            *state = all[0];                                               \
            FW_UNROLL for (int warp = 1; warp < FW_LANES / WARP; warp++) { \
                *state = type##_merge(*state, all[warp]);                  \
            }                                                              \
        }                                                                  \
    }

/* Zeroes what a layer will read past the end of its left operand. */
FW_INLINE void clear_padding(batch_tile own, slot left) {
    const int column = left.width + (int)(threadIdx.x % RUN);
    for (int row = (int)(threadIdx.x / RUN); left.width % RUN && row < own.count;
         row += FW_BLOCK / RUN)
        if (column / RUN == left.width / RUN)
            row_in(own, left, row)[column] = 0;
}
#define CLEAR_PADDING(...) clear_padding(own, __VA_ARGS__);

#if FW_TRADES
#include "barriers.cuh"

/* For each layer, a barrier that counts the bytes of its result as they arrive. */
__shared__ fw_u64 arrivals[FW_SUBLAYERS];

FW_INLINE fw_u32 barrier_of(int sublayer) {
    return (fw_u32)__cvta_generic_to_shared(arrivals + sublayer);
}

/* A block may send once all have set up their barriers. */
#define FW_JOIN_CLUSTER                                                                    \
    if (threadIdx.x < FW_SUBLAYERS)                                                        \
        barrier_init(barrier_of((int)threadIdx.x), 1);                                     \
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" :: \
                     : "memory");
#define FW_MEET_CLUSTER asm volatile("barrier.cluster.wait;" ::: "memory");
#define FW_AWAIT_LAYER(number) barrier_wait(barrier_of(number), 0);

FW_INLINE void expect(int sublayer, int bytes) {
    if (threadIdx.x == 0)
        barrier_expect(barrier_of(sublayer), bytes);
}

FW_INLINE void send(int sublayer, float *place, int block, two_floats pair) {
    send_to_block(block, (fw_u32)__cvta_generic_to_shared(place), barrier_of(sublayer),
                  pair.lanes[0], pair.lanes[1]);
}
#else
#define FW_JOIN_CLUSTER
#define FW_MEET_CLUSTER
#define FW_AWAIT_LAYER(number)

FW_INLINE void expect(int sublayer, int bytes) {}

FW_INLINE void send(int sublayer, float *place, int block, two_floats pair) {
    *(two_floats *)place = pair;
}
#endif
