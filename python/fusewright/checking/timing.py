"""Times several implementations side by side (docs/performance.md)."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from time import perf_counter

import torch

Runner = Callable[[], object]

_WARM_UPS = 3
_MOST_REPEATS = 2000


def waiter(device: torch.device) -> Runner:
    """What waits for every stream of the device."""
    return functools.partial(torch.cuda.synchronize, device) if device.type == "cuda" else tuple


def elapsed(runs: Iterable[Runner], wait: Runner) -> float:
    """Wall seconds for some calls, with one final wait."""
    wait()
    start = perf_counter()
    for run in runs:
        run()
    wait()
    return perf_counter() - start


def repeats_within(seconds: float, each: float, most: int) -> int:
    return max(1, min(most, round(seconds / each)))


def _elapsed(run: Runner, repeats: int, device: torch.device) -> float:
    return elapsed(repeat(run, repeats), waiter(device)) / repeats


def call_times(
    runners: Mapping[str, Runner], device: torch.device, rounds: int = 9, seconds: float = 0.02
) -> dict[str, float]:
    """Median wall seconds for a call, in loops of about `seconds` with one final synchronise."""
    repeats = {}
    for name, run in runners.items():
        _elapsed(run, _WARM_UPS, device)
        repeats[name] = repeats_within(seconds, _elapsed(run, 2, device), _MOST_REPEATS)
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            samples[name].append(_elapsed(run, repeats[name], device))
    return {name: statistics.median(times) for name, times in samples.items()}


def device_times(runners: Mapping[str, Runner], device: torch.device) -> dict[str, float]:
    """Median seconds for a call on the GPU, from replays of a CUDA graph of several."""
    calls = call_times(runners, device, rounds=1)
    repeats = {name: repeats_within(2e-3, seconds, 50) for name, seconds in calls.items()}
    graphs = {name: torch.cuda.CUDAGraph() for name in runners}
    for name, run in runners.items():
        with torch.cuda.graph(graphs[name]):
            for _ in range(repeats[name]):
                run()
    replays = call_times({name: graph.replay for name, graph in graphs.items()}, device)
    return {name: seconds / repeats[name] for name, seconds in replays.items()}
