/* Where the implicit-GEMM skeleton's tiles, steps and operands lie (implicit_gemm.cuh). */
#include "ring.cuh"

#define TILE_CHANNELS 64
/* One product is 8 input channels deep, in two quads. */
#define QUAD 4
#define GROUPS (FW_STEP_CHANNELS / (2 * QUAD))
#define QUAD_BYTES 16
#define TAP_BYTES (2 * TILE_CHANNELS * QUAD_BYTES)
#define ROW_BYTES (axis_of(WIDE).taps * GROUPS * FW_PARTS * TAP_BYTES)
#define CHUNKS ((FW_INPUTS + FW_STEP_CHANNELS - 1) / FW_STEP_CHANNELS)
#define WEIGHT_ROWS (axis_of(DEEP).taps * CHUNKS * axis_of(HIGH).taps)
#define CHANNEL_TILES ((FW_OUTPUTS + TILE_CHANNELS - 1) / TILE_CHANNELS)
#define PART_BYTES (2 * GROUPS * FW_SLOTS * QUAD_BYTES)

typedef FW_VECTOR_OF(f32, QUAD) quad;

enum { DEEP, HIGH, WIDE };

/* Output q * up + r and tap k meet at input q * down + (r + shift + k * step) / up, if that is
 * whole. A tile has `box` values of q. Its patch has `inputs` inputs, `gap` apart, which are dealt
 * to `planes` in turn so that each tap reads neighbours. Taps `period` apart have one residue r. */
typedef struct patch_axis {
    int taps, up, down, shift, step, period;
    int box, tiles, lowest, inputs, gap, planes;
    int input_extent, output_extent;
    fw_signed_index input_stride, weight_stride;
} patch_axis;

FW_INLINE patch_axis axis_of(int axis) {
    const patch_axis deep = FW_AXIS_0, high = FW_AXIS_1, wide = FW_AXIS_2;
    return axis == DEEP ? deep : axis == HIGH ? high : wide;
}

FW_INLINE int residue_of(int axis, int tap) {
    const patch_axis along = axis_of(axis);
    const int residue = -(along.shift + tap * along.step) % along.up;
    return residue < 0 ? residue + along.up : residue;
}

FW_INLINE int offset_of_tap(int axis, int tap) {
    const patch_axis along = axis_of(axis);
    return (residue_of(axis, tap) + along.shift + tap * along.step) / along.up;
}

/* Past the last tap if the residue has none. */
FW_INLINE int first_tap(int axis, int residue) {
    const patch_axis along = axis_of(axis);
    int first = along.taps;
    FW_UNROLL for (int tap = 0; tap < along.period; tap++) {
        first = residue_of(axis, tap) == residue ? tap : first;
    }
    return along.up > 1 ? first : 0;
}

/* The slot of a patch's input. */
FW_INLINE int slot_of(fw_u32 high, fw_u32 wide) {
    const fw_u32 down = axis_of(HIGH).planes, across = axis_of(WIDE).planes;
    return (int)((high % down * across + wide % across) * FW_PLANE + high / down * FW_PITCH +
                 wide / across);
}

typedef struct tile_place {
    fw_index sample;
    int channel_tile, first[3], residues[2];
} tile_place;

FW_INLINE tile_place tile_of(fw_index item, int turn) {
    tile_place at = {0, (int)(item % CHANNEL_TILES), {0, 0, 0}, {0, 0}};
    at.sample = item / CHANNEL_TILES;
    FW_UNROLL for (int axis = WIDE; axis >= DEEP; axis--) {
        at.first[axis] = (int)(at.sample % axis_of(axis).tiles) * axis_of(axis).box;
        at.sample /= axis_of(axis).tiles;
    }
    at.residues[DEEP] = turn / axis_of(HIGH).up;
    at.residues[HIGH] = turn % axis_of(HIGH).up;
    return at;
}

/* One block takes all the residues of an item, since they differ in their work. */
#define EACH_TILE                                                                  \
    FW_ROLLED for (fw_index item = blockIdx.x; item < FW_ITEMS; item += gridDim.x) \
        FW_ROLLED for (int turn = 0; turn < axis_of(DEEP).up * axis_of(HIGH).up; turn++)

/* A chunk of input channels at one tap in depth, and one or all of the residue's rows of taps. */
typedef struct step_place {
    int deep, high, chunk;
} step_place;

#define EACH_STEP(own, step)                                                              \
    FW_ROLLED for ((step).deep = first_tap(DEEP, (own).residues[DEEP]);                   \
                   (step).deep < axis_of(DEEP).taps; (step).deep += axis_of(DEEP).period) \
        FW_ROLLED for ((step).chunk = 0; (step).chunk < CHUNKS; (step).chunk++)           \
            FW_ROLLED for ((step).high = first_tap(HIGH, (own).residues[HIGH]);           \
                           (step).high < axis_of(HIGH).taps;                              \
                           (step).high += FW_STEP_ROWS * axis_of(HIGH).period)

FW_INLINE int rows_of(step_place step) {
    const patch_axis high = axis_of(HIGH);
    if (FW_STEP_ROWS == 1 || high.taps % high.period == 0)
        return FW_STEP_ROWS;
    return (high.taps - step.high + high.period - 1) / high.period;
}

/* Among a channel tile's packed weights. */
FW_INLINE int weight_row(step_place step, int row) {
    return (step.deep * CHUNKS + step.chunk) * axis_of(HIGH).taps + step.high +
           row * axis_of(HIGH).period;
}

/* Shared memory has the weights if they stay, the stages, a tile's sums, and the barriers. */
#define SUMS_OFFSET (FW_KEPT_WEIGHT_BYTES + FW_STAGES * FW_STAGE_BYTES)
enum { SUMS_READY = 2 * FW_STAGES, SUMS_TAKEN, WEIGHTS_KEPT };

FW_INLINE fw_u32 barrier_at(ring at, fw_u32 number) {
    return at.address + SUMS_OFFSET + TILE_CHANNELS * FW_SUMS_PITCH * 4 + 8 * number;
}

FW_INLINE fw_u32 full_barrier(ring at) {
    return barrier_at(at, at.stage);
}

FW_INLINE fw_u32 empty_barrier(ring at) {
    return barrier_at(at, FW_STAGES + at.stage);
}

/* The patch comes first, and then any weights. */
FW_INLINE fw_u32 stage_offset(ring at) {
    return FW_KEPT_WEIGHT_BYTES + at.stage * FW_STAGE_BYTES;
}

/* After the packed weights, each block says whether it has packed one that is not finite. */
FW_INLINE int *odd_weight_flags(const fw_arguments *a) {
    return (int *)(a->partials + (fw_i64)CHANNEL_TILES * WEIGHT_ROWS * ROW_BYTES);
}
