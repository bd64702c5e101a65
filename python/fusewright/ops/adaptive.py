"""Adaptive pools whose windows differ in size, as a gather and a reduction."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import product
from fusewright.core.storage import Array
from fusewright.ops.registry import Call


class UnequalWindows:
    def __init__(self, call: Call, x: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> None:
        """`pairs` are the extents of the operand and of the result, along each pooled axis."""
        self._call, self._graph, count = call, call.graph, len(pairs)
        lengths = [-(-given // wanted) + bool(given % wanted) for given, wanted in pairs]
        planes = product(call.layout.shape[:-count])
        self._shape = (planes, *(wanted for _, wanted in pairs), *lengths)
        self._axes = range(1 + count, 1 + 2 * count)
        self._is_inside = self._graph.constant(True, torch.bool)
        self._places = self._graph.constant(0, torch.int64)
        for axis, (given, wanted) in enumerate(pairs, 1):
            window = self._along(axis)
            place = (window * given).apply("div", wanted) + self._along(axis + count)
            last = ((window + 1) * given - 1).apply("div", wanted)
            self._is_inside &= place <= last
            # A shorter window repeats its last element.
            self._places = self._places * given + place.apply("minimum", last)
        positions = self._along(0) * math.prod(given for given, _ in pairs) + self._places
        source = call.memory.array(x).dense()
        self._values = call.widen(
            self._graph.add("gather", x.dtype, self._shape, [source, positions])
        )

    def _along(self, axis: int) -> Node:
        strides = tuple(int(other == axis) for other in range(len(self._shape)))
        counting = self._graph.add("iota", torch.int64, self._shape[axis : axis + 1])
        return counting.view(Layout(self._shape, strides))

    def _result(self, node: Node) -> Array:
        return Array(node, Layout.dense(self._call.layout.shape))

    def average(self) -> Array:
        total = self._is_inside.select(self._values, 0).reduce("sum", self._axes)
        return self._result(total / self._is_inside.to(total.dtype).reduce("sum", self._axes))

    def largest(self) -> list[Array]:
        """The values, and the place of each window's last NaN, or else of its first peak."""
        values, places = self._values, self._places
        peak = values.reduce("amax", self._axes)
        strides = (*Layout.dense(peak.shape).strides, *(0 for _ in self._axes))
        is_peak = values.apply("eq", peak.view(Layout(self._shape, strides)))
        first = is_peak.select(places, torch.iinfo(torch.int64).max).reduce("amin", self._axes)
        last_nan = values.apply("ne", values).select(places, -1).reduce("amax", self._axes)
        return [self._result(peak), self._result((last_nan < 0).select(first, last_nan))]
