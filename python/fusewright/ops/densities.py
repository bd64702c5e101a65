"""Ops as a log density takes them. A chain can call no library, so products are sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from fusewright.core.errors import UnsupportedError
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops import factors, gradients, registry
from fusewright.ops.indexing import indexed, position_in
from fusewright.ops.registry import Call, Translation, Translator

aten = torch.ops.aten
Tensor = torch.Tensor


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[-1] != right.shape[-2] or left.dtype != right.dtype:
        raise RuntimeError("the operands of a matrix product disagree in shape or in dtype")
    return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1, dtype=left.dtype).contiguous()


def _matrix_by_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return _matrix_product(matrix, vector.unsqueeze(1)).squeeze(1)


def _plus(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def formula(base: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
        scaled: Tensor = product(left, right) * alpha
        return torch.add(scaled, base, alpha=beta) if beta else scaled

    return formula


def _running_sum(x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor | None:
    """A chain scans only floats."""
    result = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return None if result.is_floating_point else x.to(result).double().cumsum(axis).to(result)


def _log_gamma(x: Tensor) -> Tensor | None:
    """This and digamma nearly cancel in many densities, so both are taken in float64. The compiler
    then keeps their sums in it."""
    return x.double().lgamma().float() if x.dtype == torch.float32 else None


def _digamma(x: Tensor) -> Tensor:
    """Reflects a negative argument, shifts it up, and takes the asymptotic series."""
    shift, series = (10, 7) if x.dtype == torch.float64 else (5, 3)
    bernoulli = [1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12][:series]
    wide = x.double()
    positive = torch.where(x < 0, 1 - wide, wide)
    far = positive + shift
    inverse_square = (far * far).reciprocal()
    tail: Any = 0
    for coefficient in reversed(bernoulli):
        tail = (tail + coefficient) * inverse_square
    value: Tensor = far.log() - 0.5 / far - tail
    for k in range(shift):
        value = value - (positive + k).reciprocal()
    reflection = torch.where(x < 0, math.pi / (math.pi * (x - x.round())).tan(), 0)
    return (value - reflection).to(reflection.dtype)


def _log_normal_cdf(x: Tensor) -> Tensor:
    """Where erfc would underflow, by the asymptotic series."""
    lowest, terms = (-30, 7) if x.dtype == torch.float64 else (-10, 4)
    tail, series = torch.erfc(x.abs() * math.sqrt(0.5)) / 2, torch.ones_like(x)
    for k in range(terms, 0, -1):
        series = 1 - (2 * k - 1) * series / (x * x)
    far = (series / -x).log() - x * x / 2 - math.log(2 * math.pi) / 2
    return torch.where(x > 0, (-tail).log1p(), torch.where(x > lowest, tail.log(), far))


def _put_by_mask(base: Tensor, indices: Any, value: Tensor, adds: bool = False) -> Tensor | None:
    mask = indices[0] if len(indices) == 1 else None
    if mask is None or mask.dtype != torch.bool or mask.shape != base.shape or value.dim():
        return None
    value = value.to(base.device)
    return torch.where(mask, base + value if adds else value, base)


def _put(base: Tensor, indices: Any, values: Tensor, adds: bool = False) -> Tensor | None:
    """Puts the values' places, which depend on the data alone, and gathers from them."""
    masked = _put_by_mask(base, indices, values, adds)
    if masked is not None or adds or not base.is_floating_point() or not values.numel():
        return masked
    places = torch.arange(values.numel(), device=base.device).view(values.shape)
    sources = aten.index_put(torch.full(base.shape, -1, device=base.device), indices, places)
    return torch.where(sources < 0, base, values.to(base.device).flatten()[sources.clamp(min=0)])


def _multivariate_log_gamma(x: Tensor, count: int) -> Tensor:
    halves = torch.arange(count, device=x.device) / 2
    return (x.unsqueeze(-1) - halves).lgamma().sum(-1) + count * (count - 1) * math.log(math.pi) / 4


def _add_along(base: Tensor, axis: int, index: Tensor, terms: Tensor, alpha: Any = 1) -> Any:
    if not base.dim() or not index.dim():
        return None
    return aten.index_put(base, [None] * (axis % base.dim()) + [index], terms * alpha, True)


