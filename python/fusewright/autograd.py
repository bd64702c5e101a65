"""A fused call as one node of autograd's graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright import _native
from fusewright.calls import Call
from fusewright.capture.records import Blank, Picked, Recorded
from fusewright.capture.session import compiling
from fusewright.capture.tapes import Tape
from fusewright.errors import FusionError, NotLinearError
from fusewright.layouts import Batched, Layout
from fusewright.trees import map_leaves

_MARKER = Layout((Batched(1), 0), (1, 1))
_CONSTANT_NEEDED = (
    "the backward pass needs a constant batch size: call len() of the input in forward"
)


def _laid_out(tensor: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    """A gradient may come in any layout, and so may a saved tensor that went through hooks."""
    if tensor.stride() == strides:
        return tensor
    copy = tensor.new_empty_strided(shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def _broadcast(blank: Blank) -> Blank:
    shape = blank.layout.shape
    return dataclasses.replace(blank, layout=Layout(shape, (0,) * len(shape)))


class Backwards:
    """One capture's backward passes, each fused when a set of outputs first gets gradients."""

    def __init__(self, recorded: Recorded, fuse: Callable[..., Callable[..., Any]]) -> None:
        self.recorded, self._fuse = recorded, fuse
        self.fused: dict[Any, Callable[..., Any]] = {}
        self._tapes: dict[Any, Tape] = {}

    def run(self, saved: Sequence[torch.Tensor], gradients: Sequence[Any], batch: int) -> Any:
        used = tuple(n for n, gradient in enumerate(gradients) if gradient is not None)
        if not used:
            return [None] * len(self.recorded.inputs)
        if self.recorded.symbol:
            # Distinct objects, since one given twice may stand for two symbolic shapes.
            return self._run_taped(
                saved, {n: gradients[n].to_dense().detach() for n in used}, batch
            )
        if used not in self.fused:
            self.fused[used] = self._fuse(functools.partial(self.recorded.backward, used), ())
        return self.fused[used](*saved, *(gradients[n] for n in used))

    def _add_tape(self, key: tuple[tuple[int, bool], ...]) -> None:
        recorded = self.recorded
        assert recorded.symbol
        given = [
            _broadcast(recorded.gradients[n]) if is_broadcast else recorded.gradients[n]
            for n, is_broadcast in key
        ]
        backward = functools.partial(recorded.backward, [n for n, _ in key])
        try:
            with compiling:
                tape = Tape(backward, recorded.symbol, recorded.saved + given)
        except NotLinearError:
            raise FusionError(_CONSTANT_NEEDED) from None
        self.fused[key] = self._fuse(tape, (_MARKER, *(blank.layout for blank in tape.given)))
        self._tapes[key] = tape

    def _run_taped(
        self, saved: Sequence[torch.Tensor], gradients: dict[int, torch.Tensor], batch: int
    ) -> Any:
        key = tuple((n, not any(gradient.stride())) for n, gradient in gradients.items())
        if key not in self._tapes:
            self._add_tape(key)
        sizes = self._tapes[key].sizes(batch)
        if sizes is None:
            raise FusionError(_CONSTANT_NEEDED)
        given = [*saved, *gradients.values()]
        marker = given[-1].new_empty((batch, 0))
        return self.fused[key](marker, *map(_laid_out, given, *sizes))

    def differentiable(self, call: Call) -> Call:
        return call._replace(through=functools.partial(self._call, call))

    def _call(self, call: Call, tensors: list[torch.Tensor]) -> Any:
        results: list[torch.Tensor] = []
        inputs = [tensors[number] for number in self.recorded.inputs]
        outputs = FusedCall.apply((self, call, tensors, results), *inputs)

        def pick(leaf: Any) -> Any:
            if not isinstance(leaf, Picked):
                return leaf
            if leaf.source == "result":
                return _unattached(results[leaf.number])
            return (outputs if leaf.source == "output" else tensors)[leaf.number]

        return map_leaves(pick, self.recorded.structure)


def _unattached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad or tensor._is_view() else tensor


class FusedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *_inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.backwards, call, tensors, results = parts
        ctx.batch = call.batch
        recorded = ctx.backwards.recorded
        made = _native.run(call, tensors)
        first_result = len(recorded.aliased)
        first_saved = first_result + recorded.result_count
        results += made[first_result:first_saved]
        saved = [x.detach() if x._is_view() else x for x in made[first_saved:]]
        if any(recorded.rewritten):
            # Eager does not count a change of running statistics, and every call of ours does.
            saved = [
                x.data if skip else x for x, skip in zip(saved, recorded.rewritten, strict=True)
            ]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Autograd refuses changes in place to a view made here, as it must if the view has aliases.
        return tuple(
            x.view_as(x) if aliased else _unattached(x)
            for x, aliased in zip(made, recorded.aliased, strict=False)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise FusionError(
                "a fused call has no second derivative: for create_graph=True, call the model"
            )
        return None, *ctx.backwards.run(ctx.saved_tensors, gradients, ctx.batch)
