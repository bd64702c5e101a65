"""`nn.RNN`, `nn.GRU` and `nn.LSTM`: as loops, or in a saved plan perhaps step by step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.core.symbols import hint_of
from fusewright.core.targets import Gpu
from fusewright.ops.attention import HOPPER
from fusewright.ops.cells import CELLS
from fusewright.ops.loops import Sweep
from fusewright.ops.registry import precision_of

Tensor = torch.Tensor
# The hidden state, and an LSTM's cell after it.
State = Sequence[Tensor]
# One direction of one layer: its input's products, the first states, and the layer's weights. Those
# are two matrices, then any biases, then any projection. Steps lie along the first axis.
Direction = Callable[[str, Tensor, State, Sequence[Tensor], bool], tuple[Tensor, State]]

# As in src/skeletons/loop/: the widest state, and the multiprocessors of a card that can hold it.
_WIDEST, _WHOLE_CARD = 512, 128
# With more multiply-adds in a step, the library's products are the faster.
_MOST_PRODUCTS_ON_A_GPU, _MOST_PRODUCTS_ON_A_CPU = 1 << 25, 1 << 22
_FEW_SAMPLES = 4


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.mm(weight.T) if bias is None else torch.addmm(bias, x, weight.T)


def _turned(x: Tensor, turns: bool) -> Tensor:
    return x.transpose(0, 1) if turns else x


def _bias(weights: Sequence[Tensor], side: int) -> Tensor | None:
    return weights[2 + side] if len(weights) >= 4 else None


def _unroll(
    name: str, given: Tensor, state: State, weights: Sequence[Tensor], backwards: bool
) -> tuple[Tensor, State]:
    cell, steps, outputs = CELLS[name], given.unbind(), []
    for step in steps[::-1] if backwards else steps:
        recalled = _linear(state[0], weights[1], _bias(weights, 1))
        state = cell.forward(step.chunk(cell.gates, 1), recalled.chunk(cell.gates, 1), state)
        if len(weights) % 2:
            state = _linear(state[0], weights[-1], None), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs, 1).transpose(0, 1), state


def loop(
    name: str,
    given: Tensor,
    state: State,
    weights: Sequence[Tensor],
    backwards: bool,
    last: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, State]:
    """`last` takes each sample's final state from all the steps', if not all end together."""
    dtype, given, starts = given.dtype, given.float(), [x.float() for x in state]
    weight, bias, is_projected = weights[1].float(), _bias(weights, 1), len(weights) % 2
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias.float()
    if is_projected:
        # The loop carries what is projected, so the first step gets its state's product ahead.
        turns = torch.arange(given.shape[0], device=given.device)[:, None, None]
        is_first = (turns.flip(0) if backwards else turns) == 0
        given = torch.where(is_first, given + starts[0].mm(weight.T), given)
        weight, starts[0] = weight.mm(weights[-1].float()), torch.zeros_like(starts[1])
    given = given.unflatten(2, (CELLS[name].gates, -1))
    states = Sweep.apply(
        name, backwards, given, weight.contiguous(), bias.contiguous(), torch.stack(starts, 1)
    )
    outputs, *others = states.unbind(2)
    if is_projected:
        rows = _linear(outputs.flatten(0, 1), weights[-1].float(), None)
        outputs = rows.unflatten(0, outputs.shape[:2])
    ends = [last(x) if last else x[0 if backwards else -1] for x in (outputs, *others)]
    return outputs.to(dtype), [x.to(dtype) for x in ends]


def layers(sweep: Direction, name: str, x: Tensor, *rest: Any) -> Any:
    start, weights, _, height, dropout, trains, is_two_way, is_batch_first = rest
    starts = start if name == "lstm" else [start]
    ways, ends = 1 + is_two_way, list[State]()
    count = len(weights) // (height * ways)
    # A saved plan's run-time size must come first, and a loop's results have the steps there.
    is_turned, turns = is_batch_first, sweep is _unroll
    for layer in range(height):
        x, outputs = torch.dropout(x, dropout, trains) if layer else x, []
        for number in range(layer * ways, (layer + 1) * ways):
            state, own = [part[number] for part in starts], weights[number * count :][:count]
            given = _linear(x.flatten(0, 1), own[0], _bias(own, 0)).unflatten(0, x.shape[:2])
            output, end = sweep(name, _turned(given, is_turned), state, own, bool(number % ways))
            outputs.append(_turned(output, turns))
            ends.append(end)
        x, is_turned = torch.cat(outputs, 2), turns
    result = _turned(x, is_turned != is_batch_first)
    return result if is_batch_first else result.contiguous(), *map(
        torch.stack, zip(*ends, strict=True)
    )


def _is_padded(args: Sequence[Any], kwargs: Any) -> bool:
    """Packed sequences have their batch sizes in the second place."""
    return len(args) == 9 and not kwargs and isinstance(args[3], bool)


def _is_consistent(name: str, x: Tensor, start: Any, weights: Sequence[Tensor], *rest: Any) -> bool:
    """PyTorch has the errors for any other call."""
    has_biases, height, _, _, is_two_way, is_batch_first = rest
    starts, ways = start if name == "lstm" else [start], 1 + is_two_way
    if len(starts) != CELLS[name].states or any(each.dim() != 3 for each in (x, *starts)):
        return False
    shown, width, samples = starts[0].shape[2], starts[-1].shape[2], x.shape[not is_batch_first]
    columns, shapes = CELLS[name].gates * width, list[Any]()
    for layer in range(height):
        own = [(columns, ways * shown if layer else x.shape[2]), (columns, shown)]
        shapes += (
            own + [(columns,)] * 2 * has_biases + [(shown, width)] * bool(shown != width)
        ) * ways
    return (
        [each.shape for each in weights] == shapes
        and all(each.shape[:2] == (height * ways, samples) for each in starts)
        and all((each.dtype, each.device) == (x.dtype, x.device) for each in (*starts, *weights))
        and all(hint_of(each.numel()) for each in (x, *starts))
    )


def _suits_loop(gpu: Gpu | None, name: str, x: Tensor, start: Any, *rest: Any) -> bool:
    _, _, height, dropout, trains, _, _ = rest
    _, samples, width = (start[-1] if name == "lstm" else start).shape
    # The library has draws of its own, and under autocast a dtype of its own.
    if (dropout and trains and height > 1) or torch.is_autocast_enabled(x.device.type):
        return False
    products = samples * CELLS[name].gates * width * width
    if not gpu:
        if x.dtype != torch.float32 or width > _WIDEST:
            return False
        if name != "lstm":
            return bool(products <= _MOST_PRODUCTS_ON_A_CPU)
        # oneDNN has a kernel for the LSTM alone, which wins on wide layers of many samples.
        is_narrow = width <= _WIDEST // 4
        return bool(
            products <= _MOST_PRODUCTS_ON_A_CPU // 2 if is_narrow else samples <= _FEW_SAMPLES
        )
    rounds_alone = precision_of("matmul")() == "tf32" != precision_of("rnn")()
    return (
        gpu.architecture == HOPPER
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not rounds_alone
        and bool(width <= _WIDEST // (1 + (gpu.multiprocessors < _WHOLE_CARD)))
        and bool(products <= _MOST_PRODUCTS_ON_A_GPU)
    )


def has_loops(gpu: Gpu | None, name: str, *args: Any) -> bool:
    """Of the arguments of PyTorch's function for padded sequences."""
    return _is_consistent(name, *args) and _suits_loop(gpu, name, *args)


