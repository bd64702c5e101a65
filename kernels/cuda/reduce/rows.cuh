/* How the map-and-reduce and scan skeletons map rows and elements on a GPU.
 *
 * FW_LANES threads share each row. A thread holds a tile of FW_GROUPS runs of rows by one chunk of
 * columns, and vectors run along the rows or the columns, whichever memory does. Places past an
 * edge are moved to 0 and their results dropped, so that a tile's loads issue together, with no
 * branch between them. */

#define SLOTS (FW_BLOCK / FW_LANES)
#define ROW_VECTOR (FW_ALONG_ROWS ? FW_VECTOR : 1)
#define COLUMN_VECTOR (FW_ALONG_ROWS ? 1 : FW_VECTOR)
#define UNROLL (FW_CHUNK / COLUMN_VECTOR)
#define CHUNK_COLUMNS (FW_CHUNK * FW_LANES)

/* How a row's lanes lie in the block: some in each warp, LANE_STRIDE threads apart. */
#define LANE_STRIDE (FW_ALONG_ROWS ? SLOTS : 1)
#define LANES_THAT_FIT (LANE_STRIDE >= WARP ? 1 : WARP / LANE_STRIDE)
#define WARP_LANES (FW_LANES < LANES_THAT_FIT ? FW_LANES : LANES_THAT_FIT)
#define ROW_WARPS (FW_LANES / WARP_LANES)

typedef struct worker {
    int slot, lane;
    int steps; /* of a chunk, that may lie inside the row */
    fw_index first_row, rows[FW_GROUPS];
    bool live[FW_GROUPS];
} worker;

#define EACH_GROUP FW_UNROLL for (int group = 0; group < FW_GROUPS; group++)
#define EACH_STEP FW_UNROLL for (int step = 0; step < UNROLL; step++)
#define EACH_ROW FW_UNROLL for (int r = 0; r < FW_TILE_ROWS; r++)
#define EACH_LANE(count) FW_UNROLL for (int lane = 0; lane < (count); lane++)

