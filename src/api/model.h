/* A model: a saved plan's contents on one device, and the plans that it has needed so far. */
#ifndef FW_API_MODEL_H
#define FW_API_MODEL_H

#include <pthread.h>

#include "api/saved.h"
#include "runtime/device.h"

/* A run keeps its draws' streams on the stack. */
enum { FW_MOST_DRAWS = 256 };

typedef struct fw_prepared {
    struct fw_prepared *older;
    fw_plan *plan;
    const fw_source *sources; /* for each buffer outside the workspace */
} fw_prepared;

struct fw_model {
    fw_arena arena;
    char *file; /* which `saved` points into */
    fw_saved saved;
    bool is_batched;
    fw_device device;
    int threads;
    char *weights; /* on the device */
    pthread_mutex_t preparing;
    /* At most two for each power of 8 in the batch size. */
    _Atomic(fw_prepared *) newest;
    _Atomic uint64_t seed, drawn;
};

static inline int64_t fw_batch_of(const fw_model *model, int64_t batch) {
    return model->is_batched ? batch : model->saved.batches.low;
}

typedef struct fw_shape_text {
    char text[24 * FW_MAX_RANK];
} fw_shape_text;

/* As Python prints a tuple. */
fw_shape_text fw_print_shape(const int64_t *shape, int rank);

/* Finds or makes the plan for a batch size. */
fw_status fw_prepared_for(fw_model *model, int64_t batch, const fw_prepared **prepared);

#endif
