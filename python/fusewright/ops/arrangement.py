"""Ops that make, copy and rearrange tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Graph, Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Size, example
from fusewright.core.storage import Array
from fusewright.core.symbols import SYMBOLIC, node_of, size_of
from fusewright.ops.frame import Frame
from fusewright.ops.registry import Call, translates

_BUNDLE = 4


def _converted(call: Call, source: Any) -> Array:
    """A tensor or a number in the output's shape. Assigning it converts the dtype."""
    if isinstance(source, torch.Tensor):
        node = call.frame.read(call.memory.array(source))
        if call.memory.storage(source).by_value:
            node = call.graph.pointwise("copy", node.dtype, [node])
        return call.frame.array(node)
    if isinstance(source, SYMBOLIC):
        return call.frame.array(node_of(call.graph, source))
    return call.frame.array(call.graph.constant(source, call.dtype))


translates("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(
    lambda call, *_: call.zeros(0)
)
translates("zero", "zeros", "zeros_like", "new_zeros")(lambda call, *_: call.zeros(0))
translates("ones", "ones_like", "new_ones")(lambda call, *_: _converted(call, 1))
translates("full", "full_like", "new_full", "fill", "scalar_tensor")(
    lambda call, *args: _converted(call, args[-1])
)
translates("clone", "_to_copy")(_converted)
translates("copy")(lambda call, _target, source, _non_blocking: _converted(call, source))


def coordinate(graph: Graph, frame: Frame, axis: int) -> Node:
    """Each element's position along an axis."""
    shape = frame.shape
    steps = tuple(int(other == axis % len(shape)) for other in range(len(shape)))
    counts = graph.add("iota", torch.int64, (shape[axis],))
    return frame.read(Array(counts, Layout(shape, steps)))


def repeated(array: Array, order: tuple[int, ...], repeats: Sequence[int]) -> Array:
    """Each element so many times along each axis. It is a view, so kernels read it in vectors."""
    shape: list[Size] = []
    strides: list[Size] = []
    for axis in order:
        shape.append(array.shape[axis])
        strides.append(array.layout.strides[axis])
        if repeats[axis] > 1:
            shape.append(repeats[axis])
            strides.append(0)
    frame = Frame(tuple(n * times for n, times in zip(array.shape, repeats, strict=True)), order)
    node = array.node.view(Layout(tuple(shape), tuple(strides), array.layout.offset))
    return frame.array(node.strided(Layout.dense(frame.node_shape)))


def _coordinate(call: Call, axis: int) -> Node:
    return coordinate(call.graph, call.frame, axis)


@translates("arange")
def arange(call: Call, *bounds: Any) -> Array:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype = torch.int64
    if call.dtype.is_floating_point:
        dtype = working_dtype(call.dtype)
        dtype = torch.float64 if dtype == call.dtype and not call.draws.gpu else dtype
    offsets = _coordinate(call, 0).to(dtype) * call.read(call.frame, step, dtype)
    return call.frame.array(offsets + call.read(call.frame, start, dtype))


@translates("eye")
def eye(call: Call, *_: Any) -> Array:
    return call.frame.array(_coordinate(call, 0).apply("eq", _coordinate(call, 1)))


def _triangle(call: Call, x: torch.Tensor, diagonal: Any, *, upper: bool) -> Array:
    distance = _coordinate(call, -1) - _coordinate(call, -2)
    bound = call.read(call.frame, diagonal, torch.int64)
    inside = distance >= bound if upper else distance <= bound
    return call.frame.array(inside.select(call.frame.read(call.memory.array(x)), 0))


translates("tril")(lambda call, x, diagonal: _triangle(call, x, diagonal, upper=False))
translates("triu")(lambda call, x, diagonal: _triangle(call, x, diagonal, upper=True))


