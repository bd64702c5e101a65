"""Matrix products. `matmul`, `einsum` and `nn.Linear` arrive as these."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.core.errors import NotLinearError, UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Batched, Layout
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.registry import Call, precision_of, translates

# Fewer multiply-adds take cuBLAS less time than our two launches.
_FEWEST_PRODUCTS = 1 << 27

_precision = precision_of("matmul")


def _leave(reason: str) -> UnsupportedError:
    return UnsupportedError(f"a matrix product stays with the vendor's library {reason}")


def _stacked(call: Call, operand: torch.Tensor) -> Node:
    node, layout = call.memory.array(operand)
    return Array(node, layout.broadcast((1,) * (3 - operand.dim()) + layout.shape)).dense()


def _product(call: Call, left: torch.Tensor, right: torch.Tensor) -> Node:
    if left.dtype != torch.float32 or right.dtype != torch.float32:
        raise _leave("for any dtype but float32")
    if not call.layout.is_row_major:
        raise _leave("when its result is not contiguous")
    operands = [_stacked(call, operand) for operand in (left, right)]
    (count, rows, inner), outer = operands[0].shape, operands[1].shape[2]
    if 0 in (count, rows, inner, outer) or operands[1].shape[:2] != (count, inner):
        raise _leave("when it is empty or its shapes disagree")
    varying = [isinstance(size, Batched) for size in (rows, inner)]
    if isinstance(outer, Batched) or sum(varying) > (count == 1):
        if not call.draws.gpu or left.numel() * right.shape[-1] < _FEWEST_PRODUCTS:
            raise _leave("when it is this small, or on a CPU")
        raise NotLinearError
    product = call.graph.add("matmul", torch.float32, (count, rows, outer), operands)
    return product.view(Layout.dense(call.layout.shape))


def _either(call: Call, ours: Node, *args: Any, **kwargs: Any) -> Array:
    sides = [ours, call.offer(*args, **kwargs).dense()]
    tf32 = call.draws.gpu and call.memory.depend_on(_precision) == "tf32"
    return Array.of(call.graph.add("choice", call.dtype, ours.shape, sides, "tf32" if tf32 else ""))


def _is_outer(call: Call, left: torch.Tensor, right: torch.Tensor) -> bool:
    """A sum of one term is rounded once in eager, as the angles of a rotary embedding need."""
    depth = layout_of(left).shape[-1]
    return depth == 1 and left.dtype == right.dtype == call.dtype and left.is_floating_point()


@translates("mm", "bmm")
def multiply(call: Call, left: torch.Tensor, right: torch.Tensor) -> Array:
    if _is_outer(call, left, right):
        factors = [call.read(call.frame, operand, call.dtype) for operand in (left, right)]
        return call.frame.array(factors[0] * factors[1])
    return _either(call, _product(call, left, right), left, right)


@translates("addmm", "baddbmm")
def multiply_and_add(call: Call, base: Any, left: Any, right: Any, **factors: Any) -> Array:
    alpha, beta = (factors.get(name, 1) for name in ("alpha", "beta"))
    if base.dtype != left.dtype or not all(isinstance(n, int | float) and n for n in (alpha, beta)):
        raise _leave("when its dtypes differ, or a factor is zero or varies")
    product = _product(call, left, right)
    addend = call.memory.array(base).broadcast(product.shape).dense()
    ours = (product if alpha == 1 else product * alpha) + (addend if beta == 1 else addend * beta)
    return _either(call, ours, base, left, right, **factors)
