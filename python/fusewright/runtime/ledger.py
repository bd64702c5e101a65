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
    # Each distinct product that a vendor's library does.
    library: list[Fallback]

    def __str__(self) -> str:
        head = f"captures: {self.captures}, kernels: {self.compiled} ({self.cached} from the cache)"
        lines = [f"  library  {call}" for call in self.library]
        return "\n".join([head, *lines, *(f"  PyTorch  {each}" for each in self.fallbacks)])


class Ledger:
    """Shared by all that serves one fused model: its call, its parts and its backward passes."""

    def __init__(self) -> None:
        self.captures = 0
        self.has_warned = False
        self._kernels: set[bytes] = set()
        self._built = 0
        self._fallbacks: dict[Fallback, None] = {}
        self._library: dict[Fallback, None] = {}

    def note_fallback(self, fallback: Fallback) -> None:
        if len(self._fallbacks) < _MOST_FALLBACKS:
            self._fallbacks[fallback] = None

    def note_built(self, count: int) -> None:
        self._built += count

    def note_plan(self, plan: Plan) -> None:
        self._kernels |= {hashlib.sha256(k.source.encode()).digest() for k in plan.kernels}
        self.note_built(plan.compiled_count)
        self._library |= dict.fromkeys(plan.library)
        for external in plan.untranslated:
            self.note_fallback(external.fallback)

    def stats(self) -> Stats:
        count = len(self._kernels)
        cached = max(count - self._built, 0)
        return Stats(self.captures, count, cached, list(self._fallbacks), list(self._library))
