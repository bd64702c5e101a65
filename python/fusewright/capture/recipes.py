"""ATen calls that a backward pass makes again, so that their results need not be saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.capture.tapes import Slot, identity_of
from fusewright.core.trees import map_leaves, tensors_in


def storage_of(tensor: torch.Tensor) -> Any:
    return tensor.untyped_storage()._cdata


@dataclass(eq=False)
class Recipe:
    """It holds no values."""

    # By slot: what was saved for the tensors that are not made again.
    given: dict[int, Any] = field(default_factory=dict)
    calls: list[tuple[Any, Any, Any, list[Slot]]] = field(default_factory=list)

    def replay(self, unpack: Callable[[Any], torch.Tensor]) -> dict[int, torch.Tensor]:
        tensors = {number: unpack(saved) for number, saved in self.given.items()}

        def value(leaf: Any) -> Any:
            return tensors[leaf.number] if isinstance(leaf, Slot) else leaf

        with torch.no_grad(), torch._C._DisableAutocast():
            for op, args, kwargs, slots in self.calls:
                made = tensors_in(op(*map_leaves(value, args), **map_leaves(value, kwargs)))
                tensors.update((slot.number, x) for slot, x in zip(slots, made, strict=False))
        return tensors


class RecipeWriter:
    def __init__(self, keep: Callable[[torch.Tensor], Any]) -> None:
        """`keep` saves a tensor that the calls read and do not make."""
        self.recipe, self._keep = Recipe(), keep
        self.own_storages: set[Any] = set()
        self._slots: dict[Any, Slot] = {}
        self._tensors: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> Slot:
        self._slots[identity_of(tensor)] = slot = Slot(len(self._tensors))
        self._tensors.append(tensor)
        return slot

    def template(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if identity_of(leaf) not in self._slots:
            self.recipe.given[self.add(leaf).number] = self._keep(leaf)
        return self._slots[identity_of(leaf)]

    def owns(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self.own_storages

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        """Where a replay leaves a tensor that the calls have made."""
        return self._slots.get(identity_of(tensor)) if self.owns(tensor) else None
