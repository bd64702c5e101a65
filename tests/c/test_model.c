/* Building a graph and running it, through the public header alone. */
#include <math.h>
#include <pthread.h>
#include <stdalign.h>

#include "check.h"

enum { WIDTH = 6, MOST_ROWS = 70 };

/* Each row's logsumexp after the columns' means are taken away: two kernels and a workspace. */
static fw_model *centring_model(void) {
    fw_graph *g;
    CHECK(fw_graph_create(&g) == FW_OK);
    fw_array x = fw_graph_input(g, "x", FW_F32, 2, (int64_t[]){FW_BATCH, WIDTH});
    fw_array means =
        fw_graph_binary(g, "div", fw_graph_reduce(g, "sum", x, 0), fw_graph_batch_size(g, FW_F32));
    fw_array rows = fw_graph_reduce(g, "logsumexp", fw_graph_binary(g, "sub", x, means), -1);
    CHECK(fw_graph_output(g, "rows", rows) == FW_OK);
    return model_of(g);
}

static double expected_row(const float *x, int64_t rows, int64_t row) {
    double total = 0;
    for (int column = 0; column < WIDTH; column++) {
        double mean = 0;
        for (int64_t other = 0; other < rows; other++)
            mean += x[other * WIDTH + column] / (double)rows;
        total += exp(x[row * WIDTH + column] - mean);
    }
    return log(total);
}

static void *run_at_many_batch_sizes(void *model) {
    alignas(16) float x[MOST_ROWS * WIDTH], out[MOST_ROWS + 1];
    for (int i = 0; i < MOST_ROWS * WIDTH; i++)
        x[i] = (float)(i * i % 1000) / 100;
    for (int64_t batch = 1; batch <= MOST_ROWS; batch += 23) {
        out[batch] = -1;
        CHECK(run_on(model, batch, (void *[]){x, out}) == FW_OK);
        for (int64_t row = 0; row < batch; row++)
            CHECK(fabs(out[row] - expected_row(x, batch, row)) < 1e-5);
        CHECK(out[batch] == -1);
    }
    return NULL;
}

static void refuses_run(fw_model *model, int64_t batch, const fw_tensor *tensors, void *workspace,
                        const char *complaint) {
    CHECK(fw_model_run(model, batch, tensors, 2, workspace, NULL) == FW_INVALID);
    CHECK(strstr(fw_last_error(), complaint));
}

static void threads_share_a_model_which_checks_its_tensors(void) {
    fw_model *model = centring_model();
    pthread_t other;
    CHECK(pthread_create(&other, NULL, run_at_many_batch_sizes, model) == 0);
    run_at_many_batch_sizes(model);
    CHECK(pthread_join(other, NULL) == 0);

    alignas(16) float x[9 * WIDTH] = {0}, out[10], workspace[64];
    fw_port ports[2];
    CHECK(fw_model_port(model, 0, 9, ports) == FW_OK &&
          fw_model_port(model, 1, 9, ports + 1) == FW_OK);
    CHECK(strcmp(ports[1].name, "rows") == 0 && ports[0].bytes == sizeof x);
    CHECK(fw_model_port(model, 2, 9, ports) == FW_INVALID);
    fw_tensor tensors[] = {ports[0].tensor, ports[1].tensor};
    tensors[0].data = x;
    tensors[1].data = out;
    refuses_run(model, 0, tensors, workspace, "takes batch sizes from 1 to");
    refuses_run(model, 10, tensors, workspace, "x has shape (9, 6), and should have (10, 6)");
    refuses_run(model, 9, tensors, NULL, "workspace");
    tensors[1].byte_offset = sizeof(float);
    refuses_run(model, 9, tensors, workspace, "rows is null, or not aligned");
    tensors[0].strides = (int64_t[]){1, 9};
    refuses_run(model, 9, tensors, workspace, "x is not row-major");
    tensors[0].dtype_bits = 64;
    refuses_run(model, 9, tensors, workspace, "x should have dtype f32");
    fw_model_destroy(model);
}

