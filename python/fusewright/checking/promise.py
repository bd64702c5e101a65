"""Holds outputs to the promise on numbers (docs/numbers.md)."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright.checking.distances import is_inexact, measure, norm
from fusewright.checking.mismatches import Mismatch, locate
from fusewright.checking.oracle import Recorder, ReplayError, copied, reference
from fusewright.checking.roundings import Nudges, Roundings
from fusewright.checking.twins import twin
from fusewright.core.trees import leaves, map_leaves, tensors_in

EAGER_FACTOR = 4
EPSILONS = 8
# The classes of precision, best first, each with the order of its relative error.
PRECISIONS = {"full": 0.0, "tf32": 2.0**-10, "half": 2.0**-6}
# Over one disturbed run. TF32's is of cut operands, and twice that still refuses bfloat16.
_ALLOWED_FACTORS = {"full": 4, "tf32": 2, "half": 4}
_JITTER = 1e-10
# More than an exponential amplifies an error before it overflows float32. Past it is a jump.
_MOST_CONDITION = 128
# From this many epsilons on, eager's error may be luck. It is then run with other last bits, often
# enough to meet the few roundings to TF32 that can make up the whole error.
_CHAOTIC_EPSILONS, _NEARBY_RUNS = 1024, 16

Model = Callable[..., Any]


@dataclass
class Verdict:
    """Errors are those of the output that comes nearest its bound."""

    error: float = 0
    eager_error: float = 0
    # Elements that depend on a comparison within rounding of a tie.
    set_aside: int = 0
    # How the promise is broken, if it is.
    problem: str | None = None
    largest_difference: float = 0
    # The best class that every output is in.
    precision: str | None = "full"
    # KernelBench's verdict.
    allclose: bool = True
    # Whether it passed only by the allowance for an ill-conditioned model.
    is_excused: bool = False
    # The output that the problem is in, and for the judge its worst element.
    output: int | None = None
    mismatch: Mismatch | None = None

    def admitted(self, precision: str) -> bool:
        return self.precision is not None and PRECISIONS[self.precision] <= PRECISIONS[precision]


def lower_precision(one: str | None, other: str | None) -> str | None:
    return None if one is None or other is None else max(one, other, key=PRECISIONS.__getitem__)


def _form(output: Any, *, strides: bool) -> Any:
    if not hasattr(output, "dtype"):
        return output
    form = f"{output.dtype} {tuple(output.shape)}"
    if strides:
        steps = zip(output.shape, output.stride(), strict=True)
        form += f" with strides {[stride for size, stride in steps if size > 1 and output.numel()]}"
    return f"{form} on {output.device}"


def misfit(outputs: list[Any], eager: list[Any], *, strides: bool = False) -> Verdict | None:
    """The verdict on outputs whose number, dtypes, shapes or devices are not eager's."""
    if len(outputs) != len(eager):
        problem = f"there are {len(outputs)} outputs, and eager has {len(eager)}"
        return Verdict(problem=problem, precision=None, allclose=False)
    for number, pair in enumerate(zip(outputs, eager, strict=True)):
        ours, theirs = (_form(output, strides=strides) for output in pair)
        if ours != theirs:
            problem = f"output {number} is {ours}, and eager's is {theirs}"
            return Verdict(problem=problem, precision=None, allclose=False)
    return None


def seeded(model: Model, inputs: Sequence[Any], seed: int) -> list[Any]:
    arguments = copied(tuple(inputs))
    torch.manual_seed(seed)
    return leaves(model(*arguments))


