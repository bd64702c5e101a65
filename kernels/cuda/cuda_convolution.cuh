/* The convolution skeleton on a GPU (chain.h).
 *
 * A thread is a task, and holds FW_POSITIONS by FW_TILE_CHANNELS sums in registers. Neighbouring
 * threads take neighbours along the last axis and read the input through the L1 cache; the block
 * keeps its weights in shared memory. Where a level reduces more channels than a thread holds,
 * FW_LANES threads of one warp share each position. */

#define WARP 32
#define TASKS_IN_A_WARP (WARP / FW_LANES)
#define TAPS (FW_TAPS_DEEP * FW_TAPS_HIGH * FW_TAPS_WIDE)
#define TERMS (FW_GROUP_INPUTS * TAPS)
#define VECTORS ((FW_TILE_CHANNELS + FW_WEIGHT_VECTOR - 1) / FW_WEIGHT_VECTOR)

#define EACH_CHANNEL FW_UNROLL for (int c = 0; c < FW_TILE_COLUMNS; c++)
#define EACH_POSITION FW_UNROLL for (int r = 0; r < FW_TILE_ROWS; r++)
#define MERGE_ACROSS_LANES(type, state) FW_BUTTERFLY(type, state, FW_LANES, TASKS_IN_A_WARP)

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

typedef struct __align__(sizeof(scalar) * FW_WEIGHT_VECTOR) {
    scalar lanes[FW_WEIGHT_VECTOR];
}
weight_vector;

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
} cursor;

/* `checks` has a bit for each axis along which the input may lie outside. */
FW_INLINE scalar input_at(const cursor *at, corner moved, int checks) {
    fw_signed_index offset = 0;
    int is_inside = 1;
    FW_UNROLL for (int axis = 0; axis < 3; axis++) {
        offset += moved.at[axis] * taps_along(axis).input_stride;
        if (checks >> axis & 1)
            is_inside &= fw_inside(at->first.at[axis] + moved.at[axis], taps_along(axis).extent);
    }
    return FW_WIDEN(checks ? load_or_zero(at->input + offset, is_inside)
                           : __ldg(at->input + offset));
}

/* What the generated turns are made of (src/skeletons/convolution_turns.h). */
#define LOAD(name, deep, high, wide, checks) \
    const scalar name = input_at(at, corner{{deep, high, wide}}, checks);
#define FETCH(tap)                                                     \
    FW_UNROLL for (int v = 0; v < VECTORS; v++) {                      \
        weights[v] = at->weights[(tap)*FW_TERM_STRIDE + v * FW_LANES]; \
    }
#define ADD(r, input)                                                                             \
    FW_UNROLL for (int c = 0; c < FW_TILE_CHANNELS; c++) {                                        \
        scalar weight = weights[c / FW_WEIGHT_VECTOR].lanes[c % FW_WEIGHT_VECTOR];                \
        sums[c * FW_POSITIONS + (r)] = FW_FUSED_ADD(input, weight, sums[c * FW_POSITIONS + (r)]); \
    }

enum { unrolled_inputs = FW_UNROLLED_INPUTS };

#define DEFINE_CASE(number)                                                                       \
    FW_INLINE void add_case##number(cursor *at, scalar *sums) {                                   \
        weight_vector weights[VECTORS];                                                           \
        _Pragma("unroll unrolled_inputs") for (int input = 0; input < FW_GROUP_INPUTS; input++) { \
            FW_TURN_##number;                                                                     \
            at->input += FW_CHANNEL_STRIDE;                                                       \
            at->weights += TAPS * FW_TERM_STRIDE;                                                 \
        }                                                                                         \
    }
FW_CASES(DEFINE_CASE)

FW_INLINE void convolve(const worker *self, corner origin, scalar *sums) {
    FW_UNROLL for (int i = 0; i < FW_TILE_CHANNELS * FW_POSITIONS; i++) {
        sums[i] = 0;
    }
    FW_ROLLED for (int first = 0; first < TAPS; first += FW_UNROLLED_TAPS) {
        cursor at = {origin, self->input,
                     (const weight_vector *)self->weights + first * FW_TERM_STRIDE};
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

FW_INLINE fw_index tile_of(fw_index pass, int lane) {
    return lesser(pass * FW_LANES + lane, FW_TILES - 1);
}

/* Neighbouring threads read along the terms, as the weights usually lie. */
FW_INLINE void stage_weights(const fw_arguments *a, fw_index pass, weight_vector *staged) {
    for (int i = threadIdx.x; i < FW_LANES * VECTORS * TERMS; i += FW_BLOCK) {
        const int term = i % TERMS, v = i / TERMS % VECTORS, lane = i / TERMS / VECTORS;
        const int tap = term % TAPS;
        const operand *weights = FW_WEIGHTS +
                                 weight_offset(first_channel_of(tile_of(pass, lane)), term / TAPS) +
                                 tap / (FW_TAPS_HIGH * FW_TAPS_WIDE) * taps_along(0).weight_stride +
                                 tap / FW_TAPS_WIDE % FW_TAPS_HIGH * taps_along(1).weight_stride +
                                 tap % FW_TAPS_WIDE * taps_along(2).weight_stride;
        weight_vector loaded;
        FW_UNROLL for (int k = 0; k < FW_WEIGHT_VECTOR; k++) {
            fw_signed_index c = lesser(v * FW_WEIGHT_VECTOR + k, FW_TILE_CHANNELS - 1);
            loaded.lanes[k] = FW_WIDEN(weights[c * FW_WEIGHT_OUTPUT_STRIDE]);
        }
        staged[term * FW_TERM_STRIDE + v * FW_LANES + lane] = loaded;
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(FW_BLOCK, FW_RESIDENT_BLOCKS)
    FW_KERNEL(fw_arguments arguments) {
    const fw_arguments *a = &arguments;
    /* The passes over one part of the input run together, so that they share it in the L2 cache. */
    const fw_index block = (fw_index)blockIdx.y * gridDim.x + blockIdx.x, pass = block % FW_PASSES;
    __shared__ weight_vector staged[TERMS * FW_TERM_STRIDE];
    stage_weights(a, pass, staged);

    const int lane = threadIdx.x % WARP / TASKS_IN_A_WARP;
    const fw_index tile = tile_of(pass, lane);
    worker self = {0, first_channel_of(tile), 0, 0, staged + lane};
    if (FW_LANES > FW_TILES && lane >= FW_TILES)
        self.repeated = FW_TILE_CHANNELS;
    else if (tile % FW_GROUP_TILES == FW_GROUP_TILES - 1)
        self.repeated = FW_GROUP_TILES * FW_TILE_CHANNELS - FW_GROUP_OUTPUTS;
    FW_ROLLED for (int round = 0; round < FW_ROUNDS; round++) {
        fw_index warp =
            (block / FW_PASSES * FW_ROUNDS + round) * (FW_BLOCK / WARP) + threadIdx.x / WARP;
        if (warp * TASKS_IN_A_WARP >= FW_TASKS)
            return;
        run_task(a, &self,
                 lesser(warp * TASKS_IN_A_WARP + threadIdx.x % TASKS_IN_A_WARP, FW_TASKS - 1));
    }
}
