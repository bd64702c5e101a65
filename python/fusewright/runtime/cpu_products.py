"""Linear layers and convolutions by PyTorch's oneDNN, where PyTorch would choose a slower way."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

from fusewright.capture.records import External

aten = torch.ops.aten
Tensor = torch.Tensor

# As in src/passes/library_calls.h: oneDNN adds a sum's terms one after another.
_LONGEST_RUN = 512
# With fewer multiply-adds, the call costs more than it saves; with fewer rows, so does the copy of
# each run's weights.
_FEWEST_PRODUCTS, _FEWEST_ROWS_FOR_RUNS = 1 << 21, 32


def _is_tuned() -> bool:
    """Whether oneDNN has fast kernels for this processor."""
    is_there = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return is_there and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@functools.cache
def has_slow_blas() -> bool:
    """MKL leaves the AVX-512 units of AMD's processors idle."""
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and _is_tuned()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
    )


def _is_usable(x: Tensor) -> bool:
    """Where oneDNN may round to bfloat16, it might do so in a call that eager keeps from it."""
    precisions = (torch._C._get_fp32_precision_getter("mkldnn", op) for op in ("matmul", "conv"))
    return (
        x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and {*precisions} <= {"none", "ieee"}
    )


def _suits(left: Tensor, right: Tensor) -> bool:
    rows, depth = left.shape
    return (
        _is_usable(left)
        and right.stride() == (1, depth)
        and rows * right.numel() >= _FEWEST_PRODUCTS
        and (depth <= _LONGEST_RUN or rows >= _FEWEST_ROWS_FOR_RUNS)
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Weights that are not dense would get a reference kernel, a thousand times slower."""
    made: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight.contiguous(), bias, "none", [], ""
    )
    return made


def _by_runs(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    count = -(-len(right) // _LONGEST_RUN)
    first, *others = zip(left.chunk(count, 1), right.T.chunk(count, 1), strict=True)
    total = _linear(*first, bias)
    for run in others:
        total += _linear(*run, None)
    return total


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return _by_runs(left, right, None) if _suits(left, right) else torch.mm(left, right)


def _addmm(addend: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_bias = addend.stride() == (1,) and _suits(left, right)
    return _by_runs(left, right, addend) if is_bias else torch.addmm(addend, left, right)


def _channels_last_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any
) -> Tensor:
    """For a result whose channels are to be last. Where there is padding, PyTorch picks the kernel,
    since its kernels differ in whether an infinite weight meets the zeros."""
    strides, padding, dilations, is_transposed, _, groups = settings
    # In this layout oneDNN adds all of a sum's terms one after another.
    is_short = weight.shape[1:].numel() <= _LONGEST_RUN
    if is_transposed or not (is_short and _is_usable(x) and x.numel()):
        return torch.convolution(x, weight, bias, *settings)
    # oneDNN packs a Linear layer's weights much faster.
    if weight.shape[2:].numel() == groups == 1 and not any(padding):
        taken = x[(slice(None), slice(None), *(slice(None, None, step) for step in strides))]
        bias = bias if bias is None else bias.contiguous()
        return _linear(taken.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    # With one axis of space, PyTorch would move the channels first.
    if len(strides) == 1:
        settings = [1, *strides], [0, *padding], [1, *dilations], False, [0, 0], groups
        flat = _channels_last_convolution(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings)
        return flat.squeeze(2)
    return torch.convolution(x.movedim(1, -1).contiguous().movedim(-1, 1), weight, bias, *settings)


def fastest_op(call: External) -> Any:
    """The op of a library call, or a function that does the same."""
    if call.op is aten.convolution.default:
        is_last = _is_tuned() and call.results[0].layout.strides[1] == 1
        return _channels_last_convolution if is_last else call.op
    products: dict[Any, Any] = {aten.mm.default: _mm, aten.addmm.default: _addmm}
    return products.get(call.op, call.op) if has_slow_blas() else call.op
