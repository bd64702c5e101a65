"""Stops a fused model from capturing again and again, before that costs more than it saves."""

from __future__ import annotations

# The captures that a fused model may make before any has paid for itself.
ALLOWANCE = 16
# A capture takes about as long as this many fused calls save.
CALLS_FOR_A_CAPTURE = 500


class Budget:
    """It counts calls and not seconds, so that a program takes the same path on every run."""

    def __init__(self, allowance: int) -> None:
        # binding/dispatcher.c counts each call that runs a plan.
        self.hits = bytearray(8)
        self._count, self._left = memoryview(self.hits).cast("q"), allowance

    def charge(self, *, may_recur: bool) -> None:
        """A capture for new Python state, or one that changes state, is seldom the last."""
        self._left -= 1 + may_recur

    def is_spent(self) -> bool:
        return self._left + self._count[0] // CALLS_FOR_A_CAPTURE <= 0
