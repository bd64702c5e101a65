"""A shape with an order of its axes: ops compute in the order of their data in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout, row_major
from fusewright.core.sizes import Shape, Size, product
from fusewright.core.storage import Array


class Frame(NamedTuple):
    shape: Shape
    order: tuple[int, ...]

    @staticmethod
    def of(layout: Layout) -> Frame:
        return Frame(layout.shape, layout.order)

    @property
    def node_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def layout(self) -> Layout:
        """That of a node in this frame. Axes that are not in the order are broadcast."""
        strides = dict(zip(self.order, row_major(self.node_shape), strict=True))
        return Layout(self.shape, tuple(strides.get(axis, 0) for axis in range(len(self.shape))))

    def read(self, array: Array) -> Node:
        """The array broadcast to this frame, or as rank 0 if it has one element."""
        if array.layout.elements == 1:
            return array.dense(())
        return array.broadcast(self.shape).dense(self.order)

    def array(self, node: Node) -> Array:
        return Array(node.expand(self.node_shape), self.layout)


class Reduction(NamedTuple):
    """A frame, and the axes of it to reduce."""

    frame: Frame
    axes: tuple[int, ...]

    @staticmethod
    def of(layout: Layout, axes: int | Iterable[int] | None) -> Reduction:
        """As in PyTorch, no axes means all, and a scalar takes axis 0 or -1."""
        rank = len(layout.shape)
        chosen = [axes] if isinstance(axes, int) else list(axes or range(rank))
        if not all(-max(rank, 1) <= axis < max(rank, 1) for axis in chosen):
            raise UnsupportedError("an axis is out of range")
        return Reduction(Frame.of(layout), tuple(axis % rank for axis in chosen) if rank else ())

    @property
    def count(self) -> Size:  # type: ignore[override]
        return product(self.frame.shape[axis] for axis in self.axes)

    @property
    def kept(self) -> Frame:
        order = tuple(axis for axis in self.frame.order if axis not in self.axes)
        return Frame(self.frame.shape, order)

    def reduce(self, op: str, node: Node) -> Node:
        positions = sorted(self.frame.order.index(axis) for axis in self.axes)
        return node.expand(self.frame.node_shape).reduce(op, positions)

    def spread(self, reduced: Node) -> Node:
        """A reduced node, broadcast back along the reduced axes."""
        return self.frame.read(self.kept.array(reduced)) if reduced.shape else reduced

    def result(self, reduced: Node, shape: Sequence[Size]) -> Array:
        """A reduced node as an output, with or without the reduced axes."""
        node, layout = self.kept.array(reduced)
        if len(shape) == len(layout.shape):
            return Array(node, layout._replace(shape=tuple(shape)))
        kept = Array(node, layout.permuted(sorted(self.kept.order)))
        return kept.reshaped(tuple(shape))
