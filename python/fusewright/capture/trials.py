"""Tries each op in eager, on small tensors of dummy values, to learn PyTorch's own rules for it.

Fake tensors miss many of eager's checks on dtypes, scalars and overlap, and guess some strides.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from fusewright.capture.memory import Memory
from fusewright.core.eager import in_eager
from fusewright.core.layouts import Layout
from fusewright.core.symbols import SYMBOLIC, hint_of
from fusewright.core.trees import map_leaves, tensors_in

# An op with more elements is tried at smaller sizes.
_MOST_ELEMENTS = 1 << 17
# No axis this short is shrunk, since it may be a window or a count of colours.
_LONGEST_KEPT = 7
# A library's first call is slow on a GPU, and which of its kernels runs depends on the sizes.
_LIBRARY_OPS = re.compile(r"mm$|mv$|dot$|convolution|attention|encoder|rnn|fft")
# Dummy values could fail these, and on a GPU that ends the process.
_FRAGILE_OPS = re.compile(r"assert|linalg_(?!vector_norm)|^_?lu_|cholesky|ctc|segment")
# For these an index of 0 is harmless.
_INDEXING_OPS = re.compile(r"index|scatter|gather|masked|take|where")
_DIVISIONS = re.compile(r"div|remainder|fmod")
_UNTRIED_TAGS = {
    torch.Tag.data_dependent_output,
    torch.Tag.inplace_view,
    torch.Tag.nondeterministic_seeded,
}


class Form(NamedTuple):
    """A tensor but for its values, at the sizes of this call."""

    layout: Any
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        shape, strides = (tuple(map(hint_of, part)) for part in (tensor.shape, tensor.stride()))
        layout = Layout(shape, strides, hint_of(tensor.storage_offset()))
        return Form(layout, tensor.dtype, tensor.device)


class Outcome(NamedTuple):
    # Of the tensors that the op returned.
    forms: list[Form]
    error: Exception | None
    is_full_size: bool


def _inner_axes_first(layout: Any) -> list[int]:
    shape, strides = layout.shape, layout.strides
    return sorted(range(len(shape)), key=lambda axis: (strides[axis], shape[axis] != 1, -axis))


def _dense_strides(shape: Sequence[Any], order: list[int]) -> tuple[Any, ...]:
    strides, step = [1] * len(shape), 1
    for axis in order:
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _shrunk(layout: Any, sizes: dict[int, int]) -> Layout:
    """With the same order of axes, the same broadcasts, and gaps where there were any."""
    shape = tuple(sizes.get(size, size) for size in layout.shape)
    strides, step, reach = [0] * len(shape), 1, 1
    for axis in filter(layout.strides.__getitem__, _inner_axes_first(layout)):
        has_gap = layout.strides[axis] != reach and shape[axis] > 1
        strides[axis] = step * (1 + has_gap)
        if shape[axis] > 1:
            step, reach = strides[axis] * shape[axis], layout.strides[axis] * layout.shape[axis]
    return Layout(shape, tuple(strides))


def _is_small(forms: Iterable[Form]) -> bool:
    return sum(max(f.layout.extent, f.layout.elements) for f in forms) <= _MOST_ELEMENTS


def _partly_overlap(one: Any, other: Any) -> bool:
    """As far as PyTorch looks."""
    if one == other or not all(x._replace(offset=0).is_dense for x in (one, other)):
        return False
    return bool(max(one.offset, other.offset) < min(one.extent, other.extent))


class _Trial:
    """One call of an op, which can be made with tensors of other layouts."""

    def __init__(self, memory: Memory, func: OpOverload, args: Any, kwargs: Any) -> None:
        self.func, self.name = func, func.overloadpacket.__name__
        self._arguments = args, kwargs
        self.operands = list({id(x): x for x in tensors_in((args, kwargs))}.values())
        self.forms = list(map(Form.of, self.operands))
        self.storages = list(map(memory.storage, self.operands))

    def key(self) -> Hashable:
        numbers = {id(x): number for number, x in enumerate(self.operands)}
        args, kwargs = self._with(lambda x: [numbers[id(x)]], {})
        with _disable_current_modes():
            sharing = [
                (self.storages.index(each), None if each.known is None else each.known.item())
                for each in self.storages
            ]
        return self.func, repr((args, kwargs, sharing)), tuple(self.forms)

    def overlaps(self) -> bool:
        pairs = list(zip(self.storages, self.forms, strict=True))
        return self.func._schema.is_mutable and any(
            storage is other and _partly_overlap(form.layout, others.layout)
            for number, (storage, form) in enumerate(pairs)
            for other, others in pairs[:number]
        )

    def _with(self, replace: Callable[[torch.Tensor], Any], sizes: dict[int, int]) -> Any:
        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return replace(leaf)
            return hint_of(leaf) if isinstance(leaf, SYMBOLIC) else leaf

        args, kwargs = map_leaves(replaced, self._arguments)
        is_shape = [str(spec.real_type) == "List[int]" for spec in self.func._schema.arguments]
        args = [
            [sizes.get(size, size) for size in arg] if sizes and is_sized else arg
            for arg, is_sized in zip(args, is_shape, strict=False)
        ]
        return args, kwargs

    def _filled(self, length: int, form: Form) -> torch.Tensor:
        is_number = form.dtype.is_floating_point or form.dtype.is_complex
        value = 0.5 if is_number else bool(_DIVISIONS.search(self.name))
        # Made on the CPU, which spares a GPU the loading of a kernel to fill each dtype.
        return torch.full((length,), value, dtype=form.dtype, device="cpu").to(form.device)

    def _call(self, tensors: list[torch.Tensor], sizes: dict[int, int]) -> list[Form]:
        given = {
            id(operand): tensor if storage.known is None or tensor.dim() else storage.known
            for operand, tensor, storage in zip(self.operands, tensors, self.storages, strict=True)
        }
        if self.func._schema.is_mutable:
            given = dict(zip(map(id, self.operands), tensors, strict=True))
        args, kwargs = self._with(lambda operand: given[id(operand)], sizes)
        return list(map(Form.of, tensors_in(self.func(*args, **kwargs))))

    def at_full_size(self) -> list[Form]:
        lengths = dict.fromkeys(self.storages, 0)
        for storage, form in zip(self.storages, self.forms, strict=True):
            lengths[storage] = max(lengths[storage], form.layout.extent, form.layout.offset)
        first = {storage: self.forms[self.storages.index(storage)] for storage in lengths}
        memory = {storage: self._filled(lengths[storage], first[storage]) for storage in lengths}
        pairs = zip(self.storages, self.forms, strict=True)
        return self._call([memory[s].as_strided(*form.layout) for s, form in pairs], {})

    def shrunk(self, sizes: dict[int, int], *, is_real: bool) -> list[Form]:
        forms = [form._replace(layout=_shrunk(form.layout, sizes)) for form in self.forms]
        if is_real:
            return self._call(
                [self._filled(f.layout.extent, f).as_strided(*f.layout) for f in forms], sizes
            )
        fakes = {
            id(x): torch.empty_strided(*form.layout[:2], dtype=form.dtype, device=form.device)
            for x, form in zip(self.operands, forms, strict=True)
        }
        args, kwargs = self._with(lambda operand: fakes[id(operand)], sizes)
        return list(map(Form.of, tensors_in(self.func(*args, **kwargs))))


class Trials:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._outcomes: dict[Hashable, Outcome | None] = {}

    def _is_safe(self, trial: _Trial, *, is_fused: bool) -> bool:
        func, name, device = trial.func, trial.name, self._memory.device
        if func.namespace != "aten" or _UNTRIED_TAGS & {*func.tags} or _FRAGILE_OPS.search(name):
            return False
        if device.type == "cuda":
            with torch.cuda.device(device):
                if _LIBRARY_OPS.search(name) or torch.cuda.is_current_stream_capturing():
                    return False
        # Integers may be counts or offsets that must fit together.
        takes_numbers = all(form.dtype.is_floating_point for form in trial.forms)
        return is_fused or takes_numbers or bool(_INDEXING_OPS.search(name))

    def outcome(
        self, func: OpOverload, args: Any, kwargs: Any, expected: Any, *, is_fused: bool
    ) -> Outcome | None:
        """`expected` are the fakes' results, or None if they raised. None if nothing was learnt."""
        trial = _Trial(self._memory, func, args, kwargs)
        if (key := (trial.key(), expected is None)) not in self._outcomes:
            is_safe = self._is_safe(trial, is_fused=is_fused)
            self._outcomes[key] = self._try(trial, expected, is_fused=is_fused) if is_safe else None
        return self._outcomes[key]

    def _try(self, trial: _Trial, expected: Any, *, is_fused: bool) -> Outcome | None:
        forms = trial.forms + list(map(Form.of, tensors_in(expected)))
        if expected is not None and not (_is_small(forms) or trial.overlaps()):
            long = sorted({n for form in forms for n in form.layout.shape if n > _LONGEST_KEPT})
            sizes = {size: _LONGEST_KEPT + 1 + place for place, size in enumerate(long)}
            try:
                if _LIBRARY_OPS.search(trial.name) or not _is_modest(
                    trial.shrunk(sizes, is_real=False)
                ):
                    return None
            except Exception:
                # The op's sizes depend on each other in ways that shrinking broke.
                return None
            with contextlib.suppress(Exception), in_eager():
                return Outcome(trial.shrunk(sizes, is_real=True), None, False)
            if not is_fused:
                return None
        try:
            with in_eager():
                return Outcome(trial.at_full_size(), None, True)
        except torch.OutOfMemoryError:
            return None
        except Exception as error:
            return Outcome([], error.with_traceback(None), True)


