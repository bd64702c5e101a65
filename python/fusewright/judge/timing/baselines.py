"""What is measured once for a task on a card: which variants it takes, eager's and torch.compile's
times, and the roofline."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from typing import Any

from fusewright.checking.promise import seeded
from fusewright.checking.twins import twin
from fusewright.core.task_files import SEED, TaskError
from fusewright.judge import hardware, parameters
from fusewright.judge.checks import variants
from fusewright.judge.checks.examiner import is_finite
from fusewright.judge.checks.loaded_task import LoadedTask
from fusewright.judge.entries import Kind, Options, TaskFile
from fusewright.judge.results import Statistics
from fusewright.judge.store.database import Store
from fusewright.judge.timing.peers import Peers
from fusewright.judge.timing.stopwatch import Stopwatch
from fusewright.judge.worker.sandbox import CandidateError

# Peers compile beside the judge while a call's tensors are under this share of the GPU's memory.
_SMALL_SHARE = 1 / 10
_PEERS = ("eager", "compile", "compile_tf32", "compile_graph")
_MOST_TRIES, _MOST_DRIFT, _CONFIRMED_SECONDS = 3, 1.3, 30


class Baselines:
    def __init__(self, loaded_task: LoadedTask, store: Store, card: str, options: Options) -> None:
        self._loaded_task, self._store, self._card = loaded_task, store, card
        # Limits and confinement are for candidates. A peer runs the task's code alone.
        self._options = Options(seconds=max(options.seconds, Options.seconds), sandbox=False)
        self._anew, self._confirmed_until = options.remeasure, 0.0
        # The kinds that were last timed on a busy machine, and so are not cached.
        self.disturbed: set[Kind] = set()
        self.peers = Peers(loaded_task.file, loaded_task.device, self._options)
        self.kinds: list[Kind] = ["eager", "compile"] if options.compile else ["eager"]
        if options.compile and options.compile_tf32:
            self.kinds.append("compile_tf32")
        if options.compile and loaded_task.device.type == "cuda":
            self.kinds.append("compile_graph")

    def _key(self, name: str, task: TaskFile | None) -> list[Any]:
        return [name, task and task.digest, self._card, hardware.versions()]

    def _cached(self, name: str, task: TaskFile | None, measure: Any) -> Any:
        return self._store.cached(self._key(name, task), measure, anew=self._anew)

    @property
    def _refusals_name(self) -> str:
        """What is cached says nothing of a variant that it did not try."""
        return f"refused among {', '.join(self._loaded_task.binding)}"

    def _distinct(self, kind: Kind) -> Kind:
        """Allowing TF32 changes only a GPU's matrix products."""
        matters = self._loaded_task.multiplies and self._loaded_task.device.type == "cuda"
        return "compile" if kind == "compile_tf32" and not matters else kind

    def starting_peers(self) -> contextlib.AbstractContextManager[None]:
        """Starts the processes for what has not been measured yet. On a CPU none would be spare."""
        loaded_task = self._loaded_task
        if loaded_task.device.type != "cuda":
            return contextlib.nullcontext()
        needs: dict[str, Kind] = {self._refusals_name: "eager"}
        needs |= {kind: kind for kind in map(self._distinct, self.kinds)}
        kinds = [
            kind
            for name, kind in needs.items()
            if self._store.find(self._key(name, loaded_task.file), anew=self._anew) is None
        ]
        memory = hardware.memory_bytes(loaded_task.device)
        is_small = loaded_task.read_bytes + sum(loaded_task.output_bytes) < _SMALL_SHARE * memory
        return self.peers.starting(kinds, is_small=is_small)

    def _surviving(self, trials: dict[str, variants.Variant]) -> list[str]:
        """Eager tries them in a process of its own, since on a GPU a refusal is fatal."""
        loaded_task, waiting, survived, name = self._loaded_task, list(trials), [], variants.OWN
        while waiting:
            with self.peers.session("eager") as session:
                try:
                    while waiting:
                        name = waiting.pop(0)
                        if name == variants.PERTURBED:
                            session.construct({held.name: SEED for held in loaded_task.held})
                        if name == variants.AMPLIFIED:
                            session.construct()
                            session.ask("amplify", parameters.deep_weights(loaded_task.model))
                        session.give([trials[name](loaded_task.inputs(SEED))])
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
        loaded_task = self._loaded_task
        return not is_finite(seeded(twin(loaded_task.model), vary(loaded_task.inputs(SEED)), SEED))

    def _find_refused(self) -> list[str]:
        loaded_task = self._loaded_task
        trials: dict[str, variants.Variant] = {
            variants.OWN: list,
            **loaded_task.binding,
            **loaded_task.robustness,
        }
        if loaded_task.held:
            trials[variants.PERTURBED] = list
        if parameters.deep_weights(loaded_task.model):
            trials[variants.AMPLIFIED] = list
        taken = self._surviving(trials)
        if not self._overflows(list):
            taken = [
                n for n in taken if n not in loaded_task.binding or not self._overflows(trials[n])
            ]
        return [name for name in trials if name not in taken]

    @functools.cached_property
    def refused(self) -> list[str]:
        """The variants on which the task raises, or gives values that are not finite."""
        try:
            return list(
                self._cached(self._refusals_name, self._loaded_task.file, self._find_refused)
            )
        except CandidateError as error:
            raise TaskError(f"the task fails in a process of its own: {error}") from None

    def _confirm(self) -> None:
        """If eager is now well under its cached time, then the machine was busy for the cache."""
        key = self._key("eager", self._loaded_task.file)
        self._confirmed_until = time.monotonic() + _CONFIRMED_SECONDS
        if not (cached := self._store.find(key, anew=self._anew)):
            return
        with self.peers.session("eager") as session:
            now = Stopwatch(self._loaded_task, session, SEED, None).time_calls().of
        if cached["call"]["median"] > _MOST_DRIFT * now["call"]["median"]:
            task, rates = self._loaded_task.file, ("bandwidth", str(self._loaded_task.dtype))
            stale = [self._key(kind, task) for kind in _PEERS] + [self._key(n, None) for n in rates]
            self._store.forget(stale)

    def times(self, kind: Kind) -> dict[str, Statistics]:
        """Raises CandidateError if it cannot be timed."""
        if kind == "eager" and time.monotonic() > self._confirmed_until:
            self._confirm()
        kind = self._distinct(kind)
        key = self._key(kind, self._loaded_task.file)
        self.disturbed.discard(kind)
        if cached := self._store.find(key, anew=self._anew):
            return dict(cached)
        with self.peers.session(kind) as session:
            for _ in range(_MOST_TRIES):
                times = Stopwatch(self._loaded_task, session, SEED, None).time_calls()
                if not times.disturbed:
                    break
            Stopwatch(self._loaded_task, session, SEED, None).time_singles(times)
        if times.disturbed:
            self.disturbed.add(kind)
        else:
            self._store.keep(key, times.of)
        return times.of

    def floors(self) -> tuple[float, float]:
        """The roofline's seconds, and those of the traffic that a cold call cannot avoid."""
        loaded_task, device = self._loaded_task, self._loaded_task.device

        def rate(name: str, measure: Any) -> float:
            return float(
                measure()
                if self.disturbed and not self._store.find(self._key(name, None), anew=self._anew)
                else self._cached(name, None, measure)
            )

        bandwidth = rate("bandwidth", lambda: hardware.bandwidth(device))
        written, arithmetic = sum(loaded_task.output_bytes), 0.0
        if loaded_task.operations:
            measure = functools.partial(hardware.arithmetic_rate, device, loaded_task.dtype)
            arithmetic = loaded_task.operations / rate(str(loaded_task.dtype), measure)
        unavoidable = loaded_task.read_bytes + max(0, written - hardware.cache_bytes(device))
        return max(
            (loaded_task.read_bytes + written) / bandwidth, arithmetic
        ), unavoidable / bandwidth
