"""Recurrent cells and their gradients, for tensors and for a graph's nodes alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.core.graph import Node
from fusewright.ops.activations import sigmoid

# One value for each gate, or for each state. The hidden state is the first.
Values = Sequence[Any]


def _sigmoid(x: Any) -> Any:
    return sigmoid(x) if isinstance(x, Node) else x.sigmoid()


def _tanh(x: Any) -> Any:
    return x.apply("tanh") if isinstance(x, Node) else x.tanh()


def _unless_off(level: Any, x: Any) -> Any:
    """As a ReLU, it lets x through where the level is NaN."""
    return (
        (level <= 0).select(x.like(0), x) if isinstance(x, Node) else x.masked_fill(level <= 0, 0)
    )


class Step(NamedTuple):
    """What a gradient may read. `given` and `recalled` are the input's and the state's products."""

    given: Values
    recalled: Values
    before: Values
    after: Values


class Cell(NamedTuple):
    gates: int
    states: int
    # From `given`, `recalled` and `before`, to `after`.
    forward: Callable[[Values, Values, Values], Values]
    # From the gradients of `after`, to those of `recalled`, then of the last of `before` if the
    # cell reads it, and then any others of `given`.
    backward: Callable[[Step, Values], Values]
    # The places in that of the gradients of `given`.
    given_places: tuple[int, ...]
    reads_state: bool = True

    @property
    def gradients(self) -> int:
        return max(self.gates + self.reads_state, self.given_places[-1] + 1)


def _lstm_gates(given: Values, recalled: Values) -> Values:
    admits, keeps, candidate, emits = (a + b for a, b in zip(given, recalled, strict=True))
    return _sigmoid(admits), _sigmoid(keeps), _tanh(candidate), _sigmoid(emits)


def _lstm(given: Values, recalled: Values, before: Values) -> Values:
    admits, keeps, candidate, emits = _lstm_gates(given, recalled)
    cell = keeps * before[1] + admits * candidate
    return emits * _tanh(cell), cell


def _lstm_gradient(step: Step, due: Values) -> Values:
    admits, keeps, candidate, emits = _lstm_gates(step.given, step.recalled)
    shown = _tanh(step.after[1])
    cell = due[1] + due[0] * (emits * (1 - shown * shown))
    return (
        cell * (candidate * admits * (1 - admits)),
        cell * (step.before[1] * keeps * (1 - keeps)),
        cell * (admits * (1 - candidate * candidate)),
        due[0] * (shown * emits * (1 - emits)),
        cell * keeps,
    )


def _gru_gates(given: Values, recalled: Values) -> Values:
    resets, keeps = _sigmoid(given[0] + recalled[0]), _sigmoid(given[1] + recalled[1])
    return resets, keeps, _tanh(given[2] + resets * recalled[2])


def _gru(given: Values, recalled: Values, before: Values) -> Values:
    _, keeps, candidate = _gru_gates(given, recalled)
    return [candidate + keeps * (before[0] - candidate)]


def _gru_gradient(step: Step, due: Values) -> Values:
    resets, keeps, candidate = _gru_gates(step.given, step.recalled)
    inner = due[0] * ((1 - keeps) * (1 - candidate * candidate))
    return (
        inner * (step.recalled[2] * resets * (1 - resets)),
        due[0] * ((step.before[0] - candidate) * keeps * (1 - keeps)),
        inner * resets,
        due[0] * keeps,
        inner,
    )


def _plain(activation: Callable[[Any], Any], gradient: Callable[[Any, Any], Any]) -> Cell:
    return Cell(
        1,
        1,
        lambda given, recalled, _: [activation(given[0] + recalled[0])],
        lambda step, due: [gradient(step.after[0], due[0])],
        (0,),
        reads_state=False,
    )


# By the names of PyTorch's functions.
CELLS = {
    "lstm": Cell(4, 2, _lstm, _lstm_gradient, (0, 1, 2, 3)),
    "gru": Cell(3, 1, _gru, _gru_gradient, (0, 1, 4)),
    "rnn_tanh": _plain(_tanh, lambda after, due: due * (1 - after * after)),
    "rnn_relu": _plain(lambda x: _unless_off(x, x), _unless_off),
}
