/* The TMA GEMM as a convolution. A row of the left operand is a window, and FW_TAP_STEPS steps of K
 * in a row take the channels of one tap. TMA walks from window to window, and puts zeros for the
 * padding. FW_WINDOWS lists the axes of space, from the innermost on. Each band of groups has
 * FW_TAP_CHANNELS channels, and counts as a matrix.
 *
 * So does each phase of a strided transposed convolution: the outputs that have one remainder by
 * the stride. Its window lies over an input with gaps, and it takes only the taps that miss those.
 *
 * With FW_SQUARE_ROWS of 4, TMA walks from square to square of windows, once for each corner.
 *
 * With FW_WINDOWS_ARE_TERMS it is the gradient of the weights. The windows are then the right
 * operand's K, and each box of its columns has some channels of one tap.
 */

#define HAS_PHASES (FW_IS_BATCHED && !FW_WINDOWS_ARE_TERMS)
#define PHASE_OF(at) (HAS_PHASES ? (fw_u32)(at).matrix : 0)

/* Along one axis, a phase's taps are every so many from the first. */
typedef struct phase_taps {
    fw_u32 residue, first, count;
} phase_taps;

FW_INLINE phase_taps take_residue(fw_u32 *phase, fw_u32 size, fw_u32 padding, fw_u32 phases) {
    const fw_u32 residue = *phase % phases, first = (padding + phases - residue) % phases;
    *phase /= phases;
    return {residue, first, size % phases ? (size - first + phases - 1) / phases : size / phases};
}

FW_INLINE int count_taps(fw_u32 phase) {
#define TIMES_TAPS(axis, windows, size, stride, padding, dilation, phases, ...) \
    count *= take_residue(&phase, size, padding, phases).count;
    fw_u32 count = 1;
    FW_WINDOWS(TIMES_TAPS)
    return (int)count;
}

typedef struct tap {
    int number;                /* among the weights' */
    unsigned short offsets[3]; /* from a window's corner */
} tap;

FW_INLINE tap tap_of(fw_u32 phase, fw_u32 place) {
    tap found = {};
    int inner_taps = 1;
#define FIND_TAP(axis, windows, size, stride, padding, dilation, phases, ...)                     \
    {                                                                                             \
        const phase_taps along = take_residue(&phase, size, padding, phases);                     \
        const fw_u32 k = along.first + place % along.count * (phases);                            \
        found.offsets[axis] =                                                                     \
            (unsigned short)((along.residue + k * (dilation) - (padding) % (phases)) / (phases)); \
        found.number += (int)k * inner_taps;                                                      \
        inner_taps *= (size);                                                                     \
        place /= along.count;                                                                     \
    }
    FW_WINDOWS(FIND_TAP)
    return found;
}

FW_INLINE int steps_of(const fw_arguments *a, job own) {
    return FW_WINDOWS_ARE_TERMS ? K_STEPS : count_taps(PHASE_OF(own)) * FW_TAP_STEPS;
}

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
#define COPY_TAP(...)                                                                              \
    asm volatile(TAP_COPY(__VA_ARGS__)::"r"(to), "l"(map), "r"(barrier), "r"(channel),             \
                 "r"(starts[0]), "r"(starts[1]), "r"(starts[2]), "r"(window), "h"(own.offsets[0]), \
                 "h"(own.offsets[1]), "h"(own.offsets[2]), "h"(blocks)                             \
                 : "memory")

/* As multicast_box, but that a single bit in `blocks` stands for this block. */
FW_INLINE void load_tap(fw_u32 to, const fw_encoded_map *map, corner at, fw_u32 barrier,
                        unsigned short blocks) {
    fw_u32 window = (fw_u32)(at.outer + (FW_WINDOWS_ARE_TERMS ? at.matrix : 0)) / FW_SQUARE_ROWS;
    const tap first = tap_of(PHASE_OF(at), (fw_u32)at.inner / (FW_TAP_STEPS * TILE_K));
    const int channel =
        (FW_BAND ? at.matrix * FW_TAP_CHANNELS : 0) + at.inner % (FW_TAP_STEPS * TILE_K);
    int starts[3] = {};
#define TAKE_AXIS(axis, windows, size, stride, padding, dilation, phases, ...)           \
    starts[axis] = (int)(window % (windows)) * (stride) * (FW_SQUARE_ROWS > 1 ? 2 : 1) - \
                   (padding) / (phases);                                                 \
    window /= (windows);
    FW_WINDOWS(TAKE_AXIS)
    FW_UNROLL for (int r = 0; r < FW_SQUARE_ROWS; r++, to += LEFT_BYTES / FW_SQUARE_ROWS) {
#define MOVE_IN_SQUARE(axis, windows, size, stride, ...) \
    own.offsets[axis] += (r >> (axis)&1) * (stride);
        tap own = first;
        FW_WINDOWS(MOVE_IN_SQUARE)
        if (blocks > 1)
            COPY_TAP(TAP_OPERANDS, ".multicast::cluster", ", %11");
        else
            COPY_TAP(TAP_OPERANDS, "", "");
    }
}

/* The weights have a matrix for each tap. */
FW_INLINE corner among_taps(corner at) {
    const int place = at.inner / (FW_TAP_STEPS * TILE_K);
    if (FW_WINDOWS_ARE_TERMS)
        return at;
    return {at.inner % (FW_TAP_STEPS * TILE_K), at.outer,
            HAS_PHASES ? tap_of(at.matrix, place).number : place};
}
