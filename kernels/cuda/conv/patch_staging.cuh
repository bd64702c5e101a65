/* Brings the implicit-GEMM skeleton's operands to where the tensor cores read them
 * (implicit_gemm.cuh). */

#define STAGING_WARPGROUPS 2
#define PATCH_INPUTS (axis_of(HIGH).inputs * axis_of(WIDE).inputs)

/* An infinity is left to the low part, and so meets the other operand's high part alone: its low
 * one may be 0, or have the other sign. Its own high part is its sign, for an infinity to meet. */
FW_INLINE void store_parts(quad values, char *high_place, int distance) {
    quad high, low;
    FW_UNROLL for (int i = 0; i < QUAD; i++) {
        const float near = round_to_tf32(values.lanes[i]);
        high.lanes[i] = FW_PARTS == 1 || fabsf(near) < FW_INFINITY ? near : copysignf(1, near);
        low.lanes[i] = values.lanes[i] - high.lanes[i];
    }
    *(quad *)high_place = high;
    if (FW_PARTS > 1)
        *(quad *)(high_place + distance) = low;
}

/* Written out, since `?:` would be a branch round each load. */
FW_INLINE float load_or_zero(const float *address, int is_inside) {
    float value;
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; mov.b32 %0, 0; "
                 "@p ld.global.nc.b32 %0, [%1]; }"
                 : "=&f"(value)
                 : "l"(address), "r"(is_inside));
    return value;
}

FW_INLINE int take_digit(fw_u32 *number, fw_u32 base) {
    const fw_u32 digit = *number % base;
    *number /= base;
    return (int)digit;
}

FW_INLINE void pack_weights(const fw_arguments *a) {
    const fw_u32 in_tap = TAP_BYTES / QUAD_BYTES,
                 count = CHANNEL_TILES * WEIGHT_ROWS * axis_of(WIDE).taps * GROUPS * in_tap;
    int has_odd = 0;
    for (fw_u32 number = blockIdx.x * FW_BLOCK + threadIdx.x; number < count;
         number += gridDim.x * FW_BLOCK) {
        fw_u32 rest = number;
        int output = take_digit(&rest, TILE_CHANNELS), input = take_digit(&rest, 2 * GROUPS) * QUAD;
        fw_i64 offset = (fw_i64)take_digit(&rest, axis_of(WIDE).taps) * axis_of(WIDE).weight_stride;
        offset += (fw_i64)take_digit(&rest, axis_of(HIGH).taps) * axis_of(HIGH).weight_stride;
        input += take_digit(&rest, CHUNKS) * FW_STEP_CHANNELS;
        offset += (fw_i64)take_digit(&rest, axis_of(DEEP).taps) * axis_of(DEEP).weight_stride;
        output += (int)rest * TILE_CHANNELS;
        offset += (fw_i64)output * FW_WEIGHT_OUTPUT_STRIDE;
        quad values;
        FW_UNROLL for (int i = 0; i < QUAD; i++) {
            values.lanes[i] =
                load_or_zero(FW_WEIGHTS + offset + (fw_i64)(input + i) * FW_WEIGHT_INPUT_STRIDE,
                             output < FW_OUTPUTS && input + i < FW_INPUTS);
            has_odd |= !is_finite(round_to_tf32(values.lanes[i]));
        }
        store_parts(values,
                    a->partials + (fw_u64)(number / in_tap) * FW_PARTS * TAP_BYTES +
                        number % in_tap * QUAD_BYTES,
                    TAP_BYTES);
    }
    if (FW_IS_TRANSPOSED) {
        has_odd = __syncthreads_or(has_odd);
        if (threadIdx.x == 0)
            odd_weight_flags(a)[blockIdx.x] = has_odd;
    }
}

FW_INLINE const char *packed_row(const fw_arguments *a, int channel_tile, int row) {
    return a->partials + ((fw_i64)channel_tile * WEIGHT_ROWS + row) * ROW_BYTES;
}

/* A block whose weights stay has one channel tile throughout. */
FW_INLINE void fetch_kept_weights(const fw_arguments *a, ring at) {
    barrier_expect(barrier_at(at, WEIGHTS_KEPT), FW_KEPT_WEIGHT_BYTES);
    FW_ROLLED for (int row = 0; row < WEIGHT_ROWS; row++) {
        bulk_copy(at.address + row * ROW_BYTES,
                  packed_row(a, (int)(blockIdx.x % CHANNEL_TILES), row), ROW_BYTES,
                  barrier_at(at, WEIGHTS_KEPT));
    }
}

