/* The convolution skeleton on a CPU (conv_tasks.h).
 *
 * A tile's positions lie along the last axis, and are the lanes of the vector unit. The inputs that
 * the terms need are gathered in rows, which the weights then multiply. Where a level
 * reduces the channels, a tile has all FW_TILE_GROUPS groups. */
#include "cpu_vectors.h"

#define TERMS (FW_GROUP_INPUTS * FW_TAPS_DEEP * FW_TAPS_HIGH * FW_TAPS_WIDE)

#define EACH_CHANNEL for (int c = 0; c < FW_TILE_COLUMNS; c++)
#define EACH_POSITION _Pragma("omp simd") for (int r = 0; r < FW_TILE_ROWS; r++)
/* Whether a reduction may start from this term, and not from its identity. */
#define IS_FIRST_CHANNEL 0
#define MERGE_ACROSS_LANES(type, state)
#define STORE_CHANNEL(type, address, value, is_vector) *(address) = fw_narrow_##type(*(value));

/* FW_POSITIONS is a power of two. */
enum {
    tile_bytes = FW_POSITIONS * sizeof(scalar),
    vector_bytes = tile_bytes < WIDEST ? tile_bytes : WIDEST,
    tile_vectors = tile_bytes / vector_bytes,
    /* The sums in registers: as many as sixteen registers leave room for. */
    held_vectors = tile_vectors < 2 ? 1 : 2,
    held_channels = 12 / held_vectors,
    /* A row is this much longer than a tile, so that taps whole steps apart share it. */
    slack = FW_ROW_SLACK,
    row_length = FW_POSITIONS + slack
};
typedef scalar vector
    __attribute__((vector_size(vector_bytes), aligned(sizeof(scalar)), may_alias));

/* A row may be read where it lies in the input. */
typedef FW_EXPAND(fw_misaligned_, FW_SUM_TYPE, ) row_scalar;

typedef struct term {
    const row_scalar *inputs;
    fw_index weight_offset;
} term;

typedef struct gathered {
    FW_FIELD scalar copies[TERMS][row_length];
    const row_scalar *rows[TERMS];
    term terms[TERMS];
    int row_count, term_count;
} gathered;

FW_INLINE CONTRACTED void multiply_channels(const gathered *all, const operand *weights,
                                            int channels, scalar *sums) {
    CONTRACT_HERE
    for (int column = 0; column < tile_vectors; column += held_vectors) {
        vector held[held_channels][held_vectors];
        FW_UNROLL for (int i = 0; i < held_channels * held_vectors; i++) {
            held[i / held_vectors][i % held_vectors] = (vector){0};
        }
        for (const term *next = all->terms; next < all->terms + all->term_count; next++) {
            const vector *inputs = (const vector *)next->inputs + column;
            FW_UNROLL for (int c = 0; c < channels; c++) {
                const scalar weight =
                    FW_WIDEN(weights[next->weight_offset + c * FW_WEIGHT_OUTPUT_STRIDE]);
                FW_UNROLL for (int v = 0; v < held_vectors; v++) {
                    held[c][v] += weight * inputs[v];
                }
            }
        }
        FW_UNROLL for (int i = 0; i < channels * held_vectors; i++) {
            const int c = i / held_vectors, v = i % held_vectors;
            ((vector *)sums)[c * tile_vectors + column + v] = held[c][v];
        }
    }
}

static CONTRACTED __attribute__((noinline)) void multiply(const gathered *all,
                                                          const operand *weights, scalar *sums) {
    /* Even shares, of which the first few have one channel more. */
    const int shares = (FW_TILE_CHANNELS + held_channels - 1) / held_channels;
    const int fewer = FW_TILE_CHANNELS / shares, longer = FW_TILE_CHANNELS % shares * (fewer + 1);
    for (fw_index c = 0; c < longer; c += fewer + 1)
        multiply_channels(all, weights + c * FW_WEIGHT_OUTPUT_STRIDE, fewer + 1,
                          sums + c * FW_POSITIONS);
    for (fw_index c = longer; c < FW_TILE_CHANNELS; c += fewer)
        multiply_channels(all, weights + c * FW_WEIGHT_OUTPUT_STRIDE, fewer,
                          sums + c * FW_POSITIONS);
}

FW_INLINE void copy_run(scalar *restrict row, const operand *restrict from, fw_index first,
                        fw_index count) {
    _Pragma("omp simd") for (fw_index r = first; r < first + count; r++) {
        row[r] = FW_WIDEN(from[r * FW_INPUT_STEP * taps_along(2).input_stride]);
    }
}

/* A row for each input channel. `line` is NULL if it lies above or below the input. */
FW_INLINE void gather_rows(gathered *all, const operand *line, fw_index start, fw_index length) {
    const tap_axis wide = taps_along(2);
    const int half = (FW_POSITIONS + 1) / 2;
    fw_index low = 0, high = line ? length : 0;
    while (low < high && !fw_inside(start + low * FW_INPUT_STEP, wide.extent))
        low++;
    while (low < high && !fw_inside(start + (high - 1) * FW_INPUT_STEP, wide.extent))
        high--;
    /* Many channels are copied even so, since in place they may all fall in one set of the cache.
     */
    if (high - low == length && FW_INPUT_STEP * wide.input_stride == 1 &&
        sizeof(operand) == sizeof(scalar) && FW_GROUP_INPUTS <= 4) {
        for (fw_index input = 0; input < FW_GROUP_INPUTS; input++)
            all->rows[all->row_count++] =
                (const row_scalar *)(line + input * FW_CHANNEL_STRIDE + start);
        return;
    }
    for (fw_index input = 0; input < FW_GROUP_INPUTS; input++) {
        scalar *row = all->copies[all->row_count];
        all->rows[all->row_count++] = row;
        if (high - low < length) {
            _Pragma("omp simd") for (int r = 0; r < row_length; r++) {
                row[r] = 0;
            }
        }
        if (low == high)
            continue;
        const operand *from = line + input * FW_CHANNEL_STRIDE + start * wide.input_stride;
        /* Runs of a constant length, which may overlap, are quicker than one of the right length.
         */
        if (high - low < half) {
            copy_run(row, from, low, high - low);
            continue;
        }
        for (fw_index r = low; r < high - half; r += half)
            copy_run(row, from, r, half);
        copy_run(row, from, high - half, half);
    }
}

