/* Compares a slice of an output with its references, where they lie. */
#ifndef FW_JUDGE_COMPARE_H
#define FW_JUDGE_COMPARE_H

#include <math.h>

#include "fusewright.h"

#define FW_INLINE static inline __attribute__((unused))
#include "common/distance.h"
#undef FW_INLINE

#define FW_DISTANCE_SOURCE "#include \"distance.cuh\"\n"

/* `gpu` is a device number or -1. This waits for the stream. */
fw_status fw_compare(const fw_compared *slice, int gpu, void *stream, fw_distance *distance);

#endif
