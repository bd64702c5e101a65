"""The Python state that a model reads, as guards.

An object is *outside* the call if it was there before. All such objects are reached from the
arguments, the model and the globals of the code that runs, by reads that are reported here. Each
read leaves a guard, and makes its result known as outside. The call's own objects need no guards.
"""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from fusewright import _native
from fusewright.capture.python import kinds
from fusewright.capture.python.kinds import MISSING, is_constant
from fusewright.capture.python.pure import OPERATORS
from fusewright.core import guards
from fusewright.core.errors import NeedsConstantError, UncapturableError
from fusewright.core.guards import ANY_LENGTH, CONSTANT_OWNER, FIRST_REGISTER, Checklist, Guard

MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 20

_PROTOCOLS = """
    call getattribute getattr setattr delattr get set delete new init enter exit getitem setitem
    delitem missing contains len iter next reversed bool hash eq ne lt le gt ge neg pos abs invert
    int float index round repr str format class instancecheck subclasscheck class_getitem array
    torch_function
"""
# The members that the interpreter and C functions find with no instruction naming them.
_SPECIAL_NAMES = [
    *(f"__{name}__" for name in _PROTOCOLS.split()),
    *(f"__{side}{name}__" for name in OPERATORS.split() for side in ("", "r", "i")),
]
_BUFFERS = (np.ndarray, np.flatiter, bytearray, memoryview)
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.GeneratorType, types.FrameType)
_NUMBER = Guard._fields.index("number")


class Source:
    """An outside object, and what is guarded of it."""

    __slots__ = ("before", "is_read", "known", "lacks", "register", "value")

    def __init__(self, value: Any, register: int) -> None:
        self.value, self.register = value, register
        # The keys that need no further guard, being guarded already or written by the call.
        self.known: set[Hashable] = set()
        self.lacks: list[Hashable] | None = None
        # Whether all of a container's contents are guarded.
        self.is_read = False
        # A container's contents before the call first wrote to it.
        self.before: Any = None


def _array_state(given: Any) -> tuple[Any, ...]:
    array = np.asarray(given)
    return array.dtype.str, array.shape, array.strides, array.tobytes()


