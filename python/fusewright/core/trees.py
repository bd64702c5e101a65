"""Takes nested arguments and results apart, and puts them together again."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import torch

ATOMS = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class Leaf:
    """Marks a dataclass of ours that stands in a tree for a value."""


def _children(node: Any) -> tuple[Hashable, list[Any]] | None:
    """A container's labels and contents, or None for a leaf."""
    if isinstance(node, torch.Tensor | Leaf):
        return None
    if isinstance(node, tuple | list) and not getattr(node, "__dict__", None):
        return len(node), list(node)
    if isinstance(node, slice):
        return 3, [node.start, node.stop, node.step]
    if isinstance(node, dict):
        extra = getattr(node, "__dict__", {})
        extra = {} if extra is node else extra
        return (tuple(node), tuple(extra)), [*node.values(), *extra.values()]
    if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
        names = tuple(getattr(node, "__dict__", None) or (f.name for f in dataclasses.fields(node)))
        return ((), names), [getattr(node, name) for name in names]
    if isinstance(node, SimpleNamespace):
        return ((), tuple(vars(node))), list(vars(node).values())
    return None


def _rebuilt(model: Any, labels: Any, children: list[Any]) -> Any:
    if isinstance(model, slice):
        return slice(*children)
    if isinstance(model, tuple | list):
        return model._make(children) if hasattr(model, "_make") else type(model)(children)
    keys, names = labels
    if type(model) is dict:
        return dict(zip(keys, children, strict=True))
    rebuilt = copy.copy(model)
    for key, child in zip(keys, children, strict=False):
        rebuilt[key] = child
    for name, child in zip(names, children[len(keys) :], strict=True):
        object.__setattr__(rebuilt, name, child)
    if getattr(model, "__dict__", None) is model:
        rebuilt.__dict__ = rebuilt
    return rebuilt


def map_leaves(function: Callable[[Any], Any], node: Any) -> Any:
    """A copy of the containers in `node`, with `function` applied to all else, depth first."""
    split = _children(node)
    if split is None:
        return function(node)
    labels, children = split
    return _rebuilt(node, labels, [map_leaves(function, child) for child in children])


def leaves(node: Any) -> list[Any]:
    split = _children(node)
    return [node] if split is None else [leaf for child in split[1] for leaf in leaves(child)]


def tensors_in(node: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(node) if isinstance(leaf, torch.Tensor)]
