/* What a matmul's epilogue consists of, for the GEMM's cost models and for its hand-off. */
#ifndef FW_SKELETONS_GEMM_EPILOGUE_H
#define FW_SKELETONS_GEMM_EPILOGUE_H

#include "skeletons/skeleton.h"

/* For each element of the product. Operands that are broadcast count for nothing. */
typedef struct fw_epilogue_work {
    double ops, loaded_bytes, stored_bytes;
    bool is_bare; /* it is at most a bias and the rounding to the factors' dtype */
} fw_epilogue_work;

fw_epilogue_work fw_weigh_epilogue(const fw_graph *graph, const fw_group *group);
/* Of the pass that would reduce what the whole epilogue pools and the offered one stores. */
double fw_time_left_to_do(const fw_offer *offer, int64_t elements);

/* If all of the epilogue depends on the product rounded to its factors' half precision, perhaps
 * after a bias, the rounding's place among the level's nodes. Otherwise 0. */
int fw_find_rounding(const fw_graph *graph, const fw_group *group);
/* These two are for an epilogue that has such a rounding. The first program starts at it. The
 * second adds the bias to what is piped in, and is NULL if there is none. */
fw_program *fw_lower_after_rounding(fw_arena *arena, const fw_lowering *lowering,
                                    const fw_group *group);
fw_program *fw_lower_bias(fw_arena *arena, const fw_lowering *lowering, const fw_group *group);

#endif
