/* Index maps of views and reductions. */
#ifndef FW_LOWER_LAYOUT_H
#define FW_LOWER_LAYOUT_H

#include "lower/index.h"

/* The coordinates of element `flat` of a row-major array. */
void fw_coordinates(fw_indexes *indexes, const fw_shape *shape, int flat, int *coordinates);
/* The element of its operand that element `flat` of a view, or of a write, addresses. */
int fw_view_index(fw_indexes *indexes, const fw_node *view, int flat);
/* The same through a run of views: where element `flat` of the node lies in fw_under_views. */
int fw_index_under_views(fw_indexes *indexes, const fw_graph *graph, int node, int flat);
/* The element of its operand that a reduction reads for result `flat` at the current column. */
int fw_reduced_index(fw_indexes *indexes, const fw_graph *graph, const fw_node *reduction,
                     int flat);
/* The same at column 0. */
int fw_first_reduced_index(fw_indexes *indexes, const fw_graph *graph, const fw_node *reduction,
                           int flat);

/* Where an element of an insert lies in its piece, if each doubtful coordinate is in range. */
typedef struct fw_insertion {
    bool misses; /* it never lies there */
    int index, doubt_count;
    struct {
        int coordinate;
        fw_size extent;
    } doubts[FW_MAX_RANK];
} fw_insertion;

fw_insertion fw_find_in_piece(fw_indexes *indexes, const fw_graph *graph, const fw_node *insert,
                              int flat);

/* The axis along which an insert's piece is shorter, if that is so along no other; or -1. */
int fw_joined_axis(const fw_graph *graph, const fw_node *insert);

/* Whether a tensor map can have an offset or a stride of so many elements. */
bool fw_suits_tma(fw_size elements, fw_dtype dtype, const fw_ranges *ranges);

/* Whether a node is a view that repeats its operand along some axis. */
bool fw_broadcasts(const fw_node *node);
/* Whether a node is a view that only changes the shape. */
bool fw_is_reshape(const fw_graph *graph, const fw_node *node);
/* What a run of such views shows, or the node itself. */
int fw_under_reshapes(const fw_graph *graph, int node);

/* Such a node is never worth storing: its operand holds the same values in fewer bytes. */
static inline bool fw_widens(const fw_graph *graph, const fw_node *node) {
    return node->op == FW_CAST && fw_dtypes[node->dtype].bytes >
                                      fw_dtypes[fw_node_at(graph, node->operands[0])->dtype].bytes;
}

static inline const fw_node *fw_under_casts(const fw_graph *graph, int number) {
    while (fw_node_at(graph, number)->op == FW_CAST)
        number = fw_node_at(graph, number)->operands[0];
    return fw_node_at(graph, number);
}

/* What a run of reshapes and of such casts shows. */
int fw_under_widenings(const fw_graph *graph, int node);
/* Whether a node is a view that only reorders axes; if so, stores the view that undoes it. */
bool fw_invert_view(const fw_graph *graph, const fw_node *node, fw_node *inverse);
/* Whether two reductions combine the same elements of operands of one size. */
bool fw_reduce_alike(const fw_graph *graph, const fw_node *a, const fw_node *b);

#endif
