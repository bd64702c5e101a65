"""Finds the worst element of a wrong output, and what the pattern of its errors suggests."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fusewright.checking.distances import SLICE_ELEMENTS, Index, slices

# An element is among the wrong ones if its error is this share of the worst, or more.
_SHARE_OF_WORST = 0.01
_FEWEST_FOR_A_PATTERN = 8


class Mismatch(NamedTuple):
    output: int
    place: list[int]
    value: float
    expected: float
    cause: str | None

    def __str__(self) -> str:
        return f"at {self.place} it gives {self.value:.9g}, and {self.expected:.9g} is right"


def _real(x: torch.Tensor) -> torch.Tensor:
    return (x.abs() if x.is_complex() else x).double()


def _errors(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    is_same = (ours == exact) | (ours.isnan() & exact.isnan())
    return (ours - exact).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0)


def _is_constant(values: torch.Tensor, neutral: float) -> bool:
    middle = values.median()
    return bool((values - middle).abs().max() < _SHARE_OF_WORST * (middle - neutral).abs())


def _cause(ours: torch.Tensor, exact: torch.Tensor, errors: torch.Tensor) -> str | None:
    if (exact.isfinite() & ~ours.isfinite()).any():
        return "an overflow, a division of 0 by 0, or an element that is never written"
    if ours.numel() < _FEWEST_FOR_A_PATTERN or not errors.isfinite().all():
        return None
    kept = exact.abs() > _SHARE_OF_WORST * exact.abs().max()
    if kept.any() and _is_constant(ratios := ours[kept] / exact[kept], 1):
        return f"a wrong constant, since values are {ratios.median():.6g} times the right ones"
    if _is_constant(ours - exact, 0):
        return f"a wrong or missing term, since values are off by {(ours - exact).median():.6g}"
    is_wrong = errors >= _SHARE_OF_WORST * errors.max()
    for axis, length in enumerate(is_wrong.shape):
        if length > 4 and not is_wrong.narrow(axis, 1, length - 2).any():
            return f"an edge, since only the ends of axis {axis - is_wrong.dim()} are wrong"
    return None


def _place(index: Index, within: list[int]) -> list[int]:
    if not index or not isinstance(last := index[-1], slice):
        return within
    return [*(n for n in index if isinstance(n, int)), last.start + within[0], *within[1:]]


def locate(
    number: int, output: Any, eager: torch.Tensor, exact: torch.Tensor, aside: torch.Tensor | None
) -> Mismatch | None:
    """The cause is read from the slice that holds the worst element."""
    found, worst = None, 0.0
    for index in slices(eager.shape, SLICE_ELEMENTS[eager.device.type]) if eager.numel() else ():
        ours, eagers = _real(output[index]), _real(eager[index])
        has_reference = eagers.isfinite() & (eager.is_floating_point() or eager.is_complex())
        right = torch.where(has_reference, _real(exact[index]), eagers)
        errors = _errors(ours, right)
        errors = errors if aside is None else errors.masked_fill(aside[index], 0)
        if errors.max() > worst:
            worst, at = float(errors.max()), torch.unravel_index(errors.argmax(), errors.shape)
            place, cause = _place(index, list(map(int, at))), _cause(ours, right, errors)
            found = Mismatch(number, place, float(ours[at]), float(right[at]), cause)
    return found
