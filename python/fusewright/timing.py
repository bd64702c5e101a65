"""Times several implementations side by side (docs/performance.md)."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Runner = Callable[[], object]

_WARM_UPS = 3
_MOST_REPEATS = 2000


def _elapsed(run: Runner, repeats: int, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats


def call_times(
    runners: Mapping[str, Runner], device: torch.device, rounds: int = 9, seconds: float = 0.02
) -> dict[str, float]:
    """Median wall seconds for a call, in loops of about `seconds` with one final synchronise."""
    repeats = {}
    for name, run in runners.items():
        _elapsed(run, _WARM_UPS, device)
        repeats[name] = max(1, min(_MOST_REPEATS, round(seconds / _elapsed(run, 2, device))))
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            samples[name].append(_elapsed(run, repeats[name], device))
    return {name: statistics.median(times) for name, times in samples.items()}


def device_times(runners: Mapping[str, Runner], device: torch.device) -> dict[str, float]:
    """Median seconds for a call on the GPU, from replays of a CUDA graph of several."""
    calls = call_times(runners, device, rounds=1)
    repeats = {name: max(1, min(50, round(2e-3 / seconds))) for name, seconds in calls.items()}
    graphs = {name: torch.cuda.CUDAGraph() for name in runners}
    for name, run in runners.items():
        with torch.cuda.graph(graphs[name]):
            for _ in range(repeats[name]):
                run()
    replays = call_times({name: graph.replay for name, graph in graphs.items()}, device)
    return {name: seconds / repeats[name] for name, seconds in replays.items()}
