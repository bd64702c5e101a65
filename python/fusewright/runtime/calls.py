"""Prepares all that a plan needs at one set of sizes, so that binding/calls.c can run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards as fast_allocators

from fusewright.capture.memory import VECTOR_BYTES
from fusewright.capture.records import Blank, Capture, Changed, External, Viewed
from fusewright.core.guards import Checklist
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Sizes, Varying, at
from fusewright.core.trees import leaves
from fusewright.runtime.generators import Reserve, reserver
from fusewright.runtime.graphs import GraphMemory, replay_of
from fusewright.runtime.plans import Plan

Buffers = list[Any]
Fetch = Callable[[Buffers, "_Sized"], Any]


class Call(NamedTuple):
    """The fields are in the order of binding/binding.h."""

    checklist: tuple[Any, ...]
    plan: object = None
    sizes: Sizes = ()
    inputs: tuple[int, ...] = ()
    allocate: Callable[..., torch.Tensor] | None = None
    allocations: tuple[Any, ...] = ()
    workspace: tuple[Any, ...] | None = None
    externals: tuple[Callable[[Buffers], None] | None, ...] = ()
    reserve: Reserve | None = None
    threads: Callable[[], int] = torch.get_num_threads
    outputs: Any = None
    # Positions among the inputs: those that change, and those of which autograd must be told.
    written: tuple[int, ...] = ()
    versioned: tuple[int, ...] = ()
    note_writes: Callable[[list[torch.Tensor]], None] = torch._C._increment_version
    # If the plan is to replay as CUDA graphs.
    replay: object = None
    graph_memory: GraphMemory | None = None
    # If set, this runs the plan. It takes the tensors, and the objects that the guards bind.
    through: Callable[[list[Any]], Any] | None = None
    # Takes the call's own arguments if there is no plan, or if the plan raises.
    instead: Callable[..., Any] | None = None
    # Takes them if a kernel meets a bad value, to raise eager's own error.
    diagnose: Callable[..., Any] | None = None
    guards: Checklist = Checklist()

    @staticmethod
    def in_pytorch(guards: Checklist, function: Callable[..., Any]) -> Call:
        return Call(guards.native, instead=function, guards=guards)


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Inductor's allocators skip the dispatcher, which is a fifth of a small call."""
    direct = getattr(fast_allocators, f"_empty_strided_{device.type}", None)
    if direct and (device.type == "cpu" or device.index == torch.cuda.current_device()):
        return direct  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def _viewed(tensor: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset if offset else None)


def _conformed(tensor: torch.Tensor, shape: Any, strides: Any) -> torch.Tensor:
    """A result in the layout that the capture expected, which a backend may not have chosen."""
    if tensor.data_ptr() % VECTOR_BYTES == 0 and (
        tensor.stride() == strides
        or all(n < 2 or a == b for n, a, b in zip(shape, strides, tensor.stride(), strict=True))
    ):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _plain_context() -> Callable[[], Any] | None:
    """Autocast's casts are in the graph already, and so is all that concerns gradients."""
    guards: list[Callable[[], Any]] = []
    if torch._C._is_any_autocast_enabled():
        guards.append(torch._C._DisableAutocast)
    if torch.is_grad_enabled():
        guards.append(torch.no_grad)

    def enter() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for guard in guards:
            stack.enter_context(guard())
        return stack

    return enter if guards else None


def _within(context: Callable[[], Any] | None, function: Callable[..., Any]) -> Callable[..., Any]:
    if context is None:
        return function

    def run(*args: Any) -> Any:
        with context():
            return function(*args)

    return run


