"""A parameter's update as one op, since tracing its arithmetic op by op takes most of a capture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.core.graph import Node
from fusewright.core.storage import Array
from fusewright.ops.registry import Call, translates

Tensor = torch.Tensor
# Tensors, or a graph's nodes.
Values = Sequence[Any]

# The operands are the parameter, its gradient and its state, in the order of the rule's names. The
# results are the parameter and that state, but for a step count.
_LIBRARY = torch.library.Library("fusewright", "FRAGMENT")
_LIBRARY.define("update(str rule, bool[] flags, Tensor[] operands, Tensor[] numbers) -> Tensor[]")


def _apply(name: str, x: Any, *others: Any) -> Any:
    return x.apply(name, *others) if isinstance(x, Node) else getattr(torch, name)(x, *others)


def _momentum(flags: Sequence[bool], operands: Values, numbers: Values) -> Values:
    (decays, is_nesterov), (parameter, gradient, *state) = flags, operands
    rate, momentum, undamped, decay = numbers[:4]
    if decays:
        gradient = gradient + decay * parameter
    if not state:
        return [parameter - rate * gradient]
    velocity = momentum * state[0] + undamped * gradient
    direction = gradient + momentum * velocity if is_nesterov else velocity
    return parameter - rate * direction, velocity


def _adam(flags: Sequence[bool], operands: Values, numbers: Values) -> Values:
    (decays, is_decoupled), (parameter, gradient, step, mean, square, *most) = flags, operands
    rate, eps, decay, pull, kept, taken, *logarithms = numbers
    if decays and is_decoupled:
        parameter = parameter - rate * decay * parameter
    elif decays:
        gradient = gradient + decay * parameter
    mean = mean + pull * (gradient - mean)
    squares = [kept * square + taken * gradient * gradient]
    squares += [_apply("maximum", each, squares[0]) for each in most]
    # 1 - beta ** step, without its cancellation.
    first, second = (-_apply("expm1", (step + 1) * logarithm) for logarithm in logarithms)
    length = rate / first
    spread = _apply("sqrt", squares[-1]) * _apply("rsqrt", second) + eps
    return parameter - length * (mean / spread), mean, *squares


_RULES: dict[str, Callable[[Sequence[bool], Values, Values], Values]] = {
    "momentum": _momentum,
    "adam": _adam,
}


@torch.library.impl(_LIBRARY, "update", "CompositeExplicitAutograd")
def _on_tensors(rule: str, flags: list[bool], operands: Values, numbers: Values) -> list[Tensor]:
    return [torch.empty_like(operands[0]).copy_(x) for x in _RULES[rule](flags, operands, numbers)]


@torch.library.register_fake("fusewright::update", lib=_LIBRARY)
def _blank(rule: str, _: list[bool], operands: Values, __: Values) -> list[Tensor]:
    return [torch.empty_like(operands[0]) for _ in range(len(operands) - 1 - (rule == "adam"))]


@translates("update")
def update(call: Call, rule: str, flags: list[bool], *tensors: Values) -> list[Array]:
    operands, numbers = ([call.read(call.frame, x, call.dtype) for x in each] for each in tensors)
    return [call.frame.array(node) for node in _RULES[rule](flags, operands, numbers)]
