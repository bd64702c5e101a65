"""`fusewright judge`, `sweep` and `board`."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fusewright.checking.promise import PRECISIONS
from fusewright.core import task_files
from fusewright.core.task_files import TaskError
from fusewright.judge import reports, workloads
from fusewright.judge.entries import DTYPES, Candidate, Options, Origin, TaskFile, digest
from fusewright.judge.judging import Judge
from fusewright.judge.messages import printable
from fusewright.judge.results import Result
from fusewright.judge.site import writer
from fusewright.judge.store import ranking
from fusewright.judge.store.database import Store
from fusewright.judge.sweep import folders, scores, torchrun
from fusewright.judge.sweep.runner import sweep
from fusewright.judge.timing.device_sharing import SharedDevice
from fusewright.judge.worker.session import cache_folder


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1e9:
            raise ValueError
        return kind(text)

    number.__name__ = "positive number"
    return number


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError
    return float(text)


def _ranges(text: str) -> list[range]:
    found = [re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part) for part in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers, as in 1-10,23")
    return [range(int(part[1]), int(part[2] or part[1]) + 1) for part in found if part]


def _add_database(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--db", type=Path, default=Path("fusewright.db"), help="the results (default: %(default)s)"
    )


def add_judging(parser: argparse.ArgumentParser) -> None:
    """The options of every command that judges."""
    _add_database(parser)
    add = parser.add_argument
    add("--precision", choices=PRECISIONS, default="full", help="the lowest class to admit")
    add("--dtype", choices=DTYPES, help="cast the models and their floating inputs")
    add("--no-sandbox", action="store_true", help="run candidates unconfined, with all your rights")
    add("--backward", action="store_true", help="check gradients too")
    add("--profile", action="store_true", help="keep the profiles")
    add("--no-compile", action="store_true", help="do not time torch.compile")
    add("--compile-tf32", action="store_true", help="also time it with TF32 matmuls allowed")
    add("--remeasure", action="store_true", help="replace the cached baselines")
    add(
        "--timeout",
        type=positive(float),
        default=Options.seconds,
        metavar="SECONDS",
        help="a candidate's limit, compiling included (default: %(default)s)",
    )
    add(
        "--memory",
        type=positive(float),
        metavar="GIB",
        help="a candidate's limit on the host (default: half of it)",
    )
    add("--author", help="recorded with each result")


def add_task(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", type=Path, metavar="TASK.py")
    parser.add_argument("--workloads", type=Path, metavar="FILE", help="a JSON list of settings")


def _add_given(parser: argparse.ArgumentParser) -> None:
    add_judging(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print one JSON object a candidate")
    add("--seed", type=int, help="repeat a result's inputs (default: new ones)")
    add("--model", help="the language model that wrote the candidates")
    add("--temperature", type=temperature, help="that model's")
    add("--parent", metavar="RESULT", help="the result that they were made from")


def add_commands(commands: Any, common: argparse.ArgumentParser) -> None:
    judge = commands.add_parser("judge", parents=[common], help="check and time kernels")
    add_task(judge)
    judge.add_argument(
        "candidates",
        nargs="+",
        metavar="CANDIDATE",
        help="a .py file with ModelNew, a pybind .cu file, or the word fusewright",
    )
    _add_given(judge)
    judge.set_defaults(act=_judge)

    many = commands.add_parser("sweep", parents=[common], help="judge a folder")
    many.add_argument("folder", type=Path, help="tasks for Fusewright, or a KernelBench run")
    many.add_argument("--tasks", type=Path, metavar="CHECKOUT", help="a run's tasks")
    many.add_argument("--levels", type=_ranges, metavar="1,2", help="only these")
    many.add_argument("--problems", type=_ranges, metavar="1-10,23", help="only these")
    many.add_argument("--jobs", type=positive(int), help="compilers at once (default: the cores)")
    many.add_argument("--output", type=Path, metavar="DIR", help="where eval_results.json goes")
    _add_given(many)
    many.set_defaults(act=_sweep)

    board = commands.add_parser("board", help="rank the results")
    _add_database(board)
    board.add_argument("--html", type=Path, metavar="DIR", help="write a static site")
    board.set_defaults(act=_board)


def progress(stage: str) -> None:
    print(printable(stage), file=sys.stderr, flush=True)


def judge_from(
    options: argparse.Namespace, device: torch.device, tell: Callable[[str], None] | None = None
) -> Judge:
    chosen = Options(
        options.precision,
        options.backward,
        options.profile,
        not options.no_compile,
        options.remeasure,
        getattr(options, "seed", None),
        options.timeout,
        options.memory and int(options.memory * 2**30),
        options.compile_tf32,
        not options.no_sandbox,
    )
    return Judge(device, chosen, Store(options.db), tell or (lambda _: None))


def task_from(options: argparse.Namespace) -> TaskFile:
    sizes = options.workloads and workloads.read(options.workloads)
    task = TaskFile.read(options.task, dict(options.set), options.dtype, sizes)
    # This refuses a file that is not Python, even where nothing is set.
    task_files.setting_names(options.task)
    task.check_settings()
    return task


def _origin(options: argparse.Namespace) -> Origin:
    return Origin(options.author, options.model, options.temperature, options.parent)


def _print_json(result: Result) -> None:
    print(json.dumps(result.as_json()), flush=True)


def _judge(options: argparse.Namespace) -> int:
    task = task_from(options)
    candidates = [Candidate.read(name, _origin(options)) for name in options.candidates]
    label, all_correct = "", True
    judge = judge_from(options, options.device, lambda stage: progress(f"{label}: {stage}"))
    for number, candidate in enumerate(candidates, 1):
        label = f"[{number}/{len(candidates)}] {candidate.name}"
        result = judge.judge(task, candidate)
        all_correct &= result.correctness
        try:
            judge.store.add(result)
        finally:
            if options.json:
                _print_json(result)
            else:
                print(reports.described(result), flush=True)
    return 0 if all_correct else 1


def _sweep(options: argparse.Namespace) -> int:
    def is_wanted(level: int | None, problem: int | None) -> bool:
        pairs = ((options.levels, level), (options.problems, problem))
        return all(not ranges or any((n or -1) in each for each in ranges) for ranges, n in pairs)

    def tell(result: Result) -> None:
        if options.json:
            _print_json(result)
        else:
            why = f": {result.message.splitlines()[0]}" if result.message else ""
            line = f"{result.task}, {result.candidate}: {reports.headline(result)}{why}"
            print(printable(line), flush=True)

    jobs, problems = folders.jobs_in(
        options.folder, options.tasks, dict(options.set), options.dtype, _origin(options), is_wanted
    )
    if not jobs:
        raise TaskError(f"nothing in {options.folder} has those levels and problems")
    cores = len(os.sched_getaffinity(0)) // torchrun.local_count()
    judge = judge_from(options, torchrun.own_device(options.device))
    if torchrun.local_count() > 1:
        judge.shared_device = SharedDevice(cache_folder("devices") / digest(judge.hardware.card))
    with torchrun.joined() as group:
        results = sweep(judge, jobs, group, options.jobs or max(cores, 1), tell)
    if group.own == 0:
        print(scores.summary(results, problems), file=sys.stderr if options.json else sys.stdout)
        folder = options.output or (options.folder if options.tasks else Path())
        for path in scores.write_eval_results(results, folder):
            progress(f"Wrote {path}")
    return int(any(result.status == "not_judged" for result in results))


def _board(options: argparse.Namespace) -> int:
    store = Store(options.db, create=False)
    contests = ranking.contests(store.results())
    if options.html:
        print(f"Wrote {writer.write(store, contests, options.html)}")
    else:
        print("\n\n".join(map(reports.ranking, contests)) or f"{options.db} has no results")
    return 0
