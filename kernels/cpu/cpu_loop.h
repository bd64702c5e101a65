/* A loop on a CPU. A *panel* is a few vectors of units, whose weights are first copied together. A
 * task takes one panel and a group of samples through a step, and reads their states from the
 * results of the step before. If the body has reductions, tasks only store their products, and each
 * sample then takes its step as a whole. */
#include "cpu_vectors.h"
#include "loop_body.h"

enum {
    LANES = WIDEST / sizeof(float),
    UNIT_VECTORS = (FW_WIDTH + LANES - 1) / LANES,
    MOST_GATE_VECTORS = FW_GATES < 4 ? 4 / FW_GATES : 1,
    GATE_VECTORS = MOST_GATE_VECTORS < UNIT_VECTORS ? MOST_GATE_VECTORS : UNIT_VECTORS,
    UNITS = GATE_VECTORS * LANES,
    VECTORS = FW_GATES * GATE_VECTORS,
    PANELS = (FW_WIDTH + UNITS - 1) / UNITS,
    /* As many as the registers hold the sums of. */
    GROUP = (WIDEST == 64 ? 24 : 12) / (VECTORS < 4 ? 4 : VECTORS),
    DEPTH = FW_MIXED_STATES * FW_WIDTH,
    /* The longest sum that is made one term after another. */
    RUN = 128
};
typedef float vector __attribute__((vector_size(WIDEST), may_alias));
typedef float panel[DEPTH][FW_GATES][UNITS];
typedef float products[GROUP][FW_GATES][UNITS];

#define HAS_REDUCTIONS (FW_LAST_PHASE > 0)
#define EACH_SAMPLE _Pragma("GCC unroll 6") for (int s = 0; s < count; s++)
#define EACH_VECTOR _Pragma("GCC unroll 6") for (int v = 0; v < VECTORS; v++)
#define EACH_GATE _Pragma("GCC unroll 6") for (int gate = 0; gate < FW_GATES; gate++)

FW_INLINE panel *panel_at(const fw_arguments *a, fw_index stage, fw_index number) {
    return (panel *)(a->partials + (-(fw_u64)a->partials & (WIDEST - 1))) + stage * PANELS + number;
}

FW_INLINE int units_in(fw_index number) {
    return FW_WIDTH % UNITS && number == PANELS - 1 ? FW_WIDTH % UNITS : UNITS;
}

static void pack(const fw_arguments *a, int stage, fw_index number) {
    panel *own = panel_at(a, stage, number);
    for (int gate = 0; gate < FW_GATES; gate++)
        for (int k = 0; k < DEPTH; k++)
            for (int unit = 0; unit < UNITS; unit++)
                (*own)[k][gate][unit] =
                    unit < units_in(number)
                        ? weight_of(a, stage * FW_MIXED_STATES + (int)k / FW_WIDTH,
                                    (int)k % FW_WIDTH, gate, (int)(number * UNITS + unit))
                        : 0;
}

CONTRACTED static inline void multiply_samples(panel weights, const float *states, products sums,
                                               int count) {
    CONTRACT_HERE
    for (int first = 0; first < DEPTH; first += RUN) {
        vector held[GROUP][VECTORS] = {0};
        for (int k = first; k < (first + RUN < DEPTH ? first + RUN : DEPTH); k++)
            EACH_SAMPLE EACH_VECTOR held[s][v] +=
                states[s * FW_STATES * FW_WIDTH + k] * ((const vector *)weights[k])[v];
        EACH_SAMPLE EACH_VECTOR {
            vector *total = (vector *)sums[s] + v;
            if (first)
                held[s][v] += *total;
            *total = held[s][v];
        }
    }
}

CONTRACTED __attribute__((flatten, noinline)) static void
multiply(panel weights, const float *states, products sums, int count) {
    FW_UNROLL for (int each = 1; each <= GROUP; each++) {
        if (count == each)
            multiply_samples(weights, states, sums, each);
    }
}

FW_INLINE const float *states_before(const fw_arguments *a, fw_index turn, fw_index sample) {
    return turn ? results_of(a, step_in_turn(a, turn - 1), sample) : starts_of(a, sample);
}

