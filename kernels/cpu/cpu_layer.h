/* A row network's layer on a CPU. The vector unit runs along the weights' columns if those are
 * adjacent, and otherwise along the tile's samples, so weights are never repacked. */
#include "cpu_vectors.h"
#include "network.h"

enum {
    LANES = 16,
    VECTORS = LANES * sizeof(float) / WIDEST,
    /* The sums in registers: as many as sixteen registers leave room for. */
    LINES = 12 / VECTORS,
    /* Terms are added in runs of this length, which rounds less. */
    DEPTH = 256
};
typedef float vector __attribute__((vector_size(WIDEST), aligned(1), may_alias));

typedef struct layer {
    product of;
} layer;

typedef struct matrix {
    const fw_misaligned_f32 *first;
    fw_i64 line_stride, depth_stride;
} matrix;

/* So many lines of scalars, times LANES adjacent columns. */
FW_INLINE CONTRACTED void multiply_lines(int lines, int inner, matrix scalars, matrix lanes,
                                         float *result, fw_i64 result_stride) {
    CONTRACT_HERE
    for (int start = 0; start < inner; start += DEPTH) {
        vector sums[LINES * VECTORS];
        FW_UNROLL for (int i = 0; i < LINES * VECTORS; i++) {
            sums[i] = (vector){0};
        }
        _Pragma("GCC unroll 2") for (fw_i64 k = start;
                                     k < (inner < start + DEPTH ? inner : start + DEPTH); k++) {
            const vector *terms = (const vector *)(lanes.first + k * lanes.depth_stride);
            FW_UNROLL for (int i = 0; i < lines * VECTORS; i++) {
                sums[i] +=
                    scalars.first[i / VECTORS * scalars.line_stride + k * scalars.depth_stride] *
                    terms[i % VECTORS];
            }
        }
        FW_UNROLL for (int i = 0; i < lines * VECTORS; i++) {
            vector *total = (vector *)(result + i / VECTORS * result_stride) + i % VECTORS;
            if (start)
                sums[i] += *total;
            *total = sums[i];
        }
    }
}

/* The last run of columns overlaps the one before. */
FW_INLINE CONTRACTED void multiply_along_columns(batch_tile own, product of) {
    const int shares = (LANES + LINES - 1) / LINES, fewer = LANES / shares,
              longer = LANES % shares * (fewer + 1);
    for (int next = 0; next < of.result.width; next += LANES) {
        const int column = next + LANES > of.result.width ? of.result.width - LANES : next;
        const matrix weights = {of.weights + column, 1, of.depth_stride};
        FW_ROLLED for (int row = 0; row < longer; row += fewer + 1) {
            multiply_lines(fewer + 1, of.left.width,
                           (matrix){row_in(own, of.left, row), of.left.pitch, 1}, weights,
                           row_in(own, of.result, row) + column, of.result.pitch);
        }
        FW_ROLLED for (int row = longer; row < own.count; row += fewer) {
            multiply_lines(fewer, of.left.width,
                           (matrix){row_in(own, of.left, row), of.left.pitch, 1}, weights,
                           row_in(own, of.result, row) + column, of.result.pitch);
        }
    }
}

FW_INLINE CONTRACTED void multiply_columns(batch_tile own, product of, const float *turned,
                                           int column, int count) {
    FW_FIELD float sums[LINES][LANES];
    const matrix weights = {of.weights + column * of.column_stride, of.column_stride,
                            of.depth_stride};
    multiply_lines(count, of.left.width, weights, (matrix){turned, 1, LANES}, sums[0], LANES);
    for (int row = 0; row < LANES; row++)
        FW_UNROLL for (int c = 0; c < count; c++) {
            row_in(own, of.result, row)[column + c] = sums[c][row];
        }
}

FW_INLINE CONTRACTED void multiply_along_samples(batch_tile own, product of, float *turned) {
    for (int k = 0; k < of.left.width; k++)
        FW_UNROLL for (int row = 0; row < LANES; row++) {
            turned[k * LANES + row] = row_in(own, of.left, row)[k];
        }
    const int whole = of.result.width / LINES * LINES;
    FW_ROLLED for (int column = 0; column < whole; column += LINES) {
        multiply_columns(own, of, turned, column, LINES);
    }
    if (whole < of.result.width)
        multiply_columns(own, of, turned, whole, of.result.width - whole);
}

FW_INLINE CONTRACTED void multiply(batch_tile own, layer shape, float *turned) {
    const product of = shape.of;
    for (int row = own.count; row < LANES; row++)
        __builtin_memset(row_in(own, of.left, row), 0, of.left.width * sizeof(float));
    if (of.column_stride == 1 && of.result.width >= LANES)
        multiply_along_columns(own, of);
    else
        multiply_along_samples(own, of, turned);
    for (int row = 0; of.is_stored && row < own.count; row++)
        __builtin_memcpy(of.stored + (own.first + row) * of.result.width,
                         row_in(own, of.result, row), of.result.width * sizeof(float));
}

#define FW_LAYER(number, most_inner, ...)                                                        \
    static CONTRACTED                                                                            \
        __attribute__((noinline)) void sublayer##number(const fw_arguments *a, batch_tile own) { \
        FW_FIELD float turned[(most_inner)*LANES];                                               \
        multiply(own, (layer){__VA_ARGS__}, turned);                                             \
    }
#define FW_RUN_LAYER(number) sublayer##number(a, own);

/* These hide a GPU's latencies. */
#define FW_BEGIN_LAYER(number)
#define FW_AWAIT_LAYER(number)
#define FW_JOIN_CLUSTER
#define FW_MEET_CLUSTER
