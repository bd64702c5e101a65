"""Attention as products and a softmax, which a saved plan can run on any device. The planner finds
it again where it has a kernel for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from fusewright.core.graph import working_dtype
from fusewright.core.storage import Array
from fusewright.ops import attention, gradients
from fusewright.ops.registry import Call, translates

aten = torch.ops.aten
Tensor = torch.Tensor

_LIBRARY = torch.library.Library("fusewright", "FRAGMENT")
_LIBRARY.define("unrounded_bmm(Tensor left, Tensor right) -> Tensor")


@torch.library.impl(_LIBRARY, "unrounded_bmm", "CompositeExplicitAutograd")
def _in_working_dtype(left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(*(x.to(working_dtype(x.dtype)) for x in (left, right)))


@torch.library.register_fake("fusewright::unrounded_bmm", lib=_LIBRARY)
def _blank(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((*left.shape[:2], right.shape[2]), dtype=working_dtype(left.dtype))


@translates("unrounded_bmm")
def unrounded_bmm(call: Call, left: Tensor, right: Tensor) -> Array:
    factors = [node.strided(layout) for node, layout in map(call.memory.array, (left, right))]
    return Array.of(call.graph.add("matmul", call.dtype, call.layout.shape, factors))


def _by_key_heads(x: Tensor, heads: Any) -> Tensor:
    """As a stack of matrices, in which the queries that share a head of keys are one matrix."""
    return x.reshape(x.shape[0] * heads, -1, x.shape[-1])


def _attended(query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any]) -> Tensor:
    q, k, v = (_by_key_heads(x, key.shape[1]) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
    scores = torch.ops.fusewright.unrounded_bmm(q, k.mT).view(*query.shape[:3], -1) * scale
    if (bias := given["bias"]) is not None:
        scores = scores + bias
    if given.get("is_causal"):
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[2:])
        scores = scores.masked_fill(columns > rows[:, None], -math.inf)
    weights = _by_key_heads(aten._safe_softmax(scores, -1).to(v.dtype), key.shape[1])
    return torch.bmm(weights, v).view(*query.shape[:3], -1)


def _written_out(op: OpOverload, *args: Any, **kwargs: Any) -> tuple[Any, ...] | None:
    """The other results are for a backward pass."""
    given, query = attention.named(op, args, kwargs), args[0]
    if given.get("dropout_p") or not (query.numel() and args[1].numel()):
        return None
    mixed = _attended(query, args[1], args[2], given)
    # The kernels store a position's heads together, and a model may count on that to view them.
    stored = mixed.transpose(1, 2).clone(memory_format=torch.contiguous_format)
    others = [None if str(spec.type) == "Tensor" else 0 for spec in op._schema.returns[1:]]
    return stored.transpose(1, 2), *others


def formula_for(func: OpOverload) -> Callable[..., Any] | None:
    if func.overloadpacket.__name__ in attention.KERNELS:
        return functools.partial(_written_out, func)
    return gradients.formula_for(func)
