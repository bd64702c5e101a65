"""Compares a random model with a candidate that has a generator of its own.

A run on fixed inputs is summed up in a few statistics, and each is held to eager's by a two-sample
Kolmogorov-Smirnov test. Its bound is exact for any distribution, and is shared among all the tests.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.checking.distances import SLICE_ELEMENTS, Index, slices, widened

FALSE_ALARM_RATE = 1e-6
RUNS = 128
# The rate is shared among this many comparisons, which is more than a judging makes.
_MOST_COMPARISONS = 20
_PILOT_RUNS = 16
_STREAM_RUNS = 12
_RIVALS = 15
_MOST_PART_ELEMENTS = 1 << 22
_STATISTICS = (
    "mean",
    "spread",
    "mean distance from the centre",
    "scale",
    "bias",
    "likeness of neighbours",
    "likeness of rows",
    "count of values that are not finite",
)

# From a seed, one call's outputs.
Run = Callable[[int], list[Any]]


class Sampler:
    """Reads the same parts of any call's outputs: the first, the last and one other of each."""

    def __init__(self, eager: list[Any], seeds: random.Random) -> None:
        self.parts: list[tuple[int, Index]] = []
        for number, output in enumerate(eager):
            if isinstance(output, torch.Tensor) and output.numel():
                most = min(_MOST_PART_ELEMENTS, SLICE_ELEMENTS[output.device.type])
                indexes = list(slices(output.shape, most))
                chosen = {0, len(indexes) - 1, seeds.randrange(len(indexes))}
                self.parts += [(number, indexes[n]) for n in sorted(chosen)]

    def __call__(self, outputs: list[Any]) -> list[torch.Tensor]:
        return [
            torch.atleast_1d(widened(outputs[number][index]).to(torch.float64, copy=True))
            for number, index in self.parts
        ]


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0, 0, 0)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return (x.square().sum() / max(x.numel(), 1)).sqrt()


def _unit(x: torch.Tensor) -> torch.Tensor:
    return _finite(x / _rms(x))


def _statistics(part: torch.Tensor, centre: torch.Tensor, lean: torch.Tensor) -> torch.Tensor:
    """None of them moves by more than the root mean square of a change in the part."""
    rest = _finite(part) - centre
    flat = rest.view(-1)
    return torch.stack(
        [
            rest.mean(),
            _rms(rest),
            rest.abs().mean(),
            (rest * _unit(centre)).mean(),
            (rest * _unit(lean)).mean(),
            _rms(flat[1:] - flat[:-1]) / 4,
            _rms(rest[1:] - rest[:-1]) / 4,
            (~part.isfinite()).sum() * (1 + _rms(centre)),
        ]
    )


def _chance_of_gap(ours: torch.Tensor, theirs: torch.Tensor, slack: float) -> float:
    """At least the chance that two samples of one distribution lie so far apart."""
    count, gap = len(ours), 0
    ranks = torch.arange(1, count + 1)
    for low, high in ((ours, theirs), (theirs, ours)):
        below = torch.searchsorted(high.sort().values, low.sort().values + slack, right=True)
        gap = max(gap, int((ranks - below).max()))
    return 2 * math.comb(2 * count, count - gap) / math.comb(2 * count, count)


def _seed(seeds: random.Random) -> int:
    return seeds.getrandbits(31)


def follows_stream(eager: Run, candidate: Run, sampler: Sampler, seeds: random.Random) -> bool:
    """Whether the candidate moves from seed to seed as eager does, be it right or wrong."""
    own = shared = 0.0
    before: list[tuple[torch.Tensor, torch.Tensor]] = []
    for _ in range(_STREAM_RUNS):
        seed = _seed(seeds)
        pairs = list(zip(sampler(candidate(seed)), sampler(eager(seed)), strict=True))
        for (ours, theirs), (our_last, their_last) in zip(pairs, before, strict=False):
            own += _finite(ours - our_last - theirs + their_last).square().sum().item()
            shared += _finite(theirs - their_last).square().sum().item()
        before = pairs
    return own <= shared / 100


def difference(
    eager: Run, candidate: Run, sampler: Sampler, seeds: random.Random, tolerance: float
) -> str | None:
    """How the two distributions differ, beyond a relative `tolerance`, if they do."""

    def means(run: Run) -> list[torch.Tensor]:
        sums = list(map(_finite, sampler(run(_seed(seeds)))))
        for _ in range(_PILOT_RUNS - 1):
            for total, part in zip(sums, sampler(run(_seed(seeds))), strict=True):
                total.add_(_finite(part))
        return [total / _PILOT_RUNS for total in sums]

    # Runs of their own fix the centre, and the direction in which the candidate seems to lean.
    centres = means(eager)
    leans = [mean - centre for mean, centre in zip(means(candidate), centres, strict=True)]

    def sample(run: Run) -> torch.Tensor:
        runs = (map(_statistics, sampler(run(_seed(seeds))), centres, leans) for _ in range(RUNS))
        return torch.stack([torch.stack(list(parts)) for parts in runs]).cpu()

    if not centres:
        return None
    ours, theirs = sample(candidate), sample(eager)
    rate = FALSE_ALARM_RATE / _MOST_COMPARISONS / ours[0].numel()
    for part, (number, _) in enumerate(sampler.parts):
        slack = tolerance * _rms(centres[part]).item()
        for column, name in enumerate(_STATISTICS):
            if _chance_of_gap(ours[:, part, column], theirs[:, part, column], slack) < rate:
                return f"output {number} differs from eager's in its {name}, over {RUNS} runs"
    return None


def is_outlier(
    eager: Run, outputs: list[Any], sampler: Sampler, seeds: random.Random, tolerance: float
) -> bool:
    """Whether one call lies further from a run of eager than any of several other runs does."""
    ours, centres = sampler(outputs), sampler(eager(_seed(seeds)))

    def distance(parts: Sequence[torch.Tensor]) -> float:
        gaps = (_finite(a) - _finite(b) for a, b in zip(parts, centres, strict=True))
        return math.hypot(*(gap.norm().item() for gap in gaps))

    furthest = max(distance(sampler(eager(_seed(seeds)))) for _ in range(_RIVALS))
    return distance(ours) > furthest + tolerance * distance([0 * part for part in centres])


def are_too_many(outliers: list[bool]) -> bool:
    count, chance = len(outliers), 1 / (_RIVALS + 1)
    tail = sum(
        math.comb(count, n) * chance**n * (1 - chance) ** (count - n)
        for n in range(sum(outliers), count + 1)
    )
    return tail < FALSE_ALARM_RATE / _MOST_COMPARISONS
