/* Gathers a schedule's layers, and the small steps round them, into row networks. A wave's parts
 * share a launch, and a small wave with no layer closes the launch before it. */
#include "base/integer.h"
#include "passes/waves.h"

enum {
    /* This bounds the time to compile a kernel. */
    MOST_SUBLAYERS = 64,
    /* A part with no layer and more elements than this is quicker in kernels of its own. */
    MOST_LOOSE_ELEMENTS = 1 << 17,
    /* That the closing block takes. */
    MOST_CLOSING_ELEMENTS = 1 << 12
};

/* A network that is being filled. Its step is the last of the gathered ones. */
typedef struct launch {
    fw_network *network;
    fw_census all;
} launch;

static bool has_room(const launch *open, fw_census next) {
    return open->network && open->all.sublayers + next.sublayers <= MOST_SUBLAYERS &&
           open->all.buffers + next.buffers <= FW_MOST_NETWORK_BUFFERS;
}

static void add_part(fw_gatherer *in, launch *open, fw_part part) {
    fw_census next = fw_count_part(in, &part);
    if (!has_room(open, next)) {
        *open = (launch){.network = FW_NEW(in->arena, fw_network, 1)};
        open->network->in_memory = in->in_memory;
        FW_PUSH(in->arena, in->gathered.steps,
                ((fw_step){.kind = FW_STEP_KERNEL,
                           .group = {in->skeleton, FW_NO_ANCHOR, .network = open->network}}));
    }
    open->all.sublayers += next.sublayers;
    open->all.buffers += next.buffers;
    open->all.elements += part.closes ? next.elements : 0;
    FW_PUSH(in->arena, open->network->parts, part);
}

static void add_alone(fw_gatherer *in, int number) {
    FW_PUSH(in->arena, in->gathered.steps, *in->members[number].step);
}

static void gather_wave(fw_gatherer *in, int wave, launch *open) {
    FW_LIST(fw_part) parts = {0};
    fw_ints alone = {0};
    fw_census all = {0};
    for (int number = in->first; number < in->end; number++) {
        if (!fw_is_kernel(in, number) || in->members[number].wave != wave)
            continue;
        if (!in->members[number].program)
            FW_PUSH(in->arena, alone, number);
        if (!fw_leads_part(in, number))
            continue;
        fw_part part = fw_part_of(in, in->arena, number);
        fw_census own = fw_count_part(in, &part);
        if (!own.has_layer && own.elements > MOST_LOOSE_ELEMENTS) {
            for (int i = 0; i < part.sublayers.count; i++)
                FW_PUSH(in->arena, alone, part.sublayers.items[i].step);
            continue;
        }
        FW_PUSH(in->arena, parts, part);
        all = (fw_census){all.sublayers + own.sublayers, all.buffers + own.buffers,
                          all.has_layer || own.has_layer, all.elements + own.elements};
    }
    bool closes = !all.has_layer && has_room(open, all) &&
                  open->all.elements + all.elements <= MOST_CLOSING_ELEMENTS;
    if (!closes && !all.has_layer && all.sublayers == 1) {
        FW_PUSH(in->arena, alone, parts.items[0].sublayers.items[0].step);
        parts.count = 0;
    }
    for (int i = 0; closes && i < parts.count; i++) {
        parts.items[i].closes = true;
        add_part(in, open, parts.items[i]);
    }
    for (int i = 0; i < alone.count; i++)
        add_alone(in, alone.items[i]);
    if (alone.count || !closes)
        *open = (launch){0};
    for (int i = 0; !closes && i < parts.count; i++)
        add_part(in, open, parts.items[i]);
}

static void gather_run(fw_gatherer *in) {
    bool has_layer = false;
    for (int number = in->first; number < in->end; number++)
        has_layer = has_layer || fw_layer_at(in, number);
    for (int number = in->first; number < in->end; number++)
        if (!has_layer || !fw_is_kernel(in, number))
            add_alone(in, number);
    if (!has_layer)
        return;
    fw_assign_waves(in);
    int last = 0;
    for (int number = in->first; number < in->end; number++)
        last = (int)fw_max(last, in->members[number].wave);
    launch open = {0};
    for (int wave = 0; wave <= last; wave++)
        gather_wave(in, wave, &open);
}

