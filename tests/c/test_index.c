/* Index arithmetic, against plain integer arithmetic on random chains of views. */
#include "check.h"
#include "lower/layout.h"
#include "lower/stride.h"

enum { ROWS_A_BATCH = 48, CHAIN = 3, LOW = 2, HIGH = 5 };

static int64_t evaluate(const fw_indexes *indexes, int number, int64_t row, int64_t batch) {
    const fw_index *index = fw_index_at(indexes, number);
    int64_t total = fw_size_at(index->offset, batch);
    for (int i = 0; i < index->term_count; i++) {
        const fw_term *term = &index->terms[i];
        int64_t value = term->source < 0 ? row : evaluate(indexes, term->source, row, batch);
        int64_t extent = fw_size_at(term->extent, batch);
        if (term->kind == FW_GUARD)
            value = value >= 0 && value < extent ? value : 0;
        else
            value /= fw_size_at(term->divisor, batch);
        if (term->kind == FW_DIGIT && fw_term_wraps(indexes, term))
            value %= extent;
        total += value * fw_size_at(term->scale, batch);
    }
    return total;
}

static int64_t address(const fw_node *view, int64_t flat, int64_t batch) {
    int64_t total = fw_size_at(view->attributes.offset, batch);
    for (int64_t axis = view->shape.rank - 1; axis >= 0; axis--) {
        int64_t extent = fw_size_at(view->shape.extents[axis], batch);
        total += flat % extent * fw_size_at(view->attributes.strides[axis], batch);
        flat /= extent;
    }
    return total;
}

/* All the rows in some shape, with two axes swapped and one perhaps flipped or broadcast. */
static fw_node random_view(void) {
    static const int64_t shapes[][3] = {{2, 3, 8}, {4, 12, 1}, {6, 2, 4}, {16, 1, 3}, {3, 4, 4}};
    const int64_t *extents = shapes[random_below(FW_COUNT(shapes))];
    fw_node view = {.op = FW_VIEW, .shape.rank = 3};
    fw_size *sizes = view.shape.extents, *strides = view.attributes.strides;
    int64_t batched = random_below(3), other = random_below(3), changed = random_below(6);
    for (int axis = 0; axis < 3; axis++)
        sizes[axis] = axis == batched ? (fw_size){0, extents[axis]} : fw_fixed(extents[axis]);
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
    const fw_size rows = {0, ROWS_A_BATCH};
    fw_indexes indexes = {arena, {LOW, HIGH}, rows, fw_fixed(1), .interned.arena = arena};
    fw_node views[CHAIN];
    int64_t start = random_below(2) * random_below(20);
    int index = fw_index_add(&indexes, fw_index_variable(&indexes, FW_ROW),
                             fw_index_constant(&indexes, fw_fixed(start)), fw_fixed(-1));
    index = fw_index_guard(&indexes, index, rows);
    for (int i = 0; i < CHAIN; i++) {
        views[i] = random_view();
        index = fw_view_index(&indexes, &views[i], index);
    }
    fw_stride stride = fw_index_stride(&indexes, index, FW_ROW, &(fw_batch_alignment){0});
    for (int64_t batch = LOW; batch <= HIGH; batch++)
        for (int64_t row = start; row < ROWS_A_BATCH * batch; row++) {
            int64_t expected = row - start;
            for (int i = 0; i < CHAIN; i++)
                expected = address(&views[i], expected, batch);
            CHECK(evaluate(&indexes, index, row, batch) == expected);
            if (row > start && (!stride.period || row % stride.period))
                CHECK(expected - evaluate(&indexes, index, row - 1, batch) ==
                      fw_size_at(stride.step, batch));
            if (fw_size_is(stride.step, 1) && stride.period > 1 &&
                stride.alignment % stride.period == 0)
                CHECK((expected - row) % stride.period == 0);
        }
}

static void transposes_cancel(void *arena) {
    fw_indexes indexes = {arena, {LOW, HIGH}, {0, 6}, fw_fixed(1), .interned.arena = arena};
    fw_node there = {.shape = {2, {{6, 0}, {0, 1}}}, .attributes.strides = {{1, 0}, {6, 0}}};
    fw_node back = {.shape = {2, {{0, 1}, {6, 0}}}, .attributes.strides = {{1, 0}, {0, 1}}};
    int row = fw_index_variable(&indexes, FW_ROW), moved = fw_view_index(&indexes, &there, row);
    CHECK(moved != row && fw_view_index(&indexes, &back, moved) == row);
}

int main(void) {
    fw_arena arena = {0};
    CHECK(fw_try(transposes_cancel, &arena) == FW_OK);
    for (int trial = 0; trial < 2000; trial++) {
        CHECK(fw_try(check_chain, &arena) == FW_OK);
        fw_arena_clear(&arena);
    }
    return 0;
}
