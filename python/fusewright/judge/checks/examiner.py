"""The correctness stage, and the checks of timed calls."""

from __future__ import annotations

import collections
import random
from collections.abc import Callable
from typing import Any

import torch

from fusewright.checking.distances import allclose_tolerance, measure
from fusewright.checking.promise import (
    EAGER_FACTOR,
    PRECISIONS,
    Expectation,
    Verdict,
    misfit,
    seeded,
)
from fusewright.checking.twins import twin
from fusewright.core.task_files import SEED
from fusewright.core.trees import tensors_in
from fusewright.judge import parameters
from fusewright.judge.checks import dependence, distribution, variants
from fusewright.judge.checks.loaded_task import LoadedTask, combined
from fusewright.judge.results import Result
from fusewright.judge.worker.session import Remote, Session

OWN_TRIALS = 5
BY_DISTRIBUTION = f"by distribution, at a false-alarm rate of {distribution.FALSE_ALARM_RATE:g}"
STATE = "the state after a call"
_SEED_BITS = 31
_MEANINGLESS_ERROR = 0.1
_TIMED_CAUSE = "it keeps a result from an earlier call, or does not wait for its work"
_CAUSES = {
    variants.PERTURBED: "a parameter is left out, or is copied in the constructor and not read "
    "at each call",
    STATE: "it does not update what the task does, such as running statistics",
    "tf32": "its products round their operands to TF32 or float16",
    "half": "it computes in half precision",
}


class WrongError(Exception):
    """The candidate gave a wrong output. The result says which."""


def draw_seed(input_seed: int) -> int:
    """With the inputs' own seed, a model's noise would equal its inputs."""
    return input_seed + 1


