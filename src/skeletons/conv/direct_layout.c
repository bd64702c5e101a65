/* Where a tiling puts a convolution's positions, and how much work that makes. */
#include "base/integer.h"
#include "skeletons/conv/direct.h"

int64_t fw_box_step(const fw_convolution *conv, const fw_direct_axis *laid, int axis, int box,
                    int level) {
    int64_t step = box == conv->level_count ? laid->gap * laid->residues
                                            : conv->levels[box].windows[axis].dilation;
    /* A step beyond this is never taken: see fw_lay_out_axis. */
    for (int below = box - 1; below > level; below--)
        step = fw_min(step, INT32_MAX) * conv->levels[below].windows[axis].stride;
    return step;
}

static bool lay_out_tasks(const fw_convolution *conv, const fw_direct_tiling *tiling, int axis,
                          fw_direct_axis *laid) {
    int64_t extent = fw_output_level(conv)->extents[axis];
    int64_t box = tiling->boxes[conv->level_count][axis], up = laid->taps.up;
    for (int level = 1; level < conv->level_count; level++)
        up /= fw_gcd(up, conv->levels[level].windows[axis].stride);
    laid->residues = fw_min(up, extent);
    int64_t fewest = extent / laid->residues, most = fw_ceil_divide(extent, laid->residues);
    bool spread = tiling->is_spread && axis == FW_SPACE - 1;
    laid->gap = spread ? fewest / box : 1;
    laid->span = (box - 1) * laid->gap + 1;
    laid->step = spread ? 1 : box;
    laid->tasks = fw_ceil_divide(most - laid->span, laid->step) + 1;
    return box <= fewest;
}

/* Also takes the tile's own length off the highest corner. */
static bool lay_out_phases(const fw_convolution *conv, const fw_direct_tiling *tiling, int axis,
                           fw_direct_axis *laid) {
    int64_t up = laid->taps.up, spacing = up, stride = 1;
    for (int box = 1; box <= conv->level_count; box++) {
        int64_t size = tiling->boxes[box][axis];
        int64_t step = size > 1 ? fw_box_step(conv, laid, axis, box, 0) : 0;
        if (!laid->is_unrolled && step % up)
            return false;
        laid->highest_corner -= (size - 1) * step * laid->taps.down;
        if (box == conv->level_count)
            break;
        fw_window window = conv->levels[box].windows[axis];
        if (size < window.size)
            spacing = fw_gcd(spacing, size * window.dilation % up * stride);
        stride = stride * window.stride % up;
    }
    spacing = laid->is_unrolled ? fw_gcd(spacing, stride) : up;
    laid->cases = up / spacing;
    laid->first_phase =
        laid->lowest_corner - fw_floor_divide(laid->lowest_corner, spacing) * spacing;
    return true;
}

bool fw_lay_out_axis(const fw_convolution *conv, const fw_direct_tiling *tiling, int axis,
                     fw_direct_axis *laid) {
    *laid = (fw_direct_axis){.taps = fw_taps_of(conv, axis),
                             .is_unrolled = axis >= FW_SPACE - tiling->unrolled_axes,
                             .input_extent = conv->input.extents[axis]};
    int64_t low = 0, high = fw_output_level(conv)->extents[axis] - 1;
    if (high > INT32_MAX || !lay_out_tasks(conv, tiling, axis, laid))
        return false;
    for (int level = conv->level_count - 1; level > 0; level--) {
        fw_window window = conv->levels[level].windows[axis];
        int64_t box = tiling->boxes[level][axis];
        low = low * window.stride - window.padding;
        high = high * window.stride - window.padding +
               (fw_ceil_divide(window.size, box) * box - 1) * window.dilation;
        laid->strays[level - 1] = low < 0 || high >= conv->levels[level - 1].extents[axis];
        if (box > window.size || fw_max(-low, high) > INT32_MAX)
            return false;
    }
    const fw_taps *taps = &laid->taps;
    int64_t last_tap = (taps->count - 1) * taps->step;
    low = laid->lowest_corner = low * taps->down + taps->shift;
    high = laid->highest_corner = high * taps->down + taps->shift;
    low += fw_min(last_tap, 0);
    high += fw_max(last_tap, 0);
    laid->is_checked =
        fw_ceil_divide(low, taps->up) < 0 || fw_floor_divide(high, taps->up) >= laid->input_extent;
    laid->reach = fw_max(-low, high) + taps->up;
    return laid->reach <= INT32_MAX && lay_out_phases(conv, tiling, axis, laid);
}

/* On a GPU a task's positions are spread along the last axis. As the highest digit, that makes
 * halves of a tile which share no input. */
int fw_digit_axis(const fw_convolution *conv, int box, int digit) {
    return box == conv->level_count ? digit : FW_SPACE - 1 - digit;
}

int64_t fw_tile_positions(const fw_convolution *conv, const fw_direct_tiling *tiling, int level) {
    int64_t positions = 1;
    for (int box = level + 1; box <= conv->level_count; box++)
        for (int axis = 0; axis < FW_SPACE; axis++)
            positions *= tiling->boxes[box][axis];
    return positions;
}

double fw_tiles_pooled(const fw_convolution *conv, const fw_direct_tiling *tiling, int level) {
    double tiles = 1;
    for (int axis = 0; axis < FW_SPACE; axis++)
        tiles *= (double)fw_ceil_divide(conv->levels[level].windows[axis].size,
                                        tiling->boxes[level][axis]);
    return tiles;
}

double fw_epilogue_ops(const fw_workload *work, const fw_direct_tiling *tiling, int64_t channels) {
    double ops = 0;
    for (int level = 0; level < work->conv->level_count; level++) {
        ops *= level ? fw_tiles_pooled(work->conv, tiling, level) : 0;
        ops += (double)fw_tile_positions(work->conv, tiling, level) *
               (work->channel_ops[level] * (double)channels + work->position_ops[level]);
    }
    return ops;
}
