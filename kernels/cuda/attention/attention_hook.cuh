/* Applies the hook that turns scores into logits. With FW_HOOKS_SLOPES it turns them into weights,
 * and those weights' gradients into the scores'. It is included after that hook, inside a namespace
 * of its own. */
#ifdef FW_PHASES
/* What the hook loads. It stays narrow while the scores are being multiplied. */
typedef struct operands {
#define OF_ROW(phase, field, type, buffer, is_vector) fw_stored_##type field[2];
#define OF_ELEMENT(phase, field, type, buffer, is_vector) \
    FW_VECTOR_OF(type, 2) field[2][FW_TILE_N / 8];
    FW_ROW_LOADS(OF_ROW)
    FW_ELEMENT_LOADS(OF_ELEMENT)
} operands;

FW_INLINE fw_place place_in_step(const fw_arguments *a, item own, fw_u32 note, int r) {
    fw_place at = place_of_row(a, own, row_in_tile(r));
    at.matrix += matrix_in_stack(note);
    at.column = first_column(note) + FIRST_OF_PAIRS;
    return at;
}

/* A load of so many columns that would pass the end is moved back. */
FW_INLINE fw_place moved_by(const fw_arguments *a, fw_place at, int columns, int loaded) {
    const fw_u32 column = (fw_u32)at.column + columns;
    at.column = FW_FILLS_BLOCKS ? column : min(column, (fw_u32)COLUMNS - loaded);
    return at;
}

FW_INLINE void load(const fw_arguments *a, item own, fw_u32 note, operands *held) {
    EACH_ROW {
        const fw_place at = place_in_step(a, own, note, r);
#define LOAD_OF_ROW(phase, field, type, buffer, is_vector) \
    held->field[r] = a->buffer[offset_of_##field(a, at)];
#define LOAD_OF_ELEMENT(phase, field, type, buffer, is_vector)                                     \
    EACH_PAIR(FW_TILE_N) {                                                                         \
        auto *pair = &held->field[r][j];                                                           \
        if (is_vector)                                                                             \
            *pair =                                                                                \
                *(decltype(pair))(a->buffer + offset_of_##field(a, moved_by(a, at, 8 * j, 2)));    \
        FW_UNROLL for (int lane = 0; lane < ((is_vector) ? 0 : 2); lane++) {                       \
            pair->lanes[lane] = a->buffer[offset_of_##field(a, moved_by(a, at, 8 * j + lane, 1))]; \
        }                                                                                          \
    }
        FW_ROW_LOADS(LOAD_OF_ROW)
        FW_ELEMENT_LOADS(LOAD_OF_ELEMENT)
    }
}

FW_INLINE void apply(const fw_arguments *a, item own, fw_u32 note, const operands *held,
                     float *scores, float *slopes) {
    EACH_ROW {
        const fw_place first = place_in_step(a, own, note, r);
        fw_tile tile;
#define WIDEN_OF_ROW(phase, field, type, buffer, is_vector) \
    tile.field[0] = fw_widen_##type(held->field[r]);
        FW_ROW_LOADS(WIDEN_OF_ROW)
        fw_map_row(0, a, &tile, first);
        EACH_PAIR(FW_TILE_N) EACH_LANE {
            fw_place at = first;
            at.column += 8 * j;
            at.lane = lane;
#define WIDEN(phase, field, type, buffer, is_vector) \
    tile.field[0] = fw_widen_##type(held->field[r][j].lanes[lane]);
#define PIPE(field, is_partners, is_vector) tile.field[0] = ((is_partners) ? slopes : scores)[SLOT];
            FW_ELEMENT_LOADS(WIDEN)
#ifdef FW_ELEMENT_PIPES
            FW_ELEMENT_PIPES(PIPE)
#endif
            fw_map_element(0, a, &tile, at);
#if FW_HOOKS_SLOPES
            scores[SLOT] = tile.out1[0];
            slopes[SLOT] = tile.out2[0];
#else
            scores[SLOT] = tile.out0[0];
#endif
        }
    }
}
#else
typedef struct operands {
} operands;

FW_INLINE void load(const fw_arguments *a, item own, fw_u32 note, operands *held) {}

FW_INLINE void apply(const fw_arguments *a, item own, fw_u32 note, const operands *held,
                     float *scores, float *slopes) {}
#endif

#include "forget_hooks.h"
