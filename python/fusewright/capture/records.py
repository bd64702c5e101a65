"""What a capture leaves behind. Only autograd's graph holds fake tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from fusewright.capture.symbols import BatchSymbol, Conditions
from fusewright.guards import Guard
from fusewright.layouts import Layout
from fusewright.trees import Leaf


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch, and why."""

    op: str
    reason: str
    line: str

    def __str__(self) -> str:
        return f"{self.op}{self.line and ' at '}{self.line}: {self.reason}"


@dataclass(frozen=True)
class Viewed(Leaf):
    """A tensor as a view of an external step's operand, of an output, or of a caller's tensor."""

    source: Literal["operand", "output", "tensor"]
    number: int
    layout: Layout


@dataclass(frozen=True)
class Blank(Leaf):
    """A tensor but for its values, such as an operand that the op does not read."""

    layout: Layout
    dtype: torch.dtype
    device: torch.device

    def at(self, batch: int) -> torch.Tensor:
        shape, strides, _ = self.layout.at(batch)
        return torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Changed(Leaf):
    """An operand that the op changes. It gets a copy, which then counts as a result."""

    operand: Viewed | Blank | torch.Tensor
    layout: Layout


class Result(NamedTuple):
    # Among what the op returns, followed by the operands that it changes.
    position: int
    layout: Layout


class External(NamedTuple):
    """An op that PyTorch runs between kernels."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Result]
    fallback: Fallback
    is_supplied_draw: bool


class Input(NamedTuple):
    # Among the argument tensors, followed by those that the guards bind.
    tensor_number: int
    layout: Layout
    written: bool


@dataclass(frozen=True)
class Picked(Leaf):
    """A returned tensor: a differentiable output, another result, or one of the call's own."""

    source: Literal["output", "result", "tensor"]
    number: int


class Recorded(NamedTuple):
    """For a call that needs gradients, whose plan returns outputs, results and saved tensors."""

    # What the model returns, with a Picked for each tensor.
    structure: Any
    # The call's tensors that gradients are due to.
    inputs: list[int]
    # For each output, whether it shares memory with another or with an input.
    aliased: list[bool]
    result_count: int
    # For each saved tensor, whether it is an input that the plan changes.
    rewritten: list[bool]
    backward: Callable[..., tuple[Any, ...]]
    # With a run-time batch size: its symbol, the saved tensors, and the outputs' gradients.
    symbol: BatchSymbol | None
    saved: list[Blank]
    gradients: list[Blank]


@dataclass
class Capture:
    text: str
    device: torch.device
    guards: tuple[Guard, ...]
    # Whether it holds at a batch size; None if the batch size is a constant.
    holds_at: Conditions | None
    inputs: list[Input]
    externals: list[External]
    # The model's result, with a Viewed for each tensor.
    outputs: Any
    # Of the graph's outputs.
    output_dtypes: list[torch.dtype]
    op_names: list[str]
    recorded: Recorded | None


class Refusal(NamedTuple):
    """Why a call runs whole in PyTorch, for as long as the guards hold."""

    error: Exception
    line: str = ""
    guards: tuple[Guard, ...] | None = None

    @property
    def fallback(self) -> Fallback:
        reason = str(self.error).strip().partition("\n")[0] or type(self.error).__name__
        return Fallback("the whole model", reason, self.line)
