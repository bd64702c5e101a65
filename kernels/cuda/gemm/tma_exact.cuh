/* Float32's accuracy in the TMA GEMM. While they have no tile to finish, the epilogue's threads
 * split each stage into two TF32 values for every float: the high one in place, and the low one in
 * the stage's second half. Three products of those are added. */

/* The low values are scaled, so that those of tiny floats lose no bits. */
#define LOW_SCALE 2048.F

/* The tensor cores ignore the 13 bits that TF32 lacks, so adding half of those rounds. */
FW_INLINE float half_up(float x) {
    return __uint_as_float(__float_as_uint(x) + 0x1000);
}

FW_INLINE void split_steps(ring at, int steps, int thread) {
    typedef FW_VECTOR_OF(f32, 4) vector;
    FW_ROLLED for (int step = 0; step < steps; step++, advance(&at)) {
        vector *high = (vector *)(at.start + at.stage * STAGE_BYTES);
        constexpr int count = LOADED_BYTES / sizeof(vector);
        vector read[TILES_IN(count, FW_FINISHERS)];
        barrier_wait(full_barrier(at), at.parity);
        FW_UNROLL for (int i = 0; i * FW_FINISHERS < count; i++) {
            if (i * FW_FINISHERS + thread < count)
                read[i] = high[i * FW_FINISHERS + thread];
        }
        FW_UNROLL for (int i = 0; i * FW_FINISHERS < count; i++) {
            vector rounded, rest;
            FW_UNROLL for (int lane = 0; lane < 4; lane++) {
                /* Rounding must not carry a NaN's bits into the sign. */
                const float x = read[i].lanes[lane];
                rounded.lanes[lane] =
                    x == x ? __uint_as_float(__float_as_uint(half_up(x)) & ~0x1fffU) : x;
                rest.lanes[lane] = half_up((x - rounded.lanes[lane]) * LOW_SCALE);
            }
            if (i * FW_FINISHERS + thread < count) {
                high[i * FW_FINISHERS + thread] = rounded;
                high[count + i * FW_FINISHERS + thread] = rest;
            }
        }
        publish_to_tensor_cores();
        barrier_arrive(ready_barrier(at));
    }
}

/* The tensor cores round their sums towards zero, so each step's moves to an ordinary float. */
FW_INLINE void multiply_split_steps(ring at, int steps, float *totals) {
    float small[ACCUMULATORS], large[ACCUMULATORS];
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        totals[i] = 0;
    }
    FW_ROLLED for (int step = 0; step < steps; step++, advance(&at)) {
        const fw_u32 left = at.address + at.stage * STAGE_BYTES, right = left + LEFT_BYTES;
        barrier_wait(ready_barrier(at), at.parity);
        fence_products(small);
        fence_products(large);
        add_products(left, right, true, large);
        add_products(left + LOADED_BYTES, right, step == 0, small);
        add_products(left, right + LOADED_BYTES, false, small);
        products_commit();
        await_products<0>(small);
        await_products<0>(large);
        release_stage(at);
        FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
            totals[i] += large[i];
        }
    }
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        totals[i] = fmaf(small[i], 1 / LOW_SCALE, totals[i]);
    }
}

static __device__ __noinline__ float plain_sum(const fw_arguments *a, int map, int row, int column,
                                               int first, int end) {
    const float *lines[2] = {};
#define FIND_LINE(number, start, pitch, count)                                     \
    if (((number) == 0 || (number) == map) && ((number) ? column : row) < (count)) \
        lines[(number) > 0] = (start) + ((number) ? column : row) * (pitch);
    FW_LINES(FIND_LINE)
    float sum = 0;
    for (int k = first; lines[0] && lines[1] && k < end; k++)
        sum = fmaf(lines[0][k], lines[1][k], sum);
    return sum;
}

/* An infinity's low value means nothing, so a sum that is not finite is made again. */
FW_INLINE void redo_unbounded(const fw_arguments *a, job own, int first, int end, float *sums) {
    const int row = THREAD / WARP * 16 + THREAD % WARP / 4;
    bool are_finite = true;
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        are_finite &= fabsf(sums[i]) < FW_INFINITY || row + i / 2 % 2 * 8 >= FW_LEFT_LINES;
    }
    FW_UNROLL for (int i = 0; i < ACCUMULATORS && !are_finite; i++) {
        const int column = i / 4 * 8 + THREAD % 4 * 2 + i % 2;
        if (!(fabsf(sums[i]) < FW_INFINITY))
            sums[i] = plain_sum(a, 1 + own.product + column / OWN_COLUMNS,
                                own.row + row + i / 2 % 2 * 8, own.column + column % OWN_COLUMNS,
                                first * TILE_K, min(end * TILE_K, FW_K));
    }
}
