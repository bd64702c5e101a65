"""The `fusewright` command."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusewright import __version__
from fusewright.cli import agent_commands as agents
from fusewright.cli import doctor, run
from fusewright.cli import judge_commands as judging
from fusewright.core import task_files
from fusewright.core.errors import FusionError
from fusewright.core.files import check_writable, write_whole
from fusewright.core.targets import TARGETS
from fusewright.core.task_files import TaskError
from fusewright.exporting import candidate as candidates
from fusewright.exporting.saved_plans import export
from fusewright.judge.store.database import StoreError
from fusewright.report import explain


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (SyntaxError, ValueError):
        message = f"{text!r} is not NAME=VALUE with a Python literal, as in batch=16"
        raise argparse.ArgumentTypeError(message) from None


def _axis(text: str) -> tuple[str, int, str]:
    if not (parts := re.fullmatch(r"(.+):(-?\d+)=(.+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not INPUT:AXIS=NAME, as in ids:1=length")
    return parts[1], int(parts[2]), parts[3]


def _device(text: str) -> torch.device:
    kind, _, number = text.partition(":")
    if kind not in ("cpu", "cuda") or not (number.isdecimal() or text == kind):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N")
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no {text}; `fusewright doctor` says more")
    return torch.device(text)


def _add_export(commands: Any, common: argparse.ArgumentParser) -> None:
    write = commands.add_parser("export", parents=[common], help="write out a task's kernels")
    write.add_argument("tasks", nargs=1, type=Path, metavar="TASK.py")
    forms = write.add_mutually_exclusive_group(required=True)
    forms.add_argument("-o", "--output", type=Path, metavar="MODEL.fw", help="a saved plan, for C")
    forms.add_argument("--candidate", type=Path, metavar="OUT.py", help="a module with ModelNew")
    write.add_argument(
        "--target",
        choices=["cpu", *TARGETS],
        action="append",
        help="compile for this, present or not; a saved plan takes several",
    )
    write.add_argument(
        "--batch",
        type=judging.positive(int),
        action="append",
        default=[],
        help="compile a saved plan for this batch size too",
    )
    write.add_argument(
        "--axis",
        type=_axis,
        action="append",
        default=[],
        metavar="INPUT:AXIS=NAME",
        help="give a saved plan a run-time size, as in ids:1=length",
    )
    write.add_argument(
        "--size",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="compile a saved plan for this value of a run-time size too",
    )
    write.set_defaults(act=_export)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fusewright", description="Fuses PyTorch models.")
    parser.add_argument("--version", action="version", version=f"fusewright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--device", type=_device, help="cpu or cuda (default: cuda if present)")
    common.add_argument(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change a module-level size of the task",
    )
    run = commands.add_parser("run", parents=[common], help="fuse, check and time tasks")
    run.add_argument(
        "tasks",
        nargs="*",
        type=Path,
        metavar="TASK.py",
        help="files in KernelBench's format (default: the founding tasks)",
    )
    run.add_argument("--compile", action="store_true", help="time torch.compile too")
    run.add_argument("--json", action="store_true", help="print one JSON object a task")
    run.set_defaults(act=_run)
    show = commands.add_parser("explain", parents=[common], help="show what a task fuses into")
    show.add_argument("tasks", nargs=1, type=Path, metavar="TASK.py")
    show.add_argument("--target", choices=TARGETS, help="plan for this GPU, present or not")
    show.add_argument("--source", action="store_true", help="print each kernel's generated source")
    show.set_defaults(act=_explain)
    _add_export(commands, common)
    judging.add_commands(commands, common)
    agents.add_commands(commands, common)
    check = commands.add_parser("doctor", help="check the installation")
    check.set_defaults(act=lambda _: 0 if doctor.diagnose() else 1)
    return parser


def _tasks(options: argparse.Namespace, device: torch.device) -> list[tuple[Path, dict[str, Any]]]:
    """Each task with the settings that it has names for."""
    defaults: list[tuple[Path, dict[str, Any]]] = [(path, {}) for path in options.tasks] or [
        (path, sizes if device.type == "cpu" else {})
        for path, sizes in task_files.founding_tasks().items()
    ]
    names = {path: task_files.setting_names(path) for path, _ in defaults}
    task_files.check_settings(dict(options.set), [n for listed in names.values() for n in listed])
    return [
        (path, sizes | {name: value for name, value in options.set if name in names[path]})
        for path, sizes in defaults
    ]


def _run(options: argparse.Namespace) -> int:
    device = options.device
    tasks, outcomes = _tasks(options, device), []
    for number, (path, settings) in enumerate(tasks, 1):
        # What a task prints must not land among the results.
        with contextlib.redirect_stdout(sys.stderr):
            label = f"[{number}/{len(tasks)}]"
            outcome = run.run_task(path, device, settings, compare=options.compile, label=label)
        outcomes.append(outcome)
        if options.json:
            print(json.dumps(outcome.as_json(), default=repr), flush=True)
    if not options.json:
        print(run.summary(outcomes, compare=options.compile))
    return 0 if all(outcome.correct for outcome in outcomes) else 1


def _explain(options: argparse.Namespace) -> int:
    [(path, settings)] = _tasks(options, options.device)
    task = task_files.load(path, options.device, settings)
    report = explain(task.model, *task.inputs, target=options.target)
    print(report)
    for kernel in report.kernels if options.source else ():
        print(f"\n/* {kernel.name} */\n{kernel.source}")
    return 0


def _save(task: task_files.Task, options: argparse.Namespace) -> None:
    axes, sizes = dict[str, dict[int, str]](), {"batch": options.batch}
    for port, axis, name in options.axis:
        axes.setdefault(port, {})[axis] = name
    for name, value in options.size:
        sizes.setdefault(name, []).append(value)
    try:
        export(
            task.model, task.inputs, options.output, targets=options.target, axes=axes, sizes=sizes
        )
    except ValueError as error:
        raise TaskError(error) from None


def _export(options: argparse.Namespace) -> int:
    [(path, settings)] = _tasks(options, options.device)
    check_writable(options.output or options.candidate, path)
    if options.output:
        _save(task_files.load(path, options.device, settings), options)
        print(f"Wrote {options.output}: {options.output.stat().st_size:,} bytes.")
        return 0
    target, *others = options.target or [None]
    if others or options.batch or options.axis or options.size:
        raise TaskError("a candidate is for one target, and for the task's own sizes")
    device, target = (torch.device("cpu"), None) if target == "cpu" else (options.device, target)
    exported = candidates.export(path, device, settings, target)
    write_whole(options.candidate, exported.source)
    left = ", ".join(exported.fallbacks) or "nothing"
    print(f"Wrote {options.candidate}. Kernels: {exported.kernel_count}. Left to PyTorch: {left}.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if "device" in options and options.device is None:
        options.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return int(options.act(options))
    except (TaskError, StoreError, FusionError, OSError) as error:
        print(f"fusewright: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
