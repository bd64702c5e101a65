/* Chains on the CPU, from a density in the text form. */
#include <math.h>

#include "check.h"
#include "mcmc/sampler.h"

enum { CHAINS = 19, DRAWS = 400 };

/* A Gaussian whose mean is each coordinate's number. */
static const char *gaussian(fw_arena *arena, int dimensions) {
    fw_text text = fw_text_new(arena);
    const char *const vectors[][2] = {
        {"input", "align=16"}, {"iota", ""}, {"cast", "%1"}, {"sub", "%2 %0"}, {"mul", "%3 %3"}};
    fw_append(&text, HEADER);
    for (int i = 0; i < FW_COUNT(vectors); i++)
        fw_append(&text, "%%%d = %s %s[%d] %s\n", i, vectors[i][0], i == 1 ? "i64" : "f32",
                  dimensions, vectors[i][1]);
    fw_append(&text, "%s",
              "%5 = sum f32[] %4 axes=[0]\n%6 = constant f32[] value=-0.5\n%7 = mul f32[] %5 %6\n"
              "output %7\noutput %0\noutput %3\n");
    return text.bytes;
}

static fw_status create(const char *text, fw_sampler_shape shape, fw_sampler **sampler,
                        fw_obstacle *obstacle) {
    fw_graph *graph = parsed(text);
    fw_status status =
        fw_sampler_create(graph, &(fw_sampler_options){shape, .gpu = -1}, sampler, obstacle);
    fw_graph_destroy(graph);
    return status;
}

static void finds_the_moments(int method, int dimensions, bool is_dense) {
    fw_arena arena = {0};
    fw_sampler_shape shape = {method, FW_F32, CHAINS, dimensions, dimensions, is_dense};
    fw_sampler *sampler;
    CHECK(create(gaussian(&arena, dimensions), shape, &sampler, &(fw_obstacle){0}) == FW_OK);
    size_t values = (size_t)CHAINS * (size_t)dimensions, scales = (size_t)fw_scale_length(&shape);
    fw_run run = {.arguments = {.warmup = 300,
                                .thin = 1,
                                .draws = DRAWS,
                                .scale = FW_NEW(&arena, float, scales),
                                .position = FW_NEW(&arena, float, values),
                                .gradient = FW_NEW(&arena, float, values),
                                .kept = FW_NEW(&arena, float, values *DRAWS),
                                .tallies = FW_NEW(&arena, double, CHAINS *FW_TALLIES),
                                .reports = FW_NEW(&arena, double, CHAINS *fw_report_length(&shape)),
                                .scratch = FW_NEW(&arena, char, sampler->built.scratch_bytes)},
                  .tuning = fw_allocate(&arena, sizeof(fw_tuning) + scales * sizeof(double)),
                  .adaptation =
                      (fw_adaptation *)FW_NEW(&arena, double, fw_adaptation_length(&shape)),
                  .threads = 1};
    run.tuning->step_size = run.tuning->trajectory = 1;
    for (size_t i = 0; i < scales; i += is_dense ? (size_t)dimensions + 1 : 1)
        run.tuning->scale[i] = 1;
    CHECK(fw_sampler_start(sampler, &run) == FW_OK);
    CHECK(fw_sampler_advance(sampler, &run, INFINITY) == FW_OK);
    CHECK(run.step == run.arguments.warmup + DRAWS);
    double sum = 0, squares = 0, count = (double)values * DRAWS;
    for (size_t i = 0; i < values * DRAWS; i++) {
        double gap = ((const float *)run.arguments.kept)[i] - (double)(i % (size_t)dimensions);
        sum += gap;
        squares += gap * gap;
    }
    CHECK(fabs(sum / count) < 0.04 && fabs(squares / count - 1) < 0.06);
    fw_sampler_destroy(sampler);
    fw_arena_clear(&arena);
}

static void names_what_it_cannot_compile(void) {
    const char *text =
        HEADER "%0 = input f32[1] align=16\n"
               "%1 = external opaque[] %0 @7\n%2 = result f32[1] %1\noutput %2\noutput %0\n";
    fw_sampler *sampler;
    fw_obstacle obstacle;
    CHECK(create(text, (fw_sampler_shape){FW_METROPOLIS, FW_F32, 1, 1, 1, false}, &sampler,
                 &obstacle) == FW_INVALID);
    CHECK(!sampler && obstacle.origin == 7 && obstacle.external == 0);
}

int main(void) {
    finds_the_moments(FW_HMC, 3, true);
    finds_the_moments(FW_NUTS, 40, false);
    names_what_it_cannot_compile();
    return 0;
}
