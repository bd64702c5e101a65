"""Chooses which of a call's sizes are run-time values, from how they have changed between calls."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.core.layouts import Layout
from fusewright.core.sizes import Size, Sizes, Varying, at, example, symbol, symbols_in, terms_of

# Each tensor's layout in one call, in numbers.
Forms = tuple[Any, ...]


@dataclass(frozen=True)
class Shaping:
    """The layouts of a call's tensors, in symbols. Each symbol is the extent of some axis."""

    layouts: tuple[Layout, ...]
    # As in Graph.
    is_polynomial: bool = False

    @functools.cached_property
    def _places(self) -> list[tuple[int, int]]:
        """For each symbol, a tensor and its axis."""
        places = {
            size.terms[0][0][0]: (number, axis)
            for number, layout in enumerate(self.layouts)
            for axis, size in enumerate(layout.shape)
            if isinstance(size, Varying) and size == symbol(size.terms[0][0][0], 0)
        }
        return [places[number] for number in range(len(places))]

    @property
    def is_constant(self) -> bool:
        return not self._places

    def sizes_in(self, forms: Forms) -> Sizes:
        return tuple(forms[number].shape[axis] for number, axis in self._places)

    def fits(self, forms: Forms) -> bool:
        sizes = self.sizes_in(forms)
        return all(own.at(sizes) == form for own, form in zip(self.layouts, forms, strict=True))

    def tied(self, forms: Forms, equations: Sequence[Size] = ()) -> Shaping:
        """With a symbol fewer for each polynomial that must be zero. As in PyTorch, a size of 0
        or 1 is a constant."""
        given = self.sizes_in(forms)
        values: list[Size] = [symbol(n, size) if size > 1 else size for n, size in enumerate(given)]
        for equation in equations:
            solved = _solved(at(equation, values), given)
            values = [at(value, solved) for value in values]
        kept = sorted({number for value in values for number in symbols_in(value)})
        renumbered = [
            symbol(kept.index(n), size) if n in kept else 0 for n, size in enumerate(given)
        ]
        values = [at(value, renumbered) for value in values]
        return Shaping(tuple(Layout(*own.at(values)) for own in self.layouts), self.is_polynomial)


def _solved(equation: Size, given: Sizes) -> list[Size]:
    """Each symbol, with one in terms of the others, or else all of the equation's as constants.

    The largest gives way, so that no extent becomes a difference.
    """
    values: list[Size] = [symbol(number, size) for number, size in enumerate(given)]
    used = symbols_in(equation)
    if not used:
        return values
    largest = max(used, key=given.__getitem__)
    sign = dict(terms_of(equation)).get((largest,))
    if sign in (1, -1) and used.count(largest) == 1:
        values[largest] -= equation * sign
        return values
    return [given[number] if number in used else value for number, value in enumerate(values)]


def with_batch(forms: Forms, batched: Sequence[bool]) -> Shaping:
    """The first axis of some tensors is symbol 0."""
    return Shaping(
        tuple(
            form._replace(shape=(symbol(0, form.shape[0]), *form.shape[1:])) if is_batched else form
            for form, is_batched in zip(forms, batched, strict=True)
        )
    )


def _strides(
    history: Sequence[Any], shape: list[Size], groups: dict[Sizes, Size]
) -> tuple[Size, ...]:
    """`history` has one tensor's forms, the present one first. A stride is as long as some inner
    axis reaches, or else it moves with a symbol, or else it is a constant."""
    now = history[0]
    strides, reaches = list[Size](now.strides), list[Size]()
    for axis in sorted(range(len(shape)), key=lambda n: (now.strides[n], now.shape[n] != 1, -n)):
        stride, changes = now.strides[axis], _changes([form.strides[axis] for form in history])
        options = [reach for reach in reaches if example(reach) == stride]
        if any(changes) and not options:
            options = [
                reach * (stride // example(reach))
                for reach in reaches
                if isinstance(reach, Varying) and example(reach) and stride % example(reach) == 0
            ]
        if changes in groups and any(changes) and not options:
            options = [groups[changes] + (stride - example(groups[changes]))]
        if options and stride and any(changes):
            strides[axis] = options[-1]
        reaches.append(strides[axis] * shape[axis])
    return tuple(strides)


def _changes(values: list[int]) -> Sizes:
    return tuple(value - values[0] for value in values[1:])


def with_changes(history: Sequence[Forms], batched: Sequence[bool]) -> Shaping:
    """Every extent that has changed varies, and so does the batch size. The present call is first.

    Extents that have always changed alike share a symbol, as a mask does with a cache.
    """
    tensors = list(zip(*history, strict=True))
    axes = collections.defaultdict(list)
    for number, forms in enumerate(tensors):
        for axis in range(len(forms[0].shape)):
            changes = _changes([form.shape[axis] for form in forms])
            if any(changes) or (axis == 0 and batched[number]):
                axes[changes].append((number, axis))
    shapes, groups = [list(form.shape) for form in history[0]], dict[Sizes, Size]()
    for changes, places in axes.items():
        least = min(shapes[number][axis] for number, axis in places)
        groups[changes] = symbol(len(groups), least)
        for number, axis in places:
            shapes[number][axis] += groups[changes] - least
    pairs = zip(shapes, tensors, strict=True)
    layouts = tuple(Layout(tuple(shape), _strides(forms, shape, groups)) for shape, forms in pairs)
    return Shaping(layouts, is_polynomial=True).tied(history[0])