static void draws_follow_the_seed_and_outputs_stay_apart(void) {
    fw_graph *g;
    CHECK(fw_graph_create(&g) == FW_OK);
    fw_array unit = fw_graph_draw(g, "uniform", FW_F32, 1, (int64_t[]){4});
    fw_array is_low = fw_graph_binary(g, "lt", unit, fw_graph_constant(g, FW_F32, 0.5));
    fw_array chosen =
        fw_graph_where(g, is_low, fw_graph_constant(g, FW_I32, 7), fw_graph_constant(g, FW_I32, 0));
    fw_graph_output(g, "one", unit);
    fw_graph_output(g, "same", unit);
    CHECK(fw_graph_output(g, "chosen", fw_graph_cast(g, chosen, FW_F32)) == FW_OK);
    fw_model *model = model_of(g);
    alignas(16) float runs[3][3][4] = {{{0}}};
    for (int run = 0; run < 3; run++) {
        if (run != 1)
            fw_model_seed(model, 5);
        CHECK(run_on(model, 0, (void *[]){runs[run][0], runs[run][1], runs[run][2]}) == FW_OK);
    }
    for (int i = 0; i < 4; i++) {
        CHECK(runs[0][0][i] == runs[0][1][i] && runs[0][2][i] == (runs[0][0][i] < 0.5 ? 7 : 0));
        CHECK(runs[0][0][i] == runs[2][0][i] && runs[0][0][i] != runs[1][0][i]);
    }
    fw_model_destroy(model);
}

static void take_bad_step(fw_graph *g, fw_array x, int which) {
    fw_array cube = fw_graph_reshape(g, x, 3, (int64_t[]){1, 2, 3}),
             flipped = fw_graph_transpose(g, x, 0, 1);
    (void)(which == 0   ? fw_graph_unary(g, "nothing", x)
           : which == 1 ? fw_graph_binary(g, "add", x, flipped)
           : which == 2 ? fw_graph_matmul(g, x, x)
           : which == 3 ? fw_graph_reduce(g, "sum", x, 2)
           : which == 4 ? fw_graph_pool(g, "max_pool", cube, &(fw_sliding){.size = {4}})
           : which == 5 ? fw_graph_concatenate(g, x, flipped, 0)
                        : fw_graph_unary(g, "exp", 99));
}

static void the_first_bad_step_is_reported(void) {
    const char *const complaints[] = {"fw_graph_unary: it has no op named nothing",
                                      "do not broadcast",
                                      "fw_graph_matmul: matmul: the factors' shapes",
                                      "has no axis 2",
                                      "the window does not fit",
                                      "the shapes differ",
                                      "99 is no array"};
    for (int which = 0; which < (int)(sizeof complaints / sizeof *complaints); which++) {
        fw_graph *g;
        fw_model *model;
        CHECK(fw_graph_create(&g) == FW_OK);
        fw_array x = fw_graph_input(g, "x", FW_F32, 2, (int64_t[]){2, 3});
        take_bad_step(g, x, which);
        CHECK(fw_graph_unary(g, "exp", x) == FW_NO_ARRAY &&
              fw_graph_output(g, "y", x) == FW_INVALID);
        CHECK(fw_model_create(g, FW_DEVICE_CPU, 0, &model) == FW_INVALID && !model);
        CHECK(strstr(fw_last_error(), complaints[which]));
        fw_graph_destroy(g);
    }
}

static void an_external_step_needs_the_host(void) {
    fw_model *model = model_of(parsed(HEADER "%0 = external opaque[]\n"));
    CHECK(fw_model_prepare(model, 1, &(size_t){0}) == FW_INVALID);
    CHECK(strstr(fw_last_error(), "%0 (external) needs the Python host"));
    fw_model_destroy(model);
}

