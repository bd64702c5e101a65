/* A loop on a CPU. A task takes FW_SAMPLES samples through all the steps, and reads each step's
 * states from the results of the one before. */
#include "cpu_vectors.h"
#include "loop_body.h"

enum {
    LANES = WIDEST / sizeof(float),
    /* Of each sample's sums, in registers. */
    VECTORS = (WIDEST == 64 ? 16 : 12) / (FW_SAMPLES > 2 ? 4 : 2),
    DEPTH = FW_MIXED_STATES * FW_WIDTH,
    COLUMNS = FW_GATES * FW_WIDTH,
    WHOLE_VECTORS = COLUMNS / LANES,
    /* The longest sum that is made one term after another. */
    RUN = 128
};
typedef float vector __attribute__((vector_size(WIDEST), aligned(4), may_alias));
typedef float products[FW_SAMPLES][COLUMNS];

#define EACH_SAMPLE _Pragma("GCC unroll 4") for (int s = 0; s < FW_SAMPLES; s++)
#define EACH_VECTOR _Pragma("GCC unroll 8") for (int v = 0; v < count; v++)

CONTRACTED static inline void add_run(const float *weights, const float *const *states,
                                      products sums, int first, int column, int count) {
    CONTRACT_HERE
    vector held[FW_SAMPLES][VECTORS] = {0};
    for (int k = first; k < (first + RUN < DEPTH ? first + RUN : DEPTH); k++)
        EACH_SAMPLE EACH_VECTOR held[s][v] +=
            states[s][k] * ((const vector *)(weights + (fw_i64)k * COLUMNS + column))[v];
    EACH_SAMPLE EACH_VECTOR((vector *)(sums[s] + column))[v] += held[s][v];
}

CONTRACTED __attribute__((flatten)) static void
multiply(const float *weights, const float *const *states, products sums) {
    enum { REST = WHOLE_VECTORS % VECTORS, END = (WHOLE_VECTORS - REST) * LANES };
    for (int first = 0; first < DEPTH; first += RUN) {
        for (int column = 0; column < END; column += VECTORS * LANES)
            add_run(weights, states, sums, first, column, VECTORS);
        add_run(weights, states, sums, first, END, REST);
    }
    for (int k = 0; k < DEPTH; k++)
        EACH_SAMPLE for (int column = WHOLE_VECTORS * LANES; column < COLUMNS; column++)
            sums[s][column] += states[s][k] * weights[k * COLUMNS + column];
}

FW_INLINE void step_unit(const fw_arguments *a, fw_place at, const float *sums, const float *states,
                         float *next) {
    float carried[FW_GATES + FW_STATES];
    _Pragma("GCC unroll 4") for (int gate = 0; gate < FW_GATES; gate++) carried[gate] =
        sums[gate * FW_WIDTH + at.column];
#define READ(state) carried[FW_GATES + (state)] = states[(state)*FW_WIDTH + at.column];
#define WRITE(state) next[(state)*FW_WIDTH + at.column] = carried[FW_GATES + (state)];
    FW_EACH_STATE(READ)
    take_step(a, at, load_operands(a, at), carried);
    FW_EACH_STATE(WRITE)
}

static __attribute__((noinline)) void run_tasks(const fw_arguments *shared, fw_index first,
                                                fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    for (fw_index sample = first * FW_SAMPLES; sample < end * FW_SAMPLES; sample += FW_SAMPLES) {
        const float *states[FW_SAMPLES];
        EACH_SAMPLE states[s] = starts_of(a, sample + s < FW_ROWS ? sample + s : sample);
        for (fw_index turn = 0; turn < FW_STEPS; turn++) {
            products sums = {0};
            multiply(FW_WEIGHTS, states, sums);
            for (int s = 0; s < FW_SAMPLES && sample + s < FW_ROWS; s++) {
                const fw_index step = step_in_turn(a, turn);
                float *next = results_of(a, step, sample + s);
                _Pragma("GCC ivdep") for (int unit = 0; unit < FW_WIDTH; unit++)
                    step_unit(a, (fw_place){.row = sample + s, .column = unit, .matrix = step},
                              sums[s], states[s], next);
                states[s] = next;
            }
        }
    }
}

#define PARTS_FOR_A_THREAD 1
#define TASK_COUNT ((FW_ROWS + FW_SAMPLES - 1) / FW_SAMPLES)
#include "cpu_tasks.h"
