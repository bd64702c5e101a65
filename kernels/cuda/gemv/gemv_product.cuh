/* One product of the GEMV: its tile of columns, and its epilogue. It is included after that
 * product's hooks, inside a namespace of its own. A thread finishes an element in each of
 * FW_TILE_ROWS rounds.
 *
 * A tile may be FW_PIECES pieces that lie FW_PIECE_PITCH columns apart, as the two halves of a head
 * do for a rotary embedding. */
#include "operands.cuh"

#define PIECE (FW_TILE_N / FW_PIECES)
#define EACH_ROUND FW_UNROLL for (int round = 0; round < FW_TILE_ROWS; round++)

class product {
    int first;
    fw_tile held;

  public:
    __device__ explicit product(int number) {
        first = number * PIECE / FW_PIECE_PITCH * FW_PIECE_PITCH * FW_PIECES +
                number * PIECE % FW_PIECE_PITCH;
    }

    __device__ int column_of(int in_tile) const {
        return first + in_tile / PIECE * FW_PIECE_PITCH + in_tile % PIECE;
    }

    __device__ int line_of(int group) const {
        return min(column_of(group * 8 % FW_TILE_N + LANE / 4), FW_N - 1);
    }

    __device__ const void *weights_at(const fw_arguments *a, int group, int k) const {
        return group * 8 < FW_TILE_N ? own_weights::address_of(a, line_of(group), k)
                                     : partners_weights::address_of(a, line_of(group), k);
    }

    __device__ factors convert(const fw_arguments *a, int group, int k, weights stored) const {
        return group * 8 < FW_TILE_N ? own_weights::convert(a, line_of(group), k, stored)
                                     : partners_weights::convert(a, line_of(group), k, stored);
    }

    __device__ bool is_live(const fw_arguments *a, int round) const {
        return (round * THREADS + THREAD) / FW_TILE_N < FW_M &&
               column_of(THREAD % FW_TILE_N) < FW_N;
    }

    __device__ fw_place place_of(int round) const {
        return {(fw_index)((round * THREADS + THREAD) / FW_TILE_N),
                (fw_index)column_of(THREAD % FW_TILE_N), 0, (fw_index)round, (fw_index)round};
    }

    __device__ void prefetch_operands(const fw_arguments *a) const {
        const fw_place at = place_of(0);
        if (is_live(a, 0)) {
            FW_SHARED_LOADS(PREFETCH)
        }
    }

    __device__ void load_operands(const fw_arguments *a) {
        constexpr int phase = 0;
        fw_tile *tile = &held;
        EACH_ROUND {
            const fw_place at = place_of(round);
            if (is_live(a, round)) {
                FW_ROW_LOADS(LOAD_OF_ROW)
                FW_ELEMENT_LOADS(LOAD)
            }
        }
    }

    /* A read outside the tile is one whose value the hook drops. */
    template <typename Sums> __device__ void finish(const fw_arguments *a, Sums sum_at) {
#define READ(field, is_partners, is_vector)                                                \
    {                                                                                      \
        const int shift = (int)(offset_of_##field(a, at) - at.row * FW_N - at.column);     \
        const int in_tile =                                                                \
            THREAD % FW_TILE_N + (FW_PIECES > 1 ? shift / FW_PIECE_PITCH * PIECE : shift); \
        held.field[round] =                                                                \
            sum_at((int)at.row, (in_tile & (FW_TILE_N - 1)) + (is_partners)*FW_TILE_N);    \
    }
#define STORE(phase, field, type, buffer, is_vector) \
    a->buffer[offset_of_##field(a, at)] = fw_narrow_##type(held.field[round]);
        EACH_ROUND {
            const fw_place at = place_of(round);
            if (!is_live(a, round))
                return;
#ifdef FW_ELEMENT_PIPES
            FW_ELEMENT_PIPES(READ)
#endif
            fw_map_row(0, a, &held, at);
            fw_map_element(0, a, &held, at);
            FW_ELEMENT_STORES(STORE)
        }
    }
};

#undef FW_N
#undef FW_PIECE_PITCH
#undef FW_PIECES
#include "forget_hooks.h"
