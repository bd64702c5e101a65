"""Losses that are a pointwise formula and then a sum or a mean."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.sizes import example
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.activations import log_sigmoid
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame, Reduction
from fusewright.ops.indexing import checked, picked, required
from fusewright.ops.reductions import mean_of
from fusewright.ops.registry import Call, translates

_NONE, _MEAN, _SUM = range(3)
_MANY_CLASSES = 256


def _loss(call: Call, formula: Callable[..., Node], kind: int, *operands: Any) -> Array:
    if operands[0].shape != operands[1].shape:
        raise UnsupportedError("its operands differ in shape")
    reduction = Reduction.of(layout_of(operands[0]), None)
    frame = reduction.frame
    terms = formula(*(x if x is None else call.read(frame, x, call.dtype) for x in operands))
    if kind == _NONE:
        return frame.array(terms)
    return Array.of(mean_of(reduction, terms) if kind == _MEAN else reduction.reduce("sum", terms))


@translates("mse_loss")
def mse_loss(call: Call, x: torch.Tensor, target: torch.Tensor, kind: int) -> Array:
    return _loss(call, lambda a, b: (a - b).apply("pow", 2), kind, x, target)


@translates("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Any, target: Any, kind: int, beta: float) -> Array:
    def formula(a: Node, b: Node) -> Node:
        gap = abs(a - b)
        return (gap < beta).select(0.5 * gap * gap / beta, gap - 0.5 * beta)

    return _loss(call, formula, kind, x, target)


@translates("huber_loss")
def huber_loss(call: Call, x: Any, target: Any, kind: int, delta: float) -> Array:
    def formula(a: Node, b: Node) -> Node:
        gap = abs(a - b)
        return (gap < delta).select(0.5 * gap * gap, delta * (gap - 0.5 * delta))

    return _loss(call, formula, kind, x, target)


@translates("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Any, target: Any, weight: Any, kind: int) -> Array:
    def formula(p: Node, y: Node, scale: Node | None) -> Node:
        hit, miss = (log.apply("maximum", -100) for log in (p.apply("log"), (-p).apply("log1p")))
        terms = required((p >= 0) & (p <= 1) & (y >= 0) & (y <= 1), (y - 1) * miss - y * hit)
        return terms if scale is None else terms * scale

    return _loss(call, formula, kind, x, target, weight)


@translates("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call, x: Any, target: Any, weight: Any, positive_weight: Any, kind: int
) -> Array:
    def formula(logit: Node, y: Node, scale: Node | None, positive: Node | None) -> Node:
        hit = log_sigmoid(logit)
        terms = (1 - y) * logit - (hit if positive is None else hit * ((positive - 1) * y + 1))
        return terms if scale is None else terms * scale

    return _loss(call, formula, kind, x, target, weight, positive_weight)


def _of_classes(call: Call, x: torch.Tensor, classes: Reduction, wanted: Node) -> Node:
    """A sum over the classes picks the wanted one, so that each sample's can stay on chip. With
    many classes that would be a second sweep, so a log-softmax is computed at the one alone."""
    node, layout = call.memory.array(x)
    pick = call.graph.pickers.get(node.number)
    is_whole = layout.shape == node.shape and layout.is_row_major
    if pick and is_whole and example(classes.count) >= _MANY_CLASSES:
        return pick(wanted).to(working_dtype(call.dtype))
    hit = classes.spread(wanted).apply("eq", coordinate(call.graph, classes.frame, classes.axes[0]))
    return classes.reduce("sum", hit.select(call.read(classes.frame, x, call.dtype), 0))


@translates("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: Call, x: Any, target: Any, weight: Any, kind: int, ignored: int) -> list[Array]:
    if not x.numel() or target.dim() != x.dim() - 1:
        raise UnsupportedError("it is empty, or its one target has an axis")
    axis = min(1, x.dim() - 1)
    classes = Reduction.of(layout_of(x), axis)
    node, (shape, strides, offset) = call.memory.array(target)
    spread = Layout(
        (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]), offset
    )
    labels = Array(node, spread).dense(classes.kept.order).to(torch.int64)
    counts = labels.apply("ne", ignored)
    wanted = checked(counts.select(labels, 0), classes.count)
    chosen = _of_classes(call, x, classes, wanted)
    scale = chosen.like(1)
    if weight is not None:
        samples = Frame(labels.shape, tuple(range(target.dim())))
        scale = call.widen(picked(samples, call.memory.array(weight), [wanted]))
    terms = counts.select(-chosen * scale, 0)
    if kind == _NONE and target.dim():
        return [classes.result(terms, shape), call.zeros(1)]
    total, whole = (
        each.reduce("sum", range(target.dim())) for each in (terms, counts.select(scale, 0))
    )
    return [Array.of(total / whole if kind == _MEAN else total), Array.of(whole)]
