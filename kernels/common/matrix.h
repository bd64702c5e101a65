/* One matrix of attention's operands or results. */

typedef FW_EXPAND(fw_stored_, FW_DTYPE, ) stored;

typedef struct matrix {
    stored *start;
    fw_i64 pitch;
    fw_u32 digits[2]; /* its place among the others, as a tensor map counts it */
} matrix;

FW_INLINE matrix matrix_at(stored *first, fw_i64 pitch, fw_u32 digit, fw_i64 stride,
                           fw_u32 other_digit, fw_i64 other_stride) {
    const matrix found = {
        first + digit * stride + other_digit * other_stride, pitch, {digit, other_digit}};
    return found;
}
