"""The C functions and classes whose results depend on their arguments alone, and which change
nothing but objects that the call made."""

from __future__ import annotations

import _abc  # type: ignore[import-not-found]
import _thread
import bisect
import builtins
import functools
import importlib
import itertools
import operator
import os
import sys
import types
import weakref
from typing import Any

import torch

from fusewright.capture.python.kinds import c_base

# These do not look into their arguments.
READING_NOTHING = (
    *(callable, globals, super, sys.exc_info, sys.exception, sys.intern, operator.is_),
    *(operator.is_not, _abc._abc_instancecheck, _abc._abc_subclasscheck, _abc.get_cache_token),
)
# These iterate over their arguments, and do not look into the items.
ITERATING = (enumerate, zip, reversed, next, itertools.chain, itertools.islice, itertools.pairwise)
# These call a function among their arguments.
CALLING = (
    *(map, filter, sorted, min, max, functools.reduce, itertools.accumulate, itertools.dropwhile),
    *(itertools.filterfalse, itertools.groupby, itertools.starmap, itertools.takewhile),
    *(bisect.bisect_left, bisect.bisect_right),
)
# These read state that seldom changes, and are safe to call again.
QUERIES = (
    importlib.import_module,
    os.getpid,
    _thread.get_ident,
    sys.getrecursionlimit,
    sys.getfilesystemencoding,
    torch.cuda.get_device_capability,
    torch.cuda.get_device_name,
    torch.cuda.is_bf16_supported,
)
# These keep their arguments, and do not look into them.
HOLDERS = (
    *(BaseException, functools.partial, property, slice, staticmethod, classmethod),
    *(types.MethodType, types.SimpleNamespace, weakref.ref, itertools.repeat),
)
# Modules whose abstract classes gain no subclasses that were not so from the start.
CLOSED = ("collections", "numbers", "os", "typing")

_BUILTINS = "abs all any ascii bin chr divmod format hash hex oct ord pow repr round sum"
OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_MODULES = {"_operator", "_sre", "_string", "_struct", "cmath", "math", "unicodedata"}
_CLASS_MODULES = {
    *("builtins", "collections", "_collections", "datetime", "decimal", "functools", "itertools"),
    *("operator", "re", "torch.return_types", "types", "typing", "weakref"),
}
_TORCH_CLASSES = (torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo, torch.layout)
_IN_PLACE = {f"i{name}" for name in (*OPERATORS.split(), "concat")}
_READS_THE_WORLD = {
    *("datetime64", "dump", "fromfile", "_load_from_filelike", "now", "tofile", "today", "utcnow"),
}
# Their instances are programs, or ways to reach one.
_PROGRAMS = (type, types.ModuleType, types.FrameType, types.CellType, types.FunctionType)


def _is_in_numpy(module: Any) -> bool:
    return isinstance(module, str) and f"{module}.".startswith("numpy.") and "random" not in module


def is_numpy(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return _is_in_numpy(type(function).__module__) and name not in _READS_THE_WORLD


def writing_operator(function: Any) -> str | None:
    """The name of a function of `operator` that must be treated as its instruction is."""
    name = function.__name__
    writes = name in _IN_PLACE or name in ("getitem", "setitem", "delitem")
    return name if function.__module__ == "_operator" and writes else None


def is_pure_function(function: Any) -> bool:
    name, module = function.__name__, function.__module__
    if module == "builtins":
        return name in _BUILTINS.split() and getattr(builtins, name) is function
    if module is None:
        return bool(name == "maketrans")
    if module in _MODULES or module.startswith(("math.", "_math")):
        return name != "call" and not writing_operator(function)
    return _is_in_numpy(module) and name not in _READS_THE_WORLD


def is_pure_class(kind: type) -> bool:
    """Of a class written in C."""
    if issubclass(kind, _PROGRAMS) or kind.__name__ in _READS_THE_WORLD:
        return False
    return (
        kind.__module__ in _CLASS_MODULES
        or kind in _TORCH_CLASSES
        or issubclass(kind, BaseException)
        or _is_in_numpy(kind.__module__)
    )


def is_pure_method(kind: type, name: str) -> bool:
    return name not in _READS_THE_WORLD and is_pure_class(c_base(kind))
