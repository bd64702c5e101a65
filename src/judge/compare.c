#include "judge/compare.h"

#include "runtime/cuda.h"
#include "runtime/loader.h"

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
    void *context;
    fw_launch launch = {.entry = "fw_distances",
                        .blocks = fw_count_of(FW_DISTANCE_BLOCKS),
                        .splits = 1,
                        .threads = FW_DISTANCE_THREADS};
    in->build.source = FW_DISTANCE_SOURCE;
    fw_must(fw_cuda_open(in->gpu, &target, &context));
    fw_must(fw_load_one(&in->arena, &target, context, &in->build, &launch));
    fw_must(fw_cuda_enter(context, &in->entered));
    fw_must(fw_cuda_launch(&launch, (fw_sizes){{0}}, in->stream, (void *[]){&in->slice}));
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
