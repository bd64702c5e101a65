/* Attention on Hopper, and the two passes of its gradient. The design follows FlashAttention-3.
 *
 * Each of FW_GROUPS warpgroups owns 64 rows of the scores, and keeps their operands and their sums
 * on chip. A loader streams the operands of the columns through a ring of stages, a block of
 * FW_TILE_N columns at a time. Rows are queries and columns are keys, but in the pass for the keys'
 * gradient. So no two warpgroups add to the same sum, and every run gives the same bits. */
#include "attention_loads.cuh"

#if FW_PASS == FORWARD
#include "attention_forward.cuh"
#else
#include "attention_backward.cuh"
#endif

FW_INLINE void take_items(const fw_arguments *a, ring at, int group) {
    item own = first_item(a);
    FW_ROLLED for (int buffer = 0, is_first = 1; is_item(a, own); is_first = 0) {
        const item next = next_item(a, own);
        attend(a, own, await_own_tiles(a, at, group, own, next, buffer, is_first), &at);
        own = next;
        buffer ^= FW_OWN_BUFFERS - 1;
    }
}

extern "C" __global__ void __cluster_dims__(FW_SPLITS, 1, 1)
    __launch_bounds__(FW_THREADS, FW_RESIDENT_BLOCKS) FW_KERNEL(KERNEL_PARAMETERS) {
    extern __shared__ __attribute__((aligned(SWIZZLE_ATOM))) char shared[];
    const ring first = {shared, (fw_u32)__cvta_generic_to_shared(shared), 0, 0};
    if (THREAD < FW_STAGES) {
        const ring at = {first.start, first.address, threadIdx.x, 0};
        barrier_init(full_barrier(at), IS_SPLIT ? WARPGROUP : 1);
        barrier_init(empty_barrier(at), FW_GROUPS * WARPGROUP);
    }
    publish_barriers(FW_SPLITS);
    const int group = __shfl_sync(~0U, THREAD / WARPGROUP, 0, WARP);
    if (group == FW_GROUPS) {
        if (FW_GROUPS > 1)
            asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FW_LOADERS_REGISTERS));
        if (IS_SPLIT || __shfl_sync(~0U, THREAD % WARPGROUP, 0, WARP) == 0)
            stream_items(&arguments, TENSOR_MAPS, first);
    } else {
        if (FW_GROUPS > 1)
            asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(FW_REGISTERS));
        await_previous_kernel();
        take_items(&arguments, first, group);
    }
}
