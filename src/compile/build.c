/* Compiles a plan's kernels side by side, and loads them. */
#include <string.h>

#include "compile/steps.h"
#include "runtime/loader.h"

enum { NO_BUILD = -1 };

/* Lists the distinct kernels that the process has not loaded yet, and returns each step's. */
static int *list_builds(fw_arena *arena, fw_plan *plan, bool is_inspected, fw_builds *builds) {
    int *build_of = FW_NEW(arena, int, plan->steps.count);
    fw_identity identity = {{0}};
    fw_table listed = {.arena = arena};
    for (int i = 0; i < plan->steps.count; i++) {
        fw_kernel *kernel = &plan->steps.items[i].kernel;
        build_of[i] = NO_BUILD;
        if (!kernel->source)
            continue;
        if (!*identity.text)
            fw_must(fw_identify(&plan->target, &identity));
        const fw_build build = {.key = fw_build_key(arena, &identity, kernel->source),
                                .source = kernel->source};
        if (!is_inspected && fw_is_loaded(plan->context, build.key)) {
            fw_must(fw_load(plan->context, &build, kernel->launches.items, kernel->launches.count));
            continue;
        }
        if (fw_table_find(&listed, build.key, strlen(build.key)) < 0) {
            fw_table_add(&listed, build.key, strlen(build.key), builds->count);
            FW_PUSH(arena, *builds, build);
        }
        build_of[i] = fw_table_find(&listed, build.key, strlen(build.key));
    }
    return build_of;
}

void fw_build_kernels(fw_arena *arena, fw_plan *plan, bool is_inspected, fw_builds *builds) {
    const int *build_of = list_builds(arena, plan, is_inspected, builds);
    fw_must(fw_build_all(&plan->target, builds->items, builds->count));
    for (int i = 0; i < builds->count; i++)
        plan->compiled_count += builds->items[i].compiled;
    for (int i = 0; i < plan->steps.count; i++) {
        if (build_of[i] == NO_BUILD)
            continue;
        const fw_build *build = &builds->items[build_of[i]];
        fw_plan_step *step = &plan->steps.items[i];
        const fw_bytes *code = &build->binary.code;
        if (!is_inspected) {
            fw_must(fw_load(plan->context, build, step->kernel.launches.items,
                            step->kernel.launches.count));
            continue;
        }
        step->notes = fw_duplicate_text(&plan->arena, build->binary.notes.data);
        step->code = (fw_bytes){fw_duplicate(&plan->arena, code->data, code->length), code->length};
    }
}
