"""Nearest and linear interpolation, with positions rounded as PyTorch rounds them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusewright.core.errors import NeedsConstantError, UnsupportedError
from fusewright.core.graph import Graph, Node, working_dtype
from fusewright.core.sizes import Size
from fusewright.core.storage import Array
from fusewright.core.symbols import size_of
from fusewright.ops.arrangement import coordinate, repeated
from fusewright.ops.frame import Frame, Reduction
from fusewright.ops.indexing import picked
from fusewright.ops.registry import Call, translates

# A gradient looks at every output that may have read an input, up to so many along an axis.
_MOST_READERS = 256


class Axis(NamedTuple):
    """How the outputs along one axis read the inputs."""

    mode: str
    given: Size
    wanted: Size
    # Inputs for each output, unless that depends on run-time sizes.
    ratio: float | None
    aligns_corners: bool

    def _ratio_in(self, graph: Graph, dtype: torch.dtype) -> Node | float:
        if self.ratio is not None:
            return self.ratio
        old, new = (graph.size(n - self.aligns_corners, dtype) for n in (self.given, self.wanted))
        return old / new.apply("maximum", 1)

    def taps(self, place: Node, dtype: torch.dtype) -> list[tuple[Node, Node | None]]:
        """The inputs that the output at `place` reads, each with its weight."""
        last = place.graph.size(self.given - 1, torch.int64)
        ratio = self._ratio_in(place.graph, dtype if self.mode == "linear" else torch.float32)
        if self.mode != "linear":
            real = place.to(torch.float32) + 0.5 * (self.mode == "exact")
            return [((real * ratio).to(torch.int64).apply("minimum", last), None)]
        real = place.to(dtype)
        if self.aligns_corners:
            source = real * ratio
        else:
            source = (real + 0.5).apply("fma", ratio, -0.5).apply("maximum", 0)
        low = source.to(torch.int64).apply("minimum", last)
        share = (source - low.to(dtype)).apply("minimum", 1)
        return [(low, 1 - share), ((low + 1).apply("minimum", last), share)]


def _axes(
    mode: str, call: Call, given: Sequence[Any], wanted: Sequence[Any], *rest: Any
) -> list[Axis]:
    """`rest` is whether corners are aligned, if the mode is linear, and then the scale factors."""
    aligns, factors = (rest[0], rest[1:]) if mode == "linear" else (False, rest)
    if mode == "linear" and not call.dtype.is_floating_point:
        raise UnsupportedError("PyTorch interpolates integers in fixed point")
    if call.layout.elements == 0:
        raise UnsupportedError("it is empty")
    axes = []
    for sizes in zip(map(size_of, given), map(size_of, wanted), factors, strict=True):
        old, new, factor = sizes
        ratio = None
        if isinstance(old, int) and isinstance(new, int):
            ratio = (old - 1) / max(new - 1, 1) * (new > 1) if aligns else old / new
        if factor and factor > 0 and not aligns:
            is_exact = factor == int(factor) and new == old * int(factor)
            if ratio is None and not is_exact:
                raise NeedsConstantError
            if new in (old, 2 * old) and not is_exact:
                raise UnsupportedError(
                    "PyTorch's kernels disagree on a factor that the sizes belie"
                )
            ratio = 1 / factor
        axes.append(Axis(mode, old, new, ratio, aligns))
    return axes


def _repeats(axis: Axis) -> int:
    """How often an axis repeats each input, if that is a power of two, whose ratio is exact."""
    times = round(1 / axis.ratio) if axis.mode != "linear" and axis.ratio else 0
    is_exact = times.bit_count() == 1 and times * (axis.ratio or 0) == 1
    return times if is_exact and axis.wanted == axis.given * times else 0


def _upsample(mode: str, call: Call, x: torch.Tensor, sizes: Any, *rest: Any) -> Array:
    frame, table, dtype = call.frame, call.memory.array(x), working_dtype(call.dtype)
    axes = _axes(mode, call, x.shape[2:], sizes, *rest)
    if all(repeats := list(map(_repeats, axes))):
        return repeated(table, frame.order, [1, 1, *repeats])
    places = [coordinate(call.graph, frame, axis) for axis in range(x.dim())]
    taps = [axis.taps(place, dtype) for axis, place in zip(axes, places[2:], strict=True)]

    def blended(chosen: list[Node]) -> Node:
        if len(chosen) == len(places):
            return call.widen(picked(frame, table, chosen))
        terms = [
            blended([*chosen, index]) if weight is None else blended([*chosen, index]) * weight
            for index, weight in taps[len(chosen) - 2]
        ]
        return sum(terms[1:], terms[0])

    return frame.array(blended(places[:2]))


def _summed_along(call: Call, gradient: Array, position: int, axis: Axis) -> Array:
    """Each input adds up the shares of the outputs that may have read it."""
    if axis.ratio is None or not (isinstance(axis.given, int) and isinstance(axis.wanted, int)):
        raise NeedsConstantError
    reach = 1 + (axis.mode == "linear")
    count = min(math.ceil(reach / axis.ratio) + 4, axis.wanted) if axis.ratio else axis.wanted
    # The first and last inputs also take the outputs that lie beyond them.
    if axis.ratio:
        count = max(
            count, min(axis.wanted - math.floor((axis.given - reach) / axis.ratio) + 2, axis.wanted)
        )
    if count > _MOST_READERS:
        raise UnsupportedError("it enlarges too much")
    rank, dtype = len(gradient.shape), working_dtype(call.dtype)
    shape = (*gradient.shape[:position], axis.given, *gradient.shape[position + 1 :])
    readers = Reduction(Frame((*shape, count), (*call.frame.order, rank)), (rank,))
    *places, step = (coordinate(call.graph, readers.frame, n) for n in range(rank + 1))
    own = places[position]
    start = (own - (reach - 1)).to(torch.float64) * (1 / axis.ratio if axis.ratio else 0)
    first = (start.to(torch.int64) - 2).apply("minimum", axis.wanted - count).apply("maximum", 0)
    places[position] = first + step
    value = picked(readers.frame, gradient, places).to(dtype)
    terms = [
        index.apply("eq", own).select(value if weight is None else value * weight, 0)
        for index, weight in axis.taps(places[position], dtype)
    ]
    return readers.result(readers.reduce("sum", sum(terms[1:], terms[0])), shape)


def _gradient(mode: str, call: Call, gradient: Any, sizes: Any, shape: Any, *rest: Any) -> Array:
    array = call.memory.array(gradient)
    for position, axis in enumerate(_axes(mode, call, shape[2:], sizes, *rest), 2):
        array = _summed_along(call, array, position, axis)
    return array


_MODES = {f"upsample_nearest{count}d": "nearest" for count in (1, 2, 3)}
_MODES |= {f"_upsample_nearest_exact{count}d": "exact" for count in (1, 2, 3)}
_MODES |= {f"upsample_{name}": "linear" for name in ("linear1d", "bilinear2d", "trilinear3d")}
for _name, _mode in _MODES.items():
    translates(_name)(functools.partial(_upsample, _mode))
    translates(f"{_name}_backward")(functools.partial(_gradient, _mode))
