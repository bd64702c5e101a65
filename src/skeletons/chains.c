/* Sends each chain to its skeleton. */
#include "skeletons/skeleton.h"

/* A reduction over space leaves a GPU's thread this many elements, and a CPU this many in all. */
enum { ELEMENTS_FOR_A_THREAD = 16, ELEMENTS_FOR_A_CPU = 1 << 15 };

static double chain_time(const void *target, const fw_graph *graph, fw_batches batches,
                         const fw_chain *chain, const fw_chain *whole) {
    return chain->is_matmul ? fw_contraction_time(target, graph, batches, chain)
                            : fw_convolution_time(target, graph, batches, chain, whole);
}

static double library_time(const void *target, const fw_graph *graph, fw_batches batches,
                           const fw_chain *whole, bool allows_tf32) {
    return whole->is_matmul
               ? fw_blas_time(target, graph, batches, whole)
               : fw_convolution_library_time(target, graph, batches, whole, allows_tf32);
}

static double layer_time(const void *target, const fw_graph *graph, int matmul, fw_batches batches,
                         bool is_lone) {
    return fw_layer_time(target, graph, matmul, batches, is_lone);
}

static const char *no_contraction(const fw_target *target) {
    if (!target->is_gpu)
        return "on a CPU, a matrix product stays with the vendor's library unless it is one of "
               "several small ones";
    return target->architecture == 90 ? NULL
                                      : "on any GPU but Hopper, a matrix product stays with the "
                                        "vendor's library unless it is small";
}

fw_chain_rules fw_rules_for_chains(const fw_target *target, fw_preference preference) {
    int64_t threads = (int64_t)target->multiprocessors * target->threads_per_multiprocessor;
    return (fw_chain_rules){target,
                            chain_time,
                            library_time,
                            layer_time,
                            no_contraction(target),
                            target->is_gpu ? threads * ELEMENTS_FOR_A_THREAD : ELEMENTS_FOR_A_CPU,
                            preference};
}

fw_kernel fw_chain_build(fw_arena *arena, const fw_target *target, fw_lowering lowering,
                         const fw_chain *chain, fw_batch_alignment *alignment) {
    return (chain->is_matmul ? fw_contraction_build : fw_convolution_build)(arena, target, lowering,
                                                                            chain, alignment);
}
