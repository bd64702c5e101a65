/* The judge's comparison, on a CPU. */
#include "check.h"

#include "judge/compare.h"

static fw_distance compared(fw_compared slice) {
    fw_distance found;
    slice.scale = 1;
    slice.tolerance = 1e-4;
    CHECK(fw_compare(&slice, -1, NULL, &found) == FW_OK);
    return found;
}

static void test_floats(void) {
    const double output[] = {4, 2, NAN, INFINITY, 5, 99}, eager[] = {1, 2.5, NAN, 1, NAN, 0},
                 exact[] = {1, 2, NAN, 1, NAN, 0};
    const unsigned char aside[] = {0, 0, 0, 0, 0, 1};
    fw_distance found = compared((fw_compared){
        .output = output, .eager = eager, .exact = exact, .aside = aside, .count = 6});
    CHECK(found.error == 9 && found.eager_error == 0.25 && found.size == 5);
    CHECK(found.largest_difference == 3 && found.mismatches == 2 && found.not_close == 6);
}

static void test_integers_are_exact_past_53_bits(void) {
    const long long large = 1LL << 60, output[] = {large + 1, 3, 4}, eager[] = {large, 3, 5},
                    exact[] = {large, 2, 4};
    fw_distance found = compared((fw_compared){
        .output = output, .eager = eager, .exact = exact, .count = 3, .are_integers = 1});
    CHECK(found.mismatches == 1 && found.not_close == 1);
}

int main(void) {
    test_floats();
    test_integers_are_exact_past_53_bits();
    return 0;
}
