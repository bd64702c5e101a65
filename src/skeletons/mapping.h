/* What the skeletons that take a mapping share. */
#ifndef FW_SKELETONS_MAPPING_H
#define FW_SKELETONS_MAPPING_H

#include "skeletons/skeleton.h"

/* Emits the namespace `mapping`, if the group has one, for vectors of so many channels. */
void fw_emit_mapping(fw_text *source, const fw_group *group, int64_t vector, fw_kernel *kernel,
                     fw_alignment *alignment);

#endif
