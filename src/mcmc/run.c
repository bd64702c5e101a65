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
    double *reports, *spare; /* on the host */
} runner;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double step_time(const runner *in) {
    const fw_tuning *tuning = in->run->tuning;
    double leaps = in->sampler->shape.method >= FW_HMC
                       ? fmin(1 + tuning->trajectory / tuning->step_size, FW_MOST_LEAPS)
                       : 1;
    return in->sampler->built.step_time + leaps * in->sampler->built.leap_time;
}

static fw_status send(const runner *in, void *to, const void *from, size_t bytes) {
    if (in->sampler->context)
        return fw_cuda_upload(to, from, bytes, in->run->stream);
    memcpy(to, from, bytes);
    return FW_OK;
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
            memcpy((char *)in->spare + bytes, width == sizeof wide ? (void *)&wide : &narrow,
                   width);
        }
    return send(in, in->arguments->scale, in->spare, bytes);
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
                   ? fw_cuda_download(in->reports, arguments->reports, bytes, in->run->stream)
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
        memcpy(in->reports, arguments->reports, bytes);
    if (in->run->is_abandoned && *in->run->is_abandoned)
        return fw_fail(FW_RUN_FAILED, "the host could not evaluate the density");
    return fault ? fw_fail(FW_RUN_FAILED, "an integer was divided by zero in the log density")
                 : FW_OK;
}

/* Brings the chains that have been left behind to where others are. */
static fw_status rescue(const runner *in, const fw_lesson *lesson) {
    fw_sampler_arguments *arguments = in->arguments;
    arguments->donors = fw_choose_donors(lesson, &arguments->least_density);
    const int64_t length = arguments->donors * fw_report_length(lesson->shape);
    fw_status status = send(in, arguments->reports, in->reports, (size_t)length * sizeof(double));
    if (status == FW_OK)
        status = launch(in, 0);
    arguments->donors = 0;
    return status;
}

static fw_status take_round(const runner *in) {
    const fw_sampler_shape *shape = &in->sampler->shape;
    fw_sampler_arguments *arguments = in->arguments;
    fw_run *run = in->run;
    const fw_lesson lesson = {.shape = shape,
                              .round = fw_round_from(shape, run->step, arguments->warmup),
                              .target_acceptance = run->target_acceptance,
                              .watched = fw_watched_chains(shape),
                              .reports = in->reports,
                              .spare = in->spare,
                              .adaptation = run->adaptation,
                              .tuning = run->tuning};
    arguments->watched = lesson.watched;
    arguments->watch_every = shape->chains / lesson.watched;
    arguments->stepping = lesson.round.stepping;
    arguments->most_leaps = lesson.round.most_leaps;
    fw_status status = launch(in, lesson.round.steps);
    arguments->watched = 0;
    arguments->stepping = FW_SHARES_STEP;
    arguments->most_leaps = FW_MOST_LEAPS;
    if (status != FW_OK)
        return status;
    fw_adapt(&lesson);
    run->step += lesson.round.steps;
    status = lesson.round.ends_in_rescue ? rescue(in, &lesson) : FW_OK;
    return status == FW_OK ? send_tuning(in) : status;
}

/* By then the scale suits the density, and a smooth one allows far longer steps. */
static bool has_stalled(const runner *in) {
    enum { FEWEST_STEPS = 250, MOST_STEPS_IN_A_SCALE = 256 };
    const fw_run *run = in->run;
    return in->sampler->has_float32_density &&
           run->step >= fw_max(in->arguments->warmup / 4, FEWEST_STEPS) &&
           run->tuning->step_size * MOST_STEPS_IN_A_SCALE < 1;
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
            run->has_stalled = has_stalled(in);
            if (run->has_stalled)
                break;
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
    const int64_t reports =
        run->adaptation ? fw_watched_chains(shape) * fw_report_length(shape) : 0;
    const int64_t spare = run->adaptation ? fw_spare_length(shape) : fw_scale_length(shape);
    double *room = malloc((size_t)(reports + spare) * sizeof *room);
    if (!room)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    runner in = {sampler, run, &run->arguments, room, room + reports};
    run->arguments.chains = shape->chains;
    run->arguments.most_leaps = FW_MOST_LEAPS;
    bool entered = false;
    fw_status status = sampler->context ? fw_cuda_enter(sampler->context, &entered) : FW_OK;
    if (status == FW_OK)
        status = send_tuning(&in);
    if (status == FW_OK)
        status = seconds ? take_steps(&in, *seconds) : launch(&in, 0);
    if (entered)
        fw_cuda_leave();
    free(room);
    return status;
}

fw_status fw_sampler_start(const fw_sampler *sampler, fw_run *run) {
    return run_for(sampler, run, NULL);
}

fw_status fw_sampler_advance(const fw_sampler *sampler, fw_run *run, double seconds) {
    return run_for(sampler, run, &seconds);
}
