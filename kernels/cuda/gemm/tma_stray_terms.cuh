/* A grouped convolution multiplies other groups' channels by zeros, and a transposed one its
 * weights by the zeros round its input. Neither has those terms, so a sum that is NaN is made again
 * without them. That ends at the first NaN of its own, and so is quick where many values are NaN.
 */

typedef FW_EXPAND(fw_stored_, FW_FACTOR, ) factor;
#define widen_factor FW_EXPAND(fw_widen_, FW_FACTOR, )

/* Of the terms in the steps from `first` up to `end`. */
FW_INLINE float sum_own_terms(const fw_arguments *a, fw_u32 phase, fw_u32 row, fw_u32 column,
                              int first, int end) {
    const fw_u32 group = column / FW_GROUP_OUTPUTS, terms = count_taps(phase) * FW_GROUP_INPUTS;
    float sum = 0;
    FW_ROLLED for (fw_u32 term = 0; term < terms && sum == sum; term++) {
        const fw_u32 channel = group * FW_GROUP_INPUTS + term % FW_GROUP_INPUTS;
        const fw_u32 place = term / FW_GROUP_INPUTS, within = channel % FW_TAP_CHANNELS;
        const tap own = tap_of(phase, place);
        const int step = (int)(place * FW_TAP_STEPS + within / TILE_K);
        const float weight = widen_factor(
            FW_WEIGHTS[column * FW_WEIGHT_STRIDE + own.number * FW_TAP_CHANNELS + within]);
        fw_u32 window = row;
        fw_i64 offset = channel;
        bool is_inside = true;
#define FIND_INPUT(axis, windows, size, stride, padding, dilation, phases, extent, input_stride) \
    {                                                                                            \
        const int at =                                                                           \
            (int)(window % (windows) * (stride)) + own.offsets[axis] - (padding) / (phases);     \
        is_inside &= (fw_u32)at < (extent);                                                      \
        offset += at * (input_stride);                                                           \
        window /= (windows);                                                                     \
    }
        FW_WINDOWS(FIND_INPUT)
        if (step >= first && step < end && (is_inside || !FW_IS_TRANSPOSED))
            sum = fmaf(is_inside ? widen_factor(FW_INPUT[offset + window * FW_SAMPLE_STRIDE]) : 0,
                       weight, sum);
    }
    return sum;
}

FW_INLINE void drop_stray_terms(const fw_arguments *a, job own, int first, int end, float *sums) {
    const int top = own.row + THREAD / WARP * 16 + THREAD % WARP / 4;
    float probes[2] = {};
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        probes[i / 2 % 2] += sums[i];
    }
    /* Rows past the last may hold anything. */
    if (__builtin_expect((probes[0] == probes[0] || top >= FW_M) &&
                             (probes[1] == probes[1] || top + 8 >= FW_M),
                         1))
        return;
    FW_ROLLED for (int e = 0; e < ACCUMULATORS; e++) {
        const int row = top + e / 2 % 2 * 8,
                  column = own.column + e / 4 * 8 + THREAD % 4 * 2 + e % 2;
        const float again = row < FW_M && column < FW_OUTPUTS
                                ? sum_own_terms(a, PHASE_OF(own), row, column, first, end)
                                : 0;
        FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
            sums[i] = i == e && sums[i] != sums[i] ? again : sums[i];
        }
    }
}
