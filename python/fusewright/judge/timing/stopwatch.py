"""The timing stage. No two timed calls have the same values, and some of them are checked."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.checking import timing
from fusewright.judge import hardware
from fusewright.judge.checks.examiner import draw_seed
from fusewright.judge.checks.loaded_task import LoadedTask
from fusewright.judge.results import Statistics, summarised
from fusewright.judge.worker.sandbox import CandidateError
from fusewright.judge.worker.session import Session

_ROUNDS = 7
_ROUND_SECONDS = 0.01
_MOST_REPEATS = 200
# For the inputs of one round.
_POOL_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}
_SINGLES = {"cpu": 8, "cuda": 30}
_FEWEST_SINGLES = 8
_SINGLES_SECONDS = 0.01
_CHECKED_SINGLES = 8
_CHECKED_IF_LARGE = 1
# What a round may take beyond its calls, by the judge's clock: requests, seconds and a share.
_ALLOWED_LATENCIES, _ALLOWED_SECONDS, _ALLOWED_SHARE = 4, 200e-6, 0.25
# The share of a loop for which its threads may wait for a core.
_MOST_WAITING = 0.2
# The judge's own OpenMP threads spin for a while after their work, on the candidate's cores.
_SPIN_SECONDS = 0.005

Check = Callable[[Session, str, list[Any], int], None]


@dataclass
class Times:
    """In microseconds, for "call", "warm" and "cold"."""

    of: dict[str, Statistics] = field(default_factory=dict)
    misreported: bool = False
    # Whether other work kept it from its cores in most loops.
    disturbed: bool = False


def ranked(times: dict[str, Statistics], device_type: str) -> Statistics:
    """In milliseconds. Neither work on the host nor data left in the cache can lower it."""
    kinds = ["call", "cold"] if device_type == "cuda" else ["call"]
    slower = max((times[kind] for kind in kinds), key=lambda each: each["median"])
    return {name: value if name == "num_trials" else value / 1e3 for name, value in slower.items()}


class Stopwatch:
    def __init__(
        self, loaded_task: LoadedTask, session: Session, seed: int, check: Check | None
    ) -> None:
        self._loaded_task, self._session, self._check = loaded_task, session, check
        self._seeds = random.Random(f"timing {seed}")
        self._waits: list[bool] = []

    def _give(self, count: int) -> list[tuple[list[Any], int]]:
        seeds = [self._seeds.getrandbits(31) for _ in range(count)]
        sets = [self._loaded_task.inputs(seed) for seed in seeds]
        self._session.give(sets)
        if self._loaded_task.device.type == "cpu" and torch.get_num_threads() > 1:
            time.sleep(_SPIN_SECONDS)
        return list(zip(sets, seeds, strict=True))

    def _checked(self, count: int, most: int) -> set[int]:
        few = self._loaded_task.is_large and not self._loaded_task.is_random
        return set(self._seeds.sample(range(count), _CHECKED_IF_LARGE if few else most))

    def _round(self, repeats: int, *, is_checked: bool = False) -> tuple[float, float]:
        """Its seconds as reported, and by the judge's clock."""
        session, given = self._session, self._give(repeats)
        kept = 0 if self._loaded_task.is_stateful else self._seeds.randrange(repeats)
        inputs, seed = given[kept]
        session.ask("prepare_loop", draw_seed(seed), kept)
        reported, waited = session.seconds("loop")
        self._waits.append(waited > _MOST_WAITING * reported)
        seen = session.sandbox.last_seconds
        if self._check and is_checked:
            self._check(session, "the inputs of a timed loop", inputs, seed)
        return reported, seen

    def _calls(self, times: Times) -> None:
        device_type = self._loaded_task.device.type
        most = min(_MOST_REPEATS, _POOL_BYTES[device_type] // max(self._loaded_task.input_bytes, 1))
        repeats = 1
        for _ in range(3):
            each = max(self._round(repeats)[0] / repeats, 1e-9)
            repeats = timing.repeats_within(_ROUND_SECONDS, each, min(most, 10 * repeats))
        repeats = timing.repeats_within(_ROUND_SECONDS, each, most)
        checked = self._checked(_ROUNDS, _ROUNDS)
        rounds = [self._round(repeats, is_checked=n in checked) for n in range(_ROUNDS)]
        times.disturbed = sum(self._waits[-_ROUNDS:]) > _ROUNDS // 2
        latency = self._session.latency
        allowed = _ALLOWED_LATENCIES * latency + _ALLOWED_SECONDS
        # A busy machine delays some replies. A false clock is short in every round.
        times.misreported = all(
            seen > (1 + _ALLOWED_SHARE) * told + allowed for told, seen in rounds
        )
        seconds = [seen - latency if times.misreported else told for told, seen in rounds]
        times.of["call"] = summarised([1e6 * max(each, 1e-9) / repeats for each in seconds])

    def time_singles(self, times: Times) -> None:
        loaded_task, session = self._loaded_task, self._session
        most, each = _SINGLES[loaded_task.device.type], times.of["call"]["median"] / 1e6
        count = max(_FEWEST_SINGLES, timing.repeats_within(_SINGLES_SECONDS, each, most))
        sets = 2 if loaded_task.input_bytes < hardware.cache_bytes(loaded_task.device) else 1
        checked = self._checked(2 * count, _CHECKED_SINGLES)
        session.ask("start_singles")
        for number in range(2 * count):
            inputs, seed = self._give(sets)[-1]
            session.ask("single", draw_seed(seed), number >= count)
            if self._check and number in checked:
                self._check(session, "the inputs of a timed call", inputs, seed)
            del inputs
        microseconds = [1e6 * seconds for seconds in session.seconds("stop_singles")]
        if len(microseconds) != 2 * count:
            raise CandidateError("it tampered with its trace")
        times.of["warm"] = summarised(microseconds[:count])
        times.of["cold"] = summarised(microseconds[count:])

    def time_calls(self) -> Times:
        times = Times()
        self._calls(times)
        return times

    def time(self) -> Times:
        """Calls come first, since launches are slower once the profiler has been started."""
        times = self.time_calls()
        self.time_singles(times)
        return times
