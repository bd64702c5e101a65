/* The implicit-GEMM skeleton's epilogue (implicit_gemm.cuh). A warp's threads take neighbouring
 * positions, and the warps take the channels in turn. */
#include "conv_padding.h"

#define EPILOGUE_WARPS 8
/* In floats. The L2 cache takes a store to a part of a sector many times more slowly. */
#define SECTOR 8
#define POSITIONS                                                        \
    ((fw_i64)axis_of(DEEP).output_extent * axis_of(HIGH).output_extent * \
     axis_of(WIDE).output_extent)
#define EACH_POSITION FW_UNROLL for (int r = 0; r < FW_TILE_ROWS; r++)
#define EACH_CHANNEL FW_UNROLL for (int c = 0; c < FW_TILE_COLUMNS; c++)

/* One past an edge is moved to the origin, and is not stored. */
typedef struct position {
    fw_place at;
    fw_u32 sum_offset; /* in bytes */
    fw_index in_channel;
    bool is_live;
} position;

/* A run of positions that lie together is a line of the tile, or all of them if they are whole. It
 * gets FW_RUN_LANES lanes, from the start of a sector. A warp's channels are a multiple of 8 apart,
 * so they all start at one place in a sector. */
FW_INLINE position position_of(tile_place own, int warp, int r) {
    const patch_axis deep = axis_of(DEEP), high = axis_of(HIGH), wide = axis_of(WIDE);
    const fw_u32 number = r * WARP + threadIdx.x % WARP;
    const int z = own.first[DEEP] * deep.up + own.residues[DEEP], left = own.first[WIDE] * wide.up;
    int line = (int)(number / FW_RUN_LANES);
    const fw_u32 run_start =
        ((fw_u32)own.sample * FW_OUTPUTS + warp) * (fw_u32)POSITIONS +
        ((fw_u32)z * high.output_extent + (own.first[HIGH] + line) * high.up + own.residues[HIGH]) *
            wide.output_extent +
        left;
    int within = (int)(number % FW_RUN_LANES) - (int)(run_start % SECTOR);
    bool is_live = within >= 0;
    if (FW_LINES_ARE_WHOLE) {
        line = line ? high.box : (int)((fw_u32)within / wide.output_extent);
        within = (int)((fw_u32)within % wide.output_extent);
    } else {
        is_live &= within < wide.box * wide.up;
    }
    is_live &= line < high.box;
    const int y = (own.first[HIGH] + (is_live ? line : 0)) * high.up + own.residues[HIGH],
              x = left + within;
    is_live &= z < deep.output_extent && y < high.output_extent && x < wide.output_extent;
    const fw_index row = is_live ? ((fw_index)z * high.output_extent + y) * wide.output_extent : 0,
                   lane = is_live ? x : 0;
    position next = {{own.sample * (fw_index)POSITIONS + row, 0, lane, (fw_index)r, 0},
                     (fw_u32)(is_live ? line * FW_PITCH * wide.up + within : 0) * 4,
                     row + lane,
                     is_live};
    return next;
}

/* Results lie channels first. */
#define STORE(at_phase, field, type, buffer, is_vector)                                            \
    EACH_CHANNEL {                                                                                 \
        const int channel = first + c * EPILOGUE_WARPS;                                            \
        fw_stored_##type *start =                                                                  \
            a->buffer + ((fw_i64)own.sample * FW_OUTPUTS + channel) * POSITIONS;                   \
        EACH_POSITION {                                                                            \
            if (positions[r].is_live && (FW_OUTPUTS % TILE_CHANNELS == 0 || channel < FW_OUTPUTS)) \
                start[positions[r].in_channel] =                                                   \
                    fw_narrow_##type(tile.field[c * FW_TILE_ROWS + r]);                            \
        }                                                                                          \
    }

FW_INLINE void run_epilogue(const fw_arguments *a, tile_place own, int warp, const char *sums) {
    position positions[FW_TILE_ROWS];
    fw_tile0 tile;
    EACH_POSITION {
        positions[r] = position_of(own, warp, r);
        fw_map_row0(0, a, &tile, positions[r].at);
    }
    const int base = own.channel_tile * TILE_CHANNELS, end = min(base + TILE_CHANNELS, FW_OUTPUTS);
    FW_ROLLED for (int first = base + warp; first < end;
                   first += FW_TILE_COLUMNS * EPILOGUE_WARPS) {
        const char *line = sums + (first - base) * FW_SUMS_PITCH * 4;
        EACH_CHANNEL EACH_POSITION {
            const int channel = first + c * EPILOGUE_WARPS;
            fw_place at = positions[r].at;
            at.column = FW_OUTPUTS % TILE_CHANNELS ? min(channel, FW_OUTPUTS - 1) : channel;
            at.e = c * FW_TILE_ROWS + r;
            tile.piped[at.e] = ((
                const float *)(line + positions[r].sum_offset))[c * EPILOGUE_WARPS * FW_SUMS_PITCH];
            fw_map_element0(0, a, &tile, at);
        }
        FW_ELEMENT_STORES(STORE)
    }
}

/* Each thread mends the sums that its epilogue then reads. */
FW_INLINE void drop_padding(const fw_arguments *a, tile_place own, int warp, char *sums) {
    const fw_index height = axis_of(HIGH).output_extent, width = axis_of(WIDE).output_extent;
    FW_ROLLED for (int i = 0; i < FW_TILE_ROWS * TILE_CHANNELS / EPILOGUE_WARPS; i++) {
        const position next = position_of(own, warp, i % FW_TILE_ROWS);
        const int line = i / FW_TILE_ROWS * EPILOGUE_WARPS + warp;
        const int channel = own.channel_tile * TILE_CHANNELS + line;
        const fw_signed_index place[] = {(fw_signed_index)(next.in_channel / width / height),
                                         (fw_signed_index)(next.in_channel / width % height),
                                         (fw_signed_index)(next.in_channel % width)};
        float *sum = (float *)(sums + next.sum_offset) + (fw_i64)line * FW_SUMS_PITCH;
        if (next.is_live && channel < FW_OUTPUTS && *sum != *sum)
            *sum = sum_within_input(a, own.sample, channel, place);
    }
}

FW_INLINE void run_epilogues(const fw_arguments *a, ring at) {
    bool has_odd_weight = false;
    FW_ROLLED for (fw_u32 i = threadIdx.x % WARP; FW_IS_TRANSPOSED && i < gridDim.x; i += WARP) {
        has_odd_weight |= odd_weight_flags(a)[i];
    }
    has_odd_weight = FW_IS_TRANSPOSED && __any_sync(~0U, has_odd_weight);
    const int warp = __shfl_sync(~0U, (int)(threadIdx.x / WARP % EPILOGUE_WARPS), 0, WARP);
    fw_u32 parity = 1;
    EACH_TILE {
        barrier_wait(barrier_at(at, SUMS_READY), parity ^= 1);
        if (__builtin_expect(has_odd_weight, 0))
            drop_padding(a, tile_of(item, turn), warp, at.start + SUMS_OFFSET);
        run_epilogue(a, tile_of(item, turn), warp, at.start + SUMS_OFFSET);
        barrier_arrive(barrier_at(at, SUMS_TAKEN));
    }
}
