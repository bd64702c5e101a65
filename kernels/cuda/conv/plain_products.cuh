/* A convolution's products as plain multiply-adds (convolution.cuh). */

#define EMPTY_SUM 0

typedef struct turn_operands {
    weight_vector weights[FW_FETCHES];
} turn_operands;

#define FETCH(tap)                                                         \
    FW_UNROLL for (int v = 0; v < FW_FETCHES; v++) {                       \
        held.weights[v] = at->weights[(tap)*FW_TAP_STRIDE + v * FW_LANES]; \
    }
#define ADD(r, input)                                                                             \
    FW_UNROLL for (int c = 0; c < FW_TILE_CHANNELS; c++) {                                        \
        const scalar weight = held.weights[c / FW_WEIGHT_VECTOR].lanes[c % FW_WEIGHT_VECTOR];     \
        sums[c * FW_POSITIONS + (r)] = FW_FUSED_ADD(input, weight, sums[c * FW_POSITIONS + (r)]); \
    }

/* Returns where a lane's weights start. Neighbouring threads read along the terms, as the weights
 * usually lie. */
FW_INLINE const weight_vector *stage_weights(const fw_arguments *a, fw_index channel_pass,
                                             int own_lane, weight_vector *staged, int *has_odd) {
    const fw_u32 terms = FW_GROUP_INPUTS * TAPS;
    FW_ROLLED for (fw_u32 i = threadIdx.x; i < FW_LANES * FW_FETCHES * terms; i += FW_BLOCK) {
        const fw_u32 term = i % terms, v = i / terms % FW_FETCHES, lane = i / terms / FW_FETCHES;
        const operand *weights =
            FW_WEIGHTS + tap_offset(term % TAPS) +
            weight_offset(first_channel_of(tile_of(channel_pass, FW_LANES > 1 ? (int)lane : 0)),
                          (int)(term / TAPS));
        weight_vector loaded;
        FW_UNROLL for (int k = 0; k < FW_WEIGHT_VECTOR; k++) {
            const fw_i64 c = v * FW_WEIGHT_VECTOR + k;
            const bool is_padding =
                FW_TILE_CHANNELS % FW_WEIGHT_VECTOR != 0 && c >= FW_TILE_CHANNELS;
            loaded.lanes[k] = is_padding ? 0 : FW_WIDEN(weights[c * FW_WEIGHT_OUTPUT_STRIDE]);
            *has_odd |= !is_finite(loaded.lanes[k]);
        }
        staged[term * FW_TAP_STRIDE + v * FW_LANES + lane] = loaded;
    }
    return staged + own_lane;
}
