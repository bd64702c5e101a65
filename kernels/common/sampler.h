/* The sampler skeleton: many MCMC steps in one launch, with the state on chip.
 *
 * A chain's bits depend on its number and on nothing else of the launch: not on how many chains or
 * steps that has. */
#include "chains.h"
#if FW_GROWS_TREES
#include "nuts.h"
#else
#include "transition.h"
#endif

#define CHAIN (own->first + c < a->chains ? own->first + c : a->chains - 1)
#define TALLY(which) a->tallies[CHAIN * FW_TALLIES + (which)]
#define STATE(name, i) ((fw_real *)a->name)[CHAIN * FW_DIMENSIONS + (i)]

FW_INLINE void load_chains(const fw_arguments *a, tile *own) {
    EACH_LOADED {
        own->numbers[c] = (fw_u32)(a->first_chain + CHAIN);
        own->density[c] = TALLY(FW_DENSITY_NOW);
        own->caution[c] = a->donors ? 0 : (fw_real)TALLY(FW_CAUTION);
        own->acceptance[c] = TALLY(FW_ACCEPTANCE);
        own->divergences[c] = TALLY(FW_DIVERGENCES);
        EACH_DIMENSION(i) AT(own->position, i) = STATE(position, i);
        if (FW_HAS_GRADIENT)
            EACH_DIMENSION(i) AT(own->gradient, i) = a->steps ? STATE(gradient, i) : 0;
        if (a->donors && own->density[c] < a->least_density) {
            const fw_f64 *donor =
                a->reports + (fw_i64)((fw_u32)CHAIN % (fw_u32)a->donors) * REPORT_LENGTH;
            EACH_DIMENSION(i) AT(own->position, i) = (fw_real)REPORTED(donor, FW_START, i);
        }
    }
}

FW_INLINE void store_chains(const fw_arguments *a, const tile *own) {
    EACH_STORED {
        TALLY(FW_DENSITY_NOW) = own->density[c];
        TALLY(FW_CAUTION) = own->caution[c];
        TALLY(FW_ACCEPTANCE) = own->acceptance[c];
        TALLY(FW_DIVERGENCES) = own->divergences[c];
        EACH_DIMENSION(i) STATE(position, i) = AT(own->position, i);
        if (FW_HAS_GRADIENT)
            EACH_DIMENSION(i) STATE(gradient, i) = AT(own->gradient, i);
    }
}

FW_INLINE void run_tile(const fw_arguments *a, fw_i64 first, char *trees, char *scratch) {
    VECTOR(position, 0);
    VECTOR(proposal, 1);
    VECTOR(momentum, 2);
    VECTOR(gradient, 3);
    VECTOR(slope, 4);
    tile own = {position, gradient, proposal, slope, momentum};
    own.trees = trees;
    own.scratch = scratch;
    own.routine_scratch = scratch + (fw_i64)FW_SAMPLER_ROOM * FW_PITCH;
    own.first = first;
    load_chains(a, &own);
    take_steps(a, &own);
    store_chains(a, &own);
}
