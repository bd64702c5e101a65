"""A CUDA candidate for tasks/logsumexp.py: a thread for each output."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = """
#include <c10/cuda/CUDAStream.h>

__global__ void merge(const float *x, float *out, int parts, int count) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= count)
        return;
    float most = -INFINITY, sum = 0;
    for (int part = 0; part < parts; part++)
        most = fmaxf(most, x[part * count + at]);
    most = isinf(most) ? 0 : most;
    for (int part = 0; part < parts; part++)
        sum += expf(x[part * count + at] - most);
    out[at] = most + logf(sum);
}

torch::Tensor merged(torch::Tensor x) {
    x = x.contiguous();
    auto out = torch::empty(x.sizes().slice(1), x.options());
    const int count = out.numel();
    merge<<<(count + 127) / 128, 128, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), out.data_ptr<float>(), x.size(0), count);
    return out;
}
"""
extension = load_inline(
    "logsumexp", "torch::Tensor merged(torch::Tensor x);", CUDA, functions=["merged"]
)


class ModelNew(nn.Module):
    def forward(self, x):
        return extension.merged(x)
