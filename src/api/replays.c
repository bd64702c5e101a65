/* Replays a model's runs on a GPU as CUDA graphs. */
#include <stdlib.h>
#include <string.h>

#include "api/model.h"
#include "runtime/cuda.h"
#include "runtime/cuda_graph.h"

/* A plan's runs at any further sizes are plain launches. */
enum { MOST_REPLAYED_SIZES = 256 };

struct fw_sized_replay {
    struct fw_sized_replay *older;
    int count; /* of this one and the older ones */
    fw_sizes sizes;
    fw_replay *replay; /* NULL if the plan is not worth one */
};

static const struct fw_sized_replay *find(const fw_prepared *prepared, fw_sizes sizes) {
    const struct fw_sized_replay *next = prepared->replays;
    while (next && memcmp(&next->sizes, &sizes, sizeof sizes) != 0)
        next = next->older;
    return next;
}

static void add(fw_prepared *prepared, fw_sizes sizes) {
    struct fw_sized_replay *older = prepared->replays, *made;
    const int count = older ? older->count + 1 : 1;
    if (count > MOST_REPLAYED_SIZES || !(made = malloc(sizeof *made)))
        return;
    *made = (struct fw_sized_replay){older, count, sizes, NULL};
    (void)fw_replay_create(prepared->plan, sizes, &(fw_ints){0}, 0, &made->replay);
    prepared->replays = made;
}

fw_replay *fw_replay_for(fw_model *model, fw_prepared *prepared, const fw_host *host) {
    if (!model->device.context)
        return NULL;
    const struct fw_sized_replay *found = find(prepared, host->sizes);
    /* No run waits for another thread's compiler. */
    if (!found && !pthread_mutex_trylock(&model->preparing)) {
        if (!find(prepared, host->sizes))
            add(prepared, host->sizes);
        pthread_mutex_unlock(&model->preparing);
        found = find(prepared, host->sizes);
    }
    return found && found->replay && !fw_cuda_is_capturing(host->stream) ? found->replay : NULL;
}

void fw_destroy_replays(const fw_prepared *prepared) {
    for (struct fw_sized_replay *next = prepared->replays, *older; next; next = older) {
        older = next->older;
        fw_replay_destroy(next->replay);
        free(next);
    }
}
