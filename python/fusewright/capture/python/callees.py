"""Decides on each call that the model makes.

Python code needs no decision, since it is observed as it runs. What is written in C is known here,
with what it reads and writes, or else it stops the capture.
"""

from __future__ import annotations

import _thread
import abc
import collections
import contextvars
import functools
import logging
import operator
import re
import types
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from fusewright import _native
from fusewright.capture.python import kinds, pure, substitutes
from fusewright.capture.python.calls import PendingCall
from fusewright.capture.python.frames import transparent
from fusewright.capture.python.kinds import MISSING
from fusewright.core.errors import UncapturableError

if TYPE_CHECKING:
    from fusewright.capture.python.observer import Observer

Rule = Callable[[PendingCall], None]

# What eager has where a capture has a symbol or a fake.
_EAGER_TYPES: dict[type, type] = {
    torch.SymInt: int,
    torch.SymFloat: float,
    torch.SymBool: bool,
    FakeTensor: torch.Tensor,
}
_LOCKS = (_thread.LockType, _thread.RLock)  # type: ignore[attr-defined]
_FORMATS_ATTRIBUTE = re.compile(r"{[^{}:!]*\.")


def _name(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__name__)
    module = getattr(function, "__module__", None)
    return name if module in (None, "builtins") else f"{module.lstrip('_')}.{name}"


def refusal(function: Any) -> UncapturableError:
    return UncapturableError(f"the model calls {_name(function)}")


def _holds_symbol(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_symbol, value))
    return isinstance(value, torch.SymInt | torch.SymFloat)


