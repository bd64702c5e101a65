"""Which axes of an export's inputs have run-time sizes, and what those are called."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from fusewright.capture.shapings import Shaping
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Sizes, at, symbol, symbols_in

BATCH = "batch"
# Each of their subsets is captured at 1.
_MOST_SIZES = 4


@dataclass(frozen=True)
class Axes:
    """The batch size is first, whether or not an axis has it."""

    names: tuple[str, ...]
    exported: Sizes
    # Of each input, with a symbol for each name.
    shapes: tuple[Shape, ...]

    @staticmethod
    def named(given: Mapping[str, Mapping[int, str]], inputs: Mapping[str, torch.Tensor]) -> Axes:
        """Unless an axis is named `batch`, the unnamed leading axes like the first one's are."""
        named = dict[tuple[str, int], str]()
        for port, axes in given.items():
            if port not in inputs:
                raise ValueError(f"there is no input {port!r}, only {', '.join(map(repr, inputs))}")
            for axis, name in axes.items():
                if not -inputs[port].dim() <= axis < inputs[port].dim():
                    raise ValueError(f"{port} has no axis {axis}")
                if not (name.isidentifier() and name.isascii()):
                    raise ValueError(f"a size's name is an ASCII identifier, not {name!r}")
                named[port, axis % inputs[port].dim()] = name
        leading = {port: len(x) for port, x in inputs.items() if x.dim()}
        first = next(iter(leading), "")
        if BATCH not in named.values() and (first, 0) not in named:
            named = {(port, 0): BATCH for port, n in leading.items() if n == leading[first]} | named
        values = dict[str, int]()
        for (port, axis), name in named.items():
            extent = inputs[port].shape[axis]
            if values.setdefault(name, extent) != extent:
                raise ValueError(f"{name} is {values[name]}, but axis {axis} of {port} is {extent}")
            if not extent:
                raise ValueError(f"{name} is 0, and a run-time size is at least 1")
        values = {BATCH: 1} | values
        if len(values) > _MOST_SIZES:
            raise ValueError(f"at most {_MOST_SIZES - 1} sizes may vary besides the batch size")
        symbols = {name: symbol(n, value) for n, (name, value) in enumerate(values.items())}
        shapes = [
            tuple(symbols.get(named.get((port, axis), ""), n) for axis, n in enumerate(x.shape))
            for port, x in inputs.items()
        ]
        return Axes(tuple(values), tuple(values.values()), tuple(shapes))

    @property
    def has_batch(self) -> bool:
        return any(0 in symbols_in(extent) for shape in self.shapes for extent in shape)

    def shaping(self, sizes: Sizes) -> Shaping:
        """Its symbols start from 0, with or without a batch size."""
        skipped = not self.has_batch
        symbols = [symbol(number - skipped, size) for number, size in enumerate(sizes)]
        layouts = [Layout.dense([at(n, symbols) for n in shape]) for shape in self.shapes]
        return Shaping(tuple(layouts), is_polynomial=True)

    def combinations(self, further: Mapping[str, Iterable[int]]) -> list[Sizes]:
        """The exported sizes come first."""
        if unknown := further.keys() - self.names:
            raise ValueError(f"no axis is named {min(unknown)!r}")
        pairs = zip(self.names, self.exported, strict=True)
        values: list[Sequence[int]] = [[own, *further.get(name, ())] for name, own in pairs]
        if not all(isinstance(value, int) and value > 0 for each in values for value in each):
            raise ValueError("a size is a whole number, and at least 1")
        return list(dict.fromkeys(itertools.product(*values)))

    def corners(self) -> list[Sizes]:
        """PyTorch treats a size of 1 apart. The sizes of which none is 1 come first."""
        values = [(max(size, 2), 1) for size in self.exported]
        return list(itertools.product(values[0] if self.has_batch else (1,), *values[1:]))
