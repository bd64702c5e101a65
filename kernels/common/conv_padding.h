/* A transposed convolution has no terms outside its input. The kernels multiply zeros there, which
 * makes a NaN of a weight that is not finite. Where they have seen such a weight, they sum each NaN
 * again with this. */

typedef FW_EXPAND(fw_, FW_SUM_TYPE, ) resummed;

/* Output o and tap k meet at input (o + padding - k * dilation) / stride, if that is whole. */
typedef struct transposed_axis {
    fw_signed_index taps, stride, padding, dilation, extent;
    fw_i64 input_stride, weight_stride;
} transposed_axis;

FW_INLINE int is_finite(resummed value) {
    return value - value == 0;
}

/* `place` has the output's three coordinates in space. */
FW_INLINE resummed sum_within_input(const fw_arguments *a, fw_i64 sample, fw_u32 channel,
                                    const fw_signed_index *place) {
    const transposed_axis axes[] = FW_TRANSPOSED_AXES;
    const fw_u32 taps = (fw_u32)(axes[0].taps * axes[1].taps * axes[2].taps);
    resummed sum = 0;
    /* One loop, which keeps little in registers. */
    FW_ROLLED for (fw_u32 term = 0; term < taps * FW_GROUP_INPUTS; term++) {
        const fw_u32 within = term / taps, group = channel / FW_GROUP_OUTPUTS;
        fw_i64 input = sample * FW_SAMPLE_STRIDE +
                       (fw_i64)(group * FW_GROUP_INPUTS + within) * FW_CHANNEL_STRIDE;
        fw_i64 weight = (fw_i64)group * FW_WEIGHT_GROUP_STRIDE +
                        (fw_i64)within * FW_WEIGHT_INPUT_STRIDE +
                        (fw_i64)(channel % FW_GROUP_OUTPUTS) * FW_WEIGHT_OUTPUT_STRIDE;
        fw_u32 rest = term;
        int meets = 1;
        FW_UNROLL for (int axis = 0; axis < 3; axis++) {
            const transposed_axis along = axes[axis];
            const fw_signed_index tap = (fw_signed_index)(rest % (fw_u32)along.taps);
            const fw_signed_index reach = place[axis] + along.padding - tap * along.dilation;
            meets &= reach % along.stride == 0 && fw_inside(reach / along.stride, along.extent);
            input += reach / along.stride * along.input_stride;
            weight += tap * along.weight_stride;
            rest /= (fw_u32)along.taps;
        }
        if (meets)
            sum += FW_EXPAND(fw_widen_, FW_OPERAND_TYPE, )(FW_INPUT[input]) *
                   FW_EXPAND(fw_widen_, FW_OPERAND_TYPE, )(FW_WEIGHTS[weight]);
    }
    return sum;
}

/* For sums in registers, which a rolled loop cannot index. `resum` gives the sum numbered `e`. */
#define REPLACE_NANS(sums, count, resum)                                      \
    FW_ROLLED for (int e = 0; e < (count); e++) {                             \
        const resummed again = (resum);                                       \
        FW_UNROLL for (int i = 0; i < (count); i++) {                         \
            (sums)[i] = i == e && (sums)[i] != (sums)[i] ? again : (sums)[i]; \
        }                                                                     \
    }
