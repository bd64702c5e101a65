"""The gradient of a pool. Mostly, each element gathers from the few windows that may hold it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import row_major
from fusewright.core.sizes import product
from fusewright.core.storage import Array
from fusewright.ops.arrangement import coordinate, repeated
from fusewright.ops.frame import Frame
from fusewright.ops.indexing import picked
from fusewright.ops.meeting_sums import adds_floats
from fusewright.ops.registry import Call, translates
from fusewright.ops.windows import Window, windows_along

_MOST_WINDOWS = 27
_INDEX_DTYPES = torch.int16, torch.int32, torch.int64

# From the coordinates of one window, and its gradient: what the element gets.
Share = Callable[[list[Node], Node], Node]


def _overlaps(windows: list[Window]) -> list[int]:
    overlaps = [-(-window.span // window.stride) for window in windows]
    if math.prod(overlaps) > _MOST_WINDOWS:
        raise UnsupportedError("its windows overlap too much")
    return overlaps


def _gathered(call: Call, gradient: torch.Tensor, windows: list[Window], share: Share) -> Array:
    frame, given = call.frame, call.memory.array(gradient)
    overlaps = _overlaps(windows)
    places = [coordinate(call.graph, frame, axis) for axis in range(len(windows))]
    total = call.read(frame, 0, call.dtype)
    for steps in itertools.product(*map(range, overlaps)):
        holders, is_held = [], call.graph.constant(True, torch.bool)
        for place, window, back, count in zip(places, windows, steps, given.shape, strict=True):
            if window == Window():
                holders.append(place)
                continue
            holder = (place + window.padding).apply("div", window.stride) - back
            is_held &= (holder >= 0) & (holder < call.graph.size(count, torch.int64))
            is_held &= place + window.padding - holder * window.stride < window.span
            holders.append(holder)
        total += is_held.select(share(holders, call.widen(picked(frame, given, holders))), 0)
    return frame.array(total)


def _holders(frame: Frame, pooled: Array, windows: list[Window], filler: int) -> list[Node]:
    """For each window that may hold an element, its value there, or `filler` if there is none."""
    overlaps = _overlaps(windows)
    counts = [
        overlap + (extent - 1 + window.padding) // window.stride
        if isinstance(extent, int)
        else extent
        for extent, window, overlap in zip(frame.shape, windows, overlaps, strict=True)
    ]
    padded = Frame(tuple(counts), frame.order)
    piece = pooled.dense(frame.order)
    whole = piece.like(filler).expand(padded.node_shape)
    whole = whole.insert(piece, [overlaps[axis] - 1 for axis in frame.order], is_join=True)
    stored = padded.array(whole.graph.pointwise("copy", whole.dtype, [whole]))
    node, layout = repeated(stored, frame.order, [window.stride for window in windows])
    found = []
    for steps in itertools.product(*map(range, overlaps)):
        part = layout
        for axis, (window, step) in enumerate(zip(windows, steps, strict=True)):
            part = part.sliced(axis, window.padding + step * window.stride, frame.shape[axis])
        found.append(frame.read(Array(node, part)))
    return found[::-1]


def _scattered(call: Call, gradient: torch.Tensor, places: Array, count: int) -> Array:
    """A CPU is slow to gather, and adds each window's gradient at its place as eager does."""
    frame, graph = call.frame, call.graph
    pooled, strides = Frame(places.shape, frame.order), frame.layout.strides
    slots = pooled.read(places) * graph.size(strides[-1], torch.int64)
    for axis, stride in enumerate(strides[:-count]):
        slots += coordinate(graph, pooled, axis) * graph.size(stride, torch.int64)
    values = call.read(pooled, gradient, call.dtype).expand(pooled.node_shape)
    zeros = values.like(0).expand(frame.node_shape)
    return frame.array(zeros.scatter(values, slots.expand(pooled.node_shape), "adds"))


def _of_max_pool(count: int, call: Call, gradient: Any, x: Any, *settings: Any) -> Array:
    size, stride, padding, dilation, _, indices = settings
    frame, space = call.frame, call.frame.shape[-count:]
    spacings = frame.layout.strides[-count:]
    if adds_floats(call) and spacings == tuple(n * spacings[-1] for n in row_major(space)):
        return _scattered(call, gradient, call.memory.array(indices), count)
    windows = windows_along(x.dim(), count, size, stride or size, padding, dilation)
    own = coordinate(call.graph, frame, -count)
    for axis in range(1 - count, 0):
        own = own * call.graph.size(frame.shape[axis], torch.int64) + coordinate(
            call.graph, frame, axis
        )
    places = call.memory.array(indices)
    if not isinstance(positions := product(space), int):

        def share(holders: list[Node], value: Node) -> Node:
            return picked(frame, places, holders).apply("eq", own).select(value, 0)

        return _gathered(call, gradient, windows, share)
    dtype = next(each for each in _INDEX_DTYPES if positions <= torch.iinfo(each).max)
    pooled = Frame(places.shape, frame.order)
    places, total = pooled.array(pooled.read(places).to(dtype)), call.read(frame, 0, call.dtype)
    values = _holders(frame, call.memory.array(gradient), windows, 0)
    for place, value in zip(_holders(frame, places, windows, -1), values, strict=True):
        total += place.apply("eq", own.to(dtype)).select(call.widen(value), 0)
    return frame.array(total)


def _of_average_pool(count: int, call: Call, gradient: Any, x: Any, *settings: Any) -> Array:
    size, stride, padding, _, with_padding, divisor = settings
    windows = windows_along(x.dim(), count, size, stride or size, padding, 1)

    def share(holders: list[Node], value: Node) -> Node:
        taps = holders[0].like(divisor or 1)
        for axis in () if divisor else range(-count, 0):
            window, margin = windows[axis], windows[axis].padding * with_padding
            start = holders[axis] * window.stride - window.padding
            end = (start + window.size).apply("minimum", int(x.shape[axis]) + margin)
            taps *= end - start.apply("maximum", -margin)
        return value / taps.to(value.dtype)

    return _gathered(call, gradient, windows, share)


def _of_adaptive_pool(count: int, call: Call, gradient: Any, x: Any) -> Array:
    pairs = list(zip(x.shape[-count:], gradient.shape[-count:], strict=True))
    if any(not wanted or given % wanted for given, wanted in pairs):
        raise UnsupportedError("its windows differ in size")
    sizes = [given // wanted for given, wanted in pairs]
    return _of_average_pool(count, call, gradient, x, sizes, sizes, 0, False, True, None)


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices_backward")(functools.partial(_of_max_pool, _count))
    translates(f"avg_pool{_count}d_backward")(functools.partial(_of_average_pool, _count))
    translates(f"_adaptive_avg_pool{_count}d_backward")(
        functools.partial(_of_adaptive_pool, _count)
    )
