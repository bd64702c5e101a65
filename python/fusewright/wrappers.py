"""`fuse`, and the drop-in modules and functions that it returns."""

from __future__ import annotations

import copy
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from fusewright.runtime.fused import Fused, Fuser, Options
from fusewright.runtime.ledger import Ledger, Stats

Model = TypeVar("Model", bound=Callable[..., Any])


class FusedFunction(Fused):
    def __init__(self, fuser: Fuser) -> None:
        functools.update_wrapper(self, fuser.target, updated=())
        super().__init__(fuser)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Binds as a function does, so that `fuse` can decorate a method."""
        binds = instance is not None and isinstance(self._fuser.target, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        return _fuse, (self._fuser.target, self._fuser.options.rng, self._fuser.options.strict)


def _rebuilt_from_model(self: Any, _protocol: int) -> tuple[Any, ...]:
    return self._fused_call.__reduce__()  # type: ignore[no-any-return]


def _deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    return _fuse(*copy.deepcopy(self._fused_call.__reduce__()[1], memo))


def _set_on_model(self: Any, name: str, value: Any) -> None:
    """Calls go through the model, so a new `forward` or class must land on it."""
    setattr(self._fused_model, name, value)


def _plain_instance(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Code that calls `type(self)(...)`, as slicing a Sequential does, gets the model's class."""
    model_class = cls.__bases__[0]
    return model_class(*args, **kwargs) if args or kwargs else object.__new__(model_class)


_fused_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def _fused_class(model_class: type) -> type:
    fused: Any = _fused_classes.get(model_class)
    if fused is None:
        members = {
            "__slots__": ("_fused_call", "_fused_forward", "_fused_model"),
            "__module__": __name__,
            "__new__": _plain_instance,
            "__reduce_ex__": _rebuilt_from_model,
            "__deepcopy__": _deep_copy,
            "__setattr__": _set_on_model,
            "__getattr__": lambda self, name: getattr(self._fused_model, name),
            "__class__": property(lambda self: type(self._fused_model)),
        }
        # With a static cache on a GPU, `generate` of transformers would hand each step to
        # torch.compile, and keep the result on the model.
        if hasattr(model_class, "get_compiled_call"):
            members["get_compiled_call"] = lambda self, *_: self.__call__
        fused = type(model_class)(model_class.__name__, (model_class,), members)
        # Slots are descriptors written in C, so a call reaches the dispatcher with no Python frame.
        fused.__call__, fused.forward = fused._fused_call, fused._fused_forward
        _fused_classes[model_class] = fused
    return cast("type", fused)


def _fuse(model: Callable[..., Any], rng: str, strict: bool) -> Any:
    return fuse_with(model, Options(rng, strict))


def _twin(model: nn.Module, forward: FusedFunction) -> Any:
    twin: Any = object.__new__(_fused_class(type(model)))
    # One dict for both, so whatever is set on either (weights, hooks, modes) holds for both.
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_fused_model", model)
    object.__setattr__(twin, "_fused_forward", forward)
    return twin


def fuse_with(model: Callable[..., Any], options: Options) -> Any:
    if not isinstance(model, nn.Module):
        return FusedFunction(Fuser(model, options))

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return model.forward(*args, **kwargs)

    fused_forward = FusedFunction(Fuser(forward, options))
    with_own_hooks = functools.partial(nn.Module._call_impl, _twin(model, fused_forward))
    fused = _twin(model, fused_forward)
    object.__setattr__(fused, "_fused_call", FusedFunction(Fuser(model, options, with_own_hooks)))
    return fused


def fuser_of(model: object) -> Fuser | None:
    """The state behind something that `fuse` returned."""
    call = model if isinstance(model, Fused) else getattr(model, "_fused_call", None)
    return call._fuser if isinstance(call, Fused) else None


def check_options(model: object, rng: object) -> None:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"expected a module or a function, not {model!r}")
    if rng not in ("torch", "fast"):
        raise ValueError(f'rng is "torch" or "fast", not {rng!r}')


def fuse(model_or_function: Model, *, rng: str = "torch", strict: bool = False) -> Model:
    """Returns a drop-in for a module or function that runs as fused kernels.

    It compiles on first use for each input signature, and shares all its state with the original.

    Args:
        model_or_function: Any callable that takes and returns tensors, in containers or not.
        rng: "torch" draws the numbers that eager PyTorch would. "fast" uses a Philox stream of our
            own, seeded from PyTorch's generator.
        strict: Raise FusionError rather than leave anything to PyTorch but such draws, and
            products that a vendor's library does.
    """
    check_options(model_or_function, rng)
    fuser = fuser_of(model_or_function)
    return cast("Model", _fuse(fuser.target if fuser else model_or_function, rng, bool(strict)))


def stats(fused: object) -> Stats:
    """Says how often a fused model was captured, how many kernels it has, and what fell back.

    Args:
        fused: What `fuse` or `train_step` returned.
    """
    fuser = fuser_of(fused)
    ledger = fuser.options.ledger if fuser else getattr(fused, "_ledger", None)
    if not isinstance(ledger, Ledger):
        raise TypeError(f"expected what fuse or train_step returned, not {type(fused).__name__}")
    return ledger.stats()
