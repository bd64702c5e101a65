"""Tensors as layouts over storages, whose contents are graph nodes.

PyTorch's view ops need no translation: a fake tensor's strides say what they did. A write through
any view gives the storage new contents, which all its other views then see.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusewright.core.errors import UncapturableError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout, row_major
from fusewright.core.sizes import Shape, Size, divide, example, is_never_negative, product


class Array(NamedTuple):
    """A strided view of a node."""

    node: Node
    layout: Layout

    @staticmethod
    def of(node: Node) -> Array:
        return Array(node, Layout.dense(node.shape))

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    def dense(self, order: Sequence[int] | None = None) -> Node:
        """The elements as a node, with the axes in `order`."""
        return self.node.view(self.layout if order is None else self.layout.permuted(order))

    def broadcast(self, shape: Shape) -> Array:
        return Array(self.node, self.layout.broadcast(shape))

    def reshaped(self, shape: Shape) -> Array:
        return self if shape == self.shape else Array(self.dense(), Layout.dense(shape))


def _box(
    layout: Layout, length: Size, examples: Sequence[int]
) -> tuple[Shape, Shape, Shape] | None:
    """An array of `length` as a shape in which the layout is a box: (shape, sizes, starts)."""
    sizes, strides = list(layout.shape), list(layout.strides)
    if not strides or strides[-1] != 1:
        sizes, strides = [*sizes, 1], [*strides, 1]
    shape, starts, rest = [], [], layout.offset
    for size, stride, outer in zip(sizes, strides, [length, *strides], strict=False):
        period, ragged = divide(outer, stride, examples)
        start, rest = divide(rest, stride, examples)
        if ragged != 0 or not 0 <= example(start) <= example(period - size):
            return None
        shape.append(period)
        starts.append(start)
    return tuple(shape), tuple(sizes), tuple(starts)


def _spaced(values: Node, layout: Layout, length: Size) -> Node:
    """A flat array of zeros, with the values where the layout puts them."""
    zero = values.like(0)
    inner: Size = 1
    for axis in reversed(range(len(layout.shape))):
        outer, stride = layout.shape[: axis + 1], layout.strides[axis]
        if example(inner) > example(stride):
            raise UncapturableError("the model writes through a view whose elements overlap")
        rows = values.view(Layout.dense((product(outer), inner)))
        padded = zero.expand((product(outer), stride)).insert(rows, (0, 0))
        inner += (outer[-1] - 1) * stride
        values = padded.view(Layout((product(outer[:-1]), inner), (outer[-1] * stride, 1)))
    return zero.expand((length,)).insert(values.view(Layout.dense((inner,))), (layout.offset,))


@dataclass(eq=False)
class Storage:
    contents: Node
    length: Size
    # Kernels can read it: it has one of our dtypes, and is on the plan's device.
    native: bool = True
    # If a caller's or the model's tensor owns it: the input node, and the tensor's number.
    input: Node | None = None
    tensor_number: int = -1
    alignment: int = 16
    by_value: bool = False
    written: list[Layout] = field(default_factory=list)
    # Why a write could not be followed, if so.
    frozen: str | None = None
    # The value of a scalar that depends on no input.
    known: torch.Tensor | None = None

    def write(self, layout: Layout, value: Array) -> None:
        if self.frozen:
            raise UncapturableError(f"the model changes in place {self.frozen}")
        if layout.elements == 0:
            return
        self.known = None
        axes = [axis for axis in layout.order if layout.shape[axis] != 1]
        target = layout.permuted(axes)
        if 0 in target.strides:
            raise UncapturableError("the model writes through a view whose elements overlap")
        if (
            value.layout == layout
            and value.node.graph.scatter_bases.get(value.node.number) is self.contents
        ):
            self.contents, self.written = value.node, [Layout.dense((self.length,))]
        elif target.is_row_major and is_never_negative(target.elements - self.length):
            self.contents = value.dense(axes) if self.native else value.node
            self.length, self.written = target.elements, [target]
        elif self.native:
            self.contents = self._with(target, value.dense(axes))
            if not any(done == target or done.elements == self.length for done in self.written):
                self.written.append(target)
        else:
            raise UncapturableError("the model changes part of a tensor that kernels cannot read")

    def _with(self, target: Layout, values: Node) -> Node:
        box = _box(target, self.length, values.graph.examples)
        if box:
            shape, sizes, starts = box
            base = self.contents.view(Layout(shape, row_major(shape)))
            return base.insert(values.view(Layout.dense(sizes)), starts)
        ones = values.graph.constant(True, torch.bool).expand(target.shape)
        base = self.contents.view(Layout.dense((self.length,)))
        return _spaced(ones, target, self.length).select(_spaced(values, target, self.length), base)
