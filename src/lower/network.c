#include "lower/network.h"

#include "base/integer.h"

enum { NO_COLUMN = -1, BANK_ROW_BYTES = 128 };

const fw_node *fw_layer_of(const fw_graph *graph, const fw_group *group) {
    const fw_node *node = group->members.count ? fw_node_at(graph, *group->members.items) : NULL;
    return node && fw_is_layer(node) ? node : NULL;
}

/* 0 unless it divides. */
static fw_size share_of(fw_size whole, fw_size samples) {
    fw_size share;
    return fw_size_divide(whole, samples, &share) ? share : fw_fixed(0);
}

fw_program *fw_lower_sublayer(fw_arena *arena, fw_lowering lowering, const fw_sublayer *sublayer,
                              fw_size samples) {
    fw_group group = sublayer->group;
    const fw_node *layer = fw_layer_of(lowering.graph, &group);
    int left = layer ? layer->operands[0] : 0;
    if (layer)
        group = (fw_group){.anchor = FW_NO_ANCHOR, .members = {&left, 1, 1}};
    int sized = group.anchor == FW_NO_ANCHOR ? *group.members.items : group.anchor;
    /* Only a layer's left operand may be as wide as the batch, as for a weight's gradient. */
    if (!layer && !share_of(fw_node_elements(lowering.graph, sized), samples).fixed)
        return NULL;
    group.rows = samples;
    lowering.step = sublayer->step;
    lowering.two_pass = true;
    return fw_lower(arena, &lowering, &group);
}

static int column_of(fw_program *program, fw_size samples, int node, int index) {
    fw_indexes *indexes = &program->indexes;
    fw_size width = share_of(fw_node_elements(program->graph, node), samples);
    int own = fw_index_digit(indexes, fw_index_variable(indexes, FW_ROW),
                             share_of(indexes->rows, samples), samples);
    return !fw_size_is(width, 0) && fw_index_digit(indexes, index, width, samples) == own
               ? fw_index_digit(indexes, index, fw_fixed(1), width)
               : NO_COLUMN;
}

bool fw_keeps_to_samples(fw_program *program, fw_size samples, int node) {
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        if (fw_reads_memory(value) && value->node == node &&
            (value->kind == FW_VALUE_GATHER ||
             column_of(program, samples, node, value->index) == NO_COLUMN))
            return false;
    }
    for (int i = 0; i < program->stores.count; i++) {
        const fw_store *store = &program->stores.items[i];
        if (store->node == node && column_of(program, samples, node, store->index) == NO_COLUMN)
            return false;
    }
    return true;
}

typedef struct layout {
    fw_arena *arena;
    const fw_graph *graph;
    fw_size samples;
    fw_laid_part laid;
} layout;

/* Notes that the sublayer being laid reads it. */
static int use_slot(layout *in, int node, bool is_copy) {
    for (int i = 0; i < in->laid.slots.count; i++) {
        fw_slot *slot = &in->laid.slots.items[i];
        if (slot->node == node && slot->is_copy == is_copy) {
            slot->last_sublayer = in->laid.sublayers.count;
            slot->first_reader = slot->first_reader ? slot->first_reader : slot->last_sublayer;
            return i;
        }
    }
    return FW_NO_SLOT;
}

static int add_slot(layout *in, int node, bool is_copy) {
    int sublayer = in->laid.sublayers.count;
    fw_slot slot = {.node = node,
                    .is_copy = is_copy,
                    .width = share_of(fw_node_elements(in->graph, node), in->samples),
                    .first_sublayer = sublayer,
                    .last_sublayer = sublayer};
    FW_PUSH(in->arena, in->laid.slots, slot);
    return in->laid.slots.count - 1;
}

static void add_group(layout *in, fw_program *program, bool is_copy) {
    fw_laid_sublayer sublayer = {.program = program,
                                 .loads = FW_NEW(in->arena, fw_chip_access, program->values.count),
                                 .stores = FW_NEW(in->arena, fw_chip_access, program->stores.count),
                                 .sample_rows = share_of(program->indexes.rows, in->samples).fixed};
    program->loaded = (fw_ints){0};
    for (int i = 0; i < program->values.count; i++) {
        const fw_value *value = fw_value_at(program, i);
        sublayer.loads[i].slot =
            fw_reads_memory(value) ? use_slot(in, value->node, false) : FW_NO_SLOT;
        if (sublayer.loads[i].slot != FW_NO_SLOT)
            sublayer.loads[i].column = column_of(program, in->samples, value->node, value->index);
        else if (fw_reads_memory(value))
            fw_ints_include(in->arena, &program->loaded, value->node);
    }
    for (int i = 0; i < program->stores.count; i++) {
        const fw_store *store = &program->stores.items[i];
        bool is_write = !is_copy && fw_node_at(in->graph, store->node)->op == FW_INPUT;
        sublayer.stores[i] =
            (fw_chip_access){is_write ? FW_NO_SLOT : add_slot(in, store->node, is_copy),
                             column_of(program, in->samples, store->node, store->index)};
    }
    FW_PUSH(in->arena, in->laid.sublayers, sublayer);
}

