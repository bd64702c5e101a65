"""Tells whose code a frame runs, and so how the observer treats it."""

from __future__ import annotations

import enum
import sysconfig
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch.autograd.function import BackwardCFunction

from fusewright.capture.python import substitutes

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGES = {"torch", "functorch", "fusewright", "numpy", "sympy", "mpmath", "typing_extensions"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen "
# The machinery of tracing, which eager does not run; and code that the tracer accounts for whole.
_UNOBSERVED_MODULES = (
    *("fusewright.capture.", "fusewright.core.storage.", "fusewright.core.symbols."),
    *("fusewright.mcmc.", "fusewright.runtime.parts.", "fusewright.training."),
    *("torch._subclasses.", "torch.fx.experimental.", "torch.utils._device."),
    "torch._library.simple_registry.",
    *("torch.autograd.profiler.", "sympy.", "abc.", "importlib._bootstrap.", "_frozen_importlib."),
)
_UNOBSERVED_CODE = ("SymInt.", "SymFloat.", "SymBool.", "Tensor.__hash__", "_are_we_tracing")
# The libraries' finalizers run when the tracer's objects die, in the midst of the model's code.
_FINALIZERS = (
    ".__del__",
    "__init__.<locals>.remove",
    "__init__.<locals>._remove",
    "finalize.__call__",
)
# Work that a fused call would not do. Each would be stopped further in, under an obscure name.
_SIDE_EFFECTS = {
    "concurrent.futures": "hands work to another thread",
    "importlib": "imports a module by importlib",
    "multiprocessing": "talks to another process",
    "queue": "uses a queue",
    "random": "draws from `random`",
    "threading": "works with threads",
    "torch._tensor_str": "prints a tensor",
    "torch.distributed.fsdp": "is a parallel wrapper: fuse the module inside it",
    "torch.nn.parallel": "is a parallel wrapper: fuse the module inside it",
    "torch.random": "seeds or saves the generator",
    "torch.cuda.random": "seeds or saves the generator",
}
_HARMLESS_CODE = {"current_thread", "main_thread"}

# What these call is observed, wherever they were called from.
_ENTRIES = {
    function.__code__
    for function in (
        substitutes.call,
        BackwardCFunction.apply,
        getattr(BackwardCFunction, "apply_boxed", BackwardCFunction.apply),
    )
}
_transparent: set[CodeType] = set()


class Treatment(enum.Enum):
    # Observed if its caller is.
    OBSERVED = enum.auto()
    # Observed, whoever calls it.
    ENTRY = enum.auto()
    UNOBSERVED = enum.auto()
    # Not observed, but it reads its arguments as C code would.
    OPERATOR = enum.auto()


def transparent(function: Function) -> Function:
    """Marks a function of ours that is not observed, though what it calls directly is."""
    _transparent.add(function.__code__)
    return function


def is_called_by_observed(frame: FrameType) -> bool:
    caller = frame.f_back
    while caller and not caller.f_trace_opcodes and caller.f_code in _transparent:
        caller = caller.f_back
    return bool(caller and caller.f_trace_opcodes)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(frame: FrameType) -> bool:
    """Whether the code is ours, PyTorch's or Python's. A user's file may have any name."""
    file = frame.f_code.co_filename
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or module_of(frame).partition(".")[0] in _PACKAGES


def treatment_of(frame: FrameType) -> Treatment:
    code, module = frame.f_code, f"{module_of(frame)}."
    if code in _ENTRIES:
        return Treatment.ENTRY
    if not is_library(frame) or frame.f_globals is vars(substitutes):
        return Treatment.OBSERVED
    if module == "torch._ops.":
        return Treatment.OPERATOR
    is_hidden = module.startswith(_UNOBSERVED_MODULES) or code.co_qualname.startswith(
        _UNOBSERVED_CODE
    )
    return (
        Treatment.UNOBSERVED
        if is_hidden or code.co_qualname.endswith(_FINALIZERS)
        else Treatment.OBSERVED
    )


def side_effect_of(frame: FrameType) -> str | None:
    """What the model does by running this code, if a fused call could not."""
    module, name = f"{module_of(frame)}.", frame.f_code.co_name
    if not is_library(frame) or name in _HARMLESS_CODE:
        return None
    if module == "logging." and name == "_log":
        return "logs a message"
    return next(
        (what for where, what in _SIDE_EFFECTS.items() if module.startswith(f"{where}.")), None
    )


def source_line(frame: FrameType | None) -> str:
    """Where the traced model is: in the user's code, or failing that in a torch.nn module."""
    found = ""
    while frame and module_of(frame) != "fusewright.capture.session":
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if not is_library(frame):
            return place
        if not found and module_of(frame).startswith("torch.nn.modules"):
            found = place
        frame = frame.f_back
    return found


def line_of_error(error: BaseException) -> str:
    places = [place for place in traceback.walk_tb(error.__traceback__) if not is_library(place[0])]
    return f"{places[-1][0].f_code.co_filename}:{places[-1][1]}" if places else ""
