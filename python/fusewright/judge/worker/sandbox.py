"""The judge's end of a candidate's process. Requests go as pickles; replies come as JSON alone."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import pickle
import site
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from fusewright.judge import messages
from fusewright.judge.entries import Options
from fusewright.judge.worker.confinement import Cell

PASSED_ON = (
    *("PATH", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"),
    "PYTHONPYCACHEPREFIX",
    *("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CC", "CXX", "CUDAHOSTCXX", "MAX_JOBS"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("TORCH_CUDA_ARCH_LIST", "OMP_WAIT_POLICY", "FUSEWRIGHT_CC", "TORCHINDUCTOR_CACHE_DIR"),
)
_MOST_REPLY_BYTES = 64 << 20
# A process whose channel has closed is given this long to be seen to end.
_DYING_SECONDS = 5
_REPORT_SECONDS = 60
_starting = threading.Lock()


class CandidateError(Exception):
    """The candidate raised, crashed or passed a limit. Its process has ended."""


def _environment() -> dict[str, str]:
    kept = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    return kept | {
        # ninja is beside Python.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), kept.get("PATH", os.defpath)]),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "USER": str(os.getuid()),
        # Looking for a GPU in the usual way would leave CUDA unusable after a fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }


class _Launcher:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "fusewright.judge.worker.launcher",
                    str(theirs.fileno()),
                ],
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self.close)
        if not self.control.recv(16):
            raise RuntimeError("the process that starts candidates failed to start")

    def close(self) -> None:
        self.control.close()
        self.process.wait()


@functools.cache
def _launcher() -> _Launcher:
    return _Launcher()


def _launch(request: dict[str, Any], descriptors: list[int]) -> None:
    with _starting:
        if _launcher().process.poll() is not None:
            _launcher.cache_clear()
        socket.send_fds(_launcher().control, [json.dumps(request).encode()], descriptors)


class Sandbox:
    def __init__(self, folder: Path, memory: int, options: Options, cell: Cell | None) -> None:
        """`memory` is a file descriptor that the process shares."""
        self._folder, self._limit, self._seconds_left = folder, options.seconds, options.seconds
        most_bytes = options.memory_bytes or psutil.virtual_memory().total // 2
        (self._leash, leash), (self._channel, channel) = socket.socketpair(), socket.socketpair()
        with leash, channel:
            request = {"folder": str(folder), "memory_bytes": most_bytes, "cell": cell}
            _launch(request, [leash.fileno(), channel.fileno(), memory])
        self.is_alive, self.printed = True, ""
        # By the judge's own clock.
        self.last_seconds = 0.0

    def _exchange(self, request: bytes) -> Any:
        start, reply = time.perf_counter(), bytearray()
        self._channel.settimeout(max(self._seconds_left, 1e-3))
        self._channel.sendall(len(request).to_bytes(8) + request)
        while not reply.endswith(b"\n"):
            self._channel.settimeout(max(self._seconds_left + start - time.perf_counter(), 1e-3))
            if not (data := self._channel.recv(1 << 16)):
                raise ConnectionError
            reply += data
            if len(reply) > _MOST_REPLY_BYTES:
                raise ValueError
        self.last_seconds = time.perf_counter() - start
        self._seconds_left -= self.last_seconds
        if self._seconds_left < 0:
            raise TimeoutError
        return json.loads(reply)

    def ask(self, name: str, *arguments: Any) -> Any:
        """Calls a method of worker.Worker."""
        request, patience = pickle.dumps((name, arguments)), 0
        try:
            succeeded, answer = self._exchange(request)
            if succeeded:
                return answer
            cause = str(answer)
        except TimeoutError:
            cause = f"it ran over the limit of {self._limit:g} s"
        except OSError:
            cause, patience = "", _DYING_SECONDS
        except (ValueError, TypeError, RecursionError):
            cause = "it wrote to the judge's channel"
        reason, output = self.close(patience)
        text = messages.useful_lines(cause or reason or "it left the judge's channel", output)
        raise CandidateError(text.replace(f"{self._folder}/", ""))

    def close(self, patience: float = 0) -> tuple[str | None, str]:
        """Ends the process. Returns why it had ended, if it had, and what it printed."""
        if not self.is_alive:
            return None, ""
        self.is_alive = False
        with self._channel, self._leash, contextlib.suppress(OSError, ValueError):
            if patience:
                self._leash.settimeout(patience)
                with contextlib.suppress(TimeoutError):
                    self._leash.recv(1, socket.MSG_PEEK)
            self._leash.shutdown(socket.SHUT_WR)
            self._leash.settimeout(_REPORT_SECONDS)
            reason, output = json.loads(b"".join(iter(lambda: self._leash.recv(1 << 16), b"")))
            self.printed = output
            return reason, output
        return None, ""
