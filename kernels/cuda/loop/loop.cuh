/* A loop on Hopper. A cluster takes FW_SAMPLES samples through all the steps.
 *
 * Each block owns FW_UNITS units, and keeps their weights in registers and shared memory. Eight
 * lanes share a unit's sums, and each ends with those of one sample. After a step, every warp sends
 * its units' states to every block, where a barrier counts the bytes. A step cannot end before the
 * one ahead has ended everywhere, so two buffers are enough.
 *
 * A loop that is fed also multiplies the states of the one below, while its own are under way. */
#include "barriers.cuh"
#include "loop_body.h"

enum {
    LANES = 8,
    UNITS_OF_A_WARP = WARP / LANES,
    THREADS = FW_UNITS * LANES,
    PADDED_WIDTH = FW_UNITS * FW_BLOCKS,
    CLUSTER_WARPS = PADDED_WIDTH / UNITS_OF_A_WARP,
    BARRIERS = 2 + FW_LAST_PHASE, /* for the buffers of states, and for each phase's reductions */
    LINE = FW_MIXED_STATES * PADDED_WIDTH,
    OWN_VECTORS = LINE / LANES / 4,
    STAGED_VECTORS = FW_STAGES * OWN_VECTORS,
    VECTORS = STAGED_VECTORS + FW_IS_FED * PADDED_WIDTH / LANES / 4,
    /* Lanes trade sums as if there were so many samples. */
    SLOTS = FW_SAMPLES > 4   ? 8
            : FW_SAMPLES > 2 ? 4
                             : FW_SAMPLES,
    /* Of each sum, so that enough multiply-adds are under way. */
    CHAINS = FW_SAMPLES * FW_GATES > 2 ? 1 : 4 / (FW_SAMPLES * FW_GATES)
};

typedef struct __attribute__((aligned(16))) quad {
    float lanes[4];
} quad;

/* The weights that registers do not hold come after it. */
typedef struct exchange {
    quad lines[2][FW_SAMPLES][LINE / 4];
#if FW_IS_FED
    quad fed[2][FW_SAMPLES][PADDED_WIDTH / 4];
#endif
#define PARTIALS(phase, number, reducer) reducer partials##number[CLUSTER_WARPS][SLOTS];
    FW_REDUCERS(PARTIALS)
    fw_u64 barriers[BARRIERS];
} exchange;
static_assert(sizeof(exchange) + sizeof(quad) * (VECTORS - FW_HELD_VECTORS) * FW_GATES * THREADS <=
                  FW_SHARED_BYTES,
              "");

typedef struct weights {
    quad held[FW_HELD_VECTORS + !FW_HELD_VECTORS][FW_GATES];
    quad *kept;
} weights;

/* Neighbouring threads read the same states, which shared memory then serves in half the time. */
#define LANE ((int)threadIdx.x % WARP / UNITS_OF_A_WARP)
#define UNIT_IN_WARP ((int)threadIdx.x % UNITS_OF_A_WARP)
/* Among the threads of a warp that have one sample. */
#define SHARER (LANE / SLOTS * UNITS_OF_A_WARP + UNIT_IN_WARP)

FW_INLINE fw_u32 address_of(const void *in_shared) {
    return (fw_u32)__cvta_generic_to_shared(in_shared);
}

#include "feed.cuh"
#include "unit_reductions.cuh"

FW_INLINE quad *place_of(weights *own, int vector, int gate) {
    return vector < FW_HELD_VECTORS
               ? &own->held[vector][gate]
               : &own->kept[((vector - FW_HELD_VECTORS) * FW_GATES + gate) * THREADS];
}

FW_INLINE void load_weights(const fw_arguments *a, int unit, weights *own) {
    FW_EACH(vector, VECTORS) FW_EACH(gate, FW_GATES) {
        quad loaded;
        FW_EACH(i, 4) {
            const int state = vector * LANES * 4 / PADDED_WIDTH,
                      k = vector * LANES * 4 % PADDED_WIDTH + LANE * 4 + i;
            loaded.lanes[i] = k >= FW_WIDTH || unit >= FW_WIDTH ? 0
                              : vector < STAGED_VECTORS         ? weight_of(a, state, k, gate, unit)
                                                                : weight_of_feed(a, k, gate, unit);
        }
        *place_of(own, vector, gate) = loaded;
    }
}

