"""Ops that make, copy and rearrange tensors."""

from __future__ import annotations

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


def _assembled(call: Call, fill: Any, pieces: list[tuple[Array, dict[int, Size]]]) -> Array:
    """The output as `fill`, with each piece inserted at its starts."""
    frame = call.frame
    whole = call.read(frame, fill, call.dtype).to(call.dtype).expand(frame.node_shape)
    for piece, starts in pieces:
        node = piece.dense(frame.order).to(call.dtype)
        whole = whole.insert(node, [starts.get(axis, 0) for axis in frame.order], is_join=True)
    return frame.array(whole)


def _joined(call: Call, arrays: list[Array], axis: int) -> Array:
    axis %= len(call.frame.shape)
    start: Size = 0
    pieces = []
    for array in arrays:
        if array.layout.elements != 0:
            pieces.append((array, {axis: start}))
            start += array.shape[axis]
    return _assembled(call, 0, pieces)


@translates("cat")
def cat(call: Call, tensors: list[torch.Tensor], axis: int) -> Array:
    return _joined(call, [call.memory.array(tensor) for tensor in tensors], axis)


@translates("stack")
def stack(call: Call, tensors: list[torch.Tensor], axis: int) -> Array:
    arrays = [call.memory.array(tensor.unsqueeze(axis)) for tensor in tensors]
    return _joined(call, arrays, axis)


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
    return _assembled(call, value, [(Array(node, layout), starts)])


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
