/* Index arithmetic, against plain integer arithmetic on random chains of views. */
#include "check.h"
#include "lower/layout.h"
#include "lower/stride.h"

enum { FIXED_ROWS = 48, CHAIN = 3, LOW = 2, HIGH = 4, FACTORS = 2 };

static const fw_ranges ranges = {{{LOW, LOW}}, {{HIGH, HIGH}}};

/* A multiple of one of two symbols, perhaps with a constant. */
static fw_size random_factor(void) {
    fw_polynomial sum;
    fw_make_zero(&sum);
    fw_add_monomial(&sum, (fw_monomial){fw_powers_of_symbol((int)random_below(2)), 1});
    fw_add_monomial(&sum, (fw_monomial){0, random_below(2) ? 0 : random_below(4) - 1});
    return fw_size_of(&sum);
}

static int64_t evaluate(const fw_indexes *indexes, int number, int64_t row, fw_sizes sizes) {
    const fw_index *index = fw_index_at(indexes, number);
    int64_t total = fw_size_at(index->offset, sizes);
    for (int i = 0; i < index->term_count; i++) {
        const fw_term *term = &index->terms[i];
        int64_t value = term->source < 0 ? row : evaluate(indexes, term->source, row, sizes);
        int64_t extent = fw_size_at(term->extent, sizes);
        if (term->kind == FW_GUARD)
            value = value >= 0 && value < extent ? value : 0;
        else
            value /= fw_size_at(term->divisor, sizes);
        if (term->kind == FW_DIGIT && fw_term_wraps(indexes, term))
            value %= extent;
        total += value * fw_size_at(term->scale, sizes);
    }
    return total;
}

static int64_t address(const fw_node *view, int64_t flat, fw_sizes sizes) {
    int64_t total = fw_size_at(view->attributes.offset, sizes);
    for (int64_t axis = view->shape.rank - 1; axis >= 0; axis--) {
        int64_t extent = fw_size_at(view->shape.extents[axis], sizes);
        total += flat % extent * fw_size_at(view->attributes.strides[axis], sizes);
        flat /= extent;
    }
    return total;
}

/* All the rows in some shape, with two axes swapped and one perhaps flipped or broadcast. */
static fw_node random_view(const fw_size *factors) {
    static const int64_t shapes[][3] = {{2, 3, 8}, {4, 12, 1}, {6, 2, 4}, {16, 1, 3}, {3, 4, 4}};
    const int64_t *extents = shapes[random_below(FW_COUNT(shapes))];
    fw_node view = {.op = FW_VIEW, .shape.rank = 3};
    fw_size *sizes = view.shape.extents, *strides = view.attributes.strides;
    int64_t other = random_below(3), changed = random_below(6);
    for (int axis = 0; axis < 3; axis++)
        sizes[axis] = fw_fixed(extents[axis]);
    for (int i = 0; i < FACTORS; i++) {
        fw_size *extent = &sizes[random_below(3)];
        *extent = fw_size_multiply(*extent, factors[i]);
    }
    fw_shape_strides(&view.shape, strides);
    fw_size size = sizes[0], stride = strides[0];
    sizes[0] = sizes[other];
    strides[0] = strides[other];
    sizes[other] = size;
    strides[other] = stride;
    if (changed < 2) {
        fw_size last = fw_size_subtract(sizes[changed], fw_fixed(1));
        view.attributes.offset = fw_size_multiply(strides[changed], last);
        strides[changed] = fw_size_multiply(strides[changed], fw_fixed(-1));
    } else if (changed == 2) {
        strides[changed] = fw_fixed(0);
    }
    return view;
}

static void check_chain(void *arena) {
    const fw_size factors[] = {random_factor(), random_below(3) ? random_factor() : fw_fixed(1)};
    const fw_size rows =
        fw_size_multiply(fw_fixed(FIXED_ROWS), fw_size_multiply(factors[0], factors[1]));
    fw_indexes indexes = {arena, ranges, rows, fw_fixed(1), .interned.arena = arena};
    fw_node views[CHAIN];
    int64_t start = random_below(2) * random_below(20);
    int index = fw_index_add(&indexes, fw_index_variable(&indexes, FW_ROW),
                             fw_index_constant(&indexes, fw_fixed(start)), fw_fixed(-1));
    index = fw_index_guard(&indexes, index, rows);
    for (int i = 0; i < CHAIN; i++) {
        views[i] = random_view(factors);
        index = fw_view_index(&indexes, &views[i], index);
    }
    fw_stride stride = fw_index_stride(&indexes, index, FW_ROW, &(fw_alignment){0});
    for (int trial = 0; trial < 3; trial++) {
        const fw_sizes sizes = {
            {LOW + random_below(HIGH - LOW + 1), LOW + random_below(HIGH - LOW + 1)}};
        for (int64_t row = start; row < fw_size_at(rows, sizes);
             row += 1 + random_below(1 + row / 4)) {
            int64_t expected = row - start;
            for (int i = 0; i < CHAIN; i++)
                expected = address(&views[i], expected, sizes);
            CHECK(evaluate(&indexes, index, row, sizes) == expected);
            if (row > start && (!stride.period || row % stride.period))
                CHECK(expected - evaluate(&indexes, index, row - 1, sizes) ==
                      fw_size_at(stride.step, sizes));
            if (fw_size_is(stride.step, 1) && stride.period > 1 &&
                stride.alignment % stride.period == 0)
                CHECK((expected - row) % stride.period == 0);
        }
    }
}

static void transposes_cancel(void *arena) {
    const fw_size one = fw_fixed(1), a = random_factor(),
                  b = random_below(2) ? fw_fixed(6) : random_factor();
    fw_indexes indexes = {arena, ranges, fw_size_multiply(a, b), one, .interned.arena = arena};
    fw_node there = {.shape = {2, {b, a}}, .attributes.strides = {one, b}};
    fw_node back = {.shape = {2, {a, b}}, .attributes.strides = {one, a}};
    int row = fw_index_variable(&indexes, FW_ROW), moved = fw_view_index(&indexes, &there, row);
    CHECK(moved != row && fw_view_index(&indexes, &back, moved) == row);
}

int main(void) {
    fw_arena arena = {0};
    for (int trial = 0; trial < 2000; trial++) {
        CHECK(fw_try(transposes_cancel, &arena) == FW_OK);
        CHECK(fw_try(check_chain, &arena) == FW_OK);
        fw_arena_clear(&arena);
    }
    return 0;
}
