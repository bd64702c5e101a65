"""`fusewright.judge.evaluate`: the judge as a function, for a training loop."""

from __future__ import annotations

import functools
import os
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch

from fusewright.checking.promise import PRECISIONS
from fusewright.core.files import write_whole
from fusewright.core.task_files import TaskError
from fusewright.judge import workloads as workload_files
from fusewright.judge.entries import DTYPES, OURS, Candidate, Options, Origin, TaskFile, digest
from fusewright.judge.judging import Judge, Stage
from fusewright.judge.store.database import Store

Source = str | os.PathLike[str]

# One at a time, since each may be timing.
_turn = threading.Lock()


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fusewright-")


@functools.lru_cache(4)
def _judge(device: torch.device, options: Options, database: Path, _threads: int) -> Judge:
    return Judge(device, options, Store(database))


def _is_path(given: Source) -> bool:
    """Text from a language model is never taken for the name of a file, unless it is only that."""
    return not isinstance(given, str) or ("\n" not in given and given.endswith((".py", ".cu")))


def _task_path(task: Source) -> Path:
    if _is_path(task):
        return Path(task)
    path = Path(_scratch().name, digest(task), "task.py")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_whole(path, str(task))
    return path


def _candidate(candidate: Source, origin: Origin) -> Candidate:
    if candidate == OURS or _is_path(candidate):
        return Candidate.read(os.fspath(candidate), origin)
    return Candidate.of_text(str(candidate), origin)


def evaluate(
    task: Source,
    candidate: Source,
    *,
    device: str | torch.device | None = None,
    settings: dict[str, Any] | None = None,
    workloads: list[dict[str, Any]] | Source | None = None,
    dtype: str | torch.dtype | None = None,
    precision: str = "full",
    backward: bool = False,
    time: bool = True,
    compile: bool = True,
    seed: int | None = None,
    timeout: float = Options.seconds,
    memory: float | None = None,
    sandbox: bool = True,
    db: Source | None = None,
    author: str | None = None,
    model: str | None = None,
) -> dict[str, Any]:
    """Judges one candidate, and returns the fields of docs/results.md.

    Whatever the candidate does becomes a result. The caller's random streams are left as they were.

    Args:
        task: A path, or source text.
        candidate: A path, source text, or "fusewright".
        settings: New values for the task's module-level names.
        workloads: Several such settings, or a JSON file of them.
        time: With False the candidate is only checked.
        compile: With False torch.compile is not timed.
        memory: The candidate's limit on the host, in GiB.
        db: A database to add the result to, and to keep baselines in.

    The other options are those of `fusewright judge`.

    Raises:
        ValueError: A file or an option cannot be used, or the machine cannot confine candidates.
    """
    dtype_name = dtype and str(dtype).removeprefix("torch.")
    if precision not in PRECISIONS or dtype_name not in (None, *DTYPES) or not timeout > 0:
        raise ValueError(
            f"precision is one of {[*PRECISIONS]}, dtype of {[*DTYPES]}, and timeout positive"
        )
    where = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    options = Options(
        precision,
        backward,
        compile=compile,
        seconds=timeout,
        sandbox=sandbox,
        memory_bytes=int(memory * 2**30) if memory else None,
    )
    gpus = [where] if where.type == "cuda" else []
    try:
        if isinstance(workloads, str | os.PathLike):
            workloads = workload_files.read(Path(workloads))
        elif workloads is not None:
            workload_files.checked(workloads, "workloads")
        with (
            _turn,
            torch.random.fork_rng(gpus),
            torch.autocast(where.type, enabled=False),
            torch.inference_mode(False),
        ):
            file = TaskFile.read(_task_path(task), settings or {}, dtype_name or None, workloads)
            file.check_settings()
            database = Path(db or Path(_scratch().name, "baselines.db")).absolute()
            judge = _judge(where, options, database, torch.get_num_threads())
            stage, origin = Stage.TIMING if time else Stage.CORRECTNESS, Origin(author, model)
            result = judge.judge(file, _candidate(candidate, origin), stage, seed)
    except TaskError as error:
        raise ValueError(str(error)) from None
    if db:
        judge.store.add(result)
    return result.as_json()
