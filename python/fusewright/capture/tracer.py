"""Turns each ATen call into graph nodes, or into a step for PyTorch."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright import ops
from fusewright.capture.effects import EffectMonitor
from fusewright.capture.frames import source_line
from fusewright.capture.memory import Memory
from fusewright.capture.records import Blank, Changed, External, Fallback, Result, Viewed
from fusewright.capture.storage import Array
from fusewright.capture.symbols import SYMBOLIC, layout_of, size_of
from fusewright.errors import (
    NeedsGradientError,
    NotLinearError,
    SuppliedDrawError,
    UncapturableError,
    UnsupportedError,
)
from fusewright.graph import Node
from fusewright.trees import leaves, map_leaves, tensors_in

aten = torch.ops.aten

_CHANGES_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"}
_OVERWRITES = {"bernoulli_", "exponential_", "normal_", "random_", "uniform_"}
_REPLACES_STORAGE = {"resize_", "resize_as_", "set_"}


def _name(func: OpOverload) -> str:
    return str(func.overloadpacket.__name__)


def _reads_only_layout(func: OpOverload) -> bool:
    """Whether the op ignores the values of its first operand."""
    name = _name(func)
    return name.endswith("_like") or name.startswith("new_") or name in _OVERWRITES


def _changed_operands(func: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    undeclared = ("running_mean", "running_var") if _name(func) in _CHANGES_STATISTICS else ()
    return tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.name in undeclared or (argument.alias_info and argument.alias_info.is_write)
        ]
    )


def _is_among(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    return any(tensor is other for other in tensors)


class Tracer(TorchDispatchMode):
    def __init__(self, memory: Memory, monitor: EffectMonitor, draws: ops.Draws) -> None:
        super().__init__()
        self.externals: list[External] = []
        self.op_names: list[str] = []
        self._memory, self._monitor, self._draws = memory, monitor, draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        return self._monitor.unobserved(self._dispatch, func, args, kwargs or {})

    def _dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        memory, name = self._memory, _name(func)
        if func is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], FakeTensor) else memory.lift(args[0])
        # Inference mode leaves composite ops whole.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self._check_gradients(func, args, kwargs)
        args, kwargs = map_leaves(memory.fake, (args, kwargs))
        changed = _changed_operands(func, args, kwargs)
        if name == "_local_scalar_dense" and memory.storage(args[0]).known is not None:
            return memory.compute_known(func, args, kwargs)
        changes_layout = torch.Tag.inplace_view in func.tags
        if name in _REPLACES_STORAGE or (changes_layout and memory.is_input(args[0])):
            raise UncapturableError(f"the model changes a tensor's layout in place, by {name}")
        if name.startswith("as_strided") and memory.storage(args[0]).input:
            memory.check_strided_access(args)
        try:
            returned = func(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise UncapturableError(f"{func} makes the model depend on a tensor's values") from error
        outputs = tensors_in(returned)
        fresh = [output for output in outputs if not memory.has(output)]
        is_effect = not outputs and not func._schema.returns
        if fresh or is_effect or (changed and not changes_layout):
            memory.graph.origin = len(self.op_names)
            self.op_names.append(f"{func.namespace}.{name}")
            self._record(func, args, kwargs, returned, changed)
        return returned

    @staticmethod
    def _check_gradients(func: OpOverload, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and _name(func) != "detach":
            read = tensors_in((args[1:] if _reads_only_layout(func) else args, kwargs))
            if any(tensor.requires_grad for tensor in read):
                raise NeedsGradientError(
                    "the call needs gradients, which are not fused; use torch.no_grad() if it does not"
                )

    def _record(
        self,
        func: OpOverload,
        args: Any,
        kwargs: Any,
        returned: Any,
        changed: list[torch.Tensor],
    ) -> None:
        memory, operands, outputs = self._memory, tensors_in((args, kwargs)), tensors_in(returned)
        is_random = torch.Tag.nondeterministic_seeded in func.tags or func.namespace != "aten"
        if operands and len(outputs) == 1 and not (changed or is_random or outputs[0].dim()):
            if all(memory.storage(operand).known is not None for operand in operands):
                memory.define_known(outputs[0], memory.compute_known(func, args, kwargs))
                return
        try:
            translate = ops.find(func)
            memory.check_native(operands[_reads_only_layout(func) :], outputs)
            call = ops.Call(func, memory, self._draws, outputs)
            values = translate(call, args, kwargs)
        except UnsupportedError as error:
            self._leave_to_pytorch(func, args, kwargs, leaves(returned), changed, error)
            if is_random:
                self._draws.restart()
            return
        for output, value in zip(outputs, values, strict=True):
            memory.assign(output, value)

    def _leave_to_pytorch(
        self,
        func: OpOverload,
        args: Any,
        kwargs: Any,
        outputs: list[Any],
        changed: list[torch.Tensor],
        error: UnsupportedError,
    ) -> None:
        memory, operands = self._memory, []

        def template(leaf: Any, *, blank: bool = False) -> Any:
            if isinstance(leaf, torch.SymInt):
                return size_of(leaf)
            if isinstance(leaf, SYMBOLIC):
                raise NotLinearError
            if not isinstance(leaf, torch.Tensor):
                return leaf
            storage, operand = memory.storage(leaf), None
            if blank:
                operand = Blank(layout_of(leaf)._replace(offset=0), leaf.dtype, leaf.device)
            elif storage.known is not None and not leaf.dim():
                operand = storage.known
            else:
                operand = Viewed("operand", len(operands), layout_of(leaf))
                operands.append(storage.contents)
            return Changed(operand) if _is_among(leaf, changed) else operand

        first = map_leaves(functools.partial(template, blank=_reads_only_layout(func)), args[:1])
        templates = first + map_leaves(template, args[1:]), map_leaves(template, kwargs)
        step = memory.graph.add("external", torch.bool, (), operands, opaque=True)
        results: list[Result] = []
        copies = [tensor for tensor in tensors_in((args, kwargs)) if _is_among(tensor, changed)]
        for position, tensor in enumerate(outputs + copies):
            is_copy = position >= len(outputs)
            if is_copy or (isinstance(tensor, torch.Tensor) and not memory.has(tensor)):
                results.append(Result(position, self._take_result(step, tensor, is_copy=is_copy)))
        fallback = Fallback(str(func), str(error), source_line(sys._getframe()))
        supplied = isinstance(error, SuppliedDrawError)
        self.externals.append(External(func, *templates, results, fallback, supplied))

    def _take_result(self, step: Node, tensor: torch.Tensor, *, is_copy: bool) -> Any:
        memory, layout = self._memory, layout_of(tensor)
        if is_copy:
            layout = ops.Frame.of(layout).layout
        node = memory.graph.add(
            "result", tensor.dtype, (layout.extent,), [step], opaque=not memory.is_native(tensor)
        )
        if is_copy:
            memory.assign(tensor, Array(node, layout))
        else:
            memory.define(tensor, node)
        return layout
