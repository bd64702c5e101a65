"""Runs real ops in the midst of a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def in_eager() -> Iterator[None]:
    with _disable_current_modes(), torch._C._DisableAutocast(), torch._C._DisablePythonDispatcher():
        yield
