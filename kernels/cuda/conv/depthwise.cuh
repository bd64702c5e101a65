/* A depthwise convolution whose channels are last, with a mapping and an epilogue.
 *
 * A thread has FW_VECTOR channels, and takes tile after tile of positions. It keeps the weights and
 * a tile's sums in registers, so it loads each input under the tile once. FW_LANES neighbours take
 * neighbouring channels. If the epilogue reduces the channels, those are all. */
#include "conv_padding.h"

#define TAPS (FW_WINDOW_Y * FW_WINDOW_X)
#define BLOCK_CHANNELS (FW_LANES * FW_VECTOR)
#define BLOCK_TILES (FW_THREADS / FW_LANES)
#define TILES_IN(count, size) (((count) + (size)-1) / (size))
#define SLICES TILES_IN(FW_CHANNELS, BLOCK_CHANNELS)
#define TILES_Y TILES_IN(FW_OUTPUT_Y, FW_TILE_Y)
#define TILES_X TILES_IN(FW_OUTPUT_X, FW_TILE_X)
#define READ_Y ((FW_TILE_Y - 1) * FW_STRIDE_Y + (FW_WINDOW_Y - 1) * FW_DILATION_Y + 1)
#define READ_X ((FW_TILE_X - 1) * FW_STRIDE_X + (FW_WINDOW_X - 1) * FW_DILATION_X + 1)

#define EACH_LANE FW_EACH(lane, FW_VECTOR)
#define widen FW_EXPAND(fw_widen_, FW_OPERAND_TYPE, )

typedef FW_EXPAND(fw_stored_, FW_OPERAND_TYPE, ) factor;
typedef FW_VECTOR_OF(f32, FW_VECTOR) floats;

/* Loaded as whole words. Halves would be unpacked under each load's predicate, and wait for it. */
#define LOADED_BYTES (FW_VECTOR * (int)sizeof(factor))
typedef struct __align__(LOADED_BYTES < 4 ? 4 : LOADED_BYTES) loaded_words {
    fw_u32 words[TILES_IN(LOADED_BYTES, 4)];
}
loaded_words;

FW_INLINE loaded_words load_words(const factor *from) {
    return LOADED_BYTES < 4 ? loaded_words{*(const unsigned short *)from}
                            : *(const loaded_words *)from;
}

FW_INLINE float lane_of(loaded_words from, int lane) {
    return sizeof(factor) == 4
               ? __uint_as_float(from.words[lane % TILES_IN(LOADED_BYTES, 4)])
               : widen((factor)(unsigned short)(from.words[lane / 2] >> lane % 2 * 16));
}

#define REDUCES (FW_LAST_PHASE > 0)
#ifndef FW_HAS_MAPPING
namespace mapping {
struct fw_tile {};
FW_INLINE void load_channels(const fw_arguments *, fw_index, fw_tile *) {}
} /* namespace mapping */
#endif

extern __shared__ __attribute__((aligned(16))) char shared[];

typedef struct job {
    fw_u32 sample, channel;
    int y, x; /* of the tile's first position */
} job;

/* A channel's weights lie together, so the block transposes them through shared memory. */
FW_INLINE void load_weights(const fw_arguments *a, fw_u32 first_channel, floats *weights) {
    const auto staged = (floats(*)[FW_LANES + 1]) shared;
    FW_EACH(turn, TILES_IN(TAPS * BLOCK_CHANNELS, FW_THREADS)) {
        const fw_u32 i = min(turn * FW_THREADS + threadIdx.x, TAPS * BLOCK_CHANNELS - 1U);
        const fw_u32 tap = i % TAPS, channel = min(first_channel + i / TAPS, FW_CHANNELS - 1U);
        const factor weight = FW_WEIGHTS[(fw_i64)channel * FW_WEIGHT_GROUP_STRIDE +
                                         (fw_i64)(tap / FW_WINDOW_X) * FW_WEIGHT_STRIDE_Y +
                                         (fw_i64)(tap % FW_WINDOW_X) * FW_WEIGHT_STRIDE_X];
        if ((turn + 1) * FW_THREADS <= TAPS * BLOCK_CHANNELS ||
            turn * FW_THREADS + threadIdx.x == i)
            ((float *)staged[FW_IS_TRANSPOSED ? TAPS - 1 - tap : tap])[i / TAPS] = widen(weight);
    }
    __syncthreads();
    FW_EACH(tap, TAPS) {
        weights[tap] = staged[tap][threadIdx.x % FW_LANES];
    }
    if (REDUCES)
        __syncthreads();
}

FW_INLINE bool is_in_input(int y, int x) {
    return (fw_u32)y < FW_INPUT_Y && (fw_u32)x < FW_INPUT_X;
}

FW_INLINE floats input_of(const fw_arguments *a, job own, int y, int x, loaded_words loaded,
                          mapping::fw_tile *channels) {
    floats values;
    EACH_LANE {
        values.lanes[lane] = lane_of(loaded, lane);
    }
#ifdef FW_HAS_MAPPING
    const fw_index row = ((fw_index)own.sample * FW_INPUT_Y + y) * FW_INPUT_X + x;
    mapping::map(a, channels, {is_in_input(y, x) ? row : 0, own.channel}, values.lanes);
    EACH_LANE {
        const float rounded = widen(FW_EXPAND(fw_narrow_, FW_OPERAND_TYPE, )(values.lanes[lane]));
        values.lanes[lane] = is_in_input(y, x) ? rounded : 0;
    }
#endif
    return values;
}

