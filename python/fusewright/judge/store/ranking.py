"""Ranks the kernels of each task."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from fusewright.judge.results import Result

# Times this near are tied even when their own spread is less, since it misses drift between runs.
LEAST_NOISE = 0.03


@dataclass
class Standing:
    rank: int | None
    result: Result


@dataclass
class Contest:
    """One task at its sizes, on one kind of hardware, at one admitted precision."""

    # Every result, oldest first.
    attempts: list[Result]
    # One for each source: the ranked, and then the others.
    standings: list[Standing]

    @property
    def first(self) -> Result:
        return self.attempts[0]

    @property
    def best(self) -> Result | None:
        return self.standings[0].result if self.standings[0].rank else None

    @property
    def title(self) -> str:
        first = self.first
        sizes = "".join(f", {name}={value}" for name, value in first.settings.items())
        admitted = "" if first.admitted == "full" else f", {first.admitted} admitted"
        dtype = f", {first.dtype}" if first.dtype else ""
        workloads = ", several workloads" if first.workloads else ""
        return f"{first.task}{sizes}{workloads}{dtype}{admitted}"


def _is_timed(result: Result) -> bool:
    return result.correctness and result.runtime > 0


def _representative(results: list[Result]) -> Result:
    """A source that was ever wrong is wrong. Judging one again and again gains it nothing."""
    timed = sorted(filter(_is_timed, results), key=lambda result: result.runtime)
    wrong = [result for result in results if result.status == "wrong"]
    return wrong[0] if wrong else timed[len(timed) // 2] if timed else results[-1]


def are_tied(leader: Result, other: Result) -> bool:
    fast, slow = leader.runtime_stats, other.runtime_stats
    # A wide spread excuses nothing if every trial of the one beat every trial of the other.
    noise = (fast["spread"] + slow["spread"]) / 2 if slow["min"] <= fast["max"] else 0
    return other.runtime - leader.runtime <= max(LEAST_NOISE * leader.runtime, noise)


def _standings(attempts: list[Result]) -> list[Standing]:
    sources = collections.defaultdict(list)
    for result in attempts:
        sources[result.candidate_digest].append(result)
    entries = list(map(_representative, sources.values()))
    standings: list[Standing] = []
    leader = None
    for place, result in enumerate(sorted(filter(_is_timed, entries), key=lambda r: r.runtime), 1):
        if leader is None or not are_tied(leader.result, result):
            leader = Standing(place, result)
        standings.append(Standing(leader.rank, result))
    return standings + [Standing(None, result) for result in entries if not _is_timed(result)]


def contests(results: list[Result]) -> list[Contest]:
    """By hardware, level and problem."""
    groups = collections.defaultdict(list)
    for result in results:
        groups[result.hardware, result.task_digest, result.admitted].append(result)

    def order(contest: Contest) -> tuple[str, float, float, str]:
        first = contest.first
        return first.hardware, first.level or math.inf, first.problem_id or math.inf, contest.title

    return sorted((Contest(group, _standings(group)) for group in groups.values()), key=order)
