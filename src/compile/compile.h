/* From a graph to a plan. */
#ifndef FW_COMPILE_COMPILE_H
#define FW_COMPILE_COMPILE_H

#include "runtime/plan.h"

typedef struct fw_plan_options {
    int device_type, device;
    fw_sizes sizes;
    /* If set, the plan is for inspection: compiled for this target, and not loaded. */
    const fw_target *inspected;
    bool skips_compiler; /* an inspected plan then has sources alone */
    fw_preference preference;
    bool is_tuned; /* it may serve few sizes, where that is faster. A plan with a host always is */
    bool has_host; /* as in fw_planning */
    bool hosts_libraries; /* even where C could call them */
    bool lends_workspace; /* the host's steps keep no operand, and return no view of one */
} fw_plan_options;

fw_status fw_plan_create(const fw_graph *graph, const fw_plan_options *options, fw_plan **plan);

#endif
