/* The sampler skeleton: many MCMC steps in one launch, with the state on chip.
 *
 * A chain's bits depend on its number and on nothing else of the launch: not on how many chains or
 * steps that has. The last tile is filled up with copies of the last chain, which store nothing. */
#include "transition.h"

#define CHAIN (first + c < a->chains ? first + c : a->chains - 1)
#define EACH_LOADED for (int c = 0; c < FW_TILE_CHAINS; c++)
#define EACH_STORED \
    for (int c = 0; c < FW_TILE_CHAINS && FW_LANE == 0 && first + c < a->chains; c++)
#define TALLY(which) a->tallies[CHAIN * FW_TALLIES + (which)]
#define STATE(name, i) ((fw_real *)a->name)[CHAIN * FW_DIMENSIONS + (i)]

#if FW_IS_NEAR
#define VECTOR(name, number) FW_FIELD fw_real name[FW_DIMENSIONS * FW_TILE_CHAINS]
#else
#define VECTOR(name, number) fw_real *const name = FW_ROOM(fw_real, (fw_i64)(number)*FW_VECTOR_ROOM)
#endif

FW_INLINE void keep_draw(const fw_arguments *a, tile *own, fw_i64 first, fw_i64 draw) {
    fw_constrain(a, own->scratch, own->position, own->proposal);
    EACH_STORED {
        if (a->kept) {
            fw_real *kept = (fw_real *)a->kept + ((first + c) * a->draws + draw) * FW_DIMENSIONS;
            EACH_DIMENSION(i) kept[i] = AT(own->proposal, i);
            continue;
        }
        /* Welford's update. */
        fw_f64 *mean = a->moments + (first + c) * 2 * FW_DIMENSIONS;
        const fw_f64 share = 1 / (fw_f64)(draw + 1);
        EACH_DIMENSION(i) {
            const fw_f64 gap = AT(own->proposal, i) - mean[i];
            mean[i] += share * gap;
            mean[FW_DIMENSIONS + i] += (1 - share) * gap * gap;
        }
    }
}

FW_INLINE void report(const fw_arguments *a, const tile *own, fw_i64 first,
                      const fw_real *progress) {
    EACH_STORED {
        const fw_u32 chain = (fw_u32)(first + c), row = chain / (fw_u32)a->watch_every;
        if (row * a->watch_every != chain || row >= a->watched)
            continue;
        fw_f64 *head = a->reports + (fw_i64)row * (FW_REPORT_HEAD + 3 * FW_DIMENSIONS);
        head[FW_PROGRESS] = progress[c] / (fw_real)a->steps;
        head[FW_CHANCE] = own->chance[c];
        head[FW_DURATION] = own->stride[c] * (fw_real)own->leaps;
        EACH_DIMENSION(i) {
            head[FW_REPORT_HEAD + i] = AT(own->position, i);
            head[FW_REPORT_HEAD + FW_DIMENSIONS + i] = AT(own->proposal, i);
            head[FW_REPORT_HEAD + 2 * FW_DIMENSIONS + i] = AT(own->momentum, i);
        }
    }
}

/* In warm-up, a chain on a steep slope changes its own steps, and not everyone's. With a gradient
 * it needs shorter ones, and its progress then counts for less. A random walk, which there takes
 * half of its proposals, needs longer ones. */
FW_INLINE void note_progress(const fw_arguments *a, tile *own, fw_real *progress) {
    const fw_real hopeless = 0.02F, recovery = 0.5F, easy = 0.4F, most = 60;
    const int is_cautious = a->is_cautious != 0;
    FW_EACH_CHAIN {
        const fw_real before = own->caution[c], chance = own->chance[c];
        const fw_real shorter = chance < hopeless ? before + 1 : before - recovery;
        const fw_real after = FW_HAS_GRADIENT ? shorter : before + (easy - chance) / 2;
        const fw_real size = FW_HAS_GRADIENT ? after : -after;
        progress[c] += FW_HAS_GRADIENT ? chance / (1 + before) : chance;
        own->caution[c] = (is_cautious & (size > 0)) ? (size < most ? after : before) : 0;
    }
}

FW_INLINE void run_tile(const fw_arguments *a, fw_i64 first, char *scratch) {
    VECTOR(position, 0);
    VECTOR(proposal, 1);
    VECTOR(momentum, 2);
    VECTOR(gradient, 3);
    VECTOR(slope, 4);
    tile own = {position, gradient, proposal, slope, momentum};
    own.scratch = scratch + (fw_i64)FW_VECTORS * FW_VECTOR_ROOM * FW_PITCH;
    FW_FIELD fw_f64 acceptance[FW_TILE_CHAINS], divergences[FW_TILE_CHAINS];
    FW_FIELD fw_real progress[FW_TILE_CHAINS];
    EACH_LOADED {
        own.numbers[c] = (fw_u32)(a->first_chain + CHAIN);
        own.density[c] = TALLY(FW_DENSITY_NOW);
        own.caution[c] = (fw_real)TALLY(FW_CAUTION);
        acceptance[c] = TALLY(FW_ACCEPTANCE);
        divergences[c] = TALLY(FW_DIVERGENCES);
        progress[c] = 0;
        EACH_DIMENSION(i) AT(position, i) = STATE(position, i);
        if (FW_HAS_GRADIENT)
            EACH_DIMENSION(i) AT(gradient, i) = a->steps ? STATE(gradient, i) : 0;
    }
    const fw_i64 end = a->first_step + (a->steps ? a->steps : 1);
    fw_i64 draw = a->first_step > a->warmup ? (a->first_step - a->warmup) / a->thin : 0;
    if (DRAWS_AHEAD)
        draw_normals(a, &own, a->first_step, 0);
    FW_ROLLED for (fw_i64 step = a->first_step; step < end;) {
        const fw_i64 kept = a->warmup + (draw + 1) * a->thin, stop = kept < end ? kept : end;
        /* This loop stores nothing, so what it reads can stay in registers. */
        FW_ROLLED while (step < stop) {
            FW_FIELD fw_energy gain[FW_TILE_CHAINS];
            plan_trajectory(a, &own, step);
            draw_noise(a, &own, step);
            propose(a, &own, gain);
            decide(a, &own, gain);
            if (a->watched)
                note_progress(a, &own, progress);
            const int counts = step >= a->warmup && a->steps;
            FW_EACH_CHAIN {
                acceptance[c] += counts ? own.chance[c] : 0;
                divergences[c] += counts & own.diverges[c];
            }
            if (++step == stop)
                break;
            take_accepted(&own);
        }
        if (a->watched)
            report(a, &own, first, progress);
        take_accepted(&own);
        if (step == kept && a->steps)
            keep_draw(a, &own, first, draw++);
    }
    EACH_STORED {
        TALLY(FW_DENSITY_NOW) = own.density[c];
        TALLY(FW_CAUTION) = own.caution[c];
        TALLY(FW_ACCEPTANCE) = acceptance[c];
        TALLY(FW_DIVERGENCES) = divergences[c];
        EACH_DIMENSION(i) STATE(position, i) = AT(position, i);
        if (FW_HAS_GRADIENT)
            EACH_DIMENSION(i) STATE(gradient, i) = AT(gradient, i);
    }
}
