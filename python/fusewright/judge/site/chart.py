"""The geometry of a task's chart of progress: each attempt's speedup, and the best so far."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from fusewright.judge.results import Result

WIDTH, HEIGHT = 720, 240
LEFT, RIGHT, TOP, BOTTOM = 52, 704, 14, 176
# Attempts with no time stand on a line of their own, under the axis.
UNTIMED = 194
_MOST_TICKS = 6


@dataclass
class Chart:
    points: list[tuple[float, float, Result]]
    best: str
    speedups: list[tuple[float, str]]
    attempts: list[tuple[float, int]]


def chart(attempts: list[Result]) -> Chart:
    """Speedups are on a scale of powers of two, which always shows eager's 1."""
    powers = [
        math.log2(r.speedup) if r.correctness and r.speedup and not r.unreliable else None
        for r in attempts
    ]
    known = [0.0, *(power for power in powers if power is not None)]
    low = math.floor(min(known))
    step = math.ceil(max(math.ceil(max(known)) - low, 1) / _MOST_TICKS)
    low -= low % step
    high = low + step * max(math.ceil((max(known) - low) / step), 1)

    def across(number: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * (number + 0.5) / len(attempts), 1)

    def down(power: float | None) -> float:
        share = None if power is None else (power - low) / (high - low)
        return UNTIMED if share is None else round(BOTTOM - (BOTTOM - TOP) * share, 1)

    timed = [(across(n), down(power)) for n, power in enumerate(powers) if power is not None]
    tops = itertools.accumulate((y for _, y in timed), min)
    steps = [f"H{x}V{top}" for (x, _), top in zip(timed, tops, strict=True)]
    every = math.ceil(len(attempts) / 10)
    return Chart(
        [(across(n), down(powers[n]), result) for n, result in enumerate(attempts)],
        f"M{timed[0][0]} {timed[0][1]}{''.join(steps)}H{RIGHT}" if timed else "",
        [(down(power), f"{2.0**power:.3g}") for power in range(low, high + 1, step)],
        [(across(number), number + 1) for number in range(0, len(attempts), every)],
    )
