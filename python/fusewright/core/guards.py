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
# COUNT     It is an integer, not negative, and under `number`. It was the expected one at capture.
SAME, ABSENT, TYPE, KEYS, LACKS, MEMBERS, FUNCTION, TENSOR, ARGUMENT, ALIAS, COUNT = range(11)

# An integer from here on is more likely a seed, a time or an address than a size.
COUNT_LIMIT = 1 << 24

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


# A container's id, and a key.
Slot = tuple[int, Any]


class Integer(NamedTuple):
    """An argument that a capture read, or an attribute or a dict's item within one."""

    owner: Any
    key: Any
    # In this call, and in the one that was captured.
    value: int
    captured: int
    # Whether the capture holds for other values too.
    is_counter: bool

    @property
    def slot(self) -> Slot:
        return id(self.owner), self.key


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
        self.guards, self._bound = tuple(guards), tuple(bound)
        self.native = _native.checklist(self.guards, self._bound)

    def _is_replaceable(self, guard: Guard) -> bool:
        """Whether it is an integer in the arguments, in whose place a trace may put a symbol.

        Other threads may be reading whatever else the model reaches.
        """
        if guard.fetch != ITEM or guard.test not in (SAME, COUNT):
            return False
        if type(guard.expected) is not int or not 0 <= guard.expected < COUNT_LIMIT:
            return False
        while guard.source >= FIRST_REGISTER and guard.fetch in (ITEM, NAMESPACE):
            guard = self.guards[guard.source - FIRST_REGISTER]
        return guard.source in (ARGUMENTS, KEYWORDS)

    @functools.cached_property
    def _lenient(self) -> tuple[list[Guard], Checklist]:
        """The guards of integers, and a checklist that binds any value of each, and its owner."""
        found = {n: guard for n, guard in enumerate(self.guards) if self._is_replaceable(guard)}
        guards = (
            guard._replace(test=COUNT, number=COUNT_LIMIT) if n in found else guard
            for n, guard in enumerate(self.guards)
        )
        bound = [x for n, guard in found.items() for x in (guard.source, FIRST_REGISTER + n)]
        return list(found.values()), Checklist(guards, bound)

    def integers(self, args: Any, kwargs: Any, tensors: Any) -> dict[Slot, Integer] | None:
        """None if anything else has changed."""
        guards, lenient = self._lenient
        if (bound := lenient.check(args, kwargs, tensors)) is None:
            return None
        owners, values = bound[len(tensors) :: 2], bound[len(tensors) + 1 :: 2]
        found = (
            Integer(owner, guard.key, value, guard.expected, guard.test == COUNT)
            for guard, owner, value in zip(guards, owners, values, strict=True)
            if type(owner) is dict or owner is args
        )
        return {each.slot: each for each in found}

    def pinned(self, counts: Sequence[int]) -> Checklist:
        """For just these values of the counters, which are the last that it binds."""
        guards = list(self.guards)
        for register, count in zip(self._bound[-len(counts) :], counts, strict=True):
            place = register - FIRST_REGISTER
            guards[place] = guards[place]._replace(test=SAME, expected=count)
        return Checklist(guards, self._bound)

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
