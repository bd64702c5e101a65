"""For each kind of constraint, a map from free values onto it, and back.

A parameter's value has any leading axes. Its free values have those too, and the same last ones, or
else one last axis that is shorter.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid, pad

Tensor = torch.Tensor
Bound = float | Tensor
Shape = tuple[int, ...]
# A value, and the log of the Jacobian but for a constant.
Constrained = tuple[Tensor, Tensor | float]


def _is_open(bound: Bound) -> bool:
    return isinstance(bound, float) and math.isinf(bound)


def _within_numbers(free: Tensor, low: float, high: float) -> Constrained:
    if math.isinf(low) and math.isinf(high):
        return free, 0.0
    if math.isinf(high):
        return low + free.exp(), free.sum()
    if math.isinf(low):
        return high - free.exp(), free.sum()
    value = (low + (high - low) * free.sigmoid()).clamp(max=high)
    return value, (2 * logsigmoid(free) - free).sum()


def _ends(like: Tensor, low: Bound, high: Bound) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Whether each element has each end; and the ends, with finite stand-ins for open ones."""
    lows, highs = (torch.zeros_like(like) + bound for bound in (low, high))
    has_low, has_high = lows != -math.inf, highs != math.inf
    return has_low, has_high, lows.where(has_low, 0), highs.where(has_high, 0)


def _within(free: Tensor, _: Shape, low: Bound, high: Bound) -> Constrained:
    if isinstance(low, float) and isinstance(high, float):
        return _within_numbers(free, low, high)
    has_low, has_high, lows, highs = _ends(free, low, high)
    has_one, has_both = has_low ^ has_high, has_low & has_high
    exponent, width = free.where(has_one, 0), (highs - lows).where(has_both, 1)
    beyond = torch.where(has_low, lows + exponent.exp(), highs - exponent.exp())
    between = torch.minimum(lows + width * free.sigmoid(), highs)
    jacobian = (width.log() + 2 * logsigmoid(free) - free).where(has_both, exponent)
    return between.where(has_both, beyond.where(has_one, free)), jacobian.sum()


def _free_within(value: Tensor, low: Bound, high: Bound) -> Tensor:
    if _is_open(low) and _is_open(high):
        return value
    has_low, has_high, lows, highs = _ends(value, low, high)
    above, below = (value - lows).where(has_low, 1).log(), (highs - value).where(has_high, 1).log()
    return (above - below).where(has_low, below.where(has_high, value))


def _ordered(free: Tensor, _: Shape, low: Bound, __: Bound) -> Constrained:
    if not _is_open(low):
        return low + free.exp().cumsum(-1), free.sum()
    steps = free[..., 1:]
    return torch.cat([free[..., :1], steps.exp()], -1).cumsum(-1), steps.sum()


def _free_ordered(value: Tensor, low: Bound, _: Bound) -> Tensor:
    first = value[..., :1] if _is_open(low) else (value - low)[..., :1].log()
    return torch.cat([first, value.diff().log()], -1)


def _even_odds(like: Tensor) -> Tensor:
    """What makes zeros the simplex's centre."""
    return torch.arange(like.shape[-1], 0, -1, dtype=like.dtype, device=like.device).log()


def _simplex(free: Tensor, *_: object) -> Constrained:
    """Breaks a stick. The softmax leaves a sum that passes the checks of torch.distributions."""
    logits = free - _even_odds(free)
    taken = logsigmoid(logits)
    logarithms = pad(taken, (0, 1)) + pad((taken - logits).cumsum(-1), (1, 0))
    return logarithms.softmax(-1), logarithms.sum()


def _free_simplex(value: Tensor, *_: object) -> Tensor:
    rest = value.flip(-1).cumsum(-1).flip(-1)[..., 1:]
    return value[..., :-1].log() - rest.log() + _even_odds(rest)


def _triangle(free: Tensor, size: int, *, has_diagonal: bool) -> Tensor:
    lengths = [row + has_diagonal for row in range(size)]
    rows = free.split(lengths, -1)
    return torch.stack([pad(row, (0, size - row.shape[-1])) for row in rows], -2)


def _rows_of(matrix: Tensor, *, has_diagonal: bool) -> Tensor:
    return torch.cat([row[..., : n + has_diagonal] for n, row in enumerate(matrix.unbind(-2))], -1)


def _is_diagonal(size: int, like: Tensor) -> Tensor:
    places = torch.arange(size, device=like.device)
    return places == places[:, None]


def _correlation_factor(free: Tensor, shape: Shape, *_: object) -> Constrained:
    """Each entry takes a share, between -1 and 1, of the length that its row has left."""
    angles = _triangle(free, shape[-1], has_diagonal=False)
    losses = 2 * (math.log(2) - angles + logsigmoid(2 * angles))
    left = pad(losses.tril(-1).cumsum(-1)[..., :-1], (1, 0)) / 2
    shares = angles.tanh().masked_fill(_is_diagonal(shape[-1], free), 1)
    return shares * left.exp(), (losses + left).tril(-1).sum()


def _free_correlation_factor(value: Tensor, *_: object) -> Tensor:
    left = value.square().flip(-1).cumsum(-1).flip(-1).sqrt()
    return _rows_of(value / left, has_diagonal=False).atanh()


def _factor(free: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Also gives the diagonal's logarithms, as a matrix."""
    entries, is_diagonal = _triangle(free, size, has_diagonal=True), _is_diagonal(size, free)
    logarithms = entries.where(is_diagonal, 0)
    return logarithms.exp().where(is_diagonal, entries), logarithms


def _cholesky_factor(free: Tensor, shape: Shape, *_: object) -> Constrained:
    factor, logarithms = _factor(free, shape[-1])
    return factor, logarithms.sum()


def _free_cholesky_factor(value: Tensor, *_: object) -> Tensor:
    entries = value.log().where(_is_diagonal(value.shape[-1], value), value)
    return _rows_of(entries, has_diagonal=True)


def _positive_definite(free: Tensor, shape: Shape, *_: object) -> Constrained:
    factor, logarithms = _factor(free, shape[-1])
    powers = torch.arange(shape[-1] + 1, 1, -1, device=free.device)
    return (factor[..., None, :] * factor[..., None, :, :]).sum(-1), (powers * logarithms).sum()


def _free_positive_definite(value: Tensor, *_: object) -> Tensor:
    return _free_cholesky_factor(torch.linalg.cholesky_ex(value)[0])


class Transform(NamedTuple):
    constrain: Callable[[Tensor, Shape, Bound, Bound], Constrained]
    free: Callable[[Tensor, Bound, Bound], Tensor]
    # How many last axes it ties together, and from the length of those, how many values are free.
    rank: int
    count_free: Callable[[int], int]


TRANSFORMS = {
    "interval": Transform(_within, _free_within, 0, lambda _: 1),
    "ordered": Transform(_ordered, _free_ordered, 1, lambda n: n),
    "simplex": Transform(_simplex, _free_simplex, 1, lambda n: n - 1),
    "corr_cholesky": Transform(
        _correlation_factor, _free_correlation_factor, 2, lambda n: n * (n - 1) // 2
    ),
    "lower_cholesky": Transform(
        _cholesky_factor, _free_cholesky_factor, 2, lambda n: n * (n + 1) // 2
    ),
    "positive_definite": Transform(
        _positive_definite, _free_positive_definite, 2, lambda n: n * (n + 1) // 2
    ),
}
