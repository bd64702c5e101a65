"""A candidate in its process, as the judge drives it."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusewright import _native
from fusewright.checking.distances import SLICE_ELEMENTS, Index, slices
from fusewright.core.task_files import FUNCTIONAL_ARGUMENTS, TaskError
from fusewright.judge.entries import Candidate, Options, TaskFile, digest
from fusewright.judge.parameters import Held
from fusewright.judge.worker import shared_buffer
from fusewright.judge.worker.building import Recipe
from fusewright.judge.worker.confinement import Cell
from fusewright.judge.worker.sandbox import CandidateError, Sandbox

MOST_BUILDS = 512
_RECENT_SECONDS = 3600
_PINGS = 9


@dataclass(frozen=True)
class Remote:
    """An output in the candidate's process. A slice of it holds until the next is read."""

    session: Session
    number: int
    dtype: torch.dtype
    shape: torch.Size
    device: torch.device
    rows: slice | None = None

    def __getitem__(self, index: Index) -> torch.Tensor:
        self.session.shared_buffer.wait()
        self.session.ask("fetch", self.number, self.rows, index)
        shape = torch.empty(self.shape, device="meta")[index].shape if index else self.shape
        return self.session.shared_buffer.viewed(self.dtype, shape).to(self.device)

    def sample(self) -> torch.Tensor:
        """A copy of its first slice."""
        return self[next(slices(self.shape, SLICE_ELEMENTS[self.session.device.type]))].clone()

    def narrowed(self, rows: slice) -> Remote:
        count = len(range(self.shape[0])[rows])
        return dataclasses.replace(self, shape=torch.Size([count, *self.shape[1:]]), rows=rows)


class Shown:
    """An output that is no tensor, by its repr."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __eq__(self, other: object) -> bool:
        return repr(other) == self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text[:80]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="fusewright-")


def cache_folder(name: str) -> Path:
    try:
        return Path(_native.locate("cache"), name)
    except RuntimeError:
        return Path(_scratch().name, name)


def _remove_old_builds(builds: Path) -> None:
    """A recent one may be in use by another process, however many there are."""
    with contextlib.suppress(OSError):
        dated = sorted((folder.stat().st_mtime, folder) for folder in builds.iterdir())
        for used, folder in dated[:-MOST_BUILDS]:
            if time.time() - used > _RECENT_SECONDS:
                shutil.rmtree(folder)


def _make_room(device: torch.device) -> None:
    """What the judge's allocator keeps idle is lost to other processes. Returning it takes time."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if idle > torch.cuda.mem_get_info(device)[0]:
            torch.cuda.empty_cache()


def _cell(folder: Path, task: TaskFile, options: Options) -> Cell:
    task_files = [task.path, task.path.with_name(FUNCTIONAL_ARGUMENTS)]
    hidden = [cache_folder(""), *([options.database] if options.database else [])]
    paths = ([str(path.absolute()) for path in each] for each in (task_files, hidden))
    return Cell(str(folder), next(paths), next(paths), os.path.expanduser("~"))


class Session(contextlib.AbstractContextManager["Session"]):
    def __init__(
        self,
        task: TaskFile,
        candidate: Candidate,
        device: torch.device,
        options: Options,
        *,
        for_profiler: bool = False,
    ) -> None:
        # Unchanged code finds its build again. The judge touches nothing in the candidate's own
        # folder, where any name may be a link to one of the user's files.
        self._build = cache_folder("candidates") / digest(
            candidate.digest, task.digest, torch.__version__
        )
        own = self._build / "home"
        own.mkdir(parents=True, exist_ok=True)
        os.utime(self._build)
        _remove_old_builds(self._build.parent)
        self.device, self._cell = device, _cell(own, task, options) if options.sandbox else None
        file, threads = own / candidate.file_name, torch.get_num_threads()
        self._recipe = Recipe(task, candidate.kind, candidate.code, file, device, threads)
        self._memory = shared_buffer.shared_file(device)
        cell = self._cell and self._cell._replace(for_profiler=for_profiler)
        self.sandbox = Sandbox(own, self._memory, options, cell)
        self.ask = self.sandbox.ask
        self._shared_buffer: shared_buffer.SharedBuffer | None = None
        # What a request takes by itself, measured before the candidate can have a say.
        self.latency = sorted(self._ping() for _ in range(_PINGS))[_PINGS // 2]

    def _ping(self) -> float:
        self.ask("ping")
        return self.sandbox.last_seconds

    def __exit__(self, *_: object) -> None:
        self.sandbox.close()
        if self._shared_buffer:
            self._shared_buffer.close()
        os.close(self._memory)

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with (self._build / "building").open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            yield

    def compile(self) -> None:
        try:
            self.ask("open_task", self._recipe)
        except CandidateError as error:
            raise TaskError(f"the task fails to load: {error}") from None
        with self._building():
            self.ask("compile")

    def profile_with_nsight(self) -> str:
        """In a session for the profiler, which runs none of the candidate's code itself."""
        with self._building():
            return str(self.ask("nsight", self._recipe, self._cell))

    def construct(
        self, perturbed: dict[str, int] | None = None, arguments: dict[int, float] | None = None
    ) -> list[Held]:
        """Makes the model anew, and lists its tensors as they start. `arguments` replace some of
        the constructor's, by their places."""
        with self._building():
            listed = self.ask("construct", perturbed or {}, arguments or {})
        with _checked():
            return [Held(str(a), bool(b), str(c), int(d)) for a, b, c, d in listed]

    @property
    def shared_buffer(self) -> shared_buffer.SharedBuffer:
        if self._shared_buffer is None:
            self._shared_buffer = shared_buffer.SharedBuffer(self.device, self._memory)
            handle = self._shared_buffer.offer()
            if self.ask("open_window", handle) and handle:
                self._shared_buffer.accept()
        return self._shared_buffer

    def give(self, sets: list[list[Any]]) -> None:
        """Copies over the inputs of one or more calls."""
        shared, (trees, storages) = self.shared_buffer, shared_buffer.packed(sets)
        sizes = [storage.numel() for storage in storages]
        _make_room(self.device)
        self.ask("allocate", trees, sizes)
        for pieces in shared.loads(sizes):
            for number, start, place, count in pieces:
                shared.bytes[place : place + count] = storages[number][start : start + count]
            shared.wait()
            self.ask("fill", pieces)

    def _output(self, number: int, form: Any) -> Remote | Shown:
        if isinstance(form, str):
            return Shown(form)
        dtype, shape, device = form
        return Remote(self, number, vars(torch)[dtype], torch.Size(shape), torch.device(device))

    def outputs(self) -> list[Any]:
        """Those of the latest call that was kept."""
        forms = self.ask("forms")
        with _checked():
            return [self._output(number, form) for number, form in enumerate(forms)]

    def seconds(self, request: str) -> list[float]:
        answer = self.ask(request)
        with _checked():
            times = [float(time) for time in (answer if isinstance(answer, list) else [answer])]
            if not all(0 <= time < float("inf") for time in times):
                raise ValueError
        return times


@contextlib.contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, KeyError, RuntimeError):
        raise CandidateError("it tampered with its replies to the judge") from None
