/* A convolution's products on tensor cores, at float32's accuracy (convolution.cuh).
 *
 * A product's 16 rows are a pair of positions from each of a warp's eight tasks, and its 8 columns
 * are two channels from each lane. The cores take TF32, so a float is split into a high part and a
 * low one, and all their products but low by low are added. Half precision needs no split. The
 * cores round each sum towards zero; so the small products go first, and after FW_LONGEST_RUN taps
 * the sum moves to an ordinary float. */

#define IS_SPLIT (FW_OPERAND_BYTES == 4)
#define HALF (FW_POSITIONS / 2)
#define TF32_BITS 0xffffe000U
/* Adding to -0 changes nothing, so the compiler drops the first addition. */
#define EMPTY_SUM (FW_EVERY_PHASE_HAS_TAPS ? -0.0F : 0)

typedef struct turn_operands {
    weight_vector weights[FW_LONGEST_RUN][FW_FETCHES];
    float inputs[FW_LONGEST_RUN][2];
} turn_operands;

#define BITS(x) "r"(__float_as_uint(x))

/* The cores ignore the low bits of this. An infinity is left to the low part, and so meets a
 * weight's high part alone: the low one may be 0, or have the other sign. */
FW_INLINE float high_of(float input) {
#if IS_SPLIT && __CUDA_ARCH__ >= 860
    float bounded;
    asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(bounded) : "f"(input), "f"(FW_FINITE_f32));
    return bounded;
#else
    return IS_SPLIT && fabsf(input) == FW_INFINITY ? copysignf(1, input) : input;
#endif
}

FW_INLINE float low_of(float input) {
    return input - __uint_as_float(__float_as_uint(high_of(input)) & TF32_BITS);
}

FW_INLINE void add_small(float *sums, const float *inputs, weight_vector weight) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : BITS(low_of(inputs[0])), BITS(low_of(inputs[1])), BITS(high_of(inputs[0])),
          BITS(high_of(inputs[1])), BITS(weight.lanes[0]),
          BITS(weight.lanes[FW_WEIGHT_VECTOR - 1]));
}

FW_INLINE void add_large(float *sums, const float *inputs, weight_vector weight) {
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : BITS(high_of(inputs[0])), BITS(high_of(inputs[1])), BITS(weight.lanes[0]));
}

/* Each product waits for the last in its run, so the runs for several channels take turns. */
FW_INLINE void add_runs(const turn_operands *held, int taps, int r, float *sums) {
    float runs[FW_FETCHES][4] = {{0}};
    FW_UNROLL for (int tap = 0; tap < FW_LONGEST_RUN; tap++) {
        FW_UNROLL for (int v = 0; v < FW_FETCHES; v++) {
            if (IS_SPLIT && tap < taps)
                add_small(runs[v], held->inputs[tap], held->weights[tap][v]);
        }
    }
    FW_UNROLL for (int tap = 0; tap < FW_LONGEST_RUN; tap++) {
        FW_UNROLL for (int v = 0; v < FW_FETCHES; v++) {
            if (tap < taps)
                add_large(runs[v], held->inputs[tap], held->weights[tap][v]);
        }
    }
    FW_UNROLL for (int i = 0; i < 4 * FW_FETCHES; i++) {
        sums[(i / 4 * 2 + i % 2) * FW_POSITIONS + i % 4 / 2 * HALF + r] += runs[i / 4][i % 4];
    }
}

#define FETCH(place, tap)                                                     \
    FW_UNROLL for (int v = 0; v < FW_FETCHES; v++) {                          \
        held.weights[place][v] = at->weights[(tap)*FW_TAP_STRIDE + v * WARP]; \
    }
#define PAIR(place, first, second) \
    held.inputs[place][0] = first; \
    held.inputs[place][1] = second;
#define ADD(r, taps) add_runs(&held, taps, r, sums);

/* An infinite weight is left to the low part too. Its high part is its sign, for an infinite input
 * to meet. */
FW_INLINE weight_vector split(float weight) {
    const fw_u32 bits = __float_as_uint(weight);
    float high = __uint_as_float((bits + (fabsf(weight) < 0x1p127F ? 0x1000 : 0)) & TF32_BITS);
    high = fabsf(weight) < FW_INFINITY ? high : copysignf(1, weight);
    weight_vector parts;
    parts.lanes[FW_WEIGHT_VECTOR - 1] = weight - high;
    parts.lanes[0] = IS_SPLIT ? high : weight;
    return parts;
}

enum { staged_at_once = 16 / FW_FETCHES };

/* Returns where a thread's weights start. Thread 4 n + k holds column n's for input channel k. */
FW_INLINE const weight_vector *stage_weights(const fw_arguments *a, fw_index channel_pass, int lane,
                                             weight_vector *staged, int *has_odd) {
    const int column = (int)(threadIdx.x % WARP / FW_LANES);
    const operand *own =
        FW_WEIGHTS +
        weight_offset(first_channel_of(tile_of(channel_pass, column / 2)) + column % 2, 0);
    staged += threadIdx.x % WARP;
#pragma unroll staged_at_once
    for (fw_u32 term = threadIdx.x / WARP; term < FW_INPUT_TURNS * TAPS; term += FW_BLOCK / WARP) {
        const int input = (int)(term / TAPS) * FW_LANES + lane;
        const operand *weights =
            own + tap_offset(term % TAPS) + (fw_i64)input * FW_WEIGHT_INPUT_STRIDE;
        FW_UNROLL for (int v = 0; v < FW_FETCHES; v++) {
            const operand *weight = weights + (fw_i64)2 * v * FW_WEIGHT_OUTPUT_STRIDE;
            const float value = FW_WIDEN(load_or_zero(weight, input < FW_GROUP_INPUTS));
            staged[term * FW_TAP_STRIDE + v * WARP] = split(value);
            *has_odd |= !is_finite(value);
        }
    }
    return staged;
}
