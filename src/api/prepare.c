/* Gives a model its plan for some sizes: one that it has, one from its file, or a new one. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "api/model.h"
#include "runtime/loader.h"

typedef struct preparation {
    fw_model *model;
    const fw_choice *choice;
    fw_plan *plan;
    char refusal[256]; /* why the file's code did not load, if so */
    const char *remedy;
} preparation;

/* The oldest, so that sizes keep the plan whose workspace the caller was told. */
static fw_prepared *find(const fw_model *model, const fw_choice *choice) {
    fw_prepared *found = NULL;
    for (fw_prepared *next = model->newest; next; next = next->older)
        if (next->variant == choice->variant && fw_plan_serves(next->plan, choice->symbols))
            found = next;
    return found;
}

/* It may fail where the code's libraries are missing, and compiling may then still work. */
static bool load_code(fw_plan *plan) {
    for (fw_plan_step *step = plan->steps.items; step < plan->steps.items + plan->steps.count;
         step++) {
        if (!step->code.length)
            continue;
        fw_build build = {.binary.code = step->code};
        build.key = fw_format(&plan->arena, "saved %s %zu %" PRIx64, step->kernel.name,
                              step->code.length, fw_checksum(step->code.data, step->code.length));
        fw_status status = fw_load(plan->context, &build, step->kernel.launches.items,
                                   step->kernel.launches.count);
        if (status == FW_OUT_OF_MEMORY)
            fw_must(status);
        if (status != FW_OK)
            return false;
    }
    return true;
}

static bool take_from_file(preparation *in) {
    const fw_device *device = &in->model->device;
    fw_plan *plan = in->plan = calloc(1, sizeof *plan);
    if (!plan)
        fw_throw(FW_OUT_OF_MEMORY, "out of memory");
    if (fw_find_compiled(&in->model->saved, &device->target, in->choice, plan)) {
        plan->target = device->target;
        plan->device = device->id;
        plan->context = device->context;
        const bool has_libraries = device->context || fw_open_libraries(plan) == FW_OK;
        if (has_libraries && load_code(plan))
            return true;
        /* A library that is missing names its own remedy. */
        in->remedy = device->context ? ": update the driver, or export with an older CUDA"
                     : has_libraries ? ": install libgomp and libmvec"
                                     : "";
        (void)snprintf(in->refusal, sizeof in->refusal, "%s", fw_last_error());
    }
    fw_plan_destroy(plan);
    in->plan = NULL;
    return false;
}

static const fw_primitives *primitives_for(fw_model *model, fw_plan *plan,
                                           const fw_source *sources) {
    bool calls = false;
    for (int i = 0; i < plan->steps.count; i++)
        calls |= plan->steps.items[i].callee == FW_LIBRARY;
    if (!calls || plan->context || !fw_has_onednn())
        return NULL;
    fw_primitives *made = FW_NEW(&plan->arena, fw_primitives, 1);
    made->packed = &model->packed;
    made->constants = FW_NEW(&plan->arena, const char *, plan->memory.buffers.count);
    made->of_steps = FW_NEW(&plan->arena, _Atomic(fw_primitive *), plan->steps.count);
    for (int i = 0; i < plan->input_count; i++)
        if (sources[i].port == FW_CONSTANT_WEIGHT)
            made->constants[i] = model->weights + sources[i].offset;
    return made;
}

static void prepare(void *state) {
    preparation *in = state;
    fw_model *model = in->model;
    const fw_variant *variant = in->choice->variant;
    fw_plan_options options = {.device_type = model->device.type, .device = model->device.id};
    const fw_status status =
        take_from_file(in) ? FW_OK : fw_compile_choice(in->choice, options, &in->plan);
    if (status != FW_OK && *in->refusal) {
        char why[512];
        (void)snprintf(why, sizeof why, "%s", fw_last_error());
        fw_throw(status,
                 "the plan's own code does not load (%s)%s. Compiling it anew failed too: %s",
                 in->refusal, in->remedy, why);
    }
    fw_must(status);
    if (in->plan->draws.count > FW_MOST_DRAWS)
        fw_throw(FW_INVALID, "the graph exceeds the limit of %d draws", FW_MOST_DRAWS);
    fw_must(fw_open_libraries(in->plan));
    fw_prepared *entry = FW_NEW(&in->plan->arena, fw_prepared, 1);
    *entry = (fw_prepared){model->newest, variant, in->plan,
                           .sources = fw_bind_plan(in->plan, &model->saved, variant)};
    entry->primitives = primitives_for(model, in->plan, entry->sources);
    model->newest = entry;
}

fw_status fw_prepared_for(fw_model *model, const fw_choice *choice, fw_prepared **prepared) {
    if ((*prepared = find(model, choice)))
        return FW_OK;
    preparation in = {.model = model, .choice = choice};
    pthread_mutex_lock(&model->preparing);
    fw_status status = find(model, choice) ? FW_OK : fw_try(prepare, &in);
    pthread_mutex_unlock(&model->preparing);
    if (status != FW_OK)
        fw_plan_destroy(in.plan);
    *prepared = find(model, choice);
    return status;
}

fw_status fw_prepare_choice(fw_model *model, const fw_choice *choice, size_t *workspace_bytes) {
    fw_prepared *prepared;
    fw_status status = fw_prepared_for(model, choice, &prepared);
    const fw_plan *plan = status == FW_OK ? prepared->plan : NULL;
    for (int i = 0; status == FW_OK && i < plan->steps.count; i++)
        if (fw_has_primitive(prepared->primitives, &plan->steps.items[i]))
            status = fw_use_primitive(prepared->primitives, plan, &plan->steps.items[i],
                                      choice->symbols, NULL);
    if (status == FW_OK)
        *workspace_bytes = (size_t)fw_size_at(plan->memory.workspace_bytes, choice->symbols);
    return status;
}

fw_status fw_model_prepare(fw_model *model, int64_t batch, size_t *workspace_bytes) {
    fw_choice choice;
    *workspace_bytes = 0;
    const fw_status status =
        fw_choose_variant(&model->saved, fw_exported_sizes(model, batch), &choice);
    return status == FW_OK ? fw_prepare_choice(model, &choice, workspace_bytes) : status;
}
