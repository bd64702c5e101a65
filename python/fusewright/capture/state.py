"""Follows the Python state that a model can read, to guard it and to undo changes to it.

An attribute is followed once some code that runs has mentioned its name. So a guard is in place
before the code can read or change the value, and attributes that it never names are free.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fusewright import _native
from fusewright.capture.frames import is_library
from fusewright.errors import UncapturableError
from fusewright.guards import (
    ABSENT,
    ATTRIBUTE,
    BOUND,
    CALL,
    ITEM,
    KEYS,
    LENGTH,
    OWNER,
    SAME,
    TENSOR,
    Guard,
    check,
)
from fusewright.trees import ATOMS

MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 20
_MISSING = object()
# These fill only together with `_forward_hooks`.
_NOTES_ON_HOOKS = ("_forward_hooks_always_called", "_forward_hooks_with_kwargs")
_MEMOISED = type(functools.cache(len))
_WRAPPED_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - contents.keys():
            del container[key]
        container.update(contents)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


class StateWatcher:
    def __init__(self) -> None:
        self.guards: list[Guard] = []
        self.tensors: list[torch.Tensor] = []
        self.tensor_numbers: dict[int, int] = {}
        self.memoised: set[types.CodeType] = set()
        # As the caller has it, whatever the model does meanwhile.
        self._grad_enabled = torch.is_grad_enabled()
        self._names = {"__wrapped__"}
        self._every_name = False
        self._seen: dict[int, object] = {}
        self._pending: deque[object] = deque()
        # Each with the names in it that are not followed yet.
        self._namespaces: list[tuple[Any, int, set[str]]] = []
        self._globals: set[tuple[int, str]] = set()
        self._undo: list[tuple[tuple[Guard, ...], str, Callable[[], object]]] = []

    def watch(self, value: object) -> None:
        self._pending.append(value)
        self._drain()

    def mention(self, names: Iterable[str], *, every_name: bool = False) -> None:
        fresh = set(names) - self._names
        if fresh or every_name > self._every_name:
            self._names |= fresh
            self._every_name |= every_name
            for namespace in self._namespaces:
                self._follow_named(*namespace)
            self._drain()

    def watch_globals(self, space: dict[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if (id(space), name) not in self._globals:
                self._globals.add((id(space), name))
                self._follow(ITEM, space, name, space.get(name, _MISSING))
        self._drain()

    def bind(self, tensor: torch.Tensor) -> int:
        """The number of a tensor among those that the guards bind."""
        if id(tensor) not in self.tensor_numbers:
            self._follow(OWNER, tensor, None, tensor)
        return self.tensor_numbers[id(tensor)]

    def undo_changes(self) -> str | None:
        """Puts back whatever the model changed, and names one such thing."""
        if check(self.guards) is not None and not self._swapped_tensor():
            return None
        changed = "its state"
        for guards, name, undo in reversed(self._undo):
            if check(guards) is None:
                changed = name
                undo()
        return changed

    def _swapped_tensor(self) -> bool:
        bound = check(self.guards) or []
        return any(map(operator.is_not, bound, self.tensors))

    def _guard(self, guard: Guard, name: str, undo: Callable[[], object]) -> None:
        self.guards.append(guard)
        self._undo.append(((guard,), name, undo))

    def _follow(self, fetch: int, owner: Any, key: Any, value: Any) -> None:
        same = Guard(fetch, ABSENT if value is _MISSING else SAME, owner, key, value)
        self._undo.append(
            ((same,), f"`{key}`", functools.partial(self._put_back, fetch, owner, key, value))
        )
        fingerprint = _native.fingerprint(value, self._grad_enabled)
        if type(value) in (dict, OrderedDict) and not value:
            # A module's many tables of hooks are nearly always empty, and one guard each will do.
            if key not in _NOTES_ON_HOOKS:
                self._guard(Guard(fetch, KEYS, owner, key, ()), f"`{key}`", value.clear)
        elif fingerprint is None:
            self.guards.append(same)
            self._pending.append(value)
        elif id(value) in self.tensor_numbers:
            self.guards.append(Guard(fetch, BOUND, owner, key, self.tensor_numbers[id(value)]))
        else:
            self.tensor_numbers[id(value)] = len(self.tensors)
            self.tensors.append(value)
            self.guards.append(Guard(fetch, TENSOR, owner, key, fingerprint))

    @staticmethod
    def _put_back(fetch: int, owner: Any, key: Any, value: Any) -> None:
        # A list that shrank is refilled whole by an earlier entry.
        with contextlib.suppress(IndexError):
            if fetch == ATTRIBUTE:
                setattr(owner, key, value)
            elif value is _MISSING:
                del owner[key]
            else:
                owner[key] = value

    def _follow_named(self, owner: Any, fetch: int, waiting: set[str]) -> None:
        named = set(waiting) if self._every_name else waiting & self._names
        waiting -= named
        for name in sorted(named):
            with contextlib.suppress(AttributeError, KeyError):
                value = owner[name] if fetch == ITEM else getattr(owner, name)
                if isinstance(owner, type):
                    # Methods and properties are made anew by each getattr.
                    self._follow_class_attribute(owner, name)
                else:
                    self._follow(fetch, owner, name, value)

    def _follow_class_attribute(self, owner: type, name: str) -> None:
        value = vars(owner)[name]
        if isinstance(value, torch.Tensor) or getattr(owner, name) is value:
            self._follow(ATTRIBUTE, owner, name, value)
        else:
            self._follow(ITEM, vars(owner), name, value)

    def _add_namespace(self, owner: Any, fetch: int, names: Iterable[Any]) -> None:
        namespace = (owner, fetch, {name for name in names if isinstance(name, str)})
        self._namespaces.append(namespace)
        self._follow_named(*namespace)

    def _drain(self) -> None:
        while self._pending:
            value = self._pending.popleft()
            if not isinstance(value, (*ATOMS, torch.Tensor)) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._explore(value)

    def _explore(self, value: Any) -> None:
        kind = type(value)
        if kind in _WRAPPED_PARTS:
            self._pending += [getattr(value, part) for part in _WRAPPED_PARTS[kind]]
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._add_namespace(vars(value), ITEM, vars(value))
        elif isinstance(value, type):
            if not is_library(value.__module__):
                self._add_namespace(value, ATTRIBUTE, vars(value).keys() - {"__dict__", "__doc__"})
            self._pending += value.__bases__
        elif isinstance(value, types.FunctionType):
            self._explore_function(value)
        elif isinstance(value, _MEMOISED):
            self.memoised.add(getattr(inspect.unwrap(value), "__code__", None))  # type: ignore[arg-type]
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif isinstance(value, Iterator) or kind.__module__.startswith("numpy.random"):
            raise UncapturableError(f"the model uses a {kind.__name__}, whose state is hidden")
        else:
            self._explore_contents(value)
            self._explore_attributes(value)

    def _explore_function(self, function: types.FunctionType) -> None:
        if is_library(function.__globals__.get("__name__")) and not function.__closure__:
            return
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                self._follow(ATTRIBUTE, cell, "cell_contents", cell.cell_contents)
        self._pending += [function.__defaults__, function.__kwdefaults__]
        self._explore_namespace(vars(function))

    def _explore_contents(self, value: Any) -> None:
        name, numpy = f"a {type(value).__name__}", sys.modules.get("numpy")
        if isinstance(value, bytearray) or (numpy and isinstance(value, numpy.ndarray)):
            self._explore_array(value, name)
        if not isinstance(value, dict | list | tuple | deque | set):
            return
        if len(value) > MAX_ITEMS:
            raise UncapturableError(f"the model uses {name} of more than {MAX_ITEMS} items")
        before = dict(value) if isinstance(value, dict) else list(value)
        refill = functools.partial(_refill, value, before)
        if isinstance(value, set):
            is_equal = functools.partial(operator.eq, value, frozenset(value))
            self._guard(Guard(CALL, SAME, is_equal, None, True), name, refill)
            self._pending += before
            return
        if isinstance(value, dict):
            self._guard(Guard(OWNER, KEYS, value, None, tuple(value)), name, refill)
        elif not isinstance(value, tuple):
            self._guard(Guard(OWNER, LENGTH, value, None, len(value)), name, refill)
        for key, item in before.items() if isinstance(before, dict) else enumerate(before):
            if not (isinstance(value, tuple) and isinstance(item, ATOMS)):
                self._follow(ITEM, value, key, item)

    def _explore_array(self, array: Any, name: str) -> None:
        if getattr(array, "nbytes", 0) > MAX_ARRAY_BYTES:
            raise UncapturableError(f"the model uses {name} of more than {MAX_ARRAY_BYTES} bytes")
        read = getattr(array, "tobytes", functools.partial(bytes, array))
        whole = slice(None) if isinstance(array, bytearray) else ...
        put_back = functools.partial(operator.setitem, array, whole, array.copy())
        self._guard(Guard(CALL, SAME, read, None, read()), name, put_back)

    def _explore_namespace(self, space: dict[str, Any]) -> None:
        if id(space) not in self._seen:
            self._seen[id(space)] = space
            refill = functools.partial(_refill, space, dict(space))
            self._guard(Guard(OWNER, KEYS, space, None, tuple(space)), "an attribute", refill)
            self._add_namespace(space, ITEM, space)

    def _explore_attributes(self, value: Any) -> None:
        kind = type(value)
        if kind.__module__.startswith(("torch._", "logging")) or kind.__module__ == "builtins":
            return
        self._pending.append(kind)
        space = getattr(value, "__dict__", None)
        if isinstance(space, dict) and (space or not is_library(kind.__module__)):
            self.guards.append(Guard(ATTRIBUTE, SAME, value, "__class__", value.__class__))
            self._explore_namespace(space)
        slots = [
            name
            for base in kind.__mro__
            if not is_library(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        ]
        if slots:
            self._add_namespace(value, ATTRIBUTE, slots)
