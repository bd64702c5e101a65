"""Forks candidates' processes, so that none waits for PyTorch to load, and holds them to limits.

It starts with no secrets and never sees an answer. Each process has a keeper for its parent, which
ends it with all its descendants when it passes a limit or the judge lets go of the leash.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

from fusewright.judge.worker import confinement, server

MOST_OUTPUT_BYTES = 16 << 20
MOST_FILE_BYTES = 4 << 30
_KEPT_OUTPUT_BYTES = 64 << 10
_POLL_SECONDS = 0.25
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _forked(body: Callable[..., None], *arguments: Any) -> int:
    if pid := os.fork():
        return pid
    try:
        body(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _move_in(folder: str, cell: list[Any] | None) -> None:
    os.chdir(folder)
    # Triton has looked for a home already, when PyTorch imported it.
    os.environ.update(HOME=folder, TRITON_HOME=folder, TORCH_EXTENSIONS_DIR=f"{folder}/extensions")
    if cell:
        confinement.enter(confinement.Cell(*cell))
        os.makedirs("tmp", exist_ok=True)
        os.environ["TMPDIR"] = tempfile.tempdir = f"{folder}/tmp"
        # Inductor's pool of compilers needs semaphores, which are files in /dev/shm.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1")


def _work(
    request: dict[str, Any], leash: int, channel: int, memory: int, pipe: tuple[int, int]
) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    for number in (1, 2):
        os.dup2(pipe[1], number)
    for number in (leash, *pipe):
        os.close(number)
    _move_in(request["folder"], request["cell"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_FSIZE, (MOST_FILE_BYTES, MOST_FILE_BYTES))
    os.set_inheritable(channel, False)
    server.serve(socket.socket(fileno=channel), memory)


def _resident_bytes() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def _end_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.wait()


class _Output:
    """The start and the end of what a process prints."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self._start, self._end = pipe, b"", b""
        self.total, self.is_open = 0, True

    def read(self) -> None:
        data = os.read(self._pipe, 1 << 16)
        self.total, self.is_open = self.total + len(data), bool(data)
        room = _KEPT_OUTPUT_BYTES - len(self._start)
        self._start += data[:room]
        self._end = (self._end + data[room:])[-_KEPT_OUTPUT_BYTES:]

    def text(self) -> str:
        while self.is_open and select.select([self._pipe], [], [], 0)[0]:
            self.read()
        return (self._start + self._end).decode(errors="replace")


def _watch(pid: int, leash: int, pipe: int, output: _Output, most_bytes: int) -> str | None:
    """Returns why the process has ended or must end, or None if the judge is done with it."""
    measured, is_released = time.monotonic(), False
    while True:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            if code < 0:
                return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
            return f"it exited with status {code}"
        if is_released:
            return None
        watched = [leash, pipe] if output.is_open else [leash]
        ready = select.select(watched, [], [], _POLL_SECONDS if output.is_open else 0.01)[0]
        is_released = leash in ready
        if pipe in ready:
            output.read()
        if output.total > MOST_OUTPUT_BYTES:
            return f"it printed over the limit of {MOST_OUTPUT_BYTES >> 20} MiB"
        if time.monotonic() - measured >= _POLL_SECONDS:
            measured = time.monotonic()
            if _resident_bytes() > most_bytes:
                return f"it used over the limit of {most_bytes / 2**30:.3g} GiB of memory"


def _keep(control: socket.socket, request: dict[str, Any], descriptors: list[int]) -> None:
    control.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    leash, channel, memory = descriptors
    pipe = os.pipe()
    pid = _forked(_work, request, leash, channel, memory, pipe)
    for number in (channel, memory, pipe[1]):
        os.close(number)
    output = _Output(pipe[0])
    try:
        reason = _watch(pid, leash, pipe[0], output, request["memory_bytes"])
    finally:
        _end_descendants()
    with socket.socket(fileno=leash) as judge, contextlib.suppress(OSError):
        judge.sendall(json.dumps([reason, output.text()]).encode())


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    control.send(b"ready")
    while (received := socket.recv_fds(control, 1 << 16, 3))[0]:
        _forked(_keep, control, json.loads(received[0]), received[1])
        for number in received[1]:
            os.close(number)
    os._exit(0)


if __name__ == "__main__":
    main()
