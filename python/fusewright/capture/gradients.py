"""Lets autograd record a trace, and keeps what it recorded as a function of the saved tensors.

The model's tensors that need gradients are replaced by fake leaves before autograd sees them. What
autograd saves becomes further results of the forward pass, so those are what eager would keep.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.utils._python_dispatch import _pop_mode_temporarily

from fusewright.capture.memory import Memory
from fusewright.capture.records import Blank, Picked, Recorded, Viewed
from fusewright.capture.symbols import BatchSymbol, layout_of
from fusewright.capture.tapes import Tape
from fusewright.errors import NotLinearError, UncapturableError
from fusewright.layouts import Layout
from fusewright.ops import Frame
from fusewright.trees import ATOMS, leaves, map_leaves

_this_thread = threading.local()


class _Saved:
    """What autograd holds for a saved tensor. It dies with the node, if no result needs that."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor
        self.version = tensor._version
        self.number = -1


def _unpack(saved: _Saved) -> torch.Tensor:
    if saved.tensor is None:
        return _this_thread.saved[saved.number]  # type: ignore[no-any-return]
    if saved.tensor._version != saved.version:
        raise UncapturableError("the model changes in place a tensor that its backward pass needs")
    return saved.tensor


def _gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], given: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """On this thread, where the trace's observers are."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, inputs, given, retain_graph=True, allow_unused=True)


@dataclass(frozen=True)
class Backward:
    """Autograd's graph of a trace. It holds no values, so it serves fake tensors and real ones."""

    outputs: list[GradientEdge]
    inputs: list[GradientEdge]

    def __call__(self, used: Sequence[int], *tensors: torch.Tensor) -> tuple[Any, ...]:
        """Takes the saved tensors, then the gradients of the outputs that are `used`."""
        outer = getattr(_this_thread, "saved", None)
        _this_thread.saved = tensors
        try:
            return _gradients([self.outputs[n] for n in used], self.inputs, tensors[-len(used) :])
        finally:
            _this_thread.saved = outer


def _check_node(node: Any) -> None:
    is_foreign = node.name().startswith("torch::autograd::CppNode")
    state = vars(node) if isinstance(node, BackwardCFunction) else {}
    if is_foreign or not all(isinstance(leaf, ATOMS) for leaf in leaves(state)):
        raise UncapturableError(f"{node.name()} keeps state of its own for the backward pass")


def _blank(tensor: torch.Tensor, layout: Layout) -> Blank:
    return Blank(layout._replace(offset=0), tensor.dtype, tensor.device)


def rehearse(recorded: Recorded) -> None:
    """Finds what the backward pass assumes of the batch size, while that can be made a constant."""
    assert recorded.symbol
    backward = functools.partial(recorded.backward, range(len(recorded.gradients)))
    try:
        Tape(backward, recorded.symbol, recorded.saved + recorded.gradients)
    except Exception as error:
        raise NotLinearError from error


