"""The gradient of a pool: each element gathers from the few windows that may hold it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.storage import Array
from fusewright.ops.arrangement import coordinate
from fusewright.ops.indexing import picked
from fusewright.ops.registry import Call, translates
from fusewright.ops.windows import Window, windows_along

_MOST_WINDOWS = 27

# From each axis's position, the coordinates of one window, and its gradient: what the element gets.
Share = Callable[[list[Node], list[Node], Node], Node]


def _gathered(call: Call, gradient: torch.Tensor, windows: list[Window], share: Share) -> Array:
    frame, given = call.frame, call.memory.array(gradient)
    overlaps = [-(-window.span // window.stride) for window in windows]
    if math.prod(overlaps) > _MOST_WINDOWS:
        raise UnsupportedError("its windows overlap too much")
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
        total += is_held.select(
            share(places, holders, call.widen(picked(frame, given, holders))), 0
        )
    return frame.array(total)


def _of_max_pool(count: int, call: Call, gradient: Any, x: Any, *settings: Any) -> Array:
    size, stride, padding, dilation, _, indices = settings

    def share(places: list[Node], holders: list[Node], value: Node) -> Node:
        own = places[-count]
        for place, extent in zip(places[1 - count :], call.frame.shape[1 - count :], strict=True):
            own = own * call.graph.size(extent, torch.int64) + place
        return (
            picked(call.frame, call.memory.array(indices), holders)
            .apply("eq", own)
            .select(value, 0)
        )

    return _gathered(
        call,
        gradient,
        windows_along(x.dim(), count, size, stride or size, padding, dilation),
        share,
    )


def _of_average_pool(count: int, call: Call, gradient: Any, x: Any, *settings: Any) -> Array:
    size, stride, padding, _, with_padding, divisor = settings
    windows = windows_along(x.dim(), count, size, stride or size, padding, 1)

    def share(_places: list[Node], holders: list[Node], value: Node) -> Node:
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
