/* What skeletons and generated hooks say to each other. */
#ifndef FW_PLACE_H
#define FW_PLACE_H

#include "abi.h"

#define FW_TILE_ELEMENTS (FW_TILE_ROWS * FW_TILE_COLUMNS)

#define FW_PARTIALS(number, type) \
    ((type *)(a->partials + (fw_u64)(number)*FW_SPLITS * FW_ROWS * FW_STATE_BYTES))

typedef struct fw_place {
    fw_index row, column; /* of lane 0 */
    fw_index lane;        /* added to the one that vectors run along */
    fw_index r, e;        /* the tile's slots for this row and this element */
    fw_index first_row;   /* the thread's row in group 0 */
    int group;
    int sample;      /* in a row network, within the tile */
    fw_index matrix; /* in attention; or a loop's step */
} fw_place;

/* Up to FW_CHUNK terms of one row, which a reducer takes at once. */
typedef struct fw_chunk {
    int count;      /* the rest are readable, but mean nothing */
    int stride;     /* between terms in the tile */
    fw_index first; /* the terms' columns are runs of `run`, `gap` apart, from here */
    int run, gap;
} fw_chunk;

FW_INLINE int fw_inside(fw_index index, fw_index extent) {
    return (fw_unsigned_index)index < (fw_unsigned_index)extent;
}

FW_INLINE fw_index fw_guard(fw_index index, fw_index extent) {
    return fw_inside(index, extent) ? index : 0;
}

FW_INLINE fw_i64 fw_guard_position(fw_i64 position, fw_i64 length) {
    return (fw_u64)position < (fw_u64)length ? position : 0;
}

#endif
