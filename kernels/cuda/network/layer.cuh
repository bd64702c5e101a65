/* A row network's layer on a GPU's tensor cores, at float32's accuracy.
 *
 * A warp takes a run of 16 columns, whose weights it reads from memory straight into registers.
 * Where runs are few, warps also split the samples and then the depth. A cluster's blocks take
 * turns at the runs, and send their results to all. The cores take TF32, so a float is split into a
 * high part and a low one, and all their products but low by low are added. */
#include "tile.cuh"

#define WARPS (FW_BLOCK / WARP)
#define MOST_PRODUCTS 8
#define MOST_AHEAD 8
#define MOST_SHALLOW_TERMS 8
#define TF32_BITS 0xffffe000U
/* A low part is scaled, so that TF32 holds a subnormal one. */
#define LOW_FACTOR 8192.0F

typedef struct layer {
    int sublayer;
    product of;
    int depth_vector, loads_pairs; /* how the weights may be loaded: along the depth, or across */
    int row_splits, depth_splits;
    int products; /* of 8 samples each, for a warp */
    int ahead;    /* runs of the depth whose weights are on their way */
} layer;

/* Where a thread works. Thread 4 g + t of a warp has columns 2 g and 2 g + 1 of the warp's run, and
 * depths 4 t to 4 t + 3 of a run of the depth. */
typedef struct station {
    int column, first_row, split;
} station;

FW_INLINE int columns_at_once(layer shape) {
    return WARPS / (shape.depth_splits * shape.row_splits) * FW_CLUSTER * RUN;
}

FW_INLINE station first_station(layer shape) {
    const int warp = (int)(threadIdx.x / WARP), team = shape.depth_splits * shape.row_splits;
    const int run = warp / team * FW_CLUSTER + (int)(blockIdx.x % FW_CLUSTER);
    station at = {run * RUN + (int)(threadIdx.x % WARP / 4 * 2),
                  warp % team / shape.depth_splits * shape.products * 8, warp % shape.depth_splits};
    return at;
}

typedef struct weight_run {
    float of[2][4];
} weight_run;

typedef struct coming_weights {
    weight_run runs[MOST_AHEAD];
} coming_weights;

#define LOAD_IF(vector, places, ...)                                                            \
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, " places " @wanted ld.global" vector \
                 "; }"                                                                          \
                 : __VA_ARGS__                                                                  \
                 : "r"((int)is_inside), "l"(from))

/* Zero past either edge. The loads are spelt out and coherent, so that they stay early and free of
 * branches. */
FW_INLINE weight_run load_weights(layer shape, station at, int first_depth, int turn) {
    const product of = shape.of;
    const int depth =
        first_depth + (turn * shape.depth_splits + at.split) * RUN + (int)(threadIdx.x % 4 * 4);
    const bool is_whole = of.left.width % (RUN * shape.depth_splits * shape.ahead) == 0;
    const float *first = of.weights + at.column * of.column_stride + depth * of.depth_stride;
    weight_run run = {{{0}}};
    FW_UNROLL for (int i = 0; i < 8; i += shape.depth_vector) {
        const int side = i / 4, k = i % 4;
        const float *from = first + side * of.column_stride + k * of.depth_stride;
        const bool is_inside =
            at.column + side < of.result.width && (is_whole || depth + k < of.left.width);
        float *to = run.of[side] + k;
        if (shape.depth_vector == 4)
            LOAD_IF(".v4.f32 {%0, %1, %2, %3}, [%5]", "%4, 0;", "+f"(to[0]), "+f"(to[1]),
                    "+f"(to[2]), "+f"(to[3]));
        else if (shape.depth_vector == 2)
            LOAD_IF(".v2.f32 {%0, %1}, [%3]", "%2, 0;", "+f"(to[0]), "+f"(to[1]));
        else if (!shape.loads_pairs)
            LOAD_IF(".f32 %0, [%2]", "%1, 0;", "+f"(to[0]));
        else if (side == 0)
            LOAD_IF(".v2.f32 {%0, %1}, [%3]", "%2, 0;", "+f"(to[0]), "+f"(run.of[1][k]));
    }
    return run;
}

FW_INLINE coming_weights begin_layer(layer shape) {
    coming_weights coming;
    FW_UNROLL for (int turn = 0; turn < shape.ahead; turn++) {
        coming.runs[turn] = load_weights(shape, first_station(shape), 0, turn);
    }
    return coming;
}

#define BITS(x) "r"(__float_as_uint(x))

/* Sums 0 and 2 are the thread's two columns for sample 2 t, and 1 and 3 for the next. */
FW_INLINE void add_product(float *sums, const weight_run &weights, const float *inputs, int k) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : BITS(weights.of[0][k]), BITS(weights.of[1][k]), BITS(weights.of[0][k + 1]),
          BITS(weights.of[1][k + 1]), BITS(inputs[k]), BITS(inputs[k + 1]));
}

