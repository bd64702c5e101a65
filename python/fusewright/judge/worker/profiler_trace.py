"""Reads the profiler's trace of a candidate, in its own process."""

from __future__ import annotations

import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch._C._autograd import DeviceType
from torch.autograd.profiler import profile

from fusewright import _native
from fusewright.checking.timing import Runner, waiter

_MARKER = "spin_kernel"
# The profiler drops what seems, by the GPU's clock, to lie outside its time.
_MARGIN_SECONDS = 0.01
_VENDORS = re.compile(
    r"(void )?(cublas|cudnn|cutlass(::Kernel|_|3x_)|nvjet_|sm\d+_|(ampere|turing|volta)_"
    r"|gemmk1_kernel|gemv\w*<|internal::gemvx|Mem(cpy|set) )"
)
# Code of a candidate's own writes to memory that it has asked PyTorch for.
_ALLOCATIONS = re.compile(r"aten::(new_)?(empty|zeros|ones|full|clone)")


def _start(device: torch.device, *, host: bool) -> Any:
    on_gpu = "cuda" if device.type == "cuda" else None
    trace = profile(use_device=on_gpu, use_cpu=host, use_kineto=True, profile_memory=host)
    trace.__enter__()
    time.sleep(_MARGIN_SECONDS)
    return trace


def _events(trace: Any) -> list[Any]:
    time.sleep(_MARGIN_SECONDS)
    trace.__exit__(None, None, None)
    return sorted(trace.kineto_results.events(), key=lambda e: (e.start_ns(), -e.duration_ns()))


def _on_gpu(events: list[Any]) -> list[Any]:
    return [e for e in events if e.device_type() == DeviceType.CUDA and not e.is_user_annotation()]


class DeviceClock:
    """The time in which any stream is busy, between each pair of marks."""

    def __init__(self, device: torch.device) -> None:
        self._trace, self._marks = _start(device, host=False), 0

    def mark(self) -> None:
        torch.cuda._sleep(1)
        self._marks += 1

    def stop(self) -> list[float]:
        totals: list[float] = []
        marks = busy_until = 0
        for event in _on_gpu(_events(self._trace)):
            if _MARKER in event.name():
                marks += 1
                totals += [0.0] * (marks % 2)
            elif marks % 2:
                end = event.start_ns() + event.duration_ns()
                totals[-1] += max(0, end - max(event.start_ns(), busy_until)) / 1e9
                busy_until = max(busy_until, end)
        if marks != self._marks:
            raise RuntimeError(f"the profiler's trace has {marks} of the {self._marks} marks made")
        return totals


def _outermost(events: list[Any]) -> list[Any]:
    found, end = [], 0
    for event in events:
        if event.start_ns() >= end:
            found.append(event)
            end = event.start_ns() + event.duration_ns()
    return found


def _has_code_of_its_own() -> bool:
    """Whether the process has loaded machine code that is not installed."""
    installed = ("/usr/", "/lib", "/opt/", sys.prefix, sys.base_prefix, _native.__file__)
    mappings = [line.split(None, 5) for line in Path("/proc/self/maps").read_text().splitlines()]
    paths = [fields[5] for fields in mappings if "x" in fields[1] and fields[5:]]
    return any(x[0] == "/" and not x.startswith(installed) and "-packages/" not in x for x in paths)


def _only_pytorch(events: list[Any], device: torch.device) -> bool:
    on_host = [e for e in events if e.device_type() == DeviceType.CPU]
    if device.type != "cuda":
        names = [e.name() for e in _outermost(on_host) if e.name() != "[memory]"]
        may_write = _has_code_of_its_own() or all(map(_ALLOCATIONS.match, names))
        return all(
            "aten::" in n and not (may_write and _ALLOCATIONS.match(n)) for n in names
        ) and bool(names)
    ops = {e.correlation_id() for e in on_host if e.name().startswith("aten::")}
    launches = _on_gpu(events)
    return bool(launches) and all(
        e.linked_correlation_id() in ops or _VENDORS.match(e.name()) for e in launches
    )


def _peak_bytes(events: list[Any], device: torch.device) -> int:
    kind, held, peak = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU, 0, 0
    for event in events:
        if event.name() == "[memory]" and event.device_type() == kind:
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def survey(run: Runner, device: torch.device, *, keep: bool) -> dict[str, Any]:
    """What one call launches and allocates, and with `keep` the profile's files."""
    trace = _start(device, host=True)
    run()
    waiter(device)()
    events = _events(trace)
    activity = [event for event in events if event.name() != "[memory]"]
    files = {}
    if keep:
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(f"{folder}/trace.json")
            files["trace.json"] = Path(folder, "trace.json").read_text(errors="replace")
        order = f"self_{'device' if device.type == 'cuda' else 'cpu'}_time_total"
        files["profile.txt"] = trace.key_averages().table(sort_by=order, row_limit=30)
    return {
        "kernels": [event.name() for event in _on_gpu(activity)],
        "only_pytorch": _only_pytorch(activity, device),
        "peak_bytes": _peak_bytes(events, device),
        "files": files,
    }
