/* Consecutive steps that touch none of each other's results form a wave. They become parallel
 * branches of the graph, each of which waits for all of the wave before. */
#include "runtime/recording.h"

#include "runtime/cuda.h"

typedef struct extent {
    uintptr_t start, end;
    bool is_written;
} extent;

typedef FW_LIST(extent) extent_list;
typedef FW_LIST(void *) node_list;

typedef struct recorder {
    fw_arena *arena;
    const fw_plan *plan;
    const fw_pieces *pieces;
    const fw_piece *piece;
    fw_host *host;
    fw_recording *recording;
    int step;

    int wave_steps;
    extent_list touched, next;    /* by the wave, and by the step that is being added */
    node_list ends, earlier_ends; /* the last nodes of the wave's steps, and of the wave before */
} recorder;

static void add_extents(recorder *in, const fw_ints *buffers, bool is_written) {
    for (int i = 0; i < buffers->count; i++) {
        void *data;
        if (!fw_find_buffer(in->plan, in->host, buffers->items[i], &data))
            fw_must(fw_host_failed());
        const int64_t bytes =
            fw_buffer_bytes(&in->plan->memory.buffers.items[buffers->items[i]], in->host->sizes);
        FW_PUSH(in->arena, in->next,
                ((extent){(uintptr_t)data, (uintptr_t)data + (uintptr_t)bytes, is_written}));
    }
}

/* It goes by addresses, since buffers whose lives do not overlap share memory. */
static bool conflicts_with_wave(const recorder *in) {
    for (const extent *own = in->next.items; own < in->next.items + in->next.count; own++)
        for (int i = 0; i < in->touched.count; i++) {
            const extent *other = &in->touched.items[i];
            if ((own->is_written || other->is_written) && own->start < other->end &&
                other->start < own->end)
                return true;
        }
    return false;
}

static bool is_followed(const recorder *in, const fw_plan_step *step) {
    return step + 1 < in->plan->steps.items + in->piece->end && step[1].kernel.follows;
}

/* A step of the host's takes memory that we do not see, so it is a wave by itself. Kernels that
 * follow a step share its branch. */
static void enter_wave(recorder *in, const fw_plan_step *step) {
    in->next.count = 0;
    if (fw_is_hosted(step)) {
        FW_PUSH(in->arena, in->next, ((extent){0, UINTPTR_MAX, true}));
    } else {
        do {
            int scratch = step->scratch;
            add_extents(in, &step->buffers, false);
            add_extents(in, &step->results, true);
            add_extents(in, &(fw_ints){&scratch, scratch != FW_NO_SCRATCH, 1}, true);
        } while (is_followed(in, step++));
    }
    if (in->wave_steps == FW_MOST_BRANCHES || conflicts_with_wave(in)) {
        const node_list spare = in->earlier_ends;
        in->earlier_ends = in->ends;
        in->ends = spare;
        in->wave_steps = in->touched.count = in->ends.count = 0;
    }
    in->wave_steps++;
    for (int i = 0; i < in->next.count; i++)
        FW_PUSH(in->arena, in->touched, in->next.items[i]);
    fw_must(fw_cuda_follow_nodes(in->host->stream, in->earlier_ends.items,
                                 (size_t)in->earlier_ends.count));
}

static void leave_wave(recorder *in) {
    void *const *nodes;
    size_t count;
    fw_must(fw_cuda_last_nodes(in->host->stream, &nodes, &count));
    for (size_t i = 0; i < count; i++)
        FW_PUSH(in->arena, in->ends,
                nodes[i]); /* NOLINT(*-sizeof-expression): items are pointers */
}

static void record_kernel(recorder *in, const fw_plan_step *step) {
    fw_host *host = in->host;
    const int64_t launches = fw_launch_count(&step->kernel, host->sizes);
    fw_recorded_kernel kernel = {step, FW_NEW(in->arena, void *, step->buffers.count),
                                 FW_NEW(in->arena, void *, launches), step->draws.count > 0};
    if (!fw_find_buffers(in->plan, host, &step->buffers, kernel.addresses))
        fw_must(fw_host_failed());
    for (int i = 0; i < step->buffers.count; i++)
        kernel.takes_values |=
            in->plan->memory.buffers.items[step->buffers.items[i]].bytes_by_value > 0;
    fw_packed packed;
    fw_must(fw_pack(in->plan, step, host, kernel.addresses, &packed));
    for (int64_t place = 0; place < launches; place++) {
        void *const *nodes;
        size_t count;
        fw_must(fw_cuda_launch(fw_pack_launch(&step->kernel, place, &packed), host->sizes,
                               host->stream, FW_PARAMETERS(&packed)));
        fw_must(fw_cuda_last_nodes(host->stream, &nodes, &count));
        if (count != 1)
            fw_throw(FW_RUN_FAILED, "a launch was not captured as one node");
        kernel.nodes[place] = nodes[0];
    }
    FW_PUSH(in->arena, in->recording->kernels, kernel);
}

