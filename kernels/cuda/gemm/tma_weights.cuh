/* Computes a right operand on its way to the stages, as from int8 weights and their scales. It is
 * included after that operand's hooks, inside a namespace of its own.
 *
 * A warp takes a unit: FW_UNIT_LINES lines of one step. It loads the weights of its next unit
 * before it converts those of this one. The hooks' other operands are small, and come from the L1
 * cache. */
#include "tma_operands.cuh"

#define LINES_AT_ONCE (WARP * FW_VECTOR / TILE_K)
#define EACH_PASS FW_UNROLL for (int pass = 0; pass < FW_UNIT_LINES / LINES_AT_ONCE; pass++)

#define STORED(field, type, buffer) fw_stored_##type
typedef FW_SOURCE(STORED) weight;
#define WEIGHTS_IN_A_WORD (4 / (int)sizeof(weight))

/* As words, or the compiler would give each byte a register. */
typedef struct unit {
    struct __align__(CHUNK_BYTES) vector {
        fw_u32 words[FW_VECTOR / WEIGHTS_IN_A_WORD];
    }
    vectors[FW_UNIT_LINES / LINES_AT_ONCE];
} unit;

FW_INLINE weight weight_in(const unit::vector *held, int lane) {
    const fw_u32 bits =
        held->words[lane / WEIGHTS_IN_A_WORD] >> lane % WEIGHTS_IN_A_WORD * 8 * sizeof(weight);
    weight value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

FW_INLINE int line_in_unit(int pass) {
    return pass * LINES_AT_ONCE + THREAD % WARP / (TILE_K / FW_VECTOR);
}

FW_INLINE int column_in_step(int step) {
    return step * TILE_K + THREAD % (TILE_K / FW_VECTOR) * FW_VECTOR;
}

FW_INLINE fw_place place_in_unit(int first_line, int step, int pass) {
    return {(fw_index)min(first_line + line_in_unit(pass), FW_N - 1),
            (fw_index)min(column_in_step(step), FW_K - FW_VECTOR)};
}

FW_INLINE void load_unit(const fw_arguments *a, int first_line, int step, unit *held) {
#define SOURCE_AT(field, type, buffer) \
    (a->buffer + offset_of_##field(a, place_in_unit(first_line, step, pass)))
    EACH_PASS {
        held->vectors[pass] = *(const unit::vector *)FW_SOURCE(SOURCE_AT);
    }
}

FW_INLINE void store_unit(const fw_arguments *a, int first_line, int step, const unit *held,
                          fw_u32 to) {
#define WIDEN(field, type, buffer) \
    tile->field[lane] = fw_widen_##type(weight_in(held->vectors + pass, lane));
    constexpr int phase = 0;
    EACH_PASS {
        const fw_place at = place_in_unit(first_line, step, pass);
        fw_tile values, *tile = &values;
        FW_ROW_LOADS(LOAD_OF_ROW)
        FW_ELEMENT_LOADS(LOAD)
        fw_map_row(phase, a, tile, at);
        EACH_LANE {
            FW_SOURCE(WIDEN)
            fw_map_element(phase, a, tile, in_lane(at, lane));
        }
        const int line = line_in_unit(pass);
        FW_UNROLL for (int lane = 0; lane < FW_VECTOR; lane += 8) {
            const int chunk = (column_in_step(0) + lane) / 8 ^ line % 8;
            const fw_u32 place = to + line * FW_BOX_LINE_BYTES + chunk * CHUNK_BYTES;
            if (FW_K % TILE_K == 0 || column_in_step(step) < FW_K)
                STORE_CHUNK(place, tile->out0 + lane);
            else
                clear_chunk(place);
        }
    }
}

/* So many warps fill the product's lines of each stage, which start at `offset`. */
template <int warps>
FW_INLINE void convert(const fw_arguments *a, job own, ring stages, int offset, int first, int end,
                       int warp) {
    constexpr fw_u32 in_a_step = OWN_COLUMNS / FW_UNIT_LINES;
    const fw_u32 count = (end - first) * in_a_step;
    const auto line_of = [](fw_u32 number) { return (int)(number % in_a_step * FW_UNIT_LINES); };
    const auto load = [&](fw_u32 number, unit *held) {
        if (number < count)
            load_unit(a, own.column + line_of(number), first + (int)(number / in_a_step), held);
    };
    unit next;
    load(warp, &next);
    _Pragma("unroll 2") for (fw_u32 number = warp; number < count; number += warps) {
        const unit held = next;
        load(number + warps, &next);
        const fw_u32 step = number / in_a_step;
        const ring at = {stages.start, stages.address, step % FW_STAGES, step / FW_STAGES % 2};
        barrier_wait(empty_barrier(at), at.parity ^ 1);
        store_unit(a, own.column + line_of(number), first + (int)step, &held,
                   at.address + at.stage * STAGE_BYTES + offset +
                       line_of(number) * FW_BOX_LINE_BYTES);
        publish_to_tensor_cores();
        barrier_arrive(full_barrier(at));
    }
}

#undef FW_SOURCE
#undef FW_TILE_ROWS
#include "forget_hooks.h"
