/* Fails each of the library's allocations in turn. The sanitizers' build also sees any leak. */
#include <stdalign.h>
#include <stdatomic.h>

#include "check.h"

static atomic_long until_failure = -1;

static int fails(void) {
    return until_failure >= 0 && until_failure-- == 0;
}

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the names are the linker's. */
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t bytes);
void *__real_aligned_alloc(size_t alignment, size_t bytes);

void *__wrap_malloc(size_t bytes) {
    return fails() ? NULL : __real_malloc(bytes);
}
void *__wrap_calloc(size_t count, size_t bytes) {
    return fails() ? NULL : __real_calloc(count, bytes);
}
void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    return fails() ? NULL : __real_aligned_alloc(alignment, bytes);
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static fw_status load_and_run(void) {
    fw_model *model;
    alignas(16) float x[5 * 8] = {0}, out[5];
    fw_status status = fw_model_load(TESTS_FOLDER "/saved/plan-1.fw", FW_DEVICE_CPU, 0, &model);
    if (status == FW_OK)
        status = run_on(model, 5, (void *[]){x, out});
    fw_model_destroy(model);
    return status;
}

static fw_status build_and_sample(void) {
    fw_graph *g;
    fw_status status = fw_graph_create(&g);
    if (status != FW_OK)
        return status;
    fw_array point = fw_graph_input(g, "point", FW_F32, 0, NULL);
    fw_array gap = fw_graph_binary(g, "sub", point, fw_graph_input(g, "mean", FW_F32, 0, NULL));
    fw_graph_output(g, "density", fw_graph_unary(g, "neg", fw_graph_unary(g, "abs", gap)));
    float mean = 1, points[1] = {0}, draws[2];
    const fw_sampling sampling = {FW_DEVICE_CPU, 0, 1, 2, 2, 0, 0, 0};
    status = fw_sample(g, &sampling, (const void *[]){&mean}, points, draws, NULL);
    fw_graph_destroy(g);
    return status;
}

/* Some failures do no harm, such as one that makes the cache miss. */
static void survives_each_failure(fw_status (*work)(void)) {
    int refusals = 0;
    for (long allowed = 0, is_done = 0; !is_done; allowed++) {
        until_failure = allowed;
        fw_status status = work();
        is_done = until_failure >= 0;
        until_failure = -1;
        CHECK(status == FW_OK || (!is_done && status == FW_OUT_OF_MEMORY));
        refusals += status != FW_OK;
    }
    CHECK(refusals > 5);
}

int main(void) {
    survives_each_failure(load_and_run);
    survives_each_failure(build_and_sample);
    return 0;
}
