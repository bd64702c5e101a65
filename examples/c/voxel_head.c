/* tasks/voxel_head.py: upsamples a volume, pools it, and keeps each voxel's strongest gated
 * channel. */
#include "example.h"

int main(void) {
    fw_graph *g;
    must(fw_graph_create(&g));
    fw_array volume = fw_graph_input(g, "volume", FW_F32, 5, (int64_t[]){FW_BATCH, 3, 16, 32, 32});
    fw_array offset = fw_graph_input(g, "offset", FW_F32, 4, (int64_t[]){16, 1, 1, 1});
    fw_array weights = fw_graph_input(g, "weights", FW_F32, 5, (int64_t[]){3, 16, 3, 3, 3});
    fw_array bias = fw_graph_input(g, "bias", FW_F32, 4, (int64_t[]){16, 1, 1, 1});

    const fw_sliding upsampling = {
        .stride = {2, 2, 2}, .padding = {1, 1, 1}, .output_padding = {1, 1, 1}, .transposed = 1};
    fw_array x =
        fw_graph_binary(g, "add", fw_graph_convolve(g, volume, weights, &upsampling), bias);
    x = fw_graph_pool(g, "max_pool", x, &(fw_sliding){.size = {2, 2, 2}, .stride = {2, 2, 2}});

    x = fw_graph_unary(g, "exp", fw_graph_binary(g, "sub", x, fw_graph_reduce(g, "amax", x, 1)));
    x = fw_graph_binary(g, "div", x, fw_graph_reduce(g, "sum", x, 1));

    x = fw_graph_binary(g, "sub", x, offset);
    fw_array decay = fw_graph_unary(g, "exp", fw_graph_unary(g, "neg", x));
    x = fw_graph_binary(g, "div", x,
                        fw_graph_binary(g, "add", decay, fw_graph_constant(g, FW_F32, 1)));
    must(fw_graph_output(g, "strongest", fw_graph_reduce(g, "amax", x, 1)));
    compile_and_run(g, 2);
    return 0;
}
