"""What a capture leaves behind. Only autograd's graph holds fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from fusewright.capture.replay import Replay
from fusewright.capture.shapings import Shaping
from fusewright.core.guards import Checklist
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Shape, Sizes
from fusewright.core.symbols import Conditions, Symbols
from fusewright.core.trees import Leaf


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch, and why."""

    op: str
    reason: str
    line: str
    remedy: str = ""

    def __str__(self) -> str:
        advice = f". To fuse it, {self.remedy}" if self.remedy else ""
        return f"{self.op}{self.line and ' at '}{self.line}: {self.reason}{advice}"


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

    def at(self, sizes: Sequence[Any]) -> torch.Tensor:
        shape, strides, _ = self.layout.at(sizes)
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
    origin: Origin
    is_supplied_draw: bool
    # Whether all its tensors are on the plan's device, or are constants.
    is_on_device: bool
    # Whether it is a vendor's kernel, and so no fallback.
    is_library: bool = False


class Input(NamedTuple):
    # Among the argument tensors, followed by those that the guards bind.
    tensor_number: int
    layout: Layout
    written: bool
    # Whether eager would count the write in the tensor's version, as it does not a batch norm's.
    versioned: bool


class Origin(NamedTuple):
    """The ATen call that some nodes of the graph stand for."""

    op: str
    # Of its first result.
    shape: Shape
    # The path to the module that made the call.
    module: str
    overload: str
    # Where the model made it.
    line: str


class Segment(NamedTuple):
    """One node of the caller's graph. Its outputs, and what it saves, are results of the plan."""

    outputs: list[int]
    # For each output, whether it shares memory with another or with an input.
    aliased: list[bool]
    # What gradients are due to: outputs of earlier segments, and then tensors of the call.
    upstream: list[int]
    inputs: list[int]
    saved: list[int]
    backward: Callable[..., tuple[Any, ...]]
    # The saved tensors, and the gradients of the outputs and of the inputs.
    saved_blanks: list[Blank]
    output_blanks: list[Blank]
    input_blanks: list[Blank]


class Recorded(NamedTuple):
    """For a call that needs gradients."""

    segments: list[Segment]
    # The plan's results that come before the saved tensors.
    result_count: int
    # If there are run-time sizes.
    symbols: Symbols | None


@dataclass
class Capture:
    text: str
    device: torch.device
    checklist: Checklist
    shaping: Shaping
    # None if every size is a constant.
    conditions: Conditions | None
    # The symbols' values in the call that was captured.
    sizes: Sizes
    inputs: list[Input]
    externals: list[External]
    # The plan's results, with a Viewed for each tensor.
    outputs: list[Any]
    # Makes the model's result from them. Without it, that is the only one, or a tuple of all.
    replay: Replay | None
    returns_one: bool
    # Of the graph's outputs.
    output_dtypes: list[torch.dtype]
    origins: list[Origin]
    recorded: Recorded | None
    # Whether an op that can fail on its values ran where the model would catch that.
    awaits_error: bool
    # How many of the objects that the guards bind, at their end, are run-time sizes.
    counters: int

    def counts_in(self, bound: list[Any]) -> tuple[int, ...]:
        return tuple(bound[len(bound) - self.counters :])

    @property
    def has_effects(self) -> bool:
        return bool(self.replay and self.replay.has_effects)

    def result(self, bound: list[Any]) -> Any:
        """What a model with no effects returns, with a Viewed for each tensor that it makes."""
        if self.replay:
            return self.replay(self.outputs, bound)
        return self.outputs[0] if self.returns_one else tuple(self.outputs)


class Refusal(NamedTuple):
    """Why a call is not one plan, for as long as the guards hold."""

    error: Exception
    line: str = ""
    checklist: Checklist | None = None

    @property
    def fallback(self) -> Fallback:
        reason = str(self.error).strip().partition("\n")[0] or type(self.error).__name__
        remedy = getattr(self.error, "remedy", "move that out of the fused code")
        return Fallback("the whole model", reason.rstrip("."), self.line, remedy)
