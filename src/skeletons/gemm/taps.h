/* The TMA GEMM's operands where its left one is a convolution's patches. Each step of K then has
 * some channels of one tap. For the gradient of the weights, the patches are the right operand, and
 * a step has some windows. */
#ifndef FW_SKELETONS_GEMM_TAPS_H
#define FW_SKELETONS_GEMM_TAPS_H

#include "skeletons/skeleton.h"

static inline bool fw_has_patches(const fw_graph *graph, const fw_group *group, int side) {
    return fw_node_at(graph, fw_node_at(graph, group->anchor)->operands[side])->op == FW_PATCHES;
}

static inline bool fw_convolves_by_gemm(const fw_graph *graph, const fw_group *group) {
    return fw_has_patches(graph, group, 0);
}

static inline bool fw_has_squares(const fw_graph *graph, const fw_group *group) {
    return fw_convolves_by_gemm(graph, group) &&
           fw_patches_of(graph, fw_node_at(graph, group->anchor))->attributes.axes ==
               FW_POOLED_ROWS;
}

/* Whether the epilogue's second level pools those squares. Any other pools columns. */
static inline bool fw_pools_rows(const fw_graph *graph, const fw_group *group) {
    return group->level_count > 1 && fw_has_squares(graph, group);
}

fw_tensor_map fw_map_of_patches(const fw_graph *graph, const fw_group *group);

/* Of a convolution's weights, of which each tap is a matrix. */
fw_tensor_map fw_map_of_taps(const fw_graph *graph, const fw_group *group);
/* K, with each tap's channels padded to whole steps; or the least that one phase has of it. */
int64_t fw_depth_of_taps(const fw_graph *graph, const fw_group *group, bool of_a_phase);
/* The columns of a band of groups, of which a tile takes one; or 0 if there is one group. */
int64_t fw_band_columns(const fw_graph *graph, const fw_group *group);
/* Whether the tensor cores multiply zeros for terms that the convolution does not have. */
bool fw_has_stray_terms(const fw_graph *graph, const fw_group *group);
void fw_define_taps(fw_text *source, const fw_graph *graph, const fw_group *group,
                    const fw_parameters *parameters);

#endif
