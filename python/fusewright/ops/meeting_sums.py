"""Adds up terms that meet at run-time positions, with the same bits on every run."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Size, product
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame
from fusewright.ops.indexing import position_in
from fusewright.ops.registry import Call

# Up to so many, on a CPU and on a GPU, one kernel compares each term's position with all others'.
_MOST_COMPARISONS = {False: 1 << 12, True: 1 << 22}
_MOST_RANK = 8
# A sum's count of negative infinities is kept above its count of positive ones.
_UPPER_HALF = 1 << 32


class Terms(NamedTuple):
    """Nodes in a row-major frame."""

    frame: Frame
    values: Node
    positions: Node
    # Those that meet differ along these axes alone.
    axes: list[int]
    # Those that differ along them alone meet if they have one key. Keys lie below `key_count`.
    keys: Node
    key_count: Size
    # Whether the keys are the same along the other axes.
    are_keys_shared: bool

    @property
    def most_that_meet(self) -> Size:
        return product([self.frame.shape[axis] for axis in self.axes])


def _at(table: Node, positions: Node) -> Node:
    return table.graph.add("gather", table.dtype, positions.shape, [table, positions])


def _zeros(model: Node, shape: Shape) -> Node:
    return model.like(0).expand(shape)


def _in_fixed_point(terms: Terms, slots: Node, shape: Shape) -> Node:
    """Integers add up alike in any order. A sum's unit follows from its largest term."""
    values, graph = terms.values, slots.graph
    size = abs(values)
    exponent = size.apply("log2").apply("floor").apply("maximum", -126).apply("minimum", 127)
    bounds = (size < math.inf).select(exponent.apply("exp2"), size)
    units = _zeros(values, shape).scatter(bounds, slots, "keeps_largest")
    count = graph.size(terms.most_that_meet, torch.float32)
    room = (60 - count.apply("log2").apply("ceil")).apply("exp2")

    unit = _at(units, slots)
    marks = [values.apply("eq", end).to(torch.int64) for end in (math.inf, -math.inf)]
    steps = (values / unit * room).apply("round").to(torch.int64)
    steps = (unit < math.inf).select(steps, marks[0] + marks[1] * _UPPER_HALF)
    sums = _zeros(steps, shape).scatter(steps, slots, "adds")

    rises, falls = (sums & (_UPPER_HALF - 1)).apply("ne", 0), sums >= _UPPER_HALF
    unbounded = rises.select(units, 0) - falls.select(units, 0)
    beyond = units.apply("eq", math.inf).select(unbounded, units)
    return (units < math.inf).select(sums.to(torch.float32) / room * units, beyond)


def adds_floats(call: Call) -> bool:
    """Only a CPU can add them in order, and a saved plan may run on either device."""
    return call.has_pytorch and not call.draws.gpu


def sums_in_slots(call: Call, terms: Terms, slots: Node, shape: Shape) -> Node:
    """An array of the sums of the terms in each slot."""
    values = terms.values
    if not values.dtype.is_floating_point:
        wide = values.to(torch.int64)
        return _zeros(wide, shape).scatter(wide, slots, "adds").to(values.dtype)
    if adds_floats(call):
        return _zeros(values, shape).scatter(values, slots, "adds")
    if values.dtype != torch.float32:
        raise UnsupportedError("it adds many terms in float64")
    return _in_fixed_point(terms, slots, shape)


def can_compare_all(call: Call, terms: Terms) -> bool:
    count, size = terms.most_that_meet, terms.frame.layout.elements
    return count == 1 or (
        isinstance(count, int)
        and isinstance(size, int)
        and count * size <= _MOST_COMPARISONS[call.draws.gpu is not None]
        and len(terms.frame.shape) + len(terms.axes) <= _MOST_RANK
    )


def _by_comparing_all(terms: Terms) -> Node:
    frame, axes, positions = terms.frame, terms.axes, terms.positions
    own, shape = frame.layout.strides, (*frame.shape, *(frame.shape[axis] for axis in axes))
    others = tuple(0 if axis in axes else stride for axis, stride in enumerate(own))
    pairs = (
        Layout(shape, (*own, *[0] * len(axes))),
        Layout(shape, (*others, *(own[axis] for axis in axes))),
    )
    meets = positions.view(pairs[0]).apply("eq", positions.view(pairs[1]))
    return meets.select(terms.values.view(pairs[1]), 0).reduce("sum", range(len(own), len(shape)))


def _shared_slots(terms: Terms) -> Node:
    """For each term, the place in the frame of one that it meets: the same for all that meet."""
    frame, graph = terms.frame, terms.values.graph
    places = [coordinate(graph, frame, axis) for axis in range(len(frame.shape))]
    zero = graph.constant(0, torch.int64)
    along, across = (
        position_in(
            graph,
            frame.layout,
            [place if (n in terms.axes) == is_along else zero for n, place in enumerate(places)],
        ).expand(frame.shape)
        for is_along in (True, False)
    )
    once = frame.layout.permuted(terms.axes) if terms.are_keys_shared else frame.layout
    keys = terms.keys.expand(frame.shape)
    chosen = _zeros(zero, (terms.key_count,)).scatter(along.view(once), keys.view(once))
    return _at(chosen, keys) + across


def totals(call: Call, terms: Terms) -> Node:
    """For each term, the sum of all that have its position."""
    if terms.most_that_meet == 1:
        return terms.values
    if can_compare_all(call, terms):
        return _by_comparing_all(terms)
    slots = _shared_slots(terms)
    return _at(sums_in_slots(call, terms, slots, terms.frame.shape), slots)
