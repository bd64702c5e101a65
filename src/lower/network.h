/* A row network: several steps of a schedule in one kernel.
 *
 * A network has parts, which share nothing. A part has rows, called samples here, and sublayers
 * that each work on every sample by itself. So a tile of samples goes through all of a part's
 * sublayers, and what one sublayer hands to another stays on chip. A sublayer is a group or a
 * layer. */
#ifndef FW_LOWER_NETWORK_H
#define FW_LOWER_NETWORK_H

#include "lower/program.h"

/* A layer reads and writes this many columns at a time. */
enum { FW_LAYER_COLUMNS = 16, FW_NO_SLOT = -1 };

typedef struct fw_sublayer {
    fw_group group;
    int step; /* its number in the schedule's step_of */
} fw_sublayer;

typedef struct fw_part {
    fw_size samples;
    FW_LIST(fw_sublayer) sublayers;
    /* One block runs such parts in order, after all the others, and so they may read anything. */
    bool closes;
} fw_part;

typedef struct fw_network {
    FW_LIST(fw_part) parts;
    const bool *in_memory; /* for each node, whether something outside its part needs it */
} fw_network;

/* A node's room on chip. A tile of n samples has it at n times the offset. */
typedef struct fw_slot {
    int node;
    bool is_copy;             /* of a layer's left operand, which is in memory or lies otherwise */
    bool is_left, is_product; /* of a layer */
    fw_size width;            /* elements of a sample */
    int64_t offset, pitch;    /* bytes */
    int first_sublayer, first_reader, last_sublayer; /* the first reader is 0 if there is none */
} fw_slot;

typedef struct fw_chip_access {
    int slot, column; /* the column is an index */
} fw_chip_access;

typedef struct fw_laid_sublayer {
    /* NULL for a layer. It lists as loaded and stored only what is in memory. */
    fw_program *program;
    fw_chip_access *loads, *stores; /* for each of the program's values, and each of its stores */
    int64_t sample_rows;            /* the program's rows for each sample */
    int layer, left, product;       /* a node, and two slots */
} fw_laid_sublayer;

typedef struct fw_laid_part {
    const fw_part *part;
    FW_LIST(fw_laid_sublayer) sublayers;
    FW_LIST(fw_slot) slots;
    int64_t sample_bytes;
} fw_laid_part;

/* The layer that a group is, or NULL. */
const fw_node *fw_layer_of(const fw_graph *graph, const fw_group *group);

/* A sublayer's program, which for a layer fetches its left operand. NULL if the sublayer's rows are
 * no fixed multiple of the samples. */
fw_program *fw_lower_sublayer(fw_arena *arena, fw_lowering lowering, const fw_sublayer *sublayer,
                              fw_size samples);

/* Whether each sample loads and stores only its own share of `node`. */
bool fw_keeps_to_samples(fw_program *program, fw_size samples, int node);

/* `in_memory` may be NULL, if only the room matters. */
fw_laid_part fw_lay_out_part(fw_arena *arena, fw_lowering lowering, const fw_part *part,
                             const bool *in_memory);

/* Gives the slots their offsets anew. If other blocks fill them, products are given room that
 * nothing uses before. */
void fw_place_slots(fw_arena *arena, fw_laid_part *laid, bool others_fill_products);

#endif
