/* A step joins the part of one that it reads, if both keep to their samples. Any other dependence
 * puts it in a later wave. So a wave's parts are independent. */
#include "passes/waves.h"

#include "base/integer.h"

enum {
    MOST_SUBLAYERS_IN_A_PART = 40,
    /* One block can take so many terms of a sum over the batch. */
    MOST_CLOSING_TERMS = 1 << 15,
    /* The widest sample of a pointwise step that no layer gives one. */
    LOOSE_WIDTH = 64,
    NONE = -1
};

bool fw_is_kernel(const fw_gatherer *in, int number) {
    return in->members[number].step->group.members.count > 0;
}

const fw_node *fw_layer_at(const fw_gatherer *in, int number) {
    return fw_layer_of(in->schedule->graph, &in->members[number].sublayer.group);
}

static bool is_weights_of(const fw_gatherer *in, int number, int node) {
    const fw_node *layer = fw_layer_at(in, number);
    return layer && fw_kernel_operand(in->schedule->graph, layer->operands[1]).node == node;
}

static int writer_of(const fw_gatherer *in, int node) {
    int step = in->schedule->step_of[node];
    return step >= in->first && step < in->end && fw_is_kernel(in, step) ? step : NONE;
}

static int leader_of(const fw_gatherer *in, int number) {
    while (in->members[number].leader != number)
        number = in->members[number].leader;
    return number;
}

static int64_t elements_of(const fw_program *program) {
    const fw_indexes *domain = &program->indexes;
    return fw_size_at(fw_size_multiply(domain->rows, domain->columns), domain->ranges.low);
}

/* Waves are assigned again after each round of cuts, and ask for the same programs. */
static fw_program *lowered(fw_gatherer *in, fw_member *own, fw_size samples) {
    for (int i = 0; i < own->tried.count; i++)
        if (fw_size_equal(own->tried.items[i].samples, samples))
            return own->tried.items[i].program;
    fw_program *program = fw_lower_sublayer(in->arena, in->lowering, &own->sublayer, samples);
    FW_PUSH(in->arena, own->tried, ((fw_tried){samples, program}));
    return program;
}

/* Returns whether the step can be a sublayer with so many samples. */
static bool try_samples(fw_gatherer *in, fw_member *own, fw_size samples) {
    const fw_group *group = &own->step->group;
    if (group->level_count || fw_runs_hooks(in->schedule->graph, group) ||
        fw_scatters(in->schedule->graph, group) || fw_size_is(samples, 0) ||
        (group->anchor != FW_NO_ANCHOR &&
         fw_is_scan(fw_node_at(in->schedule->graph, group->anchor)->op)))
        return false;
    own->program = lowered(in, own, samples);
    own->samples = samples;
    int64_t most = fw_size_is(samples, 1) ? MOST_CLOSING_TERMS : FW_MOST_SAMPLE_ELEMENTS;
    if (own->program &&
        elements_of(own->program) > most * fw_size_at(samples, in->schedule->ranges.low))
        own->program = NULL;
    return own->program;
}

static bool can_hand_over(const fw_gatherer *in, int node, int number) {
    const fw_member *from = &in->members[writer_of(in, node)], *to = &in->members[number];
    return from->program && to->program && !to->starts_anew &&
           fw_size_equal(from->samples, to->samples) && !is_weights_of(in, number, node) &&
           fw_keeps_to_samples(from->program, from->samples, node) &&
           fw_keeps_to_samples(to->program, to->samples, node);
}

static fw_size own_samples(const fw_gatherer *in, const fw_group *group) {
    if (group->anchor != FW_NO_ANCHOR)
        return fw_node_elements(in->schedule->graph, group->anchor);
    fw_size elements = fw_node_elements(in->schedule->graph, *group->members.items);
    int64_t width = fw_gcd(fw_gcd(elements.fixed, elements.varying), LOOSE_WIDTH);
    return fw_linear(elements.fixed / width, elements.varying / width);
}

/* Those of a step in the latest wave that it reads, if it keeps to them. */
static void choose_samples(fw_gatherer *in, int number) {
    fw_member *own = &in->members[number];
    const fw_ints *reads = &own->step->reads;
    if (fw_layer_at(in, number)) {
        try_samples(in, own, fw_layer_at(in, number)->shape.extents[1]);
        return;
    }
    int latest = 0;
    for (int i = 0; i < reads->count; i++)
        if (writer_of(in, reads->items[i]) != NONE)
            latest = (int)fw_max(latest, in->members[writer_of(in, reads->items[i])].wave);
    for (int i = 0; i < reads->count; i++) {
        int writer = writer_of(in, reads->items[i]);
        if (writer != NONE && in->members[writer].wave == latest &&
            try_samples(in, own, in->members[writer].samples) &&
            can_hand_over(in, reads->items[i], number))
            return;
    }
    if (!try_samples(in, own, own->wish))
        try_samples(in, own, own_samples(in, &own->sublayer.group));
}

static void note_wishes(fw_gatherer *in) {
    for (int number = in->end - 1; number >= in->first; number--) {
        const fw_member *own = &in->members[number];
        fw_size wish =
            fw_layer_at(in, number) ? fw_layer_at(in, number)->shape.extents[1] : own->wish;
        for (int i = 0; i < own->step->reads.count && !fw_size_is(wish, 0); i++) {
            int node = own->step->reads.items[i];
            if (writer_of(in, node) != NONE && !is_weights_of(in, number, node))
                in->members[writer_of(in, node)].wish = wish;
        }
    }
}

