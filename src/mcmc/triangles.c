#include "mcmc/triangles.h"

#include <float.h>
#include <math.h>

double fw_dot(const double *a, const double *b, int64_t length) {
    double sum = 0;
    for (int64_t i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Of two rows, over the columns before `end`. */
static double dot_of_rows(fw_triangle matrix, int64_t i, int64_t j, int64_t end) {
    const int64_t first = fw_first_column(matrix, i);
    return fw_dot(fw_row(matrix, i) + first, fw_row(matrix, j) + first, end - first);
}

void fw_blend(fw_triangle to, double keep, fw_triangle from, double share) {
    for (int64_t i = 0; i < to.size; i++)
        for (int64_t j = fw_first_column(to, i); j <= i; j++)
            fw_row(to, i)[j] =
                (keep != 0 ? keep * fw_row(to, i)[j] : 0) + share * fw_row(from, i)[j];
}

void fw_add_outer_product(fw_triangle to, double weight, const double *vector) {
    for (int64_t i = 0; i < to.size; i++) {
        double *row = fw_row(to, i);
        const double scaled = weight * vector[i];
        for (int64_t j = fw_first_column(to, i); j <= i; j++)
            row[j] += scaled * vector[j];
    }
}

void fw_solve_lower(fw_triangle factor, double *vector) {
    for (int64_t i = 0; i < factor.size; i++) {
        const double *row = fw_row(factor, i);
        const int64_t first = fw_first_column(factor, i);
        vector[i] = (vector[i] - fw_dot(row + first, vector + first, i - first)) / row[i];
    }
}

void fw_multiply_transposed(fw_triangle factor, double *vector) {
    for (int64_t i = 0; i < factor.size; i++) {
        const double *row = fw_row(factor, i), own = vector[i];
        vector[i] = 0;
        for (int64_t j = fw_first_column(factor, i); j <= i; j++)
            vector[j] += row[j] * own;
    }
}

void fw_factor(fw_triangle matrix) {
    const double least_share = 1e-13;
    for (int64_t i = 0; i < matrix.size; i++) {
        double *row = fw_row(matrix, i);
        for (int64_t j = fw_first_column(matrix, i); j < i; j++)
            row[j] = (row[j] - dot_of_rows(matrix, i, j, j)) / fw_row(matrix, j)[j];
        const double least = fmax(least_share * row[i], DBL_MIN);
        row[i] = sqrt(fmax(row[i] - dot_of_rows(matrix, i, i, i), least));
    }
}

void fw_square(fw_triangle to, fw_triangle factor) {
    for (int64_t i = 0; i < to.size; i++)
        for (int64_t j = fw_first_column(to, i); j <= i; j++)
            fw_row(to, i)[j] = dot_of_rows(factor, i, j, j + 1);
}

void fw_invert_square(fw_triangle to, fw_triangle factor) {
    for (int64_t i = 0; i < factor.size; i++) {
        double *row = fw_row(factor, i);
        const int64_t first = fw_first_column(factor, i);
        /* This row of the factor's inverse comes from the finished ones above it. */
        row[i] = 1 / row[i];
        for (int64_t j = first; j < i; j++) {
            double sum = 0;
            for (int64_t k = j; k < i; k++)
                sum += row[k] * fw_row(factor, k)[j];
            row[j] = -sum * row[i];
        }
        for (int64_t j = first; j <= i; j++)
            fw_row(to, i)[j] = 0;
        for (int64_t j = first; j <= i; j++)
            for (int64_t k = first; k <= j; k++)
                fw_row(to, j)[k] += row[j] * row[k];
    }
}