class Recorder:
    def __init__(self, memory: Memory, symbol: BatchSymbol | None) -> None:
        self._memory, self._symbol = memory, symbol
        self._saved: list[weakref.ref[_Saved]] = []
        # The real tensor behind each fake leaf of the model's.
        self._reals: dict[int, torch.Tensor] = {}

    @staticmethod
    def current() -> Recorder | None:
        return getattr(_this_thread, "recorder", None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer, _this_thread.recorder = self.current(), self
        try:
            with saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            _this_thread.recorder = outer

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        with _pop_mode_temporarily(), torch._C.DisableTorchFunction():
            saved = _Saved(self._memory.fake(tensor).detach())
        self._saved.append(weakref.ref(saved))
        return saved

    def stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, FakeTensor) or not isinstance(leaf, torch.Tensor):
            return leaf
        with _pop_mode_temporarily():
            fake = self._memory.fake(leaf)
        self._reals[id(fake)] = leaf
        return fake.requires_grad_() if leaf.requires_grad and not fake.requires_grad else fake

    def _leaves_of(self, edges: Sequence[GradientEdge], *, taped: bool) -> list[torch.Tensor]:
        found, seen, pending = [], set(), list[Any](edge.node for edge in edges)
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            _check_node(node)
            # A tape would freeze whatever the Python code of such a node reads.
            if taped and isinstance(node, BackwardCFunction):
                raise NotLinearError
            pending += [earlier for earlier, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
        if not all(map(self._memory.is_input, found)):
            raise UncapturableError(
                "a gradient is due to a tensor that the model makes, "
                "or gives to an autograd.Function"
            )
        return found

    def differentiate(
        self, loss: torch.Tensor, parameters: Sequence[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        """Traces the backward pass at once."""
        if loss.numel() != 1 or not loss.requires_grad:
            raise UncapturableError("the first output is no scalar that needs gradients")
        with torch._C.DisableTorchFunction():
            found = self._leaves_of([get_gradient_edge(loss)], taped=False)
            reals = [self._reals.get(id(leaf)) for leaf in found]
            if not all(real is not None and real.is_leaf for real in reals):
                raise UncapturableError("a gradient is due to a tensor that is no parameter")
            wanted = {id(parameter) for parameter in parameters}
            pairs = [pair for pair in zip(found, reals, strict=True) if id(pair[1]) in wanted]
            inputs = [leaf for leaf, _ in pairs]
            gradients = _gradients([loss], inputs, [torch.ones_like(loss)]) if inputs else ()
        by_real = {id(real): g for (_, real), g in zip(pairs, gradients, strict=True)}
        return [by_real.get(id(parameter)) for parameter in parameters]

    def finish(self, returned: Any, template: Any) -> tuple[Any, Recorded | None]:
        """The plan's flat results, and how to make a differentiable call of them."""
        memory, outputs, results = self._memory, list[Any](), list[Any]()
        picks: dict[int, Picked] = {}
        for leaf, viewed in zip(leaves(returned), leaves(template), strict=True):
            if not isinstance(leaf, torch.Tensor) or id(leaf) in picks:
                continue
            if memory.is_input(memory.fake(leaf)):
                picks[id(leaf)] = Picked("tensor", viewed.number)
            elif leaf.requires_grad:
                picks[id(leaf)] = Picked("output", len(outputs))
                gradient = _blank(leaf, Frame.of(layout_of(leaf)).layout)
                outputs.append((get_gradient_edge(leaf), viewed, gradient))
            else:
                picks[id(leaf)] = Picked("result", len(results))
                results.append(viewed)
        if any(fake.grad_fn for fake in memory.input_fakes()):
            raise UncapturableError("the model changes an input that then needs gradients")
        if not outputs:
            return template, None
        edges, viewed_outputs, gradients = map(list, zip(*outputs, strict=True))
        inputs = self._leaves_of(edges, taped=bool(self._symbol))
        structure = map_leaves(lambda leaf: picks.get(id(leaf), leaf), returned)
        saved, blanks = self._saved_templates()
        owners = Counter((viewed.source, viewed.number) for viewed in viewed_outputs)
        written = memory.written_tensors()
        return (*viewed_outputs, *results, *saved), Recorded(
            structure,
            [memory.storage(leaf).tensor_number for leaf in inputs],
            [v.source == "tensor" or owners[v.source, v.number] > 1 for v in viewed_outputs],
            len(results),
            [isinstance(v, Viewed) and v.source == "tensor" and v.number in written for v in saved],
            Backward(edges, list(map(get_gradient_edge, inputs))),
            self._symbol,
            blanks,
            gradients,
        )

    def _saved_templates(self) -> tuple[list[Any], list[Blank]]:
        self._memory.forget_history()
        templates, blanks = list[Any](), list[Blank]()
        numbers: dict[Any, int] = {}
        for saved in filter(None, (reference() for reference in self._saved)):
            tensor = _unpack(saved)
            key = self._memory.storage(tensor), layout_of(tensor)
            if key not in numbers:
                numbers[key] = len(templates)
                templates.append(self._memory.output(tensor))
                blanks.append(_blank(tensor, layout_of(tensor)))
            saved.tensor, saved.number = None, numbers[key]
        return templates, blanks