class BufferLayouts:
    """The tensors that stand for a plan's buffers, at any sizes."""

    def __init__(self, capture: Capture, plan: Plan) -> None:
        self.capture, self.plan = capture, plan
        self.layouts = {number: item.layout for number, item in enumerate(capture.inputs)}
        self.input_layouts = {item.tensor_number: item.layout for item in capture.inputs}
        # The results that something reads through other strides than their own.
        self.reinterpreted = {n for n, buffer in enumerate(plan.buffers) if buffer.is_read_from_c}
        uses: list[tuple[list[int], Any]] = [(plan.outputs, capture.outputs)]
        for external, operands, results in plan.externals.values():
            self.layouts.update(zip(results, (r.layout for r in external.results), strict=True))
            uses.append((operands, (external.args, external.kwargs)))
        for buffers, templates in uses:
            for leaf in leaves(templates):
                view = leaf.operand if isinstance(leaf, Changed) else leaf
                if isinstance(view, Viewed) and view.source != "tensor":
                    self._note_use(buffers[view.number], view.layout)

    def _note_use(self, buffer: int, layout: Layout) -> None:
        elements = self.plan.buffers[buffer].elements
        whole = layout.is_dense and layout.elements == elements
        if (
            self.layouts.setdefault(buffer, layout if whole else Layout.dense((elements,)))
            != layout
        ):
            self.reinterpreted.add(buffer)

    def allocation(self, number: int, sizes: Sizes) -> tuple[Any, ...] | None:
        buffer = self.plan.buffers[number]
        if buffer.kind != "hosted":
            return None
        layout = self.layouts.get(number) or Layout.dense((buffer.elements,))
        return (*layout.at(sizes)[:2], buffer.dtype)


class _Sized(dict[int, Any]):
    """Layouts at one call's sizes, by their ids. Each is worked out when it is first needed."""

    def __init__(self, layouts: dict[int, Layout], sizes: Sizes) -> None:
        self._layouts, self.sizes = layouts, sizes

    def __missing__(self, key: int) -> Any:
        self[key] = self._layouts[key].at(self.sizes)
        return self[key]


