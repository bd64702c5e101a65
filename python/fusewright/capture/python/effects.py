"""The model's writes to outside objects. A capture undoes them, and each call repeats them."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fusewright.capture.python import kinds
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import Source, State, cell_contents
from fusewright.core import guards
from fusewright.core.errors import UncapturableError

# What these do to a list, a deque or a set does not depend on what it holds.
_BLIND = {"add", "append", "appendleft", "clear", "discard", "extend", "extendleft"}


class Effect(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class _Place(NamedTuple):
    """An item, an attribute or a variable. Each part ends in the arguments that name it."""

    get: Callable[[], Any]
    put: Effect
    remove: Effect

    def effect(self, value: Any) -> Effect:
        return (
            self.remove if value is MISSING else Effect(self.put.function, (*self.put.args, value))
        )


def _undo_store(place: _Place, before: Any, stored: Any) -> None:
    """Another thread may have written since, and then its value stays."""
    if place.get() is stored and before is not stored:
        function, args = place.effect(before)
        function(*args)


def _restore_order(container: Any, keys: list[Any]) -> None:
    base = kinds.container_base(container)
    if list(base.__iter__(container)) != keys:
        for key in filter(functools.partial(dict.__contains__, container), keys):
            base.__setitem__(container, key, base.pop(container, key))


def _take_back(container: Any, added: tuple[Any, ...]) -> None:
    """Removes what was appended to a list, and leaves what other threads have appended."""
    for item in reversed(added):
        places = reversed(range(list.__len__(container)))
        place = next((n for n in places if list.__getitem__(container, n) is item), None)
        if place is not None:
            list.__delitem__(container, place)


def _refill(container: Any, contents: Any) -> None:
    base = kinds.container_base(container)
    base.clear(container)
    if issubclass(base, dict):
        for key, value in contents.items():
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


class Journal:
    """Each method is called just before the write happens."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._effects: list[tuple[Hashable, Effect]] = []
        self._undo: list[Callable[[], object]] = []
        # For places that were read before they were written: what they held.
        self._read: dict[tuple[int, Hashable], tuple[_Place, Any]] = {}
        # The dicts that lost items. One that is put back moves to the end, so each write counts.
        self._reordered: set[int] = set()

    def __len__(self) -> int:
        return len(self._effects)

    def repeat(self, function: Callable[..., Any], *args: Any) -> None:
        """Adds a call that the capture does not make."""
        self._effects.append((None, Effect(function, args)))

    def _store(self, source: Source, key: Hashable, place: _Place, value: Any) -> None:
        before, name = place.get(), (id(source.value), key)
        was_read = not self._state.is_new(source, key) or source.is_read
        if self._state.is_new(source, ("written", key)) and was_read:
            self._read[name] = place, before
        if value is MISSING and before is MISSING:
            return
        self._effects.append((name, place.effect(value)))
        self._undo.append(functools.partial(_undo_store, place, before, value))

    def _keep_contents(self, source: Source) -> None:
        if source.before is None:
            source.before = kinds.contents_of(source.value)

    def set_item(self, source: Source, key: Any, value: Any) -> None:
        """Of a dict. The value MISSING deletes."""
        container, base = source.value, kinds.container_base(source.value)
        if not kinds.is_constant(key):
            self._state.iterate(container)
        elif value is MISSING:
            self._state.item(source, key)
        self._keep_contents(source)
        if value is MISSING:
            keys = list(base.__iter__(container))
            self._undo.append(functools.partial(_restore_order, container, keys))
            self._reordered.add(id(container))
        get = functools.partial(dict.get, container, key, MISSING)
        both = (Effect(method, (container, key)) for method in (base.__setitem__, base.__delitem__))
        self._store(source, (guards.ITEM, key), _Place(get, *both), value)

    def clear_dict(self, source: Source) -> None:
        container, base = source.value, kinds.container_base(source.value)
        self._keep_contents(source)
        source.is_read = True
        self.repeat(base.clear, container)
        self._undo.append(functools.partial(_refill, container, kinds.contents_of(container)))
        self._reordered.add(id(container))

    def set_member(self, kind: type, name: str, value: Any) -> None:
        source = self._state.namespace(kinds.class_namespace(kind))
        self._keep_contents(source)
        get = functools.partial(source.value.get, name, MISSING)
        both = (Effect(method, (kind, name)) for method in (type.__setattr__, type.__delattr__))
        self._store(source, (guards.ITEM, name), _Place(get, *both), value)

    def set_slot(self, source: Source, slot: Any, value: Any) -> None:
        def get() -> Any:
            with contextlib.suppress(AttributeError):
                return slot.__get__(source.value)
            return MISSING

        if value is MISSING:
            self._state.field(source, slot.__get__, slot)
        both = (Effect(method, (source.value,)) for method in (slot.__set__, slot.__delete__))
        self._store(source, (guards.APPLY, slot), _Place(get, *both), value)

    def set_cell(self, source: Source, value: Any) -> None:
        cell = source.value
        both = (Effect(method, (cell, "cell_contents")) for method in (setattr, delattr))
        place = _Place(functools.partial(cell_contents, cell), *both)
        self._store(source, (guards.CONTENTS,), place, value)

    def change(self, source: Source, method: str, *args: Any) -> None:
        """Calls a method of a list, a deque or a set. An iterable among `args` is a tuple."""
        container, base = source.value, kinds.container_base(source.value)
        if method not in _BLIND:
            self._state.iterate(container)
        contents = kinds.contents_of(container)
        limit = {"maxlen": container.maxlen} if base is collections.deque else {}
        try:
            getattr(base(contents, **limit), method)(*args)
        except (LookupError, ValueError):
            return
        self._keep_contents(source)
        source.is_read |= method == "clear"
        self.repeat(getattr(base, method), container, *args)
        if base is list and method in ("append", "extend"):
            added = args if method == "append" else args[0]
            self._undo.append(functools.partial(_take_back, container, added))
        else:
            self._undo.append(functools.partial(_refill, container, contents))

    def refuse(self, source: Source, how: str) -> UncapturableError:
        name = self._state.path_to(source.value) or f"a {type(source.value).__name__}"
        return UncapturableError(
            f"the model changes `{name}` by {how}, which a fused call cannot repeat",
            "assign or append instead, or do it outside the fused code",
        )

    def effects(self) -> list[Effect]:
        """All but the writes to places that end as they began."""
        ends = ((name, place.get(), before) for name, (place, before) in self._read.items())
        unchanged = {
            name for name, now, before in ends if now is before and name[0] not in self._reordered
        }
        return [effect for name, effect in self._effects if name not in unchanged]

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._effects.clear()
        self._read.clear()
