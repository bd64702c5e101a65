"""Several sets of sizes for one task. A kernel is right on all, and ranked by geometric means."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any

from fusewright.core.task_files import TaskError
from fusewright.judge.entries import read_source
from fusewright.judge.results import Result

MOST_WORKLOADS = 64
_AVERAGED = (
    *("runtime", "eager_runtime", "compile_runtime", "compile_tf32_runtime"),
    *("compile_graph_runtime", "speedup", "compile_speedup", "compile_graph_speedup"),
    "roofline_share",
)
_LISTED = ("settings", "status", "precision", "error", "times_us", *_AVERAGED)


def checked(workloads: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(workloads, list) or not all(isinstance(x, dict) for x in workloads):
        raise TaskError(f'{where} is not a list of settings, as in [{{"rows": 8}}, {{"rows": 64}}]')
    if not 0 < len(workloads) <= MOST_WORKLOADS:
        raise TaskError(f"{where} has {len(workloads)} workloads, and not 1 to {MOST_WORKLOADS}")
    return workloads


def read(path: Path) -> list[dict[str, Any]]:
    try:
        return checked(json.loads(read_source(path)), str(path))
    except (ValueError, RecursionError) as error:
        raise TaskError(f"{path} is not valid JSON: {error}") from None


def _label(result: Result) -> str:
    return ", ".join(f"{name}={value}" for name, value in result.settings.items())


def merged(whole: Result, parts: list[Result]) -> Result:
    """`whole` is blank. Errors are those of the first failure, or else of the worst part."""
    failed = next((part for part in parts if not part.correctness), None)
    shown = failed or max(parts, key=lambda part: part.error or 0)
    own = {name: getattr(whole, name) for name in ("id", "created", "settings", "task_digest")}
    result = dataclasses.replace(
        shown, **own, files=shown.files | {"task.py": whole.files["task.py"]}
    )
    result.workloads = [{name: part.as_json()[name] for name in _LISTED} for part in parts]
    result.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    result.unreliable = any(part.unreliable for part in parts)
    result.below_floor = any(part.below_floor for part in parts)
    if failed:
        result.message = failed.message and f"at {_label(failed)}: {failed.message}"
        return result
    result.allclose = all(part.allclose for part in parts)
    result.times_us, result.baseline_times_us = {}, {}
    for name in _AVERAGED:
        values = [getattr(part, name) for part in parts]
        is_whole = all(value and value > 0 for value in values)
        setattr(
            result, name, statistics.geometric_mean(values) if is_whole else getattr(whole, name)
        )
    result.runtime_stats = {
        name: math.prod(part.runtime_stats[name] ** (1 / len(parts)) for part in parts)
        for name in shown.runtime_stats
    }
    return result
