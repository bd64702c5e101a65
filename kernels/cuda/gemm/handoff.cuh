/* How the TMA GEMM's accumulators reach its epilogue: through shared memory, a part of a tile at a
 * time. The epilogue's threads then take runs of a row, so their loads and stores are vectors.
 *
 * With FW_ROUNDS, a part holds half precision: the accumulators with their bias, rounded as the
 * model rounds them. Otherwise it holds floats. */
#include "ring.cuh"
#include "tma.cuh"

#define THREAD ((int)threadIdx.x)
#define GROUP_ROWS 64
#define MULTIPLYING_GROUPS (FW_TILE_M / GROUP_ROWS)
#define MULTIPLYING_THREADS (MULTIPLYING_GROUPS * WARPGROUP)
#define ACCUMULATORS (FW_TILE_N / 2)
#define CHUNK_BYTES 16
#define TILES_IN(count, size) (((count) + (size)-1) / (size))
/* With a partner, a product has the first half of each tile. */
#define OWN_COLUMNS (FW_TILE_N >> FW_IS_PAIRED)

#if FW_ROUNDS
typedef FW_EXPAND(fw_stored_, FW_FACTOR, ) handed;
#define widen_handed FW_EXPAND(fw_widen_, FW_FACTOR, )
#else
typedef float handed;
#define widen_handed fw_widen_f32
#endif

/* A tile of the result. Its product is one of those that share the left operand.
 *
 * TMA is slow to fill lines past an edge. So a tile that would overhang is moved back, and leaves
 * the rows and columns before its own to its neighbours. */
typedef struct job {
    int product, matrix, row, column;
    int first_own_row, first_own_column;
    int first_window; /* of its matrix, if the right operand is patches */
} job;

/* From one tile's first column to the next's. A band of a grouped convolution may not fill a tile.
 */
#define COLUMN_STEP (FW_BAND ? FW_BAND : OWN_COLUMNS)

FW_INLINE bool owns_column(job own, int column, int columns) {
    return column >= own.first_own_column && column < columns &&
           (!FW_BAND || column < own.column + FW_BAND);
}

/* A tile's row as the result has it. Each quarter of a tile has one row of every square. */
FW_INLINE int among_squares(int row) {
    constexpr fw_u32 squares = FW_TILE_M / FW_SQUARE_ROWS;
    return FW_SQUARE_ROWS > 1 ? (int)(row % squares * FW_SQUARE_ROWS + row / squares) : row;
}

/* Chunks of a row are permuted, so that neither the writers nor the readers meet in a bank. */
FW_INLINE int handed_offset(int row, int column, int columns) {
    const int byte = column * (int)sizeof(handed), pattern = FW_ROUNDS ? row % 8 : row % 4 * 2;
    return row * columns * (int)sizeof(handed) + (byte ^ pattern * CHUNK_BYTES);
}

/* So many rows and columns of a tile, which so many threads finish together. */
template <int rows, int columns, int threads> struct part {
    static constexpr int ROWS = rows, COLUMNS = columns, THREADS = threads;
    const char *start;
    int first_column;
};

/* With FW_SPLITS, a part has each block's share of the sums in turn. They are added in that order.
 */
template <int count, typename Part>
FW_INLINE void read_handed(Part from, int row, int column, float *values) {
    constexpr int at_once =
        count * sizeof(handed) < CHUNK_BYTES ? count : CHUNK_BYTES / sizeof(handed);
    struct __align__(at_once * sizeof(handed)) run {
        handed lanes[at_once];
    };
    FW_UNROLL for (int split = 0; split < FW_SPLITS; split++) {
        FW_UNROLL for (int first = 0; first < count; first += at_once) {
            const run read =
                *(const run *)(from.start + handed_offset(split * Part::ROWS + row, column + first,
                                                          Part::COLUMNS));
            FW_UNROLL for (int i = 0; i < at_once; i++) {
                const float value = widen_handed(read.lanes[i]);
                values[first + i] = split ? values[first + i] + value : value;
            }
        }
    }
}

/* Where a warp puts its accumulators. Each thread has two rows, which are eight apart in the tile.
 */
typedef struct destination {
    fw_u32 address;
    int columns, first_column; /* of the part; and the first of them, in the tile */
    int first_half, halves;    /* which of the two rows go */
    int first_row;             /* in the part, of the warp's 8 times `halves` */
} destination;

/* THREAD, as a value that the compiler has not seen. It then works out addresses again, rather than
 * keep them in registers that the accumulators or the held operands need. */
FW_INLINE fw_u32 fresh_thread(void) {
    fw_u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

#if FW_ROUNDS
/* Each stmatrix takes four blocks of 8 by 8, and a thread gives the address of one's row. */
FW_INLINE void write_handed(destination to, const float *sums, const float *bias) {
    const int lane = (int)(fresh_thread() % WARP), block = lane / 8;
    const int row = to.first_row + block % to.halves * 8 + lane % 8;
    FW_UNROLL for (int column = 0; column < to.columns; column += 32 / to.halves) {
        fw_u32 pairs[4];
        FW_UNROLL for (int i = 0; i < 4; i++) {
            const int first = to.first_column + column + i / to.halves * 8;
            const float *pair = sums + first / 2 + (to.first_half + i % to.halves) * 2;
            typedef FW_VECTOR_OF(f32, 2) two;
            const two added =
                FW_ADDS_BIAS ? *(const two *)(bias + first + lane % 4 * 2) : two{{-0.F, -0.F}};
            pairs[i] = FW_EXPAND(fw_pack_, FW_FACTOR, )(pair[0] + added.lanes[0],
                                                        pair[1] + added.lanes[1]);
        }
        const int offset = handed_offset(row, column + block / to.halves * 8, to.columns);
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         to.address + offset),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
    }
}
#else
FW_INLINE void write_handed(destination to, const float *sums, const float *bias) {
    const int lane = (int)(fresh_thread() % WARP);
    FW_UNROLL for (int half = 0; half < to.halves; half++) {
        FW_UNROLL for (int column = 0; column < to.columns; column += 8) {
            const float *pair = sums + (to.first_column + column) / 2 + (to.first_half + half) * 2;
            const int offset = handed_offset(to.first_row + half * 8 + lane / 4,
                                             column + lane % 4 * 2, to.columns);
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to.address + offset),
                         "f"(pair[0]), "f"(pair[1]));
        }
    }
}
#endif
