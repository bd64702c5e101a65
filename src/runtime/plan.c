#include "runtime/plan.h"

#include <stdlib.h>

void fw_plan_destroy(fw_plan *plan) {
    if (plan)
        fw_arena_clear(&plan->arena);
    free(plan);
}

bool fw_plan_serves(const fw_plan *plan, int64_t batch) {
    bool aligned = batch % FW_BATCH_MULTIPLE == 0;
    return batch >= plan->batches.low && batch <= plan->batches.high &&
           (!plan->alignment.matters || aligned == plan->alignment.aligned);
}