FW_INLINE void fetch_weights(const fw_arguments *a, tile_place own, step_place step, ring at) {
    barrier_expect(full_barrier(at), rows_of(step) * ROW_BYTES);
    for (int row = 0; row < rows_of(step); row++)
        bulk_copy(at.address + stage_offset(at) + FW_PARTS * PART_BYTES + row * ROW_BYTES,
                  packed_row(a, own.channel_tile, weight_row(step, row)), ROW_BYTES,
                  full_barrier(at));
}

/* The input that a step's patch starts at. */
FW_INLINE int first_input(tile_place own, step_place step, int axis) {
    const patch_axis along = axis_of(axis);
    const bool is_one_tap = axis == DEEP || (axis == HIGH && FW_STEP_ROWS == 1);
    return own.first[axis] * along.down +
           (is_one_tap ? offset_of_tap(axis, axis == DEEP ? step.deep : step.high) : along.lowest);
}

/* The first loads are on their way before the stage is waited for. */
FW_INLINE void stage_step(const fw_arguments *a, tile_place own, step_place step, ring at) {
    const patch_axis deep = axis_of(DEEP), high = axis_of(HIGH), wide = axis_of(WIDE);
    const int plane = first_input(own, step, DEEP), first_channel = step.chunk * FW_STEP_CHANNELS;
    const float *start = FW_INPUT + (fw_i64)own.sample * FW_SAMPLE_STRIDE +
                         (fw_i64)first_channel * FW_CHANNEL_STRIDE +
                         (fw_i64)plane * deep.input_stride;
    FW_ROLLED for (int first = 0; first < PATCH_INPUTS; first += FW_INPUTS_AT_ONCE * WARPGROUP) {
        quad values[FW_INPUTS_AT_ONCE][2 * GROUPS];
        FW_UNROLL for (int i = 0; i < FW_INPUTS_AT_ONCE; i++) {
            const fw_u32 number = first + i * WARPGROUP + threadIdx.x % WARPGROUP;
            const int y = first_input(own, step, HIGH) + (int)(number / wide.inputs) * high.gap,
                      x = first_input(own, step, WIDE) + (int)(number % wide.inputs) * wide.gap;
            const int is_inside =
                (number < (fw_u32)PATCH_INPUTS) & ((fw_u32)plane < (fw_u32)deep.input_extent) &
                ((fw_u32)y < (fw_u32)high.input_extent) & ((fw_u32)x < (fw_u32)wide.input_extent);
            const float *place = start + (y * high.input_stride + x * wide.input_stride);
            FW_UNROLL for (int c = 0; c < FW_STEP_CHANNELS; c++) {
                const int exists =
                    FW_INPUTS % FW_STEP_CHANNELS == 0 || first_channel + c < FW_INPUTS;
                values[i][c / QUAD].lanes[c % QUAD] =
                    c < FW_INPUTS
                        ? load_or_zero(place + (fw_i64)c * FW_CHANNEL_STRIDE, is_inside & exists)
                        : 0;
            }
        }
        if (first == 0) {
            barrier_wait(empty_barrier(at), at.parity ^ 1);
            if (!FW_KEPT_WEIGHT_BYTES && threadIdx.x % WARPGROUP == 0)
                fetch_weights(a, own, step, at);
        }
        FW_UNROLL for (int i = 0; i < FW_INPUTS_AT_ONCE; i++) {
            const fw_u32 number = first + i * WARPGROUP + threadIdx.x % WARPGROUP;
            char *place = at.start + stage_offset(at) +
                          slot_of(number / wide.inputs, number % wide.inputs) * QUAD_BYTES;
            FW_UNROLL for (int q = 0; q < 2 * GROUPS; q++) {
                if (number < (fw_u32)PATCH_INPUTS)
                    store_parts(values[i][q], place + q * FW_SLOTS * QUAD_BYTES, PART_BYTES);
            }
        }
    }
    publish_to_tensor_cores();
    barrier_arrive(full_barrier(at));
}

/* The warpgroups take the steps in turn. */
FW_INLINE void stage_steps(const fw_arguments *a, ring at, fw_u32 warpgroup) {
    if (FW_KEPT_WEIGHT_BYTES && warpgroup == 0 && threadIdx.x % WARPGROUP == 0)
        fetch_kept_weights(a, at);
    fw_u32 count = 0;
    EACH_TILE {
        const tile_place own = tile_of(item, turn);
        step_place step;
        EACH_STEP(own, step) {
            if (count++ % STAGING_WARPGROUPS == warpgroup)
                stage_step(a, own, step, at);
            advance(&at);
        }
    }
}