def _looped(gpu: Gpu | None, name: str, *args: Any, **kwargs: Any) -> Any:
    if _is_padded(args, kwargs) and has_loops(gpu, name, *args):
        return layers(loop, name, *args)
    return getattr(torch, name)(*args, **kwargs)


def _exported(name: str, *args: Any, **kwargs: Any) -> Any:
    """C has no library to fall back on."""
    if not (_is_padded(args, kwargs) and _is_consistent(name, *args)):
        return getattr(torch, name)(*args, **kwargs)
    x, start = args[:2]
    width = (start[-1] if name == "lstm" else start).shape[2]
    has_loop = width <= _WIDEST and x.dtype != torch.float64
    return layers(loop if has_loop else _unroll, name, *args)


def _is_a_step(name: str, x: Tensor, before: State, weights: Sequence[Any]) -> bool:
    """PyTorch has the errors for any other call, and on a CPU the dtypes of autocast."""
    if len(before) != CELLS[name].states or any(each.dim() != 2 for each in (x, *before)):
        return False
    width, casts = before[0].shape[1], torch.is_autocast_enabled(x.device.type)
    columns = CELLS[name].gates * width
    shapes = [(columns, x.shape[1]), (columns, width), (columns,), (columns,)]
    shapes += [(x.shape[0], width)] * len(before)
    given = [pair for pair in zip((*weights, *before), shapes, strict=True) if pair[0] is not None]
    return (x.is_cuda or not casts) and all(
        each.shape == shape and each.device == x.device and (casts or each.dtype == x.dtype)
        for each, shape in given
    )


def _step(name: str, *args: Any, **kwargs: Any) -> Any:
    """On a GPU, PyTorch's own cell fixes the batch size, and has a gradient of its own."""
    if len(args) == 6 and not kwargs:
        x, start, *weights = args
        before = start if name == "lstm" else [start]
        if _is_a_step(name, x, before, weights):
            products = _linear(x, *weights[::2]), _linear(before[0], *weights[1::2])
            cell, dtype = CELLS[name], products[0].dtype
            wide = torch.promote_types(dtype, torch.float32)
            given, recalled = (each.to(wide).chunk(cell.gates, 1) for each in products)
            after = cell.forward(given, recalled, [each.to(wide) for each in before])
            return tuple(each.to(dtype) for each in after) if name == "lstm" else after[0].to(dtype)
    return getattr(torch, f"{name}_cell")(*args, **kwargs)


_STEPS: dict[str, Callable[..., Any]] = {
    f"{name}_cell": functools.partial(_step, name) for name in ("lstm", "gru")
}


def as_loops(gpu: Gpu | None) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(_looped, gpu, name) for name in CELLS} | _STEPS


def for_export(_: Gpu | None) -> dict[str, Callable[..., Any]]:
    return {name: functools.partial(_exported, name) for name in CELLS} | _STEPS
