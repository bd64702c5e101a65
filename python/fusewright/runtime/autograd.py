"""A fused call as nodes of autograd's graph, one for each segment of its backward pass."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright import _native
from fusewright.capture.backward import Orders
from fusewright.capture.records import Blank, Recorded, Segment
from fusewright.capture.session import compiling
from fusewright.capture.shapings import Shaping
from fusewright.capture.tapes import Tape
from fusewright.core.errors import FusionError, NeedsConstantError
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Sizes
from fusewright.core.symbols import Symbols
from fusewright.runtime.calls import Call

_CONSTANT_NEEDED = (
    "the backward pass needs a constant size: call int() on each of the input's sizes in forward"
)
# Takes a function, and how its tensors depend on run-time sizes.
Fuse = Callable[[Callable[..., Any], Shaping | None], Callable[..., Any]]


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


def _with_memory(gradient: torch.Tensor) -> torch.Tensor:
    """Autograd stands for some gradients of zeros by a tensor that has none."""
    return torch.zeros_like(gradient) if gradient._is_zerotensor() else gradient


class Passes:
    """One segment's backward passes. Each is made when a set of outputs first gets gradients.

    First derivatives are fused. PyTorch runs the higher ones.
    """

    def __init__(self, segment: Segment, symbols: Symbols | None, fuse: Fuse) -> None:
        self.segment, self._symbols, self._fuse = segment, symbols, fuse
        self.fused: dict[Any, Callable[..., Any]] = {}
        self._tapes: dict[Any, Tape] = {}

    def run(self, orders: Orders, saved: Sequence[Any], given: Sequence[Any], sizes: Sizes) -> Any:
        if self._symbols:
            return self._run_taped(orders, saved, given, sizes)
        if orders not in self.fused:
            backward = functools.partial(self.segment.backward, orders)
            self.fused[orders] = self._fuse(backward, None) if len(orders) == 1 else backward
        return self.fused[orders](*saved, *given)

    def _blanks(self, orders: Orders) -> list[Blank]:
        results, given = self.segment.output_blanks, list[Blank]()
        for used in orders:
            results, given = self.segment.input_blanks + given, given + [results[n] for n in used]
        return given

    def _add_tape(self, orders: Orders, broadcast: tuple[bool, ...]) -> None:
        assert self._symbols
        pairs = zip(self._blanks(orders), broadcast, strict=True)
        given = [_broadcast(blank) if is_broadcast else blank for blank, is_broadcast in pairs]
        backward = functools.partial(self.segment.backward, orders)
        try:
            with compiling:
                tape = Tape(backward, self._symbols, self.segment.saved_blanks + given)
        except NeedsConstantError:
            raise FusionError(_CONSTANT_NEEDED) from None
        self.fused[orders, broadcast] = self._fuse(tape, tape.shaping) if len(orders) == 1 else tape
        self._tapes[orders, broadcast] = tape

    def _run_taped(
        self, orders: Orders, saved: Sequence[Any], given: Sequence[Any], sizes: Sizes
    ) -> Any:
        # Distinct objects, since one given twice may stand for two symbolic shapes.
        given = [gradient.to_dense().detach() for gradient in given]
        key = orders, tuple(not any(gradient.stride()) for gradient in given)
        if key not in self._tapes:
            self._add_tape(*key)
        forms = self._tapes[key].forms(sizes)
        if forms is None:
            raise FusionError(_CONSTANT_NEEDED)
        markers = map(given[-1].new_empty, forms[0])
        return self.fused[key](*markers, *map(_laid_out, [*saved, *given], *forms[1:]))


def _handle(tensor: torch.Tensor) -> torch.Tensor:
    """Stands where a tensor does in autograd's graph, and keeps none of its memory."""
    if tensor.is_leaf:
        return tensor
    handle: torch.Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    handle.data = tensor.new_empty(0)
    return handle


def _unattached(value: Any) -> Any:
    is_attached = isinstance(value, torch.Tensor) and (value.requires_grad or value._is_view())
    return value.detach() if is_attached else value


class Backwards:
    """Runs a plan, and puts its results in autograd's graph."""

    def __init__(self, recorded: Recorded, fuse: Fuse) -> None:
        self.passes = [Passes(segment, recorded.symbols, fuse) for segment in recorded.segments]
        self._count = recorded.result_count

    def run(self, call: Call, bound: list[Any]) -> list[Any]:
        made = _native.run(call, bound)
        attached: dict[int, Any] = {}
        for passes in self.passes:
            segment = passes.segment
            inputs = [attached[n] for n in segment.upstream] + [bound[n] for n in segment.inputs]
            handles = list(map(_handle, inputs))
            outputs = FusedCall.apply((passes, call.sizes, handles, made), *inputs)
            attached.update(zip(segment.outputs, outputs, strict=True))
        return [attached[n] if n in attached else _unattached(made[n]) for n in range(self._count)]


def _derivative(ctx: Any, saved: Sequence[Any], earlier: Sequence[Any], gradients: Any) -> Any:
    """The gradients of the segment's inputs, and of the `earlier` gradients."""
    used = tuple(n for n, gradient in enumerate(gradients) if gradient is not None)
    if not used:
        return [None] * (len(ctx.handles) + len(earlier))
    orders = (*ctx.orders, used)
    given = [*earlier, *(_with_memory(gradients[n]) for n in used)]
    if not torch.is_grad_enabled():
        return ctx.passes.run(orders, saved, given, ctx.sizes)
    parts = ctx.passes, ctx.sizes, ctx.handles, orders, [x.detach() for x in saved]
    return FusedDerivative.apply(parts, *ctx.handles, *given)


class FusedCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *_inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.passes, ctx.sizes, ctx.handles, made = parts
        ctx.orders, segment = (), ctx.passes.segment
        saved = (made[place] for place in segment.saved)
        ctx.save_for_backward(*(x.detach() if x._is_view() else x for x in saved))
        ctx.set_materialize_grads(False)
        outputs = (made[place].detach() for place in segment.outputs)
        # Autograd refuses changes in place to a view made here, as it must if the view has aliases.
        return tuple(
            x.view_as(x) if aliased else x
            for x, aliased in zip(outputs, segment.aliased, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *_derivative(ctx, ctx.saved_tensors, (), gradients)


class FusedDerivative(torch.autograd.Function):
    """A backward pass under `create_graph=True`, as a function of the inputs and the gradients."""

    @staticmethod
    def forward(ctx: Any, parts: tuple[Any, ...], *operands: torch.Tensor) -> tuple[Any, ...]:
        ctx.passes, ctx.sizes, ctx.handles, ctx.orders, saved = parts
        given = operands[len(ctx.handles) :]
        ctx.save_for_backward(*saved, *given)
        ctx.set_materialize_grads(False)
        results = ctx.passes.run(ctx.orders, saved, given, ctx.sizes)
        return tuple(x if x is None else x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        kept, count = ctx.saved_tensors, len(ctx.passes.segment.saved)
        return None, *_derivative(ctx, kept[:count], kept[count:], gradients)
