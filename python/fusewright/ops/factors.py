"""Factors, inverses and solves inside a chain. Those of the data alone stay with PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array
from fusewright.ops.registry import Call, Translation

aten = torch.ops.aten
Tensor = torch.Tensor

# A larger triangular system is solved by its matrix's inverse, which serves the gradient too.
_MOST_SUBSTITUTED = 4
MOST_ROWS = 64

# PyTorch has no op for the inverse of a triangle.
_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("invert_lower(Tensor matrix) -> Tensor")


@torch.library.impl(_library, "invert_lower", "CompositeExplicitAutograd")
def _invert_lower_in_pytorch(matrix: Tensor) -> Tensor:
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return torch.linalg.solve_triangular(matrix, identity, upper=False).contiguous()  # type: ignore[no-any-return]


def _solve_triangular(
    matrix: Tensor, given: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    size = matrix.shape[-1]
    if unitriangular:
        places = torch.arange(size, device=matrix.device)
        matrix = matrix.masked_fill(places == places[:, None], 1)
    if not left:
        return _solve_triangular(matrix.mT, given.mT, upper=not upper).mT
    if size > _MOST_SUBSTITUTED:
        inverse: Tensor = torch.ops.fusewright.invert_lower(matrix.mT if upper else matrix)
        return (inverse.mT if upper else inverse) @ given
    rows: dict[int, Tensor] = {}
    for i in reversed(range(size)) if upper else range(size):
        rest = given.select(-2, i)
        for j, row in rows.items():
            rest = rest - matrix.select(-2, i).narrow(-1, j, 1) * row
        rows[i] = rest / matrix.select(-2, i).narrow(-1, i, 1)
    return torch.stack([rows[i] for i in range(size)], -2)


def _cholesky_solve(given: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _solve_triangular(lower.mT, _solve_triangular(lower, given, upper=False), upper=True)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    inverse: Tensor = torch.ops.fusewright.invert_lower(factor.mT if upper else factor)
    return inverse.mT @ inverse


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.cholesky_solve.default: _cholesky_solve,
    aten.cholesky_inverse.default: _cholesky_inverse,
}


def _of_the_point(call: Call, x: Tensor) -> Array:
    array = call.memory.array(x)
    if not call.graph.reads_first_input(array.node):
        raise UnsupportedError("it depends on the data alone")
    return array


def _stack(call: Call, x: Tensor, *, transposed: bool = False) -> Node:
    array, rank, size = _of_the_point(call, x), x.dim(), x.shape[-1]
    if not 0 < size <= MOST_ROWS or not x.numel() or x.dtype not in (torch.float32, torch.float64):
        raise UnsupportedError(f"it is no float32 or float64 matrix of 1 to {MOST_ROWS} rows")
    order = [*range(rank - 2), rank - 1, rank - 2] if transposed else None
    return array.dense(order).view(Layout.dense((x.numel() // size**2, size, size)))


def _each(op: str, stack: Node) -> Node:
    return stack.graph.add(op, stack.dtype, stack.shape, [stack])


def _diagonal(stack: Node, *, along_rows: int = 0) -> Node:
    count, height, width = stack.shape
    shape, strides = (count, height), (height * width, width + 1)
    return stack.view(
        Layout((*shape, along_rows), (*strides, 0)) if along_rows else Layout(shape, strides)
    )


def _as_output(call: Call, position: int, node: Node) -> Array:
    return Array(node, Layout.dense(tuple(call.outputs[position].shape)))


def _info(call: Call, is_good: Node) -> Array:
    """Nonzero for a matrix that fails, though it does not say at which row."""
    failures = is_good.apply("eq", False).to(torch.int32)
    return _as_output(call, 1, failures.reduce("amax", [1]))


def _cholesky(call: Call, x: Tensor, *, upper: bool = False, **_: bool) -> list[Array]:
    factors, rank = _each("cholesky", _stack(call, x, transposed=upper)), x.dim()
    found = _as_output(call, 0, factors)
    transposed = Array(factors, found.layout.permuted([*range(rank - 2), rank - 1, rank - 2]))
    return [transposed if upper else found, _info(call, _diagonal(factors) > 0)]


def _invert_lower(call: Call, x: Tensor) -> Array:
    return _as_output(call, 0, _each("invert_lower", _stack(call, x)))


def _eliminated(call: Call, x: Tensor) -> Node:
    """Of each matrix with the identity beside it."""
    stack = _stack(call, x)
    count, size, _ = stack.shape
    places = call.graph.add("iota", torch.int64, (size,))
    rows, columns = (places.view(Layout(stack.shape, steps)) for steps in ((0, 1, 0), (0, 0, 1)))
    identity = rows.apply("eq", columns).to(stack.dtype)
    wide = stack.like(0).expand((count, size, 2 * size))
    return _each("eliminate", wide.insert(stack, (0, 0, 0)).insert(identity, (0, 0, size)))


def _inverse(call: Call, x: Tensor, **_: bool) -> list[Array]:
    wide, size = _eliminated(call, x), x.shape[-1]
    right = wide.view(Layout((wide.shape[0], size, size), (2 * size * size, 2 * size, 1), size))
    inverse = right / _diagonal(wide, along_rows=size)
    return [_as_output(call, 0, inverse), _info(call, abs(_diagonal(wide)) > 0)]


def _sign_and_log_determinant(call: Call, x: Tensor) -> list[Array]:
    pivots = _diagonal(_eliminated(call, x))
    signs = (pivots > 0).to(pivots.dtype) - (pivots < 0).to(pivots.dtype)
    parts = signs.reduce("prod", [1]), abs(pivots).apply("log").reduce("sum", [1])
    return [*(_as_output(call, n, part) for n, part in enumerate(parts)), *map(call.zeros, (2, 3))]


def _check_errors(call: Call, info: Tensor, *_: Any, **__: Any) -> list[Array]:
    """A failure has left values that are not finite, and the chain refuses the point."""
    _of_the_point(call, info)
    return []


TRANSLATIONS: dict[Any, Translation] = {
    aten.linalg_cholesky_ex.default: _cholesky,
    torch.ops.fusewright.invert_lower.default: _invert_lower,
    aten.linalg_inv_ex.default: _inverse,
    aten._linalg_slogdet.default: _sign_and_log_determinant,
    aten._linalg_check_errors.default: _check_errors,
}