class Expectation:
    """What one seeded call of a model should give. The model is left as it is."""

    def __init__(
        self, model: Model, inputs: Sequence[Any], seed: int, eager: list[Any] | None = None
    ) -> None:
        self._model, self._inputs, self._seed = model, inputs, seed
        # Some ops take another path while they are recorded, so this is from a plain call.
        self.eager = seeded(twin(model), inputs, seed) if eager is None else eager
        self.recording = self._recorded(gaps=False)

    def _recorded(self, *, gaps: bool) -> Recorder:
        model, recording = twin(self._model), Recorder(gaps=gaps)
        arguments = copied(tuple(self._inputs))
        torch.manual_seed(self._seed)
        with recording:
            model(*arguments)
        return recording

    @functools.cached_property
    def _exact(self) -> list[Any] | None:
        try:
            return reference(self._model, self._inputs, self.recording)
        except ReplayError:
            return None

    def _ties(self) -> list[Any]:
        recording = self._recorded(gaps=True)
        if not recording.gaps:
            return [None] * len(self.eager)
        one, other = (
            reference(self._model, self._inputs, recording, tie_goes=way) for way in (False, True)
        )
        return [
            (a != b) & (a == a) if isinstance(a, torch.Tensor) else None
            for a, b in zip(one, other, strict=True)
        ]

    def _moves(self, exact: list[Any], *, with_parameters: bool) -> list[float]:
        """How far each output moves for a relative change in the inputs."""
        moves = [0.0] * len(exact)
        for _ in range(3):
            moved = reference(
                self._model,
                self._inputs,
                self.recording,
                jitter=_JITTER,
                jitters_parameters=with_parameters,
            )
            for number, output in enumerate(exact):
                if isinstance(output, torch.Tensor) and output.is_floating_point():
                    move = measure(moved[number], output, output).error / _JITTER
                    moves[number] = max(moves[number], move)
        return moves

    def _scatter(self, exact: list[Any]) -> list[float]:
        """For each output that eager gets badly wrong, the scale at which the bound admits twice
        its errors with inputs and products one rounding away. In a chaotic model those vary a
        hundredfold."""

        def epsilons(output: Any, due: Any) -> float:
            if not isinstance(output, torch.Tensor) or not output.is_floating_point():
                return 0.0
            return measure(output, output, due).error / torch.finfo(output.dtype).eps

        is_chaotic = [
            (error := epsilons(output, due)) > 0 and error > _CHAOTIC_EPSILONS * norm(due)
            for output, due in zip(self.eager, exact, strict=True)
        ]
        scales = [0.0] * len(exact)
        nudges = Nudges(self._seed)
        for _ in range(_NEARBY_RUNS * any(is_chaotic)):
            model, inputs = twin(self._model), map_leaves(nudges.nudged, self._inputs)
            with nudges:
                nearby = seeded(model, inputs, self._seed)
            for number in itertools.compress(range(len(exact)), is_chaotic):
                error = 0 if misfit(nearby, self.eager) else epsilons(nearby[number], exact[number])
                scales[number] = max(scales[number], 2 * error / EPSILONS)
        return scales

    def _allowances(self, exact: list[Any], precision: str) -> list[float]:
        """For each output, a few times what honest kernels of a class would move it by."""
        moved = reference(
            self._model, self._inputs, self.recording, Roundings(precision, self._seed)
        )
        return [
            _ALLOWED_FACTORS[precision] * measure(other, output, output).error
            if isinstance(output, torch.Tensor) and output.is_floating_point()
            else 0.0
            for other, output in zip(moved, exact, strict=True)
        ]

    def _verdict(
        self,
        outputs: list[Any],
        asides: list[Any],
        scales: list[float],
        allowances: list[float] | None = None,
    ) -> Verdict:
        verdict, worst = Verdict(), -1.0
        strictness = 2 if self.recording.is_one_product else 1
        for number, (eager, exact) in enumerate(
            zip(self.eager, self._exact or self.eager, strict=True)
        ):
            if not isinstance(eager, torch.Tensor):
                continue
            found = measure(outputs[number], eager, exact, asides[number])
            verdict.set_aside += 0 if asides[number] is None else int(asides[number].sum())
            verdict.largest_difference = max(verdict.largest_difference, found.largest_difference)
            verdict.allclose &= not found.not_close
            excess, problem = math.inf, f"differs from eager's in {found.mismatches} places"
            error, size = math.inf, 1.0
            if is_inexact(eager.dtype):
                limits, size = torch.finfo(eager.dtype), max(found.size, scales[number])
                bound = max(EAGER_FACTOR * found.eager_error, EPSILONS * limits.eps * size)
                bound = max(bound / strictness, limits.tiny) + (
                    allowances[number] if allowances else 0
                )
                size = size or 1
                if not found.mismatches:
                    excess, error = found.error / bound, found.error / size
                    problem = f"has error {error:.2g}, over the bound of {bound / size:.2g}"
            elif not found.mismatches:
                continue
            if excess > worst:
                worst, verdict.error, verdict.eager_error = excess, error, found.eager_error / size
                if excess > 1:
                    verdict.problem, verdict.precision = f"output {number} {problem}", None
                    verdict.output = number
        return verdict

    def judge(self, outputs: list[Any], *, strides: bool = False) -> Verdict:
        """Holds outputs to the promise. Each may be anything with a tensor's form that gives its
        slices."""
        return self._by_the_promise(outputs, strides=strides)[0]

    def _by_the_promise(
        self, outputs: list[Any], *, strides: bool = False
    ) -> tuple[Verdict, list[Any], list[float]]:
        """With the elements that were set aside, and the scales of outputs whose values cancel."""
        ties, cancelled = [None] * len(outputs), [0.0] * len(outputs)
        if verdict := misfit(outputs, self.eager, strides=strides):
            return verdict, ties, cancelled
        verdict = self._verdict(outputs, ties, cancelled)
        if verdict.problem is None or (exact := self._exact) is None:
            return verdict, ties, cancelled
        # The allowances cost more runs, so they are worked out only when needed.
        ties, most = self._ties(), math.hypot(*map(norm, tensors_in(self._inputs)))
        cancelled = [min(most, move) for move in self._moves(exact, with_parameters=False)]
        return self._verdict(outputs, ties, cancelled), ties, cancelled

    def classify(self, outputs: list[Any], *, conditioned: bool, any_order: bool) -> Verdict:
        """Finds the best class that outputs are in. `conditioned` also allows what the model makes
        of a rounding of its inputs and parameters, and `any_order` what it makes of serial sums."""
        verdict, ties, scales = self._by_the_promise(outputs)
        if verdict.output is None:
            return verdict
        if (exact := self._exact) and math.isfinite(verdict.error):
            scales = list(map(max, scales, self._scatter(exact)))
            if conditioned:
                moves = zip(scales, self._moves(exact, with_parameters=True), exact, strict=True)
                scales = [
                    max(least, move and min(move, _MOST_CONDITION * norm(x)))
                    for least, move, x in moves
                ]
            verdict = self._verdict(outputs, ties, scales)
            verdict.is_excused = verdict.problem is None
        for precision in list(PRECISIONS)[not any_order :]:
            if exact is None or verdict.precision or math.isinf(verdict.error):
                break
            lenient = self._verdict(outputs, ties, scales, self._allowances(exact, precision))
            if precision == "full":
                verdict = lenient
            elif lenient.problem is None:
                verdict.precision = precision
        if (n := verdict.output) is not None:
            verdict.mismatch = locate(
                n, outputs[n], self.eager[n], (exact or self.eager)[n], ties[n]
            )
        return verdict


@torch.no_grad()
def check(model: Model, candidate: Model, inputs: Sequence[Any], seed: int = 0) -> Verdict:
    """Compares one call of `candidate` with `model`, in its own precision and in float64."""
    expectation = Expectation(twin(model), inputs, seed)
    return expectation.judge(seeded(candidate, inputs, seed), strides=True)
