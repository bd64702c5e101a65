"""A point's parameters, over the flat free vector that the chains move."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from fusewright.mcmc.parameters import Parameter, parameter_of
from fusewright.mcmc.transforms import Shape

Tensor = torch.Tensor
Point = Tensor | dict[str, Tensor]

MOST_DIMENSIONS = 1 << 20


def _pieces(flat: Tensor, shapes: Iterable[Shape]) -> list[Tensor]:
    shapes = list(shapes)
    pairs = zip(flat.split([math.prod(shape) for shape in shapes], -1), shapes, strict=True)
    return [piece.view((*flat.shape[:-1], *shape)) for piece, shape in pairs]


class Space(NamedTuple):
    parameters: tuple[Parameter, ...]

    @staticmethod
    def of(shapes: dict[Any, Shape], constraints: Any, like: Tensor) -> Space:
        """The one shape of a point that is a tensor has the name None."""
        if None in shapes:
            constraints = {None: constraints}
        elif not isinstance(constraints, Mapping | None):
            raise TypeError("constraints is a dict, as init is")
        constraints = constraints or {}
        if unknown := [name for name in constraints if name not in shapes]:
            raise ValueError(f"constraints names {unknown[0]!r}, which init does not")
        if (values := sum(map(math.prod, shapes.values()))) > MOST_DIMENSIONS:
            raise ValueError(f"a point has at most {MOST_DIMENSIONS} values, not {values}")
        return Space(
            tuple(parameter_of(n, shape, constraints.get(n), like) for n, shape in shapes.items())
        )

    @property
    def dimensions(self) -> int:
        return sum(math.prod(each.free_shape) for each in self.parameters)

    @property
    def values(self) -> int:
        """Of a constrained point."""
        return sum(math.prod(each.shape) for each in self.parameters)

    @property
    def form(self) -> Hashable:
        return tuple((each.name, each.shape, each.kind) for each in self.parameters)

    def _point(self, values: dict[Any, Tensor]) -> Point:
        if None in values:
            return values[None]
        return {str(each.name): values[each.name] for each in self.parameters}

    def unflatten(self, flat: Tensor) -> Point:
        """Views of the last axis, in the form of a point."""
        pieces = _pieces(flat, (each.shape for each in self.parameters))
        return self._point({each.name: x for each, x in zip(self.parameters, pieces, strict=True)})

    def constrain(self, free: Tensor) -> tuple[Point, Tensor, Tensor | float]:
        """One point, the same flat, and the log of the Jacobian."""
        pieces = _pieces(free, (each.free_shape for each in self.parameters))
        pairs = sorted(zip(self.parameters, pieces, strict=True), key=lambda x: bool(x[0].depends))
        values: dict[Any, Tensor] = {}
        jacobian: Tensor | float = 0.0
        for each, piece in pairs:
            values[each.name], own = each.given(values).constrain(piece)
            jacobian = jacobian + own
        flat = torch.cat([values[each.name].reshape(-1) for each in self.parameters])
        # Copies, so that the density may change them in place.
        return self._point({name: x.clone() for name, x in values.items()}), flat, jacobian

    def free(self, points: dict[Any, Tensor]) -> Tensor:
        """Of all the chains."""

        def of_dependent(each: Parameter) -> Tensor:
            return torch.func.vmap(lambda one: each.given(one).free(one[each.name]))(points)  # type: ignore[no-any-return]

        pieces = [of_dependent(x) if x.depends else x.free(points[x.name]) for x in self.parameters]
        return torch.cat([piece.reshape(len(piece), -1) for piece in pieces], 1).contiguous()

    def varies(self) -> Tensor:
        """For each value of a flat point, whether its constraint leaves it free to."""
        return torch.cat([each.varies().flatten() for each in self.parameters])

    def labels(self) -> list[str]:
        labels = []
        for each in self.parameters:
            places = torch.ones(each.shape, device="cpu").nonzero().tolist()
            labels += [f"{each.name or 'x'}{place or ''}" for place in places]
        return labels
