/* Turns the nodes of version 1 of the text form into today's, as they are read.
 *
 * Version 1 wrote a matmul for BLAS as an `external` node marked `product`, with a `result`. It
 * offered a product to both a kernel and the host as a `choice` between two values. */
#ifndef FW_GRAPH_MIGRATION_H
#define FW_GRAPH_MIGRATION_H

#include "graph/graph.h"

typedef enum fw_retired { FW_NOT_RETIRED, FW_RETIRED_CHOICE, FW_RETIRED_PRODUCT } fw_retired;

typedef struct fw_migration {
    fw_ints offered; /* the external nodes that only a choice used */
} fw_migration;

/* Returns the node that stands for it. Both throw. */
int fw_migrate_node(fw_migration *migration, fw_graph *graph, fw_node node, fw_retired retired);
fw_graph *fw_finish_migration(const fw_migration *migration, fw_graph *graph);

#endif