FW_INLINE void load_starts(const fw_arguments *a, fw_index first_sample, exchange *shared) {
    for (int i = (int)threadIdx.x; i < FW_SAMPLES * LINE; i += THREADS) {
        const fw_index sample = first_sample + i / LINE;
        const int state = i % LINE / PADDED_WIDTH, k = i % PADDED_WIDTH;
        ((float *)shared->lines)[i] =
            k < FW_WIDTH && sample < FW_ROWS ? starts_of(a, sample)[state * FW_WIDTH + k] : 0;
    }
}

/* Gives each gate's product with `count` vectors of weights from `first` on, for sample
 * LANE % SLOTS. */
FW_INLINE void multiply(weights *own, int first, int count, const quad *lines, float *products) {
    float sums[FW_GATES][FW_SAMPLES][CHAINS] = {};
    FW_EACH(vector, count) {
        quad factors[FW_GATES];
        FW_EACH(gate, FW_GATES) factors[gate] = *place_of(own, first + vector, gate);
        FW_EACH(s, FW_SAMPLES) {
            const quad states = lines[(s * count + vector) * LANES + LANE];
            FW_EACH(i, 4) FW_EACH(gate, FW_GATES) {
                float *sum = &sums[gate][s][i % CHAINS];
                *sum = fmaf(factors[gate].lanes[i], states.lanes[i], *sum);
            }
        }
    }
    FW_EACH(gate, FW_GATES) {
        float totals[SLOTS] = {};
        FW_EACH(s, FW_SAMPLES)
        FW_EACH(i, CHAINS) totals[s] = i ? totals[s] + sums[gate][s][i] : sums[gate][s][i];
        FW_EACH(level, 3) {
            const int bit = 1 << level;
            FW_EACH(s, FW_SAMPLES) if (s % (2 * bit) == 0) {
                const float low = totals[s], high = totals[(s + bit) % SLOTS];
                totals[s] = (LANE & bit ? high : low) +
                            __shfl_xor_sync(~0U, LANE & bit ? low : high, bit * UNITS_OF_A_WARP);
            }
        }
        products[gate] = totals[0];
    }
}

/* The lanes that have one sample take the blocks in turn. */
FW_INLINE void send(exchange *shared, int buffer, int unit, const float *states) {
    const int sample = LANE % SLOTS;
    FW_EACH(state, FW_MIXED_STATES) {
        const float own = unit < FW_WIDTH ? states[state] : 0;
        quad *place =
            &shared->lines[buffer][min(sample, FW_SAMPLES - 1)][(state * PADDED_WIDTH + unit) / 4];
#if FW_BLOCKS == 1
        if (LANE < FW_SAMPLES)
            place->lanes[unit % 4] = own;
#else
        quad all;
        FW_EACH(i, 4) all.lanes[i] = __shfl_sync(~0U, own, i, UNITS_OF_A_WARP);
        FW_EACH(turn, (FW_BLOCKS * SLOTS + WARP - 1) / WARP) {
            const int block = SHARER + turn * (WARP / SLOTS);
            if (block < FW_BLOCKS && sample < FW_SAMPLES)
                send_to_block(block, address_of(place), address_of(&shared->barriers[buffer]),
                              all.lanes[0], all.lanes[1], all.lanes[2], all.lanes[3]);
        }
#endif
    }
}

FW_INLINE void await_states(exchange *shared, fw_index turn) {
    if (FW_BLOCKS > 1)
        barrier_wait(address_of(&shared->barriers[turn % 2]), (fw_u32)(turn - 1) / 2 % 2);
    else if (!FW_IS_FED) /* or the block has met since it sent them */
        __syncthreads();
}

