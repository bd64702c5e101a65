#include "runtime/replay.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/cuda.h"
#include "runtime/recording.h"

enum {
    /* These runs let the libraries load and tune their kernels, and show which inputs move. */
    PLAIN_RUNS = 2,
    /* An input whose address has changed so often is expected to go on changing. */
    MOVES_OF_A_VARYING_INPUT = 2,
    MOST_INSTANCES = 4,
    /* A capture costs about as much as three plain runs. After the first few, each is earned. */
    FREE_CAPTURES = 6,
    RUNS_FOR_A_CAPTURE = 32
};

/* The plan's graphs for one stream and one workspace. */
typedef struct instance {
    fw_arena arena;
    void *stream, *workspace;
    fw_recording *recordings; /* for each piece; NULL if the instance is not in use */
    int64_t last_run;
} instance;

struct fw_replay {
    const fw_plan *plan;
    fw_sizes sizes;
    int64_t most_inner_bytes;
    pthread_mutex_t lock; /* held through a run; it guards all but the last two fields */
    fw_arena arena, piece_arena;
    bool *can_capture, *moves; /* as in fw_cutting */
    int *move_counts;
    void **addresses; /* for each buffer, at the latest run */
    bool is_cut, has_failed;
    fw_pieces pieces;
    instance instances[MOST_INSTANCES];
    int64_t instances_made;
    fw_replay_counts counts;

    fw_replay *next;
    _Atomic int64_t last_used;
};

/* Every replay of the process. */
static struct {
    pthread_mutex_t lock;
    fw_replay *first;
    _Atomic int64_t clock, steps;
} kept = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void drop_instance(fw_replay *replay, instance *dropped) {
    if (!dropped->recordings)
        return;
    for (int i = 0; i < replay->pieces.list.count; i++)
        fw_cuda_destroy_graph(&dropped->recordings[i].graph);
    kept.steps -= replay->pieces.graph_steps;
    fw_arena_clear(&dropped->arena);
    *dropped = (instance){0};
}

static void drop_instances(fw_replay *replay) {
    for (int i = 0; i < MOST_INSTANCES; i++)
        drop_instance(replay, &replay->instances[i]);
    replay->last_used = 0;
}

/* It stops at a replay that is running, so the limit may be passed by what threads have in use. */
static void make_room(const fw_replay *own) {
    pthread_mutex_lock(&kept.lock);
    while (kept.steps > FW_MOST_KEPT_STEPS) {
        fw_replay *oldest = NULL;
        for (fw_replay *other = kept.first; other; other = other->next)
            if (other != own && other->last_used &&
                (!oldest || other->last_used < oldest->last_used))
                oldest = other;
        if (!oldest || pthread_mutex_trylock(&oldest->lock))
            break;
        drop_instances(oldest);
        pthread_mutex_unlock(&oldest->lock);
    }
    pthread_mutex_unlock(&kept.lock);
}

typedef struct creation {
    fw_replay *replay;
    const fw_ints *capturable;
} creation;

static void create(void *state) {
    const creation *in = state;
    fw_replay *replay = in->replay;
    const fw_plan *plan = replay->plan;
    replay->can_capture = FW_NEW(&replay->arena, bool, plan->steps.count);
    replay->moves = FW_NEW(&replay->arena, bool, plan->input_count);
    replay->move_counts = FW_NEW(&replay->arena, int, plan->input_count);
    replay->addresses = FW_NEW(&replay->arena, void *, plan->memory.buffers.count);
    for (int i = 0; i < plan->steps.count; i++)
        replay->can_capture[i] = fw_is_hosted(&plan->steps.items[i]) &&
                                 fw_ints_find(in->capturable, plan->steps.items[i].external) >= 0;
}

