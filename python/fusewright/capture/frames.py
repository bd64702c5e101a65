"""Tells the user's code from the libraries' that run it."""

import sys
from types import FrameType

_LIBRARIES = {"torch", "functorch", "fusewright", "numpy", "sympy", "mpmath", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names


def is_library(module: object) -> bool:
    """Whether a module's name is that of code which is taken not to change while a program runs."""
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def source_line(frame: FrameType | None) -> str:
    """Where the traced model is: in the user's code, or failing that in a torch.nn module."""
    found = ""
    while frame and module_of(frame) != "fusewright.capture.session":
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if not is_library(module_of(frame)):
            return place
        if not found and module_of(frame).startswith("torch.nn.modules"):
            found = place
        frame = frame.f_back
    return found
