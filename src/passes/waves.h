/* What waves.c and networks.c share. */
#ifndef FW_PASSES_WAVES_H
#define FW_PASSES_WAVES_H

#include "passes/passes.h"

/* This bounds a kernel's arguments. */
enum { FW_MOST_NETWORK_BUFFERS = 200 };

/* A step as it lowers with so many samples. */
typedef struct fw_tried {
    fw_size samples;
    fw_program *program;
} fw_tried;

typedef struct fw_member {
    fw_sublayer sublayer;
    const fw_step *step;
    fw_size samples, wish; /* the wish is the samples of a layer that it feeds */
    fw_program *program;   /* NULL if it cannot be a sublayer */
    bool starts_anew;      /* it joins nothing earlier, which would not fit */
    int wave, leader;      /* a part's members lead to its first */
    FW_LIST(fw_tried) tried;
} fw_member;

typedef struct fw_gatherer {
    fw_arena *arena, *scratch;
    const fw_schedule *schedule;
    fw_lowering lowering;
    const fw_skeleton *skeleton;
    int64_t most_sample_bytes;
    fw_member *members; /* for each step */
    int first, end;     /* the run of steps between two external ones */
    bool *in_memory;
    fw_schedule gathered;
} fw_gatherer;

typedef struct fw_census {
    int sublayers, buffers;
    bool has_layer;
    int64_t elements; /* the terms of a sum over the batch count for less, as they are cheap */
} fw_census;

bool fw_is_kernel(const fw_gatherer *in, int number);
/* The layer that a step is, or NULL. */
const fw_node *fw_layer_at(const fw_gatherer *in, int number);

/* Gives each step of the run a wave, and a part if it can be a sublayer. */
void fw_assign_waves(fw_gatherer *in);

bool fw_leads_part(const fw_gatherer *in, int number);
fw_part fw_part_of(const fw_gatherer *in, fw_arena *arena, int leader);
fw_census fw_count_part(const fw_gatherer *in, const fw_part *part);

#endif