#define READ(state) carried[FW_GATES + (state)] = states[(state)*FW_WIDTH + at.column];
#define WRITE(state) next[(state)*FW_WIDTH + at.column] = carried[FW_GATES + (state)];

#if HAS_REDUCTIONS
#include "cpu_loop_rows.h"
#else
FW_INLINE void step_unit(const fw_arguments *a, fw_place at, const float *sums, const float *states,
                         float *next) {
    float carried[FW_GATES + FW_STATES];
    EACH_GATE carried[gate] = sums[gate * UNITS];
    FW_EACH_STATE(READ)
    take_step(a, at, load_operands(a, at), carried);
    FW_EACH_STATE(WRITE)
}

FW_INLINE void step_units(const fw_arguments *a, fw_place at, const float *sums,
                          const float *states, int count) {
    float *next = results_of(a, at.matrix, at.row);
    _Pragma("GCC ivdep") FW_ROLLED for (int unit = 0; unit < count; unit++) {
        const fw_place own = {.row = at.row, .column = at.column + unit, .matrix = at.matrix};
        step_unit(a, own, sums + unit, states, next);
    }
}
#endif

static __attribute__((noinline)) void run_task(const fw_arguments *shared, fw_index turn,
                                               fw_index number, fw_index first, fw_index end) {
    /* A copy, which the compiler knows that no store changes. */
    const fw_arguments arguments = *shared, *a = &arguments;
    const int count = (int)(end - first);
    const float *states = states_before(a, turn, first);
    FW_FIELD products sums;
    multiply(*panel_at(a, turn % FW_STAGES, number), states, sums, count);
    for (int s = 0; s < count; s++, states += FW_STATES * FW_WIDTH) {
        const fw_place at = {
            .row = first + s, .column = number * UNITS, .matrix = step_in_turn(a, turn)};
#if HAS_REDUCTIONS
        keep_gates(a, at, sums[s][0]);
#else
        if (units_in(number) == UNITS)
            step_units(a, at, sums[s][0], states, UNITS);
        else
            step_units(a, at, sums[s][0], states, FW_WIDTH % UNITS);
#endif
    }
}

/* Every thread calls it. Large weights stay in the caches only if each thread keeps to its own
 * panels, and the threads must then meet after each step. */
static void share_steps(const fw_arguments *a) {
    /* Unless they share panels, the threads get equally many groups. */
    const fw_index multiple = FW_SHARES_PANELS ? 1 : a->threads;
    const fw_index groups = (FW_ROWS + GROUP * multiple - 1) / (GROUP * multiple) * multiple;
#define SAMPLES_OF(group) FW_ROWS *(group) / groups, FW_ROWS *((group) + 1) / groups
#pragma omp for schedule(static)
    for (fw_index number = 0; number < PANELS; number++)
        for (int stage = 0; stage < FW_STAGES; stage++)
            pack(a, stage, number);
#if FW_SHARES_PANELS
    for (fw_index turn = 0; turn < FW_STEPS; turn++) {
#pragma omp for schedule(static)
        for (fw_index task = 0; task < PANELS * groups; task++)
            run_task(a, turn, task / groups, SAMPLES_OF(task % groups));
#if HAS_REDUCTIONS
#pragma omp for schedule(static)
        for (fw_index sample = 0; sample < FW_ROWS; sample++)
            step_samples(a, turn, sample, sample + 1);
#endif
    }
#else
#pragma omp for schedule(static)
    for (fw_index group = 0; group < groups; group++)
        for (fw_index turn = 0; turn < FW_STEPS; turn++) {
            for (fw_index number = 0; number < PANELS; number++)
                run_task(a, turn, number, SAMPLES_OF(group));
#if HAS_REDUCTIONS
            step_samples(a, turn, SAMPLES_OF(group));
#endif
        }
#endif
}

__attribute__((visibility("default"))) void FW_KERNEL(const fw_arguments *a) {
#pragma omp parallel num_threads(a->threads)
    share_steps(a);
}
