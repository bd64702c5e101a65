"""What has happened to a fused model so far."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from fusewright.capture.records import Fallback
from fusewright.runtime.plans import Plan

# Reasons remembered. A model's ops and lines bound them, but for names of its state.
_MOST_FALLBACKS = 4096


@dataclass(frozen=True)
class Stats:
    # How often the model, or a part of it, was traced and made a plan.
    captures: int
    # The distinct kernels of its plans, forward and backward.
    compiled: int
    # How many of those were in the cache already.
    cached: int
    # Each distinct op, part or whole call that was left to PyTorch, with the reason.
    fallbacks: list[Fallback]

    def __str__(self) -> str:
        head = f"captures: {self.captures}, kernels: {self.compiled} ({self.cached} from the cache)"
        return "\n".join([head, *(f"  PyTorch  {fallback}" for fallback in self.fallbacks)])


class Ledger:
    """Shared by all that serves one fused model: its call, its parts and its backward passes."""

    def __init__(self) -> None:
        self.captures = 0
        self.has_warned = False
        self._kernels: set[bytes] = set()
        self._built = 0
        self._fallbacks: dict[Fallback, None] = {}

    def note_fallback(self, fallback: Fallback) -> None:
        if len(self._fallbacks) < _MOST_FALLBACKS:
            self._fallbacks[fallback] = None

    def note_built(self, count: int) -> None:
        self._built += count

    def note_plan(self, plan: Plan) -> None:
        self._kernels |= {hashlib.sha256(k.source.encode()).digest() for k in plan.kernels}
        self.note_built(plan.compiled_count)
        for step in plan.externals.values():
            self.note_fallback(step.external.fallback)

    def stats(self) -> Stats:
        count = len(self._kernels)
        return Stats(self.captures, count, max(count - self._built, 0), list(self._fallbacks))
