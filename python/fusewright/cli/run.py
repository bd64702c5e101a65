"""`fusewright run`: fuses, checks and times tasks."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fusewright.checking import promise, timing
from fusewright.core import tables, task_files
from fusewright.report import explain
from fusewright.wrappers import fuse


@dataclass
class Outcome:
    """One row of the table, and one line of --json."""

    task: str
    device: str
    settings: dict[str, Any]
    correct: bool = False
    problem: str | None = None
    kernels: int | None = None
    fallbacks: list[str] = field(default_factory=list)
    error: float | None = None
    eager_error: float | None = None
    set_aside: int = 0
    eager_us: float | None = None
    compile_us: float | None = None
    fused_us: float | None = None
    speedup: float | None = None

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _measure(
    outcome: Outcome,
    task: task_files.Task,
    device: torch.device,
    *,
    compare: bool,
    progress: Callable[[str], None],
) -> None:
    progress("compiling")
    report, fused = explain(task.model, *task.inputs), fuse(task.model)
    outcome.kernels = sum(kernel.launches for kernel in report.kernels)
    outcome.fallbacks = [fallback.op for fallback in report.fallbacks]
    progress("checking against float64")
    verdict = promise.check(task.model, fused, task.inputs)
    outcome.error, outcome.eager_error = verdict.error, verdict.eager_error
    outcome.set_aside, outcome.problem = verdict.set_aside, verdict.problem
    if verdict.problem:
        return
    models: dict[str, Callable[..., Any]] = {"eager": task.model, "fused": fused}
    if compare:
        torch.compiler.reset()
        models["compile"] = torch.compile(task.model)
    progress("timing, with torch.compile" if compare else "timing")
    runners = {name: functools.partial(model, *task.inputs) for name, model in models.items()}
    times = {name: time * 1e6 for name, time in timing.call_times(runners, device).items()}
    outcome.eager_us, outcome.fused_us = times["eager"], times["fused"]
    outcome.compile_us, outcome.speedup = times.get("compile"), times["eager"] / times["fused"]
    outcome.correct = True


@torch.no_grad()
def run_task(
    path: Path, device: torch.device, settings: dict[str, Any], *, compare: bool, label: str
) -> Outcome:
    def progress(stage: str) -> None:
        print(f"{label} {path.stem}: {stage}", file=sys.stderr, flush=True)

    outcome = Outcome(path.stem, device_name(device), settings)
    try:
        task = task_files.load(path, device, settings)
        _measure(outcome, task, device, compare=compare, progress=progress)
    except task_files.TaskError as error:
        outcome.problem = str(error)
    except Exception as error:
        outcome.problem = f"{type(error).__name__}: {error}"
    return outcome


def _row(outcome: Outcome, *, compare: bool) -> list[str]:
    whole = outcome.fallbacks == ["the whole model"]
    times = [outcome.eager_us, *([outcome.compile_us] if compare else []), outcome.fused_us]
    ran = outcome.kernels is not None
    return [
        outcome.task,
        outcome.device,
        str(outcome.kernels) if ran else "-",
        "all" if whole else str(len(outcome.fallbacks)) if ran else "-",
        "-" if outcome.error is None else f"{outcome.error:.1e}",
        *("-" if time is None else tables.duration(time / 1e6) for time in times),
        f"{outcome.speedup:.2f}x" if outcome.correct else "FAILED",
    ]


def summary(outcomes: list[Outcome], *, compare: bool) -> str:
    heading = ["task", "device", "kernels", "ops in PyTorch", "error", "eager"]
    heading += [*(["torch.compile"] if compare else []), "fused", "speedup"]
    lines = [tables.table([heading, *(_row(outcome, compare=compare) for outcome in outcomes)]), ""]
    lines.append("The error is relative to float64. Times are for one call; speedup is over eager.")
    for outcome in outcomes:
        if outcome.settings:
            sizes = ", ".join(f"{name}={value}" for name, value in outcome.settings.items())
            lines.append(f"{outcome.task} ran with {sizes}.")
        if outcome.set_aside:
            lines.append(f"{outcome.task}: {outcome.set_aside} elements near a tie were set aside.")
        if outcome.problem:
            lines.append(f"{outcome.task} FAILED: {outcome.problem}")
    return "\n".join(lines)
