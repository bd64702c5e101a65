"""Finds out whether eager rounds a convolution's operands to TF32. Only then may a kernel.

cuDNN does not always use TF32 where it is allowed to, and eager's error bounds ours.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.core.symbols import hint_of
from fusewright.ops.registry import Call, precision_of

_HOPPER = 90
# With fewer, cuDNN seldom rounds, and a trial is not worth its time and memory.
_FEWEST_CHANNELS = 16
_FEWEST_PRODUCTS = 1 << 27
# TF32 has no room for the second term.
_NEARLY_ONE = 1 + 2.0**-13

_precision = precision_of("conv")


def _now(sizes: Sequence[Any]) -> list[int]:
    return list(map(hint_of, sizes))


def _rounds_in_a_trial(call: Call, x: torch.Tensor, weight: torch.Tensor, settings: Any) -> bool:
    layouts = [(_now(t.shape), _now(t.stride())) for t in (x, weight)]
    device = call.memory.device
    with _disable_current_modes(), torch.no_grad(), torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return False
        try:
            inputs, weights = (
                torch.empty_strided(*layout, dtype=torch.float32, device=device)
                for layout in layouts
            )
            for tensor, value in ((inputs, _NEARLY_ONE), (weights, 1.0)):
                tensor.new_empty(0).set_(tensor.untyped_storage()).fill_(value)
            sums = call.func(inputs, weights, None, *settings)[0, 0]
            return bool(sums.any() & ~sums.frac().any())
        except torch.OutOfMemoryError:
            return False


def eager_rounds(call: Call, x: torch.Tensor, weight: torch.Tensor, settings: Any) -> bool:
    """`settings` are the op's arguments after the bias. With no GPU to try on, it is assumed."""
    gpu, memory, groups = call.draws.gpu, call.memory, settings[-1]
    [inputs, outputs] = _now([x.shape[1], call.outputs[0].shape[1]])
    [positions, weights] = _now([x.numel() // inputs, weight.numel()])
    if (
        not (gpu and gpu.architecture == _HOPPER and call.has_pytorch)
        or x.dtype != torch.float32
        or groups > 1
        or min(inputs, outputs) < _FEWEST_CHANNELS
        or positions * weights < _FEWEST_PRODUCTS
        or memory.depend_on(_precision) != "tf32"
        or not memory.depend_on(torch._C._get_cudnn_enabled)
    ):
        return False
    return memory.device.type != "cuda" or _rounds_in_a_trial(call, x, weight, settings)
