"""Reductions over any axes, scans, and the softmax family."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node, working_dtype
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame, Reduction
from fusewright.ops.indexing import picked
from fusewright.ops.registry import Call, translates


def _begin(call: Call, x: torch.Tensor, axes: Any, dtype: torch.dtype) -> tuple[Reduction, Node]:
    reduction = Reduction.of(layout_of(x), axes)
    return reduction, call.read(reduction.frame, x, dtype)


def _finish(call: Call, reduction: Reduction, *nodes: Node) -> list[Array]:
    return [reduction.result(node, call.layout.shape) for node in nodes]


def mean_of(reduction: Reduction, node: Node) -> Node:
    return reduction.reduce("sum", node) / node.graph.size(reduction.count, node.dtype)


def _check_not_empty(reduction: Reduction) -> None:
    if reduction.count == 0:
        raise UnsupportedError("PyTorch finds no extreme among no values")


def _plain(op: str, call: Call, x: torch.Tensor, axes: Any = None, _keep: bool = False) -> Any:
    reduction, node = _begin(call, x, axes, call.dtype)
    if op in ("amax", "amin"):
        _check_not_empty(reduction)
    if node.dtype == torch.bool and op in ("sum", "prod"):
        return _truth("amax" if op == "sum" else "amin", call, x, axes or None)
    return _finish(call, reduction, reduction.reduce(op, node))


for _op in ("sum", "prod", "amax", "amin", "logsumexp"):
    translates(_op)(functools.partial(_plain, _op))


@translates("mean")
def mean(call: Call, x: torch.Tensor, axes: Any = None, _keep: bool = False) -> list[Array]:
    reduction, node = _begin(call, x, axes, call.dtype)
    return _finish(call, reduction, mean_of(reduction, node))


def _truth(op: str, call: Call, x: torch.Tensor, axes: Any = None, _keep: bool = False) -> Any:
    reduction, node = _begin(call, x, axes, torch.bool)
    if axes == []:
        reduction = reduction._replace(axes=())
    empty = reduction.count == 0
    return _finish(
        call, reduction, node.like(op == "amin") if empty else reduction.reduce(op, node)
    )


translates("any")(functools.partial(_truth, "amax"))
translates("all")(functools.partial(_truth, "amin"))


def _position(op: str, call: Call, x: torch.Tensor, axis: int | None, _keep: bool) -> list[Array]:
    reduction = Reduction.of(layout_of(x), axis)
    _check_not_empty(reduction)
    if axis is None:
        # The position counts in the order of the shape, not of memory.
        reduction = reduction._replace(frame=Frame(reduction.frame.shape, tuple(range(x.dim()))))
    return _finish(call, reduction, reduction.reduce(op, call.read(reduction.frame, x, x.dtype)))


def _extreme(name: str, call: Call, x: torch.Tensor, axis: Any = None, keep: bool = False) -> Any:
    if isinstance(axis, torch.Tensor):
        raise UnsupportedError("this overload has no translation")
    values = _plain(f"a{name}", call, x, axis)
    return values if axis is None else values + _position(f"arg{name}", call, x, axis, keep)


for _name in ("max", "min"):
    translates(_name)(functools.partial(_extreme, _name))
    translates(f"arg{_name}")(functools.partial(_position, f"arg{_name}"))


@translates("aminmax")
def aminmax(call: Call, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _plain("amin", call, x, dim, keepdim) + _plain("amax", call, x, dim, keepdim)


def moments_dtype(call: Call) -> torch.dtype:
    """On a CPU eager takes float32's moments in float64, where no square overflows."""
    return torch.float64 if call.dtype == torch.float32 and not call.draws.gpu else call.dtype


def _variance(
    call: Call,
    x: torch.Tensor,
    axes: Any = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    root: bool,
) -> list[Array]:
    reduction, node = _begin(call, x, axes, call.dtype)
    shifted = node = node.to(working_dtype(moments_dtype(call)))
    if reduction.count != 0:
        # Measuring from the first value keeps a large mean from costing digits.
        source, layout = call.memory.array(x)
        for axis in reduction.axes:
            layout = layout.sliced(axis, 0, 1)
        shifted = node - call.widen(reduction.frame.read(Array(source, layout))).to(node.dtype)
    freedom = call.graph.size(reduction.count, node.dtype) - (
        1 if correction is None else correction
    )
    variance = reduction.reduce("spread", shifted) / freedom.apply("maximum", 0)
    nodes = [variance.apply("sqrt") if root else variance, mean_of(reduction, node)]
    return _finish(call, reduction, *nodes[: len(call.outputs)])


