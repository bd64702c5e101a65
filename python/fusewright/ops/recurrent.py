"""Recurrent layers step by step, for a saved plan, which has no kernel of PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensor = torch.Tensor
# The hidden state, and an LSTM's cell after it.
State = Sequence[Tensor]
# Takes the input's product, the hidden state's, and the state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm_cell(given: Tensor, recalled: Tensor, state: State) -> State:
    admits, keeps, candidate, emits = (given + recalled).chunk(4, 1)
    cell = keeps.sigmoid() * state[1] + admits.sigmoid() * candidate.tanh()
    return emits.sigmoid() * cell.tanh(), cell


def _gru_cell(given: Tensor, recalled: Tensor, state: State) -> State:
    ours, theirs = given.chunk(3, 1), recalled.chunk(3, 1)
    resets, keeps = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    candidate = (ours[2] + resets * theirs[2]).tanh()
    return [candidate + keeps * (state[0] - candidate)]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda given, recalled, _: [(given + recalled).tanh()],
    "rnn_relu": lambda given, recalled, _: [(given + recalled).relu()],
}


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.mm(weight.T) if bias is None else torch.addmm(bias, x, weight.T)


def _sweep(
    cell: Cell, x: Tensor, state: State, weights: Sequence[Tensor], *, backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. Two matrices come first, then any biases, then any projection."""
    biases = weights[2:4] if len(weights) >= 4 else (None, None)
    given = _linear(x.flatten(0, 1), weights[0], biases[0]).unflatten(0, x.shape[:2]).unbind(1)
    outputs = []
    for step in given[::-1] if backwards else given:
        state = cell(step, _linear(state[0], weights[1], biases[1]), state)
        if len(weights) % 2:
            state = _linear(state[0], weights[-1], None), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if backwards else outputs, 1), state


def _unrolled(name: str, x: Tensor, *rest: Any) -> Any:
    is_packed = not isinstance(rest[2], bool)
    if is_packed:
        return getattr(torch, name)(x, *rest)
    start, weights, _, layers, dropout, trains, is_two_way, is_batch_first = rest
    starts = start if name == "lstm" else [start]
    ways, ends = 1 + is_two_way, list[State]()
    count = len(weights) // (layers * ways)
    x = x if is_batch_first else x.transpose(0, 1)
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, trains) if layer else x, []
        for number in range(layer * ways, (layer + 1) * ways):
            state, own = [part[number] for part in starts], weights[number * count :][:count]
            output, end = _sweep(_CELLS[name], x, state, own, backwards=bool(number % ways))
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2)
    result = x if is_batch_first else x.transpose(0, 1).contiguous()
    return result, *map(torch.stack, zip(*ends, strict=True))


FUNCTIONS = {name: functools.partial(_unrolled, name) for name in _CELLS}
