/* Library calls that oneDNN's primitives can make from C.
 *
 * Those add a result's terms one after another, which passes the promise on numbers in a deep sum.
 * So such a sum is cut into *runs*. Each is a group of a convolution, and a kernel adds them up. */
#ifndef FW_PASSES_ONEDNN_CALLS_H
#define FW_PASSES_ONEDNN_CALLS_H

#include "passes/library_calls.h"

/* Both return how many runs the result now has, side by side along its last axis in memory. */

int64_t fw_cut_product(const fw_graph *graph, const fw_ranges *ranges, int right,
                       fw_gemm_call *call);
/* It fills in the call's operands, and `reads`. */
int64_t fw_lay_out_for_onednn(fw_graph *graph, const fw_planning *planning,
                              const fw_node *convolution, fw_library_call *call, int *reads);

/* Adds up the runs of such a result. */
int fw_add_runs(fw_graph *graph, int result, int64_t runs);

#endif
