"""Sizes that may depend on the batch size, and strided layouts made of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fusewright.core.errors import NotLinearError
from fusewright.core.trees import Leaf


@dataclass(frozen=True)
class Batched(Leaf):
    """`per_batch * batch + fixed`, where `per_batch` is not 0."""

    per_batch: int
    fixed: int = 0

    def __add__(self, other: Size) -> Size:
        per_batch, fixed = parts(other)
        return linear(self.per_batch + per_batch, self.fixed + fixed)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, Batched):
            raise NotLinearError
        return linear(self.per_batch * other, self.fixed * other)

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __str__(self) -> str:
        return f"{self.per_batch}b{self.fixed:+}" if self.fixed else f"{self.per_batch}b"

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Batched
Shape: TypeAlias = tuple[Size, ...]


def linear(per_batch: int, fixed: int) -> Size:
    return Batched(per_batch, fixed) if per_batch else fixed


def parts(size: Size) -> tuple[int, int]:
    """The coefficients, which also order sizes as a large batch would."""
    return (size.per_batch, size.fixed) if isinstance(size, Batched) else (0, size)


def at(size: Size, batch: int) -> int:
    return size.per_batch * batch + size.fixed if isinstance(size, Batched) else size


def product(sizes: Iterable[Size]) -> Size:
    factors: list[Any] = list(sizes)
    return 0 if 0 in factors else math.prod(factors)


def divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and a remainder that hold for every batch size."""
    per_batch, fixed = parts(size)
    if isinstance(divisor, Batched):
        quotient: Size = per_batch // divisor.per_batch
    else:
        quotient = linear(per_batch // divisor, fixed // divisor)
    return quotient, size - quotient * divisor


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
        ordered = iter(sorted(moving, key=lambda axis: parts(self.strides[axis]), reverse=True))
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
        """The length of a flat array that holds it: whole outermost steps, so as to stay linear."""
        if self.elements == 0 or self.is_dense:
            return self.elements
        steps = list(zip(self.shape, self.strides, strict=True))
        span: Size = self.offset + 1
        for size, stride in steps:
            span += (size - 1) * stride
        per_batch, fixed = parts(span)
        return linear(per_batch + max(fixed, 0), 0) if per_batch else span

    def covers(self, shape: Shape) -> bool:
        """Whether it holds every element of an array, perhaps flipped or broadcast."""
        axes = [axis for axis, stride in enumerate(self.strides) if stride != 0]
        moving, strides, _ = self.permuted(axes)
        forwards = Layout(moving, tuple(max(step, -step, key=parts) for step in strides))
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

    def at(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        shape = tuple(at(size, batch) for size in self.shape)
        return shape, tuple(at(stride, batch) for stride in self.strides), at(self.offset, batch)
