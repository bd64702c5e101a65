/* Attention's two kinds of product: of two tiles, which gives scores, and of weights in registers
 * with a tile. */

/* The products of pieces that float32 needs, the smallest first: the tensor cores round each sum
 * towards zero. */
#define EACH_PRODUCT FW_UNROLL for (int p = IS_SPLIT ? 0 : 5; p < 6; p++)
#define LEFT_PIECE (p == 0 ? 2 : p == 2 || p == 3)
#define RIGHT_PIECE (p == 1 ? 2 : p == 2 || p == 4)
#define PADDED(width) (TILES_IN(width, 32) * 32)

#define IF_COLUMNS(count, statement)  \
    if constexpr (columns == (count)) \
        statement;
#define EACH_COUNT(X) \
    X(32)             \
    X(48) X(64) X(80) X(96) X(112) X(128) X(144) X(160) X(176) X(192) X(208) X(224) X(240) X(256)

/* Cuts two floats exactly into three pairs of bfloat16. An infinity goes into the last piece, which
 * meets the other operand's first piece alone, and so no zero that stands for nothing. */
FW_INLINE void split_pair(float first, float second, fw_u32 *pieces, int stride) {
    fw_u32 bits[2][3];
    EACH_LANE {
        const float x = lane ? second : first;
        float bounded;
        asm("min.xorsign.abs.f32 %0, %1, %2;" : "=f"(bounded) : "f"(x), "f"(FW_FINITE_f32));
        const float high = __uint_as_float(__float_as_uint(bounded) & 0xffff0000);
        const float upper = __uint_as_float(__float_as_uint(bounded - high) & 0xffff0000);
        bits[lane][0] = __float_as_uint(high);
        bits[lane][1] = __float_as_uint(upper);
        bits[lane][2] = __float_as_uint(x - high - upper);
    }
    FW_UNROLL for (int piece = 0; piece < 3; piece++) {
        pieces[piece * stride] = __byte_perm(bits[0][piece], bits[1][piece], 0x7632);
    }
}

/* A product's left operand, in registers. */
typedef struct fragments {
    fw_u32 pairs[FW_PIECES * SCORES / 2];
} fragments;

FW_INLINE void pack(const float *weights, fragments *packed) {
    FW_UNROLL for (int i = 0; i < SCORES / 2; i++) {
        if (IS_SPLIT)
            split_pair(weights[2 * i], weights[2 * i + 1], packed->pairs + i, SCORES / 2);
        else
            packed->pairs[i] = FW_EXPAND(fw_pack_, FW_FACTOR, )(weights[2 * i], weights[2 * i + 1]);
    }
}

/* Keeps the compiler from moving a use of these registers across the instruction beside it. */
template <int count> FW_INLINE void pin(float *sums) {
    FW_UNROLL for (int i = 0; i < count; i++) {
        asm volatile("" : "+f"(sums[i])::"memory");
    }
}

template <int count> FW_INLINE void begin_products(float *sums) {
    pin<count>(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/* Until at most so many later groups of products are still under way. */
template <int pending, int count> FW_INLINE void await_products(float *sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
    pin<count>(sums);
}

/* Starts the product of a warpgroup's own tile with the transpose of a stage. Every pass adds a
 * score's pieces in the same order. */
template <int width, int columns = FW_TILE_N>
FW_INLINE void start_scores(fw_u32 own_tile, ring stage, float *sums) {
    const fw_u64 rows = swizzled_descriptor(own_tile, 0);
    const fw_u64 lines = swizzled_descriptor(stage_address(stage), 0);
    int adds = 0;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH_PRODUCT FW_UNROLL for (int k = 0; k < width; k += 16, adds = 1) {
        const int box = k / BOX_COLUMNS * FW_BOX_LINE_BYTES, within = k % BOX_COLUMNS * 2;
        const int own = BY_KEYS ? RIGHT_PIECE : LEFT_PIECE,
                  other = BY_KEYS ? LEFT_PIECE : RIGHT_PIECE;
        fw_u64 left =
            rows + (own * PIECE_BYTES(GROUP_ROWS, width) + box * GROUP_ROWS + within) / 16;
        fw_u64 right = lines + (other * PIECE_BYTES(columns, width) + box * columns + within) / 16;
#define OF_TILES(count) \
    IF_COLUMNS(count, ADD_PRODUCT(count, FW_PRODUCT_SHAPE, "1, 1, 0, 0", left, right, adds))
        EACH_COUNT(OF_TILES)
    }
    products_commit();
}

/* Starts adding the product of weights with so many columns of a stage, from the start of a box. */
template <int width, int columns = PADDED(width)>
FW_INLINE void start_mix(fragments *weights, ring stage, float *sums, int box = 0, int adds = 1) {
    constexpr int box_bytes = FW_TILE_N * FW_BOX_LINE_BYTES;
    const fw_u64 lines = swizzled_descriptor(stage_address(stage) + box * box_bytes, box_bytes);
    FW_UNROLL for (int i = 0; i < FW_PIECES * SCORES / 2; i++) {
        asm volatile("" : "+r"(weights->pairs[i])::"memory");
    }
    begin_products<columns / 2>(sums);
    EACH_PRODUCT FW_UNROLL for (int k = 0; k < FW_TILE_N; k += 16, adds = 1) {
        const fw_u32 *left = weights->pairs + LEFT_PIECE * SCORES / 2 + k / 4;
        fw_u64 right =
            lines + (RIGHT_PIECE * PIECE_BYTES(FW_TILE_N, width) + k * FW_BOX_LINE_BYTES) / 16;
#define OF_FRAGMENTS(count) \
    IF_COLUMNS(count, ADD_HELD_PRODUCT(count, FW_PRODUCT_SHAPE, "1, 1, 1", left, right, adds))
        EACH_COUNT(OF_FRAGMENTS)
    }
    products_commit();
}

/* Adds the product of weights with a stage. In float32 each step's sum then moves to an ordinary
 * float, and otherwise the product may still be under way. */
template <int width, int box = 0> FW_INLINE void mix(fragments *weights, ring stage, float *sums) {
    constexpr int left = PADDED(width) - box * BOX_COLUMNS;
    if constexpr (!IS_SPLIT) {
        start_mix<width>(weights, stage, sums);
    } else if constexpr (left > 0) {
        constexpr int columns = left < BOX_COLUMNS ? left : BOX_COLUMNS;
        float part[columns / 2];
        start_mix<width, columns>(weights, stage, part, box, 0);
        await_products<0, columns / 2>(part);
        FW_UNROLL for (int i = 0; i < columns / 2; i++) {
            sums[box * BOX_COLUMNS / 2 + i] += part[i];
        }
        mix<width, box + 1>(weights, stage, sums);
    }
}

template <int width> FW_INLINE void await_mix(float *sums) {
    if (!IS_SPLIT)
        await_products<0, PADDED(width) / 2>(sums);
}
