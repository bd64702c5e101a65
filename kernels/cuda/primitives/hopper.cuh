/* Hopper's bulk copies and warpgroup products. Addresses are in shared memory's space. */
#include "barriers.cuh"

FW_INLINE void bulk_copy(fw_u32 to, const char *from, int bytes, fw_u32 barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier)
        : "memory");
}

/* To the same place, and the same barrier, in each block that has a bit in `blocks`. */
FW_INLINE void bulk_multicast(fw_u32 to, const char *from, int bytes, fw_u32 barrier,
                              unsigned short blocks) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], %2, [%3], %4;" ::"r"(to),
        "l"(from), "r"(bytes), "r"(barrier), "h"(blocks)
        : "memory");
}

FW_INLINE float round_to_tf32(float value) {
    fw_u32 bits;
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

/* Lets the tensor cores and the copy engine see what this thread wrote to shared memory. */
FW_INLINE void publish_to_tensor_cores(void) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Of blocks of 8 rows by 16 bytes, unswizzled, with these distances between blocks. */
FW_INLINE fw_u64 matrix_descriptor(fw_u32 address, int along_depth, int along_rows) {
    return (address & 0x3ffff) >> 4 | (fw_u64)(along_depth >> 4) << 16 |
           (fw_u64)(along_rows >> 4) << 32;
}

#define SUMS_8(i)                                                                 \
    "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
        "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define SUMS_64 \
    SUMS_8(0), SUMS_8(8), SUMS_8(16), SUMS_8(24), SUMS_8(32), SUMS_8(40), SUMS_8(48), SUMS_8(56)

/* These name the sums, so that the compiler moves no use of them in between. */
FW_INLINE void products_begin(float *sums) {
    asm volatile("wgmma.fence.sync.aligned;" : SUMS_64::"memory");
}

FW_INLINE void products_end(float *sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                 : SUMS_64::"memory");
}

/* The halves of products_end. `ready` is computed before the wait, while the products run. */
FW_INLINE void products_commit(void) {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

FW_INLINE void products_wait(float *sums, int ready) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS_64 : "r"(ready) : "memory");
}

/* 64 rows by 128 columns by 16 deep. Sum 4 j + 2 i + e of thread t in its warp is row t / 4 + 8 i
 * of the warp's 16, and column 8 j + 2 (t % 4) + e. */
#define PRODUCT_OF(type)                                                               \
    "{ .reg .pred adds; setp.ne.b32 adds, %66, 0; "                                    \
    "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {"                  \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"   \
    "}, %64, %65, adds, 1, 1, 0, 0; }"

FW_INLINE void add_half_product(float *sums, fw_u64 left, fw_u64 right, int adds) {
    asm volatile(PRODUCT_OF("f16") : SUMS_64 : "l"(left), "l"(right), "r"(adds));
}

FW_INLINE void add_bfloat16_product(float *sums, fw_u64 left, fw_u64 right, int adds) {
    asm volatile(PRODUCT_OF("bf16") : SUMS_64 : "l"(left), "l"(right), "r"(adds));
}
