/* One step of a loop, for one unit of one sample. */

/* What the body loads. It stays narrow until the step's products are done. */
typedef struct operands {
#define OPERAND(phase, field, type, buffer, is_vector) fw_stored_##type field;
    FW_ROW_LOADS(OPERAND)
    FW_ELEMENT_LOADS(OPERAND)
    char end;
} operands;

FW_INLINE fw_index step_in_turn(const fw_arguments *a, fw_index turn) {
    return FW_IS_BACKWARDS ? FW_STEPS - 1 - turn : turn;
}

FW_INLINE float *results_of(const fw_arguments *a, fw_index step, fw_index sample) {
    return FW_RESULTS + ((fw_i64)step * FW_ROWS + sample) * FW_STATES * FW_WIDTH;
}

FW_INLINE const float *starts_of(const fw_arguments *a, fw_index sample) {
    return FW_STARTS + (fw_i64)sample * FW_STATES * FW_WIDTH;
}

/* A stage's mixed states are numbered on from those of the stage before. */
FW_INLINE float weight_of(const fw_arguments *a, int state, int k, int gate, int unit) {
    return FW_WEIGHTS[state * (fw_i64)FW_STATE_STRIDE + k * (fw_i64)FW_DEPTH_STRIDE +
                      gate * (fw_i64)FW_GATE_STRIDE + unit * (fw_i64)FW_UNIT_STRIDE];
}

FW_INLINE operands load_operands(const fw_arguments *a, fw_place at) {
    operands loaded;
    loaded.end = 0;
#define LOAD(phase, field, type, buffer, is_vector) \
    loaded.field = a->buffer[offset_of_##field(a, at)];
    FW_ROW_LOADS(LOAD)
    FW_ELEMENT_LOADS(LOAD)
    return loaded;
}

/* `carried` has each gate's product and then the states, which are replaced by the next. In a loop
 * that is fed, the feed's products come last. */
FW_INLINE void begin_step(fw_tile *tile, fw_place at, operands loaded, const float *carried) {
#define WIDEN_ROW(phase, field, type, buffer, is_vector) \
    tile->field[0] = fw_widen_##type(loaded.field);
#define WIDEN(phase, field, type, buffer, is_vector) \
    tile->field[at.e] = fw_widen_##type(loaded.field);
#define PIPE(field, place, is_vector) tile->field[at.e] = carried[place];
    FW_ROW_LOADS(WIDEN_ROW)
    FW_ELEMENT_LOADS(WIDEN)
#ifdef FW_ELEMENT_PIPES
    FW_ELEMENT_PIPES(PIPE)
#endif
}

FW_INLINE void end_step(const fw_tile *tile, fw_place at, float *carried) {
#define KEEP(state) carried[FW_GATES + (state)] = tile->out##state[at.e];
    FW_EACH_STATE(KEEP)
}

/* Where the body has no reduction. */
FW_INLINE void take_step(const fw_arguments *a, fw_place at, operands loaded, float *carried) {
    fw_tile tile;
    begin_step(&tile, at, loaded, carried);
    fw_map_row(0, a, &tile, at);
    fw_map_element(0, a, &tile, at);
    end_step(&tile, at, carried);
}