extern "C" __global__ void __cluster_dims__(FW_BLOCKS, 1, 1) __launch_bounds__(THREADS, 1)
    FW_KERNEL(const __grid_constant__ fw_arguments arguments) {
    if (!FW_FOLLOWS)
        await_kernels_ahead();
    extern __shared__ quad memory[];
    const fw_arguments *a = &arguments;
    exchange *shared = (exchange *)memory;
    if (threadIdx.x < BARRIERS)
        barrier_init(address_of(&shared->barriers[threadIdx.x]), 1);

    const int unit =
        (int)(blockIdx.x % FW_BLOCKS * FW_UNITS + threadIdx.x / WARP * UNITS_OF_A_WARP) +
        UNIT_IN_WARP;
    const fw_index first_sample = (fw_index)(blockIdx.x / FW_BLOCKS) * FW_SAMPLES,
                   sample = first_sample + LANE % SLOTS;
    if (FW_LEADS)
        admit_follower(a, first_sample);
    const bool stores = unit < FW_WIDTH && sample < FW_ROWS && LANE < FW_SAMPLES;
    /* A thread past an edge loads what the last one does. */
    fw_place at = {sample < FW_ROWS ? sample : FW_ROWS - 1, (fw_index)min(unit, FW_WIDTH - 1)};
    at.matrix = step_in_turn(a, 0);
    operands next = load_operands(a, at);
    weights own;
    own.kept = (quad *)(shared + 1) + threadIdx.x;
    load_weights(a, unit, &own);
    load_starts(a, first_sample, shared);
    float carried[FW_GATES + FW_STATES + FW_IS_FED * FW_GATES];
    FW_EACH(state, FW_STATES)
    carried[FW_GATES + state] = starts_of(a, at.row)[state * FW_WIDTH + at.column];
    if (FW_BLOCKS > 1)
        cluster_sync();
    else
        __syncthreads();

#if FW_IS_FED
    feed_share coming = fetch_feed(a, 0, first_sample);
#endif
    FW_ROLLED for (fw_index turn = 0; turn < FW_STEPS; turn++) {
        const bool is_last = turn == FW_STEPS - 1;
        const int buffer = (int)(turn % 2);
        const operands loaded = next;
        at.matrix = step_in_turn(a, turn + !is_last);
        next = load_operands(a, at);
        if (FW_BLOCKS > 1 && !is_last && threadIdx.x == 0)
            barrier_expect(address_of(&shared->barriers[!buffer]), sizeof shared->lines[0]);
#if FW_IS_FED
        stage_feed(a, turn, first_sample, coming, (float *)shared->fed[buffer]);
        coming = fetch_feed(a, turn + !is_last, first_sample);
        __syncthreads();
        multiply(&own, STAGED_VECTORS, VECTORS - STAGED_VECTORS, *shared->fed[buffer],
                 carried + FW_GATES + FW_STATES);
#endif
        if (turn)
            await_states(shared, turn);
        FW_EACH(stage, FW_STAGES)
        if (turn % FW_STAGES == stage)
            multiply(&own, stage * OWN_VECTORS, OWN_VECTORS, *shared->lines[buffer], carried);
        at.matrix = step_in_turn(a, turn);
        fw_tile tile;
        begin_step(&tile, at, loaded, carried);
        FW_EACH(phase, FW_LAST_PHASE + 1) {
            fw_map_row(phase, a, &tile, at);
            fw_map_element(phase, a, &tile, at);
            if (phase < FW_LAST_PHASE)
                reduce_units(shared, &tile, phase, turn, unit);
        }
        end_step(&tile, at, carried);
        if (!is_last)
            send(shared, !buffer, unit, carried + FW_GATES);
        FW_EACH(state, FW_STATES)
        if (stores)
            store_state(&results_of(a, at.matrix, sample)[state * FW_WIDTH + unit], state,
                        carried[FW_GATES + state]);
    }
    /* No earlier, or the next kernel's blocks would sit on the multiprocessors that other loops
     * need. */
    admit_next_kernel();
    /* The next kernel waits for this one alone. */
    if (FW_FOLLOWS)
        await_kernels_ahead();
    if (FW_BLOCKS > 1)
        cluster_sync();
}