fw_status fw_replay_create(const fw_plan *plan, fw_sizes sizes, const fw_ints *capturable,
                           int64_t most_inner_bytes, fw_replay **replay) {
    int working = 0;
    for (int i = 0; i < plan->steps.count; i++)
        working += fw_does_work(&plan->steps.items[i]);
    *replay = NULL;
    if (!plan->context || working < FW_FEWEST_GRAPH_STEPS || !fw_cuda_has_graphs())
        return FW_OK;
    fw_replay *made = malloc(sizeof *made);
    if (!made)
        return fw_fail(FW_OUT_OF_MEMORY, "out of memory");
    *made = (fw_replay){plan, sizes, most_inner_bytes, .lock = PTHREAD_MUTEX_INITIALIZER};
    const fw_status status = fw_try(create, &(creation){made, capturable});
    if (status != FW_OK) {
        fw_replay_destroy(made);
        return status;
    }
    pthread_mutex_lock(&kept.lock);
    made->next = kept.first;
    *replay = kept.first = made;
    pthread_mutex_unlock(&kept.lock);
    return FW_OK;
}

void fw_replay_destroy(fw_replay *replay) {
    if (!replay)
        return;
    pthread_mutex_lock(&kept.lock);
    fw_replay **link = &kept.first;
    while (*link && *link != replay)
        link = &(*link)->next;
    if (*link)
        *link = replay->next;
    pthread_mutex_unlock(&kept.lock);
    drop_instances(replay);
    fw_arena_clear(&replay->piece_arena);
    fw_arena_clear(&replay->arena);
    free(replay);
}

fw_replay_counts fw_count_replays(const fw_replay *replay) {
    return replay->counts;
}

/* Reads the inputs' addresses. If a graph holds one that has changed, the plan is cut again. */
static bool follow_inputs(fw_replay *replay, fw_host *host) {
    for (int number = 0; number < replay->plan->input_count; number++) {
        void *address;
        if (!host->address(host, number, &address))
            return false;
        if (replay->counts.runs && address != replay->addresses[number]) {
            replay->move_counts[number] += !replay->moves[number];
            replay->moves[number] = replay->move_counts[number] >= MOVES_OF_A_VARYING_INPUT;
            replay->is_cut = replay->is_cut && !replay->pieces.is_baked[number];
        }
        replay->addresses[number] = address;
    }
    return true;
}

typedef struct search {
    fw_replay *replay;
    const fw_host *host;
    instance *found;
} search;

/* Finds the instance for the run, or starts one if a capture is due. */
static void find_instance(void *state) {
    search *in = state;
    fw_replay *replay = in->replay;
    const bool may_capture =
        replay->instances_made < FREE_CAPTURES + replay->counts.runs / RUNS_FOR_A_CAPTURE;
    if (!replay->is_cut) {
        drop_instances(replay);
        if (!may_capture)
            return;
        fw_arena_clear(&replay->piece_arena);
        const fw_cutting cutting = {replay->sizes, replay->can_capture, replay->moves,
                                    replay->most_inner_bytes};
        replay->pieces = fw_cut_into_pieces(&replay->piece_arena, replay->plan, &cutting);
        replay->is_cut = true;
    }
    instance *oldest = replay->instances;
    for (instance *next = replay->instances; next < replay->instances + MOST_INSTANCES; next++) {
        if (next->recordings && next->stream == in->host->stream &&
            next->workspace == in->host->workspace) {
            in->found = next;
            return;
        }
        oldest = next->last_run < oldest->last_run ? next : oldest;
    }
    if (!may_capture || !replay->pieces.graph_steps)
        return;
    drop_instance(replay, oldest);
    oldest->stream = in->host->stream;
    oldest->workspace = in->host->workspace;
    oldest->recordings = FW_NEW(&oldest->arena, fw_recording, replay->pieces.list.count);
    replay->instances_made++;
    kept.steps += replay->pieces.graph_steps;
    make_room(replay);
    in->found = oldest;
}

