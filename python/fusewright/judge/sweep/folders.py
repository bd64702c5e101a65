"""Finds the tasks in a folder, and the candidates in a KernelBench run folder."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.core import task_files
from fusewright.core.task_files import TaskError
from fusewright.judge.entries import OURS, Candidate, Origin, TaskFile

_SAMPLE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")
_PLACES = ("KernelBench/level*/*.py", "level*/*.py", "*.py", "*/func_forward.py")


class Job(NamedTuple):
    task: TaskFile
    candidate: Candidate


def _is_task(path: Path) -> bool:
    return path.is_file() and b"get_inputs" in path.read_bytes() and not _SAMPLE.match(path.name)


def _takes(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        names = task_files.setting_names(path) if settings else []
    except TaskError:  # Judging it will say so.
        names = []
    return {name: value for name, value in settings.items() if name in names}


def tasks_in(folder: Path, settings: dict[str, Any], dtype: str | None = None) -> list[TaskFile]:
    """A KernelBench checkout, its folder of levels, or any folder of task files."""
    if not folder.is_dir():
        raise TaskError(f"{folder} is not a folder")
    found = ([*filter(_is_task, sorted(folder.glob(place)))] for place in _PLACES)
    paths = next(filter(None, found), None)
    if not paths:
        raise TaskError(f"{folder} holds no task: no .py file there defines get_inputs")
    tasks = [TaskFile.read(path, _takes(path, settings), dtype) for path in paths]
    if unused := settings.keys() - {name for task in tasks for name in task.settings}:
        raise TaskError(f"no task has a module-level {', '.join(sorted(unused))}")
    return sorted(tasks, key=lambda task: (task.level or 0, task.problem_id or math.inf))


def jobs_in(
    folder: Path,
    tasks_folder: Path | None,
    settings: dict[str, Any],
    dtype: str | None,
    origin: Origin,
    is_wanted: Callable[[int | None, int | None], bool],
) -> tuple[list[Job], list[TaskFile]]:
    """What to judge, and all the problems that count, attempted or not."""
    names = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    samples = sorted(
        (int(found[1]), int(found[2]), int(found[3]), name)
        for name in names
        if (found := _SAMPLE.fullmatch(name))
    )
    if samples and tasks_folder is None:
        raise TaskError(f"{folder} is a run folder: give its tasks with --tasks CHECKOUT")
    if tasks_folder is not None and not samples:
        raise TaskError(f"{folder} holds no file named level_L_problem_P_sample_S_kernel.py")
    tasks = tasks_in(tasks_folder or folder, settings, dtype)
    tasks = [task for task in tasks if is_wanted(task.level, task.problem_id)]
    if not samples:
        return [Job(task, Candidate.read(OURS, origin)) for task in tasks], tasks
    problems, jobs = {(task.level, task.problem_id): task for task in tasks}, []
    for level, problem, sample, name in samples:
        if not is_wanted(level, problem):
            continue
        if (level, problem) not in problems:
            raise TaskError(f"{tasks_folder} has no problem {problem} of level {level}, for {name}")
        own = dataclasses.replace(origin, sample_id=sample)
        jobs.append(Job(problems[level, problem], Candidate.read(str(folder / name), own)))
    levels = {job.task.level for job in jobs}
    return jobs, [task for task in tasks if task.level in levels]
