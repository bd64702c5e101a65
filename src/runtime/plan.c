#include "runtime/plan.h"

#include <stdlib.h>

#include "runtime/blas.h"
#include "runtime/cuda.h"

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

fw_status fw_open_libraries(const fw_plan *plan) {
    bool calls = false, entered = false;
    for (int i = 0; i < plan->steps.count; i++)
        calls |= plan->steps.items[i].callee == FW_LIBRARY;
    if (!calls || !plan->context)
        return calls ? fw_open_blas() : FW_OK;
    fw_status status = fw_cuda_enter(plan->context, &entered);
    if (status == FW_OK)
        status = fw_open_cublas(plan->device);
    if (entered)
        fw_cuda_leave();
    return status;
}
