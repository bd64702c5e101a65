"""Ops that store or add values at positions that come from a tensor. They cost what they touch."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import example, product
from fusewright.core.storage import Array
from fusewright.core.symbols import hint_of, layout_of
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame
from fusewright.ops.indexing import checked, indexed, position_in, with_axes
from fusewright.ops.meeting_sums import Terms, can_compare_all, sums_in_slots, totals
from fusewright.ops.registry import Call, translates

# An embedding's gradient may compare every index with every row of the table.
_MOST_TABLE_COMPARISONS = 1 << 22


def _is_in_place(call: Call) -> bool:
    return bool(call.func.overloadpacket.__name__.endswith("_"))


def _base(call: Call, x: torch.Tensor) -> Array:
    """What is updated: in place, all of x's storage; otherwise x, as the result will lie."""
    array = call.memory.array(x)
    if array.layout.elements == 0 or not x.dim():
        raise UnsupportedError("its tensor is empty, or has no axes")
    return array if _is_in_place(call) else call.frame.array(call.frame.read(array))


class _Sums(NamedTuple):
    # Of the frame: values that differ only along these may meet.
    axes: list[int]
    # Of the base: those whose coordinates come from tensors.
    indexed: list[int]
    # Whether those coordinates are the same along the frame's other axes.
    are_shared: bool = True


def _added(call: Call, base: Array, terms: Terms) -> Node:
    """A base that is no larger than the terms is rewritten whole."""
    node, frame = base.node, terms.frame
    is_small = example(product(node.shape)) <= example(frame.layout.elements)
    if is_small and not can_compare_all(call, terms):
        sums = sums_in_slots(call, terms, terms.positions, node.shape)
        return sums.apply("eq", 0).select(node, (call.widen(node) + sums).to(node.dtype))
    old = call.graph.add("gather", node.dtype, frame.shape, [node, terms.positions])
    return node.scatter((call.widen(old) + totals(call, terms)).to(node.dtype), terms.positions)


def _updated(
    call: Call, base: Array, frame: Frame, axes: list[Node], values: Node, sums: _Sums | None
) -> Array:
    """`axes` are the coordinates in the base, and `frame` is row-major. With `sums`, it adds."""
    if 0 in frame.shape:
        raise UnsupportedError("it has no values")
    positions = position_in(call.graph, base.layout, axes).expand(frame.shape)
    values = values.expand(frame.shape)
    if sums is None:
        if call.memory.depend_on(torch._C._get_deterministic_algorithms):
            raise UnsupportedError(
                "deterministic algorithms ask that the last of equal indices wins"
            )
        return Array(base.node.scatter(values.to(base.dtype), positions), base.layout)
    if base.dtype == torch.bool:
        raise UnsupportedError("it adds booleans")
    space = Layout.dense([base.shape[axis] for axis in sums.indexed])
    keys = position_in(call.graph, space, [axes[axis] for axis in sums.indexed])
    terms = Terms(frame, values, positions, sums.axes, keys, space.elements, sums.are_shared)
    return Array(_added(call, base, terms), base.layout)


def _row_major(shape: Any) -> Frame:
    return Frame(tuple(shape), tuple(range(len(shape))))


def _values(call: Call, frame: Frame, x: torch.Tensor, values: Any) -> Node:
    if isinstance(values, torch.Tensor) and (
        values.dtype != x.dtype or values.dim() > len(frame.shape)
    ):
        raise UnsupportedError("its values have another dtype, or further axes")
    return call.read(frame, values, x.dtype)


@translates("index_put", "_index_put_impl")
def index_put(
    call: Call, x: Any, indices: list[Any], values: Any, adds: bool, _unsafe: bool = False
) -> Array:
    base = _base(call, x)
    frame, axes = indexed(call, base.shape, indices)
    given = [axis for axis, index in enumerate(indices) if index is not None]
    start = given[0] if given[-1] - given[0] < len(given) else 0
    end = start + len(frame.shape) - x.dim() + len(given)
    sums = _Sums(list(range(start, end)), given) if adds else None
    return _updated(call, base, frame, axes, _values(call, frame, x, values), sums)


