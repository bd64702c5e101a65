"""Sorts objects by how a capture can know them."""

from __future__ import annotations

import collections
import contextvars
import datetime
import enum
import functools
import gc
import operator
import re
import types
import weakref
from typing import Any

import numpy as np
import torch

from fusewright import _native

# Stands for an attribute, an item or a member that is not there.
MISSING: Any = _native.MISSING

C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Subclasses come before their bases.
MUTABLE_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
CONTAINERS = (*MUTABLE_CONTAINERS, tuple, frozenset)
MEMOISED = type(functools.cache(len))

SCALARS = frozenset(
    (type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range)
) | {torch.dtype, torch.device, torch.layout, torch.memory_format}
# Nothing that these hold can change, or it is guarded where it is read, as a class's member is.
_CONSTANTS = (
    *(type, types.ModuleType, types.CodeType, types.GenericAlias, types.UnionType, re.Pattern),
    *(*C_METHODS, *C_FIELDS, np.dtype, np.ufunc, np.number, np.bool_, torch.finfo, torch.iinfo),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, datetime.date, datetime.timedelta),
    *(contextvars.ContextVar, torch.Generator, torch.jit.ScriptFunction, type(np.sum)),
)
# These are known by their identity. The attributes named here never change.
FIXED_PARTS: dict[type, tuple[str, ...]] = {
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    **dict.fromkeys((enum.Enum, frozenset, int, float, str, bytes, MEMOISED), ()),
    **dict.fromkeys((operator.attrgetter, operator.itemgetter, operator.methodcaller), ()),
}
FIXED = tuple(FIXED_PARTS)
# C code can read nothing in an instance of these that the observer does not follow.
_TRANSPARENT = (
    *(object, types.SimpleNamespace, types.FunctionType, types.MethodType, types.CellType),
    *(functools.partial, weakref.ref, collections.defaultdict, *CONTAINERS, *FIXED),
)
_IMMUTABLE_TYPE = 1 << 8


def is_c_enum(kind: type) -> bool:
    return "__entries" in vars(kind)


def is_free_function(function: Any) -> bool:
    """Whether a function written in C is bound to no instance. pybind11 binds each to a record."""
    owner = function.__self__
    return (
        owner is None
        or (isinstance(owner, types.ModuleType) and function.__name__[:2] != "__")
        or type(owner).__name__.startswith(("PyCapsule", "pybind11_detail"))
    )


def is_constant(value: Any) -> bool:
    """Whether comparing the object with itself, as it was, is all that it takes to guard it."""
    kind = type(value)
    if kind in SCALARS or value is MISSING:
        return True
    if kind in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, C_FUNCTIONS):
        return is_free_function(value) or is_constant(value.__self__)
    return issubclass(kind, _CONSTANTS) or is_c_enum(kind)


def can_change(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _is_written_in_c(kind: type) -> bool:
    return not can_change(kind) or any(
        (isinstance(member, C_METHODS) and member.__objclass__ is kind)
        or (isinstance(member, types.BuiltinFunctionType) and member.__self__ is kind)
        for member in vars(kind).values()
    )


_c_bases: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def c_base(kind: type) -> type:
    """The class, written in C, whose layout the instances have."""
    if kind not in _c_bases:
        order = enumerate(kind.__mro__)
        _c_bases[kind] = next(position for position, base in order if _is_written_in_c(base))
    return kind.__mro__[_c_bases[kind]]


def is_opaque(kind: type) -> bool:
    """Whether instances have state that only C code can see, as an iterator or a file has."""
    return c_base(kind) not in _TRANSPARENT and not issubclass(kind, (tuple, BaseException))


def container_base(container: Any) -> Any:
    """The class whose methods act on the contents, whatever a subclass has overridden."""
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def contents_of(container: Any) -> Any:
    """A plain copy: a dict of a dict, and a list of any other container."""
    base = container_base(container)
    if issubclass(base, dict):
        return {key: dict.__getitem__(container, key) for key in base.__iter__(container)}
    return list(base.__iter__(container))


def class_namespace(kind: type) -> dict[str, Any]:
    """The dict behind a class's read-only view of it."""
    [namespace] = gc.get_referents(type.__dict__["__dict__"].__get__(kind))
    return namespace  # type: ignore[no-any-return]
