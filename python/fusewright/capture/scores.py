"""Keeps autograd from saving the scores of written-out attention, or of a large cross-entropy.

The backward pass makes them again from their product's operands. The planner then finds all of the
gradient in one graph, and stores none of attention's scores (src/passes/attention_search.h), or a
chunk of the logits at a time (src/passes/chunked_logits.c).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from fusewright import ops
from fusewright.capture.backward import Saved
from fusewright.capture.memory import Memory
from fusewright.capture.recipes import RecipeWriter, storage_of
from fusewright.capture.tapes import identity_of
from fusewright.capture.tracer import changed_operands, is_pointwise
from fusewright.core.sizes import example
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.core.targets import Gpu
from fusewright.core.trees import map_leaves, tensors_in

_SOFTMAXES = {"_softmax", "_safe_softmax", "_log_softmax"}
# As in src/passes/chunked_logits.c.
_CHUNK_BYTES, _FEWEST_ROWS = 256 << 20, 2048
# These have no tag that says so.
_POINTWISE = {"_to_copy", "masked_fill", "masked_fill_", "tril", "tril_", "triu", "triu_"}


class _Read(NamedTuple):
    """An alias of a tensor, and what that held when a call read it."""

    tensor: torch.Tensor
    array: Array


def _is_attention(writer: RecipeWriter) -> bool:
    return "bmm" in writer.recipe.calls[0][0].name()


class Scores:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # What may be either, by the storages that follow from its first product.
        self._writers: dict[Any, RecipeWriter] = {}
        self._complete: list[RecipeWriter] = []
        self._copies: dict[Any, Saved] = {}

    @staticmethod
    def for_device(memory: Memory, gpu: Gpu | None) -> Scores | None:
        """None where no kernel would take the gradient."""
        return Scores(memory) if gpu and gpu.architecture == ops.attention.HOPPER else None

    def _read(self, tensor: torch.Tensor) -> _Read:
        with self._memory.untraced():
            return _Read(tensor.detach(), self._memory.array(tensor))

    def _write(self, writer: RecipeWriter, call: tuple[Any, Any, Any], made: list[Any]) -> None:
        args, kwargs = map_leaves(writer.template, call[1:])
        writer.recipe.calls.append((call[0], args, kwargs, list(map(writer.add, made))))
        for storage in map(storage_of, made):
            writer.own_storages.add(storage)
            self._writers[storage] = writer

    def _give_up(self, writer: RecipeWriter) -> None:
        self._complete = [other for other in self._complete if other is not writer]
        for storage in writer.own_storages:
            self._writers.pop(storage, None)

    def notice(self, func: OpOverload, args: Any, kwargs: Any, returned: Any) -> None:
        """Sees each call once it is traced."""
        name, read, made = (
            func.overloadpacket.__name__,
            tensors_in((args, kwargs)),
            tensors_in(returned),
        )
        writers = {id(x): x for tensor in read if (x := self._writers.get(storage_of(tensor)))}
        if not writers:
            self._begin((func, args, kwargs), made)
            return
        # A recipe needs nothing of such a call, and must not have its effects again.
        if not made and not func._schema.is_mutable:
            return
        writer, *others = writers.values()
        foreign = [x for x in read if not writer.owns(x)]
        is_view = all(map(writer.owns, made)) and not func._schema.is_mutable
        is_simple = is_view or is_pointwise(func) or name in _POINTWISE | _SOFTMAXES
        ends = (
            (name == "bmm" and len(foreign) == 1)
            if _is_attention(writer)
            else name == "nll_loss_forward"
        )
        if ends and not others and writer not in self._complete:
            self._complete.append(writer)
        elif (
            is_simple
            and not others
            and torch.Tag.nondeterministic_seeded not in func.tags
            and all(map(writer.owns, changed_operands(func, args, kwargs)))
            and all(self._can_give(writer, tensor) for tensor in foreign)
            and all(map(self._memory.is_native, made))
        ):
            self._write(writer, (func, args, kwargs), made)
        else:
            for each in writers.values():
                self._give_up(each)
            self._begin((func, args, kwargs), made)

    def _begin(self, call: tuple[Any, Any, Any], made: list[Any]) -> None:
        name, operands = call[0].overloadpacket.__name__, call[1]
        if (name in ("bmm", "baddbmm") and self._may_be_scores(*operands)) or (
            name in ("mm", "addmm") and self._may_be_logits(made[0], *operands)
        ):
            self._write(RecipeWriter(self._read), call, made)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return not tensor.dim() and self._memory.storage(tensor).known is not None

    def _can_give(self, writer: RecipeWriter, tensor: torch.Tensor) -> bool:
        """A recipe has one value for each tensor, and gives it no gradient."""
        earlier = (
            x for x in writer.recipe.given.values() if identity_of(x.tensor) == identity_of(tensor)
        )
        return (
            not tensor.requires_grad
            and (self._memory.is_native(tensor) or self._is_known(tensor))
            and all(read.array.node is self._memory.array(tensor).node for read in earlier)
        )

    def _may_be_scores(self, *operands: torch.Tensor) -> bool:
        *addends, queries, keys = operands
        return (
            (queries.requires_grad or keys.requires_grad)
            and not any(x.requires_grad for x in addends)
            and ops.attention.suits_gradient_kernel(queries)
            and all(map(self._memory.is_native, operands))
        )

    def _may_be_logits(self, product: torch.Tensor, *operands: torch.Tensor) -> bool:
        rows, classes = map(example, layout_of(product).shape)
        return (
            rows >= 2 * _FEWEST_ROWS
            and rows * classes * product.element_size() > _CHUNK_BYTES
            and all(map(self._memory.is_native, operands))
        )

    def _copy(self, read: _Read, keep: Callable[[torch.Tensor], Saved]) -> Saved:
        """Eager does not save this, and so lets the user change it before the backward pass."""
        key = read.array.node.number, read.array.layout
        if not self._memory.is_native(read.tensor):
            return keep(read.tensor)
        if key not in self._copies:
            self._copies[key] = keep(self._memory.copy_of(read.tensor, read.array))
        return self._copies[key]

    def drop_saved(
        self,
        living: Iterable[Saved],
        returned: Iterable[Any],
        keep: Callable[[torch.Tensor], Saved],
    ) -> None:
        """Gives recipes to the saved tensors that can do with one."""
        for tensor in tensors_in(list(returned)):
            if writer := self._writers.get(storage_of(tensor)):
                self._give_up(writer)
        tensors = [(x, x.tensor) for x in living if x.tensor is not None and not x.recipe]
        kept = {(identity_of(x), self._memory.array(x).node.number): saved for saved, x in tensors}
        for writer in self._complete:
            slots = [(saved, writer.slot_of(x)) for saved, x in tensors if writer.owns(x)]
            if not slots or not all(slot for _, slot in slots):
                continue
            given = writer.recipe.given
            for number, read in given.items():
                same = kept.get((identity_of(read.tensor), read.array.node.number))
                given[number] = same or self._copy(read, keep)
            for saved, slot in slots:
                assert slot
                saved.recipe = writer.recipe, slot
        # These would keep alive the parts of autograd's graph that no result needs.
        self._writers, self._complete, self._copies = {}, [], {}
