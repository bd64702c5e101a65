/* The row-network skeleton on a GPU. A cluster, which may be one block, takes one tile. */

/* The workspace may hold anything, so a block says that it is done with a word that nothing else
 * would write at that address. The word is cleared once seen. */
FW_INLINE fw_u64 done_word(const fw_u64 *flag) {
    return 0x9e3779b97f4a7c15ULL ^ (fw_u64)flag;
}

/* True in the last block, once all the others are done. They wait for nothing, so none can hang. */
FW_INLINE bool closes(const fw_arguments *a) {
    const int apart = FW_RECORD_BYTES / sizeof(fw_u64);
    fw_u64 *flags = (fw_u64 *)a->partials, *own = flags + (fw_u64)blockIdx.x * apart;
    if (blockIdx.x + 1 < gridDim.x) {
        if (threadIdx.x == 0)
            asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(own), "l"(done_word(own))
                         : "memory");
        return false;
    }
    for (fw_u64 *flag = flags + threadIdx.x * apart; flag < own; flag += FW_BLOCK * apart) {
        for (fw_u64 seen = 0; seen != done_word(flag);)
            asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
        *flag = 0;
    }
    __syncthreads();
    return true;
}

#if FW_TRADES
#define IN_CLUSTERS __cluster_dims__(FW_CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(FW_BLOCK, FW_BLOCKS_AT_ONCE)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    extern __shared__ four_floats shared[];
    char *chip = (char *)shared;
    fw_i64 number = blockIdx.x / FW_CLUSTER;
    FW_PARTS(RUN_OWN_PART)
#ifdef SUMS_TILES
#define SUM_OWN_TILE(part, samples, size) sum_own_tile(a, tile_at(chip, blockIdx.x, samples, size));
    FW_PARTS(SUM_OWN_TILE)
#endif
    if (FW_CLOSES && closes(a)) {
        FW_CLOSING_PARTS(RUN_WHOLE_PART)
    }
}
