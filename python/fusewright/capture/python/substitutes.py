"""Python versions of C functions that call or change what they are given.

The observer has these run in their place, and watches them as it does the model's code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_NO_DEFAULT = object()


def call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_unpacked(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_for_c(function: Callable[..., Any], /, *args: Any) -> Any:
    """Stands between C code, such as `map`, and the function that it calls."""
    return hand_over(function(*args))


def hand_over(result: Any) -> Any:
    """The observer takes a call of this for C code reading the result."""
    return result


def call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


def call_scripted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function._torchdynamo_inline(*args, **kwargs)


def call_static(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method.__func__(*args, **kwargs)


def call_wrapped(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.__wrapped__(*args, **kwargs)


def call_fused_module(fused: Any, /, *args: Any, **kwargs: Any) -> Any:
    return fused._fused_call(*args, **kwargs)


def length(value: Any, /) -> Any:
    return type(value).__len__(value)


def get_attributes(paths: tuple[str, ...], owner: Any) -> Any:
    values = []
    for path in paths:
        value = owner
        for name in path.split("."):
            value = getattr(value, name)
        values.append(value)
    return values[0] if len(paths) == 1 else tuple(values)


def get_items(keys: tuple[Any, ...], container: Any) -> Any:
    return container[keys[0]] if len(keys) == 1 else tuple(container[key] for key in keys)


def call_method(name: str, args: tuple[Any, ...], owner: Any) -> Any:
    return getattr(owner, name)(*args)


def update(base: Any, container: Any, other: Any = (), /, **named: Any) -> None:
    pairs = [(key, other[key]) for key in other.keys()] if hasattr(other, "keys") else other  # noqa: SIM118
    for key, value in [*pairs, *named.items()]:
        base.__setitem__(container, key, value)


def setdefault(base: Any, container: Any, key: Any, default: Any = None) -> Any:
    if not dict.__contains__(container, key):
        base.__setitem__(container, key, default)
    return dict.__getitem__(container, key)


def pop(base: Any, container: Any, key: Any, default: Any = _NO_DEFAULT) -> Any:
    if not dict.__contains__(container, key):
        if default is _NO_DEFAULT:
            raise KeyError(key)
        return default
    value = dict.__getitem__(container, key)
    base.__delitem__(container, key)
    return value


def extend(method: Any, container: Any, items: Any) -> None:
    method(container, tuple(items))


class Defaulting:
    """Stands for a defaultdict that is about to be asked for a key that it lacks."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def __getitem__(self, key: Any) -> Any:
        self.container[key] = value = self.container.default_factory()
        return value
