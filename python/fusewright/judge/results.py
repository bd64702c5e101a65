"""A verdict with its figures. docs/judge.md describes the fields."""

from __future__ import annotations

import dataclasses
import datetime
import math
import statistics
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from fusewright.core.trees import map_leaves

Status = Literal["correct", "wrong", "compile_error", "run_error", "not_run", "not_judged"]
Statistics = dict[str, float]


def summarised(samples: list[float]) -> Statistics:
    """KernelBench's statistics, and the median with the distance between the quartiles."""
    low, median, high = statistics.quantiles(samples, method="inclusive")
    return {
        "median": median,
        "spread": high - low,
        "mean": statistics.fmean(samples),
        "std": statistics.pstdev(samples),
        "min": min(samples),
        "max": max(samples),
        "num_trials": len(samples),
    }


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")


@dataclass
class Result:
    task: str
    candidate: str
    status: Status = "not_judged"
    message: str | None = None
    notes: list[str] = field(default_factory=list)

    compiled: bool = False
    correctness: bool = False
    allclose: bool | None = None
    precision: str | None = None
    error: float | None = None
    eager_error: float | None = None
    largest_difference: float | None = None
    set_aside: int = 0
    failing_input: dict[str, Any] | None = None
    mismatch: dict[str, Any] | None = None
    printed: str | None = None
    random: str | None = None
    unmatched_parameters: list[str] = field(default_factory=list)
    robustness: dict[str, str] = field(default_factory=dict)

    runtime: float = -1.0
    runtime_stats: Statistics = field(default_factory=dict)
    times_us: dict[str, Statistics] = field(default_factory=dict)
    eager_runtime: float | None = None
    compile_runtime: float | None = None
    compile_tf32_runtime: float | None = None
    compile_graph_runtime: float | None = None
    baseline_times_us: dict[str, dict[str, Statistics]] = field(default_factory=dict)
    speedup: float | None = None
    compile_speedup: float | None = None
    compile_graph_speedup: float | None = None
    unreliable: bool = False
    workloads: list[dict[str, Any]] = field(default_factory=list)
    roofline_share: float | None = None
    below_floor: bool = False
    kernel_count: int | None = None
    kernel_names: list[str] = field(default_factory=list)
    only_pytorch: bool | None = None
    fallbacks: list[str] | None = None
    peak_bytes: int | None = None
    compile_seconds: float | None = None

    id: str = field(default_factory=lambda: uuid.uuid4().hex[:16])
    created: str = field(default_factory=_now)
    level: int | None = None
    problem_id: int | None = None
    sample_id: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    task_digest: str = ""
    candidate_digest: str = ""
    author: str | None = None
    model: str | None = None
    temperature: float | None = None
    parent: str | None = None
    experiment: str | None = None
    hardware: str = ""
    card: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    admitted: str = "full"
    backward: bool = False
    seed: int = 0
    dtype: str | None = None
    sandboxed: bool = False

    # Sources and profiles by name. They are stored beside the other fields, and not printed.
    files: dict[str, str] = field(default_factory=dict, repr=False)

    def ranked(self, speedup: float | None) -> float | None:
        """A speed-up over a baseline from a busy machine counts nowhere."""
        return None if self.unreliable else speedup

    @property
    def metadata(self) -> dict[str, Any]:
        """Under the names that KernelBench's scripts look for."""
        keys = {
            "compile_error": "compilation_error",
            "run_error": "runtime_error",
            "wrong": "correctness_issue",
        }
        said = {keys.get(self.status, "other_error"): self.message} if self.message else {}
        return {"hardware": self.hardware, **said}

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "files"}
        return dict(map_leaves(_plain, fields | {"metadata": self.metadata}))

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Result:
        return Result(**{name: value for name, value in fields.items() if name in _FIELDS})


_FIELDS = {item.name for item in dataclasses.fields(Result)}


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else repr(value)