/* The compiler drops the loads that a stride or a dilation leaves unused. */
FW_INLINE void convolve(const fw_arguments *a, job own, const floats *weights,
                        mapping::fw_tile *channels, floats *sums) {
    const int top = own.y * FW_STRIDE_Y - FW_PADDING_Y, left = own.x * FW_STRIDE_X - FW_PADDING_X;
    const factor *corner = FW_INPUT + own.sample * FW_SAMPLE_STRIDE + own.channel +
                           (fw_i64)top * FW_INPUT_STRIDE_Y + (fw_i64)left * FW_INPUT_STRIDE_X;
    FW_EACH(i, READ_Y) {
        loaded_words line[READ_X] = {};
        FW_EACH(j, READ_X) {
            if (is_in_input(top + i, left + j))
                line[j] = load_words(corner + (fw_i64)i * FW_INPUT_STRIDE_Y +
                                     (fw_i64)j * FW_INPUT_STRIDE_X);
        }
        floats inputs[READ_X];
        FW_EACH(j, READ_X) {
            inputs[j] = input_of(a, own, top + i, left + j, line[j], channels);
        }
        FW_EACH(y, FW_TILE_Y) {
            const int reach = i - y * FW_STRIDE_Y, tap_y = reach / FW_DILATION_Y;
            if (reach < 0 || reach % FW_DILATION_Y || tap_y >= FW_WINDOW_Y)
                continue;
            FW_EACH(tap_x, FW_WINDOW_X) FW_EACH(x, FW_TILE_X) EACH_LANE {
                float *sum = &sums[y * FW_TILE_X + x].lanes[lane];
                *sum = fmaf(inputs[x * FW_STRIDE_X + tap_x * FW_DILATION_X].lanes[lane],
                            weights[tap_y * FW_WINDOW_X + tap_x].lanes[lane], *sum);
            }
        }
    }
}

FW_INLINE float resum(const fw_arguments *a, job own, int e) {
    const int r = e / FW_VECTOR;
    const fw_signed_index place[] = {0, own.y + r / FW_TILE_X, own.x + r % FW_TILE_X};
    return sum_within_input(a, own.sample, own.channel + e % FW_VECTOR, place);
}

/* Positions past an edge repeat the last, and are not stored. */
FW_INLINE fw_place place_of(job own, int r, int lane) {
    const int y = own.y + r / FW_TILE_X, x = own.x + r % FW_TILE_X;
    const fw_index line = (fw_index)own.sample * FW_OUTPUT_Y +
                          (FW_OUTPUT_Y % FW_TILE_Y ? min(y, FW_OUTPUT_Y - 1) : y);
    return {line * FW_OUTPUT_X + (FW_OUTPUT_X % FW_TILE_X ? min(x, FW_OUTPUT_X - 1) : x),
            own.channel, (fw_index)lane, (fw_index)r, (fw_index)(r * FW_VECTOR + lane)};
}

FW_INLINE bool exists(job own, int r) {
    return (FW_OUTPUT_Y % FW_TILE_Y == 0 || own.y + r / FW_TILE_X < FW_OUTPUT_Y) &&
           (FW_OUTPUT_X % FW_TILE_X == 0 || own.x + r % FW_TILE_X < FW_OUTPUT_X);
}

#define LOAD_OF_ROW(phase, field, type, buffer, is_vector) \
    tile.field[r] = fw_widen_##type(a->buffer[offset_of_##field(a, place_of(own, r, 0))]);
