"""Activations, and the gates of recurrent cells, by PyTorch's own formulas."""

from __future__ import annotations

import math

import torch

from fusewright.core.graph import Node, Term
from fusewright.core.sizes import Size
from fusewright.core.storage import Array
from fusewright.ops.arithmetic import clamp
from fusewright.ops.registry import Call, pointwise, translates


@pointwise("sigmoid")
def sigmoid(x: Node) -> Node:
    return 1 / (1 + (-x).apply("exp"))


def log_sigmoid(x: Node) -> Node:
    return x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")


@pointwise("softplus")
def softplus(x: Node, beta: Term, threshold: Term) -> Node:
    scaled = x * beta
    return (scaled > threshold).select(x, scaled.apply("exp").apply("log1p") / beta)


@pointwise("elu")
def elu(x: Node, alpha: Term, scale: Term, input_scale: Term) -> Node:
    return (x > 0).select(x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


@pointwise("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))
        return 0.5 * x * (1 + inner.apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


@pointwise("mish")
def mish(x: Node) -> Node:
    """tanh(log(1 + e)) is a ratio of polynomials in e, and 1 to any precision past x = 20."""
    power = x.apply("exp")
    top = power * (power + 2)
    return (x > 20).select(x, x * (top / (top + 2)))


@pointwise("logit")
def logit(x: Node, eps: float | None) -> Node:
    x = (
        x
        if eps is None
        else (x < eps).select(eps, (x > 1 - x.like(eps)).select(1 - x.like(eps), x))
    )
    return (x / (1 - x)).apply("log")


pointwise("relu")(lambda x: x.apply("maximum", 0))
pointwise("leaky_relu")(lambda x, slope: (x > 0).select(x, x * slope))
pointwise("_prelu_kernel", operands=2)(lambda x, slope: (x > 0).select(x, x * slope))
pointwise("celu")(lambda x, alpha: elu(x, alpha, 1, 1 / alpha))
pointwise("silu")(lambda x: x / (1 + (-x).apply("exp")))
pointwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
pointwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
pointwise("hardshrink")(lambda x, width: (abs(x) <= width).select(0, x))
pointwise("softshrink")(lambda x, width: x - clamp(x, -width, width))
pointwise("threshold")(lambda x, threshold, value: (x <= threshold).select(value, x))


@translates("log_sigmoid_forward")
def log_sigmoid_forward(call: Call, x: torch.Tensor) -> list[Array]:
    """The CPU's backward pass reads the second result, which a GPU leaves empty."""
    node = call.read(call.frame, x, call.dtype)
    is_kept = call.outputs[1].dim() == x.dim() and x.is_cpu
    decay = call.frame.array((-abs(node)).apply("exp")) if is_kept else call.zeros(1)
    return [call.frame.array(log_sigmoid(node)), decay]


@translates("glu")
def glu(call: Call, x: torch.Tensor, axis: int) -> Array:
    frame, (node, layout) = call.frame, call.memory.array(x)
    width: Size = frame.shape[axis]
    value, gate = (
        call.widen(frame.read(Array(node, layout.sliced(axis % x.dim(), start, width))))
        for start in (0, width)
    )
    return frame.array(value * sigmoid(gate))
