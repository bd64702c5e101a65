/* Attention's forward pass, with a softmax that runs along the steps. */
#include "attention_steps.cuh"

#define SUMS (PADDED(FW_VALUE_WIDTH) / 2)
/* From here on, a logit's rounding would show in a weight unless the peak is taken off first. */
#define LARGE_LOGIT 256.F

/* Of a thread's rows: the largest logit so far, and its share of the weights' sum below that. */
typedef struct softmax {
    float peaks[2], totals[2];
    float decays[2]; /* by which the last step has shrunk the earlier weights */
} softmax;

/* Turns what await_logits left into weights. */
FW_INLINE void weigh(float *scores, float factor, softmax *rows) {
    if (!FW_HAS_SOFTMAX)
        return;
    float bases[2];
    EACH_ROW {
        float largest[] = {scores[2 * r], scores[2 * r + 1]};
        EACH_PAIR(FW_TILE_N) EACH_LANE {
            largest[lane] = j ? fmaxf(largest[lane], scores[SLOT]) : largest[lane];
        }
        float peak = fmaxf(largest[0], largest[1]);
        peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, 1));
        peak = fmaxf(rows->peaks[r], fmaxf(peak, __shfl_xor_sync(~0U, peak, 2)) * factor);
        bases[r] = peak == -FW_INFINITY ? 0 : peak;
        rows->decays[r] = fw_power_of_two((rows->peaks[r] - bases[r]) * LOG2_E);
        rows->peaks[r] = peak;
    }
    float slope = factor * LOG2_E;
    if (FW_KEEPS_PEAKS || __any_sync(~0U, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > LARGE_LOGIT)) {
        EACH_ROW EACH_PAIR(FW_TILE_N) EACH_LANE {
            scores[SLOT] = scores[SLOT] * factor - bases[r];
        }
        slope = LOG2_E;
        bases[0] = bases[1] = 0;
    }
    EACH_ROW {
        float totals[] = {rows->totals[r] * rows->decays[r], -0.F};
        EACH_PAIR(FW_TILE_N) EACH_LANE {
            scores[SLOT] = fw_power_of_two(fmaf(scores[SLOT], slope, bases[r] * -LOG2_E));
            totals[lane] += scores[SLOT];
        }
        rows->totals[r] = totals[0] + totals[1];
    }
}

FW_INLINE void decay(float *sums, const softmax *rows) {
    EACH_ROW EACH_PAIR(FW_HAS_SOFTMAX ? 2 * SUMS : 0) EACH_LANE {
        sums[SLOT] *= rows->decays[r];
    }
}

#if FW_OVERLAPS
static_assert(FW_STAGES > 2, "a step keeps its values until the next one's have come");

/* A step's softmax runs beside the product of the step before with its values. */
FW_INLINE void take_steps(const fw_arguments *a, item own, fw_u32 queries, ring keys, ring *at,
                          softmax *rows, float *sums) {
    float scores[SCORES];
    fragments weights;
    fw_u32 note = *note_of(keys);
    start_scores<FW_WIDTH>(queries, keys, scores);
    const float first_factor = await_logits<0>(a, own, note, scores);
    release_stage(keys);
    weigh(scores, first_factor, rows);
    pack(scores, &weights);
    ring values = await_stage(at);
    FW_ROLLED while (!(note & LAST)) {
        keys = await_stage(at);
        note = *note_of(keys);
        start_scores<FW_WIDTH>(queries, keys, scores);
        start_mix<FW_VALUE_WIDTH>(&weights, values, sums);
        const float factor = await_logits<1>(a, own, note, scores);
        release_stage(keys);
        weigh(scores, factor, rows);
        pin<SCORES>(scores);
        /* This wait is a loop, which keeps the assembler from moving the next ahead of the softmax.
         */
        const ring next_values = await_stage(at);
        await_mix<FW_VALUE_WIDTH>(sums);
        release_stage(values);
        values = next_values;
        decay(sums, rows);
        pack(scores, &weights);
    }
    start_mix<FW_VALUE_WIDTH>(&weights, values, sums);
    await_mix<FW_VALUE_WIDTH>(sums);
    release_stage(values);
}
#else
FW_INLINE void take_steps(const fw_arguments *a, item own, fw_u32 queries, ring keys, ring *at,
                          softmax *rows, float *sums) {
    FW_ROLLED for (;; keys = await_stage(at)) {
        float scores[SCORES];
        fragments weights;
        const fw_u32 note = *note_of(keys);
        start_scores<FW_WIDTH>(queries, keys, scores);
        const float factor = await_logits<0>(a, own, note, scores);
        release_stage(keys);
        weigh(scores, factor, rows);
        if (!FW_HAS_ONE_BLOCK)
            decay(sums, rows);
        pack(scores, &weights);
        const ring values = await_stage(at);
        mix<FW_VALUE_WIDTH>(&weights, values, sums);
        await_mix<FW_VALUE_WIDTH>(sums);
        release_stage(values);
        if (FW_HAS_ONE_BLOCK || note & LAST)
            return;
    }
}
#endif

/* The factor on a row's sums. A row that is masked whole has no weights. */
FW_INLINE float share_of(float total) {
    return !FW_HAS_SOFTMAX ? 1 : FW_IS_SAFE && total == 0 ? 0 : fw_quick_share(1, total);
}