def _assembled(
    call: Call, frame: Frame, fill: Any, pieces: list[tuple[Array, dict[int, Size]]]
) -> Array:
    """The frame as `fill`, with each piece inserted at its starts."""
    whole = call.read(frame, fill, call.dtype).to(call.dtype).expand(frame.node_shape)
    for piece, starts in pieces:
        node = piece.dense(frame.order).to(call.dtype)
        whole = whole.insert(node, [starts.get(axis, 0) for axis in frame.order], is_join=True)
    return frame.array(whole)


def _joined(call: Call, frame: Frame, arrays: list[Array], axis: int) -> Array:
    start: Size = 0
    pieces = []
    for array in arrays:
        pieces.append((array, {axis: start}))
        start += array.shape[axis]
    return _assembled(call, frame, 0, pieces)


def _bundled(call: Call, arrays: list[Array], axis: int) -> Array:
    shape = list(call.frame.shape)
    shape[axis] = sum((array.shape[axis] for array in arrays[1:]), arrays[0].shape[axis])
    return _joined(call, Frame(tuple(shape), call.frame.order), arrays, axis)


def _concatenated(call: Call, arrays: list[Array], axis: int) -> Array:
    """A dense network joins ever more images, and a kernel's work grows with their number. So they
    go in bundles, which later joins share."""
    frame, axis = call.frame, axis % len(call.frame.shape)
    arrays = [array for array in arrays if array.layout.elements != 0]
    loose: list[Array] = []
    while call.draws.gpu and len(frame.shape) > 3 and len(arrays) > _BUNDLE:
        starts = range(0, len(arrays) - _BUNDLE + 1, _BUNDLE)
        loose = arrays[len(starts) * _BUNDLE :] + loose
        arrays = [_bundled(call, arrays[n : n + _BUNDLE], axis) for n in starts]
    return _joined(call, frame, arrays + loose, axis)


@translates("cat")
def cat(call: Call, tensors: list[torch.Tensor], axis: int) -> Array:
    return _concatenated(call, [call.memory.array(tensor) for tensor in tensors], axis)


@translates("stack")
def stack(call: Call, tensors: list[torch.Tensor], axis: int) -> Array:
    arrays = [call.memory.array(tensor.unsqueeze(axis)) for tensor in tensors]
    return _concatenated(call, arrays, axis)


@translates("constant_pad_nd")
def pad(call: Call, x: torch.Tensor, widths: list[Any], value: Any) -> Array:
    node, layout = call.memory.array(x)
    starts: dict[int, Size] = {}
    for pair in range(len(widths) // 2):
        axis, before = x.dim() - 1 - pair, size_of(widths[2 * pair])
        # On a symbolic width, the comparison records a condition.
        cut_before, cut_after = (
            size_of(-n) if n < 0 else 0 for n in widths[2 * pair : 2 * pair + 2]
        )
        length = layout.shape[axis] - cut_before - cut_after
        if example(length) < 0:
            raise UnsupportedError("it crops more than the tensor has")
        layout, starts[axis] = layout.sliced(axis, cut_before, length), before + cut_before
    return _assembled(call, call.frame, value, [(Array(node, layout), starts)])


@translates("flip")
def flip(call: Call, x: torch.Tensor, axes: list[int]) -> Array:
    node, (shape, strides, offset) = call.memory.array(x)
    flipped = list(strides)
    for axis in axes if shape else ():
        offset += (shape[axis] - 1) * strides[axis]
        flipped[axis] = -strides[axis]
    return Array(node, Layout(shape, tuple(flipped), offset))


@translates("repeat")
def repeat(call: Call, x: torch.Tensor, repeats: list[Any]) -> Array:
    node, layout = call.memory.array(x)
    layout = layout.broadcast((1,) * (len(repeats) - x.dim()) + layout.shape)
    axes = [
        axis
        for count, size, stride in zip(repeats, layout.shape, layout.strides, strict=True)
        for axis in ((size_of(count), 0), (size, stride))
        if axis[0] != 1
    ]
    tiled = Layout(tuple(a[0] for a in axes), tuple(a[1] for a in axes), layout.offset)
    return Array(node.view(tiled), Layout.dense(call.frame.shape))
