/* Products with float32's whole range, for the steps of gemm.cuh that halves cannot do.
 *
 * The multiplying warps read the operands themselves, PIECE_K deep at a time, and overwrite the
 * stage's halves with three bfloat16 pieces of each value: x = p0 + p1 / 256 + p2 / 256^2. That is
 * exact for every finite x, subnormals included. The six largest products of pieces are added.
 *
 * A subnormal's leading bits are not in p0, so six would not do. A tile that has one is lifted by
 * 2^24. If it has huge values too, which that could overflow, all nine products are added. */

#define PIECE_K (FW_TILE_K / 2)
#define PIECE_RUNS (PIECE_K / RUN)
#define PIECE_BYTES (PIECE_RUNS * RUN_STRIDE)
#define PIECE_FACTOR 256.0F
#define LARGEST 3.4028235e38F
#define LIFT 16777216.0F
#define MULTIPLYING_THREADS (MULTIPLYING_WARPS * WARP)
#define OWN_RUNS (FW_TILE * PIECE_RUNS / MULTIPLYING_THREADS)

/* The lines of a matrix under a tile. */
typedef struct strip {
    matrix from;
    fw_i64 first_line;
} strip;

typedef struct run_place {
    int line, run;
} run_place;

/* Neighbouring threads read along memory, and each eight of them store to different banks. */
FW_INLINE run_place place_of_run(matrix from, int number) {
    const int task = (int)threadIdx.x + number * MULTIPLYING_THREADS;
    const run_place along_depth = {task / WARP * RUN + task % RUN, task / RUN % PIECE_RUNS},
                    along_lines = {task % FW_TILE, task / FW_TILE};
    return from.depth_stride == 1 ? along_depth : along_lines;
}

FW_INLINE void load_strip(strip own, int depth, float *values) {
    FW_UNROLL for (int i = 0; i < OWN_RUNS; i++) {
        const run_place at = place_of_run(own.from, i);
        load_run(own.from, own.first_line + at.line, depth + at.run * RUN, values + i * RUN);
    }
}

FW_INLINE bool is_lifted(fw_u32 of_tile) {
    return (of_tile & (LINE_SUBNORMAL | LINE_HUGE)) == LINE_SUBNORMAL;
}

FW_INLINE bool needs_nine(fw_u32 of_tile) {
    return of_tile & LINE_SUBNORMAL && of_tile & LINE_HUGE;
}

/* A piece is cut off and not rounded, so that the largest floats do not overflow. */
FW_INLINE void store_pieces(strip own, fw_u32 of_tile, float *values, char *tile) {
    FW_UNROLL for (int i = 0; i < OWN_RUNS * RUN; i++) {
        values[i] *= is_lifted(of_tile) ? LIFT : 1;
    }
    FW_UNROLL for (int i = 0; i < OWN_RUNS; i++) {
        const run_place at = place_of_run(own.from, i);
        float *run = values + i * RUN;
        FW_UNROLL for (int piece = 0; piece < 3; piece++) {
            typedef FW_VECTOR_OF(i32, RUN / 2) pairs;
            pairs packed;
            FW_UNROLL for (int k = 0; k < RUN; k += 2) {
                packed.lanes[k / 2] =
                    (int)__byte_perm(__float_as_uint(run[k]), __float_as_uint(run[k + 1]), 0x7632);
            }
            *(pairs *)(tile + piece * PIECE_BYTES + at.run * RUN_STRIDE + at.line * sizeof packed) =
                packed;
            FW_UNROLL for (int k = 0; k < RUN; k++) {
                run[k] =
                    (run[k] - __uint_as_float(__float_as_uint(run[k]) & 0xffff0000)) * PIECE_FACTOR;
            }
        }
    }
}

FW_INLINE void sync_multiplying_warps(void) {
    asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLYING_THREADS) : "memory");
}