/* A logsumexp is what PyTorch's function saves. It loses the total beside a huge peak, as in a row
 * that a finite number masks whole, which a softmax that is written out does not. */
FW_INLINE void store_companion(const fw_arguments *a, fw_place at, float peak, float total) {
#ifdef FW_COMPANIONS
    float *own = FW_COMPANIONS + (fw_i64)at.matrix * FW_QUERIES + at.row;
    if (FW_KEEPS_PEAKS) {
        own[0] = peak;
        own[(fw_i64)FW_MATRICES * FW_QUERIES] = total;
    } else {
        own[0] = total == 0 ? 0 : peak + logf(total);
    }
#endif
}

#if FW_SPLITS > 1
/* The blocks of a cluster have shared the steps. They take the rows in turn, and send each other
 * their sums for those, followed by the peak and the total. */
#define SENT_FLOATS (FW_VALUE_WIDTH + 2)

FW_INLINE void send_rows(const fw_arguments *a, item own, ring at, const softmax *rows,
                         const float *sums) {
    const auto send = [](fw_u32 to, float first, float second) {
        asm volatile("st.shared::cluster.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(first),
                     "f"(second));
    };
    EACH_ROW {
        const int row = row_in_tile(r),
                  line = row / FW_SPLITS * FW_SPLITS + (int)(blockIdx.x % FW_SPLITS);
        const fw_u32 theirs = address_in_block(
            at.address + FW_SPARE_OFFSET + line * SENT_FLOATS * 4, row % FW_SPLITS);
        if (!has_row(a, own, row))
            continue;
        EACH_PAIR(FW_VALUE_WIDTH) {
            send(theirs + (8 * j + FIRST_OF_PAIRS) * 4, sums[4 * j + 2 * r],
                 sums[4 * j + 2 * r + 1]);
        }
        if (FIRST_OF_PAIRS == 0)
            send(theirs + FW_VALUE_WIDTH * 4, rows->peaks[r], rows->totals[r]);
    }
}

FW_INLINE void store_rows(const fw_arguments *a, item own, ring at, const softmax *rows,
                          const float *sums) {
    send_rows(a, own, at, rows, sums);
    __syncwarp();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    FW_ROLLED for (int pair = THREAD;; pair += WARPGROUP) {
        const int first = pair / (FW_VALUE_WIDTH / 2) * FW_SPLITS;
        const int row = first + (int)(blockIdx.x % FW_SPLITS), column = 2 * pair % FW_VALUE_WIDTH;
        if (row >= TILE_M || !has_row(a, own, row))
            return;
        const auto *parts = (const float(*)[SENT_FLOATS])(at.start + FW_SPARE_OFFSET) + first;
        float peak = -FW_INFINITY, total = 0, mixed[] = {0, 0};
        FW_UNROLL for (int split = 0; split < FW_SPLITS; split++) {
            peak = fmaxf(peak, parts[split][FW_VALUE_WIDTH]);
        }
        FW_UNROLL for (int split = 0; split < FW_SPLITS; split++) {
            const float gap = parts[split][FW_VALUE_WIDTH] - (peak == -FW_INFINITY ? 0 : peak);
            const float weight = FW_HAS_SOFTMAX ? fw_power_of_two(gap * LOG2_E) : 1;
            total = fmaf(weight, parts[split][FW_VALUE_WIDTH + 1], total);
            EACH_LANE {
                mixed[lane] = fmaf(weight, parts[split][column + lane], mixed[lane]);
            }
        }
        const fw_place place = place_of_row(a, own, row);
        store_pair(line_at(results_of(a, (fw_u32)place.matrix), place) + column,
                   mixed[0] * share_of(total), mixed[1] * share_of(total));
        if (column == 0)
            store_companion(a, place, peak, total);
    }
}
#else
FW_INLINE void store_rows(const fw_arguments *a, item own, ring at, const softmax *rows,
                          const float *sums) {
    EACH_ROW {
        const fw_place place = place_of_row(a, own, row_in_tile(r));
        const bool exists = has_row(a, own, row_in_tile(r));
        store_row<FW_VALUE_WIDTH>(line_at(results_of(a, (fw_u32)place.matrix), place), exists, sums,
                                  r, share_of(rows->totals[r]));
        if (exists && FIRST_OF_PAIRS == 0)
            store_companion(a, place, rows->peaks[r], rows->totals[r]);
    }
}
#endif

FW_INLINE void attend(const fw_arguments *a, item own, fw_u32 queries, ring *at) {
    softmax rows = {{-FW_INFINITY, -FW_INFINITY}};
    float sums[SUMS] = {};
    const ring keys = await_stage(at);
    if ((FW_HAS_MASK || FW_SPLITS > 1) && *note_of(keys) & EMPTY)
        release_stage(keys);
    else
        take_steps(a, own, queries, keys, at, &rows, sums);
    EACH_ROW {
        rows.totals[r] += __shfl_xor_sync(~0U, rows.totals[r], 1);
        rows.totals[r] += __shfl_xor_sync(~0U, rows.totals[r], 2);
    }
    store_rows(a, own, *at, &rows, sums);
}
