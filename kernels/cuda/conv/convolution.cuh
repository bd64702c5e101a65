/* The convolution skeleton on a GPU (conv_tasks.h).
 *
 * A thread is a task, and holds FW_POSITIONS by FW_TILE_CHANNELS sums in registers. Neighbouring
 * threads take neighbours along the last axis and read the input through the L1 cache; the block
 * keeps its weights in shared memory. Where a level reduces more channels than a thread holds,
 * FW_LANES threads of one warp share each position. On tensor cores, four always do. */

#define TASKS_IN_A_WARP (WARP / FW_LANES)
#define TASKS_IN_A_BLOCK (FW_BLOCK / FW_LANES)
#define LANE_STRIDE (FW_ON_TENSOR_CORES ? 1 : TASKS_IN_A_WARP)
#define INPUTS_IN_A_TURN (FW_ON_TENSOR_CORES ? FW_LANES : 1)
#define TAPS (FW_TAPS_DEEP * FW_TAPS_HIGH * FW_TAPS_WIDE)

#define EACH_CHANNEL FW_UNROLL for (int c = 0; c < FW_TILE_COLUMNS; c++)
#define EACH_POSITION FW_UNROLL for (int r = 0; r < FW_TILE_ROWS; r++)
#define IS_FIRST_CHANNEL (c == 0)
#define MERGE_ACROSS_LANES(type, state) FW_BUTTERFLY(type, state, FW_LANES, LANE_STRIDE)

#define STORE_CHANNEL(type, address, value, is_vector)                     \
    if (!(is_vector)) {                                                    \
        *(address) = fw_narrow_##type(*(value));                           \
    } else if (c % FW_STORE_VECTOR == 0) {                                 \
        typedef FW_VECTOR_OF(type, FW_STORE_VECTOR) vector;                \
        vector stored;                                                     \
        FW_UNROLL for (int i = 0; i < FW_STORE_VECTOR; i++) {              \
            stored.lanes[i] = fw_narrow_##type((value)[i * FW_TILE_ROWS]); \
        }                                                                  \
        *(vector *)(address) = stored;                                     \
    }

#define VECTOR_OF(type, count) FW_VECTOR_OF(type, count)
typedef VECTOR_OF(FW_SUM_TYPE, FW_WEIGHT_VECTOR) weight_vector;

/* Written out, since `?:` would be a branch round each load. */
FW_INLINE operand load_or_zero(const operand *address, int is_inside) {
    operand value;
#define LOAD_OR_ZERO(bits, constraint)                                                        \
    asm("{ .reg .pred p; setp.ne.s32 p, %2, 0; mov.b" #bits " %0, 0; @p ld.global.nc.b" #bits \
        " %0, [%1]; }"                                                                        \
        : "=&" constraint(value)                                                              \
        : "l"(address), "r"(is_inside))
#if FW_OPERAND_BYTES == 2
    LOAD_OR_ZERO(16, "h");
#elif FW_OPERAND_BYTES == 4
    LOAD_OR_ZERO(32, "f");
#else
    LOAD_OR_ZERO(64, "d");
#endif
    return value;
}

typedef struct cursor {
    corner first;         /* the input that a turn counts from */
    const operand *input; /* there, in the current channel */
    const weight_vector *weights;
    int has_channel; /* the last turn on tensor cores may lack one for this thread */
} cursor;

/* `checks` has a bit for each axis along which the input may lie outside. */
FW_INLINE scalar input_at(const cursor *at, corner moved, int checks) {
    fw_signed_index offset = 0;
    int is_inside = at->has_channel;
    FW_UNROLL for (int axis = 0; axis < 3; axis++) {
        offset += moved.at[axis] * taps_along(axis).input_stride;
        if (checks >> axis & 1)
            is_inside &= fw_inside(at->first.at[axis] + moved.at[axis], taps_along(axis).extent);
    }
    return FW_WIDEN(checks || FW_GROUP_INPUTS % INPUTS_IN_A_TURN != 0
                        ? load_or_zero(at->input + offset, is_inside)
                        : __ldg(at->input + offset));
}

/* What the generated turns are made of (src/skeletons/conv/direct_gpu.h). */
#define LOAD(name, deep, high, wide, checks) \
    const scalar name = input_at(at, corner{{deep, high, wide}}, checks);
FW_INLINE fw_index tile_of(fw_index channel_pass, int lane) {
    return lesser((fw_signed_index)channel_pass * FW_LANES + lane, FW_TILES - 1);
}

/* Each gives the rest of a turn's steps, and stage_weights. */
#if FW_ON_TENSOR_CORES
#include "tensor_products.cuh"
#else
#include "plain_products.cuh"
#endif

FW_INLINE int own_input(void) {
    return (int)(threadIdx.x % INPUTS_IN_A_TURN);
}

enum { unrolled_inputs = FW_UNROLLED_INPUTS };

