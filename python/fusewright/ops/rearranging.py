"""Ops that join or overwrite views of one tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.errors import NeedsConstantError, UnsupportedError
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Size
from fusewright.core.storage import Array
from fusewright.core.symbols import size_of
from fusewright.ops.frame import Frame
from fusewright.ops.registry import Call, translates

aten = torch.ops.aten


def _constant(size: Size) -> int:
    if not isinstance(size, int):
        raise NeedsConstantError
    return size


def _end_to_end(call: Call, source: Array, axis: int, pieces: list[Layout]) -> Array:
    """Views of one node, joined along an axis in the output's order of memory."""
    length = sum(piece.shape[axis] for piece in pieces)
    frame = Frame((*source.shape[:axis], length, *source.shape[axis + 1 :]), call.frame.order)
    whole = source.node.like(0).expand(frame.node_shape)
    start: Size = 0
    for piece in filter(lambda piece: piece.elements != 0, pieces):
        starts = [start if other == axis else 0 for other in frame.order]
        whole = whole.insert(Array(source.node, piece).dense(frame.order), starts, is_join=True)
        start += piece.shape[axis]
    return frame.array(whole)


def _run(layout: Layout, axis: int, first: Size, count: int, step: int) -> Layout:
    """`count` elements along an axis, from the `first` on."""
    strides = (*layout.strides[:axis], layout.strides[axis] * step, *layout.strides[axis + 1 :])
    return layout.sliced(axis, first, count)._replace(strides=strides)


def _cut(extent: int | torch.SymInt, shift: int) -> Size:
    """The element that a roll brings to the front. Comparing a run-time extent guards it."""
    length = size_of(extent)
    if isinstance(length, int) or extent <= abs(shift):
        return -shift % int(extent)
    return length - shift if shift > 0 else -shift


@translates("roll")
def roll(call: Call, x: torch.Tensor, shifts: list[Any], axes: list[int]) -> Array:
    array = call.memory.array(x)
    if not x.dim() or array.layout.elements == 0:
        return array
    if not axes:
        flat = array.dense().view(Layout.dense((_constant(array.layout.elements),)))
        count = _constant(flat.shape[0])
        twice = flat.view(Layout((2, count), (0, 1)))
        rolled = twice.view(Layout((count,), (1,), -_constant(size_of(shifts[0])) % count))
        return Array(rolled, Layout.dense(array.shape))
    for shift, given in zip(shifts, axes, strict=True):
        axis, layout = given % x.dim(), array.layout
        length, cut = layout.shape[axis], _cut(x.shape[axis], _constant(size_of(shift)))
        pieces = [layout.sliced(axis, cut, length - cut), layout.sliced(axis, 0, cut)]
        array = _end_to_end(call, array, axis, pieces)
    return array


def _margins(x: torch.Tensor, widths: list[Any]) -> list[tuple[int, int, int]]:
    """Each padded axis, with its widths before and after."""
    numbers = [_constant(size_of(width)) for width in widths]
    pairs = zip(numbers[::2], numbers[1::2], strict=True)
    return [(x.dim() - 1 - number, *pair) for number, pair in enumerate(pairs)]


def _pad(mirrors: int, call: Call, x: torch.Tensor, widths: list[Any]) -> Array:
    array = call.memory.array(x)
    if 0 in (call.layout.elements, array.layout.elements):
        raise UnsupportedError("it is empty")
    for axis, before, after in _margins(x, widths):
        layout, length = array.layout, array.shape[axis]
        front, back = max(before, 0), max(after, 0)
        pieces = [
            _run(layout, axis, mirrors * front, front, -mirrors),
            layout,
            _run(layout, axis, length - 1 - mirrors, back, -mirrors),
        ]
        node, padded = _end_to_end(call, array, axis, pieces)
        array = Array(node, padded.sliced(axis, front - before, before + length + after))
    return array


def _pad_gradient(mirrors: int, gradient: torch.Tensor, x: torch.Tensor, widths: list[Any]) -> Any:
    if not (gradient.numel() and x.numel()):
        return None
    gradient = aten.constant_pad_nd(gradient, [max(-width, 0) for width in widths])
    for axis, before, after in _margins(x, widths):
        length, counts = x.shape[axis], (max(before, 0), max(after, 0))
        front, inside, back = gradient.split([counts[0], length, counts[1]], axis)
        gradient = inside.clone()
        for margin, is_front in ((front, True), (back, False)):
            if margin.shape[axis]:
                added = margin.flip(axis) if mirrors else margin.sum(axis, keepdim=True)
                count = added.shape[axis]
                gradient.narrow(
                    axis, mirrors if is_front else length - mirrors - count, count
                ).add_(added)
    return gradient


# Traced as other ops.
FORMULAS: dict[Any, Callable[..., Any]] = {}
for _count in (1, 2, 3):
    for _kind, _mirrors in (("replication", 0), ("reflection", 1)):
        translates(f"{_kind}_pad{_count}d")(functools.partial(_pad, _mirrors))
        _backward = getattr(aten, f"{_kind}_pad{_count}d_backward").default
        FORMULAS[_backward] = functools.partial(_pad_gradient, _mirrors)


def _reordered(call: Call, x: torch.Tensor, split: list[Any], order: list[int]) -> Array:
    """Splits the last three axes into five, permutes those, and merges them as the output's."""
    if call.layout.elements == 0:
        return call.zeros(0)
    leading = x.dim() - 3
    view = x.view(*x.shape[:leading], *split).permute(
        *range(leading), *(leading + n for n in order)
    )
    return call.memory.array(view).reshaped(call.layout.shape)


@translates("pixel_shuffle")
def pixel_shuffle(call: Call, x: torch.Tensor, factor: int) -> Array:
    channels, height, width = x.shape[-3:]
    split = [channels // factor**2, factor, factor, height, width]
    return _reordered(call, x, split, [0, 3, 1, 4, 2])


@translates("pixel_unshuffle")
def pixel_unshuffle(call: Call, x: torch.Tensor, factor: int) -> Array:
    channels, height, width = x.shape[-3:]
    split = [channels, height // factor, factor, width // factor, factor]
    return _reordered(call, x, split, [0, 2, 4, 1, 3])


def _overwritten(
    view: Any, call: Call, x: torch.Tensor, source: torch.Tensor, *place: Any
) -> Array:
    memory, output = call.memory, call.outputs[0]
    target = view(output, *place)
    if target.shape != source.shape:
        raise UnsupportedError("its source differs in shape from the place that it fills")
    memory.assign(output, memory.array(x))
    memory.assign(target, memory.array(source))
    return memory.array(output)


translates("slice_scatter")(functools.partial(_overwritten, aten.slice))
translates("select_scatter")(functools.partial(_overwritten, aten.select))
translates("diagonal_scatter")(functools.partial(_overwritten, aten.diagonal))