class State:
    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: Sequence[Any],
        counters: Sequence[guards.Integer] = (),
    ) -> None:
        self._guards: list[list[Any]] = []
        self._counts = {counter.slot: counter.value for counter in counters}
        self._count_registers: dict[guards.Slot, int] = {}
        self._sources: dict[int, Source] = {}
        # Members of classes, which become sources only if the model comes to use them.
        self._dormant: dict[int, Any] = {}
        self._members: dict[int, dict[str, Any]] = {}
        self._queries: dict[Hashable, Any] = {}
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._argument_count, self._bound = len(tensors), list[int]()
        # As the caller has it, whatever the model does meanwhile.
        self._grad_enabled = torch.is_grad_enabled()
        # The NumPy arrays that were read, each with a copy.
        self.arrays: list[tuple[Any, Any]] = []
        # Whether C code has been given an array since they were last compared with their copies.
        self.arrays_are_exposed = False
        self.member(torch.Tensor, "__class__")
        for register, container in enumerate((args, kwargs)):
            self._sources[id(container)] = source = Source(container, register)
            self._read_contents(source)

    def source_of(self, value: Any) -> Source | None:
        """None for an object of the call's own, or one that needs no following."""
        source = self._sources.get(id(value))
        if source is None and id(value) in self._dormant:
            self.fix(self._dormant.pop(id(value)))
            return self._sources.get(id(value))
        return source

    def _append(self, fetch: int, test: int, owner: Any, key: Any, *rest: Any) -> int:
        """`owner` is a Source, or a constant. `rest` is what is expected, and a number."""
        source = owner.register if isinstance(owner, Source) else CONSTANT_OWNER
        if isinstance(owner, Source):
            owner = owner.value if source == CONSTANT_OWNER else None
        expected, number = (*rest, ANY_LENGTH)[:2]
        self._guards.append([fetch, test, owner, key, expected, source, number])
        return FIRST_REGISTER + len(self._guards) - 1

    def follow(self, fetch: int, owner: Any, key: Any, value: Any) -> None:
        """Guards a value that is fetched from an outside object or from a constant."""
        kind = type(value)
        slot = id(owner.value if isinstance(owner, Source) else owner), key
        if fetch == guards.ITEM and slot in self._counts:
            self._count_registers[slot] = self._append(
                fetch, guards.COUNT, owner, key, self._counts[slot], guards.COUNT_LIMIT
            )
        elif kind is torch.SymInt and self._counts:
            # A counter has been reached in a way that no guard of it follows.
            raise NeedsConstantError
        elif value is MISSING:
            self._append(fetch, guards.ABSENT, owner, key, None)
        elif is_constant(value):
            self._append(fetch, guards.SAME, owner, key, value)
        elif known := self.source_of(value):
            if known.register == CONSTANT_OWNER:
                self._append(fetch, guards.SAME, owner, key, value)
            else:
                self._append(fetch, guards.ALIAS, owner, key, None, known.register)
        elif issubclass(kind, kinds.FIXED):
            self._append(fetch, guards.SAME, owner, key, value)
            self.fix(value)
        elif kind is types.FunctionType:
            parts = value.__code__, value.__globals__, value.__defaults__, value.__kwdefaults__
            self._add(value, self._append(fetch, guards.FUNCTION, owner, key, parts))
        elif (number := self._numbers.get(id(value))) is not None:
            self._add(value, self._append(fetch, guards.ARGUMENT, owner, key, kind, number))
        else:
            self._add(value, self._append(fetch, guards.TYPE, owner, key, kind))

    def _add(self, value: Any, register: int) -> None:
        self._sources[id(value)] = source = Source(value, register)
        kind = type(value)
        self._members_of(kind)
        if issubclass(kind, tuple):
            self._read_contents(source)
        elif kind is types.MethodType:
            for name in ("__func__", "__self__"):
                self.follow(guards.ATTRIBUTE, source, name, getattr(value, name))

    def fix(self, value: Any) -> None:
        """Makes the capture hold only for this very object."""
        if is_constant(value):
            return
        self._dormant.pop(id(value), None)
        if source := self._sources.get(id(value)):
            if source.register != CONSTANT_OWNER and self.is_new(source, (guards.SAME,)):
                self._append(guards.OWNER, guards.SAME, source, None, value)
        elif issubclass(kind := type(value), kinds.FIXED):
            self._add(value, CONSTANT_OWNER)
            parts = next(
                names for base, names in kinds.FIXED_PARTS.items() if issubclass(kind, base)
            )
            for part in value if kind is frozenset else (getattr(value, name) for name in parts):
                self.fix(part)
        else:
            self.follow(guards.OWNER, value, None, value)
            self._sources[id(value)].known.add((guards.SAME,))

    def namespace(self, space: dict[str, Any]) -> Source:
        """The globals of a module, or the members of a class."""
        source = self._sources.get(id(space))
        if source is None:
            source = self._sources[id(space)] = Source(space, CONSTANT_OWNER)
        return source

    @staticmethod
    def is_new(source: Source, key: Hashable) -> bool:
        """Whether this is the first use of a key, which needs no guard from now on."""
        if key in source.known:
            return False
        source.known.add(key)
        return True

    def item(self, source: Source, key: Hashable) -> Any:
        """Reads from an outside dict, by a constant key."""
        value = dict.get(source.value, key, MISSING)
        if source.is_read or not self.is_new(source, (guards.ITEM, key)):
            return value
        if value is not MISSING:
            self.follow(guards.ITEM, source, key, value)
        elif source.lacks is None:
            source.lacks = [key]
            self._append(guards.OWNER, guards.LACKS, source, None, source.lacks)
        else:
            source.lacks.append(key)
        return value

    def element(self, source: Source, index: int) -> None:
        """Reads from an outside list."""
        items = source.value
        if source.before is not None or not -list.__len__(items) <= index < list.__len__(items):
            self._read_contents(source)
        elif not source.is_read and self.is_new(source, (guards.ITEM, index)):
            self.follow(guards.ITEM, source, index, list.__getitem__(items, index))

    def length(self, source: Source, *, exact: bool) -> None:
        """Reads an outside container's length, or only whether it is empty."""
        guard = self._guards[source.register - FIRST_REGISTER] if source.register > 1 else None
        if guard and source.before is None and isinstance(source.value, dict | list):
            count = kinds.container_base(source.value).__len__(source.value)
            if guard[_NUMBER] < 0:
                guard[_NUMBER] = count if exact or not count else guards.NOT_EMPTY
        else:
            self._read_contents(source)

    def _read_contents(self, source: Source) -> None:
        if source.is_read:
            return
        container, source.is_read = source.value, True
        contents = kinds.contents_of(container) if source.before is None else source.before
        if len(contents) > MAX_ITEMS:
            raise UncapturableError(
                f"the model reads a {type(container).__name__} of more than {MAX_ITEMS} items",
                "keep such data in a tensor",
            )
        if isinstance(container, dict):
            self._append(guards.OWNER, guards.KEYS, source, None, tuple(contents))
            for key in contents:
                self.fix(key)
        elif not isinstance(container, list | tuple):
            source = Source(
                None,
                self._append(
                    guards.APPLY, guards.TYPE, source, kinds.contents_of, list, len(contents)
                ),
            )
        elif source.register >= FIRST_REGISTER:
            self._guards[source.register - FIRST_REGISTER][_NUMBER] = len(contents)
        else:
            self._append(guards.OWNER, guards.TYPE, source, None, type(container), len(contents))
        for key, value in contents.items() if isinstance(contents, dict) else enumerate(contents):
            if self.is_new(source, (guards.ITEM, key)):
                self.follow(guards.ITEM, source, key, value)

    def iterate(self, value: Any) -> None:
        """Guards what iterating over an object gives, but not what that holds in turn."""
        value = self.behind(value)
        source = self.source_of(value)
        if source and issubclass(type(value), kinds.CONTAINERS):
            self._read_contents(source)
        elif source:
            self._read_other(source)

    def behind(self, value: Any) -> Any:
        """The dict that a read-only view shows. Anything else is itself."""
        if type(value) is not types.MappingProxyType:
            return value
        source = self.source_of(value)
        mapping = self.field(source, _proxied) if source else _proxied(value)
        return mapping if isinstance(mapping, dict) else value

    def read(self, *values: Any, refusing: bool = True) -> None:
        """Guards all that C code can read in these objects, without calling their Python methods.

        Unless `refusing`, it passes over objects whose state is hidden.
        """
        pending, seen = list(values), dict[int, Any]()
        while pending:
            value = pending.pop()
            kind = type(value)
            if (
                kind in kinds.SCALARS
                or value is MISSING
                or id(value) in seen
                or issubclass(kind, torch.Tensor)
            ):
                continue
            seen[id(value)] = value
            source = self.source_of(value)
            self.arrays_are_exposed |= issubclass(kind, _BUFFERS)
            if issubclass(kind, kinds.CONTAINERS):
                if source:
                    self._read_contents(source)
                contents = kinds.contents_of(value)
                pending += (*contents, *contents.values()) if type(contents) is dict else contents
            elif issubclass(kind, types.SimpleNamespace):
                space = source and self.attributes_of(source)
                pending.append(space.value if space else vars(value))
            elif source:
                pending += self._read_other(source) if refusing else ()
            elif not issubclass(kind, _NOT_DATA) and kinds.is_opaque(kind):
                # A view or an iterator that the call made may lead to an outside container.
                pending += gc.get_referents(value)

    def _read_other(self, source: Source) -> Iterable[Any]:
        value, kind = source.value, type(source.value)
        if issubclass(kind, np.ndarray | bytearray):
            self._read_array(source)
        elif issubclass(kind, weakref.ref):
            self.field(source, weakref.ref.__call__)
        elif kind is types.MappingProxyType:
            return [self.field(source, _proxied)]
        elif kinds.is_opaque(kind) and not issubclass(kind, torch.Tensor):
            raise UncapturableError(
                f"the model uses a {type(value).__name__}, whose state is hidden",
                "take what it needs from that before the call",
            )
        return ()

    def _read_array(self, source: Source) -> None:
        if source.is_read:
            return
        array, source.is_read = np.asarray(source.value), True
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            raise UncapturableError(
                f"the model reads an array of objects, or of more than {MAX_ARRAY_BYTES} bytes",
                "keep such data in a tensor",
            )
        self._append(guards.APPLY, guards.SAME, source, _array_state, _array_state(array))
        self.arrays.append((array, array.copy()))

    def undo_array_writes(self) -> bool:
        """Whether there were any."""
        self.arrays_are_exposed = False
        changed = [(now, then) for now, then in self.arrays if now.tobytes() != then.tobytes()]
        for array, copy in changed:
            array[...] = copy
        return bool(changed)

    def field(self, source: Source, getter: Callable[[Any], Any], key: Hashable = None) -> Any:
        """Reads from an outside object by a function that changes nothing."""
        try:
            value = getter(source.value)
        except (AttributeError, LookupError, ValueError):
            value = MISSING
        if self.is_new(source, (guards.APPLY, key or getter)):
            self.follow(guards.APPLY, source, getter, value)
        return value

    def attributes_of(self, source: Source) -> Source | None:
        """An outside object's __dict__."""
        space = _native.namespace(source.value)
        if space is not None and self.is_new(source, (guards.NAMESPACE,)):
            self.follow(guards.NAMESPACE, source, None, space)
        return None if space is None else self._sources[id(space)]

    def cell(self, source: Source) -> None:
        if self.is_new(source, (guards.CONTENTS,)):
            self.follow(guards.CONTENTS, source, None, cell_contents(source.value))

    def enter(self, source: Source) -> None:
        """An outside function starts: it can reach its defaults and its closure."""
        function = source.value
        if not self.is_new(source, (guards.CELL,)):
            return
        self.fix(function.__defaults__)
        self.fix(function.__kwdefaults__)
        self.iterate(function.__kwdefaults__)
        for position, cell in enumerate(function.__closure__ or ()):
            self.follow(guards.CELL, source, position, cell)

    def _members_of(self, kind: type) -> dict[str, Any] | None:
        """What is guarded of a class, or None if it cannot change."""
        members = self._members.get(id(kind))
        if members is None and kinds.can_change(kind):
            members = self._members[id(kind)] = {}
            self._append(guards.OWNER, guards.MEMBERS, kind, None, members)
            for name in _SPECIAL_NAMES:
                self._note_member(members, kind, name)
        return members

    def _note_member(self, members: dict[str, Any], kind: type, name: str) -> Any:
        members[name] = member = _native.member(kind, name)
        if id(member) in self._sources:
            self.fix(member)
        elif member is not MISSING:
            self._dormant[id(member)] = member
        return member

    def member(self, kind: type, name: str) -> Any:
        """What a class or its bases hold under a name, with no descriptor applied."""
        members = self._members_of(kind)
        if members is None or name in members:
            return _native.member(kind, name)
        spaces = (self._sources.get(id(kinds.class_namespace(base))) for base in kind.__mro__)
        if any(space and space.before is not None for space in spaces):
            return self.member_among(kind.__mro__, name)
        return self._note_member(members, kind, name)

    def member_among(self, classes: Iterable[type], name: str) -> Any:
        """Looks in each class's own members in turn."""
        for kind in classes:
            space = kinds.class_namespace(kind)
            if kinds.can_change(kind):
                self.item(self.namespace(space), name)
            if name in space:
                return space[name]
        return MISSING

    def query(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that is safe to call again, and has each later call do so too."""
        key = function, repr(tuple(map(type, args))), args, *kwargs.items()
        if key not in self._queries:
            getter = functools.partial(function, *args, **kwargs) if args or kwargs else function
            self._queries[key] = value = getter()
            self.follow(guards.CALL, getter, None, value)
        return self._queries[key]

    def bind(self, value: Any) -> int:
        """The place of an outside object among those that a call is handed."""
        if id(value) not in self._numbers:
            if self.source_of(value) is None:
                self.fix(value)
            source = self._sources[id(value)]
            register = source.register
            if register == CONSTANT_OWNER:
                register = self._append(guards.OWNER, guards.SAME, source, None, value)
            self._numbers[id(value)] = self._argument_count + len(self._bound)
            self._bound.append(register)
        return self._numbers[id(value)]

    def tensor(self, tensor: torch.Tensor) -> int:
        """Guards a tensor's layout, which the call's key does for an argument, and binds it."""
        number = self.bind(tensor)
        source = self.source_of(tensor)
        if number >= self._argument_count and source and self.is_new(source, (guards.TENSOR,)):
            fingerprint = _native.fingerprint(tensor, self._grad_enabled)
            self._append(guards.OWNER, guards.TENSOR, source, None, fingerprint)
        return number

    def path_to(self, value: Any) -> str:
        source = self._sources.get(id(value))
        is_reached = source and source.register != CONSTANT_OWNER
        return guards.path_to(self._guards, source.register) if source and is_reached else ""

    def bind_counters(self) -> None:
        """They come last among the objects that a call is handed."""
        if self._count_registers.keys() != self._counts.keys():
            raise NeedsConstantError
        self._bound += map(self._count_registers.__getitem__, self._counts)

    def checklist(self) -> Checklist:
        def finished(parts: list[Any]) -> Guard:
            guard = Guard(*parts)
            if guard.test == guards.MEMBERS:
                members = guard.expected
                return guard._replace(key=tuple(members), expected=tuple(members.values()))
            is_list = guard.test == guards.LACKS
            return guard._replace(expected=tuple(guard.expected)) if is_list else guard

        return Checklist(map(finished, self._guards), self._bound)


def _proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
