/* How far an output is from eager's and from the float64 reference. It shares no code with the
 * kernels that it judges. The includer defines FW_INLINE. */
#ifndef FW_DISTANCE_H
#define FW_DISTANCE_H

enum { FW_DISTANCE_BLOCKS = 512, FW_DISTANCE_THREADS = 256 };

typedef struct fw_distance {
    /* Sums of squares over the finite elements: the two errors, and the reference. */
    double error, eager_error, size;
    double largest_difference;
    /* Integers and values that are not finite, where they are not eager's. */
    double mismatches;
    /* Elements that torch.allclose(eager, output) would refuse. */
    double not_close;
} fw_distance;

typedef struct fw_compared {
    const void *output, *eager, *exact; /* of double, or of long long */
    const unsigned char *aside;         /* may be NULL */
    long long count, are_integers;
    double scale; /* of each term, so that its square is in range */
    double tolerance;
    fw_distance *partials; /* on a GPU, one for each block */
} fw_compared;

FW_INLINE void fw_merge_distance(fw_distance *sum, const fw_distance *next) {
    sum->error += next->error;
    sum->eager_error += next->eager_error;
    sum->size += next->size;
    if (next->largest_difference > sum->largest_difference)
        sum->largest_difference = next->largest_difference;
    sum->mismatches += next->mismatches;
    sum->not_close += next->not_close;
}

FW_INLINE double fw_compared_value(const fw_compared *in, const void *values, long long at) {
    return in->are_integers ? (double)((const long long *)values)[at]
                            : ((const double *)values)[at];
}

FW_INLINE double fw_squared(const fw_compared *in, double term) {
    return (term * in->scale) * (term * in->scale);
}

FW_INLINE void fw_add_distance(fw_distance *sum, const fw_compared *in, long long at) {
    const double output = fw_compared_value(in, in->output, at),
                 eager = fw_compared_value(in, in->eager, at),
                 exact = fw_compared_value(in, in->exact, at);
    const int are_finite = isfinite(output) && isfinite(eager);
    fw_distance next = {0, 0, 0, 0, 0, 0};
    next.not_close = output != eager &&
                     !(are_finite && fabs(eager - output) <= in->tolerance * (1 + fabs(output)));
    if (in->aside && in->aside[at]) {
        sum->not_close += next.not_close;
        return;
    }
    if (in->are_integers) {
        const long long whole = ((const long long *)in->output)[at];
        next.mismatches = whole != ((const long long *)in->eager)[at] &&
                          whole != ((const long long *)in->exact)[at];
        next.largest_difference = next.mismatches * fabs(output - exact);
    } else if (!are_finite) {
        next.mismatches = output != eager && !(isnan(output) && isnan(eager));
    } else if (isfinite(exact)) {
        next.error = fw_squared(in, output - exact);
        next.eager_error = fw_squared(in, eager - exact);
        next.size = fw_squared(in, exact);
        next.largest_difference = fabs(output - exact);
    }
    fw_merge_distance(sum, &next);
}

#endif