typedef struct running_sums {
    float large[MOST_PRODUCTS][4], small[MOST_PRODUCTS][4];
} running_sums;

/* The cores drop an operand's low bits, and round each sum towards zero. So a weight's high part is
 * rounded first, an input's low part gains about half of what is dropped, and the large products
 * move to an ordinary float after each run. */
FW_INLINE void split_weights(const weight_run &weights, weight_run *high, weight_run *low) {
    FW_UNROLL for (int i = 0; i < 8; i++) {
        const float weight = weights.of[i / 4][i % 4];
        high->of[i / 4][i % 4] = __uint_as_float((__float_as_uint(weight) + 0x1000) & TF32_BITS);
        low->of[i / 4][i % 4] = (weight - high->of[i / 4][i % 4]) * LOW_FACTOR;
    }
}

FW_INLINE void add_run(layer shape, const weight_run &high, const weight_run &low,
                       const float *inputs, running_sums *sums) {
    FW_UNROLL for (int p = 0; p < shape.products; p++) {
        const four_floats given = *(const four_floats *)(inputs + p * 8 * shape.of.left.pitch);
        float rest[4], run[4] = {0};
        FW_UNROLL for (int k = 0; k < 4; k++) {
            rest[k] =
                (given.lanes[k] - __uint_as_float(__float_as_uint(given.lanes[k]) & TF32_BITS)) *
                (LOW_FACTOR * (1 + 0x1.8p-12F));
        }
        FW_UNROLL for (int k = 0; k < 4; k += 2) {
            add_product(run, high, given.lanes, k);
            add_product(sums->small[p], low, given.lanes, k);
            add_product(sums->small[p], high, rest, k);
        }
        FW_UNROLL for (int i = 0; i < 4; i++) {
            sums->large[p][i] += run[i];
        }
    }
}

/* Leaves in `coming` the first weights of the warp's next run of columns. */
FW_INLINE void sum_columns(batch_tile own, layer shape, station at, coming_weights *coming,
                           running_sums *sums) {
    const int inner = shape.of.left.width, span = RUN * shape.depth_splits * shape.ahead;
    const bool has_more = inner > span || shape.of.result.width > columns_at_once(shape);
    const float *inputs = row_in(own, shape.of.left, at.first_row + (int)(threadIdx.x % WARP / 4)) +
                          threadIdx.x % 4 * 4;
    FW_ROLLED for (int first = 0; first < inner; first += span) {
        const bool is_last = first + span >= inner;
        const station next = {at.column + (is_last ? columns_at_once(shape) : 0), 0, at.split};
        FW_UNROLL for (int turn = 0; turn < shape.ahead; turn++) {
            const int depth = first + (turn * shape.depth_splits + at.split) * RUN;
            weight_run high, low;
            split_weights(coming->runs[turn], &high, &low);
            if (has_more)
                coming->runs[turn] = load_weights(shape, next, is_last ? 0 : first + span, turn);
            if ((inner + RUN - 1) / RUN * RUN % span == 0 || depth < inner)
                add_run(shape, high, low, inputs + depth, sums);
        }
    }
    FW_UNROLL for (int i = 0; i < shape.products * 4; i++) {
        sums->large[i / 4][i % 4] =
            fmaf(sums->small[i / 4][i % 4], 1 / LOW_FACTOR, sums->large[i / 4][i % 4]);
    }
}

FW_INLINE int row_of(station at, int sum) {
    return at.first_row + sum / 4 * 8 + (int)(threadIdx.x % 4 * 2) + sum % 2;
}

/* Split operands cost a few roundings however short the sum, which is more than eager loses in so
 * few terms. So these are added in plain float32. */
FW_INLINE void sum_shallow_columns(batch_tile own, layer shape, station at, coming_weights *coming,
                                   running_sums *sums) {
    const weight_run held = coming->runs[0];
    if (shape.of.result.width > columns_at_once(shape))
        coming->runs[0] = load_weights(shape, {at.column + columns_at_once(shape), 0, 0}, 0, 0);
    FW_UNROLL for (int first = 0; first < shape.of.left.width; first += 4) {
        weight_run weights;
        FW_UNROLL for (int i = 0; i < 8; i++) {
            weights.of[i / 4][i % 4] = __shfl_sync(~0U, held.of[i / 4][i % 4], first / 4, 4);
        }
        FW_UNROLL for (int i = 0; i < 4 * shape.products; i++) {
            const four_floats given =
                *(const four_floats *)(row_in(own, shape.of.left, row_of(at, i)) + first);
            float *sum = &sums->large[i / 4][i % 4];
            FW_UNROLL for (int k = 0; k < 4 && first + k < shape.of.left.width; k++) {
                *sum = fmaf(given.lanes[k], weights.of[i / 2 % 2][k], *sum);
            }
        }
    }
}

