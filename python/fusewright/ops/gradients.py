"""Ops that are traced as other ATen ops, backward ones above all. Most formulas are PyTorch's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from fusewright.ops import encoders, rearranging

aten = torch.ops.aten

_DECOMPOSED = {
    "_fused_rms_norm_backward",
    "_log_softmax_backward_data",
    "_prelu_kernel_backward",
    "_softmax_backward_data",
    "binary_cross_entropy_backward",
    "cudnn_batch_norm_backward",
    "elu_backward",
    "gelu_backward",
    "glu_backward",
    "hardsigmoid_backward",
    "hardswish_backward",
    "hardtanh_backward",
    "huber_loss_backward",
    "leaky_relu_backward",
    "log_sigmoid_backward",
    "logit_backward",
    "mish_backward",
    "mse_loss_backward",
    "native_dropout_backward",
    "native_group_norm_backward",
    "native_layer_norm_backward",
    "nll_loss2d_backward",
    "nll_loss_backward",
    "sigmoid_backward",
    "silu_backward",
    "softplus_backward",
    "tanh_backward",
    "threshold_backward",
}


# Where PyTorch's vectorised CPU kernels part from its formulas: the place of the input among the
# arguments, and the gradient where that is NaN.
_AT_NAN_ON_A_CPU = {
    "elu_backward": (5, math.nan),
    "hardshrink_backward": (1, 0.0),
    "hardswish_backward": (1, math.nan),
    "hardtanh_backward": (1, 0.0),
    "softshrink_backward": (1, 0.0),
}


def _with_value_at_nan(formula: Callable[..., Any], place: int, value: float, *args: Any) -> Any:
    gradient, x = formula(*args), args[place]
    return torch.where(x != x, value, gradient) if x.is_cpu else gradient


def _smooth_l1(gradient: torch.Tensor, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    """PyTorch's formula takes the sign of a NaN, which is 0, and its kernels do not."""
    formula, gap = decomposition_table[aten.smooth_l1_loss_backward.default], x - target
    return torch.where(gap != gap, gap, formula(gradient, x, target, *rest))


def _placed(view: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def gradient_of_view(gradient: torch.Tensor, shape: list[int], *where: Any) -> torch.Tensor:
        whole = gradient.new_zeros(shape)
        view(whole, *where).copy_(gradient)
        return whole

    return gradient_of_view


def _shrink(gradient: torch.Tensor, x: torch.Tensor, width: float) -> torch.Tensor:
    return torch.where(x.abs() <= width, 0, gradient)


def _batch_norm(gradient: Any, x: Any, weight: Any, *rest: Any) -> Any:
    """The running statistics may have moved since a forward pass in eval. Some of CUDA's kernels
    read them anew, as the formula does, and the others take what that pass saved."""
    formula = decomposition_table[aten.native_batch_norm_backward.default]
    *_, mean, scale, training, _, wanted = rest
    if training or not x.is_cuda or scale is None or not scale.numel():
        return formula(gradient, x, weight, *rest)
    if wanted[0] and any(wanted[1:]) and not x.movedim(1, -1).is_contiguous():
        return formula(gradient, x, weight, *rest)
    return formula(gradient, x, weight, mean, scale**-2, mean, scale, False, 0.0, wanted)


def _convolution(
    gradient: Any, x: Any, weight: Any, bias_shape: Any, *settings: Any
) -> tuple[Any, ...] | None:
    """The input's gradient is a convolution the other way. The weights' stays an op of its own."""
    strides, padding, dilation, transposed, _, groups, wanted = settings
    space = range(2, x.dim())
    if not (wanted[0] or wanted[2]) or {len(strides), len(padding), len(dilation)} != {len(space)}:
        return None
    large, small = (gradient, x) if transposed else (x, gradient)
    unread = [
        large.shape[axis]
        + 2 * pad
        - step * (weight.shape[axis] - 1)
        - 1
        - (small.shape[axis] - 1) * stride
        for axis, stride, pad, step in zip(space, strides, padding, dilation, strict=True)
    ]
    if transposed and any(left >= stride for left, stride in zip(unread, strides, strict=True)):
        return None
    reverse = not transposed, [0] * len(space) if transposed else unread, groups
    alone = *settings[:-1], [False, True, False]
    return (
        aten.convolution(gradient, weight, None, strides, padding, dilation, *reverse)
        if wanted[0]
        else None,
        aten.convolution_backward(gradient, x, weight, bias_shape, *alone)[1]
        if wanted[1]
        else None,
        gradient.sum([0, *space]) if wanted[2] else None,
    )


_OWN: dict[Any, Callable[..., Any]] = {
    aten.slice_backward.default: _placed(aten.slice),
    aten.select_backward.default: _placed(aten.select),
    aten.hardshrink_backward.default: _shrink,
    aten.softshrink_backward.default: _shrink,
    aten.smooth_l1_loss_backward.default: _smooth_l1,
    aten.native_batch_norm_backward.default: _batch_norm,
    aten.convolution_backward.default: _convolution,
    **encoders.FORMULAS,
    **rearranging.FORMULAS,
}


def formula_for(func: Any) -> Callable[..., Any] | None:
    """The formula returns None where it does not apply."""
    if func.namespace != "aten" or func._overloadname != "default":
        return None
    name = func.overloadpacket.__name__
    formula = decomposition_table.get(func) if name in _DECOMPOSED else _OWN.get(func)
    if formula and name in _AT_NAN_ON_A_CPU:
        return functools.partial(_with_value_at_nan, formula, *_AT_NAN_ON_A_CPU[name])
    return formula
