"""The tools. Each method's docstring is what a model reads of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec

import torch

from fusewright.checking.promise import EAGER_FACTOR, EPSILONS
from fusewright.core.task_files import TaskError
from fusewright.exporting.candidate import export
from fusewright.judge import hardware, reports
from fusewright.judge.entries import DTYPES, MOST_SOURCE_BYTES, Candidate, Origin, TaskFile
from fusewright.judge.judging import Judge, Stage
from fusewright.judge.messages import printable
from fusewright.judge.results import Result
from fusewright.judge.store import ranking
from fusewright.judge.store.database import StoreError

# Checks that record nothing use the same inputs each time, so that a failure can be worked on.
PRACTICE_SEED = 0
_MOST_SHOWN = 10
_MOST_PROFILE_CHARACTERS = 6000
_REPLIED = ("status", "compiled", "correctness", "precision", "failing_input", "mismatch")
_REPLIED_IF_TIMED = (
    "id",
    "runtime",
    "eager_runtime",
    "compile_runtime",
    "speedup",
    "compile_speedup",
    "compile_graph_speedup",
    "unreliable",
)

Reply = dict[str, Any]
Arguments = ParamSpec("Arguments")


class RefusedError(Exception):
    """A request that cannot be taken."""


def _tool(method: Callable[Arguments, Reply]) -> Callable[Arguments, Reply]:
    """One runs at a time, since each may be timing. A refusal is a reply like any other."""

    @functools.wraps(method)
    def tool(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Reply:
        with _turn, contextlib.redirect_stdout(sys.stderr):
            try:
                reply = method(*args, **kwargs)
            except (RefusedError, TaskError, StoreError) as error:
                reply = {"ok": False, "summary": str(error)}
            except Exception as error:
                reply = {"ok": False, "summary": f"the task or the judge failed: {error!r}"[:2000]}
        return (
            {"ok": True, "tool": method.__name__} | reply | {"summary": printable(reply["summary"])}
        )

    return tool


_turn = threading.Lock()


def problem_name(task: TaskFile) -> str:
    return task.name if task.level is None else f"level{task.level}/{task.name}"


def _accuracy(precision: str) -> str:
    operands = {
        "full": "Operands may not be rounded to TF32 or to half precision.",
        "tf32": "Matrix products and convolutions may round their operands to TF32.",
        "half": "Values may be rounded to half precision.",
    }
    return (
        f"The error's norm against float64 may be {EAGER_FACTOR} times eager's or {EPSILONS} "
        f"epsilons of the dtype, plus what any order of float32 summation gives. "
    ) + operands[precision]


def _reply(result: Result, *, ok: bool, headline: str | None = None) -> Reply:
    fields = result.as_json()
    summary = "\n".join([headline or reports.headline(result), *reports.details(result)])
    names = _REPLIED + _REPLIED_IF_TIMED * (result.runtime > 0)
    return {"ok": ok, "summary": summary, **{name: fields[name] for name in names}}


class Workbench:
    def __init__(self, judge: Judge, tasks: list[TaskFile], origin: Origin) -> None:
        self.judge, self.origin = judge, origin
        self._tasks = {problem_name(task): task for task in tasks}
        self._current = tasks[0] if len(tasks) == 1 else None
        self._builds: dict[tuple[str, str], Result] = {}
        # Called with each submission, before it is stored.
        self.on_submit: Callable[[Result], None] = lambda _: None

    def _task(self, name: str | None) -> TaskFile:
        """A name is only ever looked up among those found at the start, never used as a path."""
        if name is None:
            if self._current is None:
                raise RefusedError("name a problem, or call fetch_problem first")
            return self._current
        bare = name.removesuffix(".py")
        found = [task for key, task in self._tasks.items() if bare in (key, task.name)]
        if len(found) != 1:
            count = "more than one problem" if found else "no problem"
            raise RefusedError(f"the folder has {count} named {name[:80]!r}: see list_problems")
        return found[0]

    def _judged(self, code: str, problem: str | None, name: str, stage: Stage) -> Result:
        task, data = self._task(problem), code.encode(errors="replace")
        if len(data) > MOST_SOURCE_BYTES:
            raise RefusedError(f"kernel_code is over the limit of {MOST_SOURCE_BYTES:,} bytes")
        candidate = Candidate(name[:80], "python", data, self.origin)
        built = self._builds.get((task.digest, candidate.digest))
        if built and not built.compiled:
            return dataclasses.replace(
                self.judge.blank(task, candidate), status=built.status, message=built.message
            )
        if built and stage == Stage.COMPILE:
            return built
        seed = None if stage == Stage.TIMING else PRACTICE_SEED
        result = self.judge.judge(task, candidate, stage, seed)
        if result.compiled or result.status == "compile_error":
            self._builds[task.digest, candidate.digest] = dataclasses.replace(result, files={})
        return result

    @_tool
    def list_problems(self, level: int | None = None) -> Reply:
        """Lists the names of the problems, of one level or of all."""
        names = [name for name, task in self._tasks.items() if level in (None, task.level)]
        return {"summary": f"{len(names)} problems", "problems": names}

    @_tool
    def fetch_problem(self, problem: str) -> Reply:
        """Gives a problem's PyTorch source and the device's specifications, and makes it the
        problem that other tools take by default. Write a module that defines ModelNew, with the
        same constructor, parameters and forward arguments as its Model."""
        self._current = task = self._task(problem)
        sizes = f", with {task.settings} in place of its own sizes" if task.settings else ""
        sizes += f", cast to {task.dtype}" if task.dtype else ""
        return {
            "summary": f"{problem_name(task)} on {self.judge.hardware.name}{sizes}",
            "problem": problem_name(task),
            "source": task.source,
            "accuracy": _accuracy(self.judge.options.precision),
            "device": hardware.specifications(self.judge.device),
        }

    @_tool
    def compile_kernel(self, kernel_code: str, problem: str | None = None) -> Reply:
        """Imports kernel_code, a whole Python module that defines ModelNew, and so compiles it.
        Gives the compiler's errors."""
        result = self._judged(kernel_code, problem, "kernel", Stage.COMPILE)
        summary = (
            "it compiles" if result.compiled else f"{reports.status(result)}\n{result.message}"
        )
        return {"ok": result.compiled, "summary": summary, "compiled": result.compiled}

    @_tool
    def run_correctness(self, kernel_code: str, problem: str | None = None) -> Reply:
        """Checks a ModelNew module against float64: on the problem's inputs, on negated, scaled and
        offset ones, and with perturbed parameters. Gives the first input that fails. It times and
        records nothing."""
        result = self._judged(kernel_code, problem, "kernel", Stage.CORRECTNESS)
        return _reply(result, ok=result.correctness)

    @_tool
    def submit_kernel(
        self, kernel_code: str, problem: str | None = None, name: str = "kernel"
    ) -> Reply:
        """Checks a ModelNew module on unseen seeds, times it beside eager and torch.compile, and
        records it on the leaderboard under a short name. Runtimes are in milliseconds."""
        result = self._judged(kernel_code, problem, name, Stage.TIMING)
        self.on_submit(result)
        self.judge.store.add(result)
        reply = _reply(result, ok=result.correctness) | {"id": result.id}
        contest = self.contest(self._task(problem))
        for standing in contest.standings if contest else ():
            if standing.rank and standing.result.candidate_digest == result.candidate_digest:
                reply |= {
                    "rank": standing.rank,
                    "summary": f"rank {standing.rank}: {reply['summary']}",
                }
        return reply

    @_tool
    def profile_kernel(self, kernel_code: str, problem: str | None = None) -> Reply:
        """Checks a ModelNew module, and gives PyTorch's profile of one call, and Nsight Compute's
        where it is installed. It records nothing."""
        result = self._judged(kernel_code, problem, "kernel", Stage.PROFILE)
        return _reply(result, ok=result.correctness) | profiles(result.files)

    @_tool
    def fuse_problem(self, problem: str | None = None) -> Reply:
        """Gives the Fusewright compiler's kernels for a problem, as a ModelNew module in
        kernel_code: a starting point, and the one to beat."""
        task = self._task(problem)
        exported = export(
            task.path, self.judge.device, task.settings, dtype=DTYPES.get(task.dtype or "")
        )
        torch.cuda.empty_cache()
        left = ", ".join(exported.fallbacks) or "nothing"
        return {
            "summary": f"{exported.kernel_count} kernels; left to PyTorch: {left}",
            "kernel_code": exported.source,
        }

    def contest(self, task: TaskFile) -> ranking.Contest | None:
        judge = self.judge
        wanted = judge.hardware.name, judge.options.precision
        results = [
            r for r in judge.store.results(task.digest) if (r.hardware, r.admitted) == wanted
        ]
        return ranking.contests(results)[0] if results else None

    @_tool
    def leaderboard(self, problem: str | None = None) -> Reply:
        """Ranks the kernels submitted for a problem on this hardware."""
        contest = self.contest(self._task(problem))
        if contest is None:
            return {"summary": "nothing has been submitted for this problem", "kernels": []}
        fields = ("id", "candidate", "status", "runtime", "speedup", "compile_speedup")
        kernels = [
            {"rank": standing.rank, **{name: getattr(standing.result, name) for name in fields}}
            for standing in contest.standings[:_MOST_SHOWN]
        ]
        return {"summary": reports.ranking(contest, _MOST_SHOWN), "kernels": kernels}

    @property
    def tools(self) -> list[Callable[..., Reply]]:
        return [
            self.list_problems,
            self.fetch_problem,
            self.compile_kernel,
            self.run_correctness,
            self.submit_kernel,
            self.profile_kernel,
            self.fuse_problem,
            self.leaderboard,
        ]


def profiles(files: dict[str, str]) -> dict[str, str]:
    """Without the tables' padding and rules, which would cost a model many tokens."""
    found = {}
    for key, name in (("profile", "profile.txt"), ("nsight", "nsight.txt")):
        if name in files:
            lines = (re.sub(r"\s{2,}", " | ", line.strip()) for line in files[name].splitlines())
            kept = "\n".join(line for line in lines if line.strip("-| "))
            found[key] = printable(kept)[:_MOST_PROFILE_CHARACTERS]
    return found