#define DEFINE_CASE(number)                                                                   \
    FW_INLINE void add_case##number(cursor *at, scalar *sums) {                               \
        turn_operands held;                                                                   \
        _Pragma("unroll unrolled_inputs") for (int turn = 0; turn < FW_INPUT_TURNS; turn++) { \
            at->has_channel = FW_GROUP_INPUTS % INPUTS_IN_A_TURN == 0 ||                      \
                              turn * INPUTS_IN_A_TURN + own_input() < FW_GROUP_INPUTS;        \
            FW_TURN_##number;                                                                 \
            at->input += (fw_i64)INPUTS_IN_A_TURN * FW_CHANNEL_STRIDE;                        \
            at->weights += TAPS * FW_TAP_STRIDE;                                              \
        }                                                                                     \
    }
FW_CASES(DEFINE_CASE)

FW_INLINE void convolve(const worker *self, corner origin, scalar *sums) {
    FW_UNROLL for (int i = 0; i < FW_TILE_CHANNELS * FW_POSITIONS; i++) {
        sums[i] = EMPTY_SUM;
    }
    /* Hidden from the compiler, which would hold every weight in a register from tile to tile. */
    int nothing = 0;
    asm volatile("" : "+r"(nothing));
    FW_ROLLED for (int first = 0; first < TAPS; first += FW_UNROLLED_TAPS) {
        cursor at = {origin, self->input + (fw_i64)own_input() * FW_CHANNEL_STRIDE,
                     (const weight_vector *)self->weights + nothing + first * FW_TAP_STRIDE, 1};
        int own_case = 0, all_meet = 1;
        FW_UNROLL for (int axis = 0, below = TAPS; axis < 3; axis++) {
            const tap_axis along = taps_along(axis);
            below /= along.taps;
            const int phase = phase_of(along, origin.at[axis]), tap = first / below % along.taps;
            at.first.at[axis] = first_input(along, origin.at[axis]) +
                                (along.is_unrolled ? 0 : input_offset(along, phase, tap));
            at.input += at.first.at[axis] * along.input_stride;
            all_meet &= along.is_unrolled || meets(along, phase, tap);
            own_case = own_case * along.cases + phase / (along.up / along.cases);
        }
        /* A warp's threads agree on these. Told so, the compiler leaves out the code for
         * divergence. */
        if (FW_LANES > 1 && taps_along(0).up * taps_along(1).up * taps_along(2).up > 1) {
            all_meet = TAPS == FW_UNROLLED_TAPS || __all_sync(~0U, all_meet);
            own_case = taps_along(0).cases * taps_along(1).cases * taps_along(2).cases > 1
                           ? __shfl_sync(~0U, own_case, 0, WARP)
                           : 0;
        }
        if (!all_meet)
            continue;
#define RUN_CASE(number)             \
    case number:                     \
        add_case##number(&at, sums); \
        break;
        switch (own_case) {
            FW_CASES(RUN_CASE)
        default:
            __builtin_unreachable();
        }
    }
}

FW_INLINE void drop_padding(const fw_arguments *a, const worker *self, corner origin,
                            scalar *sums) {
    if (__builtin_expect(self->has_odd_weight, 0))
        REPLACE_NANS(sums, FW_TILE_CHANNELS * FW_POSITIONS, resum(a, self, origin, e))
}

extern "C" __global__ void __launch_bounds__(FW_BLOCK, FW_RESIDENT_BLOCKS)
    FW_KERNEL(fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    /* The passes over one part of the input run together, so that they share it in the L2 cache. */
    const fw_index block = (fw_index)blockIdx.y * gridDim.x + blockIdx.x,
                   channel_pass = block % FW_PASSES;
    extern __shared__ weight_vector staged[];
    const int lane = (int)(threadIdx.x % WARP / LANE_STRIDE % FW_LANES);
    const fw_index tile = tile_of(channel_pass, lane), first_channel = first_channel_of(tile);
    worker self = {0, first_channel};
    self.weights = stage_weights(a, channel_pass, lane, staged, &self.has_odd_weight);
    self.has_odd_weight = __syncthreads_or(FW_IS_TRANSPOSED && self.has_odd_weight);

    if (FW_LANES > FW_TILES && lane >= FW_TILES)
        self.repeated = FW_TILE_CHANNELS;
    else if (FW_GROUP_TILES * FW_TILE_CHANNELS > FW_GROUP_OUTPUTS)
        self.repeated =
            (int)(tile % FW_GROUP_TILES * FW_TILE_CHANNELS - first_channel % FW_GROUP_OUTPUTS);
    const fw_index own = FW_ON_TENSOR_CORES
                             ? threadIdx.x / FW_LANES
                             : threadIdx.x / WARP * TASKS_IN_A_WARP + threadIdx.x % TASKS_IN_A_WARP;
    fw_index first = block / FW_PASSES * TASKS_IN_A_BLOCK;
    do {
        run_task(a, &self, first + own < FW_TASKS ? first + own : FW_TASKS - 1);
        first += gridDim.x * TASKS_IN_A_BLOCK;
    } while (FW_PERSISTS && first < FW_TASKS);
}
