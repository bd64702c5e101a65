"""A backward pass for any batch size.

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
from fusewright.core.errors import NotLinearError
from fusewright.core.layouts import Batched, at
from fusewright.core.symbols import BatchSymbol, layout_of, plain_template
from fusewright.core.trees import Leaf, map_leaves, tensors_in

_BATCH_SIZES_REMEMBERED = 512


@dataclass(frozen=True)
class Slot(Leaf):
    number: int


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Autograd may hand back an alias of what it was given."""
    return tensor.untyped_storage()._cdata, tensor.dtype, layout_of(tensor)


class _Writer(TorchDispatchMode):
    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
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
            raise NotLinearError
        return self._slots[identity_of(leaf)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        self.calls.append((func, *map_leaves(self.template, (args, kwargs or {}))))
        returned = func(*args, **(kwargs or {}))
        self._add(tensors_in(returned))
        return returned


class Tape:
    """Takes an empty tensor as long as the batch, and then tensors laid out as `given`."""

    def __init__(
        self, backward: Callable[..., Any], symbol: BatchSymbol, given: Sequence[Blank]
    ) -> None:
        """Raises NotLinearError if the pass needs the batch size as a number."""
        self.given = given
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            FakeTensorMode(shape_env=symbol.environment),
        ):
            fakes = [blank.at(symbol.value) for blank in given]
            with _Writer(fakes) as writer:
                results = backward(*fakes)
            self._calls, self._results = writer.calls, map_leaves(writer.template, results)
        if symbol.is_pinned:
            raise NotLinearError
        self._holds_at = symbol.conditions()
        self.sizes = functools.lru_cache(_BATCH_SIZES_REMEMBERED)(self._sizes)

    def _sizes(self, batch: int) -> tuple[Any, ...] | None:
        """The shapes and the strides of what is given, or None if the pass differs at `batch`."""
        shapes, strides, _ = zip(*(blank.layout.at(batch) for blank in self.given), strict=True)
        return (shapes, strides) if self._holds_at(batch) else None

    def __call__(self, marker: torch.Tensor, *given: torch.Tensor) -> Any:
        tensors, batch = list(given), marker.shape[0]

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return tensors[leaf.number]
            return at(leaf, batch) if isinstance(leaf, Batched) else leaf

        with torch._C._DisableAutocast():
            for op, args, kwargs in self._calls:
                tensors += tensors_in(op(*map_leaves(value, args), **map_leaves(value, kwargs)))
        return map_leaves(value, self._results)