/* Leaves the recording without a graph if the host declines, or the capture fails. A step of the
 * host's that fails is left out of later graphs, and any other failure ends the replays. */
static fw_status capture(fw_replay *replay, instance *own, int number, fw_host *host) {
    void *stream = host->stream;
    if (!host->begin_capture(host, &host->stream))
        return FW_OK;
    int failed;
    const fw_status status =
        fw_record(&own->arena, replay->plan, &replay->pieces, &replay->pieces.list.items[number],
                  host, &own->recordings[number], &failed);
    host->stream = stream;
    replay->counts.captured += status == FW_OK;
    replay->counts.failed += status != FW_OK;
    if (status != FW_OK && failed >= 0 && replay->can_capture[failed])
        replay->is_cut = replay->can_capture[failed] = false;
    else if (status != FW_OK)
        replay->has_failed = true;
    return host->end_capture(host) ? FW_OK : fw_host_failed();
}

/* Runs the piece's seeds, and allocates the buffers that outlive it. */
static fw_status prepare_graph(fw_replay *replay, const fw_piece *piece, fw_host *host) {
    fw_status status = FW_OK;
    for (int number = piece->first; number < piece->end && status == FW_OK; number++)
        if (replay->plan->steps.items[number].kind == FW_STEP_SEED)
            status = fw_run_step(replay->plan, &replay->plan->steps.items[number], host);
    for (int i = 0; i < piece->outer.count && status == FW_OK; i++)
        if (!host->address(host, piece->outer.items[i], &replay->addresses[piece->outer.items[i]]))
            status = fw_host_failed();
    return status;
}

static fw_status run_piece(fw_replay *replay, instance *own, int number, fw_host *host) {
    const fw_plan *plan = replay->plan;
    const fw_piece *piece = &replay->pieces.list.items[number];
    fw_recording *recording = &own->recordings[number];
    fw_status status = piece->is_graph ? prepare_graph(replay, piece, host) : FW_OK;
    if (status == FW_OK && piece->is_graph && !recording->graph.executable && replay->is_cut &&
        !replay->has_failed)
        status = capture(replay, own, number, host);
    if (status == FW_OK && recording->graph.executable) {
        status = fw_launch_recording(plan, &replay->pieces, recording, host, replay->addresses);
        replay->has_failed |= status != FW_OK;
        replay->counts.launched++;
    }
    for (const fw_plan_step *step = plan->steps.items + piece->first;
         step < plan->steps.items + piece->end && status == FW_OK; step++) {
        const bool is_done =
            step->kind == FW_STEP_SEED ? piece->is_graph : recording->graph.executable != NULL;
        if (!is_done)
            status = fw_run_step(plan, step, host);
        fw_release_expired(step, host);
    }
    return status;
}

static fw_status run_pieces(fw_replay *replay, instance *own, fw_host *host) {
    own->last_run = replay->counts.runs;
    replay->last_used = ++kept.clock;
    bool entered = false;
    fw_status status = fw_cuda_enter(replay->plan->context, &entered);
    for (int number = 0; number < replay->pieces.list.count && status == FW_OK; number++)
        status = run_piece(replay, own, number, host);
    if (replay->has_failed)
        drop_instances(replay);
    if (entered)
        fw_cuda_leave();
    return status;
}

fw_status fw_replay_execute(fw_replay *replay, fw_host *host) {
    if (pthread_mutex_trylock(&replay->lock))
        return fw_plan_execute(replay->plan, host);
    fw_status status = follow_inputs(replay, host) ? FW_OK : fw_host_failed();
    search in = {replay, host, NULL};
    if (status == FW_OK && ++replay->counts.runs > PLAIN_RUNS && !replay->has_failed)
        status = fw_try(find_instance, &in);
    if (in.found)
        status = run_pieces(replay, in.found, host);
    pthread_mutex_unlock(&replay->lock);
    return status != FW_OK || in.found ? status : fw_plan_execute(replay->plan, host);
}