/* A Gaussian of precision A'A, with its gradient. */
static void hmc_takes_a_gradient_and_names_a_bad_start(void) {
    enum { CHAINS = 32, DRAWS = 300 };
    fw_graph *g;
    CHECK(fw_graph_create(&g) == FW_OK);
    fw_array point = fw_graph_input(g, "point", FW_F64, 2, (int64_t[]){2, 1});
    fw_array matrix = fw_graph_input(g, "matrix", FW_F64, 2, (int64_t[]){2, 2});
    fw_array z = fw_graph_matmul(g, matrix, point), back = fw_graph_transpose(g, matrix, 0, 1);
    fw_array squares = fw_graph_reduce(g, "sum", fw_graph_binary(g, "mul", z, z), 0);
    fw_graph_output(g, "density",
                    fw_graph_binary(g, "mul", squares, fw_graph_constant(g, FW_F64, -0.5)));
    fw_graph_output(g, "gradient", fw_graph_unary(g, "neg", fw_graph_matmul(g, back, z)));
    static double points[CHAINS][2], draws[CHAINS * DRAWS][2];
    const void *data[] = {(const double[]){1, 0, -1, 1}};
    const fw_sampling sampling = {FW_DEVICE_CPU, 0, CHAINS, 300, DRAWS, 0, 0, 1};
    CHECK(fw_sample(g, &sampling, data, points, draws, NULL) == FW_OK);
    double crossed = 0, second = 0;
    for (int i = 0; i < CHAINS * DRAWS; i++) {
        crossed += draws[i][0] * draws[i][1] / (CHAINS * DRAWS);
        second += draws[i][1] * draws[i][1] / (CHAINS * DRAWS);
    }
    CHECK(fabs(crossed - 1) < 0.15 && fabs(second - 2) < 0.2 &&
          points[0][1] == draws[DRAWS - 1][1]);
    points[3][0] = NAN;
    CHECK(fw_sample(g, &sampling, data, points, draws, NULL) == FW_INVALID);
    CHECK(strstr(fw_last_error(), "chain 3"));
    fw_graph_destroy(g);
}

/* The log of a Poisson's rate, whose density float32 rounds by whole units. */
static void a_count_of_millions_is_sampled_in_float32(void) {
    enum { CHAINS = 16, DRAWS = 500 };
    const double count = 1e7;
    fw_graph *g;
    CHECK(fw_graph_create(&g) == FW_OK);
    fw_array point = fw_graph_input(g, "point", FW_F32, 1, (int64_t[]){1});
    fw_array y = fw_graph_constant(g, FW_F32, count), rate = fw_graph_unary(g, "exp", point);
    fw_graph_output(g, "density",
                    fw_graph_binary(g, "sub", fw_graph_binary(g, "mul", point, y), rate));
    fw_graph_output(g, "gradient", fw_graph_binary(g, "sub", y, rate));
    static float points[CHAINS], draws[CHAINS * DRAWS];
    const fw_sampling sampling = {FW_DEVICE_CPU, 0, CHAINS, 1000, DRAWS, 0, 0, 1};
    CHECK(fw_sample(g, &sampling, NULL, points, draws, NULL) == FW_OK);
    double mean = 0, second = 0;
    for (int i = 0; i < CHAINS * DRAWS; i++) {
        const double z = (draws[i] - log(count)) * sqrt(count);
        mean += z / (CHAINS * DRAWS);
        second += z * z / (CHAINS * DRAWS);
    }
    CHECK(fabs(mean) < 0.06 && fabs(second - 1) < 0.1);
    fw_graph_destroy(g);
}

int main(void) {
    threads_share_a_model_which_checks_its_tensors();
    draws_follow_the_seed_and_outputs_stay_apart();
    the_first_bad_step_is_reported();
    an_external_step_needs_the_host();
    hmc_takes_a_gradient_and_names_a_bad_start();
    a_count_of_millions_is_sampled_in_float32();
    return 0;
}
