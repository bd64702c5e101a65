"""The processes of eager and torch.compile. They may start while a candidate is being checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent import futures

import torch

from fusewright.judge.entries import Candidate, Kind, Options, TaskFile
from fusewright.judge.worker.session import Session


class Peers:
    def __init__(self, task: TaskFile, device: torch.device, options: Options) -> None:
        self._task, self._device, self._options = task, device, options
        self._started: list[tuple[Kind, futures.Future[Session]]] = []

    def _start(self, kind: Kind, first_request: str | None = None) -> Session:
        with contextlib.ExitStack() as failed:
            session = Session(self._task, Candidate(kind, kind), self._device, self._options)
            failed.enter_context(session)
            session.compile()
            session.construct()
            if first_request:
                session.ask(first_request)
            failed.pop_all()
        return session

    def session(self, kind: Kind) -> Session:
        """One with its model made, for the caller to end."""
        for number, (own, started) in enumerate(self._started):
            if own == kind:
                del self._started[number]
                # One that failed may only have lacked memory beside the others.
                if started.exception() is None:
                    return started.result()
                break
        return self._start(kind)

    def wait(self) -> None:
        """Until none uses the device."""
        futures.wait([started for _, started in self._started])

    @contextlib.contextmanager
    def starting(self, kinds: list[Kind], *, is_small: bool) -> Iterator[None]:
        """torch.compile compiles at its first call, which only a small task has room for yet."""

        def start(kind: Kind) -> Session:
            otherwise = None if kind == "eager" else "load_compiler"
            return self._start(kind, "rehearse" if is_small else otherwise)

        threads = futures.ThreadPoolExecutor(max(len(kinds), 1))
        self._started = [(kind, threads.submit(start, kind)) for kind in kinds]
        try:
            yield
        finally:
            unused, self._started = self._started, []
            for _, started in unused:
                started.add_done_callback(_end)
            threads.shutdown(wait=False)


def _end(started: futures.Future[Session]) -> None:
    if started.exception() is None:
        started.result().__exit__()
