/* Learns the scale: the matrix that takes a standard normal to the target's shape. */
#ifndef FW_MCMC_SCALE_H
#define FW_MCMC_SCALE_H

#include "mcmc/lesson.h"
#include "mcmc/triangles.h"

/* How many matrices of the scale's shape it needs in a lesson's `spare`, after two vectors. */
enum { FW_SPARE_SCALES = 5 };

fw_triangle fw_scale_of(const fw_lesson *lesson);

/* Takes the reports into the moments. */
void fw_update_moments(const fw_lesson *lesson);
/* It waits until the moments have changed enough, unless this `is_last`. */
void fw_update_scale(const fw_lesson *lesson, bool is_last);

#endif
