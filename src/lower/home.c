#include "lower/home.h"

#include "lower/layout.h"

int fw_index_at_home(fw_indexes *indexes, fw_home home, fw_size elements, int flat) {
    if (!home.run)
        return flat;
    fw_node window = {.shape = {2, {[1] = fw_fixed(home.run)}},
                      .attributes.strides = {fw_fixed(home.pitch), fw_fixed(1)},
                      .attributes.offset = fw_fixed(home.offset)};
    fw_size_divide(elements, fw_fixed(home.run), &window.shape.extents[0]);
    return fw_view_index(indexes, &window, flat);
}

bool fw_move_home(fw_home home, fw_operand *operand) {
    if (!home.run)
        return true;
    const int64_t offset = operand->offset.fixed;
    /* The last place in a run that the axes within one reach. */
    int64_t reach = offset % home.run;
    bool fits = !operand->offset.varying;
    operand->offset = fw_fixed(home.offset + offset / home.run * home.pitch + reach);
    for (int axis = 0; axis < operand->shape.rank; axis++) {
        const fw_size extent = operand->shape.extents[axis];
        fw_size *stride = &operand->strides[axis], runs;
        if (fw_size_divide(*stride, fw_fixed(home.run), &runs)) {
            *stride = fw_size_multiply(runs, fw_fixed(home.pitch));
        } else if (!fw_size_is(extent, 1)) {
            fits &= !extent.varying && fw_if_fixed(*stride) > 0;
            reach += (extent.fixed - 1) * stride->fixed;
        }
    }
    return fits && reach < home.run;
}
