"""A backward pass for any run-time sizes.

Autograd's graph of a symbolic trace runs only on that trace's sizes. So its ATen calls are written
down once, and their replay is a function that serves real tensors and new traces.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusewright.capture.records import Blank
from fusewright.capture.shapings import Shaping
from fusewright.core.errors import NeedsConstantError
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Sizes, Varying, at, symbol
from fusewright.core.symbols import Symbols, layout_of, on_symbolic_fakes, plain_template
from fusewright.core.trees import Leaf, map_leaves, tensors_in

_SIZES_REMEMBERED = 512


@dataclass(frozen=True)
class Slot(Leaf):
    number: int


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Autograd may hand back an alias of what it was given."""
    return tensor.untyped_storage()._cdata, tensor.dtype, layout_of(tensor)


class _Writer(TorchDispatchMode):
    def __init__(self, given: Sequence[torch.Tensor], *, is_polynomial: bool) -> None:
        super().__init__()
        self._is_polynomial = is_polynomial
        self.calls: list[tuple[Any, Any, Any]] = []
        self._tensors: list[torch.Tensor] = []
        self._slots: dict[tuple[Any, ...], Slot] = {}
        self._add(given)

    def _add(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            self._slots[identity_of(tensor)] = Slot(len(self._tensors))
            self._tensors.append(tensor)

    def template(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return plain_template(leaf)
        if identity_of(leaf) not in self._slots:
            raise NeedsConstantError
        return self._slots[identity_of(leaf)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        self.calls.append((func, *map_leaves(self.template, (args, kwargs or {}))))
        returned = on_symbolic_fakes(func, args, kwargs or {}, is_polynomial=self._is_polynomial)
        self._add(tensors_in(returned))
        return returned


class Tape:
    """Takes an empty tensor as long as each symbol, and then tensors laid out as `given`."""

    def __init__(
        self, backward: Callable[..., Any], symbols: Symbols, given: Sequence[Blank]
    ) -> None:
        """Raises NeedsConstantError if the pass needs a run-time size as a number."""
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            FakeTensorMode(shape_env=symbols.environment),
        ):
            values = symbols.values
            fakes = [blank.at(values) for blank in given]
            with _Writer(fakes, is_polynomial=symbols.is_polynomial) as writer:
                results = backward(*fakes)
            self._calls, self._results = writer.calls, map_leaves(writer.template, results)
        if symbols.equations():
            raise NeedsConstantError
        self._conditions, self._count = symbols.conditions(), len(symbols.examples)
        markers = [Layout((symbol(n, 0), 0), (1, 1)) for n in range(self._count)]
        self.shaping = Shaping((*markers, *(x.layout for x in given)), symbols.is_polynomial)
        self.forms = functools.lru_cache(_SIZES_REMEMBERED)(self._forms)

    def _forms(self, forward: Sizes) -> tuple[Any, ...] | None:
        """The markers' shapes, and the shapes and the strides of what is given. None if the pass
        differs at the forward pass's sizes."""
        if (sizes := self._conditions.sizes_at(forward)) is None:
            return None
        shapes, strides, _ = zip(
            *(layout.at(sizes) for layout in self.shaping.layouts), strict=True
        )
        return shapes[: self._count], shapes[self._count :], strides[self._count :]

    def __call__(self, *given: torch.Tensor) -> Any:
        tensors, sizes = list(given[self._count :]), [x.shape[0] for x in given[: self._count]]

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return tensors[leaf.number]
            return at(leaf, sizes) if isinstance(leaf, Varying) else leaf

        with torch._C._DisableAutocast():
            for op, args, kwargs in self._calls:
                tensors += tensors_in(op(*map_leaves(value, args), **map_leaves(value, kwargs)))
        return map_leaves(value, self._results)
