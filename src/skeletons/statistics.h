/* What the skeletons that take a group's statistics share. kernels/cuda/primitives/statistics.cuh
 * explains them. */
#ifndef FW_SKELETONS_STATISTICS_H
#define FW_SKELETONS_STATISTICS_H

#include "skeletons/skeleton.h"

int64_t fw_statistics_line_bytes(const fw_group *group);
/* Of storing so many lines of partial states, and of the launch that merges them. */
double fw_time_to_merge(const fw_offer *offer, double lines);
/* A program that stores the statistics, so that they are among a kernel's parameters. */
const fw_program *fw_lower_statistics(fw_arena *arena, const fw_graph *graph,
                                      const fw_group *group);

/* Defines what statistics.cuh reads, for runs of about so many lines, and returns the launch that
 * merges them. */
fw_launch fw_define_statistics(fw_text *source, const fw_offer *offer, fw_kernel *kernel,
                               int64_t lines);

#endif
