"""Facts about Python state that a capture relied on. binding/guards.c checks them at each call.

Guards run in order. Each fetches a value from a constant or from an earlier guard's value, tests
it, and leaves it in a register. So an object is known by the path to it, not by its identity.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusewright import _native

# How to fetch the value: the owner itself, owner[key], owner.key, its __dict__, a function's cell
# at position `key`, a cell's contents, owner(), or key(owner).
OWNER, ITEM, ATTRIBUTE, NAMESPACE, CELL, CONTENTS, CALL, APPLY = range(8)

# How to test it:
# SAME      It is the expected object, or an equal value.
# ABSENT    There is none.
# TYPE      It has the expected type, and `number` items. No other guard with a type found it.
# KEYS      A dict has these keys, in order.
# LACKS     A dict has none of these keys.
# MEMBERS   A class has the expected member for each name in `key`.
# FUNCTION  A function has this code, these globals and these defaults.
# TENSOR    A tensor has this fingerprint, so another tensor of the same layout will do.
# ARGUMENT  It has the expected type, and is the tensor of that `number` among the arguments.
# ALIAS     It is what the register of that `number` holds.
SAME, ABSENT, TYPE, KEYS, LACKS, MEMBERS, FUNCTION, TENSOR, ARGUMENT, ALIAS = range(10)

CONSTANT_OWNER, ANY_LENGTH, NOT_EMPTY = -1, -1, -2
# Guard n fills the register FIRST_REGISTER + n.
ARGUMENTS, KEYWORDS, FIRST_REGISTER = range(3)

# A module's tables, which its attributes hide.
_UNSPOKEN = ("_modules", "_parameters", "_buffers")


class Guard(NamedTuple):
    fetch: int
    test: int
    owner: Any
    key: Any = None
    expected: Any = None
    # The register that holds the owner.
    source: int = CONSTANT_OWNER
    number: int = ANY_LENGTH


def _name_of(constant: Any) -> str:
    if isinstance(constant, functools.partial):
        return _name_of(constant.func)
    if type(constant) is dict:
        return str(constant.get("__name__", "dict"))
    return str(getattr(constant if callable(constant) else None, "__name__", "")) or (
        type(constant).__name__
    )


def path_to(guards: Sequence[Any], register: int) -> str:
    """A register's value as the model's code might spell it."""
    if register < FIRST_REGISTER:
        return ("args", "kwargs")[register]
    fetch, _, owner, key, _, source, _ = guards[register - FIRST_REGISTER]
    path = _name_of(owner) if source == CONSTANT_OWNER else path_to(guards, source)
    if fetch == CELL:
        function = guards[source - FIRST_REGISTER][4]
        return str(function[0].co_freevars[key])
    if fetch == APPLY and isinstance(key, types.MethodWrapperType):
        return f"{path}.{getattr(key.__self__, '__name__', 'value')}"
    if fetch in (ITEM, ATTRIBUTE) and not (isinstance(key, str) and key in _UNSPOKEN):
        return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"
    return f"{path}()" if fetch == CALL else path


class Checklist:
    def __init__(self, guards: Iterable[Guard] = (), bound: Iterable[int] = ()) -> None:
        """The registers in `bound` hold what a plan reads, and what its effects change."""
        self.guards = tuple(guards)
        self.native = _native.checklist(self.guards, tuple(bound))

    def check(self, args: Any = (), kwargs: Any = None, tensors: Any = ()) -> list[Any] | None:
        """If all hold: the arguments' tensors, followed by what the guards bind."""
        bound = _native.check_guards(self.native, args, kwargs or {}, tensors)
        return None if isinstance(bound, int) else bound

    def difference(self, args: Any, kwargs: Any, tensors: Any) -> str | None:
        """Names the first thing that is not as it was."""
        held = _native.check_guards(self.native, args, kwargs, tensors)
        if not isinstance(held, int):
            return None
        if held == len(self.guards):
            return "which of its objects are the same"
        guard, path = self.guards[held], path_to(self.guards, FIRST_REGISTER + held)
        if guard.test == MEMBERS:
            for name, member in zip(guard.key, guard.expected, strict=True):
                if _native.member(guard.owner, name) is not member:
                    return f"`{path}.{name}`"
        return f"`{path}`"
