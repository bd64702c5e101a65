/* The two passes of attention's gradient. Both make the weights again from each query's logsumexp.
 * A logit's gradient is its weight, times how far the weight's own gradient lies from the query's
 * center, which is their weighted mean. Where the model has written attention out, the hook has
 * autograd's own steps for all that. */
#include "attention_steps.cuh"

typedef struct gradients {
    float first[PADDED(FW_WIDTH) / 2], of_values[PADDED(FW_VALUE_WIDTH) / 2];
    float logsumexps[2], centers[2];
} gradients;

/* find_slopes waits for the scores and the weights' gradients. It leaves the weights, and the
 * scores' gradients. */
#if FW_HOOKS_SLOPES
FW_INLINE void load_terms(const fw_arguments *a, item own, gradients *sums) {}

FW_INLINE void find_slopes(const fw_arguments *a, item own, fw_u32 note, ring first, ring second,
                           const gradients *sums, float *weights, float *slopes) {
    hook::operands held;
    hook::load(a, own, note, &held);
    await_products<0, SCORES>(slopes);
    pin<SCORES>(weights);
    hook::apply(a, own, note, &held, weights, slopes);
    mask_edges(a, own, note, weights);
    mask_edges(a, own, note, slopes);
}
#else
FW_INLINE void load_terms(const fw_arguments *a, item own, gradients *sums) {
    FW_UNROLL for (int r = 0; r < 2 && !BY_KEYS; r++) {
        const fw_place place = place_of_row(a, own, row_in_tile(r));
        const fw_i64 query = (fw_i64)place.matrix * FW_QUERIES + place.row;
        sums->logsumexps[r] = FW_LOGSUMEXPS[query];
        sums->centers[r] = FW_CENTERS[query];
    }
}

/* A term of each query: of the thread's rows, or in the keys' pass of a stage's columns. */
FW_INLINE float term_at(const float *of_rows, ring stage, int r, int j, int lane) {
    typedef FW_VECTOR_OF(f32, 2) pair;
    const pair *of_columns = (const pair *)(stage.start + terms_offset(stage));
    return BY_KEYS ? of_columns[4 * j + THREAD % 4].lanes[lane] : of_rows[r];
}

FW_INLINE void find_slopes(const fw_arguments *a, item own, fw_u32 note, ring first, ring second,
                           const gradients *sums, float *weights, float *slopes) {
    const float factor = await_logits<1>(a, own, note, weights);
    EACH_PAIR(FW_TILE_N) EACH_ROW EACH_LANE {
        const float gap =
            fmaf(weights[SLOT], factor, -term_at(sums->logsumexps, first, r, j, lane));
        weights[SLOT] = fw_power_of_two(gap * LOG2_E);
    }
    pin<SCORES>(weights);
    /* This returns at once. Its loop keeps the assembler from moving the next wait ahead. */
    barrier_wait(full_barrier(second), second.parity);
    await_products<0, SCORES>(slopes);
    EACH_PAIR(FW_TILE_N) EACH_ROW EACH_LANE {
        slopes[SLOT] = weights[SLOT] * (slopes[SLOT] - term_at(sums->centers, second, r, j, lane));
    }
}
#endif

FW_INLINE void take_step(const fw_arguments *a, item own, fw_u32 tiles, ring first, fw_u32 note,
                         ring *at, gradients *sums) {
    float weights[SCORES], slopes[SCORES];
    const ring second = await_stage(at);
    start_scores<FW_WIDTH>(tiles, first, weights);
    start_scores<FW_VALUE_WIDTH>(tiles + SECOND_OWN_TILE, second, slopes);
    find_slopes(a, own, note, first, second, sums, weights, slopes);
    fragments packed[2];
    if (BY_KEYS) {
        pack(weights, &packed[1]);
        mix<FW_VALUE_WIDTH>(&packed[1], second, sums->of_values);
    }
    if (!BY_KEYS || IS_SPLIT)
        release_stage(second);
    pack(slopes, &packed[0]);
    mix<FW_WIDTH>(&packed[0], first, sums->first);
    await_mix<FW_WIDTH>(sums->first);
    release_stage(first);
    if (BY_KEYS && !IS_SPLIT) {
        pin<PADDED(FW_VALUE_WIDTH) / 2>(sums->of_values);
        release_stage(second);
    }
}

FW_INLINE void attend(const fw_arguments *a, item own, fw_u32 tiles, ring *at) {
    gradients sums = {};
    load_terms(a, own, &sums);
    FW_ROLLED for (fw_u32 note = 0; !(note & (LAST | EMPTY));) {
        const ring first = await_stage(at);
        note = *note_of(first);
        if (note & EMPTY)
            release_stage(first);
        else
            take_step(a, own, tiles, first, note, at, &sums);
    }
    EACH_ROW {
        const fw_place place = place_of_row(a, own, row_in_tile(r));
        const bool exists = has_row(a, own, row_in_tile(r));
        store_row<FW_WIDTH>(line_at(results_of(a, (fw_u32)place.matrix), place), exists, sums.first,
                            r, FW_SLOPE);
#if FW_HAS_COMPANION
        store_row<FW_VALUE_WIDTH>(line_at(companions_of(a, (fw_u32)place.matrix), place), exists,
                                  sums.of_values, r, 1);
#endif
    }
}
