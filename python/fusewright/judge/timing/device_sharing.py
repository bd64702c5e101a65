"""Lets the ranks of a sweep share a device. They check side by side, as far as its memory goes, and
each times alone. The locks are files, so a rank that dies holds none."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.core.task_files import SEED
from fusewright.core.trees import tensors_in
from fusewright.judge.entries import TaskFile

_PARTS = 32
_POLL_SECONDS = 0.05
# The judge and its processes hold a context each, and copies in both precisions.
_FIXED_BYTES, _COPIES_OF_GIVEN, _COPIES_OF_LARGEST = 4 << 30, 6, 10


class _Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.bytes = max([self.bytes, *(tensor.nbytes for tensor in tensors_in(result))])
        return result


def bytes_to_judge(task: TaskFile) -> float:
    """A generous guess, from a run with no data. Infinite for a task that cannot run so."""
    if task.workloads:
        return max(map(bytes_to_judge, task.each_workload()))
    try:
        definition = task.definition()
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            model = definition.model_on_the_host()
            inputs = definition.inputs(torch.device("cpu"), SEED)
            with _Largest() as largest:
                model(*inputs)
    except Exception:
        return math.inf
    given = sum(tensor.nbytes for tensor in tensors_in([inputs, list(model.parameters())]))
    return float(_FIXED_BYTES + _COPIES_OF_GIVEN * given + _COPIES_OF_LARGEST * largest.bytes)


class SharedDevice:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._using = contextlib.ExitStack()

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[None]:
        with (self._folder / name).open("w") as file:
            fcntl.flock(file, how)
            yield

    def _reserve(self, count: int, held: contextlib.ExitStack) -> None:
        with self._locked("reserving", fcntl.LOCK_EX):
            for part in itertools.cycle(range(_PARTS)):
                if not count:
                    return
                try:
                    held.enter_context(self._locked(f"part{part}", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    count -= 1
                except BlockingIOError:
                    time.sleep(_POLL_SECONDS if part == _PARTS - 1 else 0)

    def _join_the_others(self) -> None:
        """Those who wait to time go first, so that they all do so in one pause."""
        with self._locked("waiting", fcntl.LOCK_EX):
            self._using.enter_context(self._locked("device", fcntl.LOCK_SH))

    @contextlib.contextmanager
    def sharing(self, memory: float) -> Iterator[None]:
        """`memory` is the share of the device's that is needed."""
        with contextlib.ExitStack() as parts, self._using:
            self._reserve(math.ceil(_PARTS * min(memory, 1)), parts)
            self._join_the_others()
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Within `sharing`."""
        self._using.close()
        try:
            with self._locked("waiting", fcntl.LOCK_SH), self._locked("device", fcntl.LOCK_EX):
                yield
        finally:
            self._join_the_others()
