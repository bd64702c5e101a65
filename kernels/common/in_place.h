/* What a routine does to a whole array in place, for the dtype FW_T. The array is a stack of
 * `count` matrices, and one chain's elements lie `pitch` apart. So many `lanes` share it: one, or a
 * whole team. */

#define SIGNATURE(name)                                                                   \
    FW_INLINE void FW_TYPED(fw_##name##_in_place_, )(FW_SCALAR * x, int pitch, int lanes, \
                                                     int count, int height, int width)
#define EACH_MATRIX for (; count > 0; count--, x += (fw_i64)height * width * pitch)
#define X(i, j) x[((fw_i64)(i)*width + (j)) * pitch + c]
#define MULTIPLY_ADD FW_TYPED(fw_fma_, )
#define LANE (lanes > 1 ? (int)FW_LANE : 0)
#define SHARE(i, first, end) for (int i = (first) + LANE; i < (end); i += lanes)
#define MEET         \
    if (lanes > 1) { \
        FW_MEET();   \
    }

/* As in PyTorch on a CPU, a long sum loses nothing on the way. */
SIGNATURE(cumsum) {
    FW_FIELD fw_f64 total[FW_TILE_CHAINS];
    if (lanes == 1 || count * width > height) {
        SHARE(line, 0, count * width) {
            const int top = line / width * height, j = line % width;
            FW_EACH_CHAIN total[c] = 0;
            for (int i = top; i < top + height; i++)
                FW_EACH_CHAIN X(i, j) = (FW_SCALAR)(total[c] += X(i, j));
        }
        MEET;
        return;
    }
    /* An odd run keeps the lanes to different banks of shared memory. */
    const int run = (height + lanes - 1) / lanes | 1, first = LANE * run;
    const int end = first + run < height ? first + run : height;
    EACH_MATRIX for (int j = 0; j < width; j++) FW_EACH_CHAIN {
        total[c] = 0;
        for (int i = first; i < end; i++)
            total[c] += X(i, j);
        total[c] = FW_SUM_OF_EARLIER_LANES(total[c]);
        for (int i = first; i < end; i++)
            X(i, j) = (FW_SCALAR)(total[c] += X(i, j));
    }
    MEET;
}

/* From the lower triangle. A matrix that is not positive definite leaves NaN on the diagonal.
 * Meanwhile the upper triangle mirrors the factor, so that lanes read neighbouring elements. */
SIGNATURE(cholesky) {
    EACH_MATRIX {
        FW_FIELD FW_SCALAR rest[FW_TILE_CHAINS], pivot[FW_TILE_CHAINS], inverse[FW_TILE_CHAINS];
        for (int j = 0; j < width; j++) {
            FW_EACH_CHAIN pivot[c] = X(j, j);
            for (int k = 0; k < j; k++)
                FW_EACH_CHAIN pivot[c] = MULTIPLY_ADD(-X(j, k), X(j, k), pivot[c]);
            FW_EACH_CHAIN inverse[c] = 1 / FW_TYPED(FW_LIBM_, )(sqrt)(pivot[c]);
            SHARE(i, j + 1, height) {
                FW_EACH_CHAIN rest[c] = X(i, j);
                for (int k = 0; k < j; k++)
                    FW_EACH_CHAIN rest[c] = MULTIPLY_ADD(-X(k, i), X(j, k), rest[c]);
                FW_EACH_CHAIN X(i, j) = X(j, i) = rest[c] * inverse[c];
            }
            MEET;
            if (LANE == 0)
                FW_EACH_CHAIN X(j, j) = pivot[c] * inverse[c];
        }
        for (int i = 0; i < height; i++)
            SHARE(j, i + 1, width) FW_EACH_CHAIN X(i, j) = 0;
    }
    MEET;
}

/* From the lower triangle. Each row comes from the finished rows above it, and waits in the upper
 * triangle until its old elements have all been read. */
SIGNATURE(invert_lower) {
    EACH_MATRIX for (int i = 0; i < height; i++) {
        FW_FIELD FW_SCALAR sum[FW_TILE_CHAINS], inverse[FW_TILE_CHAINS];
        FW_EACH_CHAIN inverse[c] = 1 / X(i, i);
        SHARE(j, 0, i) {
            FW_EACH_CHAIN sum[c] = 0;
            for (int k = j; k < i; k++)
                FW_EACH_CHAIN sum[c] = MULTIPLY_ADD(X(i, k), X(k, j), sum[c]);
            FW_EACH_CHAIN X(j, i) = -sum[c] * inverse[c];
        }
        MEET;
        SHARE(j, 0, i) FW_EACH_CHAIN {
            X(i, j) = X(j, i);
            X(j, i) = 0;
        }
        if (LANE == 0)
            FW_EACH_CHAIN X(i, i) = inverse[c];
        MEET;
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
            if (!fw_any(swaps))
                continue;
            MEET;
            SHARE(j, k, width) FW_EACH_CHAIN {
                const FW_SCALAR upper = X(k, j), lower = X(i, j);
                X(k, j) = swaps[c] ? lower : upper;
                X(i, j) = swaps[c] ? -upper : lower;
            }
            MEET;
        }
        for (int i = 0; i < height; i++) {
            FW_EACH_CHAIN factor[c] = X(i, k) == 0 ? 0 : -X(i, k) / X(k, k);
            SHARE(j, i == k ? width : k + 1, width)
            FW_EACH_CHAIN X(i, j) = MULTIPLY_ADD(factor[c], X(k, j), X(i, j));
        }
        MEET;
    }
}

#undef SIGNATURE
#undef EACH_MATRIX
#undef X
#undef MULTIPLY_ADD
#undef LANE
#undef SHARE
#undef MEET
