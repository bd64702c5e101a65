"""A task as the judge holds it: its model, what is known of it, and the verdict on a call."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from fusewright.checking.distances import measure
from fusewright.checking.oracle import Recorder, copied, reference
from fusewright.checking.promise import Expectation, Verdict, lower_precision, misfit, seeded
from fusewright.checking.twins import twin
from fusewright.core.task_files import SEED
from fusewright.core.trees import leaves, map_leaves, tensors_in
from fusewright.judge import parameters
from fusewright.judge.checks import variants
from fusewright.judge.entries import TaskFile

# Past this many bytes of inputs and outputs, float64 takes a batch this much at a time.
LARGE_BYTES = {"cpu": 1 << 28, "cuda": 1 << 30}
_UNMOVED = 1e-6
_TRIED_ROWS = 4


def _bytes(tree: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(tree))


def are_apart(one: list[Any], other: list[Any], tolerance: float = _UNMOVED) -> bool:
    found = (measure(a, b, b) for a, b in zip(tensors_in(one), tensors_in(other), strict=True))
    return any(each.mismatches or each.error > tolerance * each.size for each in found)


def combined(one: Verdict, other: Verdict) -> Verdict:
    """The figures are those of the lower precision, or else of the larger error."""
    precision = lower_precision(one.precision, other.precision)
    worse = max(one, other, key=lambda verdict: (verdict.precision == precision, verdict.error))
    return Verdict(
        worse.error,
        worse.eager_error,
        one.set_aside + other.set_aside,
        worse.problem,
        max(one.largest_difference, other.largest_difference),
        precision,
        one.allclose and other.allclose,
        one.is_excused or other.is_excused,
        worse.output,
        worse.mismatch,
    )


class LoadedTask:
    def __init__(self, file: TaskFile, device: torch.device) -> None:
        self.file, self.device = file, device
        self.definition = file.definition()
        self.model = self.definition.model(device)
        self.held = parameters.inventory(self.model)
        inputs = self.inputs(SEED)
        self.binding, self.robustness = variants.binding(inputs), variants.robustness(inputs)
        self.input_bytes = _bytes(inputs)
        self.read_bytes = self.input_bytes + _bytes(list(self.model.parameters()))
        self._study(inputs)
        self.is_large = self.input_bytes + sum(self.output_bytes) > LARGE_BYTES[device.type]

    def _study(self, inputs: list[Any]) -> None:
        model: Any = twin(self.model)
        arguments = copied(tuple(inputs))
        with FlopCounterMode(display=False) as counter, Recorder() as recording:
            outputs = tensors_in(model(*arguments))
        self.operations, self.is_random = counter.get_total_flops(), bool(recording.draws)
        counted = counter.get_flop_counts().get("Global", {})
        self.multiplies = any("conv" not in str(op) for op in counted)
        self.output_bytes = [output.nbytes for output in outputs]
        floats = [x.dtype for x in tensors_in((inputs, outputs)) if x.is_floating_point()]
        self.dtype = floats[0] if floats else torch.float32
        self.changes_inputs = are_apart(list(arguments), inputs, 0)
        after = parameters.floating_tensors(model)
        before = parameters.floating_tensors(self.model)
        self.updated = [
            name
            for name, x in before.items()
            if name in after
            and after[name].shape == x.shape
            and not torch.allclose(after[name], x, 0, 0, equal_nan=True)
        ]
        self.batch = outputs[0].shape[0] if outputs and outputs[0].dim() else 0
        del arguments, outputs, recording
        first = seeded(twin(self.model), inputs, SEED)
        self.is_stateful = are_apart(seeded(model, inputs, SEED), first)
        # With the seeds alike, only the inputs differ.
        other = seeded(twin(self.model), self.inputs(SEED + 1), SEED)
        self.ignores_inputs = misfit(other, first) is None and not are_apart(other, first)

    def inputs(self, seed: int) -> list[Any]:
        return self.definition.inputs(self.device, seed)

    def _rows(self, inputs: list[Any], rows: slice, count: int) -> list[Any]:
        """The first `count` inputs that have the batch's length, cut to some rows."""
        taken = iter(range(count))

        def cut(leaf: Any) -> Any:
            is_batched = isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (self.batch,)
            return leaf[rows].clone() if is_batched and next(taken, None) is not None else leaf

        return list(map_leaves(cut, inputs))

    def _keeps_rows_apart(self, inputs: list[Any], count: int) -> bool:
        try:
            whole, part = (
                reference(self.model, self._rows(inputs, rows, count), Recorder())
                for rows in (slice(_TRIED_ROWS), slice(1, _TRIED_ROWS - 1))
            )
            middle = [output[1 : _TRIED_ROWS - 1] for output in whole]
        except Exception:
            return False
        has_rows = all(len(output) == _TRIED_ROWS for output in whole)
        return has_rows and misfit(part, middle) is None and not are_apart(part, middle, 1e-12)

    @functools.cached_property
    def _batched_inputs(self) -> int:
        """How many inputs are cut to take a large batch in parts, or 0 if it cannot be."""
        if not self.is_large or self.is_random or self.batch < 2 * _TRIED_ROWS:
            return 0
        inputs = self.inputs(SEED)
        counts = dict.fromkeys([len(leaves(inputs)), 1])
        return next((count for count in counts if self._keeps_rows_apart(inputs, count)), 0)

    @property
    def rows_at_once(self) -> int | None:
        """None if float64 takes the whole batch at once."""
        if not self._batched_inputs:
            return None
        share = LARGE_BYTES[self.device.type] / (self.input_bytes + sum(self.output_bytes))
        return max(1, int(self.batch * share))

    def _parts(self, *, reduced: bool) -> Iterator[slice]:
        step = self.rows_at_once or self.batch
        for start in [self.batch - step] if reduced else range(0, self.batch, step):
            yield slice(min(start, self.batch - step), start + step)

    def verdict(
        self,
        model: Any,
        inputs: list[Any],
        seed: int,
        outputs: list[Any],
        *,
        is_variant: bool,
        any_order: bool,
    ) -> Verdict:
        """The candidate and eager always take the whole batch. For a variant, a large task is
        compared on its last rows alone. A variant may also be far from what the model is meant for,
        where honest float32 kernels differ from eager by more than the promise."""
        allowed = {"conditioned": is_variant, "any_order": any_order}
        if not self.rows_at_once or isinstance(model, parameters.Probe):
            return Expectation(model, inputs, seed).classify(outputs, **allowed)
        eager = seeded(twin(model), inputs, seed)
        if verdict := misfit(outputs, eager):
            return verdict

        def of_part(rows: slice) -> Verdict:
            given = self._rows(inputs, rows, self._batched_inputs)
            expectation = Expectation(model, given, seed, [x[rows] for x in eager])
            found = expectation.classify([output.narrowed(rows) for output in outputs], **allowed)
            if found.mismatch:
                found.mismatch.place[0] += rows.start
            return found

        return functools.reduce(combined, map(of_part, self._parts(reduced=is_variant)))