def _is_modest(forms: list[Form]) -> bool:
    return sum(math.prod(form.layout.shape) for form in forms) <= 32 * _MOST_ELEMENTS


def blank(form: Form) -> torch.Tensor:
    return torch.empty_strided(*form.layout[:2], dtype=form.dtype, device=form.device)


def with_eagers_unit_strides(x: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Eager gives a view's axis of one element the stride that follows from the next axis. That
    decides whether a convolution takes its channels to be last."""
    shape, strides = view.shape, list(view.stride())
    if view.dim() < 3 or not x.dim() or 0 in map(hint_of, shape):
        return view
    for axis in reversed(range(len(shape))):
        if isinstance(shape[axis], int) and shape[axis] == 1:
            is_last = axis == len(shape) - 1
            strides[axis] = x.stride(-1) if is_last else strides[axis + 1] * shape[axis + 1]
    if list(map(hint_of, strides)) == list(map(hint_of, view.stride())):
        return view
    return x.as_strided(shape, strides, view.storage_offset())


def as_in_eager(fake: torch.Tensor, form: Form, *, is_full_size: bool) -> torch.Tensor | None:
    """A blank like eager's result, or None if `fake` is like it already or nothing can be told."""
    own, layout = Form.of(fake), form.layout._replace(offset=0)
    is_constant = all(isinstance(size, int) for size in (*fake.shape, *fake.stride()))
    if is_full_size and own.layout[:2] == layout[:2] and own.dtype == form.dtype:
        return None
    if is_full_size and is_constant:
        return blank(form)
    order = _inner_axes_first(layout)
    if len(order) != fake.dim() or _dense_strides(layout.shape, order) != layout.strides:
        return None
    if own.layout.strides == _dense_strides(own.layout.shape, order) and own.dtype == form.dtype:
        return None
    strides = _dense_strides(fake.shape, order)
    return torch.empty_strided(fake.shape, strides, dtype=form.dtype, device=fake.device)
