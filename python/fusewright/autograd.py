"""A fused call as one node of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright import _native
from fusewright.calls import Call
from fusewright.capture.records import Picked, Recorded
from fusewright.errors import FusionError
from fusewright.trees import map_leaves


class Backwards:
    """One capture's backward passes, each fused when a set of outputs first gets gradients."""

    def __init__(self, recorded: Recorded, fuse: Callable[[Any], Callable[..., Any]]) -> None:
        self.recorded, self._fuse = recorded, fuse
        self.fused: dict[tuple[int, ...], Callable[..., Any]] = {}

    def run(self, saved: Sequence[torch.Tensor], gradients: Sequence[Any]) -> Sequence[Any]:
        used = tuple(n for n, gradient in enumerate(gradients) if gradient is not None)
        if not used:
            return [None] * len(self.recorded.inputs)
        if used not in self.fused:
            self.fused[used] = self._fuse(functools.partial(self.recorded.backward, used))
        return self.fused[used](*saved, *(gradients[n] for n in used))  # type: ignore[no-any-return]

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
        return None, *ctx.backwards.run(ctx.saved_tensors, gradients)
