"""Convolutions and pools. A geometry that PyTorch would refuse is left to it, to raise."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusewright.core.errors import NeedsConstantError, UnsupportedError
from fusewright.core.graph import Node, listed, working_dtype
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Size, example
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of, size_of
from fusewright.ops.adaptive import UnequalWindows
from fusewright.ops.arrangement import coordinate
from fusewright.ops.frame import Frame
from fusewright.ops.patches import multiply_patches, suits_a_gemm
from fusewright.ops.registry import Call, precision_of, translates
from fusewright.ops.rounding import eager_rounds_convolution

_LARGEST_NUMBER = 2**30 - 1


class Window(NamedTuple):
    """Along one axis."""

    size: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _counts(sizes: Sequence[Size]) -> list[int]:
    if not all(isinstance(size, int) for size in sizes):
        raise NeedsConstantError
    return [size for size in sizes if isinstance(size, int)]


def _each_axis(setting: Any, count: int) -> list[int]:
    values = _counts(
        [size_of(n) for n in (setting if isinstance(setting, Sequence) else [setting])]
    )
    _require(len(values) in (1, count))
    return values * (count // len(values))


def _require(holds: bool) -> None:
    if not holds:
        raise UnsupportedError("its geometry is empty, invalid or too large for a kernel")


def windows_along(rank: int, count: int, *settings: Any) -> list[Window]:
    """One for each of `rank` axes, of which the last `count` slide."""
    windows = [
        Window(*axis) for axis in zip(*(_each_axis(s, count) for s in settings), strict=True)
    ]
    for window in windows:
        _require(min(window.size, window.stride, window.dilation) > 0 and window.padding >= 0)
        _require(max(*window, window.span) <= _LARGEST_NUMBER)
    return [Window()] * (rank - count) + windows


def attributes_of(windows: Sequence[Window]) -> str:
    keys = ("window", "strides", "padding", "dilation")
    return " ".join(
        f"{k}={listed(v)}" for k, v in zip(keys, zip(*windows, strict=True), strict=True)
    )


def _check_convolution(
    x: Layout, weight: Layout, windows: list[Window], excess: list[int] | None, groups: int
) -> None:
    """`excess` is the output padding of a transposed convolution."""
    [given], extents = _counts(x.shape[1:2]), map(example, x.shape[2:])
    first, second = _counts(weight.shape)[:2]
    _require(groups > 0 and first % groups == 0 and x.elements != 0 and weight.elements != 0)
    _require(given == (second * groups if excess is None else first))
    for axis, (extent, window) in enumerate(zip(extents, windows[2:], strict=True)):
        if excess is None:
            _require(extent + 2 * window.padding >= window.span)
        else:
            _require(0 <= excess[axis] < max(window.stride, window.dilation))
            _require((extent - 1) * window.stride + window.span + excess[axis] > 2 * window.padding)


def _takes_cudnns_choice(call: Call, x: torch.Tensor, groups: int) -> bool:
    """PyTorch has kernels of its own for depthwise convolutions, and may time cuDNN's."""
    return (
        call.draws.gpu is not None
        and x.dtype != torch.float64
        and not 1 < groups == x.shape[1]
        and call.memory.depend_on(torch._C._get_cudnn_enabled)
        and not call.memory.depend_on(torch._C._get_cudnn_benchmark)
    )


@translates("convolution")
def convolution(
    call: Call,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    excess: Any,
    groups: int,
) -> Array:
    frame, rank = call.frame, x.dim()
    if not x.is_floating_point() or any(
        t.dtype != x.dtype for t in (weight, bias) if t is not None
    ):
        raise UnsupportedError("kernels convolve tensors of one floating dtype")
    _require(3 <= rank <= 5 and weight.dim() == rank)
    windows = windows_along(rank, rank - 2, weight.shape[2:], stride, padding, dilation)
    excesses = _each_axis(excess, rank - 2)
    _require(min(excesses) >= 0)
    _check_convolution(
        layout_of(x), layout_of(weight), windows, excesses if transposed else None, groups
    )
    _require(bias is None or layout_of(bias).shape == frame.shape[1:2])

    # Only the library takes space that varies.
    is_fixed = all(isinstance(size, int) for size in layout_of(x).shape[2:])
    if not (is_fixed or call.graph.is_polynomial):
        raise NeedsConstantError
    settings = stride, padding, dilation, transposed, excess, groups
    flags = {
        "transposed": transposed,
        "channels_last": not call.layout.is_row_major,
        "cudnn": _takes_cudnns_choice(call, x, groups),
        "tf32": is_fixed and eager_rounds_convolution(call, x, weight, settings),
        "library_tf32": call.draws.gpu is not None and precision_of("conv")() == "tf32",
    }
    attributes = " ".join([attributes_of(windows), f"groups={groups}", *filter(flags.get, flags)])
    arrays = [call.memory.array(operand) for operand in (x, weight, bias) if operand is not None]
    is_plain = is_fixed and groups == 1 and not transposed
    are_apart = all(w.span == w.size <= w.stride and not w.padding for w in windows)
    if is_plain and are_apart and suits_a_gemm(call, x, weight):
        addend = None if bias is None else arrays[2]
        return multiply_patches(call, arrays[0], arrays[1], addend, [w.stride for w in windows[2:]])
    operands = [node.strided(layout) for node, layout in arrays]
    sums = call.graph.add("convolution", working_dtype(x.dtype), frame.shape, operands, attributes)
    return frame.array(Array.of(sums).dense(frame.order).to(call.dtype))


