/* The part of cpu_loop.h for a body with reductions. A tile holds all the units of one sample. */

typedef float gates_of_a_sample[FW_GATES][PANELS * UNITS];

/* They follow the panels. */
FW_INLINE gates_of_a_sample *gates_at(const fw_arguments *a, fw_index sample) {
    return (gates_of_a_sample *)panel_at(a, FW_STAGES, 0) + sample;
}

FW_INLINE void keep_gates(const fw_arguments *a, fw_place at, const float *sums) {
    EACH_GATE __builtin_memcpy(&(*gates_at(a, at.row))[gate][at.column], sums + gate * UNITS,
                               UNITS * sizeof *sums);
}

#define EACH_UNIT \
    _Pragma("GCC ivdep") FW_ROLLED for (at.e = at.column = 0; at.e < FW_WIDTH; at.e++, at.column++)

#define REDUCE(own_phase, number, reducer)                                                    \
    if ((own_phase) == phase) {                                                               \
        reducer lanes[LANES];                                                                 \
        for (int lane = 0; lane < LANES; lane++)                                              \
            lanes[lane] = reducer##_none();                                                   \
        for (int first = 0; first < FW_WIDTH; first += LANES)                                 \
            for (int lane = 0; lane < LANES && first + lane < FW_WIDTH; lane++)               \
                lanes[lane] = reducer##_merge(lanes[lane], tile->term##number[first + lane]); \
        FW_UNROLL for (int half = LANES / 2; half; half /= 2) {                               \
            for (int lane = 0; lane < half; lane++)                                           \
                lanes[lane] = reducer##_merge(lanes[lane], lanes[lane + half]);               \
        }                                                                                     \
        tile->state##number[0] = lanes[0];                                                    \
    }

FW_INLINE void run_phase(int phase, const fw_arguments *a, fw_tile *tile, fw_place at) {
    fw_map_row(phase, a, tile, at);
    EACH_UNIT fw_map_element(phase, a, tile, at);
    FW_REDUCERS(REDUCE)
}

static __attribute__((noinline)) void step_samples(const fw_arguments *shared, fw_index turn,
                                                   fw_index first, fw_index end) {
    const fw_arguments arguments = *shared, *a = &arguments;
    for (fw_place at = {.row = first, .matrix = step_in_turn(a, turn)}; at.row < end; at.row++) {
        const float *states = states_before(a, turn, at.row);
        float *next = results_of(a, at.matrix, at.row);
        fw_tile tile;
        EACH_UNIT {
            float carried[FW_GATES + FW_STATES];
            EACH_GATE carried[gate] = (*gates_at(a, at.row))[gate][at.column];
            FW_EACH_STATE(READ)
            begin_step(&tile, at, load_operands(a, at), carried);
        }
#define RUN_PHASE(phase) run_phase(phase, a, &tile, at);
        FW_PHASES(RUN_PHASE)
        EACH_UNIT {
            float carried[FW_GATES + FW_STATES];
            end_step(&tile, at, carried);
            FW_EACH_STATE(WRITE)
        }
    }
}