/* A write waits for every step that uses its input. */
static int wave_after_hazards(const fw_gatherer *in, int number) {
    const fw_ints *writes = &in->members[number].step->writes;
    int wave = 0;
    for (int i = 0; i < writes->count; i++) {
        if (fw_node_at(in->schedule->graph, writes->items[i])->op != FW_INPUT)
            continue;
        for (const fw_member *other = &in->members[in->first]; other < &in->members[number];
             other++)
            if (fw_ints_find(&other->step->reads, writes->items[i]) >= 0 ||
                fw_ints_find(&other->step->writes, writes->items[i]) >= 0)
                wave = (int)fw_max(wave, other->wave + 1);
    }
    return wave;
}

static void assign_waves(fw_gatherer *in) {
    for (int number = in->first; number < in->end; number++) {
        fw_member *own = &in->members[number];
        own->leader = number;
        if (!fw_is_kernel(in, number))
            continue;
        const fw_ints *reads = &own->step->reads;
        choose_samples(in, number);
        own->wave = wave_after_hazards(in, number);
        for (int i = 0; i < reads->count; i++) {
            const int writer = writer_of(in, reads->items[i]);
            const bool is_feed = own->step->group.follows && writer == number - 1;
            if (writer != NONE)
                own->wave = (int)fw_max(
                    own->wave, in->members[writer].wave +
                                   !(is_feed || can_hand_over(in, reads->items[i], number)));
        }
        /* The loops of a stack stay adjacent. */
        for (fw_member *above = own; above->step->group.follows; above--)
            above[-1].wave = own->wave;
        for (int i = 0; i < reads->count; i++) {
            int writer = writer_of(in, reads->items[i]);
            if (writer != NONE && in->members[writer].wave == own->wave) {
                int one = leader_of(in, writer), other = leader_of(in, number);
                in->members[fw_max(one, other)].leader = (int)fw_min(one, other);
            }
        }
    }
}

static bool reads_from(const fw_gatherer *in, int number, int writer) {
    const fw_ints *reads = &in->members[number].step->reads;
    for (int i = 0; i < reads->count; i++)
        if (writer_of(in, reads->items[i]) == writer)
            return true;
    return false;
}

/* A sublayer that no other reads goes as early as it can, which frees its operands' room. */
fw_part fw_part_of(const fw_gatherer *in, fw_arena *arena, int leader) {
    fw_part part = {.samples = in->members[leader].samples};
    for (int number = leader; number < in->end; number++)
        if (leader_of(in, number) == leader)
            FW_PUSH(arena, part.sublayers, in->members[number].sublayer);
    fw_sublayer *sublayers = part.sublayers.items;
    for (int i = 1; i < part.sublayers.count; i++) {
        fw_sublayer moved = sublayers[i];
        bool stays = fw_layer_at(in, moved.step);
        for (int later = i + 1; later < part.sublayers.count; later++)
            stays = stays || reads_from(in, sublayers[later].step, moved.step);
        int place = i;
        for (; !stays && place > 0 && !reads_from(in, moved.step, sublayers[place - 1].step);
             place--)
            sublayers[place] = sublayers[place - 1];
        sublayers[place] = moved;
    }
    return part;
}

fw_census fw_count_part(const fw_gatherer *in, const fw_part *part) {
    fw_census all = {.sublayers = part->sublayers.count};
    for (int i = 0; i < part->sublayers.count; i++) {
        const fw_member *own = &in->members[part->sublayers.items[i].step];
        all.buffers += own->step->reads.count + own->step->writes.count;
        all.has_layer = all.has_layer || fw_layer_at(in, own->sublayer.step);
        all.elements +=
            fw_size_is(own->program->indexes.rows, 1) && own->sublayer.group.anchor != FW_NO_ANCHOR
                ? 1
                : elements_of(own->program);
    }
    return all;
}

bool fw_leads_part(const fw_gatherer *in, int number) {
    return fw_is_kernel(in, number) && in->members[number].program &&
           leader_of(in, number) == number;
}

/* Cuts each part that is too large near its middle. Returns whether there was one. */
static bool cut_large_parts(fw_gatherer *in) {
    bool any = false;
    for (int leader = in->first; leader < in->end; leader++) {
        if (!fw_leads_part(in, leader))
            continue;
        fw_arena_clear(in->scratch);
        fw_part part = fw_part_of(in, in->scratch, leader);
        fw_census all = fw_count_part(in, &part);
        if (all.sublayers <= MOST_SUBLAYERS_IN_A_PART && all.buffers <= FW_MOST_NETWORK_BUFFERS &&
            fw_lay_out_part(in->scratch, in->lowering, &part, NULL).sample_bytes <=
                in->most_sample_bytes)
            continue;
        int middle = (int)fw_min(all.sublayers / 2, MOST_SUBLAYERS_IN_A_PART), tried = 0;
        while (tried < all.sublayers &&
               in->members[part.sublayers.items[(middle + tried) % all.sublayers].step].starts_anew)
            tried++;
        if (tried == all.sublayers)
            fw_throw(FW_INVALID, "a layer is too wide for a row network");
        in->members[part.sublayers.items[(middle + tried) % all.sublayers].step].starts_anew = any =
            true;
        /* A deep model is cut all along at once, and not in a round for each cut. */
        for (int next = middle + tried + MOST_SUBLAYERS_IN_A_PART;
             next + MOST_SUBLAYERS_IN_A_PART <= all.sublayers; next += MOST_SUBLAYERS_IN_A_PART)
            in->members[part.sublayers.items[next].step].starts_anew = true;
    }
    return any;
}

void fw_assign_waves(fw_gatherer *in) {
    note_wishes(in);
    do
        assign_waves(in);
    while (cut_large_parts(in));
}