/* The slot that holds the left operand just as `fetch` would store it. */
static int slot_as_it_lies(layout *in, fw_program *fetch) {
    const fw_store *store = &fetch->stores.items[0];
    const fw_value *value = fw_value_at(fetch, store->value);
    bool is_whole = value->kind == FW_VALUE_LOAD && value->index == store->index &&
                    fw_size_equal(fw_node_elements(in->graph, value->node),
                                  fw_node_elements(in->graph, store->node));
    return is_whole ? use_slot(in, value->node, false) : FW_NO_SLOT;
}

static void add_layer(layout *in, int layer, fw_program *fetch) {
    int operand = fw_node_at(in->graph, layer)->operands[0], left = slot_as_it_lies(in, fetch);
    if (left == FW_NO_SLOT && use_slot(in, operand, true) == FW_NO_SLOT)
        add_group(in, fetch, true);
    left = left == FW_NO_SLOT ? use_slot(in, operand, true) : left;
    fw_laid_sublayer sublayer = {
        .layer = layer, .left = left, .product = add_slot(in, layer, false)};
    in->laid.slots.items[left].is_left = in->laid.slots.items[sublayer.product].is_product = true;
    FW_PUSH(in->arena, in->laid.sublayers, sublayer);
}

/* Each is padded so that a GPU's accesses to several rows fall in different banks. */
static int64_t pitch_of(const fw_graph *graph, const fw_slot *slot, fw_sizes sizes) {
    int64_t bytes =
        fw_size_at(slot->width, sizes) * fw_dtypes[fw_node_at(graph, slot->node)->dtype].bytes;
    int64_t run = FW_LAYER_COLUMNS * (int64_t)sizeof(float);
    if (slot->is_left)
        return (fw_ceil_divide(bytes, run) | 1) * run;
    if (slot->is_product)
        return fw_ceil_divide(bytes, run) * run + FW_VECTOR_BYTES;
    if (slot->first_sublayer == slot->last_sublayer)
        return 0;
    return fw_ceil_divide(bytes, FW_VECTOR_BYTES) * FW_VECTOR_BYTES +
           (bytes % BANK_ROW_BYTES ? 0 : 2 * FW_VECTOR_BYTES);
}

static bool lives_by(const fw_slot *slot, int sublayer, bool others_fill_products) {
    return slot->first_sublayer <= sublayer ||
           (others_fill_products && slot->is_product && slot->first_reader);
}

static bool collide(const fw_slot *a, const fw_slot *b, bool others_fill_products) {
    return lives_by(a, b->last_sublayer, others_fill_products) &&
           lives_by(b, a->last_sublayer, others_fill_products) &&
           a->offset < b->offset + b->pitch && b->offset < a->offset + a->pitch;
}

/* The widest first, each at the lowest offset that is free while it lives. */
void fw_place_slots(fw_arena *arena, fw_laid_part *laid, bool others_fill_products) {
    fw_slot *slots = laid->slots.items;
    int count = laid->slots.count;
    bool *placed = FW_NEW(arena, bool, count);
    laid->sample_bytes = 0;
    for (int turn = 0; turn < count; turn++) {
        int next = -1;
        for (int i = 0; i < count; i++)
            if (!placed[i] && (next < 0 || slots[i].pitch > slots[next].pitch))
                next = i;
        slots[next].offset = 0;
        for (int i = 0; i < count; i++)
            if (placed[i] && collide(&slots[i], &slots[next], others_fill_products)) {
                slots[next].offset = slots[i].offset + slots[i].pitch;
                i = -1;
            }
        placed[next] = true;
        laid->sample_bytes = fw_max(laid->sample_bytes, slots[next].offset + slots[next].pitch);
    }
}

static void drop_needless_stores(const fw_laid_part *laid, fw_laid_sublayer *sublayer,
                                 const bool *in_memory) {
    for (int i = 0; i < sublayer->program->stores.count; i++) {
        if (sublayer->stores[i].slot == FW_NO_SLOT)
            continue;
        const fw_slot *slot = &laid->slots.items[sublayer->stores[i].slot];
        if (slot->is_copy || !in_memory[slot->node])
            sublayer->program->stores.items[i].node = FW_STAYS_ON_CHIP;
        if (!slot->pitch)
            sublayer->stores[i].slot = FW_NO_SLOT;
    }
}

fw_laid_part fw_lay_out_part(fw_arena *arena, fw_lowering lowering, const fw_part *part,
                             const bool *in_memory) {
    layout in = {arena, lowering.graph, part->samples, {.part = part}};
    for (int i = 0; i < part->sublayers.count; i++) {
        const fw_sublayer *sublayer = &part->sublayers.items[i];
        fw_program *program = fw_lower_sublayer(arena, lowering, sublayer, part->samples);
        if (fw_layer_of(in.graph, &sublayer->group))
            add_layer(&in, *sublayer->group.members.items, program);
        else
            add_group(&in, program, false);
    }
    for (int i = 0; i < in.laid.slots.count; i++)
        in.laid.slots.items[i].pitch =
            pitch_of(in.graph, &in.laid.slots.items[i], lowering.ranges.high);
    fw_place_slots(arena, &in.laid, false);
    for (int i = 0; in_memory && i < in.laid.sublayers.count; i++)
        if (in.laid.sublayers.items[i].program)
            drop_needless_stores(&in.laid, &in.laid.sublayers.items[i], in_memory);
    return in.laid;
}
