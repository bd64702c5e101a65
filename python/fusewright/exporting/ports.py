"""The names, dtypes and shapes of a saved plan's inputs and outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusewright.capture.records import Capture, Viewed
from fusewright.capture.session import Request
from fusewright.core.errors import FusionError
from fusewright.core.sizes import Shape, Varying
from fusewright.core.trees import ATOMS, leaves


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Shape


def _names(tree: Any, name: str) -> list[str]:
    """One for each tensor, from the keys and the places that lead to it."""
    if isinstance(tree, dict | list | tuple):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        pairs = zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True)
        return [n for key, x in pairs for n in _names(x, f"{name}.{key}" if name else str(key))]
    count = sum(isinstance(leaf, torch.Tensor | Viewed) for leaf in leaves(tree))
    return [name] if count == 1 else [f"{name}.{number}" for number in range(count)]


def input_names(model: Callable[..., Any], inputs: tuple[Any, ...]) -> list[str]:
    try:
        named = dict(inspect.signature(getattr(model, "forward", model)).bind(*inputs).arguments)
    except (TypeError, ValueError):
        named = {"input": inputs[0] if len(inputs) == 1 else inputs}
    return _names(named, "")


def ports_of(names: list[str], request: Request, found: Capture) -> list[Port]:
    """`names` are the inputs'. The shapes are in the capture's own symbols."""
    shapes = {item.tensor_number: item.layout.shape for item in found.inputs}
    given = enumerate(zip(names, request.tensors, strict=True))
    ports = [Port(name, tensor.dtype, shapes[number]) for number, (name, tensor) in given]
    result = found.result(request.check(found.checklist) or [])
    outputs = [leaf for leaf in leaves(result) if isinstance(leaf, Viewed | torch.Tensor)]
    dtypes = found.output_dtypes
    if objects := [
        x for x in leaves(result) if not isinstance(x, (Viewed, Varying, torch.Tensor, *ATOMS))
    ]:
        raise FusionError(
            f"cannot export a model that returns a {type(objects[0]).__name__}: return its tensors "
            "instead, or for a cache of `transformers`, set `config.use_cache = False`"
        )
    if not outputs or [getattr(x, "number", None) for x in outputs] != list(range(len(dtypes))):
        raise FusionError("cannot export a model that does not return tensors of its device")
    names = _names(result, "" if isinstance(result, dict) else "output")
    described = zip(names, dtypes, outputs, strict=True)
    return ports + [Port(name, dtype, x.layout.shape) for name, dtype, x in described]  # type: ignore[union-attr]