#define LOAD(phase, field, type, buffer, is_vector)                                                \
    {                                                                                              \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                                              \
        vector loaded;                                                                             \
        if (is_vector)                                                                             \
            loaded = *(const vector *)(a->buffer + offset_of_##field(a, place_of(own, r, 0)));     \
        EACH_LANE {                                                                                \
            const fw_place at = place_of(own, r, lane);                                            \
            tile.field[at.e] = fw_widen_##type((is_vector) ? loaded.lanes[lane]                    \
                                                           : a->buffer[offset_of_##field(a, at)]); \
        }                                                                                          \
    }

/* Every position has the same, so the compiler keeps them once, and works on them once. */
FW_INLINE void load_channels_values(const fw_arguments *a, job own, fw_tile &tile) {
    FW_EACH(r, FW_TILE_ROWS) {
        FW_SHARED_LOADS(LOAD)
    }
}

#if REDUCES
#include "depthwise_rows.cuh"
#else
#define run_later_phases(...)
#endif

FW_INLINE void finish(const fw_arguments *a, job own, const floats *sums, fw_tile &tile) {
    FW_EACH(r, FW_TILE_ROWS) {
#define PIPE(field, is_partners, is_vector) tile.field[r * FW_VECTOR + lane] = sums[r].lanes[lane];
        FW_ROW_LOADS(LOAD_OF_ROW)
        FW_UNSHARED_LOADS(LOAD)
        fw_map_row(0, a, &tile, place_of(own, r, 0));
        EACH_LANE {
            FW_ELEMENT_PIPES(PIPE)
            fw_map_element(0, a, &tile, place_of(own, r, lane));
        }
    }
    run_later_phases(a, own, tile);
    FW_EACH(r, FW_TILE_ROWS) {
#define STORE_OF_ROW(phase, field, type, buffer, is_vector) \
    if (own.channel == 0 && exists(own, r))                 \
        a->buffer[offset_of_##field(a, place_of(own, r, 0))] = fw_narrow_##type(tile.field[r]);
#define STORE(phase, field, type, buffer, is_vector)                                     \
    {                                                                                    \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                                    \
        vector stored;                                                                   \
        EACH_LANE {                                                                      \
            stored.lanes[lane] = fw_narrow_##type(tile.field[r * FW_VECTOR + lane]);     \
        }                                                                                \
        if (exists(own, r))                                                              \
            *(vector *)(a->buffer + offset_of_##field(a, place_of(own, r, 0))) = stored; \
    }
        FW_ROW_STORES(STORE_OF_ROW)
        FW_ELEMENT_STORES(STORE)
    }
}

#ifdef FW_STATISTICS
/* Each tile has a line of partial states. */
FW_INLINE fw_u32 first_line(const fw_arguments *a, fw_u32 run) {
    return run * (FW_RUN_ROWS / (FW_OUTPUT_Y * FW_OUTPUT_X)) * TILES_Y * TILES_X;
}

FW_INLINE fw_u32 end_line(const fw_arguments *a, fw_u32 run) {
    return first_line(a, run + 1);
}

FW_INLINE int terms_in(const fw_arguments *a, fw_u32 run, fw_u32 line) {
    return min(FW_TILE_Y, FW_OUTPUT_Y - (int)(line / TILES_X % TILES_Y) * FW_TILE_Y) *
           min(FW_TILE_X, FW_OUTPUT_X - (int)(line % TILES_X) * FW_TILE_X);
}

#include "statistics.cuh"

FW_INLINE void take_statistics(const fw_arguments *a, job own, fw_u32 line, const fw_tile &tile) {
#define TERM(r)                          \
    FW_EXPAND(fw_widen_, FW_TERM_TYPE, ) \
    (FW_EXPAND(fw_narrow_, FW_TERM_TYPE, )(tile.out0[(r)*FW_VECTOR + lane]))
    EACH_LANE {
        running total = {TERM(0), 0, 0};
        FW_EACH(r, FW_TILE_ROWS) {
            if (exists(own, r))
                add_term(&total, TERM(r));
        }
        save_statistic(a, line, own.channel + lane, total, terms_in(a, 0, line));
    }
}

extern "C" __global__ void __launch_bounds__(FW_MERGING_THREADS)
    fw_merge_statistics(const __grid_constant__ fw_arguments arguments) {
    merge_statistics(&arguments);
}
#else
#define take_statistics(...)
#endif

extern "C" __global__ void __launch_bounds__(FW_THREADS, FW_RESIDENT_BLOCKS)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    await_previous_kernel();
    const fw_arguments *a = &arguments;
    const fw_u32 first_channel = blockIdx.x % SLICES * BLOCK_CHANNELS;
    const fw_u32 channel = first_channel + threadIdx.x % FW_LANES * FW_VECTOR;
    floats weights[TAPS];
    fw_tile tile;
    load_channels_values(a, {0, channel < FW_CHANNELS ? channel : 0}, tile);
    mapping::fw_tile channels;
    mapping::load_channels(a, channel < FW_CHANNELS ? channel : 0, &channels);
    load_weights(a, first_channel, weights);
    bool has_odd_weight = false;
    FW_EACH(tap, TAPS) EACH_LANE {
        has_odd_weight |= FW_IS_TRANSPOSED && !is_finite(weights[tap].lanes[lane]);
    }
    /* Every thread must come to a reduction's barriers, so those past the last tile repeat it. */
    const fw_u32 tiles = FW_SAMPLES * TILES_Y * TILES_X, ahead = threadIdx.x / FW_LANES;
    FW_ROLLED for (fw_u32 next = blockIdx.x / SLICES * BLOCK_TILES + ahead;
                   next - REDUCES * ahead < tiles && channel < FW_CHANNELS;
                   next += gridDim.x / SLICES * BLOCK_TILES) {
        const fw_u32 i = REDUCES ? min(next, tiles - 1) : next;
        const job own = {i / (TILES_Y * TILES_X), channel, (int)(i / TILES_X % TILES_Y) * FW_TILE_Y,
                         (int)(i % TILES_X) * FW_TILE_X};
        floats sums[FW_TILE_ROWS] = {};
        convolve(a, own, weights, &channels, sums);
        if (__builtin_expect(has_odd_weight, 0))
            REPLACE_NANS((float *)sums, FW_TILE_ROWS * FW_VECTOR, resum(a, own, e))
        finish(a, own, sums, tile);
        take_statistics(a, own, i, tile);
    }
}
