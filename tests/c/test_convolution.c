/* A convolution and a pool, planned for both targets and run through the public header. */
#include <math.h>
#include <stdalign.h>

#include "check.h"
#include "compile/compile.h"

enum { SAMPLES = 3, INPUTS = 2, OUTPUTS = 5, LENGTH = 19, TAPS = 3, POOLED = 13 };

static const char upsampled[] =
    HEADER "%0 = input f32[1b,2,19] align=16\n"
           "%1 = input f32[2,5,3] align=16\n"
           "%2 = convolution f32[1b,5,37] %0 %1 window=[1,1,3] strides=[1,1,2] padding=[0,0,1] "
           "dilation=[1,1,1] groups=1 transposed\n"
           "%3 = max_pool f32[1b,5,13] %2 window=[1,1,3] strides=[1,1,3] padding=[0,0,1] "
           "dilation=[1,1,1]\n"
           "%4 = sum f32[1b,13] %3 axes=[1]\n"
           "output %4\n";

static double convolved(const float *sample, const float *weights, int output, int position) {
    double sum = 0;
    for (int i = 0; i < INPUTS * LENGTH; i++) {
        int tap = position + 1 - 2 * (i % LENGTH);
        if (tap >= 0 && tap < TAPS)
            sum += sample[i] * weights[(i / LENGTH * OUTPUTS + output) * TAPS + tap];
    }
    return position >= 0 && position < 2 * LENGTH - 1 ? sum : -INFINITY;
}

static void runs_on_a_cpu(const fw_graph *graph) {
    fw_model *model;
    CHECK(fw_model_create(graph, FW_DEVICE_CPU, 0, &model) == FW_OK);
    alignas(16) float x[SAMPLES][INPUTS * LENGTH], weights[INPUTS * OUTPUTS * TAPS],
        out[SAMPLES * POOLED];
    for (int i = 0; i < SAMPLES * INPUTS * LENGTH; i++)
        x[i % SAMPLES][i / SAMPLES] = (float)random_below(21) - 10;
    for (int i = 0; i < FW_COUNT(weights); i++)
        weights[i] = (float)random_below(21) - 10;
    CHECK(run_on(model, SAMPLES, (void *[]){x, weights, out}) == FW_OK);
    for (int i = 0; i < FW_COUNT(out); i++) {
        double sum = 0;
        for (int output = 0; output < OUTPUTS; output++) {
            double largest = -INFINITY;
            for (int tap = -1; tap <= 1; tap++)
                largest =
                    fmax(largest, convolved(x[i / POOLED], weights, output, i % POOLED * 3 + tap));
            sum += largest;
        }
        CHECK(out[i] == sum);
    }
    fw_model_destroy(model);
}

static void plans_for_a_gpu(const fw_graph *graph, fw_preference preference) {
    const fw_target h100 = {true, 90, 132, 2048};
    fw_plan_options options = {.sizes = {{100000}}, .inspected = &h100, .preference = preference};
    fw_plan *plan;
    fw_status status = fw_plan_create(graph, &options, &plan);
    /* The source is made before NVRTC is looked for. */
    CHECK(status == FW_UNAVAILABLE || (status == FW_OK && plan->steps.count == 1));
    fw_plan_destroy(plan);
}

/* oneDNN has no float64, and a transposed convolution cannot be unfolded for BLAS. */
static void too_many_terms_are_refused(void) {
    fw_graph *graph =
        parsed(HEADER "%0 = input f64[1,2000,4] align=8\n%1 = input f64[2000,1,1] align=8\n"
                      "%2 = convolution f64[1,1,4] %0 %1 window=[1,1,1] strides=[1,1,1] "
                      "padding=[0,0,0] dilation=[1,1,1] groups=1 transposed\noutput %2\n");
    fw_model *model = model_of(graph);
    CHECK(fw_model_prepare(model, 1, &(size_t){0}) == FW_INVALID);
    CHECK(strstr(fw_last_error(), "too large"));
    fw_model_destroy(model);
}

int main(void) {
    fw_graph *graph = parsed(upsampled);
    runs_on_a_cpu(graph);
    plans_for_a_gpu(graph, FW_PREFER_KERNELS);
    plans_for_a_gpu(graph, FW_PREFER_TENSOR_CORES);
    fw_graph_destroy(graph);
    too_many_terms_are_refused();
    return 0;
}
