#include "runtime/plan.h"

#include <stdlib.h>

#include "runtime/blas.h"
#include "runtime/cuda.h"
#include "runtime/onednn.h"

void fw_plan_destroy(fw_plan *plan) {
    if (plan)
        fw_arena_clear(&plan->arena);
    free(plan);
}

unsigned fw_aligned_among(fw_sizes sizes) {
    unsigned aligned = 0;
    for (int symbol = 0; symbol < FW_MOST_SYMBOLS; symbol++)
        aligned |= (unsigned)(sizes.of[symbol] % FW_ALIGNED_SIZE == 0) << symbol;
    return aligned;
}

bool fw_plan_serves(const fw_plan *plan, fw_sizes sizes) {
    /* A saved plan with no symbols still has a range of batch sizes. */
    for (int symbol = 0; symbol < fw_max(plan->symbol_count, 1); symbol++)
        if (sizes.of[symbol] < plan->ranges.low.of[symbol] ||
            sizes.of[symbol] > plan->ranges.high.of[symbol])
            return false;
    for (int i = 0; i < plan->conditions.count; i++)
        if (fw_size_at(plan->conditions.items[i], sizes) < 0)
            return false;
    return !plan->alignment.matters ||
           !((fw_aligned_among(sizes) ^ plan->alignment.aligned) & plan->alignment.matters);
}

fw_status fw_open_libraries(const fw_plan *plan) {
    bool calls = false, entered = false;
    for (int i = 0; i < plan->steps.count; i++) {
        const fw_plan_step *step = &plan->steps.items[i];
        if (step->callee == FW_LIBRARY && fw_convolves(step) && !plan->context && !fw_has_onednn())
            return fw_fail(FW_UNAVAILABLE,
                           "a convolution needs a library: install oneDNN (libdnnl)");
        if (step->callee != FW_LIBRARY || fw_convolves(step))
            continue;
        const fw_status status = plan->context ? FW_OK : fw_open_blas(step->library->gemm.dtype);
        if (status != FW_OK)
            return status;
        calls = true;
    }
    if (!calls || !plan->context)
        return FW_OK;
    fw_status status = fw_cuda_enter(plan->context, &entered);
    if (status == FW_OK)
        status = fw_open_cublas(plan->device);
    if (entered)
        fw_cuda_leave();
    return status;
}