def _along(
    call: Call, x: Any, axis: int, index: Any, source: Any, *, adds: bool, alpha: Any = 1
) -> Array:
    """`index_copy`, `index_add` and, with a number as the source, `index_fill`."""
    base = _base(call, x)
    axis, is_fill = axis % x.dim(), not isinstance(source, torch.Tensor) or not source.dim()
    indices = call.memory.array(index).reshaped((layout_of(index).elements,))
    frame = _row_major((*base.shape[:axis], *indices.shape, *base.shape[axis + 1 :]))
    if not is_fill and layout_of(source).shape != frame.shape:
        raise UnsupportedError("its source has another shape than its index picks")
    axes = [coordinate(call.graph, frame, other) for other in range(x.dim())]
    chosen = frame.read(with_axes(indices, axis, x.dim() - axis - 1)).to(torch.int64)
    if "fill" in call.func.__name__:
        chosen = (chosen < 0).select(
            chosen + call.graph.size(base.shape[axis], torch.int64), chosen
        )
    axes[axis] = checked(chosen, base.shape[axis])
    values = _values(call, frame, x, source)
    values = values if alpha == 1 else values * call.read(frame, alpha, x.dtype)
    return _updated(call, base, frame, axes, values, _Sums([axis], [axis]) if adds else None)


translates("index_copy", "index_fill")(functools.partial(_along, adds=False))
translates("index_add")(functools.partial(_along, adds=True))


def _one_for_each_line(
    call: Call, x: Any, axis: int, index: Any, source: Any, *, adds: bool
) -> Array | None:
    """A pointwise form, which fuses with what is round it. The gradients of `max` and of
    cross-entropy have it."""
    frame, positions = call.frame, call.memory.array(index)
    lines = tuple(1 if n == axis % max(x.dim(), 1) else size for n, size in enumerate(frame.shape))
    sources = layout_of(source).shape if isinstance(source, torch.Tensor) else lines
    if not lines or positions.shape != lines or sources != lines:
        return None
    hit = checked(frame.read(positions), frame.shape[axis]).apply(
        "eq", coordinate(call.graph, frame, axis)
    )
    base, value = (call.read(frame, operand, call.dtype) for operand in (x, source))
    return frame.array(hit.select(base + value if adds else value, base))


def _scatter(call: Call, x: Any, axis: int, index: Any, source: Any, *, adds: bool) -> Array:
    changes_input = _is_in_place(call) and call.memory.storage(x).input is not None
    if not changes_input and (whole := _one_for_each_line(call, x, axis, index, source, adds=adds)):
        return whole
    base, indices = _base(call, x), call.memory.array(index)
    if len(indices.shape) != x.dim() or (
        isinstance(source, torch.Tensor) and source.dim() != x.dim()
    ):
        raise UnsupportedError("its ranks differ")
    frame, axis = _row_major(indices.shape), axis % x.dim()
    axes = [coordinate(call.graph, frame, other) for other in range(x.dim())]
    axes[axis] = checked(frame.read(indices), base.shape[axis])
    if isinstance(source, torch.Tensor):
        node, layout = call.memory.array(source)
        values = call.widen(frame.read(Array(node, layout._replace(shape=frame.shape))))
    else:
        values = call.read(frame, source, x.dtype)
    sums = _Sums([axis], list(range(x.dim())), are_shared=False) if adds else None
    return _updated(call, base, frame, axes, values, sums)


translates("scatter")(lambda call, x, axis, i, s: _scatter(call, x, axis, i, s, adds=False))
translates("scatter_add")(lambda call, x, axis, i, s: _scatter(call, x, axis, i, s, adds=True))


def _by_rows_of_the_table(
    call: Call, gradient: Any, indices: Any, rows: int, padding: int
) -> Array:
    count = indices.dim()
    frame = Frame((rows, *layout_of(gradient).shape), (0, count + 1, *range(1, count + 1)))
    row = coordinate(call.graph, frame, 0)
    index = frame.read(with_axes(call.memory.array(indices), 0, 1)).to(torch.int64)
    hit = index.apply("eq", row) & row.apply("ne", padding)
    terms = hit.select(call.read(frame, gradient, call.dtype), 0).expand(frame.node_shape)
    return Array.of(terms.reduce("sum", range(2, count + 2)) if count else terms)


@translates("embedding_dense_backward")
def embedding_gradient(
    call: Call, gradient: Any, indices: Any, rows: int, padding: int, by_frequency: bool
) -> Array:
    if by_frequency or rows * gradient.numel() == 0:
        raise UnsupportedError("it is empty, or scales by frequency")
    if hint_of(rows * gradient.numel()) <= _MOST_TABLE_COMPARISONS:
        return _by_rows_of_the_table(call, gradient, indices, rows, padding)
    frame = _row_major(layout_of(gradient).shape)
    index = frame.read(with_axes(call.memory.array(indices), 0, 1)).to(torch.int64)
    terms = index.apply("ne", padding).select(call.read(frame, gradient, call.dtype), 0)
    zeros = call.frame.array(call.graph.constant(0, call.dtype))
    axes = [checked(index, rows), coordinate(call.graph, frame, -1)]
    return _updated(call, zeros, frame, axes, terms, _Sums(list(range(indices.dim())), [0]))
