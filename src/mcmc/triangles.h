/* Small symmetric and lower-triangular matrices on the host. One that is dense is a square whose
 * lower triangle counts, and any other is a diagonal. */
#ifndef FW_MCMC_TRIANGLES_H
#define FW_MCMC_TRIANGLES_H

#include <stdbool.h>
#include <stdint.h>

typedef struct fw_triangle {
    double *items;
    int64_t size;
    bool is_dense;
} fw_triangle;

/* Row i, to be indexed by column from fw_first_column to i. */
static inline double *fw_row(fw_triangle matrix, int64_t i) {
    return matrix.items + (matrix.is_dense ? i * matrix.size : 0);
}

static inline int64_t fw_first_column(fw_triangle matrix, int64_t i) {
    return matrix.is_dense ? 0 : i;
}

double fw_dot(const double *a, const double *b, int64_t length);

/* to = keep * to + share * from */
void fw_blend(fw_triangle to, double keep, fw_triangle from, double share);
void fw_add_outer_product(fw_triangle to, double weight, const double *vector);

/* In place: the vector that the factor takes to this one. */
void fw_solve_lower(fw_triangle factor, double *vector);
/* In place: the factor's transpose times the vector. */
void fw_multiply_transposed(fw_triangle factor, double *vector);

/* In place: the Cholesky factor. Rounding may leave a pivot that is not positive, which is raised.
 */
void fw_factor(fw_triangle matrix);
/* The factor times its transpose, and the inverse of that. The second ruins the factor. */
void fw_square(fw_triangle to, fw_triangle factor);
void fw_invert_square(fw_triangle to, fw_triangle factor);

#endif
