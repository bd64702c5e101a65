/* Runs a plan at one set of sizes as CUDA graphs, once it has run often enough for that to pay. A
 * run that cannot be a replay is plain launches, with the same results. */
#ifndef FW_RUNTIME_REPLAY_H
#define FW_RUNTIME_REPLAY_H

#include "runtime/plan.h"

typedef struct fw_replay fw_replay;

/* The process keeps graphs of at most so many steps in all. Those used longest ago go first. */
enum { FW_MOST_KEPT_STEPS = 1 << 15 };

/* `capturable` lists the host's steps that may be captured, by the host's numbers for them, and
 * `most_inner_bytes` is as in fw_cutting. The plan must outlive the replay. `replay` is NULL if the
 * plan is too short or not for a GPU, or the driver is too old. */
fw_status fw_replay_create(const fw_plan *plan, fw_sizes sizes, const fw_ints *capturable,
                           int64_t most_inner_bytes, fw_replay **replay);
void fw_replay_destroy(fw_replay *replay);

/* As fw_plan_execute, from any thread. The stream must not be capturing. */
fw_status fw_replay_execute(fw_replay *replay, fw_host *host);

typedef struct fw_replay_counts {
    int64_t runs, captured, launched; /* the last two count graphs */
    int64_t failed;                   /* captures */
} fw_replay_counts;

fw_replay_counts fw_count_replays(const fw_replay *replay);

#endif
