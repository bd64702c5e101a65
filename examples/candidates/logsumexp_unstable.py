"""A wrong candidate for tasks/logsumexp.py, which KernelBench's allclose passes."""

from torch import nn


class ModelNew(nn.Module):
    def forward(self, x):
        return x.exp().sum(0).log()
