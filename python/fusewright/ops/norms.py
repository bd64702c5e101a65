"""Normalisation layers."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.frame import Frame, Reduction
from fusewright.ops.reductions import mean_of, moments_dtype
from fusewright.ops.registry import Call, translates


def _along(call: Call, frame: Frame, tensor: Any, trailing: int) -> Node:
    """A parameter, broadcast over the frame's last `trailing` axes and any leading ones."""
    node, (shape, strides, offset) = call.memory.array(tensor)
    layout = Layout(shape + (1,) * trailing, strides + (0,) * trailing, offset)
    return frame.read(Array(node, layout)).to(working_dtype(call.dtype))


def _affine(call: Call, frame: Frame, node: Node, weight: Any, bias: Any, trailing: int) -> Array:
    if weight is not None:
        node = node * _along(call, frame, weight, trailing)
    return frame.array(node if bias is None else node + _along(call, frame, bias, trailing))


def _standardise(
    reduction: Reduction, node: Node, eps: float, moments: torch.dtype | None = None
) -> tuple[Node, Node, Node, Node]:
    """The standardised values, the mean, the reciprocal deviation, and the summed squares."""
    wide = node.to(working_dtype(moments or node.dtype))
    center, spread = reduction.reduce("center", wide), reduction.reduce("spread", wide)
    scale = (spread / node.graph.size(reduction.count, wide.dtype) + eps).apply("rsqrt")
    center, scale = center.to(node.dtype), scale.to(node.dtype)
    return (node - reduction.spread(center)) * reduction.spread(scale), center, scale, spread


def _statistics(call: Call, reduction: Reduction, *nodes: Node) -> list[Array]:
    """The outputs after the first: these nodes, then whatever else a backend saves."""
    shapes = [layout_of(output).shape for output in call.outputs]
    return [
        reduction.result(nodes[position - 1], shapes[position])
        if position <= len(nodes) and 0 not in shapes[position]
        else call.zeros(position)
        for position in range(1, len(shapes))
    ]


def _last_axes(call: Call, x: torch.Tensor, count: int) -> tuple[Reduction, Node]:
    reduction = Reduction.of(layout_of(x), range(x.dim() - count, x.dim()))
    return reduction, call.read(reduction.frame, x, call.dtype)


@translates("native_layer_norm")
def layer_norm(call: Call, x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> list[Array]:
    reduction, node = _last_axes(call, x, len(shape))
    standard, center, scale, _ = _standardise(reduction, node, eps)
    value = _affine(call, reduction.frame, standard, weight, bias, 0)
    return [value, *_statistics(call, reduction, center, scale)]


@translates("_fused_rms_norm")
def rms_norm(call: Call, x: Any, shape: Any, weight: Any, eps: float | None) -> list[Array]:
    reduction, node = _last_axes(call, x, len(shape))
    eps = torch.finfo(node.dtype).eps if eps is None else eps
    scale = (mean_of(reduction, node * node) + eps).apply("rsqrt")
    value = _affine(call, reduction.frame, node * reduction.spread(scale), weight, None, 0)
    return [value, *_statistics(call, reduction, scale)]


@translates("native_group_norm")
def group_norm(call: Call, x: Any, weight: Any, bias: Any, *settings: Any) -> list[Array]:
    batch, channels, area, groups, eps = settings
    if not layout_of(x)._replace(offset=0).is_dense:
        raise UnsupportedError("its input has gaps")
    grouped = x.view(batch, groups, channels // groups, area)
    reduction = Reduction.of(layout_of(grouped), (2, 3))
    node = call.read(reduction.frame, grouped, call.dtype)
    standard, center, scale, _ = _standardise(reduction, node, eps)
    weight, bias = (None if p is None else p.view(groups, -1) for p in (weight, bias))
    node = _affine(call, reduction.frame, standard, weight, bias, 1).node
    # The input is dense, so the grouped frame lies in memory as the input does.
    value = Array(node, layout_of(x)._replace(offset=0))
    return [value, *_statistics(call, reduction, center, scale)]


@translates("native_batch_norm", "cudnn_batch_norm")
def batch_norm(
    call: Call,
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array]:
    trailing = x.dim() - 2
    reduction = Reduction.of(layout_of(x), [0, *range(2, x.dim())])
    frame, node = reduction.frame, call.read(reduction.frame, x, call.dtype)
    if not training:
        scale = (_along(call, frame, running_variance, trailing) + eps).apply("rsqrt")
        standard = (node - _along(call, frame, running_mean, trailing)) * scale
        value = _affine(call, frame, standard, weight, bias, trailing)
        saved = [
            call.memory.array(x).dense().to(node.dtype) for x in (running_mean, running_variance)
        ]
        return [value, *_statistics(call, reduction, saved[0], (saved[1] + eps).apply("rsqrt"))]
    standard, center, scale, spread = _standardise(reduction, node, eps, moments_dtype(call))
    value = _affine(call, frame, standard, weight, bias, trailing)
    unbiased = (spread / call.graph.size(reduction.count - 1, spread.dtype)).to(node.dtype)
    for running, seen in ((running_mean, center), (running_variance, unbiased)):
        if running is not None:
            before = call.memory.array(running).dense().to(node.dtype)
            call.memory.assign(running, Array.of(momentum * seen + (1 - momentum) * before))
    return [value, *_statistics(call, reduction, center, scale)]
