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
from fusewright.capture.recipes import RecipeWriter, storage_of
from fusewright.capture.tracer import changed_operands
from fusewright.core.errors import UncapturableError
from fusewright.core.trees import map_leaves, tensors_in

aten = torch.ops.aten

# The keywords of `checkpoint` that only steer its own bookkeeping.
_OPTIONS = ("determinism_check", "debug", "early_stop", "respect_saved_tensors_hooks")


class Region(TorchDispatchMode):
    def __init__(self, observer: Observer, writer: RecipeWriter) -> None:
        super().__init__()
        self._observer, self._writer = observer, writer
        self.draws = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        return self._observer.unobserved(self._note, func, args, kwargs or {})

    def _note(self, func: Any, args: Any, kwargs: Any) -> Any:
        writer, calls = self._writer, self._writer.recipe.calls
        with torch._C.DisableTorchFunction():
            changed = changed_operands(func, args, kwargs)
            if not all(map(writer.owns, changed)):
                raise UncapturableError(
                    "a checkpointed region changes a tensor, which eager would do a second time"
                )
            is_random = torch.Tag.nondeterministic_seeded in func.tags
            self.draws |= is_random and "attention" not in func.name()
            is_literal = func is aten.lift_fresh.default
            templates = (
                None if is_random or is_literal else map_leaves(writer.template, (args, kwargs))
            )
            known = set(map(storage_of, tensors_in((args, kwargs))))
            returned = func(*args, **kwargs)
            made = tensors_in(returned)
            writer.own_storages |= set(map(storage_of, made)) - known
            if templates:
                calls.append((func, templates[0], templates[1], list(map(writer.add, made))))
                return returned
            for tensor in made:
                copy = writer.template(aten.clone.default(tensor))
                if any(tensor is other for other in changed):
                    calls.append((aten.copy_.default, (writer.template(tensor), copy), {}, []))
                else:
                    calls.append((aten.clone.default, (copy,), {}, [writer.add(tensor)]))
            return returned


class Checkpoints:
    """Takes the place of `torch.utils.checkpoint.checkpoint`."""

    def __init__(self, observer: Observer, keep: Callable[[torch.Tensor], Any] | None) -> None:
        """Without `keep`, autograd is not recording."""
        self._observer, self._keep = observer, keep
        self.writer: RecipeWriter | None = None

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
        if self._keep is None or self.writer or not torch.is_grad_enabled():
            return observed(function, *args, **kwargs)
        if is_reentrant and not any(x.requires_grad for x in args if isinstance(x, torch.Tensor)):
            self._refuse(
                "a reentrant checkpoint has no input that needs gradients",
                "pass use_reentrant=False",
            )
        self.writer = RecipeWriter(self._keep)
        region = Region(self._observer, self.writer)
        effects = len(self._observer.journal.effects())
        try:
            with region:
                result = observed(function, *args, **kwargs)
        finally:
            self.writer = None
        if len(self._observer.journal.effects()) != effects or (region.draws and not same_draws):
            self._refuse(
                "a checkpointed region has side effects, which eager would have a second time",
                "move them out of the region",
            )
        return result
