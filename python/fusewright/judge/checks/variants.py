"""Inputs that a task's own would not try. Each keeps zeros and symmetry, as a mask or a triangular
matrix needs, and leaves integers alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.trees import map_leaves, tensors_in

OWN = "the task's own inputs"
PERTURBED = "perturbed parameters"
AMPLIFIED = "amplified weights"
CENTRED = "inputs offset to a mean of 0"
# Large enough that exp leaves the range, and that a variance from a sum of squares cancels.
_SCALE, _OFFSET = 128, 100
_MOST_NEGATED_ALONE = 3

Change = Callable[[torch.Tensor], torch.Tensor]
Variant = Callable[[list[Any]], list[Any]]


def _is_varied(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel() > 0


def _of(change: Change, only: int | None = None) -> Variant:
    def vary(inputs: list[Any]) -> list[Any]:
        numbers = itertools.count()
        return list(
            map_leaves(
                lambda x: change(x) if _is_varied(x) and only in (next(numbers), None) else x,
                inputs,
            )
        )

    return vary


def _shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return (x + by).masked_fill_(x == 0, 0)


def _centred(x: torch.Tensor) -> torch.Tensor:
    mean = x.mean().item()
    return _shifted(x, -mean if math.isfinite(mean) else 0)


def _planted(*values: float) -> Change:
    def plant(x: torch.Tensor) -> torch.Tensor:
        changed = x.clone(memory_format=torch.contiguous_format)
        for number, value in enumerate(values, 1):
            changed.view(-1)[x.numel() * number // (len(values) + 1)] = value
        return changed

    return plant


def _strided(x: torch.Tensor) -> torch.Tensor:
    if sum(size > 1 for size in x.shape) < 2:
        return x.new_zeros((*x.shape, 2))[..., 1].copy_(x)
    backwards = list(reversed(range(x.dim())))
    return x.permute(backwards).contiguous().permute(backwards)


def binding(inputs: list[Any]) -> dict[str, Variant]:
    """Those that the verdict rests on. Negating both sides of a product would change nothing."""
    count = sum(map(_is_varied, tensors_in(inputs)))
    if not count:
        return {}
    alone = range(min(count, _MOST_NEGATED_ALONE) if count > 1 else 0)
    return {
        "negated inputs": _of(torch.neg),
        **{f"floating input {n} negated": _of(torch.neg, n) for n in alone},
        CENTRED: _of(_centred),
        f"inputs scaled by {_SCALE}": _of(lambda x: x * _SCALE),
        f"inputs scaled by 1/{_SCALE}": _of(lambda x: x / _SCALE),
        f"inputs offset by {_OFFSET}": _of(lambda x: _shifted(x, _OFFSET)),
        f"inputs offset by -{_SCALE}": _of(lambda x: _shifted(x, -_SCALE)),
    }


def robustness(inputs: list[Any]) -> dict[str, Variant]:
    """Those that are reported apart."""
    if not any(map(_is_varied, tensors_in(inputs))):
        return {}
    return {
        "nan": _of(_planted(math.nan), 0),
        "infinity": _of(_planted(math.inf, -math.inf), 0),
        "strided": _of(_strided),
    }
