"""A plan's call of a vendor's library, as the ATen op through which PyTorch makes it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fusewright.capture.records import External, Fallback, Origin, Result, Viewed
from fusewright.core.layouts import Layout
from fusewright.core.sizes import polynomial

aten = torch.ops.aten


class LibraryCall(NamedTuple):
    """As binding/library_calls.c describes it."""

    op: str
    origin: int
    reason: str
    operands: list[Any]
    result: Any
    # For each axis of a convolution's space: its stride, padding and dilation.
    windows: list[tuple[int, int, int]]
    groups: int
    transposed: bool

    def described(self, origin: Origin) -> Fallback:
        return Fallback(f"{origin.op}.{origin.overload}", self.reason, origin.line)


def _layout(described: Any) -> Layout:
    shape, strides = (tuple(map(polynomial, sizes)) for sizes in described[:2])
    return Layout(shape, strides, polynomial(described[2]))


def _without_first_axis(layout: Layout) -> Layout:
    return Layout(layout.shape[1:], layout.strides[1:], layout.offset)


def _viewed(layouts: list[Layout]) -> list[Any]:
    return [Viewed("operand", number, layout) for number, layout in enumerate(layouts)]


def _matmul(operands: list[Layout], result: Layout) -> tuple[Any, list[Any], Layout]:
    is_single, has_addend = result.shape[0] == 1, len(operands) > 2
    if is_single:
        operands, result = list(map(_without_first_axis, operands)), _without_first_axis(result)
    if is_single and has_addend and (operands[2].strides[0] == 0 or result.shape[0] == 1):
        # PyTorch gives cuBLAS a bias for its epilogue only if that has one axis.
        operands[2] = _without_first_axis(operands[2])
    left, right, *addend = _viewed(operands)
    ops = (aten.mm, aten.addmm) if is_single else (aten.bmm, aten.baddbmm)
    return ops[has_addend].default, [*addend, left, right], result


def _convolution_arguments(call: LibraryCall, operands: list[Layout], result: Layout) -> list[Any]:
    x, weights, *bias = _viewed(operands)
    axes = zip(
        operands[0].shape[2:], operands[1].shape[2:], result.shape[2:], call.windows, strict=True
    )
    output_padding = [
        made - ((given - 1) * stride - 2 * padding + dilation * (size - 1) + 1)
        if call.transposed
        else 0
        for given, size, made, (stride, padding, dilation) in axes
    ]
    settings = map(list, zip(*call.windows, strict=True))
    return [x, weights, *(bias or [None]), *settings, call.transposed, output_padding, call.groups]


def as_external(call: LibraryCall, origin: Origin) -> External:
    operands, result = list(map(_layout, call.operands)), _layout(call.result)
    if call.op == "matmul":
        op, arguments, result = _matmul(operands, result)
    else:
        op, arguments = aten.convolution.default, _convolution_arguments(call, operands, result)
    return External(
        op, tuple(arguments), {}, [Result(0, result)], call.described(origin), origin, False, True
    )
