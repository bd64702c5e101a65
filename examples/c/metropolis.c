/* Metropolis chains on a diagonal Gaussian. With the argument "cuda", they run on a GPU. */
#include <string.h>

#include "example.h"

enum { CHAINS = 256, DRAWS = 200, DIMENSIONS = 4 };

int main(int count, char **arguments) {
    fw_graph *g;
    must(fw_graph_create(&g));
    const int64_t shape[] = {DIMENSIONS};
    fw_array point = fw_graph_input(g, "point", FW_F32, 1, shape);
    fw_array mean = fw_graph_input(g, "mean", FW_F32, 1, shape);
    fw_array deviation = fw_graph_input(g, "deviation", FW_F32, 1, shape);
    fw_array z = fw_graph_binary(g, "div", fw_graph_binary(g, "sub", point, mean), deviation);
    fw_array squares = fw_graph_reduce(g, "sum", fw_graph_binary(g, "mul", z, z), FW_ALL_AXES);
    must(fw_graph_output(g, "density",
                         fw_graph_binary(g, "mul", squares, fw_graph_constant(g, FW_F32, -0.5))));

    static const float means[] = {-1, 0, 1, 2}, deviations[] = {0.5F, 1, 1, 2};
    static float points[CHAINS][DIMENSIONS], draws[CHAINS * DRAWS][DIMENSIONS];
    const int on_gpu = count > 1 && strcmp(arguments[1], "cuda") == 0;
    const fw_sampling sampling = {.device_type = on_gpu ? FW_DEVICE_CUDA : FW_DEVICE_CPU,
                                  .chains = CHAINS,
                                  .warmup = 1000,
                                  .draws = DRAWS,
                                  .thin = 10};
    double acceptance;
    must(fw_sample(g, &sampling, (const void *[]){means, deviations}, points, draws, &acceptance));
    fw_graph_destroy(g);

    printf("acceptance %.3f\n", acceptance);
    for (int i = 0; i < DIMENSIONS; i++) {
        double sum = 0, square_sum = 0;
        for (int draw = 0; draw < CHAINS * DRAWS; draw++) {
            sum += draws[draw][i] / (CHAINS * DRAWS);
            square_sum += draws[draw][i] * draws[draw][i] / (CHAINS * DRAWS);
        }
        printf("mean%d %.3f\nvariance%d %.3f\n", i, sum, i, square_sum - sum * sum);
    }
    return 0;
}