class _Pooling:
    """A pool in the order of its operand in memory. The axes of space keep their own order among
    themselves, which decides between ties."""

    def __init__(self, call: Call, x: torch.Tensor, count: int, *settings: Any) -> None:
        if not x.is_floating_point():
            raise UnsupportedError("kernels pool floating dtypes")
        _require(x.dim() - count in (1, 2) and layout_of(x).elements != 0)
        self.call, self.space = call, range(x.dim() - count, x.dim())
        in_turn = iter(self.space)
        order = tuple(next(in_turn) if axis in self.space else axis for axis in layout_of(x).order)
        self.given, self.frame = Frame(layout_of(x).shape, order), Frame(call.layout.shape, order)
        self.windows = windows_along(x.dim(), count, *settings)
        _require(all(2 * window.padding <= window.size for window in self.windows))
        self.extents = dict(zip(self.space, self.given.shape[-count:], strict=True))
        if not call.graph.is_polynomial:
            _counts(self.given.shape[-count:])
        _require(min(map(example, self.frame.shape[-count:])) > 0)
        self.operand = call.read(self.given, x, x.dtype).expand(self.given.node_shape)

    def pool(self, op: str, dtype: torch.dtype | None = None) -> Node:
        attributes = attributes_of([self.windows[axis] for axis in self.given.order])
        shape, operand = self.frame.node_shape, self.operand
        return self.call.graph.add(op, dtype or operand.dtype, shape, [operand], attributes)

    def _integer(self, size: Size) -> Node:
        return self.call.graph.size(size, torch.int64)

    def _taps(self, axis: int, *, with_padding: bool) -> Node | int:
        """How many elements each window along an axis averages."""
        window, extent = self.windows[axis], self.extents[axis]
        margin = window.padding * with_padding
        count = self.frame.shape[axis]
        room = extent + margin - ((count - 1) * window.stride - window.padding + window.size)
        if margin == window.padding and isinstance(room, int) and room >= 0:
            return window.size
        places = self.call.graph.add("iota", torch.int64, (count,))
        starts = places * window.stride - window.padding
        taps = (starts + window.size).apply("minimum", self._integer(extent + margin))
        taps = (taps - starts.apply("maximum", -margin)).to(self.operand.dtype)
        strides = tuple(int(other == axis) for other in range(len(self.windows)))
        return self.frame.read(Array(taps, Layout(self.frame.shape, strides)))

    def average(self, *, with_padding: bool = True, divisor: int | None = None) -> Array:
        _require(divisor != 0)
        taps: list[Any] = [self._taps(axis, with_padding=with_padding) for axis in self.space]
        return self.frame.array(self.pool("sum_pool") / (divisor or math.prod(taps)))

    def largest(self) -> list[Array]:
        """The values, and their places within each channel."""
        graph, steps = self.call.graph, self.given.layout.strides
        found, dtype = self.pool("max_pool_index", torch.int64), torch.int64
        span = sum(steps[axis] * extent for axis, extent in self.extents.items())
        # A CPU divides 64-bit integers one at a time.
        if self.call.draws.gpu is None and isinstance(span, int) and span <= _LARGEST_NUMBER:
            for axis in range(self.space.start):
                found -= coordinate(graph, self.frame, axis) * self._integer(steps[axis])
            found = found.to(dtype := torch.int32)
        place = found.like(0)
        for axis, extent in self.extents.items():
            step, count = graph.size(steps[axis], dtype), graph.size(extent, dtype)
            place = place * count + found.apply("div", step).apply("fmod", count)
        return [self.frame.array(self.pool("max_pool")), self.frame.array(place.to(torch.int64))]


def _max_pool(
    count: int, call: Call, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, _ceil: bool
) -> list[Array]:
    return _Pooling(call, x, count, size, stride or size, padding, dilation).largest()


def _average_pool(
    count: int,
    call: Call,
    x: torch.Tensor,
    size: Any,
    stride: Any,
    padding: Any,
    _ceil: bool,
    with_padding: bool,
    divisor: int | None,
) -> Array:
    pooling = _Pooling(call, x, count, size, stride or size, padding, 1)
    # PyTorch refuses a volume smaller than its window, padding or not.
    _require(count < 3 or all(x.shape[a] >= pooling.windows[a].size for a in pooling.space))
    return pooling.average(with_padding=with_padding, divisor=divisor)


def _adaptive(call: Call, x: torch.Tensor, size: Any) -> _Pooling | UnequalWindows:
    count = len(size)
    pairs = list(
        zip(*(_counts(layout_of(t).shape[-count:]) for t in (x, call.outputs[0])), strict=True)
    )
    _require(x.is_floating_point() and 0 not in (call.layout.elements, layout_of(x).elements))
    if any(given % wanted for given, wanted in pairs):
        return UnequalWindows(call, x, pairs)
    sizes = [given // wanted for given, wanted in pairs]
    return _Pooling(call, x, count, sizes, sizes, 0, 1)


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    translates(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    translates(f"adaptive_max_pool{_count}d")(
        lambda call, x, shape: _adaptive(call, x, shape).largest()
    )
    translates(f"_adaptive_avg_pool{_count}d")(
        lambda call, x, shape: _adaptive(call, x, shape).average()
    )
