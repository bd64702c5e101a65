"""A call that the model's code is about to make."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from fusewright import _native


class PendingCall:
    __slots__ = ("_added", "_slot", "args", "frame", "function", "kwargs")

    def __init__(
        self, frame: FrameType, slot: int | None, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """`slot` holds the callee. It is None where the interpreter calls a special method."""
        self.frame, self._slot, self._added = frame, slot, 0
        self.function, self.args, self.kwargs = function, tuple(args), kwargs

    def unbind(self, function: Any, receiver: Any) -> None:
        """Takes the callee as a function whose first argument is the receiver."""
        self.function, self.args = function, (receiver, *self.args)
        self._added += 1

    def redirect(self, function: Callable[..., Any]) -> None:
        """Has another function run with `args` and `kwargs`."""
        assert self._slot is not None
        callee = functools.partial(function, *self.args[: self._added])
        _native.set_slot(self.frame, self._slot, callee)

    def answer(self, result: Any) -> None:
        self.redirect(lambda *_args, **_kwargs: result)
