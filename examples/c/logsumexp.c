/* tasks/logsumexp.py: merges partial log-sums. */
#include "example.h"

int main(void) {
    fw_graph *graph;
    must(fw_graph_create(&graph));
    fw_array x = fw_graph_input(graph, "x", FW_F32, 3, (int64_t[]){FW_BATCH, 10, 32});
    fw_array merged = fw_graph_reduce(graph, "logsumexp", x, 0);
    must(fw_graph_output(graph, "merged", fw_graph_reshape(graph, merged, 2, (int64_t[]){10, 32})));
    compile_and_run(graph, 4);
    return 0;
}
