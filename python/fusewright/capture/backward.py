"""Autograd's graph of a trace, as a function of the saved tensors and the outputs' gradients."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from fusewright.capture.functions import stand_in
from fusewright.capture.recipes import Recipe
from fusewright.capture.segments import Edge
from fusewright.capture.tapes import Slot
from fusewright.core.errors import UncapturableError

# For each order of derivative, which results of the order before have gradients.
Orders = tuple[tuple[int, ...], ...]


class Saved:
    """What autograd holds for a saved tensor. It dies with the node, if no result needs that."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # Until the trace ends.
        self.tensor: torch.Tensor | None = tensor
        self.version = tensor._version
        self.form = tensor.shape, tensor.dtype, tensor.device
        # From then on: its place among all that is saved, or how it is made again.
        self.number = -1
        self.recipe: tuple[Recipe, Slot] | None = None

    def numbers(self) -> set[int]:
        """Of the stored tensors that it is, or is made from. A recipe may start from another's."""
        if not self.recipe:
            return {self.number}
        return {number for each in self.recipe[0].given.values() for number in each.numbers()}


@dataclass
class _Run:
    saved: dict[int, torch.Tensor]
    cuts: frozenset[Edge]
    replayed: dict[int, dict[int, torch.Tensor]] = field(default_factory=dict)


_this_thread = threading.local()


def unpack(saved: Saved) -> torch.Tensor:
    if saved.tensor is not None:
        with torch._C.DisableTorchFunction():
            version = saved.tensor._version
        if version != saved.version:
            raise UncapturableError(
                "the model changes in place a tensor that its backward pass needs",
                "use the op that makes a new tensor",
            )
        return saved.tensor
    run: _Run = _this_thread.run
    if saved.number in run.saved:
        return run.saved[saved.number]
    if saved.recipe and saved.numbers() <= run.saved.keys():
        recipe, slot = saved.recipe
        if id(recipe) not in run.replayed:
            run.replayed[id(recipe)] = recipe.replay(unpack)
        return run.replayed[id(recipe)][slot.number]
    # The node lies behind a cut. It has no gradient, and so does not read this.
    shape, dtype, device = saved.form
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def _cut_at(edge: GradientEdge) -> None:
    """Lets a backward pass end at an output that is upstream of its own."""
    key = id(edge.node), edge.output_nr

    def drop(gradients: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if key not in _this_thread.run.cuts:
            return None
        return tuple(None if n == key[1] else each for n, each in enumerate(gradients))

    edge.node.register_prehook(drop)


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], given: Sequence[Any], *, goes_on: bool = False
) -> tuple[torch.Tensor | None, ...]:
    """On this thread, where the trace's observers are."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(
            outputs, inputs, given, retain_graph=True, create_graph=goes_on, allow_unused=True
        )


@dataclass(frozen=True, eq=False)
class Backward:
    """It holds no values, so it serves fake tensors and real ones."""

    outputs: list[GradientEdge]
    inputs: list[GradientEdge]
    # The numbers of the saved tensors that it takes.
    saved: list[int]
    cuts: frozenset[Edge]
    # The cuts that still lack their hooks. Adding one advances PyTorch's count of hooks, which a
    # model that adds hooks has read, so that waits until its capture has been used.
    unhooked: list[GradientEdge]

    def __call__(self, orders: Orders, *tensors: torch.Tensor) -> tuple[Any, ...]:
        """Takes the saved tensors, then each order's gradients.

        Returns the gradients of the inputs, and then of the gradients given for earlier orders.
        """
        for edge in self.unhooked.copy():
            _cut_at(edge)
        self.unhooked.clear()
        saved, given = tensors[: len(self.saved)], list(map(stand_in, tensors[len(self.saved) :]))
        outer = getattr(_this_thread, "run", None)
        _this_thread.run = _Run(dict(zip(self.saved, map(stand_in, saved), strict=True)), self.cuts)
        try:
            if len(orders) == 1:
                return gradients([self.outputs[n] for n in orders[0]], self.inputs, given)
            with torch.enable_grad():
                return self._higher(orders, [x.detach().requires_grad_() for x in given])
        finally:
            _this_thread.run = outer

    def _higher(self, orders: Orders, given: list[torch.Tensor]) -> tuple[Any, ...]:
        results: Sequence[Any] = self.outputs
        taken = 0
        for used in orders:
            pairs = [
                (results[n], x)
                for n, x in zip(used, given[taken:], strict=False)
                if isinstance(results[n], GradientEdge) or results[n].requires_grad
            ]
            inputs = [*self.inputs, *given[:taken]]
            outputs, mixes = [y for y, _ in pairs], [x for _, x in pairs]
            results = (
                gradients(outputs, inputs, mixes, goes_on=True) if pairs else [None] * len(inputs)
            )
            taken += len(used)
        return tuple(x if x is None else x.detach() for x in results)
