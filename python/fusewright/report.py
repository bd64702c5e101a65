"""`explain`: what would be fused, what would not, and why."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.capture.records import Capture, Fallback, Refusal
from fusewright.capture.session import Request
from fusewright.fused import capture_and_plan, obstacle
from fusewright.plans import Kernel, Plan
from fusewright.targets import TARGETS, Gpu
from fusewright.wrappers import check_options, fuser_of


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _listed(ops: list[str]) -> str:
    runs = [(op.removeprefix("aten."), len(list(run))) for op, run in itertools.groupby(ops)]
    return ", ".join(op if count == 1 else f"{op} x{count}" for op, count in runs) or "a copy"


@dataclass(frozen=True)
class Report:
    target: str
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    # The captured graph in its text form, to attach to a bug report.
    graph: str = field(default="", repr=False)

    def __str__(self) -> str:
        counts = _counted(len(self.kernels), "kernel"), _counted(len(self.fallbacks), "op")
        lines = [f"{self.target}: {counts[0]}, {counts[1]} left to PyTorch"]
        for kernel in self.kernels:
            launches = f" ({kernel.launches} launches)" if kernel.launches > 1 else ""
            text = f"{kernel.name}{launches}: {_listed(kernel.ops)}"
            lines += textwrap.wrap(
                text, 100, initial_indent="  kernel   ", subsequent_indent=" " * 13
            )
        lines += [f"  PyTorch  {fallback}" for fallback in self.fallbacks]
        return "\n".join(lines)

    __repr__ = __str__


def inspected(
    model: Callable[..., Any], inputs: tuple[Any, ...], rng: str, target: str | None
) -> tuple[Request, tuple[Capture, tuple[Gpu | None, Plan]] | Refusal]:
    """A plan that is compiled and not loaded."""
    if target is not None and target not in TARGETS:
        raise ValueError(f"target is one of {', '.join(TARGETS)}, not {target!r}")
    request = Request(model, inputs, {}, rng, pretend=TARGETS[target] if target else None)

    def plan(capture: Capture) -> tuple[Gpu | None, Plan]:
        gpu = request.pretend or (Gpu.of(capture.device) if capture.device.type == "cuda" else None)
        return gpu, Plan(capture, request.batch, gpu or (0, 0, 0))

    with torch.no_grad():
        return request, obstacle(request) or capture_and_plan(request, plan)


def explain(model: Callable[..., Any], *inputs: Any, target: str | None = None) -> Report:
    """Plans and compiles a call of `model`, without gradients, and reports on it. Nothing runs.

    Args:
        model: A module or function, or what `fuse` made of one (whose `rng` then applies).
        *inputs: The call's arguments.
        target: "sm_80", "sm_90", "sm_100" or "sm_120" to plan for that GPU, which need not be
            present; by default, the device of the tensors.
    """
    fuser = fuser_of(model)
    model, rng = (fuser.target, fuser.rng) if fuser else (model, "torch")
    check_options(model, rng)
    outcome = inspected(model, inputs, rng, target)[1]
    if isinstance(outcome, Refusal):
        return Report(target or "no target", [], [outcome.fallback])
    capture, (gpu, planned) = outcome
    fallbacks = [step.external.fallback for step in planned.externals.values()]
    return Report(
        f"sm_{gpu.architecture}" if gpu else "cpu", planned.kernels, fallbacks, capture.text
    )