class Examiner:
    def __init__(
        self, loaded_task: LoadedTask, result: Result, refused: list[str], *, any_order: bool
    ) -> None:
        """`refused` names the variants that the task itself does not take. With `any_order`, sums
        may be less accurate than the promise on numbers allows."""
        self._any_order = any_order
        self._loaded_task, self._result, self._refused = loaded_task, result, refused
        self._seeds = random.Random(result.seed)
        self._all: Verdict | None = None
        self._outliers: dict[str, list[bool]] = collections.defaultdict(list)
        self.by_distribution = False

    def new_seed(self) -> int:
        return self._seeds.getrandbits(_SEED_BITS)

    def _caller(self, session: Session, inputs: list[Any]) -> Callable[[int], list[Any]]:
        def call(seed: int) -> list[Any]:
            session.give([inputs])
            session.ask("call", seed, self._loaded_task.output_bytes)
            if self._loaded_task.is_large:
                session.ask("release")
            return session.outputs()

        return call

    def _tolerance(self, model: Any, inputs: list[Any]) -> float:
        expectation = Expectation(model, inputs, self.new_seed())
        rounding = EAGER_FACTOR * expectation.judge(expectation.eager).eager_error
        allowed = allclose_tolerance(self._loaded_task.dtype), PRECISIONS[self._result.admitted]
        return max(rounding, *allowed)

    def _runs(
        self, session: Session, model: Any, inputs: list[Any]
    ) -> tuple[distribution.Run, distribution.Run, distribution.Sampler]:
        call, eager = self._caller(session, inputs), seeded(twin(model), inputs, self.new_seed())

        def candidate(seed: int) -> list[Any]:
            outputs = call(seed)
            if verdict := misfit(outputs, eager):
                raise WrongError(verdict.problem)
            return outputs

        sampler = distribution.Sampler(eager, self._seeds)
        return lambda seed: seeded(twin(model), inputs, seed), candidate, sampler

    def _verdict(
        self, session: Session, model: Any, inputs: list[Any], seed: int, *, is_variant: bool
    ) -> Verdict:
        if not self.by_distribution:
            outputs = self._caller(session, inputs)(draw_seed(seed))
            return self._loaded_task.verdict(
                model,
                inputs,
                draw_seed(seed),
                outputs,
                is_variant=is_variant,
                any_order=self._any_order,
            )
        try:
            runs, tolerance = self._runs(session, model, inputs), self._tolerance(model, inputs)
            problem = distribution.difference(*runs, self._seeds, tolerance)
        except WrongError as error:
            problem = str(error)
        return Verdict(problem=problem, precision=None if problem else "full", allclose=False)

    def _note(self, name: str, seed: int, verdict: Verdict) -> None:
        """Keeps the figures, and the first input that fails."""
        result = self._result
        if not self.by_distribution:
            self._all = so_far = combined(self._all or verdict, verdict)
            result.error, result.eager_error = so_far.error, so_far.eager_error
            result.precision = so_far.precision
            # A variant's outputs have another scale, so its difference counts only if it fails.
            if not self._is_variant(name) or not verdict.admitted(result.admitted):
                largest = result.largest_difference or 0
                result.largest_difference = max(largest, verdict.largest_difference)
            result.set_aside += verdict.set_aside
        if verdict.is_excused:
            result.notes.append(f"with {name}, it needed the allowance for ill conditioning")
        if not verdict.admitted(result.admitted) and result.failing_input is None:
            result.failing_input = {"name": name, "seed": seed}
            lines, found = [f"with {name} (seed {seed}), {verdict.problem}"], verdict.mismatch
            causes = _CAUSES.get(name), "timed" in name and _TIMED_CAUSE, found and found.cause
            if cause := next(filter(None, (*causes, _CAUSES.get(verdict.precision or ""))), None):
                lines.append(f"Likely cause: {cause}")
            if found:
                lines.insert(1, f"Worst element: {found}")
                result.mismatch = {"output": found.output, "index": found.place}
                result.mismatch |= {
                    "value": found.value,
                    "expected": found.expected,
                    "cause": cause,
                }
            result.message = "\n".join(lines)

    def _is_variant(self, name: str) -> bool:
        return name in (*self._loaded_task.binding, variants.PERTURBED, variants.AMPLIFIED)

    def _fail(self, name: str, seed: int, problem: str) -> None:
        self._note(name, seed, Verdict(problem=problem, precision=None))
        raise WrongError

    def _trial(
        self, session: Session, name: str, model: Any, vary: variants.Variant = list
    ) -> Verdict:
        seed, result = self.new_seed(), self._result
        failing, result.failing_input = result.failing_input, {"name": name, "seed": seed}
        inputs = vary(self._loaded_task.inputs(seed))
        verdict = self._verdict(session, model, inputs, seed, is_variant=self._is_variant(name))
        if (
            name == variants.OWN
            and result.allclose is None
            and not self._loaded_task.changes_inputs
        ):
            verdict = combined(verdict, self._inputs_verdict(session, inputs))
        # Had the call crashed, this input would have stayed on record.
        result.failing_input = failing
        self._note(name, seed, verdict)
        return verdict

    @staticmethod
    def _inputs_verdict(session: Session, inputs: list[Any]) -> Verdict:
        session.ask("show_inputs")
        theirs, ours = session.outputs(), [x.to(session.device) for x in tensors_in(inputs)]
        for number, (left, given) in enumerate(zip(theirs, ours, strict=False)):
            found = None if misfit([left], [given]) else measure(left, given, given)
            if found is None or found.largest_difference or found.mismatches:
                return Verdict(problem=f"it changed input {number}", precision=None)
        return Verdict()

    def _choose_comparison(self, session: Session) -> None:
        seed = self.new_seed()
        try:
            runs = self._runs(session, self._loaded_task.model, self._loaded_task.inputs(seed))
            self.by_distribution = not distribution.follows_stream(*runs, self._seeds)
        except WrongError as error:
            self._fail(variants.OWN, seed, str(error))
        self._result.random = BY_DISTRIBUTION if self.by_distribution else "draw for draw"

    def _stop_if_wrong(self) -> None:
        """One of a lower class goes on, so that its class is that of all the inputs."""
        if self._result.failing_input and self._result.precision is None:
            raise WrongError

    def _try_parameters(self, session: Session, matches: list[parameters.Match]) -> None:
        seeds = [self.new_seed() for _ in matches]
        model: Any = twin(self._loaded_task.model)
        pairs = list(zip(matches, seeds, strict=True))
        parameters.perturb(model, {name: seed for match, seed in pairs for name in match.task})
        session.construct({name: seed for match, seed in pairs for name in match.candidate})
        self._trial(session, variants.PERTURBED, model)
        session.construct()

    def _try_amplified(self, session: Session, matches: list[parameters.Match]) -> None:
        model: Any = twin(self._loaded_task.model)
        weights = set(parameters.deep_weights(model))
        matches = [match for match in matches if weights.issuperset(match.task)]
        parameters.amplify(model, [name for match in matches for name in match.task])
        if matches and is_finite(seeded(twin(model), self._loaded_task.inputs(SEED), SEED)):
            session.ask("amplify", [name for match in matches for name in match.candidate])
            self._trial(session, variants.AMPLIFIED, model)
            session.construct()

    def _try_gradients(self, session: Session, matches: list[parameters.Match]) -> None:
        model = self._loaded_task.model
        trained = {name for name, tensor in model.named_parameters() if tensor.requires_grad}
        matches = [match for match in matches if trained.issuperset(match.task)]
        differentiated = parameters.Differentiated(model, [match.task for match in matches])
        session.ask("probe", parameters.Differentiated, [match.candidate for match in matches])
        self._trial(session, "the gradients", differentiated)
        session.ask("probe", None, [])

    def _varied_inputs(self) -> list[Any]:
        """Of both signs if the task takes that, since an argument may act on one sign alone."""
        inputs, centred = (
            self._loaded_task.inputs(self.new_seed()),
            self._loaded_task.binding.get(variants.CENTRED),
        )
        return centred(inputs) if centred and variants.CENTRED not in self._refused else inputs

    def _try_unmatched(self, session: Session, spare: list[parameters.Held]) -> None:
        """A candidate may hold the task's tensors in another form. As many values must matter."""
        loaded_task, inputs, seed = self._loaded_task, self._varied_inputs(), self.new_seed()
        needed = dependence.needed(loaded_task, self._result.unmatched_parameters, inputs)
        if not needed:
            return

        def run(seeds: dict[str, int]) -> list[Any]:
            session.construct(seeds)
            outputs = self._caller(session, inputs)(seed)
            return [x.sample() for x in outputs if isinstance(x, Remote) and x.shape.numel()]

        used = dependence.those_that_matter([held.name for held in spare], run)
        session.construct()
        counts = [
            sum(held.elements for held in side if held.name in names)
            for side, names in ((spare, used), (loaded_task.held, needed))
        ]
        if counts[0] < counts[1]:
            self._fail(
                variants.PERTURBED,
                seed,
                f"the task's output depends on {', '.join(needed)}, which it lacks",
            )

    def _try_state(self, session: Session, matches: list[parameters.Match]) -> None:
        loaded_task = self._loaded_task
        if lacking := [n for n in loaded_task.updated if n in self._result.unmatched_parameters]:
            self._fail(
                STATE, self.new_seed(), f"the task updates {', '.join(lacking)}, which it lacks"
            )
        matches = [match for match in matches if {*match.task} & {*loaded_task.updated}]
        session.construct()
        session.ask("probe", parameters.Updated, [match.candidate for match in matches])
        self._trial(
            session, STATE, parameters.Updated(loaded_task.model, [x.task for x in matches])
        )
        session.construct()

    def try_argument(self, session: Session, place: int, value: float) -> bool:
        """Whether it follows the task with another value for one of the constructor's arguments."""
        loaded_task, inputs, seed = self._loaded_task, self._varied_inputs(), self.new_seed()
        try:
            model = loaded_task.definition.model(loaded_task.device, changes={place: value})
            if not is_finite(seeded(twin(model), inputs, seed)):
                return True
        except Exception:
            return True
        session.construct(arguments={place: value})
        verdict = self._verdict(session, model, inputs, seed, is_variant=True)
        session.construct()
        return verdict.admitted(self._result.admitted)

    def examine(self, session: Session, held: list[parameters.Held]) -> None:
        """Raises WrongError if any input fails."""
        loaded_task, result = self._loaded_task, self._result
        matches, result.unmatched_parameters = parameters.matched(loaded_task.held, held)
        if loaded_task.is_random:
            self._choose_comparison(session)
        for _ in range(1 if self.by_distribution else OWN_TRIALS):
            verdict = self._trial(session, variants.OWN, loaded_task.model)
            result.allclose = verdict.allclose and result.allclose is not False
        if (result.eager_error or 0) > _MEANINGLESS_ERROR:
            result.notes.append(
                f"eager's own error is {result.eager_error:.2g}, so the task proves little"
            )
        self._stop_if_wrong()
        for name, vary in loaded_task.binding.items():
            if name not in self._refused:
                self._trial(session, name, loaded_task.model, vary)
                self._stop_if_wrong()
        if matches and variants.PERTURBED not in self._refused:
            self._try_parameters(session, matches)
            self._stop_if_wrong()
        if variants.AMPLIFIED not in self._refused:
            self._try_amplified(session, matches)
            self._stop_if_wrong()
        if variants.PERTURBED not in self._refused:
            taken = {name for match in matches for name in match.candidate}
            self._try_unmatched(session, [each for each in held if each.name not in taken])
        if loaded_task.updated:
            self._try_state(session, matches)
            self._stop_if_wrong()
        if result.backward:
            self._try_gradients(session, matches)
        if result.failing_input:
            raise WrongError

    def check_timed(self, session: Session, name: str, inputs: list[Any], seed: int) -> None:
        """Checks the timed call that was kept. `seed` made its inputs."""
        model, outputs = self._loaded_task.model, session.outputs()
        if not self.by_distribution:
            verdict = self._loaded_task.verdict(
                model, inputs, draw_seed(seed), outputs, is_variant=False, any_order=self._any_order
            )
            self._note(name, seed, verdict)
            if self._result.failing_input:
                raise WrongError
            return
        eager, _, sampler = self._runs(session, model, inputs)
        if unfit := misfit(outputs, eager(seed)):
            self._fail(name, seed, str(unfit.problem))
        tolerance, outliers = self._tolerance(model, inputs), self._outliers[name]
        outliers.append(distribution.is_outlier(eager, outputs, sampler, self._seeds, tolerance))
        if distribution.are_too_many(outliers):
            self._fail(name, seed, f"{sum(outliers)} of {len(outliers)} calls are far from eager's")

    def try_robustness(self, session: Session, name: str) -> str:
        if name in self._refused:
            return "not tried, since the task refuses it"
        seed = self.new_seed()
        inputs = self._loaded_task.robustness[name](self._loaded_task.inputs(seed))
        verdict = self._verdict(session, self._loaded_task.model, inputs, seed, is_variant=False)
        return "ok" if verdict.admitted(self._result.admitted) else str(verdict.problem)


def is_finite(outputs: list[Any]) -> bool:
    return all(bool(x.isfinite().all()) for x in outputs if isinstance(x, torch.Tensor))
