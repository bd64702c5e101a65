/* Splits a float32 matrix into tiles of halves, for gemm.cuh.
 *
 * A tile has FW_TILE lines, which are rows of the left operand or columns of the right, FW_TILE_K
 * deep. Each line of it is scaled by a power of two, and then x = high + low / 2048 to 22 bits. The
 * tile lies as the tensor cores read it: the high parts in runs of 8, line after line; the low
 * parts likewise; then the lines' scales; then a byte of traits for each line. */

#define RUN 8
#define RUNS_IN_A_WARP (WARP / RUN)
/* The padding spreads a warp's stores over the banks of shared memory. */
#define RUN_STRIDE (FW_TILE * RUN * 2 + FW_RUN_PADDING)
#define PART_BYTES (FW_TILE_K / RUN * RUN_STRIDE)
#define SCALES_OFFSET (2 * PART_BYTES)
#define TRAITS_OFFSET (SCALES_OFFSET + FW_TILE * 4)
#define TILE_BYTES (TRAITS_OFFSET + FW_TILE)
#define LOW_FACTOR 2048.0F

/* A line's traits. A lossy line has values that are held only to 2^-50 of its largest. That is
 * within a rounding of the product with any line that is not uneven, whose values are all above
 * 2^-21 of their largest. A sum times a huge line's scale may overflow. Times a tiny line's it may
 * underflow, which matters only if the other scale is large. */
enum {
    LINE_LOSSY = 1,
    LINE_UNEVEN = 2,
    LINE_TINY = 4,
    LINE_LARGE = 8,
    LINE_HUGE = 16,
    LINE_NOT_FINITE = 32,
    LINE_SUBNORMAL = 64
};

typedef struct scaling {
    float factor;
    int traits;
} scaling;

typedef struct matrix {
    const float *first;
    fw_i64 lines, line_stride, depth_stride;
    int in_vectors, depth;
} matrix;

typedef FW_VECTOR_OF(f32, 4) four_floats;
typedef FW_VECTOR_OF(f16, RUN) run_of_halves;

FW_INLINE void load_run(matrix from, fw_i64 line, int depth, float *values) {
    const float *first = from.first + line * from.line_stride + depth * from.depth_stride;
    FW_UNROLL for (int i = 0; i < RUN; i += 4) {
        four_floats loaded = {{0, 0, 0, 0}};
        if (from.in_vectors && line < from.lines && depth + i < from.depth)
            loaded = *(const four_floats *)(first + i);
        FW_UNROLL for (int k = i; k < i + 4; k++) {
            if (!from.in_vectors && line < from.lines && depth + k < from.depth)
                loaded.lanes[k - i] = first[k * from.depth_stride];
            values[k] = loaded.lanes[k - i];
        }
    }
}

/* Four neighbouring threads hold a line between them. */
#define OVER_THE_LINE(pick, own)                                                      \
    FW_UNROLL for (int distance = 1; distance < RUNS_IN_A_WARP; distance *= 2)(own) = \
        pick(own, __shfl_xor_sync(~0U, own, distance));

/* The bits of the least size but zero. */
FW_INLINE fw_u32 least_nonzero(const float *values) {
    /* Less one, so that zeros count as the largest of all. */
    fw_u32 least = ~0U;
    FW_UNROLL for (int i = 0; i < 2 * RUN; i++) {
        least = min(least, (__float_as_uint(values[i]) & 0x7fffffff) - 1);
    }
    OVER_THE_LINE(min, least)
    return least + 1;
}

/* The factor brings a line's largest value to 2^14 or a little more. It is at most 2^126, so that
 * its reciprocal is normal. A streamed product waits for this, and weights seldom have zeros. */
FW_INLINE scaling scaling_for(const float *values) {
    float largest = 0, smallest = FW_INFINITY;
    FW_UNROLL for (int i = 0; i < 2 * RUN; i++) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(values[i])));
        smallest = fminf(smallest, fabsf(values[i]));
    }
    fw_u32 most = __float_as_uint(largest), least = __float_as_uint(smallest);
    OVER_THE_LINE(max, most)
    OVER_THE_LINE(min, least)
    const bool zeros = least == 0;
    if (__any_sync(~0U, zeros))
        least = least_nonzero(values);
    const int top = (int)(most >> 23) - 127, biased_bottom = (int)(least >> 23);
    const int range = top - (biased_bottom ? biased_bottom - 127 : -149);
    const scaling of_zeros = {1, 0};
    const scaling found = {__uint_as_float((fw_u32)(127 + min(14 - top, 126)) << 23),
                           (range > 28) * LINE_LOSSY | (zeros || range > 20) * LINE_UNEVEN |
                               (top < -70) * LINE_TINY | (top > 14) * LINE_LARGE |
                               (top > 100) * LINE_HUGE | (top == 128) * LINE_NOT_FINITE |
                               !biased_bottom * LINE_SUBNORMAL};
    return most ? found : of_zeros;
}

