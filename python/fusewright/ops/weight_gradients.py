"""The gradient of a convolution's weights, where Hopper's GEMM takes it."""

from __future__ import annotations

from typing import Any

import torch

from fusewright.core.errors import UnsupportedError
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import example
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of
from fusewright.ops.attention import HOPPER
from fusewright.ops.registry import Call, translates
from fusewright.ops.windows import Window, attributes_of, windows_along

# As in src/passes/patches.c. A plan serves sizes of up to eight times the last.
_LONGEST_STRIDE, _LONGEST_SPANS, _MOST_WINDOWS = 8, {3: 120, 4: 120, 5: 15}, 1 << 26
_VECTOR = 8


def _channels_last(call: Call, tensor: torch.Tensor) -> Node:
    node, layout = call.memory.array(tensor)
    return node.strided(layout.permuted([0, *range(2, tensor.dim()), 1]))


def _suits_gemm(large: Layout, small: Layout, windows: list[Window]) -> bool:
    """The input of a stem is copied in any case."""
    fixed = [size for size in (*large.shape[1:], *small.shape[1:]) if isinstance(size, int)]
    longest = _LONGEST_SPANS[len(large.shape)]
    return (
        len(fixed) == 2 * (len(large.shape) - 1)
        and small.strides[1] == 1
        and (large.strides[1] == 1 or example(large.shape[1]) < _VECTOR)
        and example(small.shape[1]) % _VECTOR == 0
        and 0 < example(small.elements) <= _MOST_WINDOWS * example(small.shape[1])
        and 0 < example(large.elements) <= _MOST_WINDOWS * example(large.shape[1])
        and all(
            window.stride <= _LONGEST_STRIDE
            and max(window.span, window.padding) <= longest
            and (example(extent) + 2 * window.padding - window.span) // window.stride + 1 == count
            for window, extent, count in zip(windows, large.shape[2:], small.shape[2:], strict=True)
        )
    )


@translates("convolution_backward")
def weight_gradient(
    call: Call, gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *settings: Any
) -> Array:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    large, small = (gradient, x) if transposed else (x, gradient)
    gpu, space = call.draws.gpu, x.dim() - 2
    is_taken = (
        gpu is not None
        and gpu.architecture == HOPPER
        and list(wanted) == [False, True, False]
        and len(call.outputs) == groups == 1
        and x.dtype == gradient.dtype == weight.dtype
        and x.element_size() == 2
        and x.dim() in _LONGEST_SPANS
        and x.dim() == gradient.dim() == weight.dim()
    )
    sizes = weight.shape[2:]
    windows = windows_along(space, space, sizes, stride, padding, dilation) if is_taken else []
    if not (is_taken and _suits_gemm(layout_of(large), layout_of(small), windows)):
        raise UnsupportedError(
            "only Hopper has a kernel, for half precision with the channels last and one group"
        )
    outputs, inputs, *taps = layout_of(weight).shape
    node = call.graph.add(
        "weight_gradient",
        torch.float32,
        (outputs, *taps, inputs),
        [_channels_last(call, large), _channels_last(call, small)],
        attributes_of([Window(), *windows, Window()]),
    )
    rounded, layout = Array.of(node.to(call.dtype))
    return Array(rounded, layout.permuted([0, space + 1, *range(1, space + 1)]))
