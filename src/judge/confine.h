/* Confines a candidate's process with Landlock and seccomp. It needs no privilege. */
#ifndef FW_JUDGE_CONFINE_H
#define FW_JUDGE_CONFINE_H

#include <stdbool.h>

#include "fusewright.h"

/* What may be done to a file, or to all that is under a folder. */
typedef enum fw_access {
    FW_MAY_LIST,
    FW_MAY_READ,
    FW_MAY_WRITE, /* to files that are there, such as devices */
    FW_MAY_OWN
} fw_access;

typedef struct fw_grant {
    const char *path;
    fw_access access;
} fw_grant;

/* Fails with the reason if this kernel cannot confine. */
fw_status fw_can_confine(void);

/* For good, and for the calling thread and all that it starts. A path that is not there is skipped.
 * `for_profiler` leaves what Nsight Compute needs: local sockets, and the right to read counters.
 */
fw_status fw_confine(const fw_grant *grants, int count, bool for_profiler);

/* The part that seccomp does. `has_scopes` says that Landlock keeps signals inside. */
fw_status fw_filter_system_calls(bool has_scopes, bool may_connect);

#endif
