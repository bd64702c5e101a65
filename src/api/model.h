/* A model: a saved plan's contents on one device, and the plans that it has needed so far. */
#ifndef FW_API_MODEL_H
#define FW_API_MODEL_H

#include <pthread.h>

#include "api/saved.h"
#include "runtime/device.h"
#include "runtime/primitives.h"
#include "runtime/replay.h"

/* A run keeps its draws' streams on the stack. */
enum { FW_MOST_DRAWS = 256 };

typedef struct fw_prepared {
    struct fw_prepared *older;
    const fw_variant *variant;
    fw_plan *plan;
    const fw_source *sources;        /* for each buffer outside the workspace */
    const fw_primitives *primitives; /* or NULL */
    _Atomic(struct fw_sized_replay *) replays;
} fw_prepared;

struct fw_model {
    fw_arena arena;
    char *file; /* which `saved` points into */
    fw_saved saved;
    bool is_batched;
    fw_device device;
    int threads;
    char *weights; /* on the device */
    fw_packed_weights packed;
    pthread_mutex_t preparing;
    _Atomic(fw_prepared *) newest;
    _Atomic uint64_t seed, drawn;
};

/* ports.c */

/* The model's sizes, with all but the batch size as they were exported. */
fw_sizes fw_exported_sizes(const fw_model *model, int64_t batch);

typedef struct fw_learnt {
    fw_sizes sizes;
    unsigned known; /* one bit for each */
} fw_learnt;

/* Takes the sizes that are not yet known from an input's shape, and returns whether it fits. */
bool fw_learn_sizes(fw_learnt *learnt, const fw_shape *declared, const int64_t *shape, int rank);

typedef struct fw_shape_text {
    char text[24 * FW_MAX_RANK];
} fw_shape_text;

/* As Python prints a tuple. */
fw_shape_text fw_print_shape(const int64_t *shape, int rank);

/* prepare.c. Both find the plan for a choice, or make it. */

fw_status fw_prepared_for(fw_model *model, const fw_choice *choice, fw_prepared **prepared);
fw_status fw_prepare_choice(fw_model *model, const fw_choice *choice, size_t *workspace_bytes);

/* replays.c */

/* NULL if the run is to be plain launches. */
fw_replay *fw_replay_for(fw_model *model, fw_prepared *prepared, const fw_host *host);
void fw_destroy_replays(const fw_prepared *prepared);

#endif
