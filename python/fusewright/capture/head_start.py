"""Compiles a deep model's first block while the others are still being captured.

Equal blocks have equal kernels, so the plan then finds them in the cache. A wrong guess costs only
time on another core.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable

from fusewright import _native
from fusewright.capture.records import Origin
from fusewright.core.sizes import Sizes
from fusewright.core.targets import Gpu, preload_nvrtc


class HeadStart:
    def __init__(self, preference: int) -> None:
        self.compiled_count = 0
        self._preference = preference
        # The first module to do each op, by the op, its shape and the path without its numbers.
        self._firsts: dict[Origin, str] = {}
        self._thread: threading.Thread | None = None

    def notice(
        self, origin: Origin, gpu: Gpu, graph_so_far: Callable[[], tuple[str, Sizes]]
    ) -> None:
        """Starts at the first op that repeats one of a sibling module."""
        if self._thread:
            return
        alike = origin._replace(module=re.sub(r"\d+", "*", origin.module), line="")
        if self._firsts.setdefault(alike, origin.module) != origin.module:
            preload_nvrtc()
            self._thread = threading.Thread(target=self._compile, args=(*graph_so_far(), gpu))
            self._thread.start()

    def _compile(self, graph: str, sizes: Sizes, gpu: Gpu) -> None:
        # The whole plan meets any error again, and reports it.
        with contextlib.suppress(RuntimeError, ValueError, MemoryError):
            *_, self.compiled_count = _native.compile(graph, -1, sizes, gpu, self._preference)

    def finish(self) -> None:
        if self._thread:
            self._thread.join()