/* Of all a tile's lines, for a whole warp. */
FW_INLINE fw_u32 traits_of(const char *tile) {
    fw_u32 all =
        __reduce_or_sync(~0U, ((const fw_u32 *)(tile + TRAITS_OFFSET))[threadIdx.x % WARP]);
    all |= all >> 16;
    return all | all >> 8;
}

/* Of the two tiles of a stage. */
typedef struct traits {
    fw_u32 left, right;
} traits;

/* Whether one tile has the first trait, and the other the second. */
FW_INLINE bool meet(traits of, fw_u32 first, fw_u32 second) {
    return (of.left & first && of.right & second) || (of.right & first && of.left & second);
}

FW_INLINE bool do_halves_serve(traits of) {
    return !((of.left | of.right) & LINE_HUGE) && !meet(of, LINE_LOSSY, LINE_UNEVEN) &&
           !meet(of, LINE_TINY, LINE_LARGE);
}

/* A warp splits `groups` times 8 of a tile's lines, from `within` on. The tile starts at `line` and
 * `depth`. */
FW_INLINE void split_lines(matrix from, fw_i64 line, int depth, int within, int groups,
                           char *tile) {
    const int own_line = (int)(threadIdx.x % WARP / RUNS_IN_A_WARP),
              own_run = (int)(threadIdx.x % RUNS_IN_A_WARP);
    float values[RUNS_IN_A_WARP][2 * RUN];
    FW_UNROLL for (int i = 0; i < 2 * groups; i++) {
        load_run(from, line + within + i / 2 * RUN + own_line,
                 depth + (own_run + i % 2 * RUNS_IN_A_WARP) * RUN, values[i / 2] + i % 2 * RUN);
    }
    FW_UNROLL for (int group = 0; group < groups; group++) {
        const scaling own = scaling_for(values[group]);
        const int place = within + group * RUN + own_line;
        if (own_run == 0) {
            ((float *)(tile + SCALES_OFFSET))[place] = fw_quick_share(1, own.factor);
            tile[TRAITS_OFFSET + place] = (char)own.traits;
        }
        FW_UNROLL for (int run = 0; run < 2; run++) {
            run_of_halves high, low;
            FW_UNROLL for (int k = 0; k < RUN; k++) {
                const float scaled = values[group][run * RUN + k] * own.factor;
                high.lanes[k] = fw_narrow_f16(scaled);
                low.lanes[k] = fw_narrow_f16((scaled - fw_widen_f16(high.lanes[k])) * LOW_FACTOR);
            }
            char *to = tile + (own_run + run * RUNS_IN_A_WARP) * RUN_STRIDE + place * sizeof high;
            *(run_of_halves *)to = high;
            *(run_of_halves *)(to + PART_BYTES) = low;
        }
    }
}

FW_INLINE void prefetch(matrix from, fw_i64 line, int depth) {
    if (line < from.lines && depth < from.depth)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from.first + line * from.line_stride +
                                                      depth * from.depth_stride));
}

/* Asks the L2 cache for one group of what split_lines reads, if that lies along the depth. */
FW_INLINE void prefetch_lines(matrix from, fw_i64 line, int depth) {
    const int lane = (int)(threadIdx.x % WARP);
    if (from.depth_stride == 1 && lane / 2 < RUN)
        prefetch(from, line + lane / 2, depth + lane % 2 * (FW_TILE_K / 2));
}

/* 256 threads ask for a whole tile, 32 neighbours each. */
FW_INLINE void prefetch_tile(matrix from, fw_i64 line, int depth, int thread) {
    if (from.depth_stride == 1)
        prefetch(from, line + thread / 2, depth + thread % 2 * WARP);
    else
        prefetch(from, line + thread % 4 * WARP, depth + thread / 4);
}
