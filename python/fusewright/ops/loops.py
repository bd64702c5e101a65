"""A recurrent layer's direction as a loop in the graph, and its gradient as one the other way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from fusewright.core.storage import Array
from fusewright.ops.cells import CELLS, Step, Values
from fusewright.ops.registry import Call, translates

Tensor = torch.Tensor

# `operands` have the shape [steps, samples, any, width], and the rest is as in docs/graph.md.
_LIBRARY = torch.library.Library("fusewright", "FRAGMENT")
_LIBRARY.define(
    "loop(str cell, bool is_gradient, Tensor[] operands, Tensor weights, Tensor starts,"
    " bool backwards) -> Tensor"
)


def _body(
    name: str, is_gradient: bool, operands: Sequence[Values], products: Values, states: Values
) -> Values:
    cell = CELLS[name]
    if not is_gradient:
        given, biases = operands
        return cell.forward(given, [a + b for a, b in zip(products, biases, strict=True)], states)
    due = list(operands[-1])
    due[0] = due[0] + products[0]
    if cell.reads_state:
        due[-1] = due[-1] + states[cell.gates]
    return cell.backward(Step(*operands[:-1]), due)


@torch.library.impl(_LIBRARY, "loop", "CompositeExplicitAutograd")
def _step_by_step(
    name: str,
    is_gradient: bool,
    operands: Sequence[Tensor],
    weights: Tensor,
    starts: Tensor,
    backwards: bool,
) -> Tensor:
    mixed, _, gates, width = weights.shape
    steps, results = list(zip(*(x.unbind() for x in operands), strict=True)), [starts]
    for step in steps[::-1] if backwards else steps:
        products = results[-1][:, :mixed].flatten(1) @ weights.reshape(-1, gates * width)
        values = [x.unbind(1) for x in step], products.chunk(gates, 1), results[-1].unbind(1)
        results.append(torch.stack(list(_body(name, is_gradient, *values)), 1))
    return torch.stack(results[:0:-1] if backwards else results[1:])


@torch.library.register_fake("fusewright::loop", lib=_LIBRARY)
def _blank(_: str, __: bool, operands: Any, weights: Tensor, starts: Tensor, ___: bool) -> Tensor:
    return weights.new_empty((operands[0].shape[0], *starts.shape))


@translates("loop")
def loop(
    call: Call,
    name: str,
    is_gradient: bool,
    operands: Sequence[Tensor],
    weights: Tensor,
    starts: Tensor,
    backwards: bool,
) -> Array:
    steps, samples, _, width = shape = call.layout.shape
    gates = int(weights.shape[2])

    def columns(tensor: Tensor) -> Values:
        node, layout = call.memory.array(tensor)
        first = layout.permuted([0, 1, 3])
        return [
            node.view(first._replace(offset=layout.offset + place * layout.strides[2]))
            for place in range(int(tensor.shape[2]))
        ]

    carried = [
        call.graph.add("carried", torch.float32, (steps, samples, width), (), f"value={place}")
        for place in range(gates + int(starts.shape[1]))
    ]
    body = _body(name, is_gradient, list(map(columns, operands)), carried[:gates], carried[gates:])
    given = [call.memory.array(x).dense() for x in (weights, starts)]
    return Array.of(
        call.graph.add("loop", torch.float32, shape, [*given, *body], "backwards" * backwards)
    )


class Sweep(torch.autograd.Function):
    """Takes the input's products, the recurrent weights and bias, and the first states, in float32.

    No gate is saved. The backward pass makes all steps' gates again in one product.
    """

    @staticmethod
    def forward(
        context: Any,
        name: str,
        backwards: bool,
        given: Tensor,
        weight: Tensor,
        bias: Tensor,
        starts: Tensor,
    ) -> Tensor:
        gates, width = given.shape[2:]
        operands = [given, bias.view(gates, width).expand_as(given)]
        weights = weight.T.view(1, width, gates, width)
        states: Tensor = torch.ops.fusewright.loop(
            name, False, operands, weights, starts, backwards
        )
        context.settings = name, backwards
        context.set_materialize_grads(False)
        context.save_for_backward(given, weight, bias, starts, states)
        return states

    @staticmethod
    def backward(context: Any, due: Tensor | None) -> Any:
        if due is None:
            return (None,) * len(context.needs_input_grad)
        name, backwards = context.settings
        given, weight, bias, starts, after = context.saved_tensors
        cell, (steps, samples, gates, width) = CELLS[name], given.shape
        joined = torch.cat([after, starts[None]] if backwards else [starts[None], after])
        before = joined.narrow(0, int(backwards), steps)
        hidden = before[:, :, 0].reshape(-1, width)
        with torch.autocast(due.device.type, enabled=False):
            recalled = torch.addmm(bias, hidden, weight.T).view(given.shape)
            # A higher derivative needs each step in autograd's graph.
            run = _step_by_step if torch.is_grad_enabled() else torch.ops.fusewright.loop
            found = run(
                name,
                True,
                [given, recalled, before, after, due],
                weight.view(gates, width, 1, width),
                starts.new_zeros(samples, cell.gradients, width),
                not backwards,
            )
            of_recalled, first = (
                found[:, :, :gates].reshape(-1, gates * width),
                found[-int(backwards)],
            )
            of_starts = [first[:, :gates].reshape(-1, gates * width) @ weight]
            of_weight = of_recalled.T @ hidden
        if cell.reads_state:
            of_starts = (
                [of_starts[0] + first[:, gates]]
                if cell.states == 1
                else [*of_starts, first[:, gates]]
            )
        is_in_order = cell.given_places == tuple(range(gates))
        of_given = (
            found[:, :, :gates]
            if is_in_order
            else torch.stack([found[:, :, i] for i in cell.given_places], 2)
        )
        return None, None, of_given, of_weight, of_recalled.sum(0), torch.stack(of_starts, 1)


class Moved(torch.autograd.Function):
    """Row i is row `there[i]` of x, or zeros for -1. `back` is the same map the other way, so the
    gradient is a gather too."""

    @staticmethod
    def forward(context: Any, x: Tensor, there: Tensor, back: Tensor) -> Tensor:
        context.save_for_backward(there, back)
        return x.index_select(0, there.clamp(min=0)).masked_fill((there < 0)[:, None], 0)

    @staticmethod
    def backward(context: Any, due: Tensor) -> Any:
        return Moved.apply(due, *context.saved_tensors[::-1]), None, None


def runs_users_python(node: Any) -> bool:
    """Of an autograd node. Our own functions behave as PyTorch's formulas do."""
    is_python = isinstance(node, BackwardCFunction)
    return is_python and vars(type(node))["_forward_cls"] not in (Sweep, Moved)
