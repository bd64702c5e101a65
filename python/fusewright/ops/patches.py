"""A convolution whose windows do not overlap is a product of its patches and its weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusewright.core.graph import working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.sizes import example, product
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.registry import Call

_HOPPER = 90
# TMA reads lines that are whole vectors.
_VECTOR_BYTES = 16
_FEWEST_GATHERED_CHANNELS = 32


def suits_a_gemm(call: Call, x: torch.Tensor, weight: torch.Tensor) -> bool:
    """For an unpadded convolution of one group, each of whose windows ends before the next.

    Its patches are copied, which pays with few channels. With many, TMA gathers them.
    """
    gpu, weights = call.draws.gpu, layout_of(weight)
    depth = product(weights.shape[1:])
    return (
        bool(gpu and gpu.architecture == _HOPPER)
        and x.dtype in (torch.float16, torch.bfloat16)
        and isinstance(depth, int)
        and depth * x.element_size() % _VECTOR_BYTES == 0
        and example(weights.shape[1]) < min(depth, _FEWEST_GATHERED_CHANNELS)
    )


def multiply_patches(
    call: Call, x: Array, weight: Array, bias: Array | None, strides: Sequence[int]
) -> Array:
    batch, outputs, *space = call.layout.shape
    given = x.layout.strides
    # A patch is gathered in the order in which the weights lie, so that those need no copy.
    order = [axis for axis in weight.layout.order if axis]
    patches = Layout(
        (batch, *space, *(weight.shape[axis] for axis in order)),
        (
            given[0],
            *(step * stride for step, stride in zip(given[2:], strides, strict=True)),
            *(given[axis] for axis in order),
        ),
        x.layout.offset,
    )
    m, k = product([batch, *space]), product(weight.shape[1:])
    operands = [
        x.node.view(patches).strided(Layout.dense((1, m, k))),
        weight.dense([0, *order]).strided(Layout((1, k, outputs), (0, 1, k))),
    ]
    if bias is not None:
        operands.append(bias.node.strided(bias.layout.broadcast((1, m, outputs))))
    sums = call.graph.add("matmul", working_dtype(x.dtype), (1, m, outputs), operands)
    channels_first = [0, len(space) + 1, *range(1, len(space) + 1)]
    result = Array(
        sums.to(call.dtype), Layout.dense((batch, *space, outputs)).permuted(channels_first)
    )
    return call.frame.array(result.dense(call.frame.order))
