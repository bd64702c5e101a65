"""Ops that take positions from a tensor. A position out of range is an error, as in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Graph, Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Size
from fusewright.core.storage import Array
from fusewright.core.symbols import size_of
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame
from fusewright.ops.registry import Call, translates


def checked(index: Node, extent: Size) -> Node:
    node = index.to(torch.int64).apply("checked", index.graph.size(extent, torch.int64))
    index.graph.checks.append(node)
    return node


def required(holds: Node, value: Node) -> Node:
    """`value`, in a run that fails wherever a condition does not hold."""
    return checked(holds.apply("eq", False), 1).apply("eq", 0).select(value, 0)


def position_in(graph: Graph, layout: Layout, axes: list[Node]) -> Node:
    position = graph.size(layout.offset, torch.int64)
    for along, stride in zip(axes, layout.strides, strict=True):
        position = position + along * graph.size(stride, torch.int64)
    return position


def picked(frame: Frame, table: Array, axes: list[Node]) -> Node:
    """The table's elements at these coordinates, which are nodes in the frame."""
    if table.layout.elements == 0 or 0 in frame.shape:
        raise UnsupportedError("its table or its result is empty")
    graph, shape = table.node.graph, frame.node_shape
    position = position_in(graph, table.layout, axes).expand(shape)
    return graph.add("gather", table.dtype, shape, [table.node, position])


def with_axes(array: Array, before: int, after: int) -> Array:
    shape, strides, offset = array.layout
    padded = (1,) * before + shape + (1,) * after, (0,) * before + strides + (0,) * after
    return Array(array.node, Layout(*padded, offset))


@translates("embedding")
def embedding(call: Call, weight: torch.Tensor, indices: torch.Tensor, *_: Any) -> Array:
    table, frame = call.memory.array(weight), call.frame
    rows = frame.read(with_axes(call.memory.array(indices), 0, 1))
    axes = [checked(rows, table.shape[0]), coordinate(call.graph, frame, -1)]
    return frame.array(picked(frame, table, axes))


def _along(call: Call, x: torch.Tensor, axis: int, index: Array) -> Array:
    if not x.dim() or len(index.shape) != x.dim():
        raise UnsupportedError("its ranks differ, or are 0")
    table, frame = call.memory.array(x), call.frame
    axes = [coordinate(call.graph, frame, other) for other in range(x.dim())]
    axes[axis] = checked(frame.read(index), table.shape[axis])
    return frame.array(picked(frame, table, axes))


@translates("gather")
def gather(call: Call, x: Any, axis: int, index: Any, sparse_grad: bool = False) -> Array:
    return _along(call, x, axis, call.memory.array(index))


@translates("index_select")
def index_select(call: Call, x: torch.Tensor, axis: int, index: torch.Tensor) -> Array:
    before = axis % max(x.dim(), 1)
    return _along(call, x, axis, with_axes(call.memory.array(index), before, x.dim() - before - 1))


def indexed(
    call: Call, shape: Shape, indices: list[Any], order: Sequence[int] = ()
) -> tuple[Frame, list[Node]]:
    """The frame of `x[indices]`, and in it the coordinate along each axis of x."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        raise UnsupportedError("it takes a mask, or no index")
    common = tuple(map(size_of, torch.broadcast_shapes(*(each.shape for each in given.values()))))
    others = [axis for axis in range(len(shape)) if axis not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [shape[axis] for axis in others]
    whole = (*sizes[:start], *common, *sizes[start:])
    frame, axes = Frame(whole, tuple(order or range(len(whole)))), {}
    for place, axis in enumerate(others):
        axes[axis] = coordinate(call.graph, frame, place + len(common) * (place >= start))
    for axis, index in given.items():
        placed = call.memory.array(index).dense().to(torch.int64)
        wrapped = (placed < 0).select(placed + call.graph.size(shape[axis], torch.int64), placed)
        along = with_axes(Array.of(checked(wrapped, shape[axis])), 0, len(others) - start)
        axes[axis] = frame.read(along)
    return frame, [axes[axis] for axis in range(len(shape))]


@translates("index")
def index(call: Call, x: torch.Tensor, indices: list[Any]) -> Array:
    table = call.memory.array(x)
    frame, axes = indexed(call, table.shape, indices, call.frame.order)
    return frame.array(picked(frame, table, axes))
