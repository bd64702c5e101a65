/* Runs a sampler's launches, and adapts between those of the warm-up. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "mcmc/sampler.h"
#include "runtime/cuda.h"
#include "runtime/plan.h"

/* A launch cannot be interrupted, so it is planned to take about this long. */
static const double launch_time = 0.05, cpu_ops_per_second = 16e9;

typedef struct runner {
    const fw_sampler *sampler;
    fw_run *run;
    fw_sampler_arguments *arguments;
    double *staged; /* room on the host for the reports, or the scale */
} runner;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double step_time(const runner *in) {
    const fw_tuning *tuning = in->run->tuning;
    double leaps = in->sampler->shape.method == FW_HMC
                       ? fmin(1 + tuning->trajectory / tuning->step_size / 2, FW_MOST_LEAPS)
                       : 1;
    return in->sampler->built.step_time + leaps * in->sampler->built.leap_time;
}

static fw_status send_tuning(const runner *in) {
    const fw_sampler_shape *shape = &in->sampler->shape;
    const fw_tuning *tuning = in->run->tuning;
    in->arguments->step_size = tuning->step_size;
    in->arguments->trajectory = tuning->trajectory;
    size_t width = (size_t)fw_dtypes[shape->dtype].bytes, bytes = 0;
    for (int64_t i = 0; i < shape->dimensions; i++)
        for (int64_t j = 0; j < (shape->is_dense ? shape->dimensions : 1); j++, bytes += width) {
            double wide =
                tuning
                    ->scale[shape->is_dense ? fw_max(i, j) * shape->dimensions + fw_min(i, j) : i];
            float narrow = (float)wide;
            memcpy((char *)in->staged + bytes, width == sizeof wide ? (void *)&wide : &narrow,
                   width);
        }
    if (in->sampler->context)
        return fw_cuda_upload(in->arguments->scale, in->staged, bytes, in->run->stream);
    memcpy(in->arguments->scale, in->staged, bytes);
    return FW_OK;
}

/* Waits for the launch, and fetches its reports. */
static fw_status launch(const runner *in, int64_t steps) {
    const fw_sampler *sampler = in->sampler;
    fw_sampler_arguments *arguments = in->arguments;
    arguments->first_step = in->run->step;
    arguments->steps = steps;
    size_t bytes =
        (size_t)(arguments->watched * fw_report_length(&sampler->shape)) * sizeof(double);
    if (sampler->context) {
        fw_status status = fw_cuda_launch(&sampler->built.launch, (fw_sizes){{0}}, in->run->stream,
                                          (void *[]){arguments});
        return status == FW_OK
                   ? fw_cuda_download(in->staged, arguments->reports, bytes, in->run->stream)
                   : status;
    }
    long long fault = 0;
    arguments->fault = &fault;
    arguments->threads = fw_cpu_threads(step_time(in) * (double)steps * cpu_ops_per_second,
                                        arguments->evaluate ? 1 : in->run->threads);
    void (*function)(const fw_sampler_arguments *);
    memcpy(&function, &sampler->built.launch.function, sizeof function);
    function(arguments);
    arguments->fault = NULL;
    if (bytes)
        memcpy(in->staged, arguments->reports, bytes);
    if (in->run->is_abandoned && *in->run->is_abandoned)
        return fw_fail(FW_RUN_FAILED, "the host could not evaluate the density");
    return fault ? fw_fail(FW_RUN_FAILED, "an integer was divided by zero in the log density")
                 : FW_OK;
}

static fw_status take_round(const runner *in) {
    const fw_sampler_shape *shape = &in->sampler->shape;
    fw_run *run = in->run;
    fw_round round = fw_round_from(shape, run->step, in->arguments->warmup);
    in->arguments->watched = fw_watched_chains(shape);
    in->arguments->watch_every = shape->chains / in->arguments->watched;
    in->arguments->is_cautious = round.is_cautious;
    fw_status status = launch(in, round.steps);
    in->arguments->watched = in->arguments->is_cautious = 0;
    if (status != FW_OK)
        return status;
    fw_adapt(shape, round, in->staged, run->adaptation, run->tuning);
    run->step += round.steps;
    return send_tuning(in);
}

static fw_status take_steps(const runner *in, double seconds) {
    fw_run *run = in->run;
    int64_t end = in->arguments->warmup + in->arguments->draws * in->arguments->thin;
    double deadline = now() + seconds;
    fw_status status = FW_OK;
    for (bool is_first = true; status == FW_OK && run->step < end && (is_first || now() < deadline);
         is_first = false) {
        if (run->adaptation && run->step < in->arguments->warmup) {
            status = take_round(in);
            continue;
        }
        double fitting = in->arguments->evaluate ? 1 : ceil(launch_time / step_time(in));
        int64_t steps = (int64_t)fmin(fitting, (double)(end - run->step));
        status = launch(in, steps);
        run->step += status == FW_OK ? steps : 0;
    }
    return status;
}

static fw_status run_for(const fw_sampler *sampler, fw_run *run, const double *seconds) {
    const fw_sampler_shape *shape = &sampler->shape;
    int64_t reports =
        run->adaptation ? (fw_watched_chains(shape) + 1) * fw_report_length(shape) : 0;
    runner in = {sampler, run, &run->arguments,
                 malloc((size_t)fw_max(reports + fw_scale_length(shape), 1) * sizeof(double))};
    if (!in.staged)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    run->arguments.chains = shape->chains;
    bool entered = false;
    fw_status status = sampler->context ? fw_cuda_enter(sampler->context, &entered) : FW_OK;
    if (status == FW_OK)
        status = send_tuning(&in);
    if (status == FW_OK)
        status = seconds ? take_steps(&in, *seconds) : launch(&in, 0);
    if (entered)
        fw_cuda_leave();
    free(in.staged);
    return status;
}

fw_status fw_sampler_start(const fw_sampler *sampler, fw_run *run) {
    return run_for(sampler, run, NULL);
}

fw_status fw_sampler_advance(const fw_sampler *sampler, fw_run *run, double seconds) {
    return run_for(sampler, run, &seconds);
}
