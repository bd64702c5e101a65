"""A Linear layer's product by PyTorch's oneDNN, on the processors where its BLAS is slow."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch

aten = torch.ops.aten
Tensor = torch.Tensor

# As in src/passes/library_calls.h: oneDNN adds a sum's terms one after another.
_LONGEST_RUN = 512
# With fewer multiply-adds, the call costs more than it saves; with fewer rows, so does the copy of
# each run's weights.
_FEWEST_PRODUCTS, _FEWEST_ROWS_FOR_RUNS = 1 << 21, 32


@functools.cache
def has_slow_blas() -> bool:
    """MKL leaves the AVX-512 units of AMD's processors idle."""
    return (
        torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and b"AuthenticAMD" in Path("/proc/cpuinfo").read_bytes()
    )


def _suits(left: Tensor, right: Tensor) -> bool:
    rows, depth = left.shape
    return (
        left.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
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


def mm(left: Tensor, right: Tensor) -> Tensor:
    return _by_runs(left, right, None) if _suits(left, right) else torch.mm(left, right)


def addmm(addend: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_bias = addend.stride() == (1,) and _suits(left, right)
    return _by_runs(left, right, addend) if is_bias else torch.addmm(addend, left, right)


INSTEAD_OF: dict[Any, Any] = {aten.mm.default: mm, aten.addmm.default: addmm}
