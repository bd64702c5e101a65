"""Calls in which PyTorch's own code would fix a run-time size, written so that it stays free."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch

_UPSAMPLING = re.compile(r"_?upsample_\w+\dd(_aa)?")


def _upsample(name: str, x: Any, size: Any, *rest: Any) -> Any:
    """As `interpolate` calls it. PyTorch's own code for the output's size needs numbers."""
    *aligns, factors = rest
    if size is None:
        pairs = zip(x.shape[2:], factors, strict=True)
        size = [n * int(by) if by == int(by) else int(int(n) * by) for n, by in pairs]
    return getattr(torch.ops.aten, name).default(x, size, *aligns, *(factors or ()))


def _is_interpolating(name: str, args: Any, kwargs: Any) -> bool:
    if kwargs or len(args) < 3 or not _UPSAMPLING.fullmatch(name):
        return False
    given = [each for each in (args[1], args[-1]) if each is not None]
    is_list = len(given) == 1 and isinstance(given[0], list | tuple)
    return (
        is_list and len(given[0]) == args[0].dim() - 2 and len(args) == 3 + ("nearest" not in name)
    )


def _entries(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _selects_by_symbol(index: Any) -> bool:
    kinds = list(map(type, _entries(index)))
    basic = {int, torch.SymInt, slice, type(None), EllipsisType}
    return torch.SymInt in kinds and basic.issuperset(kinds) and kinds.count(EllipsisType) < 2


def _index(name: str, x: Any, index: Any, *value: Any) -> Any:
    """PyTorch 2.11 takes a symbol's value if it is an index, but not if it is given to `select`."""
    entries, rest, axis = _entries(index), [], 0
    spanned = x.dim() - sum(entry is not None and entry is not ... for entry in entries)
    if spanned < 0:
        return getattr(x, name)(index, *value)
    for entry in entries:
        if isinstance(entry, torch.SymInt):
            x = x.select(axis, entry)
        else:
            rest.append(entry)
            axis += spanned if entry is ... else entry is not None
    return getattr(x, name)(tuple(rest), *value)


def with_symbols(name: str, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """What to call in place of the function with this name, if anything."""
    if name in ("__getitem__", "__setitem__") and _selects_by_symbol(args[1]):
        return functools.partial(_index, name)
    return functools.partial(_upsample, name) if _is_interpolating(name, args, kwargs) else None
