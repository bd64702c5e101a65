/* Usage: launch MODEL.fw BATCH [calls]. Prints the milliseconds from loading to the first result on
 * a GPU, and with "calls" the microseconds of a run and of a bare launch of its kernel. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "api/model.h"
#include "jit/library.h"
#include "runtime/cuda.h"

enum { MOST_PORTS = 16, ROUNDS = 41, REPEATS = 200, HEAD_WORDS = 6 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void must(fw_status status) {
    if (status == FW_OK)
        return;
    (void)fprintf(stderr, "%s\n", fw_last_error());
    exit(EXIT_FAILURE);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *times) {
    qsort(times, ROUNDS, sizeof *times, ascending);
    return times[ROUNDS / 2];
}

/* For a plan of one launch, whose kernel takes its ports and no more. */
static void time_calls(fw_model *model, int64_t batch, const fw_tensor *tensors, size_t count) {
    const fw_plan *plan = model->newest->plan;
    const fw_plan_step *step = &plan->steps.items[plan->steps.count - 1];
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  void *, void **, void **);
    if (!fw_open_library((const char *[]){"libcuda.so.1"}, 1,
                         &(fw_symbol){"cuLaunchKernel", &launch}, 1))
        exit(EXIT_FAILURE);
    int64_t words[HEAD_WORDS + MOST_PORTS] = {batch, 0, 1};
    for (int i = 0; i < step->buffers.count; i++)
        words[HEAD_WORDS + i] = (intptr_t)tensors[step->buffers.items[i]].data;
    void *arguments = words;
    const fw_launch *only = step->kernel.launches.items;
    const unsigned blocks = (unsigned)fw_count_at(&only->blocks, fw_batch_alone(batch));
    double ours[ROUNDS], bare[ROUNDS];
    for (int round = 0; round < 2 * ROUNDS; round++) {
        const double start = now();
        for (int i = 0; i < REPEATS && round % 2; i++)
            must(fw_model_run(model, batch, tensors, count, NULL, NULL));
        for (int i = 0; i < REPEATS && round % 2 == 0; i++)
            if (launch(only->function, blocks, 1, 1, (unsigned)only->threads, 1, 1,
                       (unsigned)only->shared_bytes, NULL, &arguments, NULL))
                exit(EXIT_FAILURE);
        must(fw_cuda_download(NULL, NULL, 0, NULL));
        (round % 2 ? ours : bare)[round / 2] = (now() - start) / REPEATS;
    }
    printf(" %f %f", 1e6 * median(ours), 1e6 * median(bare));
}

int main(int argument_count, char **arguments) {
    fw_device device;
    bool entered;
    if (argument_count < 3)
        return EXIT_FAILURE;
    const int64_t batch = strtoll(arguments[2], NULL, 10);
    must(fw_device_open(FW_DEVICE_CUDA, 0, &device));
    must(fw_cuda_enter(device.context, &entered));
    must(fw_cuda_download(NULL, NULL, 0, NULL));

    const double start = now();
    fw_model *model;
    must(fw_model_load(arguments[1], FW_DEVICE_CUDA, 0, &model));
    const size_t count = fw_model_input_count(model) + fw_model_output_count(model);
    fw_port ports[MOST_PORTS];
    fw_tensor tensors[MOST_PORTS] = {{0}};
    size_t bytes;
    void *workspace;
    for (size_t i = 0; i < count && i < MOST_PORTS; i++) {
        must(fw_model_port(model, i, batch, &ports[i]));
        tensors[i] = ports[i].tensor;
        must(fw_device_allocate(&device, ports[i].bytes, NULL, &tensors[i].data));
    }
    must(fw_model_prepare(model, batch, &bytes));
    must(fw_device_allocate(&device, bytes, NULL, &workspace));
    must(fw_model_run(model, batch, tensors, count, workspace, NULL));
    must(fw_cuda_download(NULL, NULL, 0, NULL));
    printf("%f", 1e3 * (now() - start));
    if (argument_count > 3 && strcmp(arguments[3], "calls") == 0)
        time_calls(model, batch, tensors, count);
    fw_model_destroy(model);
    return puts("") < 0;
}
