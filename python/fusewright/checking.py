"""Holds a fused model to the promise on numbers (docs/numbers.md)."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.oracle import Recorder, ReplayError, copied, reference
from fusewright.trees import leaves, tensors_in

EAGER_FACTOR = 4
EPSILONS = 8
# Outputs are compared this many elements at a time, to need little memory beyond their own.
_SLICE = 1 << 24
_JITTER = 1e-10


@dataclass
class Verdict:
    """Errors are those of the output that comes nearest its bound."""

    error: float = 0
    eager_error: float = 0
    # Elements that depend on a comparison within rounding of a tie.
    set_aside: int = 0
    problem: str | None = None


@dataclass
class _Distances:
    fused: float = 0
    eager: float = 0
    size: float = 0
    mismatches: int = 0


def _distances(fused: Any, eager: Any, exact: Any, aside: torch.Tensor | None) -> _Distances:
    """Euclidean over the finite elements. The others, and integers, must be as eager's are."""
    found = _Distances()
    pieces = [x.reshape(-1).split(_SLICE) for x in (fused, eager, exact)]
    skipped = [None] * len(pieces[0]) if aside is None else aside.reshape(-1).split(_SLICE)
    for ours, theirs, true, skip in zip(*pieces, skipped, strict=True):
        counted = torch.ones_like(ours, dtype=torch.bool) if skip is None else ~skip
        differs = ours != theirs
        if ours.is_floating_point() or ours.is_complex():
            finite = ours.isfinite() & theirs.isfinite()
            differs &= ~finite & ~(ours.isnan() & theirs.isnan())
            measured = counted & finite & true.isfinite()
            norms = [
                (x.where(measured, 0)).norm().item() for x in (ours - true, theirs - true, true)
            ]
            found.fused = math.hypot(found.fused, norms[0])
            found.eager = math.hypot(found.eager, norms[1])
            found.size = math.hypot(found.size, norms[2])
        else:
            differs &= ours != true
        found.mismatches += int((differs & counted).sum())
    return found


def _form(output: Any) -> Any:
    if not isinstance(output, torch.Tensor):
        return output
    steps = zip(output.shape, output.stride(), strict=True)
    strides = [stride for size, stride in steps if size > 1 and output.numel()]
    return f"{output.dtype} {tuple(output.shape)} with strides {strides} on {output.device}"


def _judge(
    fused: list[Any], eager: list[Any], exact: list[Any], asides: list[Any], scales: list[float]
) -> Verdict:
    verdict, worst = Verdict(), -1.0
    for number, ours in enumerate(fused):
        if not isinstance(ours, torch.Tensor):
            continue
        found = _distances(ours, eager[number], exact[number], asides[number])
        verdict.set_aside += 0 if asides[number] is None else int(asides[number].sum())
        if found.mismatches:
            verdict.problem = f"output {number} differs from eager's in {found.mismatches} places"
        if not (ours.is_floating_point() or ours.is_complex()):
            continue
        limits, size = torch.finfo(ours.dtype), max(found.size, scales[number])
        bound = max(EAGER_FACTOR * found.eager, EPSILONS * limits.eps * size, limits.tiny)
        if found.fused / bound > worst:
            worst = found.fused / bound
            verdict.error, verdict.eager_error = (
                found.fused / (size or 1),
                found.eager / (size or 1),
            )
            if worst > 1:
                verdict.problem = (
                    f"output {number} has error {verdict.error:.2g}, over the bound of "
                    f"{bound / (size or 1):.2g}"
                )
    return verdict


def _seeded(model: Callable[..., Any], inputs: Sequence[Any], seed: int) -> list[Any]:
    arguments = copied(tuple(inputs))
    torch.manual_seed(seed)
    return leaves(model(*arguments))


def _twin(model: Callable[..., Any]) -> Callable[..., Any]:
    """A call may change a module's buffers."""
    return copy.deepcopy(model) if isinstance(model, torch.nn.Module) else model


def _recorded(
    model: Callable[..., Any], inputs: Sequence[Any], seed: int, *, gaps: bool
) -> Recorder:
    twin, recording = _twin(model), Recorder(gaps=gaps)
    with recording:
        _seeded(twin, inputs, seed)
    return recording


def _ties(model: Callable[..., Any], inputs: Sequence[Any], seed: int) -> list[Any]:
    recording = _recorded(model, inputs, seed, gaps=True)
    one, other = (reference(model, inputs, recording, tie_goes=way) for way in (False, True))
    return [
        (a != b) & (a == a) if isinstance(a, torch.Tensor) else None
        for a, b in zip(one, other, strict=True)
    ]


def _cancelled(
    model: Callable[..., Any], inputs: Sequence[Any], recording: Recorder, exact: list[Any]
) -> list[float]:
    """The size of the values that cancel in each output: how far it moves with the inputs."""
    most = math.hypot(*(x.double().nan_to_num(0, 0, 0).norm().item() for x in tensors_in(inputs)))
    trials = [reference(model, inputs, recording, jitter=_JITTER) for _ in range(3)]
    return [
        min(
            most,
            max((moved[n] - x).nan_to_num(0, 0, 0).norm().item() for moved in trials) / _JITTER,
        )
        if isinstance(x, torch.Tensor) and x.is_floating_point()
        else 0
        for n, x in enumerate(exact)
    ]


@torch.no_grad()
def check(
    model: Callable[..., Any], candidate: Callable[..., Any], inputs: Sequence[Any], seed: int = 0
) -> Verdict:
    """Compares one call of `candidate` with `model`, in its own precision and in float64."""
    pristine = _twin(model)
    # Some ops take another path while they are recorded, so eager's result is from a plain call.
    recording = _recorded(pristine, inputs, seed, gaps=False)
    eager, fused = _seeded(_twin(pristine), inputs, seed), _seeded(candidate, inputs, seed)
    if len(fused) != len(eager):
        return Verdict(problem=f"there are {len(fused)} outputs, and eager has {len(eager)}")
    for number, (ours, theirs) in enumerate(zip(map(_form, fused), map(_form, eager), strict=True)):
        if ours != theirs:
            return Verdict(problem=f"output {number} is {ours}, and eager's is {theirs}")
    asides, scales = [None] * len(fused), [0.0] * len(fused)
    try:
        exact = reference(pristine, inputs, recording)
    except ReplayError:
        return _judge(fused, eager, eager, asides, scales)
    verdict = _judge(fused, eager, exact, asides, scales)
    if verdict.problem is None:
        return verdict
    # The two allowances cost more runs, so they are worked out only when needed.
    ties, cancelled = _ties(pristine, inputs, seed), _cancelled(pristine, inputs, recording, exact)
    return _judge(fused, eager, exact, ties, cancelled)
