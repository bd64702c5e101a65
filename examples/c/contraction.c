/* tasks/contraction.py, at a size for a CPU, where BLAS multiplies. */
#include "example.h"

int main(void) {
    fw_graph *graph;
    must(fw_graph_create(&graph));
    fw_array tensor =
        fw_graph_input(graph, "tensor", FW_F32, 4, (int64_t[]){FW_BATCH, 2, 512, 256});
    fw_array matrix = fw_graph_input(graph, "matrix", FW_F32, 2, (int64_t[]){256, 768});
    must(fw_graph_output(graph, "product", fw_graph_matmul(graph, tensor, matrix)));
    compile_and_run(graph, 2);
    return 0;
}