/* Adds the products of the pieces whose numbers add up to `order`, or starts with them. */
FW_INLINE void multiply_order(fw_u64 left, fw_u64 right, int order, bool adds, float *step) {
    const int next = PIECE_BYTES / 16, deeper = 2 * RUN_STRIDE / 16, first = max(order - 2, 0);
    products_begin(step);
    FW_UNROLL for (int k = 0; k < PIECE_K / 16; k++) {
        FW_UNROLL for (int piece = first; piece <= min(order, 2); piece++) {
            add_bfloat16_product(step, left + piece * next + k * deeper,
                                 right + (order - piece) * next + k * deeper,
                                 adds || piece > first || k > 0);
        }
    }
    products_end(step);
    FW_UNROLL for (int i = 0; order > 0 && i < ACCUMULATORS; i++) {
        step[i] *= 1 / PIECE_FACTOR;
    }
}

/* The smallest products go first, as in multiply_halves. */
FW_INLINE void multiply_pieces(fw_u64 left, fw_u64 right, traits of, float *step) {
    const bool has_nine = needs_nine(of.left) || needs_nine(of.right);
    if (has_nine) {
        multiply_order(left, right, 4, false, step);
        multiply_order(left, right, 3, true, step);
    }
    multiply_order(left, right, 2, has_nine, step);
    multiply_order(left, right, 1, true, step);
    multiply_order(left, right, 0, true, step);
}

FW_INLINE bool is_finite(float value) {
    return fabsf(value) < FW_INFINITY;
}

/* A line past the edge is moved to it. */
FW_INLINE float value_in(strip own, int line, int depth) {
    return own.from.first[min(own.first_line + line, own.from.lines - 1) * own.from.line_stride +
                          depth * own.from.depth_stride];
}

/* In plain float32, from the operands themselves. A total that is infinite stays so, as in a run
 * of multiply-adds, unless it meets an operand that is not finite. */
FW_INLINE void multiply_plainly(strip left, strip right, int depth, const float *accumulators,
                                float *step) {
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        step[i] = is_finite(accumulators[i]) ? 0 : accumulators[i];
    }
    /* Four sums at a time, and then all move up. Unrolled, this would take long to compile. */
    FW_ROLLED for (int first = 0; first < ACCUMULATORS; first += 4) {
        float sums[] = {step[0], step[1], step[2], step[3]};
        FW_ROLLED for (int k = depth; k < min(depth + PIECE_K, left.from.depth); k++) {
            FW_UNROLL for (int i = 0; i < 4; i++) {
                sums[i] = fmaf(value_in(left, row_of(i), k),
                               value_in(right, column_of(first) + i % 2, k), sums[i]);
            }
        }
        FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
            step[i] = i + 4 < ACCUMULATORS ? step[i + 4] : sums[i % 4];
        }
    }
}

/* Among the warp's sums. Four partial sums, since each multiply-add waits for the one before. */
FW_INLINE bool is_any_not_finite(const float *sums) {
    float zeros[4] = {0};
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        zeros[i % 4] = fmaf(sums[i], 0, zeros[i % 4]);
    }
    return __any_sync(~0U, zeros[0] + zeros[1] + (zeros[2] + zeros[3]) != 0);
}

/* A sum of pieces is not finite if an operand is not, or if it comes near to overflowing. It is
 * then made again, unless that could not change its total. */
FW_INLINE void add_pieces(strip left, strip right, int depth, traits of, float *step,
                          float *accumulators) {
    float drop = (is_lifted(of.left) ? 1 / LIFT : 1) * (is_lifted(of.right) ? 1 / LIFT : 1);
    if (is_any_not_finite(step)) {
        const float largest_open = (of.left | of.right) & LINE_NOT_FINITE ? FW_INFINITY : LARGEST;
        FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
            step[i] = fabsf(accumulators[i]) <= largest_open ? step[i] : 0;
        }
        if (is_any_not_finite(step)) {
            multiply_plainly(left, right, depth, accumulators, step);
            drop = 1;
        }
    }
    FW_UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
        accumulators[i] = fmaf(step[i], drop, accumulators[i]);
    }
}
