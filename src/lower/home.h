/* A node is usually dense in a buffer of its own. A piece of a `cat` may instead be at home in the
 * cat's buffer, so that nothing has to copy it there. */
#ifndef FW_LOWER_HOME_H
#define FW_LOWER_HOME_H

#include "lower/group.h"

/* The node's elements lie in runs, which are `pitch` apart in the owner's buffer. */
typedef struct fw_home {
    int owner;
    int64_t offset, run, pitch; /* all 0 for a node with a buffer of its own */
} fw_home;

/* `homes` has one for each node, or is NULL. */
static inline fw_home fw_home_of(const fw_home *homes, int node) {
    return homes && homes[node].run ? homes[node] : (fw_home){.owner = node};
}

/* Where element `flat` of a node with so many lies in its buffer. */
int fw_index_at_home(fw_indexes *indexes, fw_home home, fw_size elements, int flat);
/* Turns strides over a node into strides over its buffer. Returns false if there are none. */
bool fw_move_home(fw_home home, fw_operand *operand);

#endif
