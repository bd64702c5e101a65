"""What indexing and the methods of dicts, lists, sets and deques do to outside containers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from fusewright.capture.python import kinds, substitutes
from fusewright.capture.python.effects import Journal
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import State

_ITERATING = {
    "__iter__",
    "__reversed__",
    "copy",
    "__copy__",
    "items",
    "keys",
    "values",
    "__reduce__",
}
_COMPARING = {
    *("__add__", "__eq__", "__ne__", "__or__", "__repr__", "__contains__", "count", "index"),
    *("difference", "intersection", "isdisjoint", "issubset", "issuperset", "union"),
}
# These keep or drop their arguments, and do not look into them.
_STORING = {"add", "append", "appendleft", "clear", "discard", "insert", "pop", "popleft"}
_CHANGING = {*_STORING, "remove", "reverse", "rotate"}
_EXTENDING = {"extend", "extendleft"}
_DICT_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "pop": substitutes.pop,
    "setdefault": substitutes.setdefault,
    "update": substitutes.update,
}


class Containers:
    def __init__(self, state: State, journal: Journal) -> None:
        self._state, self._journal = state, journal

    def load(self, container: Any, key: Any) -> None:
        source = self._state.source_of(container)
        if source and isinstance(container, dict) and kinds.is_constant(key):
            self._state.item(source, key)
        elif source and isinstance(container, list) and type(key) is int:
            self._state.element(source, key)
        else:
            self._state.iterate(container)
            self._state.read(key)
            if source and isinstance(container, dict):
                self._state.read(*kinds.contents_of(container))

    def store(self, container: Any, key: Any, value: Any) -> None:
        """The value MISSING deletes."""
        source = self._state.source_of(container)
        if isinstance(key, slice) and value is not MISSING:
            self._state.iterate(value)
        if source is None:
            return
        if isinstance(container, dict):
            self._journal.set_item(source, key, value)
        elif value is MISSING:
            self._journal.change(source, "__delitem__", key)
        elif not isinstance(key, slice):
            self._journal.change(source, "__setitem__", key, value)
        elif type(value) in (list, tuple):
            self._journal.change(source, "__setitem__", key, tuple(value))
        else:
            raise self._journal.refuse(source, "assigning to a slice")

    def call(self, name: str, container: Any, *args: Any) -> Callable[..., Any] | None:
        """A method is about to run. Returns a substitute, if that must run in its place."""
        state, base = self._state, kinds.container_base(container)
        source, is_dict = state.source_of(container), issubclass(base, dict)
        if name in ("__getitem__", "get") or (is_dict and name == "__contains__"):
            self.load(container, args[0])
        elif name in ("__setitem__", "__delitem__"):
            self.store(container, args[0], args[1] if name == "__setitem__" else MISSING)
        elif name in _ITERATING:
            state.iterate(container)
        elif name == "__len__":
            if source:
                state.length(source, exact=True)
        elif name in _COMPARING:
            state.read(container, *args)
        elif source is None:
            if name not in _STORING and name != "setdefault":
                self._read_given(name, container, args)
        elif is_dict and name in _DICT_SUBSTITUTES:
            return functools.partial(_DICT_SUBSTITUTES[name], base)
        elif is_dict and name == "clear":
            self._journal.clear_dict(source)
        elif name in _EXTENDING and type(args[0]) is not tuple:
            return functools.partial(substitutes.extend, getattr(base, name))
        elif not is_dict and (name in _EXTENDING or name in _CHANGING):
            self._journal.change(source, name, *args)
        else:
            raise self._journal.refuse(source, f"`{name}`")
        return None

    def _read_given(self, name: str, container: Any, args: tuple[Any, ...]) -> None:
        """Of a container of the call's own. A dict takes its items from pairs, or from a dict."""
        copies = name in _EXTENDING or (
            name in ("update", "__init__") and args and isinstance(args[0], dict)
        )
        if copies:
            self._state.iterate(args[0])
        else:
            self._state.read(container, *args)