FW_INLINE void gather_line(gathered *all, const operand *line, fw_index output,
                           fw_index weight_offset) {
    const tap_axis wide = taps_along(2);
    const int phase = phase_of(wide, output), first_row = all->row_count;
    fw_index starts[FW_TAPS_WIDE];
    int start_count = 0;
    fw_index last_start = 0;
    FW_UNROLL for (int next = 0; next < FW_TAPS_WIDE; next++) {
        const int tap = wide.step > 0 ? next : FW_TAPS_WIDE - 1 - next;
        last_start = meets(wide, phase, tap) ? input_offset(wide, phase, tap) : last_start;
    }
    FW_UNROLL for (int next = 0; next < FW_TAPS_WIDE; next++) {
        const int tap = wide.step > 0 ? next : FW_TAPS_WIDE - 1 - next;
        if (!meets(wide, phase, tap))
            continue;
        const fw_index start = input_offset(wide, phase, tap);
        int shared = 0;
        while (shared < start_count && ((start - starts[shared]) % FW_INPUT_STEP != 0 ||
                                        start - starts[shared] > slack * FW_INPUT_STEP))
            shared++;
        if (shared == start_count) {
            starts[start_count++] = start;
            gather_rows(all, line, first_input(wide, output) + start,
                        FW_POSITIONS + lesser((last_start - start) / FW_INPUT_STEP, slack));
        }
        for (int input = 0; input < FW_GROUP_INPUTS; input++)
            all->terms[all->term_count++] =
                (term){all->rows[first_row + shared * FW_GROUP_INPUTS + input] +
                           (start - starts[shared]) / FW_INPUT_STEP,
                       weight_offset + tap * wide.weight_stride + input * FW_WEIGHT_INPUT_STRIDE};
    }
}

static __attribute__((noinline)) void gather(gathered *all, const operand *input, corner origin) {
    const tap_axis deep = taps_along(0), high = taps_along(1);
    const int phase[] = {phase_of(deep, origin.at[0]), phase_of(high, origin.at[1])};
    all->row_count = all->term_count = 0;
    for (int d = 0; d < FW_TAPS_DEEP; d++) {
        for (int h = 0; h < FW_TAPS_HIGH; h++) {
            if (!meets(deep, phase[0], d) || !meets(high, phase[1], h))
                continue;
            fw_index plane = first_input(deep, origin.at[0]) + input_offset(deep, phase[0], d);
            fw_index line = first_input(high, origin.at[1]) + input_offset(high, phase[1], h);
            int is_inside = fw_inside(plane, deep.extent) && fw_inside(line, high.extent);
            gather_line(
                all, is_inside ? input + plane * deep.input_stride + line * high.input_stride : 0,
                origin.at[2], d * deep.weight_stride + h * high.weight_stride);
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

static int has_odd_weight(const worker *self, fw_index channel) {
    int is_odd = 0;
    for (int input = 0; input < FW_GROUP_INPUTS; input++)
        for (fw_u32 tap = 0; tap < TERMS / FW_GROUP_INPUTS; tap++)
            is_odd |= !is_finite(FW_WIDEN(
                ((const operand *)self->weights)[weight_offset(channel, input) + tap_offset(tap)]));
    return is_odd;
}

static __attribute__((noinline)) void drop_padding(const fw_arguments *a, const worker *self,
                                                   corner origin, scalar *sums) {
    const int count = FW_TILE_GROUPS * FW_TILE_CHANNELS * FW_POSITIONS;
    int has_nan = 0;
    _Pragma("omp simd reduction(|:has_nan)") for (int e = 0; e < count; e++) {
        has_nan |= sums[e] != sums[e];
    }
    for (int first = 0; has_nan && first < count; first += FW_POSITIONS) {
        const int is_odd = has_odd_weight(self, self->first_channel + first / FW_POSITIONS);
        for (int e = first; is_odd && e < first + FW_POSITIONS; e++)
            sums[e] = sums[e] != sums[e] ? resum(a, self, origin, e) : sums[e];
    }
}

/* The passes over one part of the input are near each other, so that they share it in the cache. */
static __attribute__((noinline)) void run_tasks(const fw_arguments *shared, fw_index first,
                                                fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    for (fw_index number = first; number < end; number++) {
        worker self = {0, first_channel_of(number % FW_PASSES), 0, 0, FW_WEIGHTS, 0};
        run_task(a, &self, number / FW_PASSES);
    }
}

/* The tasks are long, so a thread that falls behind is worth helping. */
#define PARTS_FOR_A_THREAD 16
#define TASK_COUNT (FW_TASKS * FW_PASSES)
#include "cpu_tasks.h"
