"""Follows Python's rules for attributes, to find which outside state a read or a write touches.

Python code that the rules reach, such as a property or `__getattr__`, is observed when it runs.
"""

from __future__ import annotations

import _thread
import operator
import types
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from fusewright import _native
from fusewright.capture.python import kinds
from fusewright.capture.python.effects import Journal
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import Source, State
from fusewright.core.errors import UncapturableError

_thread_namespace = operator.methodcaller("__getattribute__", "__dict__")


def _is_python(member: Any) -> bool:
    return type(member) is types.FunctionType


def _sets(descriptor: Any) -> bool:
    """A descriptor that handles writes takes precedence over the instance's own attributes."""
    return _native.member(type(descriptor), "__set__") is not MISSING


class Attributes:
    def __init__(self, state: State, journal: Journal) -> None:
        self._state, self._journal = state, journal

    def load(self, owner: Any, name: str) -> None:
        kind = type(owner)
        if kind in kinds.SCALARS:
            return
        getter = self._state.member(
            torch.Tensor if kind is FakeTensor else kind, "__getattribute__"
        )
        if not _is_python(getter):
            self.load_as(getter.__objclass__, owner, name)

    def load_as(self, base: type, owner: Any, name: str) -> None:
        """As `base.__getattribute__` does, which is written in C."""
        state = self._state
        if base is type:
            self._load_from_class(owner, name)
        elif base is super:
            self.load_inherited(owner.__thisclass__, owner.__self__, name)
        elif base is types.ModuleType:
            state.member(type(owner), name)
            space = state.namespace(vars(owner))
            if state.item(space, name) is MISSING and name != "__dict__":
                state.item(space, "__getattr__")
        elif base is types.MethodType:
            if _native.member(base, name) is MISSING:
                self.load(owner.__func__, name)
        elif base is _thread._local or _native.has_plain_attributes(base):
            self._load_plain(owner, name)
        elif not kinds.is_constant(owner):
            raise UncapturableError(f"the model reads `{name}` of a {type(owner).__name__}")

    def load_inherited(self, start: type, owner: Any, name: str) -> None:
        """As `super(start, owner)` does."""
        is_class = isinstance(owner, type) and issubclass(owner, start)
        order = (owner if is_class else type(owner)).__mro__
        member = self._state.member_among(order[order.index(start) + 1 :], name)
        if not is_class and (source := self._state.source_of(owner)):
            self._apply(member, source, name)

    def _load_from_class(self, owner: type, name: str) -> None:
        meta_member = self._state.member(type(owner), name)
        if not _sets(meta_member):
            self._state.member(owner, name)
        elif name == "__dict__":
            self._state.namespace(kinds.class_namespace(owner))
        elif isinstance(meta_member, kinds.C_FIELDS) and kinds.can_change(owner):
            self._state.query(meta_member.__get__, owner)

    def _load_plain(self, owner: Any, name: str) -> None:
        kind = type(owner)
        member = self._state.member(torch.Tensor if kind is FakeTensor else kind, name)
        source = self._state.source_of(owner)
        if source is None:
            return
        if issubclass(kind, np.ndarray):
            self._state.read(owner)
        elif name == "__dict__":
            self._namespace(source)
        elif member is not MISSING and _sets(member):
            self._apply(member, source, name)
        elif isinstance(member, kinds.C_METHODS) and issubclass(kind, torch.Tensor | dict):
            # Looking would give each tensor and table a __dict__, for a name that nobody shadows.
            return
        elif space := self._namespace(source):
            self._state.item(space, name)

    def _apply(self, descriptor: Any, source: Source, name: str) -> None:
        """Guards what a descriptor gives, unless it is Python code or binds a method."""
        kind = type(descriptor)
        if not _sets(descriptor) or (name == "__class__" and kind in kinds.C_FIELDS):
            return
        getter = descriptor.fget if kind is property else self._state.member(kind, "__get__")
        # The function mode sees a tensor's fields.
        is_tensors = kind in kinds.C_FIELDS and issubclass(type(source.value), torch.Tensor)
        if not (_is_python(getter) or is_tensors or isinstance(source.value, tuple)):
            self._state.field(source, descriptor.__get__, descriptor)

    def _namespace(self, source: Source) -> Source | None:
        if issubclass(type(source.value), _thread._local):
            return self._state.source_of(self._state.field(source, _thread_namespace))
        return self._state.attributes_of(source)

    def store(self, owner: Any, name: str, value: Any) -> None:
        """The value MISSING deletes."""
        setter = self._state.member(
            type(owner), "__delattr__" if value is MISSING else "__setattr__"
        )
        if not _is_python(setter):
            self.store_plain(owner, name, value)

    def store_plain(self, owner: Any, name: str, value: Any) -> None:
        """As `object.__setattr__` does."""
        kind = type(owner)
        member = self._state.member(torch.Tensor if kind is FakeTensor else kind, name)
        if issubclass(kind, types.ModuleType):
            source = space = self._state.namespace(vars(owner))
        elif issubclass(kind, type):
            source = space = self._state.namespace(kinds.class_namespace(owner))
        elif found := self._state.source_of(owner):
            source, space = found, None
        else:
            if kind is FakeTensor and not _sets(member):
                removes = value is MISSING
                self._journal.repeat(
                    *(delattr, owner, name) if removes else (setattr, owner, name, value)
                )
            return
        if member is not MISSING and _sets(member):
            self._store_through(member, source, name, value)
        elif issubclass(kind, type):
            self._journal.set_member(owner, name, value)
        elif space := space or self._namespace(source):
            self._journal.set_item(space, name, value)

    def _store_through(self, descriptor: Any, source: Source, name: str, value: Any) -> None:
        kind, deletes = type(descriptor), value is MISSING
        if kind is property:
            setter = descriptor.fdel if deletes else descriptor.fset
        else:
            setter = self._state.member(kind, "__delete__" if deletes else "__set__")
        if kind is types.MemberDescriptorType and kinds.can_change(descriptor.__objclass__):
            self._journal.set_slot(source, descriptor, value)
        elif not (setter is None or _is_python(setter)):
            raise self._journal.refuse(source, f"assigning its `{name}`")
