"""What is measured once for a task on a card: which variants it takes, eager's and torch.compile's
times, and the roofline."""

from __future__ import annotations

import functools
import re
from typing import Any

from fusewright.checking import seeded, twin
from fusewright.judge import hardware, variants
from fusewright.judge.entries import Candidate, Kind, Options, TaskFile
from fusewright.judge.examiner import is_finite
from fusewright.judge.results import Statistics
from fusewright.judge.sandbox import CandidateError
from fusewright.judge.session import Session
from fusewright.judge.stopwatch import Stopwatch
from fusewright.judge.store import Store
from fusewright.judge.subject import Subject
from fusewright.task_files import SEED, TaskError


class Baselines:
    def __init__(self, subject: Subject, store: Store, card: str, options: Options) -> None:
        self._subject, self._store, self._card = subject, store, card
        # The limits are for candidates.
        self._options = Options(
            seconds=max(options.seconds, Options.seconds), remeasure=options.remeasure
        )

    def _cached(self, name: str, task: TaskFile | None, measure: Any) -> Any:
        key = [name, task and task.digest, self._card, hardware.versions()]
        return self._store.cached(key, measure, anew=self._options.remeasure)

    def _session(self, kind: Kind) -> Session:
        return Session(
            self._subject.file, Candidate(kind, kind), self._subject.device, self._options
        )

    def _surviving(self, trials: dict[str, variants.Variant]) -> list[str]:
        """Eager tries them in a process of its own, since on a GPU a refusal is fatal."""
        subject, waiting, survived, name = self._subject, list(trials), [], variants.OWN
        while waiting:
            with self._session("eager") as session:
                session.compile()
                session.construct()
                try:
                    while waiting:
                        name = waiting.pop(0)
                        if name == variants.PERTURBED:
                            session.construct({held.name: SEED for held in subject.held})
                        session.give([trials[name](subject.inputs(SEED))])
                        session.ask("call", SEED, [])
                        survived.append(name)
                except CandidateError as error:
                    # These would be cached as refusals, and weaken every later verdict.
                    if name == variants.OWN or re.search(
                        "out of memory|over the limit", str(error)
                    ):
                        raise
        return survived

    def _overflows(self, vary: variants.Variant) -> bool:
        subject = self._subject
        return not is_finite(seeded(twin(subject.model), vary(subject.inputs(SEED)), SEED))

    def _find_refused(self) -> list[str]:
        subject = self._subject
        trials: dict[str, variants.Variant] = {
            variants.OWN: list,
            **subject.binding,
            **subject.robustness,
        }
        if subject.held:
            trials[variants.PERTURBED] = list
        taken = self._surviving(trials)
        if not self._overflows(list):
            taken = [n for n in taken if n not in subject.binding or not self._overflows(trials[n])]
        return [name for name in trials if name not in taken]

    @functools.cached_property
    def refused(self) -> list[str]:
        """The variants on which the task raises, or gives values that are not finite."""
        try:
            return list(self._cached("refused", self._subject.file, self._find_refused))
        except CandidateError as error:
            raise TaskError(f"the task fails in a process of its own: {error}") from None

    def times(self, kind: Kind) -> dict[str, Statistics]:
        """Raises CandidateError if it cannot be timed."""

        def measure() -> dict[str, Statistics]:
            with self._session(kind) as session:
                session.compile()
                session.construct()
                return Stopwatch(self._subject, session, SEED, None).time().of

        return dict(self._cached(kind, self._subject.file, measure))

    def floors(self) -> tuple[float, float]:
        """The roofline's seconds, and those of the traffic that a cold call cannot avoid."""
        subject, device = self._subject, self._subject.device
        bandwidth = self._cached("bandwidth", None, lambda: hardware.bandwidth(device))
        written, arithmetic = sum(subject.output_bytes), 0.0
        if subject.operations:
            measure = functools.partial(hardware.arithmetic_rate, device, subject.dtype)
            arithmetic = subject.operations / self._cached(str(subject.dtype), None, measure)
        unavoidable = subject.read_bytes + max(0, written - hardware.cache_bytes(device))
        return max((subject.read_bytes + written) / bandwidth, arithmetic), unavoidable / bandwidth
