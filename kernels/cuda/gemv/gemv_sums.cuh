/* A warp's sums in the GEMV: by tensor cores in half precision, and otherwise in plain float32. */

#if FW_IS_EXACT
typedef struct sums {
    float of[GROUPS][FW_MOST_M];
} sums;

/* `right` gives a group's weights in this run. */
template <typename Right>
FW_INLINE void add_run(const fw_arguments *a, int run, const char *left, Right right, sums *all) {
    EACH_GROUP {
        const factors line = right(group);
        FW_UNROLL for (int row = 0; row < FW_MOST_M && row < FW_M; row++) {
            const factors own = ((const factors *)(left + row * RUN_BYTES))[LANE % 4];
            float sum = -0.F;
            FW_UNROLL for (int i = 0; i < FW_WEIGHT_VECTOR; i++) {
                sum = fmaf(__uint_as_float(own.words[i]), __uint_as_float(line.words[i]), sum);
            }
            all->of[group][row] += sum;
        }
    }
}

FW_INLINE void store_sums(const sums *all, float (*to)[LINES]) {
    EACH_GROUP FW_UNROLL for (int row = 0; row < FW_MOST_M; row++) {
        float sum = all->of[group][row];
        sum += __shfl_xor_sync(~0U, sum, 1);
        sum += __shfl_xor_sync(~0U, sum, 2);
        if (LANE % 4 == 0)
            to[row][group * 8 + LANE / 4] = sum;
    }
}
#else
#define ROW_TILES TILES_IN(FW_MOST_M, 16)
/* With few groups, several sums of each keep the products from waiting for each other. */
#define CHAINS TILES_IN(4, GROUPS *ROW_TILES)
#define EACH_ROW_TILE FW_UNROLL for (int top = 0; top < ROW_TILES; top++)
#define PRODUCT_OF(type) PRODUCT_OF_NAME(type)
#define PRODUCT_OF_NAME(type)                                \
    "mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type \
    ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"

typedef struct sums {
    float of[GROUPS][ROW_TILES][CHAINS][4];
} sums;

/* A product sums over K in any order, so each lane gives it adjacent values of both factors. Rows
 * past the end repeat the last, and are dropped. */
template <typename Right>
FW_INLINE void add_run(const fw_arguments *a, int run, const char *left, Right right, sums *all) {
    factors rows[2 * ROW_TILES] = {};
    FW_UNROLL for (int i = 0; 8 * i < FW_MOST_M; i++) {
        rows[i] =
            ((const factors *)(left + min(8 * i + LANE / 4, FW_MOST_M - 1) * RUN_BYTES))[LANE % 4];
    }
    EACH_GROUP {
        const factors line = right(group);
        EACH_ROW_TILE FW_UNROLL for (int i = 0; i < FW_WEIGHT_VECTOR / 2; i += 2) {
            float *sum = all->of[group][top][(run * FW_WEIGHT_VECTOR / 4 + i / 2) % CHAINS];
            const fw_u32 *upper = rows[2 * top].words + i, *lower = rows[2 * top + 1].words + i;
            asm(PRODUCT_OF(FW_FACTOR)
                : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(line.words[i]),
                  "r"(line.words[i + 1]));
        }
    }
}

FW_INLINE void store_sums(const sums *all, float (*to)[LINES]) {
    EACH_GROUP EACH_ROW_TILE FW_UNROLL for (int i = 0; i < 4; i++) {
        const int row = top * 16 + i / 2 * 8 + LANE / 4;
        float sum = all->of[group][top][0][i];
        FW_UNROLL for (int chain = 1; chain < CHAINS; chain++) {
            sum += all->of[group][top][chain][i];
        }
        if (row < FW_MOST_M)
            to[row][group * 8 + LANE % 4 * 2 + i % 2] = sum;
    }
}
#endif
