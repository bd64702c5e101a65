"""Finds out which scalars eager rounds to half precision before it computes with them.

That differs by op, by operand, by device and by version. So the op is run on every half, with the
scalar and with the rounded scalar.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch._ops import OpOverload

from fusewright.core.eager import in_eager

_HALVES = (torch.float16, torch.bfloat16)
# Stands for a scalar whose value is not known yet. No half holds it.
_INEXACT = 0.7


class _Operand(enum.Enum):
    HALVES = enum.auto()
    # A tensor of rank 0 and of a wider dtype, on the CPU.
    SCALAR = enum.auto()


def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(number), dtype=torch.float32, device="cpu").to(dtype).item()


@functools.lru_cache(1024)
def _rounds(
    func: OpOverload, named: tuple[Any, ...], place: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """`named` has each argument's keyword or None, and its value."""
    every = torch.arange(-(2**15), 2**15, device="cpu").short().view(dtype)

    def run(*, is_rounded: bool) -> torch.Tensor:
        args, kwargs = [], {}
        for number, (keyword, given) in enumerate(named):
            value = _INEXACT if isinstance(given, _Operand) else given
            value = _rounded(value, dtype) if is_rounded and number == place else value
            if given is _Operand.HALVES:
                value = every.roll(37 * number).to(device)
            elif given is _Operand.SCALAR:
                value = torch.tensor(value, dtype=torch.float32, device="cpu")
            kwargs.update({keyword: value}) if keyword else args.append(value)
        return func(*args, **kwargs).cpu().nan_to_num()  # type: ignore[no-any-return]

    try:
        return torch.equal(run(is_rounded=False), run(is_rounded=True))
    except (RuntimeError, TypeError):
        return False


def round_scalars(
    func: OpOverload, args: Any, kwargs: Any, result: torch.Tensor
) -> tuple[Any, Any, set[int]]:
    """Of a pointwise op: its arguments with numbers rounded, and the ids of tensors to round."""
    dtype, device, given = result.dtype, result.device, [*args, *kwargs.values()]
    tensors = [x for x in given if isinstance(x, torch.Tensor) and x.dtype != dtype]
    is_plain = all(isinstance(x, torch.Tensor | int | float | str | None) for x in given)
    if dtype not in _HALVES or not is_plain or any(x.dim() or not x.is_cpu for x in tensors):
        return args, kwargs, set()
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return args, kwargs, set()
    values: list[Any] = [
        (_Operand.HALVES if x.dtype == dtype else _Operand.SCALAR)
        if isinstance(x, torch.Tensor)
        else x
        for x in given
    ]
    named, rounded = tuple(zip([None] * len(args) + list(kwargs), values, strict=True)), set()
    with in_eager():
        for place, value in enumerate(values):
            is_inexact = isinstance(value, int | float) and _rounded(value, dtype) != value
            if is_inexact and _rounds(func, named, place, dtype, device):
                given[place] = _rounded(value, dtype)
            elif value is _Operand.SCALAR and _rounds(func, named, place, dtype, device):
                rounded.add(id(given[place]))
    return given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)), rounded
