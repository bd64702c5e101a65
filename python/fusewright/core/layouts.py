"""Strided layouts, whose sizes may vary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.core.sizes import Shape, Size, at, example, linear_parts, product, symbol


def row_major(shape: Sequence[Size]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


class Layout(NamedTuple):
    """Which elements of a flat array a tensor holds."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def dense(shape: Sequence[Size]) -> Layout:
        return Layout(tuple(shape), row_major(shape))

    @property
    def elements(self) -> Size:
        return product(self.shape)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost in memory to innermost. Broadcast axes keep their places."""
        axes = range(len(self.shape))
        moving = [axis for axis in axes if self.shape[axis] != 1 and self.strides[axis] != 0]
        ordered = iter(sorted(moving, key=lambda axis: example(self.strides[axis]), reverse=True))
        return tuple(next(ordered) if axis in moving else axis for axis in axes)

    @property
    def is_row_major(self) -> bool:
        pairs = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return self.elements == 0 or (
            self.offset == 0 and all(size == 1 or got == due for size, got, due in pairs)
        )

    @property
    def is_dense(self) -> bool:
        """Whether it holds each element from 0 to its last exactly once."""
        return self.permuted(self.order).is_row_major

    @property
    def extent(self) -> Size:
        """The length of a flat array that holds it."""
        if self.elements == 0 or self.is_dense:
            return self.elements
        steps = list(zip(self.shape, self.strides, strict=True))
        span: Size = self.offset + 1
        for size, stride in steps:
            span += (size - 1) * stride
        per_batch, fixed = linear_parts(span) or (0, 0)
        if per_batch <= 0 or fixed > per_batch:
            return span
        # A multiple of the batch size keeps the graph linear.
        batch = symbol(0, (example(span) - fixed) // per_batch)
        return batch * (per_batch + max(fixed, 0))

    def covers(self, shape: Shape) -> bool:
        """Whether it holds every element of an array, perhaps flipped or broadcast."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        moving, strides, _ = self.permuted(axes)
        forwards = Layout(moving, tuple(max(step, -step, key=example) for step in strides))
        return self.elements != 0 and forwards.is_dense and forwards.elements == product(shape)

    def permuted(self, order: Sequence[int]) -> Layout:
        """Keeps the axes in `order`, in that order."""
        shape = tuple(self.shape[axis] for axis in order)
        return Layout(shape, tuple(self.strides[axis] for axis in order), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, strict=True)
        strides = (0,) * added + tuple(0 if size == 1 else stride for size, stride in kept)
        return Layout(shape, strides, self.offset)

    def sliced(self, axis: int, start: Size, length: Size) -> Layout:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Layout(shape, self.strides, self.offset + start * self.strides[axis])

    def at(self, sizes: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
        shape = tuple([at(size, sizes) for size in self.shape])
        return shape, tuple([at(stride, sizes) for stride in self.strides]), at(self.offset, sizes)
