"""Runs a model that cannot be one plan as its own Python code, round submodules that are fused."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fusewright.capture.functions import is_capturing
from fusewright.capture.python.observer import observed
from fusewright.capture.python.state import cell_contents

# A module's call goes to this attribute if it is set, as `Module.compile` sets it. Copying and
# pickling leave it out.
_ROUTE = "_compiled_call_impl"
# How far from a function its modules are looked for.
_MOST_DEPTH, _MOST_ITEMS = 3, 64

_this_thread = threading.local()
_routing = threading.Lock()


class _Router:
    """Stands in a module while some thread runs it as a part. Other threads pass through."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.users = module, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parts = getattr(_this_thread, "parts", None)
        if parts is None or is_capturing():
            return observed(self.module._call_impl, *args, **kwargs)
        return parts.fused(self.module)(self.module, *args, **kwargs)


@contextlib.contextmanager
def _routed(modules: Iterable[nn.Module]) -> Iterator[None]:
    with _routing:
        found = [vars(module).setdefault(_ROUTE, _Router(module)) for module in modules]
        routers = [router for router in found if isinstance(router, _Router)]
        for router in routers:
            router.users += 1
    try:
        yield
    finally:
        with _routing:
            for router in routers:
                router.users -= 1
                if not router.users and vars(router.module).get(_ROUTE) is router:
                    del vars(router.module)[_ROUTE]


def _callable_modules(module: nn.Module) -> list[nn.Module]:
    """The module, or what it holds if it is only a list or a table of others."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        return [module]
    return _children(module)


def _children(module: nn.Module) -> list[nn.Module]:
    return [each for child in module.children() for each in _callable_modules(child)]


def _modules_near(value: Any, depth: int = 0) -> list[nn.Module]:
    """The modules that a function may call. One that is missed runs in PyTorch."""
    if isinstance(value, nn.Module):
        return _callable_modules(value)
    if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
        return _children(value.__self__)
    near: list[Any] = []
    if isinstance(value, types.MethodType):
        near = [value.__func__, value.__self__]
    elif isinstance(value, functools.partial):
        near = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        near = [*map(cell_contents, value.__closure__ or ()), *(value.__defaults__ or ())]
        near += map(value.__globals__.get, value.__code__.co_names)
    elif isinstance(value, list | tuple | dict):
        near = (
            list(value.values() if isinstance(value, dict) else value)
            if len(value) <= _MOST_ITEMS
            else []
        )
    elif not isinstance(value, type | types.ModuleType):
        near = list(getattr(value, "__dict__", {}).values())[:_MOST_ITEMS]
    return (
        [m for each in near for m in _modules_near(each, depth + 1)] if depth < _MOST_DEPTH else []
    )


class Parts:
    def __init__(self, fuse: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._fuse = fuse
        self._fused = WeakIdKeyDictionary()

    def fused(self, module: nn.Module) -> Callable[..., Any]:
        """It takes the module as an argument, and so does not keep it alive."""
        if module not in self._fused:
            self._fused[module] = self._fuse(type(module)._call_impl)
        return self._fused[module]  # type: ignore[no-any-return]

    def run(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(target, nn.Module):
            modules = _children(target)
        elif args and isinstance(args[0], nn.Module) and target is type(args[0])._call_impl:
            modules = _children(args[0])
        else:
            given = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
            modules = _modules_near(target) + [
                m for each in given for m in (each, *_children(each))
            ]
        outer, _this_thread.parts = getattr(_this_thread, "parts", None), self
        try:
            with _routed(modules):
                return target(*args, **kwargs)
        finally:
            _this_thread.parts = outer
