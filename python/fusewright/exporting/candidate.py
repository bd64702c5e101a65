"""Puts an exported candidate together: the task, ModelNew, the kernels and how to build them."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusewright import _native
from fusewright.capture.records import Refusal
from fusewright.core import task_files
from fusewright.core.targets import Gpu
from fusewright.exporting.forward import Forward, comment
from fusewright.report import inspected

_INTRODUCTION = """\
# Fusewright's kernels for {task}, on {target}. They are made for the task's shapes, in training
# mode, with the model's other attributes as they start. Parameters are read at each call.
#
# In order: the task; ModelNew; each kernel's generated part, which includes a skeleton and ends
# with its launcher; the skeletons' files; and the code that builds them.

"""
_ONE_ARCHITECTURE = "/* For one architecture. */"


class Exported(NamedTuple):
    source: str
    # ModelNew alone, for a reader with no room for the rest.
    outline: str
    kernel_count: int
    fallbacks: list[str]


def _carried(name: str) -> str:
    """A file of this package, less its docstring and its imports of the package."""
    text = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
    return re.sub(r"(?m)^from fusewright.*\n\n?", "", text.partition("\n")[2]).strip()


def _included(sources: Iterable[str], files: dict[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    waiting = list(sources)
    while waiting:
        for name in re.findall(r'#include "(.*)"', waiting.pop(0)):
            if name in files and name not in found:
                found[name] = files[name]
                waiting.append(files[name])
    return found


def _nvcc_flags(source: str, gpu: Gpu) -> list[str]:
    """Without contraction a value that is computed twice equals itself, as the kernels assume."""
    code = f"{gpu.architecture}{'a' * source.startswith(_ONE_ARCHITECTURE)}"
    return ["-O3", "--fmad=false", "-w", f"-gencode=arch=compute_{code},code=sm_{code}"]


def _class(lines: list[str]) -> str:
    body = textwrap.indent("\n".join(lines), " " * 8)
    return f"class ModelNew(Model):\n    def forward(self, *inputs):\n{body}"


def _kernels(forward: Forward, gpu: Gpu | None) -> list[str]:
    files, cc_flags = _native.ingredients()
    sources = [source for source, _ in forward.kernels]
    parts = [f"KERNEL{n} = r'''\n{source}'''" for n, source in enumerate(sources)]
    parts.append("HEADERS = {}")
    foreign = "cpu_*" if gpu else "*.cuh"
    own = {name: text for name, text in files if not Path(name).match(foreign)}
    for name, text in _included(sources, own).items():
        parts.append(f"HEADERS[{name!r}] = r'''\n{text}'''")
    parts += [_carried("carried"), _carried("carried_cuda" if gpu else "carried_cpu")]
    lines = ["from torch.utils._pytree import tree_leaves"] * ("tree_leaves(" in str(forward.lines))
    lines += [] if gpu else ["FLAGS = [", *(f"    {flags}," for flags in cc_flags), "]"]
    for number, (source, count) in enumerate(forward.kernels):
        flags = _nvcc_flags(source, gpu) if gpu else "FLAGS"
        lines.append(f"library = built(with_headers(KERNEL{number}, HEADERS), {flags})")
        lines.append(f"launch{number} = entry_of(library, {count})")
    return [*parts, "\n".join(lines)]


def _defined(source: str) -> set[str]:
    names = set()
    for node in ast.parse(source).body:
        targets = node.targets if isinstance(node, ast.Assign) else []
        names |= {n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)}
        names |= {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else set()
    return names


@torch.no_grad()
def export(
    path: Path,
    device: torch.device,
    settings: dict[str, Any],
    target: str | None = None,
    dtype: torch.dtype | None = None,
) -> Exported:
    task, own = (
        task_files.load(path, device, settings, dtype),
        task_files.source_with(path, settings),
    )
    request, outcome = inspected(
        task.model, tuple(task.inputs), {}, "torch", target, hosts_libraries=True
    )
    if isinstance(outcome, Refusal):
        gpu, fallbacks, count = None, [outcome.fallback], 0
    else:
        capture, (gpu, plan) = outcome
        fallbacks, count = [s.external.fallback for s in plan.externals.values()], len(plan.kernels)
    if count:
        forward = Forward(request, capture, plan, on_gpu=gpu is not None)
        parts = [_class(forward.lines), *_kernels(forward, gpu)]
    else:
        reasons = [comment(f"Left to PyTorch, {each.op}: {each.reason}") for each in fallbacks]
        parts = [_class([*reasons, "return super().forward(*inputs)"])]
    added = "\n\n\n".join(parts) + "\n"
    if clashes := _defined(own) & _defined(added) - {"ModelNew"}:
        raise task_files.TaskError(
            f"cannot export a task that defines {', '.join(sorted(clashes))}"
        )
    name = f"sm_{gpu.architecture}" if gpu else target or device.type
    introduction = _INTRODUCTION.format(task=comment(path.stem)[2:], target=name)
    source = f"{introduction}{own.rstrip()}\n\n\n{added}"
    return Exported(source, parts[0], count, [fallback.op for fallback in fallbacks])
