"""Finds out whether eager rounds a product's operands to TF32. Only then may a kernel.

cuDNN and cuBLAS do not always use TF32 where they are allowed to, and eager's error bounds ours.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.core.symbols import hint_of
from fusewright.ops.registry import Call, precision_of

_HOPPER = 90
# With fewer, cuDNN seldom rounds, and a trial is not worth its time and memory. It often does in a
# network's stem, which turns an image's few channels into many.
_FEWEST_CHANNELS, _MOST_STEM_INPUTS, _FEWEST_STEM_OUTPUTS = 16, 4, 32
_FEWEST_PRODUCTS = 1 << 23
# As FW_FEWEST_TF32_PRODUCTS.
_FEWEST_MATMUL_PRODUCTS = 1 << 24
# TF32 has no room for the second term.
_NEARLY_ONE = 1 + 2.0**-13

_precision = precision_of("conv")
# The settings by which cuDNN's kernel is chosen.
_CUDNN_CHOICES = (
    torch._C._get_cudnn_benchmark,
    torch._C._get_cudnn_deterministic,
    torch._C._get_deterministic_algorithms,
)
_Layout = tuple[tuple[int, ...], tuple[int, ...]]


def _now(sizes: Sequence[Any]) -> list[int]:
    return list(map(hint_of, sizes))


def _layout(tensor: torch.Tensor) -> _Layout:
    return tuple(_now(tensor.shape)), tuple(_now(tensor.stride()))


def _filled(layout: _Layout, value: float, device: torch.device) -> torch.Tensor:
    tensor = torch.empty_strided(*layout, dtype=torch.float32, device=device)
    tensor.new_empty(0).set_(tensor.untyped_storage()).fill_(value)
    return tensor


def _try(device: torch.device, trial: Callable[[], Any]) -> bool:
    if device.type != "cuda":
        return True
    with _disable_current_modes(), torch.no_grad(), torch.cuda.device(device):
        try:
            return not torch.cuda.is_current_stream_capturing() and bool(trial())
        except torch.OutOfMemoryError:
            return False


@functools.lru_cache(maxsize=256)
def _cublas_rounds(op: Any, device: torch.device, *layouts: _Layout) -> bool:
    """The layouts are an addend's, if there is one, and the factors'."""
    values = (0.0, _NEARLY_ONE, 1.0)[-len(layouts) :]
    operands = [_filled(*each, device) for each in zip(layouts, values, strict=True)]
    return bool(op(*operands).flatten()[0] == operands[-2].shape[-1])


def roundings_of_matmul(call: Call, addend: Any, left: torch.Tensor, right: torch.Tensor) -> str:
    """Its node's attributes, where TF32 is allowed. With no GPU to try on, it is assumed.

    Our own call of cuBLAS may round where eager's does not. A small trial says nothing of larger
    sizes, and at small ones that call does not round.
    """
    device = call.memory.device
    if not call.has_pytorch:
        return "library_tf32"
    ops = (torch.mm, torch.bmm) if addend is None else (torch.addmm, torch.baddbmm)
    layouts = [_layout(each) for each in (addend, left, right) if each is not None]
    if _try(device, lambda: _cublas_rounds(ops[left.dim() - 2], device, *layouts)):
        return "tf32 library_tf32"
    rows, products = _now([left.shape[-2], left.numel() * right.shape[-1]])
    return "library_tf32" if rows == 1 or products < _FEWEST_MATMUL_PRODUCTS else ""


@functools.lru_cache(maxsize=256)
def _cudnn_rounds(
    device: torch.device, x: _Layout, weight: _Layout, settings: Any, _choices: Any
) -> bool:
    operands = _filled(x, _NEARLY_ONE, device), _filled(weight, 1, device)
    sums = torch.convolution(*operands, None, *settings)[0, 0]
    return bool(sums.any() & ~sums.frac().any())


def eager_rounds_convolution(
    call: Call, x: torch.Tensor, weight: torch.Tensor, settings: Any
) -> bool:
    """`settings` are the op's arguments after the bias. With no GPU to try on, it is assumed."""
    gpu, memory, groups = call.draws.gpu, call.memory, settings[-1]
    device = memory.device
    [inputs, outputs] = _now([x.shape[1], call.outputs[0].shape[1]])
    [positions, weights] = _now([x.numel() // inputs, weight.numel()])
    is_stem = x.dim() == 4 and inputs <= _MOST_STEM_INPUTS and outputs >= _FEWEST_STEM_OUTPUTS
    if (
        not (gpu and gpu.architecture == _HOPPER and call.has_pytorch)
        or x.dtype != torch.float32
        or groups > 1
        or (min(inputs, outputs) < _FEWEST_CHANNELS and not is_stem)
        or positions * weights < _FEWEST_PRODUCTS
        or memory.depend_on(_precision) != "tf32"
        or not memory.depend_on(torch._C._get_cudnn_enabled)
    ):
        return False
    constants = tuple(tuple(_now(each)) if isinstance(each, list) else each for each in settings)
    choices = tuple(map(memory.depend_on, _CUDNN_CHOICES))
    shape, strides = _layout(x)
    # A stem's kernel changes with the batch size, so the least that shares a capture is tried too.
    layouts = [
        ((batch, *shape[1:]), strides)
        for batch in ({min(2, shape[0]), shape[0]} if is_stem else shape[:1])
    ]
    return _try(
        device,
        lambda: all(
            _cudnn_rounds(device, each, _layout(weight), constants, choices) for each in layouts
        ),
    )
