/* A layer's sums for a tile of 64 samples, by Hopper's warpgroup products (layer.cuh).
 *
 * The weights stay in registers. For each run of the depth, the block splits the inputs once, into
 * the layout that the cores read. Both operands are scaled, so that TF32 holds subnormal parts. */
#include "hopper.cuh"

#define WIDE_SAMPLES 64
#define QUARTER_BYTES (WIDE_SAMPLES * 16)

/* Adding a multiple of itself rounds the value to TF32's 11 bits. */
FW_INLINE void split_scaled(float value, float *high, float *low) {
    const float scaled = value * LOW_FACTOR;
    *high = fmaf(scaled, -0x1p13F, fmaf(scaled, 0x1p13F, scaled));
    *low = scaled - *high;
}

#define SUMS_4(p) "+f"(run[p][0]), "+f"(run[p][1]), "+f"(run[p][2]), "+f"(run[p][3])
#define SUMS_32 \
    SUMS_4(0), SUMS_4(1), SUMS_4(2), SUMS_4(3), SUMS_4(4), SUMS_4(5), SUMS_4(6), SUMS_4(7)

/* The sums lie as those of eight of add_product. */
FW_INLINE void add_wide_product(float (*run)[4], const weight_run &weights, fw_u64 inputs, int k,
                                int adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %37, 0; "
                 "wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {"
                 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
                 "}, {%32, %33, %34, %35}, %36, adds, 1, 1; }"
                 : SUMS_32
                 : BITS(weights.of[0][k]), BITS(weights.of[1][k]), BITS(weights.of[0][k + 1]),
                   BITS(weights.of[1][k + 1]), "l"(inputs + k * (QUARTER_BYTES / 16)), "r"(adds));
}

/* Every thread of the block takes part. Quarter q of a part has depths q, 4 + q and so on. */
FW_INLINE void sum_wide_columns(batch_tile own, layer shape, station at, coming_weights *coming,
                                running_sums *sums) {
    const int inner = shape.of.left.width;
    const four_floats *inputs =
        (const four_floats *)row_in(own, shape.of.left, (int)(threadIdx.x / 4)) + threadIdx.x % 4;
    float *parts = (float *)traded + threadIdx.x;
    const fw_u64 high_inputs =
        matrix_descriptor((fw_u32)__cvta_generic_to_shared(traded), QUARTER_BYTES, 8 * 16);
    const fw_u64 low_inputs = high_inputs + 4 * QUARTER_BYTES / 16;
    FW_ROLLED for (int depth = 0; depth < inner; depth += RUN) {
        const four_floats given = inputs[depth / 4];
        __syncthreads();
        FW_UNROLL for (int k = 0; k < 4; k++) {
            split_scaled(given.lanes[k], parts + k * QUARTER_BYTES / 4,
                         parts + (4 + k) * QUARTER_BYTES / 4);
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        weight_run high, low;
        FW_UNROLL for (int i = 0; i < 8; i++) {
            split_scaled(coming->runs[0].of[i / 4][i % 4], &high.of[i / 4][i % 4],
                         &low.of[i / 4][i % 4]);
        }
        const bool is_last = depth + RUN >= inner;
        const station next = {at.column + (is_last ? columns_at_once(shape) : 0), 0, 0};
        coming->runs[0] = load_weights(shape, next, is_last ? 0 : depth + RUN, 0);
        __syncthreads();
        /* The cores round towards zero, so the small products go first. */
        float run[MOST_PRODUCTS][4];
        asm volatile("wgmma.fence.sync.aligned;" : SUMS_32::"memory");
        add_wide_product(run, low, high_inputs, 0, 0);
        add_wide_product(run, low, high_inputs, 2, 1);
        add_wide_product(run, high, low_inputs, 0, 1);
        add_wide_product(run, high, low_inputs, 2, 1);
        add_wide_product(run, high, high_inputs, 0, 1);
        add_wide_product(run, high, high_inputs, 2, 1);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : SUMS_32::"memory");
        FW_UNROLL for (int i = 0; i < 4 * MOST_PRODUCTS; i++) {
            sums->large[i / 4][i % 4] =
                fmaf(run[i / 4][i % 4], 1 / (LOW_FACTOR * LOW_FACTOR), sums->large[i / 4][i % 4]);
        }
    }
}
