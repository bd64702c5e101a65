#include "judge/compare.h"

#include "runtime/cuda.h"
#include "runtime/loader.h"

static const fw_kernel kernel = {
    .name = "fw_distances", .source = FW_DISTANCE_SOURCE, .block_threads = FW_DISTANCE_THREADS};

typedef struct comparison {
    fw_compared slice;
    int gpu;
    void *stream;
    fw_distance partials[FW_DISTANCE_BLOCKS];
    fw_arena arena;
    fw_build build;
    bool entered;
} comparison;

static void compare_on_gpu(void *state) {
    comparison *in = state;
    fw_target target;
    void *context, *function;
    fw_must(fw_cuda_open(in->gpu, &target, &context));
    fw_must(fw_load_one(&in->arena, &target, context, &kernel, &in->build, &function));
    fw_must(fw_cuda_enter(context, &in->entered));
    fw_must(fw_cuda_launch(function, &kernel, FW_DISTANCE_BLOCKS, 1, in->stream, &in->slice));
    fw_must(fw_cuda_download(in->partials, in->slice.partials, sizeof in->partials, in->stream));
}

fw_status fw_compare(const fw_compared *slice, int gpu, void *stream, fw_distance *distance) {
    fw_distance sum = {0};
    fw_status status = FW_OK;
    if (gpu < 0) {
        for (long long at = 0; at < slice->count; at++)
            fw_add_distance(&sum, slice, at);
    } else {
        comparison in = {.slice = *slice, .gpu = gpu, .stream = stream};
        status = fw_try(compare_on_gpu, &in);
        if (in.entered)
            fw_cuda_leave();
        fw_binary_free(&in.build.binary);
        fw_arena_clear(&in.arena);
        for (int block = 0; block < FW_DISTANCE_BLOCKS; block++)
            fw_merge_distance(&sum, &in.partials[block]);
    }
    *distance = sum;
    return status;
}