def _scatter_add(base: Tensor, axis: int, index: Tensor, terms: Tensor) -> Any:
    if not base.dim() or index.shape[axis] == 1:
        return None
    axes = [
        torch.arange(size, device=base.device).view(-1, *[1] * (index.dim() - 1 - other))
        for other, size in enumerate(index.shape)
    ]
    axes[axis] = index
    return aten.index_put(base, axes, terms.as_strided(index.shape, terms.stride()), True)


def _embedding_gradient(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, scaled: bool
) -> Any:
    if scaled or padding >= 0:
        return None
    return aten.index_put(gradient.new_zeros(rows, gradient.shape[-1]), [indices], gradient, True)


def _put_in_place(base: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: Any) -> Any:
    return base.copy_(aten.index_put(base, indices, values, adds))


def _diagonal_gradient(gradient: Tensor, shape: list[int], offset: int, *axes: int) -> Any:
    whole = gradient.new_zeros(shape)
    if offset or shape[axes[0]] != shape[axes[1]]:
        return None
    return whole.movedim(axes, (-2, -1)).copy_(_embed_diagonal(gradient)).movedim((-2, -1), axes)


def _embed_diagonal(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Any:
    if (offset, first, second) != (0, -2, -1):
        return None
    places = torch.arange(x.shape[-1], device=x.device)
    return x.unsqueeze(-1).masked_fill(places != places.unsqueeze(1), 0).contiguous()


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _matrix_product,
    aten.bmm.default: _matrix_product,
    aten.mv.default: _matrix_by_vector,
    aten.dot.default: lambda a, b: _matrix_by_vector(a.unsqueeze(0), b).squeeze(0),
    aten.addmm.default: _plus(_matrix_product),
    aten.baddbmm.default: _plus(_matrix_product),
    aten.addmv.default: _plus(_matrix_by_vector),
    aten.cumsum.default: _running_sum,
    **factors.FORMULAS,
    aten.lgamma.default: _log_gamma,
    aten.digamma.default: _digamma,
    aten.digamma_.default: lambda x: x.copy_(_digamma(x)),
    aten.special_log_ndtr.default: _log_normal_cdf,
    aten.roll.default: decomposition_table[aten.roll.default],
    aten.block_diag.default: decomposition_table[aten.block_diag.default],
    aten.special_xlog1py.default: decomposition_table[aten.special_xlog1py.default],
    aten.mvlgamma.default: _multivariate_log_gamma,
    aten.index_put.default: _put,
    aten.index_add.default: _add_along,
    aten.index_add_.default: lambda base, *a, **k: base.copy_(aten.index_add(base, *a, **k)),
    aten.scatter_add.default: _scatter_add,
    aten.scatter_add_.default: lambda base, *a: base.copy_(aten.scatter_add(base, *a)),
    aten.embedding_dense_backward.default: _embedding_gradient,
    aten.index_put_.default: _put_in_place,
    aten._index_put_impl_.default: _put_in_place,
    aten.diagonal_backward.default: _diagonal_gradient,
    aten.diag_embed.default: _embed_diagonal,
    aten.trace.default: lambda x: x.diagonal().sum(),
}


def _index_put(call: Call, x: Tensor, indices: list[Any], values: Tensor, adds: bool) -> Array:
    shape = layout_of(x).shape
    frame, axes = indexed(call, shape, indices)
    if not adds or x.dtype not in (torch.float32, torch.float64) or 0 in (*shape, *frame.shape):
        raise UnsupportedError("it does not add to floats")
    terms = call.read(frame, values, x.dtype).expand(frame.node_shape)
    positions = position_in(call.graph, Layout.dense(shape), axes).expand(frame.node_shape)
    sums = call.graph.add("scatter_sum", x.dtype, shape, [terms, positions])
    return Array.of(call.memory.array(x).dense() + sums)


_TRANSLATIONS: dict[str, Translation] = {"index_put": _index_put}


def formula_for(func: OpOverload) -> Callable[..., Any] | None:
    return _FORMULAS.get(func) or gradients.formula_for(func)


def find(func: OpOverload) -> Translator:
    if func in factors.TRANSLATIONS:
        return registry.translator(factors.TRANSLATIONS[func])
    is_own = func.overloadpacket.__name__ in _TRANSLATIONS
    return registry.find(func, _TRANSLATIONS) if is_own else registry.find(func)
