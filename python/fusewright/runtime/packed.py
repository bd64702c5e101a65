"""Runs `nn.RNN`, `nn.GRU` or `nn.LSTM` on a PackedSequence, whose sizes lie in a tensor's values.

The module's own Python reads those on the host. Its one call of PyTorch's kernel is then fused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fusewright.core.errors import UncapturableError
from fusewright.core.targets import Gpu
from fusewright.ops import packed, recurrent
from fusewright.ops.cells import CELLS

_FORWARDS = (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward)
_KERNELS = {getattr(torch, name): name for name in CELLS}


def takes_packed(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    is_recurrent = getattr(type(module), "forward", None) in _FORWARDS
    return is_recurrent and any(isinstance(x, PackedSequence) for x in (*args, *kwargs.values()))


def layers(*args: Any) -> Any:
    return torch.ops.fusewright.packed_layers(*args)


class Packing(TorchFunctionMode):
    def __init__(self, fused: Callable[..., Any], refuse: Callable[[Exception], None]) -> None:
        """`fused` is `layers`, fused. `refuse` hears of a call that stays with PyTorch."""
        super().__init__()
        self._fused, self._refuse = fused, refuse

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _KERNELS.get(func)
        if not name or kwargs or isinstance(args[3], bool):
            return func(*args, **(kwargs or {}))
        data, batch_sizes, start, weights, *options = args
        is_sound = batch_sizes.is_cpu and data.dim() == 2 and batch_sizes.numel()
        if is_sound:
            rows, places = packed.layout(batch_sizes)
            padded = data.new_empty(()).expand(*rows.shape, data.shape[1])
            gpu = Gpu.of(data.device) if data.is_cuda else None
            is_sound = len(places) == len(data) and bool((batch_sizes.diff() <= 0).all())
        if not is_sound or not recurrent.has_loops(
            gpu, name, padded, start, weights, *options, False
        ):
            result = func(*args)
            self._refuse(UncapturableError("no loop takes these packed sequences"))
            return result
        indexes = (x.to(data.device, non_blocking=True) for x in (rows, places))
        starts = list(start) if name == "lstm" else [start]
        return self._fused(name, data, *indexes, starts, list(weights), options[1], options[4])


class _ReachedError(Exception):
    pass


def arguments_of_layers(module: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """What a call would hand to `layers`, or None if no loop takes it."""

    def stop(*given: Any) -> None:
        raise _ReachedError(*given)

    try:
        with Packing(stop, lambda _: None):
            module(*args, **kwargs)
    except _ReachedError as reached:
        return reached.args
    return None
