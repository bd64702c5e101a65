/* The convolution skeleton on a CPU (chain.h).
 *
 * A tile's positions lie along the last axis, and are the lanes of the vector unit. The inputs that
 * each term needs are gathered in a row, and the weights then multiply those rows. Where a level
 * reduces the channels, a tile has all FW_TILE_GROUPS groups. */

#define TERMS (FW_GROUP_INPUTS * FW_TAPS_DEEP * FW_TAPS_HIGH * FW_TAPS_WIDE)

#define EACH_CHANNEL for (int c = 0; c < FW_TILE_COLUMNS; c++)
#define EACH_POSITION _Pragma("omp simd") for (int r = 0; r < FW_TILE_ROWS; r++)
#define MERGE_ACROSS_LANES(type, state)
#define STORE_CHANNEL(type, address, value, is_vector) *(address) = fw_narrow_##type(*(value));

#if defined(__AVX512F__)
#define WIDEST 64
#elif defined(__AVX__)
#define WIDEST 32
#else
#define WIDEST 16
#endif

/* FW_POSITIONS is a power of two. */
enum {
    row_bytes = FW_POSITIONS * sizeof(scalar),
    vector_bytes = row_bytes < WIDEST ? row_bytes : WIDEST,
    row_vectors = row_bytes / vector_bytes,
    /* The sums in registers: enough to hide the latency of a multiply and add. */
    held_vectors = row_vectors < 2 ? 1 : 2,
    held_channels = FW_TILE_CHANNELS * held_vectors < 8 ? FW_TILE_CHANNELS : 8 / held_vectors
};
typedef scalar vector __attribute__((vector_size(vector_bytes), may_alias));

typedef struct gathered {
    FW_FIELD scalar rows[TERMS][FW_POSITIONS];
    fw_index weight_offsets[TERMS];
    int count;
} gathered;

/* Vectors have no fma(), so this one function is contracted. */
#ifdef __clang__
#define CONTRACTED
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#endif

static CONTRACTED __attribute__((noinline)) void multiply(const gathered *terms,
                                                          const operand *weights, scalar *sums) {
#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#endif
    for (int next = 0; next < FW_TILE_CHANNELS; next += held_channels) {
        const int first = (int)lesser(next, FW_TILE_CHANNELS - held_channels);
        for (int column = 0; column < row_vectors; column += held_vectors) {
            vector held[held_channels][held_vectors] = {0};
            for (int term = 0; term < terms->count; term++) {
                const vector *row = (const vector *)terms->rows[term] + column;
                const operand *own =
                    weights + first * FW_WEIGHT_OUTPUT_STRIDE + terms->weight_offsets[term];
                FW_UNROLL for (int c = 0; c < held_channels; c++) {
                    const scalar weight = FW_WIDEN(own[c * FW_WEIGHT_OUTPUT_STRIDE]);
                    FW_UNROLL for (int v = 0; v < held_vectors; v++) {
                        held[c][v] += weight * row[v];
                    }
                }
            }
            FW_UNROLL for (int c = 0; c < held_channels; c++) {
                FW_UNROLL for (int v = 0; v < held_vectors; v++) {
                    ((vector *)sums)[(first + c) * row_vectors + column + v] = held[c][v];
                }
            }
        }
    }
}

FW_INLINE int is_input(tap_axis axis, fw_index at) {
    return fw_inside(at, axis.extent);
}

/* One tap's rows, for every input channel. `line` is NULL if the tap is above or below the input.
 */
FW_INLINE void gather_tap(gathered *terms, const operand *line, fw_index start,
                          fw_index weight_offset) {
    const tap_axis wide = taps_along(2);
    const fw_index step = offset_in_level0(2, 1) * wide.down / wide.up;
    fw_index low = 0, high = line ? FW_POSITIONS : 0;
    while (low < high && !is_input(wide, start + low * step))
        low++;
    while (low < high && !is_input(wide, start + (high - 1) * step))
        high--;
    for (int input = 0; input < FW_GROUP_INPUTS; input++) {
        scalar *row = terms->rows[terms->count];
        const fw_index from = input * FW_CHANNEL_STRIDE + start * wide.input_stride;
        terms->weight_offsets[terms->count++] = weight_offset + input * FW_WEIGHT_INPUT_STRIDE;
#define GATHER(first, count)                                                   \
    _Pragma("omp simd") for (fw_index r = first; r < (first) + (count); r++) { \
        row[r] = FW_WIDEN(line[from + r * step * wide.input_stride]);          \
    }
        if (high - low == FW_POSITIONS) {
            GATHER(0, FW_POSITIONS)
            continue;
        }
        __builtin_memset(row, 0, row_bytes);
        /* Two runs of a constant length cover most edges. */
        if (2 * (high - low) >= FW_POSITIONS && FW_POSITIONS > 1) {
            GATHER(low, FW_POSITIONS / 2)
            GATHER(high - FW_POSITIONS / 2, FW_POSITIONS / 2)
        } else {
            GATHER(low, high - low)
        }
    }
}

static __attribute__((noinline)) void gather(gathered *terms, const operand *input, corner origin) {
    const tap_axis deep = taps_along(0), high = taps_along(1), wide = taps_along(2);
    const int phase[] = {phase_of(deep, origin.at[0]), phase_of(high, origin.at[1]),
                         phase_of(wide, origin.at[2])};
    terms->count = 0;
    for (int d = 0; d < FW_TAPS_DEEP; d++) {
        for (int h = 0; h < FW_TAPS_HIGH && meets(deep, phase[0], d); h++) {
            fw_index plane = first_input(deep, origin.at[0]) + input_offset(deep, phase[0], d);
            fw_index line = first_input(high, origin.at[1]) + input_offset(high, phase[1], h);
            const operand *start =
                is_input(deep, plane) && is_input(high, line)
                    ? input + plane * deep.input_stride + line * high.input_stride
                    : 0;
            for (int w = 0; w < FW_TAPS_WIDE && meets(high, phase[1], h); w++)
                if (meets(wide, phase[2], w))
                    gather_tap(terms, start,
                               first_input(wide, origin.at[2]) + input_offset(wide, phase[2], w),
                               d * deep.weight_stride + h * high.weight_stride +
                                   w * wide.weight_stride);
        }
    }
}

FW_INLINE void convolve(const worker *self, corner origin, scalar *sums) {
    gathered terms;
    for (fw_index group = 0; group < FW_TILE_GROUPS; group++) {
        gather(&terms, self->input + group * FW_GROUP_INPUTS * FW_CHANNEL_STRIDE, origin);
        multiply(&terms,
                 (const operand *)self->weights +
                     weight_offset(self->first_channel + group * FW_GROUP_OUTPUTS, 0),
                 sums + group * FW_TILE_CHANNELS * FW_POSITIONS);
    }
}

/* The passes over one part of the input are near each other, so that they share it in the cache. */
static __attribute__((noinline)) void run_tasks(const fw_arguments *shared, fw_index first,
                                                fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    for (fw_index number = first; number < end; number++) {
        worker self = {0, first_channel_of(number % FW_PASSES), 0, 0, FW_WEIGHTS};
        run_task(a, &self, number / FW_PASSES);
    }
}

#define TASK_COUNT (FW_TASKS * FW_PASSES)
#include "cpu_tasks.h"
