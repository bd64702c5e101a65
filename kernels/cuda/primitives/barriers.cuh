/* Hopper's barriers in shared memory, and for clusters. Addresses are in shared memory's space. */

FW_INLINE void barrier_init(fw_u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

FW_INLINE void barrier_wait(fw_u32 barrier, fw_u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
}

FW_INLINE void barrier_expect(fw_u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

FW_INLINE void barrier_arrive(fw_u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* At the barrier of that address in block `rank` of the cluster. */
FW_INLINE void barrier_arrive_in(fw_u32 barrier, fw_u32 rank) {
    asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1; "
                 "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(barrier),
                 "r"(rank)
                 : "memory");
}

FW_INLINE void cluster_sync(void) {
    asm volatile(
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::
            : "memory");
}

/* Makes newly initialised barriers known to the block, or to a cluster of so many. Unlike
 * cluster_sync, it orders no other memory between blocks. */
FW_INLINE void publish_barriers(int blocks) {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (blocks > 1)
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/* Where block `rank` of the cluster has what this one has at that address. */
FW_INLINE fw_u32 address_in_block(fw_u32 address, fw_u32 rank) {
    fw_u32 theirs;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(address), "r"(rank));
    return theirs;
}

/* Stores values at an address in block `rank`, whose barrier counts their bytes. */
#define SEND_TO_BLOCK(type, operands, ...)                                          \
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type \
                 " [%0], " operands ", [%1];" ::"r"(address_in_block(place, rank)), \
                 "r"(address_in_block(barrier, rank)), __VA_ARGS__                  \
                 : "memory")

FW_INLINE void send_to_block(fw_u32 rank, fw_u32 place, fw_u32 barrier, double a) {
    SEND_TO_BLOCK("f64", "%2", "d"(a));
}

FW_INLINE void send_to_block(fw_u32 rank, fw_u32 place, fw_u32 barrier, float a) {
    SEND_TO_BLOCK("f32", "%2", "f"(a));
}

FW_INLINE void send_to_block(fw_u32 rank, fw_u32 place, fw_u32 barrier, float a, float b) {
    SEND_TO_BLOCK("v2.f32", "{%2, %3}", "f"(a), "f"(b));
}

FW_INLINE void send_to_block(fw_u32 rank, fw_u32 place, fw_u32 barrier, float a, float b, float c,
                             float d) {
    SEND_TO_BLOCK("v4.f32", "{%2, %3, %4, %5}", "f"(a), "f"(b), "f"(c), "f"(d));
}
