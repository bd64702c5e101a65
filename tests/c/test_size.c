/* Polynomial sizes, against plain integer arithmetic at every point of small ranges. */
#include "base/error.h"
#include "check.h"
#include "graph/size.h"

enum { SYMBOLS = 3, SIDE = 3, POINTS = SIDE * SIDE * SIDE };

static fw_size random_size(void) {
    fw_polynomial sum;
    fw_make_zero(&sum);
    for (int64_t terms = random_below(4); terms > 0; terms--) {
        fw_monomial next = {0, random_below(13) - 4};
        for (int64_t degree = random_below(3); degree > 0; degree--)
            next.powers += fw_powers_of_symbol((int)random_below(SYMBOLS));
        fw_add_monomial(&sum, next);
    }
    return fw_size_of(&sum);
}

static void check_pair(void *proofs) {
    const fw_size a = random_size(), b = random_size(), product = fw_size_multiply(a, b);
    fw_size quotient;
    CHECK(fw_size_equal(fw_size_subtract(fw_size_add(a, b), b), a));
    CHECK(fw_size_is(b, 0) ||
          (fw_size_divide(product, b, &quotient) && fw_size_equal(quotient, a)));
    CHECK(!fw_size_divide(a, b, &quotient) || fw_size_equal(fw_size_multiply(quotient, b), a));
    fw_ranges ranges = {0};
    for (int symbol = 0; symbol < SYMBOLS; symbol++) {
        ranges.low.of[symbol] = 1 + random_below(5);
        ranges.high.of[symbol] = ranges.low.of[symbol] + SIDE - 1;
    }
    const bool is_at_most = fw_is_at_most(a, b, &ranges);
    *(int *)proofs += is_at_most && (a.form || b.form);
    for (int point = 0; point < POINTS; point++) {
        fw_sizes sizes = ranges.low;
        for (int symbol = 0, rest = point; symbol < SYMBOLS; symbol++, rest /= SIDE)
            sizes.of[symbol] += rest % SIDE;
        const int64_t left = fw_size_at(a, sizes), right = fw_size_at(b, sizes);
        CHECK(fw_size_at(product, sizes) == left * right);
        CHECK(!is_at_most || left <= right);
        CHECK(llabs(left) <= fw_size_magnitude(a, &ranges));
    }
}

static void square_again_and_again(void *unused) {
    (void)unused;
    fw_size size = fw_linear(0, 1);
    for (int i = 0; i < 3; i++)
        size = fw_size_multiply(size, size);
}

int main(void) {
    int proofs = 0;
    for (int trial = 0; trial < 20000; trial++)
        CHECK(fw_try(check_pair, &proofs) == FW_OK);
    CHECK(proofs > 5000);
    CHECK(fw_try(square_again_and_again, NULL) == FW_INVALID);
    return 0;
}
