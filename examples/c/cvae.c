/* tasks/cvae.py: a conditional VAE's losses. */
#include "example.h"

enum { PIXELS = 256, LABELS = 10, HIDDEN = 128, LATENT = 32 };

static fw_array linear(fw_graph *g, fw_array x, int64_t from, int64_t to) {
    fw_array weight = fw_graph_input(g, "weight", FW_F32, 2, (int64_t[]){to, from});
    fw_array bias = fw_graph_input(g, "bias", FW_F32, 1, &to);
    return fw_graph_binary(g, "add", fw_graph_matmul(g, x, fw_graph_transpose(g, weight, 0, 1)),
                           bias);
}

static fw_array with(fw_graph *g, const char *op, fw_array x, double number) {
    return fw_graph_binary(g, op, x, fw_graph_constant(g, FW_F32, number));
}

static fw_array batch_mean(fw_graph *g, fw_array x) {
    fw_array total = fw_graph_reduce(g, "sum", x, FW_ALL_AXES);
    return fw_graph_binary(g, "div", total, fw_graph_batch_size(g, FW_F32));
}

int main(void) {
    fw_graph *g;
    must(fw_graph_create(&g));
    fw_array x = fw_graph_input(g, "x", FW_F32, 2, (int64_t[]){FW_BATCH, PIXELS});
    fw_array y = fw_graph_input(g, "y", FW_F32, 2, (int64_t[]){FW_BATCH, LABELS});

    fw_array hidden = linear(g, fw_graph_concatenate(g, x, y, 1), PIXELS + LABELS, HIDDEN);
    hidden = with(g, "maximum", hidden, 0);
    fw_array mean = linear(g, hidden, HIDDEN, LATENT);
    fw_array log_variance = linear(g, hidden, HIDDEN, LATENT);
    fw_array noise = fw_graph_draw(g, "normal", FW_F32, 2, (int64_t[]){FW_BATCH, LATENT});
    fw_array deviation = fw_graph_unary(g, "exp", with(g, "mul", log_variance, 0.5));
    fw_array z = fw_graph_binary(g, "add", mean, fw_graph_binary(g, "mul", deviation, noise));

    hidden = linear(g, fw_graph_concatenate(g, z, y, 1), LATENT + LABELS, HIDDEN);
    fw_array miss =
        fw_graph_binary(g, "sub", linear(g, with(g, "maximum", hidden, 0), HIDDEN, PIXELS), x);
    fw_array reconstruction = batch_mean(g, fw_graph_binary(g, "mul", miss, miss));
    fw_array squares = fw_graph_binary(g, "add", fw_graph_binary(g, "mul", mean, mean),
                                       fw_graph_unary(g, "exp", log_variance));
    fw_array terms = fw_graph_binary(g, "sub", with(g, "add", log_variance, 1), squares);
    fw_array divergence = with(g, "mul", batch_mean(g, terms), -0.5);

    must(fw_graph_output(g, "loss", fw_graph_binary(g, "add", reconstruction, divergence)));
    must(fw_graph_output(g, "reconstruction", reconstruction));
    must(fw_graph_output(g, "divergence", divergence));
    compile_and_run(g, 128);
    return 0;
}
