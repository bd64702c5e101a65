"""Matrix products. `matmul`, `einsum` and `nn.Linear` arrive as these."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from fusewright.core.errors import NeedsConstantError, UnsupportedError
from fusewright.core.graph import Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Size, Varying
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.registry import Call, precision_of, translates
from fusewright.ops.rounding import roundings_of_matmul

# Fewer multiply-adds take cuBLAS less time than our two launches.
_FEWEST_PRODUCTS = 1 << 27
_LONGEST_TINY_SIDE, _FEWEST_TINY_MATRICES = 4, 256

_precision = precision_of("matmul")


def _leave(reason: str) -> UnsupportedError:
    return UnsupportedError(f"a matrix product stays with the vendor's library {reason}")


def _stacked(call: Call, operand: torch.Tensor, *, is_right: bool = False) -> Array:
    node, layout = call.memory.array(operand)
    if is_right and operand.dim() == 1:
        layout = Layout((*layout.shape, 1), (*layout.strides, 0), layout.offset)
    return Array(node, layout.broadcast((1,) * (3 - len(layout.shape)) + layout.shape))


def _check_batch(
    call: Call, left: torch.Tensor, right: torch.Tensor, shape: Shape, k: Size
) -> None:
    """At first, a large product that a kernel takes only at a fixed batch size gets that."""
    count, m, n = shape
    varying = sum(isinstance(size, Varying) for size in (m, k))
    if (
        (isinstance(n, Varying) or varying > (count == 1))
        and not call.graph.is_polynomial
        and call.draws.gpu
        and call.has_pytorch
        and left.dtype == torch.float32
        and left.numel() * right.shape[-1] >= _FEWEST_PRODUCTS
    ):
        raise NeedsConstantError


def _matmul(call: Call, left: torch.Tensor, right: torch.Tensor, addend: Any = None) -> Node:
    """A stack of matrices, in the dtype in which it is summed."""
    if not left.is_floating_point() or not left.dtype == right.dtype == call.dtype:
        raise _leave("unless its operands have one floating dtype")
    if call.has_pytorch and (right.dim() == 1 or not call.layout.is_row_major):
        raise _leave("when its result is a vector, or is not contiguous")
    operands = [_stacked(call, left), _stacked(call, right, is_right=True)]
    (count, m, k), n = operands[0].layout.shape, operands[1].layout.shape[2]
    if 0 in (count, m, k, n) or operands[1].layout.shape[:2] != (count, k):
        raise _leave("when it is empty or its shapes disagree")
    _check_batch(call, left, right, (count, m, n), k)
    if addend is not None:
        operands.append(_addend(call, addend, (count, m, n), is_column=right.dim() == 1))
    may_round = (
        call.draws.gpu
        and left.dtype == torch.float32
        and call.memory.depend_on(_precision) == "tf32"
    )
    nodes = [node.strided(layout) for node, layout in operands]
    attributes = roundings_of_matmul(call, addend, left, right) if may_round else ""
    return call.graph.add("matmul", working_dtype(call.dtype), (count, m, n), nodes, attributes)


def _addend(call: Call, base: torch.Tensor, shape: Shape, *, is_column: bool) -> Array:
    return _stacked(call, base, is_right=is_column).broadcast(shape)


def _result(call: Call, stack: Node) -> Array:
    return Array(stack.to(call.dtype), Layout.dense(call.layout.shape))


def _is_outer(call: Call, left: torch.Tensor, right: torch.Tensor) -> bool:
    """A sum of one term is rounded once in eager, as the angles of a rotary embedding need."""
    depth = layout_of(left).shape[-1]
    is_alike = left.dtype == right.dtype == call.dtype and left.is_floating_point()
    return depth == 1 and is_alike and right.dim() > 1


def _is_tiny(call: Call, left: torch.Tensor, right: torch.Tensor) -> bool:
    """A library gives each matrix of a batch a whole tile, however small it is."""
    if (
        right.dim() != 3
        or not left.is_floating_point()
        or not left.dtype == right.dtype == call.dtype
    ):
        return False
    (count, m, k), (*theirs, n) = layout_of(left).shape, layout_of(right).shape
    is_short = [isinstance(size, int) and 0 < size <= _LONGEST_TINY_SIDE for size in (k, m, n)]
    is_tiny = theirs == [count, k] and is_short[0] and any(is_short[1:])
    return is_tiny and bool(left.shape[0] >= _FEWEST_TINY_MATRICES)


def _term_by_term(call: Call, left: torch.Tensor, right: torch.Tensor) -> Node:
    def factor(operand: torch.Tensor, axis: int, term: int) -> Node:
        node, (shape, strides, offset) = call.memory.array(operand)
        one = Layout((*shape[:axis], 1, *shape[axis + 1 :]), strides, offset + term * strides[axis])
        return call.widen(node.view(one.broadcast(call.layout.shape)))

    terms = (factor(left, 2, k) * factor(right, 1, k) for k in range(left.shape[2]))
    return functools.reduce(operator.add, terms)


@translates("mm", "bmm", "mv", "dot")
def multiply(call: Call, left: torch.Tensor, right: torch.Tensor) -> Array:
    if _is_outer(call, left, right):
        factors = [call.read(call.frame, operand, call.dtype) for operand in (left, right)]
        return call.frame.array(factors[0] * factors[1])
    return _result(
        call, (_term_by_term if _is_tiny(call, left, right) else _matmul)(call, left, right)
    )


@translates("addmm", "baddbmm", "addmv")
def multiply_and_add(
    call: Call, base: Any, left: Any, right: Any, *, alpha: Any = 1, beta: Any = 1
) -> Array:
    if base.dtype != left.dtype or not all(isinstance(n, int | float) for n in (alpha, beta)):
        raise _leave("when its dtypes differ, or a factor varies")
    if alpha == beta == 1:
        return _result(call, _matmul(call, left, right, base))
    # Given the factors, the library scales a sum before it rounds it, and skips a term of 0.
    if call.has_pytorch and (working_dtype(left.dtype) != left.dtype or not (alpha and beta)):
        raise _leave("when a factor is zero, or scales half precision")
    total = _matmul(call, left, right)
    total = total if alpha == 1 else total * alpha
    if beta:
        addend = call.widen(_addend(call, base, total.shape, is_column=right.dim() == 1).dense())
        total += addend if beta == 1 else addend * beta
    return _result(call, total)
