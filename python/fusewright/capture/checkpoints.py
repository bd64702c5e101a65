"""Activation checkpointing inside a captured model.

The region's ATen calls are written down. Its backward pass makes them again from the region's
inputs, so the forward plan keeps nothing else but the results of random ops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import noop_context_fn

from fusewright.capture.python.observer import Observer, observed
from fusewright.capture.tapes import Slot, identity_of
from fusewright.capture.tracer import changed_operands
from fusewright.core.errors import UncapturableError
from fusewright.core.trees import map_leaves, tensors_in

aten = torch.ops.aten

# The keywords of `checkpoint` that only steer its own bookkeeping.
_OPTIONS = ("determinism_check", "debug", "early_stop", "respect_saved_tensors_hooks")


def _storage(tensor: torch.Tensor) -> Any:
    return identity_of(tensor)[0]


class Region(TorchDispatchMode):
    def __init__(self, observer: Observer, keep: Callable[[torch.Tensor], Any]) -> None:
        """`keep` saves a tensor for the backward pass."""
        super().__init__()
        self._observer: Any = observer
        self._keep: Any = keep
        # By slot: what was saved for the tensors that are not made again.
        self.given: dict[int, Any] = {}
        self.draws = False
        self._calls: list[tuple[Any, Any, Any, list[Slot]]] = []
        self._slots: dict[Any, Slot] = {}
        self._tensors: list[torch.Tensor] = []
        self._own_storages: set[Any] = set()

    def _add(self, tensor: torch.Tensor) -> Slot:
        self._slots[identity_of(tensor)] = slot = Slot(len(self._tensors))
        self._tensors.append(tensor)
        return slot

    def _template(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if identity_of(leaf) not in self._slots:
            self.given[self._add(leaf).number] = self._keep(leaf)
        return self._slots[identity_of(leaf)]

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        """Where a replay leaves a tensor that the region made."""
        is_own = _storage(tensor) in self._own_storages
        return self._slots.get(identity_of(tensor)) if is_own else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        return self._observer.unobserved(self._note, func, args, kwargs or {})

    def _note(self, func: Any, args: Any, kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            changed = changed_operands(func, args, kwargs)
            if any(_storage(tensor) not in self._own_storages for tensor in changed):
                raise UncapturableError(
                    "a checkpointed region changes a tensor, which eager would do a second time"
                )
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            self.draws |= is_random and "attention" not in func.name()
            is_literal = func is aten.lift_fresh.default
            templates = (
                None if is_random or is_literal else map_leaves(self._template, (args, kwargs))
            )
            known = set(map(_storage, tensors_in((args, kwargs))))
            returned = func(*args, **kwargs)
            made = tensors_in(returned)
            self._own_storages |= set(map(_storage, made)) - known
            if templates:
                self._calls.append((func, templates[0], templates[1], list(map(self._add, made))))
                return returned
            for tensor in made:
                copy = self._template(aten.clone.default(tensor))
                if any(tensor is other for other in changed):
                    self._calls.append((aten.copy_.default, (self._template(tensor), copy), {}, []))
                else:
                    self._calls.append((aten.clone.default, (copy,), {}, [self._add(tensor)]))
            return returned

    def close(self) -> None:
        self._observer = self._keep = None
        self._slots, self._tensors = {}, []

    def replay(self, unpack: Callable[[Any], torch.Tensor]) -> dict[int, torch.Tensor]:
        tensors = {number: unpack(saved) for number, saved in self.given.items()}

        def value(leaf: Any) -> Any:
            return tensors[leaf.number] if isinstance(leaf, Slot) else leaf

        with torch.no_grad(), torch._C._DisableAutocast():
            for op, args, kwargs, slots in self._calls:
                made = tensors_in(op(*map_leaves(value, args), **map_leaves(value, kwargs)))
                tensors.update((slot.number, x) for slot, x in zip(slots, made, strict=False))
        return tensors


class Checkpoints:
    """Takes the place of `torch.utils.checkpoint.checkpoint`."""

    def __init__(self, observer: Observer, keep: Callable[[torch.Tensor], Any] | None) -> None:
        """Without `keep`, autograd is not recording."""
        self._observer, self._keep = observer, keep
        self.region: Region | None = None

    def _refuse(self, reason: str, remedy: str) -> None:
        self._observer.fail(UncapturableError(reason, remedy), sys._getframe())

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_reentrant = kwargs.pop("use_reentrant", None)
        same_draws = kwargs.pop("preserve_rng_state", True)
        if is_reentrant is None or kwargs.pop("context_fn", noop_context_fn) is not noop_context_fn:
            self._refuse(
                "the model checkpoints with a context_fn, or with no choice of use_reentrant",
                "pass use_reentrant=False alone",
            )
        kwargs = {name: value for name, value in kwargs.items() if name not in _OPTIONS}
        if self._keep is None or self.region or not torch.is_grad_enabled():
            return observed(function, *args, **kwargs)
        if is_reentrant and not any(x.requires_grad for x in args if isinstance(x, torch.Tensor)):
            self._refuse(
                "a reentrant checkpoint has no input that needs gradients",
                "pass use_reentrant=False",
            )
        self.region = region = Region(self._observer, self._keep)
        effects = len(self._observer.journal.effects())
        try:
            with region:
                result = observed(function, *args, **kwargs)
        finally:
            self.region = None
            region.close()
        if len(self._observer.journal.effects()) != effects or (region.draws and not same_draws):
            self._refuse(
                "a checkpointed region has side effects, which eager would have a second time",
                "move them out of the region",
            )
        return result