class Callees:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._state = observer, observer.state
        self._attributes = observer.attributes
        self.locks_held = 0
        self.set_variables: set[contextvars.ContextVar[Any]] = set()
        rules: dict[Any, Rule] = {
            getattr: self._getattr,
            hasattr: self._getattr,
            setattr: lambda call: self._attributes.store(*call.args),
            delattr: lambda call: self._attributes.store(call.args[0], call.args[1], MISSING),
            vars: self._vars,
            locals: self._vars,
            isinstance: self._isinstance,
            issubclass: lambda call: self._subclass(*call.args),
            len: self._len,
            bool: lambda call: observer.instructions.test(call.frame, None, *call.args[:1] or [0]),
            id: self._id,
            type: self._type,
            iter: self._iter,
            warnings.warn: self._warn,
            substitutes.hand_over: lambda call: self._state.read(*call.args),
            **dict.fromkeys(pure.QUERIES, self._query),
            **dict.fromkeys((re._compile, logging.Logger.isEnabledFor), self._query),  # type: ignore[attr-defined]
            **dict.fromkeys(pure.READING_NOTHING, lambda _: None),
            **dict.fromkeys(pure.ITERATING, self._iterating),
            **dict.fromkeys(pure.CALLING, self._calling),
            **observer.pytorch.rules(),
        }
        self._rules = {id(function): (rule, function) for function, rule in rules.items()}

    def check(self, call: PendingCall) -> None:
        function = call.function
        kind = type(function)
        if found := self._rules.get(id(function)):
            found[0](call)
        elif kind is types.FunctionType:
            return
        elif kind is types.MethodType:
            self._state.source_of(function)
            call.unbind(function.__func__, function.__self__)
            self.check(call)
        elif issubclass(kind, kinds.C_METHODS):
            self._method(call)
        elif issubclass(kind, kinds.C_FUNCTIONS) and kinds.is_free_function(function):
            self._function(call)
        elif issubclass(kind, kinds.C_FUNCTIONS):
            self._state.source_of(function)
            call.unbind(function, function.__self__)
            self._method(call)
        else:
            self._instance(call, self._state.member(kind, "__call__"))

    def _read_arguments(self, call: PendingCall) -> None:
        self._state.read(*call.args, *call.kwargs.values())

    def _function(self, call: PendingCall) -> None:
        function = call.function
        if function.__name__ == "__new__":
            self._new(call)
        elif pure.is_pure_function(function):
            self._read_arguments(call)
        elif name := pure.writing_operator(function):
            self._operator(call, name)
        elif not self._observer.pytorch.check_function(call):
            raise refusal(function)

    def _operator(self, call: PendingCall, name: str) -> None:
        instructions = self._observer.instructions
        if name == "getitem":
            instructions.load_item(call.frame, None, *call.args)
        elif name in ("setitem", "delitem"):
            instructions.store_item(call.frame, None, (*call.args, MISSING)[2], *call.args[:2])
        else:
            instructions.compute_in_place(call.frame, None, *call.args)

    def _instance(self, call: PendingCall, method: Any) -> None:
        """Calls an object, or a class, whose class has this `__call__`."""
        callee = call.function
        kind, base = type(callee), getattr(method, "__objclass__", None)
        if type(method) is types.FunctionType or method is MISSING:
            return
        if base and issubclass(base, type):
            self._construct(call)
        elif base is functools.partial:
            call.redirect(functools.partial(substitutes.call_partial, callee))
        elif base is staticmethod:
            call.redirect(functools.partial(substitutes.call_static, callee))
        elif base is kinds.MEMOISED:
            self._memoised(call)
        elif base is weakref.ref:
            self._state.read(callee)
        elif base is _native.Dispatcher:
            call.redirect(functools.partial(substitutes.call_wrapped, callee))
        elif getattr(method, "__name__", "") == "_fused_call":
            call.redirect(functools.partial(substitutes.call_fused_module, callee))
        elif base in (operator.attrgetter, operator.itemgetter, operator.methodcaller):
            self._getter(call)
        elif kind is torch._C.ScriptFunction and hasattr(callee, "_torchdynamo_inline"):
            # TorchScript may go round the dispatcher, so the function that it compiled runs.
            call.redirect(functools.partial(substitutes.call_scripted, callee))
        elif pure.is_numpy(callee):
            self._read_arguments(call)
        elif kind.__name__ == "instancemethod":
            call.function = callee.__func__
            self.check(call)
        elif not self._observer.pytorch.check_function(call):
            raise refusal(callee)

    def _getter(self, call: PendingCall) -> None:
        kind, parts = call.function.__reduce__()
        if kind is operator.attrgetter:
            call.redirect(functools.partial(substitutes.get_attributes, parts))
        elif kind is operator.itemgetter and kinds.is_constant(parts):
            call.redirect(functools.partial(substitutes.get_items, parts))
        elif kind is operator.methodcaller and kinds.is_constant(parts):
            call.redirect(functools.partial(substitutes.call_method, parts[0], parts[1:]))
        else:
            raise refusal(kind)

    def _construct(self, call: PendingCall) -> None:
        kind = call.function
        methods = [self._state.member(kind, name) for name in ("__new__", "__init__")]
        if self._observer.pytorch.check_class(call):
            return
        if not pure.is_pure_class(kinds.c_base(kind)):
            raise refusal(kind)
        # A C class that is given Python's `__init__` may still read its arguments in `__new__`.
        in_c = [not isinstance(method, types.FunctionType | staticmethod) for method in methods]
        if in_c[1] or (in_c[0] and not issubclass(kind, kinds.MUTABLE_CONTAINERS)):
            self._read_for(kind, call.args, call.kwargs)

    def _read_for(self, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What a class written in C reads, to make an instance."""
        base = kinds.c_base(kind)
        if issubclass(base, pure.HOLDERS) or base is object:
            return
        if base is collections.defaultdict:
            args = args[1:]
        is_copy = issubclass(base, dict) and args and isinstance(args[0], dict)
        if is_copy or (base in kinds.CONTAINERS and not issubclass(base, dict)):
            for argument in args[:1]:
                self._state.iterate(argument)
        else:
            self._state.read(*args, *(() if issubclass(base, dict) else kwargs.values()))

    def _new(self, call: PendingCall) -> None:
        kind = call.args[0]
        if not pure.is_pure_class(kinds.c_base(kind)):
            raise refusal(kind)
        self._read_for(kind, call.args[1:], call.kwargs)

    def _method(self, call: PendingCall) -> None:
        """The receiver is the first argument."""
        name, (receiver, *args) = call.function.__name__, call.args
        kind, base = type(receiver), getattr(call.function, "__objclass__", None)
        if name == "__getattribute__":
            self._attributes.load_as(base or object, receiver, *args)
        elif name in ("__setattr__", "__delattr__"):
            self._attributes.store_plain(receiver, *(*args, MISSING)[:2])
        elif base is object and name not in (
            "__reduce_ex__",
            "__reduce__",
            "__getstate__",
            "__dir__",
        ):
            return
        elif name in ("__reduce_ex__", "__getstate__") and not issubclass(kind, torch.Tensor):
            self._pickled(receiver)
        elif self._observer.pytorch.check_method(call):
            return
        elif issubclass(kind, type):
            self._class_method(call, name)
        elif issubclass(kind, kinds.MUTABLE_CONTAINERS):
            self._container_method(call, name)
        elif (shown := self._state.behind(receiver)) is not receiver:
            self._observer.containers.call(name, shown, *args)
        elif kind is contextvars.ContextVar:
            self._variable(call, name)
        elif kind in _LOCKS and name in ("__enter__", "__exit__", "acquire", "release"):
            self._lock(call, name)
        elif name == "__get__" and issubclass(kind, (types.FunctionType, *kinds.FIXED)):
            self._read_arguments(call)
        elif name in ("format", "format_map") and _FORMATS_ATTRIBUTE.search(receiver):
            raise UncapturableError(
                "the model formats an attribute by str.format", "use an f-string"
            )
        elif pure.is_pure_method(kind, name):
            self._read_arguments(call)
        else:
            raise UncapturableError(f"the model calls {kind.__name__}.{name}")

    def _container_method(self, call: PendingCall, name: str) -> None:
        if name == "sort" and not self._state.source_of(call.args[0]):
            self._calling(call)
        elif substitute := self._observer.containers.call(name, *call.args):
            call.redirect(substitute)

    def _class_method(self, call: PendingCall, name: str) -> None:
        owner = call.args[0]
        if name == "__new__":
            call.args = call.args[1:]
            self._new(call)
        elif name == "__call__":
            call.function, call.args = owner, call.args[1:]
            self._construct(call)
        elif name == "__subclasses__":
            call.answer(self._state.query(type.__subclasses__, owner))
        elif name in (
            "__instancecheck__",
            "__subclasscheck__",
            "__init_subclass__",
            "mro",
            "__or__",
        ):
            return
        elif pure.is_pure_method(owner, name):
            self._read_arguments(call)
        else:
            raise UncapturableError(f"the model calls {owner.__name__}.{name}")

    def _pickled(self, value: Any) -> None:
        """`copy` takes an object apart by pickle's methods."""
        if source := self._state.source_of(value):
            if kinds.is_opaque(type(value)) or isinstance(value, kinds.CONTAINERS):
                self._state.read(value)
            if space := self._state.attributes_of(source):
                self._state.iterate(space.value)
            for base in type(value).__mro__:
                for name, member in vars(base).items():
                    if type(member) is types.MemberDescriptorType:
                        self._attributes.load_as(object, value, name)

    def _len(self, call: PendingCall) -> None:
        """`len` would turn a tensor's symbolic length into a number."""
        self._observer.instructions.measure(call.args[0], exact=True)
        if isinstance(call.args[0], torch.Tensor):
            call.redirect(substitutes.length)

    def _getattr(self, call: PendingCall) -> None:
        owner, name = call.args[:2]
        if isinstance(name, str):
            self._attributes.load(owner, name)

    def _vars(self, call: PendingCall) -> None:
        if call.args:
            self._attributes.load(call.args[0], "__dict__")
        else:
            self._observer.instructions.load_closure(call.frame)

    def _type(self, call: PendingCall) -> None:
        if len(call.args) != 1:
            raise UncapturableError("the model defines a class", "define it beforehand")
        kind = type(self._observer.pytorch.real_of(call.args[0]))
        call.answer(_EAGER_TYPES.get(kind, kind))

    def _isinstance(self, call: PendingCall) -> None:
        value, wanted = call.args
        if wanted is FakeTensor:
            # Libraries ask this to learn whether they may look at values. No tensor here has any.
            call.answer(isinstance(value, torch.Tensor))
        elif (real := self._observer.pytorch.real_of(value)) is not value:
            call.answer(isinstance(real, wanted))
        elif _holds_symbol(value) and not isinstance(value, tuple):
            call.answer(isinstance(value, wanted) or issubclass(_EAGER_TYPES[type(value)], wanted))
        else:
            self._subclass(type(value), wanted)

    def _subclass(self, kind: Any, wanted: Any) -> None:
        """An abstract class can gain a subclass by `register`, and never loses one."""
        for each in wanted if isinstance(wanted, tuple) else (wanted,):
            is_open = isinstance(each, abc.ABCMeta) and not each.__module__.startswith(pure.CLOSED)
            if is_open and isinstance(kind, type) and not issubclass(kind, each):
                self._state.query(issubclass, kind, each)

    def _id(self, call: PendingCall) -> None:
        if source := self._state.source_of(call.args[0]):
            self._state.field(source, id)

    def _iter(self, call: PendingCall) -> None:
        (self._iterating if len(call.args) == 1 else self._calling)(call)

    def _iterating(self, call: PendingCall) -> None:
        for argument in call.args:
            self._state.iterate(argument)

    def _calling(self, call: PendingCall) -> None:
        """C code such as `map` calls what it is given, which must go through observed code."""
        function = call.function
        if call.args and function.__name__ == "sort":
            function = list.sort

        def watched(given: Any) -> Any:
            is_function = callable(given) and not hasattr(type(given), "__iter__")
            return functools.partial(substitutes.call_for_c, given) if is_function else given

        @transparent
        def substitute(*args: Any, **kwargs: Any) -> Any:
            return function(*map(watched, args), **{k: watched(v) for k, v in kwargs.items()})

        self._state.read(*(argument for argument in call.args if watched(argument) is argument))
        if any(watched(given) is not given for given in (*call.args, *call.kwargs.values())):
            call.redirect(substitute)

    def _query(self, call: PendingCall) -> None:
        """The answer is found now, and again at each call."""
        for argument in (*call.args, *call.kwargs.values()):
            if not kinds.is_constant(argument):
                if not self._state.source_of(argument):
                    raise refusal(call.function)
                self._state.fix(argument)
        with self._observer.pytorch.as_in_eager():
            call.answer(self._state.query(call.function, *call.args, **call.kwargs))

    def _memoised(self, call: PendingCall) -> None:
        """What an lru_cache holds is state, which a call with the same arguments reads."""
        if call.function.cache_parameters()["maxsize"] == 0:
            call.redirect(functools.partial(substitutes.call_wrapped, call.function))
        elif not _holds_symbol((*call.args, *call.kwargs.values())):
            # Otherwise it raises, since a symbol has no hash. The caller may be ready for that.
            self._query(call)

    def _variable(self, call: PendingCall, name: str) -> None:
        """The capture runs in a copy of the context, which takes what is set."""
        if name == "get":
            self._observer.read_variable(call.args[0])
        else:
            self.set_variables.add(call.args[0])

    def _lock(self, call: PendingCall, name: str) -> None:
        if name in ("acquire", "release"):
            raise UncapturableError("the model takes a lock", "take it round the fused call")
        # A cached_property holds one while it is computed.
        if call.frame.f_globals.get("__name__") != "functools":
            self.locks_held += 1 if name == "__enter__" else -1

    def _warn(self, call: PendingCall) -> None:
        def described(message: Any, category: Any = None, stacklevel: int = 1, **_: Any) -> Any:
            kind = type(message) if isinstance(message, Warning) else category or UserWarning
            return str(message), kind, stacklevel

        text, category, level = described(*call.args, **call.kwargs)
        frame = call.frame
        while level > 1 and frame.f_back and frame.f_back.f_trace_opcodes:
            frame, level = frame.f_back, level - 1
        space = frame.f_globals
        place = frame.f_code.co_filename, frame.f_lineno, space.get("__name__", "<string>")
        self._observer.journal.repeat(functools.partial(_warn_from, space), text, category, *place)
        call.answer(None)


def _warn_from(space: dict[str, Any], *details: Any) -> None:
    warn: Any = warnings.warn_explicit
    warn(*details, registry=space.setdefault("__warningregistry__", {}))