class Preparation(BufferLayouts):
    """All that does not depend on the sizes is done once, since each call may bring new ones."""

    def __init__(self, capture: Capture, plan: Plan) -> None:
        super().__init__(capture, plan)
        self._used: dict[int, Layout] = {}
        context, numbers = _plain_context(), range(max(plan.externals, default=-1) + 1)
        steps = map(plan.externals.get, numbers)
        self._externals = [step and _within(context, self._external(*step)) for step in steps]
        self._outputs = [self._output(template, context) for template in capture.outputs]

    def _key(self, layout: Layout) -> int:
        self._used[id(layout)] = layout
        return id(layout)

    def _fetch_view(self, number: int, layout: Layout, natural: Layout | None) -> Fetch:
        if layout == natural:
            return lambda tensors, _: tensors[number]
        key = self._key(layout)
        return lambda tensors, sized: _viewed(tensors[number], *sized[key])

    def _fetch_from_workspace(self, number: int, layout: Layout) -> Fetch:
        dtype, start = self.plan.buffers[number].dtype, self.plan.buffers[number].offset
        assert dtype
        key = self._key(layout._replace(offset=start + layout.offset * dtype.itemsize))

        def fetch(tensors: Buffers, sized: _Sized) -> Any:
            shape, strides, offset = sized[key]
            return tensors[number].view(dtype).as_strided(shape, strides, offset // dtype.itemsize)

        return fetch

    def _fetch(self, buffers: list[int], leaf: Any) -> Fetch:
        if isinstance(leaf, Viewed):
            buffer = buffers[leaf.number]
            if self.plan.buffers[buffer].kind == "workspace":
                return self._fetch_from_workspace(buffer, leaf.layout)
            return self._fetch_view(buffer, leaf.layout, self.layouts[buffer])
        if isinstance(leaf, Blank):
            return lambda _, sized: leaf.at(sized.sizes)
        if isinstance(leaf, Changed):
            return self._fetch_copy(buffers, leaf)
        if isinstance(leaf, list | tuple):
            items = [self._fetch(buffers, item) for item in leaf]
            return lambda tensors, sized: [item(tensors, sized) for item in items]
        if isinstance(leaf, Varying):
            return lambda _, sized: at(leaf, sized.sizes)
        return lambda _tensors, _sized: leaf

    def _fetch_copy(self, buffers: list[int], changed: Changed) -> Fetch:
        original, key = self._fetch(buffers, changed.operand), self._key(changed.layout)
        if isinstance(changed.operand, Blank):
            return original

        def copy(tensors: Buffers, sized: _Sized) -> torch.Tensor:
            source: torch.Tensor = original(tensors, sized)
            return source.new_empty_strided(*sized[key][:2]).copy_(source)

        return copy

    def _external(self, step: External, operands: list[int], results: list[int]) -> Any:
        op = getattr(step.op, "_op", step.op)
        args = [self._fetch(operands, leaf) for leaf in step.args]
        kwargs = {key: self._fetch(operands, leaf) for key, leaf in step.kwargs.items()}
        changed = [isinstance(leaf, Changed) for leaf in leaves((step.args, step.kwargs))]
        changes = any(changed)
        stores = [
            (position, buffer, buffer in self.reinterpreted and self._key(layout))
            for (position, layout), buffer in zip(step.results, results, strict=True)
        ]

        def run(sized: _Sized, buffers: Buffers) -> None:
            given = [fetch(buffers, sized) for fetch in args]
            named = (
                {key: fetch(buffers, sized) for key, fetch in kwargs.items()} if kwargs else kwargs
            )
            returned = op(*given, **named)
            made = [returned] if type(returned) is torch.Tensor else leaves(returned)
            if changes:
                made += [
                    x for x, copied in zip(leaves((given, named)), changed, strict=True) if copied
                ]
            for position, buffer, key in stores:
                buffers[buffer] = (
                    _conformed(made[position], *sized[key][:2]) if key else made[position]
                )

        return run

    def _made_output(self, leaf: Any) -> Callable[[_Sized, Buffers, Buffers], Any]:
        if isinstance(leaf, Viewed) and leaf.source == "tensor":
            view = self._fetch_view(leaf.number, leaf.layout, self.input_layouts[leaf.number])
            return lambda sized, _, tensors: view(tensors, sized)
        if isinstance(leaf, torch.Tensor):
            return lambda *_: leaf.clone()
        value = self._fetch(self.plan.outputs, leaf)
        return lambda sized, buffers, _: value(buffers, sized)

    def _output(self, template: Any, context: Callable[[], Any] | None) -> Any:
        """As binding/calls.c collects it: a buffer's number, or a function."""
        if isinstance(template, Viewed) and template.source == "output":
            buffer = self.plan.outputs[template.number]
            if self.layouts[buffer] == template.layout:
                return buffer
        # A forward pass returns dozens of these to be saved, and autograd records none of them.
        is_plain = isinstance(template, Viewed) and (
            template.source != "tensor" or template.layout == self.input_layouts[template.number]
        )
        return _within(None if is_plain else context, self._made_output(template))

    def call_at(self, sizes: Sizes) -> Call:
        capture, plan, sized = self.capture, self.plan, _Sized(self._used, sizes)

        def bound(items: list[Any]) -> tuple[Any, ...]:
            return tuple(functools.partial(x, sized) if callable(x) else x for x in items)

        outputs, workspace = bound(self._outputs), at(plan.workspace_bytes, sizes)
        replay, graph_memory = replay_of(plan, capture.device, sizes)
        return Call(
            capture.checklist.native,
            plan.handle,
            sizes,
            tuple(item.tensor_number for item in capture.inputs),
            _allocator(capture.device),
            tuple(self.allocation(number, sizes) for number in range(len(plan.buffers))),
            ((workspace,), (1,), torch.uint8) if workspace else None,
            bound(self._externals),
            reserver(capture.device),
            outputs=outputs[0] if capture.returns_one and not capture.recorded else outputs,
            written=tuple(n for n, item in enumerate(capture.inputs) if item.written),
            versioned=tuple(n for n, item in enumerate(capture.inputs) if item.versioned),
            replay=replay,
            graph_memory=graph_memory,
            guards=capture.checklist,
        )
