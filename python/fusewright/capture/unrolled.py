"""Keeps autograd from saving tensors for each step of a Python loop over a recurrent cell.

The backward pass makes them again. The planner then finds the steps and their gradients in one
graph, and makes a loop of each (src/passes/roll.c).
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from fusewright import _native
from fusewright.capture.backward import Saved, unpack
from fusewright.capture.memory import Memory
from fusewright.capture.recipes import RecipeWriter, storage_of
from fusewright.capture.tapes import identity_of
from fusewright.capture.tracer import changed_operands, is_pointwise
from fusewright.core.targets import Gpu
from fusewright.core.trees import map_leaves, tensors_in

# As in src/passes/stacks.h.
_FEWEST_STEPS = 8
_PRODUCTS = {"mm", "addmm"}
# What is made again, with pointwise ops and views. Any other op's results are saved.
_REPEATED = _PRODUCTS | {"cat", "stack", "embedding", "_to_copy", "_unsafe_view", "masked_fill"}
_REPEATED |= {"sum", "mean", "_softmax", "_log_softmax", "native_layer_norm", "unsafe_split"}
_REPEATED |= {"_fused_rms_norm", "var", "std", "var_mean", "std_mean", "linalg_vector_norm"}
_REPEATED |= {"nll_loss_forward", "mse_loss", "zeros", "zeros_like", "new_zeros", "scalar_tensor"}
# Their gradients look for the result among the inputs, which must so keep their very bits.
_SEARCHING = {"amax", "amin", "aminmax", "scatter_reduce", "index_reduce", "segment_reduce"}
_SEARCHING_WITHOUT_AN_AXIS = {"max", "min", "median", "nanmedian"}
_NORMS = {"linalg_vector_norm", "norm", "renorm", "dist", "_cdist_forward", "_pdist_forward"}


class _Call(NamedTuple):
    op: OpOverload
    args: Any
    kwargs: Any
    made: list[torch.Tensor]

    @property
    def name(self) -> str:
        return str(self.op.overloadpacket.__name__)

    @property
    def read(self) -> list[torch.Tensor]:
        return tensors_in((self.args, self.kwargs))

    @property
    def changed(self) -> set[Any]:
        return set(map(storage_of, changed_operands(self.op, self.args, self.kwargs)))

    @property
    def fresh(self) -> set[Any]:
        return set(map(storage_of, self.made)) - set(map(storage_of, self.read))

    @property
    def searches(self) -> bool:
        if self.name in _NORMS:
            return any(isinstance(each, float) and math.isinf(each) for each in self.args)
        if self.name in _SEARCHING_WITHOUT_AN_AXIS:
            return len(self.args) == 1
        return self.name.removesuffix("_") in _SEARCHING

    @property
    def can_be_repeated(self) -> bool:
        is_listed = (self.name in _REPEATED or is_pointwise(self.op)) and not self.searches
        return is_listed and torch.Tag.nondeterministic_seeded not in self.op.tags


class Unrolled:
    def __init__(self, memory: Memory, gpu: Gpu | None) -> None:
        self._memory, self._gpu = memory, gpu
        self._calls: list[_Call] = []

    def notice(self, func: OpOverload, args: Any, kwargs: Any, returned: Any) -> None:
        """Sees each call once it is traced."""
        if made := tensors_in(returned) or changed_operands(func, args, kwargs):
            self._calls.append(_Call(func, args, kwargs, made))

    def _has_loop(self) -> bool:
        graph = self._memory.graph
        # The plan meets any error again, and reports it.
        with contextlib.suppress(RuntimeError, ValueError):
            sizes, target = tuple(graph.examples), self._gpu or (0, 0, 0)
            kernels = _native.compile(graph.text(), -1, sizes, target, 0, False)[1]
            return any(name == "fw_loop" for name, *_ in kernels)
        return False

    def drop_saved(self, living: Iterable[Saved], keep: Callable[[torch.Tensor], Saved]) -> None:
        """Gives a recipe to what the steps have saved, if the forward pass then has a loop."""
        # These would keep alive the parts of autograd's graph that no result needs.
        calls, self._calls = self._calls, []
        steps = _steps(calls)
        touched = {identity_of(x) for call in steps for x in call.read + call.made}
        touched -= {identity_of(x) for call in calls if call.searches for x in call.read}
        stored = [(x, unpack(x)) for x in living if steps and not x.recipe]
        dropped = [(saved, x) for saved, x in stored if identity_of(x) in touched]
        writer = _recipe_for([x for _, x in dropped], steps, calls)
        given = writer.recipe.given if writer else {}
        if not (given and all(map(self._memory.is_native, given.values())) and self._has_loop()):
            return
        assert writer
        held = {storage_of(x) for _, x in stored}
        for number, tensor in given.items():
            # The user may change what eager does not save. A view may need the very strides.
            stays = storage_of(tensor) in held or not tensor.is_contiguous()
            given[number] = keep(tensor if stays else self._memory.copy_of(tensor))
        for saved, tensor in dropped:
            if (slot := writer.slot_of(tensor)) and slot.number not in given:
                saved.recipe = writer.recipe, slot


def _steps(calls: list[_Call]) -> list[_Call]:
    """From the first product to the last, of those that have the same weights many times."""
    places = collections.defaultdict(list)
    for place, call in enumerate(calls):
        if call.name in _PRODUCTS:
            places[identity_of(call.args[-1])].append(place)
    many = [place for own in places.values() if len(own) >= _FEWEST_STEPS for place in own]
    return calls[min(many) : max(many) + 1] if many else []


def _recipe_for(
    wanted: list[torch.Tensor], steps: list[_Call], calls: list[_Call]
) -> RecipeWriter | None:
    """It starts from what the steps read, or from the tensors that those are views of. Returns
    None if one of them has changed since."""
    if not wanted:
        return None
    own = {storage for call in steps if call.can_be_repeated for storage in call.fresh}
    own -= {storage for call in calls if not call.can_be_repeated for storage in call.changed}
    needed, storages = set(map(identity_of, wanted)), set(map(storage_of, wanted))
    changed_later, taken = set[Any](), list[_Call]()
    for call in reversed(calls):
        read, changed = call.read, call.changed
        makes = not needed.isdisjoint({*map(identity_of, call.made)} - {*map(identity_of, read)})
        if (makes and not changed and call.fresh <= own) or changed & storages & own:
            if call.name == "as_strided" or not changed_later.isdisjoint(map(storage_of, read)):
                return None
            taken.append(call)
            needed.update(map(identity_of, read))
            storages.update(map(storage_of, read))
        changed_later |= changed - own
    writer = RecipeWriter(lambda tensor: tensor)
    for call in reversed(taken):
        args, kwargs = map_leaves(writer.template, (call.args, call.kwargs))
        writer.recipe.calls.append((call.op, args, kwargs, list(map(writer.add, call.made))))
    writer.own_storages = storages
    return writer if own.isdisjoint(map(storage_of, writer.recipe.given.values())) else None