static void release_inner(const recorder *in, const fw_plan_step *step) {
    for (int i = 0; i < step->expired.count; i++)
        if (in->pieces->is_inner[step->expired.items[i]])
            in->host->release(in->host, step->expired.items[i]);
}

static void record_steps(void *state) {
    recorder *in = state;
    for (; in->step < in->piece->end; in->step++) {
        const fw_plan_step *step = &in->plan->steps.items[in->step];
        if (fw_does_work(step)) {
            if (!step->kernel.follows)
                enter_wave(in, step);
            if (step->kind == FW_STEP_EXTERNAL)
                fw_must(fw_run_step(in->plan, step, in->host));
            else
                record_kernel(in, step);
            if (!is_followed(in, step))
                leave_wave(in);
        }
        release_inner(in, step);
    }
    /* A capture must end with all its branches joined. */
    fw_must(fw_cuda_follow_nodes(in->host->stream, in->ends.items, (size_t)in->ends.count));
}

fw_status fw_record(fw_arena *arena, const fw_plan *plan, const fw_pieces *pieces,
                    const fw_piece *piece, fw_host *host, fw_recording *recording,
                    int *failed_step) {
    recorder in = {arena, plan, pieces, piece, host, recording, .step = piece->first};
    *recording = (fw_recording){0};
    *failed_step = -1;
    fw_status status = fw_cuda_begin_capture(host->stream);
    if (status != FW_OK)
        return status;
    status = fw_try(record_steps, &in);
    if (in.step < piece->end)
        *failed_step = in.step;
    for (; in.step < piece->end; in.step++)
        release_inner(&in, &plan->steps.items[in.step]);
    const fw_status ended =
        fw_cuda_end_capture(host->stream, status == FW_OK ? &recording->graph : NULL);
    return status == FW_OK ? ended : status;
}

/* Returns whether any of the kernel's buffers has moved. */
static bool follow_buffers(const fw_plan *plan, const fw_pieces *pieces, fw_recorded_kernel *kernel,
                           void *const *addresses) {
    bool has_moved = false;
    for (int i = 0; i < kernel->step->buffers.count; i++) {
        const int number = kernel->step->buffers.items[i];
        if (plan->memory.buffers.items[number].kind == FW_BUFFER_WORKSPACE ||
            pieces->is_inner[number])
            continue;
        has_moved |= kernel->addresses[i] != addresses[number];
        kernel->addresses[i] = addresses[number];
    }
    return has_moved;
}

static fw_status update_kernel(const fw_plan *plan, const fw_recording *recording,
                               const fw_recorded_kernel *kernel, const fw_host *host) {
    fw_packed packed;
    fw_status status = fw_pack(plan, kernel->step, host, kernel->addresses, &packed);
    const int64_t launches = fw_launch_count(&kernel->step->kernel, host->sizes);
    for (int64_t place = 0; place < launches && status == FW_OK; place++)
        status = fw_cuda_set_arguments(&recording->graph, kernel->nodes[place],
                                       fw_pack_launch(&kernel->step->kernel, place, &packed),
                                       host->sizes, FW_PARAMETERS(&packed));
    return status;
}

fw_status fw_launch_recording(const fw_plan *plan, const fw_pieces *pieces, fw_recording *recording,
                              fw_host *host, void *const *addresses) {
    fw_status status = FW_OK;
    if (host->before_launch)
        host->before_launch(host, "cuGraphLaunch");
    for (int i = 0; i < recording->kernels.count && status == FW_OK; i++) {
        fw_recorded_kernel *kernel = &recording->kernels.items[i];
        if (follow_buffers(plan, pieces, kernel, addresses) || kernel->takes_values)
            status = update_kernel(plan, recording, kernel, host);
    }
    if (status == FW_OK)
        status = fw_cuda_launch_graph(&recording->graph, host->stream);
    if (host->after_launch)
        host->after_launch(host);
    return status;
}
