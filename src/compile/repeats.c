/* A plan's last steps write to its inputs, and need nothing from each other. An optimizer has one
 * for each parameter. Those whose kernels are the same share a launch, in which each has a row of
 * blocks and a run of the arguments. */
#include <string.h>

#include "compile/steps.h"

static bool only_writes(const fw_graph *graph, const fw_step *step) {
    const fw_ints *members = &step->group.members;
    return step->kind == FW_STEP_KERNEL && !step->group.network && !step->group.level_count &&
           (!members->count || fw_node_at(graph, members->items[0])->op == FW_WRITE);
}

typedef struct candidate {
    fw_step *step;
    const char *source;
    fw_ints buffers;
    int room; /* for further steps, among the arguments */
} candidate;

static candidate describe(const fw_pass_context *context, const fw_schedule *schedule,
                          fw_step *step, fw_alignment *alignment) {
    const fw_kernel kernel = fw_build_step(context, schedule, step, alignment);
    candidate made = {step, .source = fw_duplicate_text(context->arena, kernel.source)};
    int words = 0;
    for (int i = 0; i < kernel.parameters.buffers.count; i++) {
        const int node = kernel.parameters.buffers.items[i];
        FW_PUSH(context->arena, made.buffers, node);
        words += fw_argument_words(fw_bytes_by_value(fw_node_at(schedule->graph, node)));
    }
    made.room = kernel.parameters.draws.count
                    ? 0
                    : (FW_MAX_ARGUMENTS - FW_MOST_SYMBOLS) / (int)fw_max(words, 1) - 1;
    return made;
}

static void append(fw_arena *arena, fw_ints *to, const fw_ints *more) {
    for (int i = 0; i < more->count; i++)
        FW_PUSH(arena, *to, more->items[i]);
}

static void absorb(fw_arena *arena, candidate *first, const candidate *next) {
    fw_step *step = first->step, *emptied = next->step;
    first->room--;
    append(arena, &step->group.repeated_buffers, &next->buffers);
    append(arena, &step->reads, &emptied->reads);
    append(arena, &step->writes, &emptied->writes);
    *emptied = (fw_step){FW_STEP_KERNEL, {.anchor = FW_NO_ANCHOR}, .number = emptied->number};
}

void fw_join_repeats(const fw_pass_context *context, fw_schedule *schedule,
                     fw_alignment *alignment) {
    fw_step *const end = schedule->steps.items + schedule->steps.count, *step = end;
    while (step > schedule->steps.items && only_writes(schedule->graph, step - 1))
        step--;
    if (!context->planning->target->is_gpu || end - step < 2)
        return;
    FW_LIST(candidate) firsts = {0};
    for (; step < end; step++) {
        if (!step->group.skeleton || step->group.anchor != FW_NO_ANCHOR)
            continue;
        const candidate next = describe(context, schedule, step, alignment);
        int place = firsts.count - 1;
        while (place >= 0 &&
               !(firsts.items[place].room && !strcmp(firsts.items[place].source, next.source)))
            place--;
        if (place >= 0)
            absorb(context->arena, &firsts.items[place], &next);
        else
            FW_PUSH(context->arena, firsts, next);
    }
}
