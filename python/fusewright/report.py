"""`explain`: what would be fused, what would not, and why."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import textwrap
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from fusewright.capture.records import Capture, Fallback, Refusal, Segment
from fusewright.capture.session import Request
from fusewright.core.targets import TARGETS, Gpu
from fusewright.runtime import packed
from fusewright.runtime.fused import capture_and_plan, obstacle
from fusewright.runtime.plans import Kernel, Plan
from fusewright.wrappers import check_options, fuser_of

Item = TypeVar("Item")
Inspected = tuple[Capture, tuple[Gpu | None, Plan]] | Refusal

# A layer's number in the path to a module.
_NUMBER = re.compile(r"(?<=[.\[])\d+(?=$|[.\]])")
_MOST_MODULES = 3


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _times(count: int) -> str:
    return f" x{count}" if count > 1 else ""


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _listed(ops: list[str]) -> str:
    runs = [(op.removeprefix("aten."), len(list(run))) for op, run in itertools.groupby(ops)]
    return ", ".join(op + _times(count) for op, count in runs) or "a copy"


def _modules(kernels: list[Kernel]) -> str:
    """Paths that differ in their numbers alone are named once."""
    paths = dict.fromkeys(path for kernel in kernels for path in kernel.modules)
    groups = _grouped(paths, functools.partial(_NUMBER.sub, "*"))
    names = [_NUMBER.sub("*", same[0]) if len(same) > 1 else same[0] for same in groups]
    more = [f"{len(names) - _MOST_MODULES} more"] * (len(names) > _MOST_MODULES)
    return f" in {', '.join(names[:_MOST_MODULES] + more)}" if names else ""


def _kernel_lines(same: list[Kernel]) -> list[str]:
    kernel = same[0]
    launches = f" ({kernel.launches} launches)" if kernel.launches > 1 else ""
    head = f"{kernel.name}{_times(len(same))}{launches} {list(kernel.shape)}"
    text = f"{head}: {_listed(kernel.ops)}{_modules(same)}"
    return textwrap.wrap(text, 100, initial_indent="  kernel   ", subsequent_indent=" " * 13)


def _op_line(label: str, same: list[Fallback]) -> str:
    return f"  {label}  {dataclasses.replace(same[0], op=same[0].op + _times(len(same)))}"


@dataclass(frozen=True)
class Report:
    target: str
    kernels: list[Kernel]
    fallbacks: list[Fallback]
    # The products that a vendor's library does, and why no kernel does.
    library: list[Fallback]
    # The captured graph in its text form, to attach to a bug report.
    graph: str = field(default="", repr=False)
    # If it was asked for, and some output needs gradients.
    backward: Report | None = None

    def __str__(self) -> str:
        counts = _counted(len(self.kernels), "kernel"), _counted(len(self.fallbacks), "op")
        calls = f", {_counted(len(self.library), 'library call')}" if self.library else ""
        lines = [f"{self.target}: {counts[0]}{calls}, {counts[1]} left to PyTorch"]
        for same in _grouped(self.kernels, lambda kernel: (kernel.source, *kernel.ops)):
            lines += _kernel_lines(same)
        for label, ops in (("library", self.library), ("PyTorch", self.fallbacks)):
            lines += [_op_line(label, same) for same in _grouped(ops, lambda op: op)]
        return "\n".join(lines + [f"backward on {self.backward}"] * bool(self.backward))

    __repr__ = __str__


def _inspect(request: Request, *, hosts_libraries: bool = False) -> Inspected:
    """A plan that is compiled and not loaded."""

    def plan(capture: Capture) -> tuple[Gpu | None, Plan]:
        gpu = request.pretend or (Gpu.of(capture.device) if capture.device.type == "cuda" else None)
        return gpu, Plan(capture, capture.sizes, gpu or (0, 0, 0), hosts_libraries=hosts_libraries)

    return obstacle() or capture_and_plan(request, plan)


def inspected(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rng: str,
    target: str | None,
    *,
    with_gradients: bool = False,
    hosts_libraries: bool = False,
) -> tuple[Request, Inspected]:
    if target is not None and target not in TARGETS:
        raise ValueError(f"target is one of {', '.join(TARGETS)}, not {target!r}")
    request = Request(model, args, kwargs, rng, pretend=TARGETS[target] if target else None)
    with torch.set_grad_enabled(with_gradients):
        return request, _inspect(request, hosts_libraries=hosts_libraries)


def _report(outcomes: list[Inspected], target: str | None) -> Report:
    kernels, fallbacks, texts = list[Kernel](), list[Fallback](), list[str]()
    library = list[Fallback]()
    for outcome in outcomes:
        if isinstance(outcome, Refusal):
            fallbacks.append(outcome.fallback)
            continue
        capture, (gpu, plan) = outcome
        target = f"sm_{gpu.architecture}" if gpu else "cpu"
        kernels += plan.kernels
        fallbacks += [external.fallback for external in plan.untranslated]
        library += plan.library
        texts.append(capture.text)
    return Report(target or "no target", kernels, fallbacks, library, "".join(texts))


@torch.no_grad()
def _inspect_backward(forward: Request, segment: Segment) -> Inspected:
    """With a gradient for every output. The tensors are allocated, and never filled."""
    backward = functools.partial(segment.backward, (tuple(range(len(segment.outputs))),))
    given = tuple(blank.at(()) for blank in segment.saved_blanks + segment.output_blanks)
    return _inspect(Request(backward, given, {}, forward.rng, "backward", forward.pretend))


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    target: Any = None,
    backward: bool = False,
    **keywords: Any,
) -> Report:
    """Plans and compiles a call of `model`, and reports on it. Nothing runs.

    Args:
        model: A module or function, or what `fuse` made of one (whose `rng` then applies).
        *inputs: The call's arguments.
        target: "sm_80", "sm_90", "sm_100" or "sm_120" to plan for that GPU, which need not be
            present; by default, the device of the tensors. A tensor goes to the model.
        backward: Plan the call with gradients, and its backward pass too.
        **keywords: The call's keyword arguments.
    """
    fuser = fuser_of(model)
    model, rng = (fuser.target, fuser.options.rng) if fuser else (model, "torch")
    check_options(model, rng)
    if isinstance(target, torch.Tensor):
        keywords["target"], target = target, None
    if packed.takes_packed(model, inputs, keywords) and (
        given := packed.arguments_of_layers(model, inputs, keywords)
    ):
        model, inputs, keywords = packed.layers, given, {}
    request, outcome = inspected(model, inputs, keywords, rng, target, with_gradients=backward)
    report = _report([outcome], target)
    if isinstance(outcome, Refusal) or not (recorded := outcome[0].recorded):
        return report
    passes = [_inspect_backward(request, segment) for segment in reversed(recorded.segments)]
    return dataclasses.replace(report, backward=_report(passes, target))
