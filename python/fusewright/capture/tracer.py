"""Turns each ATen call into graph nodes, or into a step for PyTorch."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fusewright import ops
from fusewright.capture.head_start import HeadStart
from fusewright.capture.memory import Memory
from fusewright.capture.python.frames import source_line
from fusewright.capture.python.observer import Observer
from fusewright.capture.records import Blank, Changed, External, Fallback, Origin, Result, Viewed
from fusewright.capture.scalars import round_scalars, within_range
from fusewright.capture.trials import Form, Trials, as_in_eager, blank, with_eagers_unit_strides
from fusewright.core.errors import (
    LibraryError,
    NeedsConstantError,
    NeedsGradientError,
    SuppliedDrawError,
    UncapturableError,
    UnsupportedError,
)
from fusewright.core.graph import Node
from fusewright.core.layouts import Layout
from fusewright.core.sizes import Sizes
from fusewright.core.storage import Array
from fusewright.core.symbols import layout_of, on_symbolic_fakes, plain_template
from fusewright.core.trees import leaves, map_leaves, tensors_in

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_CHANGES_STATISTICS = {"native_batch_norm", "cudnn_batch_norm", "batch_norm_update_stats"}
_OVERWRITES = {"bernoulli_", "exponential_", "normal_", "random_", "uniform_"}
_REPLACES_STORAGE = {"resize_", "resize_as_", "set_"}
_VALUE_OPS = {"_local_scalar_dense": "`.item()`, `.tolist()` or a branch"}
# Values decide what these return, which not every PyTorch's fakes know: they try them on zeros.
_SHAPED_BY_VALUES = re.compile(
    "_unique|_nested_tensor_from_mask|_to_sparse|_spdiags|_use_cudnn_ctc"
)
# The ops that raise on some values: a bad index, a singular matrix, a division by zero.
_MAY_FAIL = re.compile(
    "assert|bernoulli|check|cholesky|cross_entropy|div|embedding|fmod|gather|index|linalg|loss|"
    "multinomial|normal|poisson|put|remainder|scatter|take"
)


def _name(func: OpOverload) -> str:
    return str(func.overloadpacket.__name__)


def _dependence_on_values(func: OpOverload) -> UncapturableError:
    return UncapturableError(
        f"{_VALUE_OPS.get(_name(func), func)} makes the model depend on a tensor's values",
        "keep the value in a tensor, as with torch.where, or move that out of the model",
    )


def _reads_only_layout(func: OpOverload) -> bool:
    """Whether the op ignores the values of its first operand."""
    name = _name(func)
    return name.endswith("_like") or name.startswith("new_") or name in _OVERWRITES


def changed_operands(func: OpOverload, args: Any, kwargs: Any) -> list[torch.Tensor]:
    undeclared = ("running_mean", "running_var") if _name(func) in _CHANGES_STATISTICS else ()
    return tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(func._schema.arguments)
            if argument.name in undeclared or (argument.alias_info and argument.alias_info.is_write)
        ]
    )


@functools.cache
def is_pointwise(func: OpOverload) -> bool:
    packet = func.overloadpacket
    return any(torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads())


def _has_symbols(tensor: torch.Tensor) -> bool:
    return not all(isinstance(size, int) for size in tensor.shape)


def _paired(function: Callable[..., Any], results: Any, forms: list[Form]) -> Any:
    """Applies a function to each tensor among an op's results, with its form in eager."""
    if len(tensors_in(results)) != len(forms):
        return results
    remaining = iter(forms)
    return map_leaves(lambda x: function(x, next(remaining)) if torch.is_tensor(x) else x, results)


def _check_out(func: OpOverload, args: Any, kwargs: Any, returned: Any) -> None:
    """Some fakes return another tensor than `out=`, or fail to resize it."""
    names = [spec.name for spec in func._schema.arguments if spec.is_out]
    if not (outs := tensors_in([kwargs[name] for name in names])):
        return
    if not {*map(id, tensors_in(returned))} <= {*map(id, outs)}:
        raise UncapturableError(f"PyTorch's fake of {func} ignores `out=`", "leave it out")
    others = {name: value for name, value in kwargs.items() if name not in names}
    try:
        fresh = tensors_in(func.overloadpacket(*args, **others))
    except RuntimeError:
        return
    if any(layout_of(a).shape != layout_of(b).shape for a, b in zip(outs, fresh, strict=False)):
        raise UncapturableError("the model gives `out=` a tensor of another shape", "leave it out")


