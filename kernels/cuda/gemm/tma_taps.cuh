/* The TMA GEMM as a convolution. A row of the left operand is a window, and FW_TAP_STEPS steps of K
 * in a row take the channels of one tap. TMA walks from window to window, and puts zeros for the
 * padding. FW_WINDOWS lists the axes of space, from the innermost on. Each band of groups has
 * FW_TAP_CHANNELS channels, and counts as a matrix. */

#if FW_SPACE == 1
#define TAP_OPERANDS "3d", "%3, %4, %7", "%8"
#elif FW_SPACE == 2
#define TAP_OPERANDS "4d", "%3, %4, %5, %7", "%8, %9"
#else
#define TAP_OPERANDS "5d", "%3, %4, %5, %6, %7", "%8, %9, %10"
#endif
#define TAP_COPY(rank, corner, offsets, multicast, blocks)                                         \
    "cp.async.bulk.tensor." rank                                                                   \
    ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" multicast " [%0], [%1, {" corner \
    "}], [%2], {" offsets "}" blocks ";"
#define COPY_TAP(...)                                                                          \
    asm volatile(TAP_COPY(__VA_ARGS__)::"r"(to), "l"(map), "r"(barrier), "r"(channel),         \
                 "r"(starts[0]), "r"(starts[1]), "r"(starts[2]), "r"(window), "h"(offsets[0]), \
                 "h"(offsets[1]), "h"(offsets[2]), "h"(blocks)                                 \
                 : "memory")

/* As multicast_box, but that a single bit in `blocks` stands for this block. */
FW_INLINE void load_tap(fw_u32 to, const fw_encoded_map *map, corner at, fw_u32 barrier,
                        unsigned short blocks) {
    fw_u32 window = at.outer, tap = (fw_u32)at.inner / (FW_TAP_STEPS * TILE_K);
    const int channel = at.matrix * FW_TAP_CHANNELS + at.inner % (FW_TAP_STEPS * TILE_K);
    int starts[3] = {};
    unsigned short offsets[3] = {};
#define TAKE_AXIS(axis, windows, size, stride, padding, dilation, ...) \
    starts[axis] = (int)(window % (windows)) * (stride) - (padding);   \
    offsets[axis] = (unsigned short)(tap % (size) * (dilation));       \
    window /= (windows);                                               \
    tap /= (size);
    FW_WINDOWS(TAKE_AXIS)
    if (blocks > 1)
        COPY_TAP(TAP_OPERANDS, ".multicast::cluster", ", %11");
    else
        COPY_TAP(TAP_OPERANDS, "", "");
}

/* The weights have a matrix for each tap. */
FW_INLINE corner among_taps(corner at) {
    return {at.inner % (FW_TAP_STEPS * TILE_K), at.outer, at.inner / (FW_TAP_STEPS * TILE_K)};
}
