"""What each kind of instruction reads and writes. bytecode.py names these methods.

Each is called just before its instruction runs, with the frame, the site and the operands.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib.util
import sys
import types
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from fusewright import _native
from fusewright.capture.python import kinds, substitutes
from fusewright.capture.python.bytecode import CALLEE_IS_LOWEST, Site, analyse
from fusewright.capture.python.calls import PendingCall
from fusewright.capture.python.kinds import MISSING
from fusewright.capture.python.state import Source
from fusewright.core.errors import NeedsConstantError, UncapturableError

if TYPE_CHECKING:
    from fusewright.capture.python.observer import Observer

_SYMBOLS = (torch.SymInt, torch.SymFloat)
_PLAIN_TENSOR = torch.empty(0, device="cpu")


class Instructions:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._state, self._journal = observer, observer.state, observer.journal
        self._attributes, self._containers = observer.attributes, observer.containers
        # The code of the functions that the call has made.
        self.made: set[int] = set()

    def refuse(self, _frame: FrameType, site: Site) -> None:
        raise UncapturableError(f"the model runs the instruction {site.detail}")

    def load_attribute(self, frame: FrameType, site: Site, owner: Any) -> None:
        if type(owner) is FakeTensor:
            real = self._observer.pytorch.real_of(owner)
            if real is owner and site.detail == "__class__":
                real = _PLAIN_TENSOR
            if site.detail == "__class__" or _native.member(torch.Tensor, site.detail) is MISSING:
                _native.set_slot(frame, site.start, owner := real)
        self._attributes.load(owner, site.detail)

    def load_super_attribute(
        self, _: FrameType, site: Site, __: Any, start: Any, owner: Any
    ) -> None:
        self._attributes.load_inherited(start, owner, site.detail)

    def store_attribute(self, _frame: FrameType, site: Site, value: Any, owner: Any) -> None:
        self._attributes.store(owner, site.detail, value)

    def delete_attribute(self, _frame: FrameType, site: Site, owner: Any) -> None:
        self._attributes.store(owner, site.detail, MISSING)

    def load_global(self, frame: FrameType, site: Site) -> None:
        state = self._state
        if state.item(state.namespace(frame.f_globals), site.detail) is MISSING:
            state.item(state.namespace(frame.f_builtins), site.detail)

    def store_global(self, frame: FrameType, site: Site, value: Any) -> None:
        self._journal.set_item(self._state.namespace(frame.f_globals), site.detail, value)

    def _cell(self, frame: FrameType, slot: int) -> Source | None:
        return self._state.source_of(_native.slots(frame, slot, slot + 1)[0])

    def load_cell(self, frame: FrameType, site: Site) -> None:
        if source := self._cell(frame, site.detail):
            self._state.cell(source)

    def load_closure(self, frame: FrameType) -> None:
        for slot in analyse(frame.f_code).free_slots:
            if source := self._cell(frame, slot):
                self._state.cell(source)

    def store_cell(self, frame: FrameType, site: Site, value: Any) -> None:
        if source := self._cell(frame, site.detail):
            self._journal.set_cell(source, value)

    def _is_python(self, operand: Any, method: str) -> bool:
        """Whether Python code handles an operation, and will show what that reads."""
        return type(self._state.member(type(operand), method)) is types.FunctionType

    def load_item(self, frame: FrameType, site: Site | None, container: Any, key: Any) -> None:
        container = self._state.behind(container)
        kind = type(container)
        if not issubclass(kind, kinds.CONTAINERS):
            if issubclass(kind, torch.Tensor) or not self._is_python(container, "__getitem__"):
                self._state.read(container, key)
        elif not self._is_python(container, "__getitem__"):
            self._containers.load(container, key)
            fills = issubclass(kind, collections.defaultdict) and container.default_factory
            if (
                fills
                and not dict.__contains__(container, key)
                and not self._is_python(container, "__missing__")
            ):
                if site is None:
                    raise UncapturableError("the model fills a defaultdict by a function")
                _native.set_slot(frame, site.start, substitutes.Defaulting(container))

    def load_slice(self, frame: FrameType, _site: Site, container: Any, *ends: Any) -> None:
        self.load_item(frame, None, container, slice(*ends))

    def store_item(
        self, _: FrameType, __: Site | None, value: Any, container: Any, key: Any
    ) -> None:
        if self._is_python(container, "__delitem__" if value is MISSING else "__setitem__"):
            return
        if issubclass(type(container), kinds.MUTABLE_CONTAINERS):
            self._containers.store(container, key, value)
        else:
            self._state.read(container, key, value)

    def store_slice(
        self, frame: FrameType, site: Site, value: Any, container: Any, *ends: Any
    ) -> None:
        self.store_item(frame, site, value, container, slice(*ends))

    def delete_item(self, frame: FrameType, site: Site, container: Any, key: Any) -> None:
        self.store_item(frame, site, MISSING, container, key)

    def contains(self, _frame: FrameType, _site: Site, item: Any, container: Any) -> None:
        container = self._state.behind(container)
        if self._is_python(container, "__contains__"):
            return
        if issubclass(type(container), dict):
            self._containers.load(container, item)
        else:
            self._state.read(container, item)

    def compute(self, _frame: FrameType, _site: Site, *operands: Any) -> None:
        self._state.read(*operands)

    def compute_in_place(
        self, _frame: FrameType, site: Site | None, target: Any, other: Any
    ) -> None:
        source = self._state.source_of(target)
        if not (source and issubclass(type(target), kinds.MUTABLE_CONTAINERS)):
            self._state.read(target, other)
        elif site and site.detail == "+=" and type(target) is list and type(other) in (list, tuple):
            self._state.iterate(other)
            self._journal.change(source, "extend", tuple(other))
        else:
            raise self._journal.refuse(source, "an operator")

    def hand_over(self, _frame: FrameType, _site: Site, value: Any) -> None:
        """C code may take what a generator yields."""
        if issubclass(type(value), kinds.CONTAINERS):
            self._state.read(value, refusing=False)

    def iterate(self, _frame: FrameType, _site: Site, value: Any) -> None:
        self._state.iterate(value)

    def measure(self, value: Any, *, exact: bool) -> None:
        value = self._state.behind(value)
        source = self._state.source_of(value)
        if source and issubclass(type(value), kinds.CONTAINERS):
            self._state.length(source, exact=exact)
        elif exact or hasattr(type(value), "__len__") or hasattr(type(value), "__bool__"):
            self._state.read(value)

    def test(self, _frame: FrameType, _site: Site | None, value: Any) -> None:
        if type(value) not in kinds.SCALARS:
            self.measure(value, exact=False)

    def match_class(
        self, frame: FrameType, site: Site, subject: Any, kind: Any, names: Any
    ) -> None:
        if isinstance(subject, _SYMBOLS):
            raise NeedsConstantError
        if isinstance(kind, type) and issubclass(type(subject), kind):
            places = self._state.member(kind, "__match_args__")
            for name in (*(() if places is MISSING else places[: site.detail]), *names):
                self._attributes.load(subject, name)

    def _special(self, frame: FrameType, method: Any) -> None:
        self._observer.callees.check(PendingCall(frame, None, method, (), {}))

    def enter(self, frame: FrameType, _site: Site, manager: Any) -> None:
        method = self._state.member(type(manager), "__enter__")
        if method is not MISSING and type(method) is not types.FunctionType:
            self._special(frame, method.__get__(manager))

    def leave(self, frame: FrameType, _site: Site, method: Any, *others: Any) -> None:
        """A `with` block ends by an error."""
        receivers = [other for other in others[:-3] if other is not MISSING]
        self._special(frame, method.__get__(*receivers) if receivers else method)

    def import_module(self, frame: FrameType, site: Site, level: int, names: Any) -> None:
        """A first import happens as it would in eager, and is not repeated."""
        with self._observer.pytorch.as_in_eager(), contextlib.suppress(ImportError):
            __import__(site.detail, frame.f_globals, None, names, level)
        package = frame.f_globals.get("__package__")
        name = importlib.util.resolve_name("." * level + site.detail, package)
        for each in (name, name.partition(".")[0]):
            self._state.item(self._state.namespace(sys.modules), each)

    def make_function(self, _frame: FrameType, _site: Site, code: types.CodeType) -> None:
        self.made.add(id(code))

    def call(self, frame: FrameType, site: Site, first: Any, second: Any, *args: Any) -> None:
        keywords = site.detail
        if keywords is None:
            keywords, args = args[-1], args[:-1]
        kwargs = dict(zip(keywords, args[len(args) - len(keywords) :], strict=True))
        args = args[: len(args) - len(keywords)]
        if first is MISSING:
            pending = PendingCall(frame, site.start + 1, second, args, kwargs)
        else:
            args = args if second is MISSING and CALLEE_IS_LOWEST else (second, *args)
            pending = PendingCall(frame, site.start, first, args, kwargs)
        self._observer.callees.check(pending)

    def call_unpacked(self, frame: FrameType, site: Site, *operands: Any) -> None:
        slot = 0 if CALLEE_IS_LOWEST else 1
        args, kwargs = (*operands[2:], MISSING)[:2]
        self._state.iterate(args)
        self._state.iterate(kwargs)
        if type(args) not in (tuple, list):
            # Unpacking runs the model's code, so the call is made from where that has happened.
            callee = functools.partial(substitutes.call_unpacked, operands[slot])
            _native.set_slot(frame, site.start + slot, callee)
            return
        kwargs = {} if kwargs is MISSING else kwargs
        self._observer.callees.check(
            PendingCall(frame, site.start + slot, operands[slot], args, kwargs)
        )
