"""One parameter of a point, from the ways in which users state its constraint."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributions import constraints

from fusewright.capture.python.observer import observed
from fusewright.mcmc.transforms import TRANSFORMS, Bound, Constrained, Shape

Tensor = torch.Tensor

_INTERVALS = (
    *(type(constraints.real), constraints.interval, constraints.half_open_interval),
    *(constraints.greater_than, constraints.greater_than_eq, constraints.less_than),
)
_KINDS = {
    type(getattr(constraints, kind, None)): kind
    for kind in TRANSFORMS
    if kind not in ("interval", "ordered")
}
_KINDS[type(constraints.positive_semidefinite)] = "positive_definite"
# How far a start may lie from a constraint that has no inside, such as a simplex.
_START_TOLERANCE = 1e-3


class Parameter(NamedTuple):
    name: str | None  # None if the point is one tensor
    shape: Shape
    kind: str = "interval"
    low: Bound = -math.inf
    high: Bound = math.inf
    # If its bounds come from other parameters: the function, or True in a run that was loaded.
    depends: Callable[..., Any] | bool = False

    @property
    def label(self) -> str:
        return "the point" if self.name is None else repr(self.name)

    @property
    def free_shape(self) -> Shape:
        transform = TRANSFORMS[self.kind]
        if not transform.rank:
            return self.shape
        return *self.shape[: -transform.rank], transform.count_free(self.shape[-1])

    def varies(self) -> Tensor:
        """Which of its values are not fixed by the constraint."""
        varies = torch.ones(self.shape, dtype=torch.bool, device="cpu")
        if self.kind in ("corr_cholesky", "lower_cholesky"):
            varies = varies.tril()
            varies[..., 0, 0] = self.kind == "lower_cholesky"
        return varies

    def given(self, others: dict[Any, Tensor]) -> Parameter:
        """With its bounds at these values of the other parameters."""
        if not callable(self.depends):
            return self
        try:
            stated = observed(self.depends, dict(others))
        except KeyError as error:
            raise ValueError(
                f"the bounds of {self.label} read {error}, which must be a parameter whose own "
                "bounds are fixed, or an earlier one"
            ) from None
        found = _stated(self, stated)
        if found.kind != "interval" or found.depends:
            raise ValueError(f"the function for {self.label} must return bounds, not {stated!r}")
        return found

    def constrain(self, free: Tensor) -> Constrained:
        return TRANSFORMS[self.kind].constrain(free, self.shape, self.low, self.high)

    def free(self, value: Tensor) -> Tensor:
        """It is not finite for a value outside the constraint."""
        free = TRANSFORMS[self.kind].free(value, self.low, self.high)
        if self.free_shape == self.shape:
            return free
        axes = tuple(range(-TRANSFORMS[self.kind].rank, 0))
        gaps = (self.constrain(free)[0] - value).abs().amax(axes) / value.abs().amax(axes)
        return free.where(gaps[..., None] < _START_TOLERANCE, math.nan)


def _bound(parameter: Parameter, stated: Any, open_end: float) -> Bound:
    if not isinstance(stated, Tensor):
        return open_end if stated is None else float(stated)
    sizes = zip(reversed(stated.shape), reversed(parameter.shape), strict=False)
    if stated.dim() > len(parameter.shape) or any(own not in (1, due) for own, due in sizes):
        raise ValueError(
            f"a bound of shape {tuple(stated.shape)} does not fit {parameter.label}, of shape "
            f"{parameter.shape}"
        )
    return stated


def _stated(bare: Parameter, stated: Any) -> Parameter:
    bare = Parameter(bare.name, bare.shape)
    while isinstance(stated, constraints.independent):
        stated = stated.base_constraint
    if isinstance(stated, _INTERVALS):
        stated = getattr(stated, "lower_bound", None), getattr(stated, "upper_bound", None)
    kind = stated if isinstance(stated, str) else _KINDS.get(type(stated))
    if stated is None:
        return bare
    if kind in ("positive", "positive_ordered"):
        return bare._replace(kind="interval" if kind == "positive" else "ordered", low=0.0)
    if kind in TRANSFORMS and kind != "interval":
        return bare._replace(kind=kind)
    if callable(stated) and not isinstance(stated, constraints.Constraint | type):
        return bare._replace(depends=stated)
    is_pair = isinstance(stated, tuple | list) and len(stated) == 2
    if is_pair and all(isinstance(end, numbers.Real | Tensor | None) for end in stated):
        low, high = _bound(bare, stated[0], -math.inf), _bound(bare, stated[1], math.inf)
        return bare._replace(low=low, high=high)
    names = '", "'.join(["positive", "positive_ordered", *list(TRANSFORMS)[1:]])
    raise ValueError(
        f'the constraint on {bare.label} is one of "{names}"; (low, high); a continuous one of '
        f"torch.distributions.constraints; or a function that gives bounds. It is not {stated!r}"
    )


def placed(parameter: Parameter, like: Tensor) -> Parameter:
    """With its bounds on the device and in the dtype of the chains."""
    low, high = (x.detach().to(like) if torch.is_tensor(x) else x for x in parameter[3:5])
    return parameter._replace(low=low, high=high)


def parameter_of(name: str | None, shape: Shape, stated: Any, like: Tensor) -> Parameter:
    found = placed(_stated(Parameter(name, shape), stated), like)
    rank = TRANSFORMS[found.kind].rank
    if len(shape) < rank or len(set(shape[len(shape) - rank :])) > 1 or 0 in found.free_shape:
        form = ("a vector", "a square matrix")[rank - 1]
        raise ValueError(
            f"{found.label} has shape {shape}, and so cannot be {found.kind}: that takes {form}, "
            "or a stack of them, with something left free"
        )
    has_room = found.low < found.high
    if not (has_room if isinstance(has_room, bool) else has_room.all()):
        raise ValueError(f"the bounds of {found.label} leave no room: {stated!r}")
    return found