translates("var", "var_mean")(functools.partial(_variance, root=False))
translates("std", "std_mean")(functools.partial(_variance, root=True))


@translates("linalg_vector_norm", "norm")
def norm(call: Call, x: torch.Tensor, order: Any, axes: Any = None, _keep: bool = False) -> Any:
    reduction, node = _begin(call, x, axes, call.dtype)
    order = 2 if order is None else order
    if math.isinf(order):
        _check_not_empty(reduction)
        return _finish(
            call, reduction, reduction.reduce("amax" if order > 0 else "amin", abs(node))
        )
    if order == 0:
        return _finish(call, reduction, reduction.reduce("sum", node.apply("ne", 0).to(node.dtype)))
    if reduction.count == 1:
        return _finish(call, reduction, reduction.reduce("sum", abs(node)))
    total = reduction.reduce("sum", (node if order == 2 else abs(node)).apply("pow", order))
    return _finish(call, reduction, total.apply("pow", 1 / order))


def _scan(op: str, call: Call, x: torch.Tensor, axis: int) -> Array:
    if call.dtype == torch.bool:
        raise UnsupportedError("PyTorch does not scan into bool")
    (frame, axes), node = _begin(call, x, axis, call.dtype)
    if not axes:
        return frame.array(node)
    terms, attributes = node.expand(frame.node_shape), f"axes=[{frame.order.index(*axes)}]"
    return frame.array(call.graph.add(op, terms.dtype, terms.shape, [terms], attributes))


for _op in ("cumsum", "cumprod"):
    translates(_op)(functools.partial(_scan, _op))


def _softmax_parts(call: Call, x: torch.Tensor, axis: int) -> tuple[Reduction, Node, Node, Node]:
    """The reduction, each row's peak, x - peak, and each row's sum of exp(x - peak)."""
    if not x.dtype.is_floating_point and not call.dtype.is_floating_point:
        raise UnsupportedError("PyTorch takes no softmax of integers")
    reduction, node = _begin(call, x, axis, call.dtype)
    peak = reduction.reduce("peak", node)
    return reduction, peak, node - reduction.spread(peak), reduction.reduce("sum_exp", node)


@translates("_softmax")
def softmax(call: Call, x: torch.Tensor, axis: int, _widens: bool) -> Array:
    reduction, _, shifted, total = _softmax_parts(call, x, axis)
    return reduction.frame.array(shifted.apply("exp") * reduction.spread(1 / total))


@translates("_safe_softmax")
def safe_softmax(call: Call, x: torch.Tensor, axis: int, _dtype: Any) -> Array:
    """Attention's softmax, which gives zeros for a row that is masked whole."""
    reduction, peak, shifted, total = _softmax_parts(call, x, axis)
    masked = reduction.spread(peak.apply("eq", -math.inf))
    return reduction.frame.array(
        masked.select(0, shifted.apply("exp") * reduction.spread(1 / total))
    )


@translates("_log_softmax")
def log_softmax(call: Call, x: torch.Tensor, axis: int, _widens: bool) -> Array:
    reduction, peak, shifted, total = _softmax_parts(call, x, axis)
    graph, logits, logarithm = call.graph, call.memory.array(x), total.apply("log")
    result = (shifted - reduction.spread(logarithm)).to(call.dtype)

    def pick(columns: Node) -> Node:
        rows = Frame(columns.shape, (0,))
        logit = picked(rows, logits, [coordinate(graph, rows, 0), columns])
        return (logit.to(result.dtype).to(peak.dtype) - peak - logarithm).to(result.dtype)

    if reduction.frame.order == (0, 1) and reduction.axes == (1,):
        call.graph.pickers[result.number] = pick
    return reduction.frame.array(result)
