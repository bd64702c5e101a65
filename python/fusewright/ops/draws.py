"""Random ops, in terms of uniform and normal draws."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.core.errors import SuppliedDrawError, UnsupportedError
from fusewright.core.graph import Node, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array
from fusewright.ops.registry import Call, translates
from fusewright.ops.rng import BLOCK_BYTES


def _draw(call: Call, op: str, generator: Any) -> Node:
    """Uniform draws lie in (0, 1]."""
    if generator is not None:
        raise SuppliedDrawError("it has a generator of its own")
    dtype = torch.float64 if call.dtype == torch.float64 else torch.float32
    return call.draws.draw(op, call.outputs[0], call.frame, dtype)


def _check_floating(call: Call) -> None:
    if not call.dtype.is_floating_point:
        raise UnsupportedError("PyTorch draws no such integers")


@translates("uniform")
def uniform(call: Call, _x: Any, low: float, high: float, generator: Any = None) -> Array:
    _check_floating(call)
    if not low <= high:
        raise UnsupportedError("its bounds are out of order")
    unit, working = _draw(call, "uniform", generator), working_dtype(call.dtype)
    bottom, top = (call.graph.constant(bound, call.dtype).to(working) for bound in (low, high))
    if (low, high) != (0, 1):
        unit = unit.apply("fma", (top - bottom).to(call.dtype).to(working), bottom)
    value = unit.to(call.dtype).to(working)
    return call.frame.array(value.apply("eq", top).select(bottom, value))


@translates("normal")
def normal(call: Call, *args: Any, generator: Any = None) -> Array:
    _check_floating(call)
    in_place = call.func.overloadpacket is torch.ops.aten.normal_
    mean, deviation = args[1:3] if in_place else args[:2]
    if isinstance(mean, torch.Tensor) or isinstance(deviation, torch.Tensor) or deviation < 0:
        raise SuppliedDrawError("its mean and deviation need PyTorch's checks")
    return call.frame.array(_draw(call, "normal", generator).apply("fma", deviation, mean))


@translates("randn", "randn_like")
def randn(call: Call, _shape: Any, generator: Any = None) -> Array:
    _check_floating(call)
    return call.frame.array(_draw(call, "normal", generator))


translates("rand", "rand_like")(
    lambda call, shape, generator=None: uniform(call, shape, 0, 1, generator)
)


@translates("bernoulli")
def bernoulli(call: Call, _x: Any, chance: Any = None, generator: Any = None) -> Array:
    in_place = call.func.overloadpacket is torch.ops.aten.bernoulli_
    if not (in_place and isinstance(chance, float) and 0 <= chance <= 1):
        raise SuppliedDrawError("its probabilities need PyTorch's checks")
    unit = _draw(call, "uniform", generator)
    return call.frame.array(unit.like(True) if chance == 1 else unit < chance)


def _dropout_width(call: Call, x: torch.Tensor) -> int | None:
    """How many neighbours a thread of PyTorch's kernel takes: the widest aligned vector."""
    layout: Layout = call.memory.array(x).layout
    if not layout._replace(offset=0).is_dense:
        return None
    width = min(call.memory.storage(x).alignment, BLOCK_BYTES) // x.element_size()
    # On a symbolic size this records a condition.
    while x.numel() % width or x.storage_offset() % width:
        width //= 2
    return width if width > 1 or layout._replace(offset=0).is_row_major else None


@translates("native_dropout")
def dropout(call: Call, x: torch.Tensor, chance: float, training: bool | None) -> list[Array]:
    if training is False or not 0 < chance < 1:
        raise UnsupportedError("it drops nothing, or everything")
    frame = call.frame
    unit = call.draws.draw("uniform", x, frame, torch.float32, _dropout_width(call, x))
    node = call.read(frame, x, call.dtype)
    keep = node.like(1 - chance)
    kept = unit.to(node.dtype) < keep
    scale = (1 / keep.to(torch.float64)).to(node.dtype)
    return [frame.array(node * kept.to(node.dtype) * scale), frame.array(kept)]