/* These two work on `LANE_COUNT` lanes from the place `at`, in the tile's slots named SLOT. */
#define LOAD(at_phase, field, type, buffer, is_vector)                                            \
    if (phase == (at_phase) && (is_vector)) {                                                     \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                                             \
        vector loaded = *(const vector *)(a->buffer + offset_of_##field(a, at));                  \
        EACH_LANE(LANE_COUNT) {                                                                   \
            tile->field[in_lane(at, lane).SLOT] = fw_widen_##type(loaded.lanes[lane]);            \
        }                                                                                         \
    } else if (phase == (at_phase)) {                                                             \
        EACH_LANE(LANE_COUNT) {                                                                   \
            fw_place here = in_lane(at, lane);                                                    \
            tile->field[here.SLOT] = inside_of_##field(a, here)                                   \
                                         ? fw_widen_##type(a->buffer[offset_of_##field(a, here)]) \
                                         : 0;                                                     \
        }                                                                                         \
    }

#define STORE(at_phase, field, type, buffer, is_vector)                                       \
    if (phase == (at_phase) && (is_vector)) {                                                 \
        typedef FW_VECTOR_OF(type, FW_VECTOR) vector;                                         \
        vector stored;                                                                        \
        EACH_LANE(LANE_COUNT) {                                                               \
            stored.lanes[lane] = fw_narrow_##type(tile->field[in_lane(at, lane).SLOT]);       \
        }                                                                                     \
        *(vector *)(a->buffer + offset_of_##field(a, at)) = stored;                           \
    } else if (phase == (at_phase)) {                                                         \
        EACH_LANE(LANE_COUNT) {                                                               \
            fw_place here = in_lane(at, lane);                                                \
            a->buffer[offset_of_##field(a, here)] = fw_narrow_##type(tile->field[here.SLOT]); \
        }                                                                                     \
    }

FW_INLINE fw_place place_of(const worker *self, int group, int step, fw_index column) {
    fw_index r = group * ROW_VECTOR, e = r * FW_CHUNK + step * COLUMN_VECTOR;
    fw_place at = {self->rows[group], column, 0, r, e, self->first_row, group};
    return at;
}

FW_INLINE fw_place in_lane(fw_place at, int lane) {
    at.lane = lane;
    at.r += FW_ALONG_ROWS ? lane : 0;
    at.e += FW_ALONG_ROWS ? lane * FW_CHUNK : lane;
    return at;
}

/* A row's lanes would all make the same draws, so each makes one group's and they trade. */
#define DRAW(at_phase, field, type, kind, stream)                                 \
    if (phase == (at_phase) && WARP_LANES >= FW_GROUPS) {                         \
        fw_place own = place_of(self, 0, 0, 0);                                   \
        own.group = self->lane % FW_GROUPS;                                       \
        own.row = self->first_row + (fw_index)own.group * FW_GAP;                 \
        fw_##type drawn = draw_of_##field(a, own);                                \
        EACH_GROUP {                                                              \
            tile->field[group] = __shfl_sync(~0U, drawn, group, WARP_LANES);      \
        }                                                                         \
    } else if (phase == (at_phase)) {                                             \
        EACH_GROUP {                                                              \
            tile->field[group] = draw_of_##field(a, place_of(self, group, 0, 0)); \
        }                                                                         \
    }

#define SLOT r
#define LANE_COUNT ROW_VECTOR
FW_INLINE void map_rows(int phase, const fw_arguments *a, fw_tile *tile, const worker *self) {
    EACH_GROUP {
        fw_place at = place_of(self, group, 0, 0);
        FW_ROW_LOADS(LOAD)
    }
    FW_ROW_DRAWS(DRAW)
    EACH_GROUP {
        EACH_LANE(ROW_VECTOR) {
            fw_map_row(phase, a, tile, in_lane(place_of(self, group, 0, 0), lane));
        }
    }
    EACH_GROUP {
        fw_place at = place_of(self, group, 0, 0);
        if (self->live[group] && self->lane == 0 && (FW_SPLITS == 1 || blockIdx.y == 0)) {
            FW_ROW_STORES(STORE)
        }
    }
}
#undef SLOT
#undef LANE_COUNT

#define SLOT e
#define LANE_COUNT FW_VECTOR
/* Maps one chunk of columns. Returns how many of the thread's steps lie inside the row. */
FW_INLINE int map_elements(int phase, const fw_arguments *a, fw_tile *tile, const worker *self,
                           fw_index start, bool whole) {
    fw_index first = start + self->lane * COLUMN_VECTOR, columns[UNROLL];
    int live_steps = 0;
    EACH_STEP {
        fw_index column = first + step * FW_LANES * COLUMN_VECTOR;
        bool live = step < self->steps &&
                    (whole || (step + 1) * FW_LANES * COLUMN_VECTOR + start <= FW_COLUMNS ||
                     column < FW_COLUMNS);
        columns[step] = live ? column : 0;
        live_steps += live;
    }
    EACH_STEP EACH_GROUP {
        fw_place at = place_of(self, group, step, columns[step]);
        FW_ELEMENT_LOADS(LOAD)
    }
    EACH_STEP EACH_GROUP EACH_LANE(FW_VECTOR) {
        fw_map_element(phase, a, tile, in_lane(place_of(self, group, step, columns[step]), lane));
    }
    EACH_STEP EACH_GROUP {
        fw_place at = place_of(self, group, step, columns[step]);
        if (self->live[group] && step < live_steps) {
            FW_ELEMENT_STORES(STORE)
        }
    }
    return min(live_steps, self->steps);
}

/* A vector's rows lie far apart, so that neighbouring threads reach neighbouring states. */
FW_INLINE fw_u64 partial_at(const fw_arguments *a, const worker *self, fw_u32 split, int r) {
    return (fw_u64)split * FW_ROWS + (fw_index)(r % ROW_VECTOR) * (FW_ROWS / ROW_VECTOR) +
           self->rows[r / ROW_VECTOR] / ROW_VECTOR;
}

#ifdef FW_LINE
/* For a transposition, the rows lie in lines of FW_LINE, and each warp takes a patch of those. */
FW_INLINE worker worker_in(const fw_arguments *a, fw_index block) {
    constexpr fw_u32 threads_down = WARP / FW_THREADS_ACROSS;
    constexpr fw_u32 warps_down = FW_BLOCK / WARP / FW_WARPS_ACROSS;
    const fw_u32 warp = threadIdx.x / WARP, own = threadIdx.x % WARP;
    const fw_index warp_across =
        block % FW_BLOCKS_ACROSS * FW_WARPS_ACROSS + warp % FW_WARPS_ACROSS;
    const fw_index warp_down = block / FW_BLOCKS_ACROSS * warps_down + warp / FW_WARPS_ACROSS;
    const fw_index across = (warp_across * FW_THREADS_ACROSS + own % FW_THREADS_ACROSS) * FW_VECTOR;
    worker self = {(int)threadIdx.x, 0, UNROLL};
    EACH_GROUP {
        const fw_index line =
            (warp_down * FW_GROUPS + group) * threads_down + own / FW_THREADS_ACROSS;
        self.live[group] = across < FW_LINE && line < FW_ROWS / FW_LINE;
        self.rows[group] = self.live[group] ? line * FW_LINE + across : 0;
    }
    return self;
}
#else
FW_INLINE worker worker_in(const fw_arguments *a, fw_index block) {
    worker self;
    self.steps = UNROLL;
    self.slot = FW_ALONG_ROWS ? threadIdx.x % SLOTS : threadIdx.x / FW_LANES;
    self.lane = FW_ALONG_ROWS ? threadIdx.x / SLOTS : threadIdx.x % FW_LANES;
    fw_index position = (block * SLOTS + self.slot) * ROW_VECTOR;
    self.first_row = position / FW_GAP * FW_GAP * FW_GROUPS + position % FW_GAP;
    EACH_GROUP {
        fw_index row = self.first_row + (fw_index)group * FW_GAP;
        self.live[group] = row < FW_ROWS;
        self.rows[group] = self.live[group] ? row : 0;
    }
    return self;
}
#endif

FW_INLINE worker start_worker(fw_arguments &arguments) {
#define JUMP(stream)           \
    if (arguments.stream.jump) \
        arguments.stream.counter += *arguments.stream.jump;
    FW_STREAMS(JUMP)
    return worker_in(&arguments, blockIdx.x);
}