def _widens_floats(args: Any, out: Any) -> bool:
    """Whether an op then computes in the dtype of `out=` differs by op and by device."""
    sizes = [x.element_size() for x in tensors_in(args) if x.is_floating_point()]
    return (
        torch.is_tensor(out)
        and out.is_floating_point()
        and out.element_size() > max(sizes, default=4)
    )


def _translated(translate: Callable[..., Any], call: ops.Call, given: Any) -> Any:
    """Once sizes have been seen to change, an op that needs them constant is left to PyTorch."""
    try:
        return translate(call, *given)
    except NeedsConstantError:
        if not call.graph.is_polynomial:
            raise
        raise UnsupportedError("its kernel needs a constant size, and this one varies") from None


class Tracer(TorchDispatchMode):
    def __init__(
        self, memory: Memory, observer: Observer, draws: ops.Draws, rules: ops.Rules, records: bool
    ) -> None:
        super().__init__()
        self.externals: list[External] = []
        self.origins: list[Origin] = []
        self.draws_any = False
        self.head_start: HeadStart | None = None
        # Are told of each call, with its results.
        self.listeners: list[Callable[[OpOverload, Any, Any, Any], None]] = []
        # The line of an op that can fail on its values, where the model would catch that.
        self.tried_line: str | None = None
        self._memory, self._observer, self._draws, self._rules = memory, observer, draws, rules
        self._records, self._trials = records, Trials(memory)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func.namespace == "profiler":
            with _disable_current_modes():
                return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            return self._observer.unobserved(self._dispatch, func, args, kwargs or {})

    def _dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        memory, name = self._memory, _name(func)
        if func is aten.lift_fresh.default:
            return args[0] if isinstance(args[0], FakeTensor) else memory.lift(args[0])
        # Inference mode leaves composite ops whole.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                if func is aten.matmul.default and torch._C._dispatch_tls_is_dispatch_key_included(
                    torch._C.DispatchKey.PythonDispatcher
                ):
                    return func.decompose(*args, **kwargs)
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if (decomposed := self._by_formula(func, args, kwargs)) is not None:
            return decomposed
        if not self._records:
            self._check_gradients(func, args, kwargs)
        elif "rnn" in name:
            raise UncapturableError(f"{func} keeps state of its own for the backward pass")
        elif name.startswith("cumprod") and args[0].requires_grad and torch.is_grad_enabled():
            raise UncapturableError(f"a trace of the gradient of {func} has a step for each column")
        args, kwargs = within_range(func, *memory.stand_ins((args, kwargs), {}))
        changed = changed_operands(func, args, kwargs)
        if name == "_local_scalar_dense" and memory.storage(args[0]).known is not None:
            return memory.compute_known(func, args, kwargs)
        changes_layout = torch.Tag.inplace_view in func.tags
        if name in _REPLACES_STORAGE or (changes_layout and memory.is_input(args[0])):
            raise UncapturableError(f"the model changes a tensor's layout in place, by {name}")
        if name.startswith("as_strided") and memory.storage(args[0]).input:
            memory.check_strided_access(args)
        returned = self._fake_results(func, args, kwargs, changed)
        if self._is_cast_on_the_way_out(func, args, kwargs):
            return returned
        returned = ops.attention.without_seeds(func, args, kwargs, returned, self._draws.gpu)
        outputs = tensors_in(returned)
        fresh = [output for output in outputs if not memory.has(output)]
        is_effect = not outputs and not func._schema.returns
        if fresh or is_effect or (changed and not changes_layout):
            self._note_origin(func, outputs)
            if self.head_start and (gpu := self._draws.gpu):
                self.head_start.notice(self.origins[-1], gpu, lambda: self._graph_up_to(args))
            self._record(func, args, kwargs, returned, changed)
        for listener in self.listeners:
            listener(func, args, kwargs, returned)
        return returned

    def _by_formula(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Traces an op as other ops, and gives its results eager's strides. None if it has none."""
        if (formula := self._rules.formula_for(func)) is None:
            return None
        with self:
            results = formula(*args, **kwargs)
        args, kwargs = self._memory.stand_ins((args, kwargs), {})
        outcome = results is not None and self._trials.outcome(
            func, args, kwargs, results, is_fused=True
        )
        if not outcome:
            return results
        if outcome.error:
            raise outcome.error

        def conformed(result: torch.Tensor, form: Form) -> torch.Tensor:
            with self:
                is_alike = result.dim() == len(form.layout.shape) and result.numel()
                better = (
                    as_in_eager(result, form, is_full_size=outcome.is_full_size)
                    if is_alike
                    else None
                )
                return result if better is None else better.copy_(result)

        return _paired(conformed, results, outcome.forms)

    def _fake_results(self, func: OpOverload, args: Any, kwargs: Any, changed: list[Any]) -> Any:
        """With the errors, dtypes and strides that eager has."""
        memory, is_fused = self._memory, self._rules.translates(func)
        before = list(map(Form.of, changed))
        if _SHAPED_BY_VALUES.match(_name(func)):
            raise _dependence_on_values(func)
        try:
            returned = (
                on_symbolic_fakes(func, args, kwargs, is_polynomial=memory.graph.is_polynomial)
                if memory.graph.examples
                else func(*args, **kwargs)
            )
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            raise _dependence_on_values(func) from error
        except Exception as error:
            if not is_fused or any(map(_has_symbols, tensors_in((args, kwargs)))):
                raise
            return self._in_spite_of(error, func, args, kwargs, changed)
        if func.name() in ("aten::view", "aten::_unsafe_view"):
            returned = with_eagers_unit_strides(args[0], returned)
        if torch.Tag.inplace_view in func.tags or (
            not changed and all(map(memory.has, tensors_in(returned)))
        ):
            return returned
        for tensor, form in zip(changed, before, strict=True):
            if Form.of(tensor) != form:
                memory.note_resize(tensor)
        outcome = self._trials.outcome(func, args, kwargs, returned, is_fused=is_fused)
        if outcome and outcome.error and is_fused:
            raise outcome.error
        _check_out(func, args, kwargs, returned)
        if not outcome or outcome.error:
            return returned

        def conformed(fake: torch.Tensor, form: Form) -> torch.Tensor:
            is_full_size = outcome.is_full_size
            better = (
                None if memory.has(fake) else as_in_eager(fake, form, is_full_size=is_full_size)
            )
            return fake if better is None else better

        return _paired(conformed, returned, outcome.forms)

    def _in_spite_of(
        self, error: Exception, func: OpOverload, args: Any, kwargs: Any, changed: list[Any]
    ) -> Any:
        """Fakes refuse some calls that eager takes, and give others another kind of error."""
        outcome = self._trials.outcome(func, args, kwargs, None, is_fused=True)
        if outcome and outcome.error:
            raise outcome.error from None
        kinds = [str(result.type) for result in func._schema.returns]
        if not outcome or kinds != ["Tensor"] * len(outcome.forms):
            raise error
        if changed and list(map(Form.of, changed)) != outcome.forms:
            raise error
        results = changed or list(map(blank, outcome.forms))
        return results[0] if len(results) == 1 else tuple(results)

    def _is_cast_on_the_way_out(self, func: OpOverload, args: Any, kwargs: Any) -> bool:
        """Traces a pointwise op whose `out=` has a dtype of its own, which plays no part in it."""
        out = kwargs.get("out")
        if out is None or not self._rules.translates(func) or not is_pointwise(func):
            return False
        if all(x.dtype == out.dtype for x in tensors_in(args)) or _widens_floats(args, out):
            return False
        with self:
            out.copy_(func.overloadpacket(*args, **{k: v for k, v in kwargs.items() if k != "out"}))
        return True

    def _graph_up_to(self, operands: Any) -> tuple[str, Sizes]:
        storages = dict.fromkeys(map(self._memory.storage, tensors_in(operands)))
        graph, made = self._memory.graph, [x.contents for x in storages if x.native and not x.input]
        return graph.text(made), tuple(graph.examples)

    def _note_origin(self, func: OpOverload, outputs: list[torch.Tensor]) -> None:
        observer, name = self._observer, _name(func)
        self._memory.graph.origin = len(self.origins)
        shape = layout_of(outputs[0]).shape if outputs else ()
        module, line = observer.running_module(), source_line(sys._getframe())
        self.origins.append(
            Origin(f"{func.namespace}.{name}", shape, module, func._overloadname, line)
        )
        self.draws_any |= torch.Tag.nondeterministic_seeded in func.tags
        may_fail = func.namespace not in ("aten", "fusewright") or _MAY_FAIL.search(name)
        if may_fail and self.tried_line is None and observer.awaits_error():
            self.tried_line = line

    @staticmethod
    def _check_gradients(func: OpOverload, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and _name(func) != "detach":
            read = tensors_in((args[1:] if _reads_only_layout(func) else args, kwargs))
            if any(tensor.requires_grad for tensor in read):
                raise NeedsGradientError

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
        is_scalar = isinstance(returned, torch.Tensor) and not returned.dim()
        is_known = operands and all(memory.storage(x).known is not None for x in operands)
        if is_scalar and is_known and not (changed or is_random):
            memory.define_known(returned, memory.compute_known(func, args, kwargs))
            return

        try:
            translate = self._rules.find(func)
            if is_pointwise(func) and _widens_floats(args, kwargs.get("out")):
                raise UnsupportedError("its `out=` is wider than its operands")
            ops.attention.check(func, args, kwargs, self._draws.gpu)
            memory.check_native(operands[_reads_only_layout(func) :], outputs)
            *given, rounded = (
                round_scalars(func, args, kwargs, outputs[0])
                if is_pointwise(func)
                else (args, kwargs, set())
            )
            call = ops.Call(func, memory, self._draws, outputs, self._rules.has_pytorch, rounded)
            values = _translated(translate, call, given)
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
        memory = self._memory
        operands: list[Node] = []
        copies: list[tuple[torch.Tensor, Layout]] = []

        def template(leaf: Any, *, blank: bool = False) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return plain_template(leaf)
            storage, layout = memory.storage(leaf), layout_of(leaf)
            # A draw's order depends on its strides, so a blank keeps even its gaps.
            own_layout = layout._replace(offset=0) if blank else ops.Frame.of(layout).layout
            operand: Blank | Viewed | torch.Tensor
            if blank:
                operand = Blank(own_layout, leaf.dtype, leaf.device)
            elif storage.known is not None and not leaf.dim():
                operand = storage.known
            else:
                operand = Viewed("operand", len(operands), layout)
                operands.append(storage.contents)
            if not any(leaf is other for other in changed):
                return operand
            copies.append((leaf, own_layout))
            return Changed(operand, own_layout)

        first = map_leaves(functools.partial(template, blank=_reads_only_layout(func)), args[:1])
        templates = first + map_leaves(template, args[1:]), map_leaves(template, kwargs)
        step = memory.graph.add("external", torch.bool, (), operands, opaque=True)
        results = []

        def add_result(position: int, tensor: torch.Tensor, layout: Layout) -> Node:
            results.append(Result(position, layout))
            opaque = not memory.is_native(tensor)
            return memory.graph.add("result", tensor.dtype, (layout.extent,), [step], opaque=opaque)

        for position, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and not memory.has(output):
                memory.define(output, add_result(position, output, layout_of(output)))
        for position, (tensor, layout) in enumerate(copies, len(outputs)):
            memory.assign(tensor, Array(add_result(position, tensor, layout), layout))
        fallback = Fallback(str(func), str(error), self.origins[-1].line)
        supplied = isinstance(error, SuppliedDrawError)
        # Attention keeps the seed of its dropout in scalars on the host.
        has_seeds = "attention" in _name(func)
        is_on_device = all(
            x.device == memory.device
            or (not x.dim() and (has_seeds or memory.storage(x).known is not None))
            for x in tensors_in((args, kwargs, outputs))
        )
        traits = supplied, is_on_device, isinstance(error, LibraryError)
        self.externals.append(
            External(func, *templates, results, fallback, self.origins[-1], *traits)
        )