#if FW_IS_WIDE
#include "wide_layer.cuh"
#else
#define sum_wide_columns sum_columns
#endif

/* A warp with a split depth has one product. */
FW_INLINE void add_splits(layer shape, station at, float *totals) {
    memcpy(&traded[threadIdx.x], totals, sizeof(four_floats));
    __syncthreads();
    FW_UNROLL for (int split = 0; split < shape.depth_splits; split++) {
        const four_floats next = traded[threadIdx.x + (split - at.split) * WARP];
        FW_UNROLL for (int i = 0; i < 4; i++) {
            totals[i] = split ? totals[i] + next.lanes[i] : next.lanes[i];
        }
    }
}

/* Splitting turns an infinity into NaN, so a thread with any sum that is not finite starts again in
 * plain float32. */
FW_INLINE void mend_sums(batch_tile own, layer shape, station at, running_sums *sums) {
    const product of = shape.of;
    bool are_finite = true;
    FW_UNROLL for (int i = 0; i < 4 * shape.products; i++) {
        are_finite &= fabsf(sums->large[i / 4][i % 4]) < FW_INFINITY || row_of(at, i) >= own.count;
    }
    if (are_finite)
        return;
    memset(sums->large, 0, sizeof sums->large);
    FW_ROLLED for (int k = 0; k < of.left.width; k++) {
        /* Hidden from the compiler, which would hold these addresses in registers all along. */
        asm volatile("" : "+r"(at.column), "+r"(at.first_row));
        FW_UNROLL for (int i = 0; i < 4 * shape.products; i++) {
            const int column = min(at.column + i / 2 % 2, of.result.width - 1);
            sums->large[i / 4][i % 4] =
                fmaf(row_in(own, of.left, row_of(at, i))[k],
                     of.weights[column * of.column_stride + k * of.depth_stride],
                     sums->large[i / 4][i % 4]);
        }
    }
}

/* Columns past the last are zero on chip, as another layer needs them. */
FW_INLINE void store_pair(batch_tile own, layer shape, station at, int row, float one,
                          float other) {
    const product of = shape.of;
    const int width = of.result.width;
    const bool has_one = width % RUN == 0 || at.column < width,
               has_other = width % RUN == 0 || at.column + 1 < width;
    const two_floats pair = {{has_one ? one : 0, has_other ? other : 0}};
    FW_UNROLL for (int block = 0; of.is_kept && block < FW_CLUSTER; block += shape.depth_splits) {
        if (block + at.split < FW_CLUSTER)
            send(shape.sublayer, row_in(own, of.result, row) + at.column, block + at.split, pair);
    }
    if (!of.is_stored || at.split || row >= own.count || !has_one)
        return;
    float *to = of.stored + ((fw_i64)own.first + row) * width + at.column;
    if (width % 2 == 0) {
        *(two_floats *)to = pair;
    } else {
        to[0] = one;
        if (has_other)
            to[1] = other;
    }
}

FW_INLINE void multiply(batch_tile own, layer shape, coming_weights *coming) {
    const int padded = (shape.of.result.width + RUN - 1) / RUN * RUN;
    if (shape.of.is_kept)
        expect(shape.sublayer, shape.row_splits * shape.products * 8 * padded * (int)sizeof(float));
    station at = first_station(shape);
    FW_ROLLED for (int first = 0; first < padded; first += columns_at_once(shape)) {
        const bool has_work = padded % columns_at_once(shape) == 0 || at.column < padded;
        running_sums sums = {{{0}}, {{0}}};
        const bool is_shallow = shape.of.left.width <= MOST_SHALLOW_TERMS;
        if (is_shallow)
            sum_shallow_columns(own, shape, at, coming, &sums);
        else if (FW_IS_WIDE && shape.products == MOST_PRODUCTS)
            sum_wide_columns(own, shape, at, coming, &sums);
        else if (has_work)
            sum_columns(own, shape, at, coming, &sums);
        if (shape.depth_splits > 1)
            add_splits(shape, at, sums.large[0]);
        if (has_work) {
            if (!is_shallow)
                mend_sums(own, shape, at, &sums);
            FW_UNROLL for (int i = 0; i < 2 * shape.products; i++) {
                const float *both = sums.large[i / 2] + i % 2;
                store_pair(own, shape, at, row_of(at, i / 2 * 4 + i % 2), both[0], both[2]);
            }
        }
        at.column += columns_at_once(shape);
    }
    __syncthreads();
}

#define FW_LAYER(number, most_inner, ...)                  \
    FW_INLINE layer layer##number(const fw_arguments *a) { \
        return layer{number, __VA_ARGS__};                 \
    }
#define FW_BEGIN_LAYER(number) coming_weights coming##number = begin_layer(layer##number(a));
#define FW_RUN_LAYER(number) multiply(own, layer##number(a), &coming##number);
