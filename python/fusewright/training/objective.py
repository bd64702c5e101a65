"""The loss of a call: which arguments the model takes, and which value is differentiated."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fusewright.capture.python.observer import observed
from fusewright.core.trees import tensors_in

_Parameter = inspect.Parameter
_REMEDY = "Have the model return its loss first, or give train_step a `loss` function"


def loss_in(outputs: Any) -> torch.Tensor:
    is_mapping = isinstance(outputs, Mapping)
    named = outputs.get("loss") if is_mapping else getattr(outputs, "loss", None)
    tensors = [named] if isinstance(named, torch.Tensor) else tensors_in(outputs)
    if not tensors:
        raise TypeError(f"train_step finds no loss in a {type(outputs).__name__}. {_REMEDY}")
    if tensors[0].numel() != 1:
        raise RuntimeError(
            "train_step differentiates only scalar outputs, and the loss here has shape "
            f"{tuple(tensors[0].shape)}. {_REMEDY}"
        )
    return tensors[0]


class Share(NamedTuple):
    """The arguments that a model takes. None stands for all."""

    positional: int | None = None
    names: frozenset[str] | None = None

    @staticmethod
    def of(model: Callable[..., Any]) -> Share:
        function = model.forward if isinstance(model, torch.nn.Module) else model
        kinds = {name: each.kind for name, each in inspect.signature(function).parameters.items()}
        positional = sum(kind <= _Parameter.POSITIONAL_OR_KEYWORD for kind in kinds.values())
        return Share(
            None if _Parameter.VAR_POSITIONAL in kinds.values() else positional,
            None if _Parameter.VAR_KEYWORD in kinds.values() else frozenset(kinds),
        )


class Objective(NamedTuple):
    model: Callable[..., Any]
    loss: Callable[..., Any] | None
    share: Share

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        count, names = self.share
        named = {name: x for name, x in kwargs.items() if names is None or name in names}
        outputs = observed(self.model, *args[:count], **named)
        return outputs if self.loss is None else observed(self.loss, outputs, *args, **kwargs)
