/* What a routine does to a whole array in place, for the dtype FW_T. The array is a stack of
 * `count` matrices, and one chain's elements lie `pitch` apart. */

#define SIGNATURE(name)                                                                   \
    FW_INLINE void FW_TYPED(fw_##name##_in_place_, )(FW_SCALAR * x, int pitch, int count, \
                                                     int height, int width)
#define EACH_MATRIX for (; count > 0; count--, x += (fw_i64)height * width * pitch)
#define X(i, j) x[((fw_i64)(i)*width + (j)) * pitch + c]
#define MULTIPLY_ADD FW_TYPED(fw_fma_, )

SIGNATURE(cumsum) {
    EACH_MATRIX for (int j = 0; j < width; j++) {
        /* As in PyTorch on a CPU, a long sum loses nothing on the way. */
        FW_FIELD fw_f64 total[FW_TILE_CHAINS];
        FW_EACH_CHAIN total[c] = 0;
        for (int i = 0; i < height; i++)
            FW_EACH_CHAIN X(i, j) = (FW_SCALAR)(total[c] += X(i, j));
    }
}

/* From the lower triangle. A matrix that is not positive definite leaves NaN on the diagonal. */
SIGNATURE(cholesky) {
    EACH_MATRIX for (int j = 0; j < width; j++) {
        FW_FIELD FW_SCALAR rest[FW_TILE_CHAINS], inverse[FW_TILE_CHAINS];
        for (int i = j; i < height; i++) {
            FW_EACH_CHAIN rest[c] = X(i, j);
            for (int k = 0; k < j; k++)
                FW_EACH_CHAIN rest[c] = MULTIPLY_ADD(-X(i, k), X(j, k), rest[c]);
            if (i == j)
                FW_EACH_CHAIN inverse[c] = 1 / FW_TYPED(FW_LIBM_, )(sqrt)(rest[c]);
            FW_EACH_CHAIN X(j, i) = 0;
            FW_EACH_CHAIN X(i, j) = rest[c] * inverse[c];
        }
    }
}

/* From the lower triangle. Each row comes from the finished rows above it. */
SIGNATURE(invert_lower) {
    EACH_MATRIX for (int i = 0; i < height; i++) {
        FW_FIELD FW_SCALAR sum[FW_TILE_CHAINS];
        FW_EACH_CHAIN X(i, i) = 1 / X(i, i);
        for (int j = 0; j < i; j++) {
            FW_EACH_CHAIN sum[c] = X(j, i) = 0;
            for (int k = j; k < i; k++)
                FW_EACH_CHAIN sum[c] = MULTIPLY_ADD(X(i, k), X(k, j), sum[c]);
            FW_EACH_CHAIN X(i, j) = -sum[c] * X(i, i);
        }
    }
}

/* Gauss-Jordan elimination, until the leading square is diagonal. Off that diagonal it is left
 * with no meaning. Each chain takes its largest pivot, and a swap negates one of the two rows, so
 * the determinant stays. */
SIGNATURE(eliminate) {
    EACH_MATRIX for (int k = 0; k < height; k++) {
        FW_FIELD FW_SCALAR factor[FW_TILE_CHAINS];
        FW_FIELD int swaps[FW_TILE_CHAINS];
        for (int i = k + 1; i < height; i++) {
            FW_EACH_CHAIN swaps[c] = fabs(X(i, k)) > fabs(X(k, k));
            for (int j = fw_any(swaps) ? k : width; j < width; j++)
                FW_EACH_CHAIN {
                    const FW_SCALAR upper = X(k, j), lower = X(i, j);
                    X(k, j) = swaps[c] ? lower : upper;
                    X(i, j) = swaps[c] ? -upper : lower;
                }
        }
        for (int i = 0; i < height; i++) {
            FW_EACH_CHAIN factor[c] = X(i, k) == 0 ? 0 : -X(i, k) / X(k, k);
            for (int j = i == k ? width : k + 1; j < width; j++)
                FW_EACH_CHAIN X(i, j) = MULTIPLY_ADD(factor[c], X(k, j), X(i, j));
        }
    }
}

#undef SIGNATURE
#undef EACH_MATRIX
#undef X
#undef MULTIPLY_ADD
