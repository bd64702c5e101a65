"""What eager does to scalars that a tensor's dtype cannot hold.

Which it rounds to half precision before it computes with them differs by op, by operand, by device
and by version. So the op is run on every half, with the scalar and with the rounded scalar.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch._ops import OpOverload

from fusewright.core.eager import in_eager
from fusewright.core.trees import tensors_in

_HALVES = (torch.float16, torch.bfloat16)
_NARROW_RANGES = {
    dtype: (int(info(dtype).min), int(info(dtype).max))
    for info, dtypes in (
        (torch.iinfo, (torch.uint8, torch.int8, torch.int16, torch.int32)),
        (torch.finfo, (torch.float16,)),
    )
    for dtype in dtypes
}
# Stands for a scalar whose value is not known yet. No half holds it.
_INEXACT = 0.7


class _Operand(enum.Enum):
    HALVES = enum.auto()
    # A tensor of rank 0 and of a wider dtype, on the CPU.
    SCALAR = enum.auto()


def within_range(func: OpOverload, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A scalar that varies with the sizes stays so only where a narrow dtype holds it. Past that,
    eager wraps it, saturates it or raises, and a trial of the number tells which."""
    symbols = torch.SymInt | torch.SymFloat
    if not any(isinstance(x, symbols) for x in (*args, *kwargs.values())):
        return args, kwargs
    dtypes = {kwargs.get("dtype"), *(x.dtype for x in tensors_in((args, kwargs)))}
    if func.overloadpacket.__name__.rstrip("_") in ("mul", "div"):
        # These keep a scalar in float32, as the gradient of a large mean needs.
        dtypes.discard(torch.float16)
    ranges = [_NARROW_RANGES[dtype] for dtype in dtypes & _NARROW_RANGES.keys()]
    is_scalar = {
        spec.name: "number" in str(spec.type) or "Tensor" in str(spec.type)
        for spec in func._schema.arguments
    }

    def kept(name: str, x: Any) -> Any:
        if not (isinstance(x, symbols) and is_scalar[name]):
            return x
        if all(low <= x <= high for low, high in ranges):
            return x
        return int(x) if isinstance(x, torch.SymInt) else float(x)

    return tuple(map(kept, is_scalar, args)), {name: kept(name, x) for name, x in kwargs.items()}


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
