/* Hopper's tensor memory accelerator (TMA), which copies a box of a matrix into shared memory. It
 * fills what lies past the matrix's edges with zeros. */
#include "hopper.cuh"

/* The box's corner: along a line of the matrix, across its lines, and among the matrices. */
typedef struct corner {
    int inner, outer, matrix;
} corner;

FW_INLINE void prefetch_map(const fw_encoded_map *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Into the L2 cache. That is safe even while another kernel still writes the matrix. */
FW_INLINE void prefetch_box(const fw_encoded_map *map, corner at) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                 "r"(at.inner), "r"(at.outer), "r"(at.matrix)
                 : "memory");
}

FW_INLINE void load_box(fw_u32 to, const fw_encoded_map *map, corner at, fw_u32 barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(barrier)
                 : "memory");
}

/* To the same place, and the same barrier, in each block that has a bit in `blocks`. */
FW_INLINE void multicast_box(fw_u32 to, const fw_encoded_map *map, corner at, fw_u32 barrier,
                             unsigned short blocks) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
                 "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(barrier), "h"(blocks)
                 : "memory");
}

/* The same where the matrices lie along two axes. */
typedef struct stacked_corner {
    int inner, outer, matrix, stack;
} stacked_corner;

FW_INLINE void prefetch_stacked_box(const fw_encoded_map *map, stacked_corner at) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(at.stack)
                 : "memory");
}

FW_INLINE void load_stacked_box(fw_u32 to, const fw_encoded_map *map, stacked_corner at,
                                fw_u32 barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(map), "r"(at.inner), "r"(at.outer), "r"(at.matrix), "r"(at.stack), "r"(barrier)
                 : "memory");
}

/* True in one thread of a whole warp. The compiler then keeps a copy's operands in uniform
 * registers, as the instruction wants them. */
FW_INLINE bool is_elected(void) {
    int elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}
