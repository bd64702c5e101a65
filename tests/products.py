"""What the tests of Hopper's products share."""

import re

import torch

import fusewright
from support import agree, kernels


def in_kernels(name, model, *inputs):
    """Checks the model on a GPU, and with none compiles it. Returns those kernels' sources."""
    if inputs[0].is_cuda:
        found = kernels(agree(model, *inputs))
    else:
        report = fusewright.explain(model, *inputs, target="sm_90")
        assert not report.library
        assert not report.fallbacks
        found = report.kernels
    sources = [kernel.source for kernel in found if kernel.name == name]
    assert sources
    return sources


def setting(source, name):
    return int(re.search(rf"#define FW_{name} (\d+)", source)[1])


def randn(device, dtype, *shapes):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
