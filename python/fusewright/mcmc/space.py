"""A point's parameters and their constraints, over the flat free vector that the chains move."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.functional import logsigmoid

Tensor = torch.Tensor
Point = Tensor | dict[str, Tensor]

MOST_DIMENSIONS = 1 << 20
_MOST_RANK = 4


class Parameter(NamedTuple):
    name: str | None  # None if the point is one tensor
    shape: tuple[int, ...]
    low: float = -math.inf
    high: float = math.inf
    is_ordered: bool = False

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor | float]:
        """Of one point. Also gives the log of the Jacobian, but for a constant."""
        if self.is_ordered:
            steps = free[..., 1:]
            return torch.cat([free[..., :1], steps.exp()], -1).cumsum(-1), steps.sum()
        if math.isinf(self.low) and math.isinf(self.high):
            return free, 0.0
        if math.isinf(self.high):
            return self.low + free.exp(), free.sum()
        if math.isinf(self.low):
            return self.high - free.exp(), free.sum()
        value = (self.low + (self.high - self.low) * free.sigmoid()).clamp(max=self.high)
        return value, (2 * logsigmoid(free) - free).sum()

    def free(self, value: Tensor) -> Tensor:
        if self.is_ordered:
            return torch.cat([value[..., :1], value.diff().log()], -1)
        if math.isinf(self.low):
            return value if math.isinf(self.high) else (self.high - value).log()
        above = (value - self.low).log()
        return above if math.isinf(self.high) else above - (self.high - value).log()


def _parameter(name: str | None, shape: tuple[int, ...], constraint: Any) -> Parameter:
    label = "the point" if name is None else repr(name)
    if constraint is None:
        return Parameter(name, shape)
    if isinstance(constraint, str) and constraint == "positive":
        return Parameter(name, shape, 0.0)
    if isinstance(constraint, str) and constraint == "ordered":
        if not shape:
            raise ValueError(f"{label} is a scalar, and so cannot be ordered")
        return Parameter(name, shape, is_ordered=True)
    is_pair = isinstance(constraint, tuple | list) and len(constraint) == 2
    if not is_pair or not all(isinstance(end, int | float | None) for end in constraint):
        raise ValueError(
            f'the constraint on {label} is "positive", "ordered" or (low, high), not {constraint!r}'
        )
    low = -math.inf if constraint[0] is None else float(constraint[0])
    high = math.inf if constraint[1] is None else float(constraint[1])
    if not low < high:
        raise ValueError(f"the bounds of {label} leave no room: {constraint!r}")
    return Parameter(name, shape, low, high)


def _named_tensors(init: Any) -> dict[Any, Tensor]:
    named = dict(init) if isinstance(init, Mapping) else {None: init}
    if not named or not all(isinstance(value, Tensor) for value in named.values()):
        raise TypeError("init is a tensor, or a dict of tensors, with a leading axis of chains")
    if isinstance(init, Mapping) and not all(isinstance(name, str) for name in named):
        raise TypeError("the names in init are strings")
    first = next(iter(named.values()))
    for name, value in named.items():
        label = "init" if name is None else f"init[{name!r}]"
        if value.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{label} is float32 or float64, not {value.dtype}")
        if not (value.is_cpu or value.is_cuda):
            raise ValueError(f"{label} is on {value.device}, not on a CPU or a CUDA device")
        if not 1 <= value.dim() <= 1 + _MOST_RANK or not value.numel():
            raise ValueError(
                f"{label} has shape {tuple(value.shape)}: it needs an axis of chains, at most "
                f"{_MOST_RANK} more, and none that is empty"
            )
        if (value.shape[0], value.dtype, value.device) != (
            first.shape[0],
            first.dtype,
            first.device,
        ):
            raise ValueError(f"{label} differs from the first in its chains, dtype or device")
    return named


class Space(NamedTuple):
    parameters: tuple[Parameter, ...]

    @staticmethod
    def of(init: Any, constraints: Any) -> tuple[Space, Tensor]:
        """Also gives the chains' free positions."""
        named = _named_tensors(init)
        if None in named:
            constraints = {None: constraints}
        elif not isinstance(constraints, Mapping | None):
            raise TypeError("constraints is a dict, as init is")
        constraints = constraints or {}
        if unknown := [name for name in constraints if name not in named]:
            raise ValueError(f"constraints names {unknown[0]!r}, which init does not")
        parameters = [
            _parameter(n, tuple(x.shape[1:]), constraints.get(n)) for n, x in named.items()
        ]
        space = Space(tuple(parameters))
        if space.dimensions > MOST_DIMENSIONS:
            raise ValueError(
                f"a point has at most {MOST_DIMENSIONS} values, not {space.dimensions}"
            )
        pairs = zip(parameters, named.values(), strict=True)
        free = [each.free(x.detach()).reshape(x.shape[0], -1) for each, x in pairs]
        return space, torch.cat(free, 1).contiguous()

    @property
    def dimensions(self) -> int:
        return sum(math.prod(each.shape) for each in self.parameters)

    def _pieces(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([math.prod(each.shape) for each in self.parameters], -1)
        pairs = zip(pieces, self.parameters, strict=True)
        return [piece.view((*flat.shape[:-1], *each.shape)) for piece, each in pairs]

    def _point(self, values: list[Tensor]) -> Point:
        if self.parameters[0].name is None:
            return values[0]
        return {str(each.name): x for each, x in zip(self.parameters, values, strict=True)}

    def unflatten(self, flat: Tensor) -> Point:
        """Views of the last axis, in the form of a point."""
        return self._point(self._pieces(flat))

    def constrain(self, free: Tensor) -> tuple[Point, Tensor, Tensor | float]:
        """One point, the same flat, and the log of the Jacobian."""
        pairs = zip(self.parameters, self._pieces(free), strict=True)
        values, jacobians = zip(*(each.constrain(piece) for each, piece in pairs), strict=True)
        flat = torch.cat([value.reshape(-1) for value in values])
        # Copies, so that the density may change them in place.
        return self._point([value.clone() for value in values]), flat, sum(jacobians)

    def labels(self) -> list[str]:
        labels = []
        for each in self.parameters:
            places = torch.ones(each.shape, device="cpu").nonzero().tolist()
            labels += [f"{each.name or 'x'}{place or ''}" for place in places]
        return labels
