"""The backend of `torch.compile(model, backend="fusewright")`."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from fusewright.wrappers import fuse

# With a tensor of rank 1 or more, these treat a float as they do a float64 scalar on the CPU.
_ARITHMETIC = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv),
    *(torch.add, torch.sub, torch.mul, torch.div, "add", "sub", "mul", "div"),
}
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _read_sizes_from_tensors(graph: fx.Graph) -> None:
    """Dynamo passes a symbolic size as a number, each value of which would need a capture."""
    inputs = _placeholders(graph)
    axes = {
        size.node.expr: (node, axis)
        for node in reversed(inputs)
        if isinstance(_example(node), torch.Tensor)
        for axis, size in reversed(list(enumerate(_example(node).shape)))
        if isinstance(size, torch.SymInt)
    }
    for node in inputs:
        if isinstance(_example(node), torch.SymInt) and _example(node).node.expr in axes:
            with graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(
                    graph.call_method("size", axes[_example(node).node.expr])
                )
            graph.erase_node(node)


def _can_be_tensor(number: fx.Node) -> bool:
    """Whether a float's uses give the same results if it stays a tensor."""

    def takes_it(user: fx.Node) -> bool:
        if user.target not in _ARITHMETIC or user.kwargs:
            return False
        if isinstance(_example(user), torch.SymFloat):
            changes = getattr(user.target, "__name__", "").startswith("i")
            return not changes and _can_be_tensor(user)
        tensors = [x for x in map(_example, user.args) if isinstance(x, torch.Tensor)]
        changes_it = user.args[0] is number and getattr(user.target, "__name__", "").startswith("i")
        return not changes_it and any(x.dim() and x.is_floating_point() for x in tensors)

    return all(map(takes_it, number.users))


def _is_float(node: fx.Node) -> bool:
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def _take_floats(graph: fx.Graph) -> set[fx.Node]:
    """Dynamo passes a symbolic float as a tensor, and reads it by `item`.

    Returns the inputs that must be passed as numbers, and so are captured for each value.
    """
    numbers = set()
    for node in _placeholders(graph):
        items = [user for user in node.users if user.target == "item"]
        if not _is_float(node) or len(items) != len(node.users):
            continue
        if not all(map(_can_be_tensor, items)):
            numbers.add(node)
        for item in items:
            item.replace_all_uses_with(node)
            graph.erase_node(item)
    return numbers


class _Derived(NamedTuple):
    """A float that is computed from floats alone, and passed after Dynamo's inputs."""

    function: Any
    constants: tuple[Any, ...]
    # For each argument, the place of the input that it is, or None for a constant.
    places: list[int | None]

    def of(self, inputs: list[Any]) -> Any:
        pairs = zip(self.constants, self.places, strict=True)
        return self.function(*(value if at is None else inputs[at] for value, at in pairs))


def _hoist_floats(
    graph: fx.Graph, places: dict[fx.Node, int], numbers: set[fx.Node]
) -> list[_Derived]:
    """A GPU's kernels take a scalar on the CPU as an input, but cannot make one."""
    derived, first = list[_Derived](), max(places.values(), default=0) + 1
    floats = {node for node in places if _is_float(node) and node not in numbers}
    for node in list(graph.nodes):
        is_float = node.op == "call_function" and isinstance(_example(node), torch.SymFloat)
        if not is_float or not floats.issuperset(node.all_input_nodes):
            continue
        constants = tuple(None if isinstance(x, fx.Node) else x for x in node.args)
        sources = [places[x] if isinstance(x, fx.Node) else None for x in node.args]
        with graph.inserting_after(_placeholders(graph)[-1]):
            hoisted = graph.placeholder(f"{node.name}_input")
        places[hoisted] = first + len(derived)
        derived.append(_Derived(node.target, constants, sources))
        floats.add(hoisted)
        node.replace_all_uses_with(hoisted)
        graph.erase_node(node)
    return derived


def _restore_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo's operator leaves it to the compiler to repeat the forward pass's draws."""
    for node in module.graph.find_nodes(op="call_function", target=_CHECKPOINT):
        node.target, node.kwargs = checkpoint, {"use_reentrant": False}


def _call(
    fused: Callable[..., Any],
    order: list[int],
    numbers: list[int],
    derived: list[_Derived],
    *inputs: Any,
) -> Any:
    known = list(inputs)
    for each in derived:
        known.append(each.of(known))
    given = [known[place] for place in order]
    for place in numbers:
        given[place] = given[place].item()
    return fused(*given)


def _has_batch(node: fx.Node) -> bool:
    example = _example(node)
    return isinstance(example, torch.Tensor) and isinstance((*example.shape, 1)[0], torch.SymInt)


def compile_graph(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are the keywords of `fuse`."""
    # Dynamo reads its own graph's inputs again, once this returns.
    graph = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    places = {node: place for place, node in enumerate(_placeholders(graph.graph))}
    _read_sizes_from_tensors(graph.graph)
    numbers = _take_floats(graph.graph)
    derived = _hoist_floats(graph.graph, places, numbers)
    # The first tensor gives the batch size.
    inputs = sorted(_placeholders(graph.graph), key=lambda node: not _has_batch(node))
    for node in reversed(inputs):
        if (first := next(iter(graph.graph.nodes))) is not node:
            first.prepend(node)
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            _restore_checkpoints(module)
            module.recompile()
            # The code may be generated lazily, which a capture would take for the model's doing.
            fx._lazy_graph_module._LazyGraphModule.force_recompile(module)
    fused = fuse(graph.forward, **(options or {}))
    order = [places[node] for node in inputs]
    if order == list(range(len(places))) and not (numbers or derived):
        return fused
    call: Any = functools.partial(
        _call, fused, order, [inputs.index(node) for node in numbers], derived
    )
    call._fused_call = fused
    return call  # type: ignore[no-any-return]