#define EACH_SUBLAYER(network)                                           \
    for (const fw_part *part = (network)->parts.items;                   \
         part < (network)->parts.items + (network)->parts.count; part++) \
        for (const fw_sublayer *sublayer = part->sublayers.items;        \
             sublayer < part->sublayers.items + part->sublayers.count; sublayer++)

/* Finds what must reach memory, and so what each network reads and writes there. */
static void list_traffic(fw_gatherer *in) {
    const fw_schedule *schedule = in->schedule;
    const fw_part **homes = FW_NEW(in->arena, const fw_part *, schedule->steps.count);
    fw_step *steps = in->gathered.steps.items, *end = steps + in->gathered.steps.count;
    for (fw_step *step = steps; step < end; step++)
        if (step->group.network)
            EACH_SUBLAYER(step->group.network) homes[sublayer->step] = part;
    for (int i = 0; i < schedule->graph->outputs.count; i++)
        in->in_memory[schedule->graph->outputs.items[i]] = true;
    for (int number = 0; number < schedule->steps.count; number++)
        for (int i = 0; i < schedule->steps.items[number].reads.count; i++) {
            int node = schedule->steps.items[number].reads.items[i], from = schedule->step_of[node];
            in->in_memory[node] |= from < 0 || from == FW_NO_STEP || homes[from] != homes[number];
        }
    for (int i = 0; i < schedule->graph->inputs.count; i++)
        in->in_memory[schedule->graph->inputs.items[i]] = true;
    for (fw_step *step = steps; step < end; step++) {
        if (!step->group.network)
            continue;
        EACH_SUBLAYER(step->group.network) {
            const fw_step *own = &schedule->steps.items[sublayer->step];
            for (int i = 0; i < own->reads.count; i++)
                if (in->in_memory[own->reads.items[i]])
                    fw_ints_include(in->arena, &step->reads, own->reads.items[i]);
            for (int i = 0; i < own->writes.count; i++)
                if (in->in_memory[own->writes.items[i]])
                    fw_ints_include(in->arena, &step->writes, own->writes.items[i]);
        }
    }
}

/* A step of the host's that reads nothing, such as a draw, can go before the kernels round it. */
static bool waits_for_kernels(const fw_step *step) {
    return step->kind == FW_STEP_EXTERNAL && step->reads.count;
}

fw_schedule fw_gather_networks(fw_arena *arena, fw_arena *scratch, const fw_schedule *schedule,
                               const fw_target *target, const fw_skeleton *skeleton) {
    int count = schedule->steps.count;
    fw_gatherer in = {
        .arena = arena,
        .scratch = scratch,
        .schedule = schedule,
        .lowering = {.graph = schedule->graph,
                     .ranges = schedule->ranges,
                     .step_of = schedule->step_of,
                     .homes = schedule->homes},
        .most_sample_bytes = fw_most_sample_bytes(target),
        .skeleton = skeleton,
        .members = FW_NEW(arena, fw_member, count),
        .in_memory = FW_NEW(arena, bool, schedule->graph->nodes.count),
        .gathered = {schedule->graph, schedule->ranges, {0}, schedule->step_of, schedule->homes}};
    for (int number = 0; number < count; number++) {
        const fw_step *step = &schedule->steps.items[number];
        in.members[number] = (fw_member){.sublayer = {step->group, number}, .step = step};
    }
    for (; in.first < count; in.first = in.end + 1) {
        in.end = in.first;
        while (in.end < count && !waits_for_kernels(&schedule->steps.items[in.end]))
            in.end++;
        gather_run(&in);
        if (in.end < count)
            add_alone(&in, in.end);
    }
    list_traffic(&in);
    return in.gathered;
}
