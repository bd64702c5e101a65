"""Pointwise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.eager import in_eager
from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node, Number, Term
from fusewright.core.storage import Array
from fusewright.ops.registry import Call, pointwise, promoted, translates

# Graph ops that ATen has under the same name, or under the name given.
_UNARY = (
    "abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor lgamma log "
    "log10 log1p log2 neg rsqrt sin sinh sqrt tan tanh trunc"
)
_BINARY = {op: op for op in ("atan2", "copysign", "fmod", "hypot", "mul", "remainder")}
_BINARY |= {"maximum": "maximum", "minimum": "minimum"}
_BINARY |= {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_BINARY |= dict.fromkeys(["bitwise_left_shift", "__lshift__", "__ilshift__"], "shl")
_BINARY |= dict.fromkeys(["bitwise_right_shift", "__rshift__", "__irshift__"], "shr")
_BINARY |= {"floor_divide": "floor_div"}


def _unary(op: str) -> Callable[[Node], Node]:
    return lambda x: x.apply(op)


def _binary(op: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: a.apply(op, b)


def _logical(op: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: a.to(torch.bool).apply(op, b.to(torch.bool))


for _op in _UNARY.split():
    pointwise(_op)(_unary(_op))
for _name, _op in _BINARY.items():
    pointwise(_name, operands=2)(_binary(_op))
for _op in ("eq", "ne", "lt", "le"):
    pointwise(_op, operands=2, tests=True)(_binary(_op))
for _op in ("and", "or", "xor"):
    pointwise(f"logical_{_op}", operands=2, tests=True)(_logical(_op))
pointwise("gt", operands=2, tests=True)(operator.gt)
pointwise("ge", operands=2, tests=True)(operator.ge)


def _scaled(x: Node, factor: Term) -> Node:
    return x if not isinstance(factor, Node) and factor == 1 else x * factor


@pointwise("add", operands=2)
def add(a: Node, b: Node, alpha: Term = 1) -> Node:
    return a + _scaled(b, alpha)


@pointwise("sub", operands=2)
def sub(a: Node, b: Node, alpha: Term = 1) -> Node:
    if a.dtype == torch.bool:
        raise UnsupportedError("PyTorch does not subtract bools")
    return a - _scaled(b, alpha)


@pointwise("rsub", operands=2)
def rsub(a: Node, b: Node, alpha: Term = 1) -> Node:
    return sub(b, a, alpha)


@translates("div")
def div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Array:
    frame, dtype = call.frame, torch.promote_types(promoted(a, b), call.dtype)
    top, bottom = call.read(frame, a, dtype), call.read(frame, b, dtype)
    if rounding_mode == "floor":
        return frame.array(top.apply("floor_div", bottom))
    on_host = not isinstance(b, torch.Tensor) or (b.is_cpu and call.outputs[0].is_cuda)
    # PyTorch's CUDA kernel multiplies by the reciprocal of a number.
    inverts = on_host and call.draws.gpu and dtype.is_floating_point
    quotient = top * (1 / bottom) if inverts else top / bottom
    return frame.array(quotient.apply("trunc") if rounding_mode else quotient)


@translates("pow")
def power(call: Call, base: Any, exponent: Any) -> Array:
    frame, dtype = call.frame, torch.promote_types(promoted(base, exponent), call.dtype)
    if not dtype.is_floating_point and isinstance(exponent, int) and exponent < 0:
        raise UnsupportedError("PyTorch does not raise integers to negative powers")
    nodes = call.read(frame, base, dtype), call.read(frame, exponent, dtype)
    return frame.array(nodes[0].apply("pow", nodes[1]))


@translates("where")
def where(call: Call, condition: torch.Tensor, chosen: Any, otherwise: Any) -> Array:
    frame = call.frame
    branches = [call.read(frame, branch, call.dtype) for branch in (chosen, otherwise)]
    return frame.array(call.read(frame, condition, torch.bool).select(*branches))


@translates("masked_fill")
def masked_fill(call: Call, x: torch.Tensor, mask: torch.Tensor, value: Any) -> Array:
    return where(call, mask, value, x)  # type: ignore[return-value]


def clamp(x: Node, low: Term | None, high: Term | None) -> Node:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@functools.cache
def _wraps_negative_bounds() -> bool:
    """PyTorch 2.11 takes -1 for 255 where it bounds a uint8, and later ones for no bound."""
    with in_eager():
        return bool(torch.zeros(1, dtype=torch.uint8, device="cpu").clamp_min(-1))


@translates("clamp", "hardtanh")
def clamp_tensor(call: Call, x: torch.Tensor, *bounds: Any) -> Array:
    """A bound past the end of an integer dtype is no bound, where PyTorch takes one at all."""
    dtype = torch.promote_types(promoted(x, *filter(torch.is_tensor, bounds)), call.dtype)

    def read(operand: Any) -> Any:
        if isinstance(operand, int | float) and not dtype.is_floating_point and dtype != torch.bool:
            if dtype == torch.uint8 and operand < 0 and _wraps_negative_bounds():
                operand %= 256
            operand = min(max(operand, torch.iinfo(dtype).min), torch.iinfo(dtype).max)
        return operand if operand is None else call.read(call.frame, operand, dtype)

    return call.frame.array(clamp(*map(read, (x, *bounds))))


translates("clamp_min")(lambda call, x, low: clamp_tensor(call, x, low, None))
translates("clamp_max")(lambda call, x, high: clamp_tensor(call, x, None, high))


@pointwise("isnan", tests=True)
def is_nan(x: Node) -> Node:
    return x.apply("ne", x)


def _equals_infinity(x: Node, infinity: float) -> Node:
    return x.apply("eq", infinity) if x.dtype.is_floating_point else is_nan(x)


pointwise("isinf", tests=True)(lambda x: _equals_infinity(abs(x), math.inf))
pointwise("isposinf", tests=True)(lambda x: _equals_infinity(x, math.inf))
pointwise("isneginf", tests=True)(lambda x: _equals_infinity(x, -math.inf))
pointwise("logical_not", tests=True)(lambda x: x.apply("eq", 0))
pointwise("bitwise_not")(lambda x: x.apply("xor", -1))
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("frac")(lambda x: x - x.apply("trunc"))
pointwise("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
pointwise("fmax", operands=2)(lambda a, b: (is_nan(b) | (a > b)).select(a, b))
pointwise("fmin", operands=2)(lambda a, b: (is_nan(b) | (a < b)).select(a, b))
pointwise("addcmul", operands=3)(lambda x, a, b, value=1: x + _scaled(a * b, value))
pointwise("addcdiv", operands=3)(lambda x, a, b, value=1: x + _scaled(a / b, value))


@pointwise("signbit", tests=True)
def signbit(x: Node) -> Node:
    return (x.like(1).apply("copysign", x) if x.dtype.is_floating_point else x) < 0


@pointwise("round")
def round_to(x: Node, decimals: int = 0) -> Node:
    if not decimals:
        return x.apply("round")
    if not x.dtype.is_floating_point:
        raise UnsupportedError("PyTorch does not round integers to decimals")
    scale = 10.0 ** abs(decimals)
    return (
        (x * scale).apply("round") / scale if decimals > 0 else (x / scale).apply("round") * scale
    )


@pointwise("lerp", operands=3)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    """From the nearer end, so that both are exact."""
    near = abs(weight) < 0.5
    return near.select(weight, weight - 1).apply("fma", end - start, near.select(start, end))


@pointwise("logaddexp", operands=2)
def logaddexp(a: Node, b: Node) -> Node:
    general = a.apply("maximum", b) + (-abs(a - b)).apply("exp").apply("log1p")
    return (_equals_infinity(abs(a), math.inf) & a.apply("eq", b)).select(a, general)


@pointwise("xlogy", operands=2)
def xlogy(x: Node, y: Node) -> Node:
    return is_nan(y).select(y, x.apply("eq", 0).select(0, x * y.apply("log")))


@translates("nan_to_num")
def nan_to_num(
    call: Call, tensor: torch.Tensor, nan: Number | None, high: Number | None, low: Number | None
) -> Array:
    x = call.read(call.frame, tensor, call.dtype)
    if call.dtype.is_floating_point:
        largest = torch.finfo(call.dtype).max
        lowered = x.apply("eq", math.inf).select(largest if high is None else high, x)
        bounded = x.apply("eq", -math.inf).select(-largest if low is None else low, lowered)
        x = is_nan(x).select(nan or 0, bounded)
    return call.frame.array(x)
