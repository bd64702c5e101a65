/* Each block leaves the distance of its share of the elements. */
#define FW_INLINE static __device__ __forceinline__
#include "distance.h"

extern "C" __global__ void fw_distances(const fw_compared in) {
    __shared__ fw_distance sums[FW_DISTANCE_THREADS];
    fw_distance own = {0, 0, 0, 0, 0, 0};
    for (long long at = blockIdx.x * FW_DISTANCE_THREADS + threadIdx.x; at < in.count;
         at += FW_DISTANCE_BLOCKS * FW_DISTANCE_THREADS)
        fw_add_distance(&own, &in, at);
    sums[threadIdx.x] = own;
    for (unsigned half = FW_DISTANCE_THREADS / 2; half; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half)
            fw_merge_distance(&sums[threadIdx.x], &sums[threadIdx.x + half]);
    }
    if (threadIdx.x == 0)
        in.partials[blockIdx.x] = sums[0];
}
