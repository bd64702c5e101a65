/* Every skeleton and library. A new one needs its folder, and a row here. */
#include <math.h>

#include "skeletons/skeleton.h"

#define REGISTRY(X)          \
    X(fw_map_reduce)         \
    X(fw_scan)               \
    X(fw_gemm)               \
    X(fw_tma_gemm)           \
    X(fw_gemv)               \
    X(fw_direct_convolution) \
    X(fw_implicit_gemm)      \
    X(fw_depthwise)          \
    X(fw_gpu_attention)      \
    X(fw_cpu_attention)      \
    X(fw_gpu_loop)           \
    X(fw_portable_loop)      \
    X(fw_cpu_loop)           \
    X(fw_row_network)        \
    X(fw_gemm_library)       \
    X(fw_convolution_library)

#define DECLARE(name) extern const fw_skeleton name;
REGISTRY(DECLARE)

fw_bid fw_best_bid(const fw_offer *offer, fw_role role) {
#define ADDRESS(name) &name, /* NOLINT(bugprone-macro-parentheses): it is a name */
    static const fw_skeleton *const rows[] = {REGISTRY(ADDRESS) NULL};
    fw_bid best = {.cost = INFINITY};
    for (const fw_skeleton *const *row = rows; *row; row++) {
        const fw_match match = (*row)->role == role ? (*row)->match(offer) : (fw_match){0};
        const double cost = match.fits ? (*row)->cost(offer) : INFINITY;
        if (cost < best.cost) {
            best.skeleton = *row;
            best.cost = cost;
        }
        if (!match.fits && !best.reason)
            best.reason = match.reason;
    }
    return best;
}
