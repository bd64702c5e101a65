"""Translations for a saved plan, whose matrix products go to BLAS and not to PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.storage import Array
from fusewright.ops import registry
from fusewright.ops.registry import Call


def _stacked(call: Call, operand: torch.Tensor, *, is_right: bool) -> Node:
    node, layout = call.memory.array(operand)
    if is_right and operand.dim() == 1:
        layout = Layout((*layout.shape, 1), (*layout.strides, 0), layout.offset)
    return Array(node, layout.broadcast((1,) * (3 - len(layout.shape)) + layout.shape)).dense()


def _product(call: Call, left: torch.Tensor, right: torch.Tensor) -> Node:
    operands = [_stacked(call, left, is_right=False), _stacked(call, right, is_right=True)]
    shape = (*operands[0].shape[:2], operands[1].shape[2])
    if not left.is_floating_point() or not left.dtype == right.dtype == call.dtype:
        raise UnsupportedError("BLAS multiplies matrices of one floating dtype")
    if 0 in (*shape, operands[0].shape[2]):
        raise UnsupportedError("BLAS takes no empty matrix")
    step = call.graph.add("external", torch.bool, (), operands, "product", opaque=True)
    return call.graph.add("result", call.dtype, shape, [step]).view(Layout.dense(call.layout.shape))


def _multiply(call: Call, left: torch.Tensor, right: torch.Tensor) -> Array:
    return Array.of(_product(call, left, right))


def _multiply_and_add(
    call: Call, base: Any, left: Any, right: Any, *, alpha: Any = 1, beta: Any = 1
) -> Array:
    if not all(isinstance(factor, int | float) for factor in (alpha, beta)):
        raise UnsupportedError("a factor varies with the batch size")
    total = call.widen(_product(call, left, right))
    total = total if alpha == 1 else total * alpha
    if beta:
        addend = call.widen(call.memory.array(base).broadcast(total.shape).dense())
        total += addend if beta == 1 else addend * beta
    return Array.of(total.to(call.dtype))


_TRANSLATIONS: dict[str, registry.Translation] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _multiply),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _multiply_and_add),
}


def find(func: OpOverload) -> registry.Translator:
    is_product = func.overloadpacket.__name__.removesuffix("_") in _TRANSLATIONS
    return registry.find(func, _TRANSLATIONS) if is_product else registry.find(func)
