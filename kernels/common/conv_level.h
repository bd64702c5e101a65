/* One level of a convolution's epilogue (conv_tasks.h). Included after each level's hooks, with
 * FW_LEVEL as its number. A tile's rows are positions, and its columns are channels. */

#define OWN(name) FW_EXPAND(name, FW_LEVEL, )
#define BELOW(name) FW_EXPAND(name, FW_LEVEL_BELOW, )
#define POOL(method) FW_EXPAND(, FW_POOL, method)

FW_INLINE fw_signed_index OWN(coordinate)(corner origin, int axis, int r) {
    return origin.at[axis] + OWN(offset_in_level)(axis, r);
}

FW_INLINE int OWN(is_within)(corner origin, int axis, int r) {
    const level_axis along = level_along(FW_LEVEL, axis);
    return !along.strays || fw_inside(OWN(coordinate)(origin, axis, r), along.extent);
}

FW_INLINE fw_index OWN(guarded)(corner origin, int axis, int r) {
    return OWN(is_within)(origin, axis, r) ? OWN(coordinate)(origin, axis, r) : 0;
}

FW_INLINE fw_place OWN(place_of)(const worker *self, corner origin, int r, int c) {
    fw_index plane = self->sample * level_along(FW_LEVEL, 0).extent + OWN(guarded)(origin, 0, r);
    fw_index line = plane * level_along(FW_LEVEL, 1).extent + OWN(guarded)(origin, 1, r);
    fw_place at = {line * (fw_index)level_along(FW_LEVEL, 2).extent,
                   FW_COLUMNS > 1 ? self->first_channel + c : 0, OWN(guarded)(origin, 2, r),
                   (fw_index)r, (fw_index)(c * FW_TILE_ROWS + r)};
    return at;
}

#if FW_LEVEL == 0
FW_INLINE void OWN(fill)(const fw_arguments *a, const worker *self, corner origin, scalar *piped) {
    convolve(self, origin, piped);
    if (FW_IS_TRANSPOSED)
        drop_padding(a, self, origin, piped);
}
#else
FW_INLINE fw_signed_index OWN(corner_below)(corner origin, int axis, int tap) {
    const level_axis along = level_along(FW_LEVEL, axis);
    return origin.at[axis] * along.stride - along.padding + tap * along.dilation;
}

FW_INLINE int OWN(counts_along)(corner below, int axis, int r, int tap) {
    const level_axis along = level_along(FW_LEVEL, axis);
    return (along.size % along.box == 0 || tap < along.size) & BELOW(is_within)(below, axis, r);
}

FW_INLINE void OWN(fill)(const fw_arguments *a, const worker *self, corner origin, scalar *piped) {
    const level_axis deep = level_along(FW_LEVEL, 0), high = level_along(FW_LEVEL, 1),
                     wide = level_along(FW_LEVEL, 2);
    const int box = deep.box * high.box * wide.box;
    const int is_one_tile = deep.box == deep.size && high.box == high.size && wide.box == wide.size;
    EACH_CHANNEL EACH_POSITION {
        piped[c * FW_TILE_ROWS + r] = POOL(_none)();
    }
    FW_ROLLED for (int d = 0; d < deep.size; d += deep.box) {
        FW_ROLLED for (int h = 0; h < high.size; h += high.box) {
            FW_ROLLED for (int w = 0; w < wide.size; w += wide.box) {
                corner below = {{OWN(corner_below)(origin, 0, d), OWN(corner_below)(origin, 1, h),
                                 OWN(corner_below)(origin, 2, w)}};
                BELOW(fw_tile) tile;
                BELOW(compute)(a, self, below, &tile);
                EACH_CHANNEL EACH_POSITION {
                    FW_UNROLL for (int b = 0; b < box; b++) {
                        const int from = r * box + b, e = c * FW_TILE_ROWS + r;
                        int counts =
                            OWN(counts_along)(below, 0, from, d + b / wide.box / high.box) &
                            OWN(counts_along)(below, 1, from, h + b / wide.box % high.box) &
                            OWN(counts_along)(below, 2, from, w + b % wide.box);
                        scalar next = tile.out0[c * FW_TILE_ROWS * box + from];
                        scalar both = is_one_tile && b == 0 ? next : POOL(_merge)(piped[e], next);
                        piped[e] = counts ? both : piped[e];
                    }
                }
            }
        }
    }
}
#endif

FW_INLINE void OWN(run_phase)(int phase, const fw_arguments *a, const worker *self, corner origin,
                              OWN(fw_tile) * tile) {
#define CLEAR(at_phase, number, type) \
    if (phase == (at_phase))          \
        tile->state##number[r] = type##_none();
#define REDUCE(at_phase, number, type)                                            \
    if (phase == (at_phase)) {                                                    \
        fw_chunk one = {c >= repeated, 1, at.column, 1, 1};                       \
        type next = type##_of(tile->term##number + at.e, one);                    \
        tile->state##number[r] =                                                  \
            IS_FIRST_CHANNEL ? next : type##_merge(tile->state##number[r], next); \
    }
#define SHARE(at_phase, number, type)                    \
    if (phase == (at_phase) && FW_COLUMNS > 1) {         \
        MERGE_ACROSS_LANES(type, tile->state##number[r]) \
    }
    const int repeated = FW_COLUMNS > 1 ? self->repeated : 0;
    EACH_POSITION {
        OWN(fw_map_row)(phase, a, tile, OWN(place_of)(self, origin, r, 0));
        FW_REDUCERS(CLEAR)
    }
    if (phase >= FW_SWEEPS)
        return;
    EACH_CHANNEL EACH_POSITION {
        fw_place at = OWN(place_of)(self, origin, r, c);
        OWN(fw_map_element)(phase, a, tile, at);
        FW_REDUCERS(REDUCE)
    }
    EACH_POSITION {
        FW_REDUCERS(SHARE)
    }
}

FW_INLINE void OWN(compute)(const fw_arguments *a, const worker *self, corner origin,
                            OWN(fw_tile) * tile) {
    OWN(fill)(a, self, origin, tile->piped);
#define RUN(phase) OWN(run_phase)(phase, a, self, origin, tile);
    FW_PHASES(RUN)
}

#if FW_LEVEL == FW_LAST_LEVEL
FW_INLINE void compute_and_store(const fw_arguments *a, const worker *self, corner origin) {
    OWN(fw_tile) tile;
    OWN(compute)(a, self, origin, &tile);
#define STORE_ROW(at_phase, field, type, buffer, is_vector)                  \
    EACH_POSITION {                                                          \
        a->buffer[offset_of_##field(a, OWN(place_of)(self, origin, r, 0))] = \
            fw_narrow_##type(tile.field[r]);                                 \
    }
/* The distance from the first channel is a constant, so a position needs one address. */
#define STORE_ELEMENTS(at_phase, field, type, buffer, is_vector)                       \
    EACH_CHANNEL EACH_POSITION {                                                       \
        fw_place at = OWN(place_of)(self, origin, r, c);                               \
        fw_index first = offset_of_##field(a, OWN(place_of)(self, origin, r, 0));      \
        fw_signed_index further = offset_of_##field(a, at) - first;                    \
        STORE_CHANNEL(type, a->buffer + first + further, tile.field + at.e, is_vector) \
    }
    FW_ROW_STORES(STORE_ROW)
    FW_ELEMENT_STORES(STORE_ELEMENTS)
}
#endif

#undef FW_LEVEL
#undef FW_LEVEL_BELOW
#undef FW_POOL
#undef FW_POOLED
#undef FW_TILE_ROWS
#undef FW_TILE_COLUMNS
#include "forget_hooks.h"
