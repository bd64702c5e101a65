// Compiles only if src/vendor/ agrees with NVIDIA's own headers.
#include <cublasLt.h>
#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "vendor/nvidia_cudnn.h"

template <typename Type> constexpr size_t size_of() {
    if constexpr (std::is_void_v<Type> || std::is_function_v<Type>)
        return 0;
    else
        return sizeof(Type);
}

template <typename Type, typename = void> constexpr bool is_complete = false;
template <typename Type>
constexpr bool is_complete<Type, std::void_t<decltype(sizeof(Type))>> = true;

// Two types are passed alike, and so is what they point to, if both say what that is.
template <typename Ours, typename Theirs> constexpr bool are_alike() {
    using OurTarget = std::remove_pointer_t<Ours>;
    using TheirTarget = std::remove_pointer_t<Theirs>;
    if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs> && is_complete<OurTarget> &&
                  is_complete<TheirTarget>)
        return are_alike<OurTarget, TheirTarget>();
    else
        return size_of<Ours>() == size_of<Theirs>() &&
               std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>;
}

template <typename Result, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool are_called_alike(Result (*)(Ours...), TheirResult (*)(Theirs...)) {
    return are_alike<Result, TheirResult>() && (are_alike<Ours, Theirs>() && ...);
}

#define CHECK_CONSTANT(name, value) static_assert(name == (value), #name);
FW_NVIDIA_CONSTANTS(CHECK_CONSTANT)
FW_CUDNN_CONSTANTS(CHECK_CONSTANT)

#define CHECK_FUNCTION(result, name, parameters) \
    static_assert(are_called_alike((result(*) parameters) nullptr, &name), #name);
FW_DRIVER_FUNCTIONS(CHECK_FUNCTION)
FW_NVRTC_FUNCTIONS(CHECK_FUNCTION)
FW_GRAPH_FUNCTIONS(CHECK_FUNCTION)
FW_CUBLAS_LT_FUNCTIONS(CHECK_FUNCTION)
FW_CUDNN_FUNCTIONS(CHECK_FUNCTION)

#define CHECK_FIELD(ours, field, theirs, their_field)                         \
    static_assert(sizeof(ours) == sizeof(theirs) &&                           \
                      offsetof(ours, field) == offsetof(theirs, their_field), \
                  #field);
CHECK_FIELD(fw_launch_attribute, value, CUlaunchAttribute, value)
CHECK_FIELD(fw_launch_config, block, CUlaunchConfig, blockDimX)
CHECK_FIELD(fw_launch_config, shared_bytes, CUlaunchConfig, sharedMemBytes)
CHECK_FIELD(fw_launch_config, stream, CUlaunchConfig, hStream)
CHECK_FIELD(fw_launch_config, attributes, CUlaunchConfig, attrs)
CHECK_FIELD(fw_launch_config, attribute_count, CUlaunchConfig, numAttrs)
CHECK_FIELD(fw_kernel_node, shared_bytes, CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)
CHECK_FIELD(fw_kernel_node, parameters, CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)
CHECK_FIELD(fw_lt_choice, workspace_bytes, cublasLtMatmulHeuristicResult_t, workspaceSize)
static_assert(sizeof(fw_lt_descriptor) >= sizeof(cublasLtMatmulDescOpaque_t) &&
              sizeof(fw_lt_descriptor) >= sizeof(cublasLtMatrixLayoutOpaque_t) &&
              sizeof(fw_lt_descriptor) >= sizeof(cublasLtMatmulPreferenceOpaque_t));
