/* How the map-and-reduce and scan skeletons map rows and elements on a CPU. */

#ifdef FW_IN_ORDER
#define EACH_LANE(count) for (fw_index lane = 0; lane < (count); lane++)
#else
#define EACH_LANE(count) _Pragma("omp simd") for (fw_index lane = 0; lane < (count); lane++)
#endif

typedef struct task {
    fw_index row, rows, split;
} task;

FW_INLINE fw_index smaller(fw_index a, fw_index b) {
    return a < b ? a : b;
}

FW_INLINE fw_place in_lane(fw_place at, fw_index lane) {
    at.lane = lane;
    at.r += FW_ALONG_ROWS ? lane : 0;
    at.e += lane;
    return at;
}

/* How many of `count` lanes can follow `at` before an index changes its step. */
FW_INLINE fw_index run_length(fw_place at, fw_index count) {
#if FW_PERIOD
    return smaller(count, FW_PERIOD - (FW_ALONG_ROWS ? at.row : at.column) % FW_PERIOD);
#else
    return count;
#endif
}

FW_INLINE fw_place after_run(fw_place at, fw_index length) {
    at = in_lane(at, length);
    at.row += FW_ALONG_ROWS ? length : 0;
    at.column += FW_ALONG_ROWS ? 0 : length;
    at.lane = 0;
    return at;
}

/* These two work at the place `at`, in the tile's slots named SLOT. */
#define DRAW(at_phase, field, type, kind, stream) \
    if (phase == (at_phase))                      \
        fw_fill_##kind(tile->field + at.SLOT, a->stream, offset_of_##field(a, at), length);
#define STORE(at_phase, field, type, buffer, is_vector) \
    if (phase == (at_phase))                            \
        a->buffer[offset_of_##field(a, at)] = fw_narrow_##type(tile->field[at.SLOT]);

#define SLOT r
FW_INLINE void map_row(int phase, const fw_arguments *a, fw_tile *tile, fw_place at, int stores) {
    fw_map_row(phase, a, tile, at);
    if (stores) {
        FW_ROW_STORES(STORE)
    }
}

FW_INLINE fw_place place_of_row(fw_index first_row, fw_index r) {
    return (fw_place){.row = first_row + r, .r = r};
}

FW_INLINE void map_rows(int phase, const fw_arguments *a, fw_tile *tile, task job) {
    int stores = FW_SPLITS == 1 || job.split == 0;
    if (!FW_ALONG_ROWS) {
        EACH_LANE(job.rows) {
            map_row(phase, a, tile, place_of_row(job.row, lane), stores);
        }
        return;
    }
    for (fw_place at = place_of_row(job.row, 0); at.r < job.rows;) {
        fw_index length = run_length(at, job.rows - at.r);
        FW_ROW_DRAWS(DRAW)
        EACH_LANE(length) {
            map_row(phase, a, tile, in_lane(at, lane), stores);
        }
        at = after_run(at, length);
    }
}
#undef SLOT

#define SLOT e
FW_INLINE void map_element(int phase, const fw_arguments *a, fw_tile *tile, fw_place at) {
    fw_map_element(phase, a, tile, at);
    FW_ELEMENT_STORES(STORE)
}

FW_INLINE void map_elements(int phase, const fw_arguments *a, fw_tile *tile, fw_place at,
                            fw_index count) {
    while (count > 0) {
        fw_index length = run_length(at, count);
        FW_ELEMENT_DRAWS(DRAW)
        EACH_LANE(length) {
            map_element(phase, a, tile, in_lane(at, lane));
        }
        at = after_run(at, length);
        count -= length;
    }
}
