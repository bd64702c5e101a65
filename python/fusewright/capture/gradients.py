"""Lets autograd record a trace, and keeps what it recorded as functions of the saved tensors.

The model's tensors that need gradients are replaced by fake leaves before autograd sees them. What
autograd saves becomes further results of the forward pass, so those are what eager would keep.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.nn.parallel import DistributedDataParallel

from fusewright.capture import segments
from fusewright.capture.backward import Backward, Saved, gradients, unpack
from fusewright.capture.checkpoints import Checkpoints
from fusewright.capture.memory import Memory
from fusewright.capture.python.kinds import is_constant
from fusewright.capture.python.observer import Observer
from fusewright.capture.records import Blank, Recorded, Segment, Viewed
from fusewright.capture.scores import Scores
from fusewright.capture.tapes import Tape
from fusewright.capture.unrolled import Unrolled
from fusewright.core.errors import NeedsConstantError, UncapturableError
from fusewright.core.layouts import Layout
from fusewright.core.symbols import Symbols, layout_of
from fusewright.core.trees import leaves
from fusewright.ops import Frame
from fusewright.ops.loops import runs_users_python

_this_thread = threading.local()


def _bucket_bytes() -> int:
    """Of the DistributedDataParallel whose forward pass is running, or 0."""
    return getattr(DistributedDataParallel._active_ddp_module, "bucket_bytes_cap", 0)


def _blank(tensor: torch.Tensor, layout: Layout) -> Blank:
    return Blank(layout._replace(offset=0), tensor.dtype, tensor.device)


def _gradient_of(tensor: torch.Tensor) -> Blank:
    return _blank(tensor, Frame.of(layout_of(tensor)).layout)


def rehearse(recorded: Recorded) -> None:
    """Finds what the backward pass assumes of the sizes, while they can be made constants."""
    assert recorded.symbols
    for segment in recorded.segments:
        backward = functools.partial(segment.backward, (tuple(range(len(segment.outputs))),))
        try:
            Tape(backward, recorded.symbols, segment.saved_blanks + segment.output_blanks)
        except Exception as error:
            raise NeedsConstantError from error


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by(node: Any) -> list[Saved]:
    kind: Any = type(node)
    held = leaves([getattr(node, name) for name in _saved_names(kind)])
    return [each.data for each in held if each is not None and isinstance(each.data, Saved)]


class Recorder:
    def __init__(
        self,
        memory: Memory,
        observer: Observer,
        symbols: Symbols | None,
        scores: Scores | None,
        unrolled: Unrolled | None,
    ) -> None:
        self._memory, self._state, self._symbols = memory, observer.state, symbols
        self._observer, self._scores, self._unrolled = observer, scores, unrolled
        self._saved: list[weakref.ref[Saved]] = []
        # Those that are in autograd's graph, by the keys of their edges.
        self._saved_at: weakref.WeakValueDictionary[tuple[int, int], Saved] = (
            weakref.WeakValueDictionary()
        )
        self.checkpoints = Checkpoints(observer, self._keep)

    @staticmethod
    def current() -> Recorder | None:
        return getattr(_this_thread, "recorder", None)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        outer, _this_thread.recorder = self.current(), self
        # Autograd keeps the hook for as long as the graph, which must not keep the trace.
        pack = weakref.WeakMethod(self._pack)
        try:
            with saved_tensors_hooks(lambda tensor: pack()(tensor), unpack):  # type: ignore[misc]  # noqa: PLW0108
                yield
        finally:
            _this_thread.recorder = outer

    def _keep(self, tensor: torch.Tensor) -> Saved:
        with self._memory.untraced():
            saved = Saved(self._memory.stand_in(tensor).detach())
        self._saved.append(weakref.ref(saved))
        return saved

    def _pack(self, tensor: torch.Tensor) -> Saved:
        saved: Saved = self._observer.unobserved(self._keep, tensor)
        with torch._C.DisableTorchFunction():
            if (writer := self.checkpoints.writer) and (slot := writer.slot_of(tensor)):
                saved.recipe = writer.recipe, slot
            elif tensor.grad_fn is not None:
                self._saved_at[segments.key_of((tensor.grad_fn, tensor.output_nr))] = saved
        return saved

    def _check(self, part: segments.Part, *, taped: bool) -> None:
        for node in part.nodes:
            is_python = runs_users_python(node)
            kept = [x for x in (vars(node).values() if is_python else ()) if not is_constant(x)]
            if node.name().startswith("torch::autograd::CppNode") or not all(map(self._fix, kept)):
                raise UncapturableError(
                    f"{node.name()} keeps state of its own for the backward pass",
                    "keep tensors by save_for_backward",
                )
            # A tape would freeze whatever the Python code of such a node reads.
            if taped and is_python:
                raise NeedsConstantError
        if not all(self._memory.is_input(leaf.variable) for leaf in part.leaves):
            raise UncapturableError(
                "a gradient is due to a tensor that the model makes", "make it a parameter"
            )

    def _fix(self, kept: Any) -> bool:
        """Whether what a context holds can serve every call. Outside objects must stay."""
        if self._state.source_of(kept) and not isinstance(kept, torch.Tensor):
            self._state.fix(kept)
            return True
        if type(kept) in (tuple, list, dict):
            return all(map(self._fix, kept.values() if type(kept) is dict else kept))
        return is_constant(kept)

    def differentiate(self, loss: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Traces the backward pass at once. Returns each real leaf with its gradient."""
        if loss.numel() != 1 or not loss.requires_grad:
            raise UncapturableError("the first output is no scalar that needs gradients")
        with torch._C.DisableTorchFunction():
            edge = get_gradient_edge(self._memory.stand_in(loss))
            part = segments.reach([edge.node])
            self._check(part, taped=False)
            reals = [self._memory.real_of(leaf.variable) for leaf in part.leaves]
        if not all(real.is_leaf for real in reals):
            raise UncapturableError("a gradient is due to a tensor that is no parameter")
        inputs = [GradientEdge(leaf, 0) for leaf in part.leaves]
        found = zip(reals, gradients([edge], inputs, [torch.ones_like(loss)]), strict=True)
        return [(real, gradient) for real, gradient in found if gradient is not None]

    def fix(self, parameter: torch.Tensor) -> None:
        """Makes the capture hold only while the model has this very tensor."""
        self._state.fix(parameter)

    def finish(
        self, returned: Sequence[Any], templates: Sequence[Any]
    ) -> tuple[list[Any], Recorded | None]:
        """The plan's further results, and how to put its differentiable ones in a graph."""
        memory = self._memory
        if any(fake.grad_fn for fake in memory.input_fakes()):
            raise UncapturableError("the model changes an input that then needs gradients")
        places = [n for n, x in enumerate(returned) if isinstance(x, torch.Tensor) and x.grad_fn]
        if not places:
            return [], None
        edges = [get_gradient_edge(returned[place]) for place in places]
        bucket_bytes = memory.depend_on(_bucket_bytes)
        if self._scores:
            self._scores.drop_saved(self._living(), returned, self._keep)
        if self._unrolled:
            self._unrolled.drop_saved(self._living(), self._keep)
        stored = {key: saved for key, saved in self._saved_at.items() if not saved.recipe}
        cuts = segments.bucket_cuts(edges, bucket_bytes, stored) if bucket_bytes else []
        # A saved tensor stands for each cut, as a further output that the caller does not see.
        at_cuts = [self._saved_at[segments.key_of(edge)] for edge in cuts]
        edges += [GradientEdge(*edge) for edge in cuts]
        forms = [*(returned[place] for place in places), *map(unpack, at_cuts)]
        parts = segments.partition(edges)
        for part in parts:
            self._check(part, taped=bool(self._symbols))
        saved, blanks = self._number_saved()
        viewed: list[Viewed] = [templates[place] for place in places]
        owners = Counter((each.source, each.number) for each in viewed)
        aliased = [v.source == "tensor" or owners[v.source, v.number] > 1 for v in viewed]
        aliased += [False] * len(cuts)
        places += [len(returned) + each.number for each in at_cuts]

        def segment(part: segments.Part, numbers: list[int]) -> Segment:
            sources = [forms[n] for n in part.upstream]
            fakes = [leaf.variable for leaf in part.leaves]
            upstream = [edges[n] for n in part.upstream]
            inputs = upstream + [GradientEdge(n, 0) for n in part.leaves]
            ends = frozenset((id(edge.node), edge.output_nr) for edge in upstream)
            return Segment(
                [places[n] for n in part.outputs],
                [aliased[n] for n in part.outputs],
                [places[n] for n in part.upstream],
                [memory.storage(fake).tensor_number for fake in fakes],
                [len(returned) + number for number in numbers],
                Backward([edges[n] for n in part.outputs], inputs, numbers, ends, upstream),
                [blanks[number] for number in numbers],
                [_gradient_of(forms[n]) for n in part.outputs],
                list(map(_gradient_of, sources + fakes)),
            )

        shares = [list(range(len(saved)))] if len(parts) == 1 else self._shares(parts)
        return saved, Recorded(list(map(segment, parts, shares)), len(returned), self._symbols)

    def _living(self) -> list[Saved]:
        return [saved for reference in self._saved if (saved := reference())]

    def _shares(self, parts: Sequence[segments.Part]) -> list[list[int]]:
        """The saved tensors that each part reads. A write through a view does not show its own."""

        def numbers(held: Iterable[Saved]) -> set[int]:
            return {number for saved in held for number in saved.numbers()}

        own = [[saved for node in part.nodes for saved in _saved_by(node)] for part in parts]
        shown = {id(saved) for held in own for saved in held}
        hidden = [saved for saved in self._living() if id(saved) not in shown]
        writes = [any("CopySlices" in node.name() for node in part.nodes) for part in parts]
        return [
            sorted(numbers(held + hidden * hides)) for held, hides in zip(own, writes, strict=True)
        ]

    def _number_saved(self) -> tuple[list[Any], list[Blank]]:
        self._memory.forget_history()
        templates, blanks = list[Any](), list[Blank]()
        numbers: dict[Any, int] = {}
        for saved in self._living():
            tensor = unpack(saved)
            saved.tensor = None
            if saved.recipe:
                continue
            key = self._memory.storage(tensor), layout_of(tensor)
            if key not in numbers:
                numbers[key] = len(templates)
                templates.append(self._memory.output(tensor))
                blanks.append(_blank(tensor, layout_of(tensor)))
            saved.number = numbers[key]
        return templates, blanks
