"""A sweep's scores, and its results in KernelBench's file."""

from __future__ import annotations

import collections
import json
import statistics
from pathlib import Path

from fusewright.core import tables
from fusewright.core.files import write_whole
from fusewright.judge import reports
from fusewright.judge.entries import TaskFile
from fusewright.judge.results import Result

THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
_KERNELBENCH_FIELDS = (
    "sample_id",
    "compiled",
    "correctness",
    "metadata",
    "runtime",
    "runtime_stats",
)


def _mean(speedups: list[float | None]) -> str:
    known = [speedup for speedup in speedups if speedup]
    return reports.ratio(statistics.geometric_mean(known) if known else None)


def _row(label: str, results: list[Result], problems: int) -> list[str]:
    correct = sorted((r for r in results if r.correctness), key=lambda r: r.ranked(r.speedup) or 0)
    best = list({(result.level, result.task): result for result in correct}.values())
    shares = [
        sum(not p or (r.ranked(r.speedup) or 0) > p for r in best) / problems for p in THRESHOLDS
    ]
    return [
        label,
        str(problems),
        str(len(best)),
        *(f"{share:.0%}" for share in shares),
        _mean([result.ranked(result.speedup) for result in best]),
        _mean([result.ranked(result.compile_speedup) for result in best]),
    ]


def summary(results: list[Result], problems: list[TaskFile]) -> str:
    heading = ["level", "problems", "correct", *(f"fast_{p}" for p in THRESHOLDS)]
    rows = [[*heading, "over eager", "over torch.compile"]]
    for level, count in collections.Counter(task.level for task in problems).items():
        label = "-" if level is None else str(level)
        rows.append(_row(label, [result for result in results if result.level == level], count))
    counts = collections.Counter(map(reports.status, results))
    return "\n".join(
        [
            tables.table(rows),
            "",
            "fast_p is the share of all problems with a correct kernel over p times eager's speed.",
            "The geometric means are of each such problem's fastest kernel.",
            f"Kernels: {', '.join(f'{count} {status}' for status, count in counts.items())}.",
            f"Hardware: {'; '.join(dict.fromkeys(result.hardware for result in results))}.",
        ]
    )


def write_eval_results(results: list[Result], folder: Path) -> list[Path]:
    """Problems are numbered within their level, so several levels get a file each."""
    levels, paths = dict.fromkeys(result.level for result in results), []
    folder.mkdir(parents=True, exist_ok=True)
    for level in levels:
        problems = collections.defaultdict(list)
        for result in (result for result in results if result.level == level):
            fields = result.as_json()
            name = result.task if result.problem_id is None else str(result.problem_id)
            problems[name].append({field: fields[field] for field in _KERNELBENCH_FIELDS})
        paths.append(folder / f"eval_results{f'_level_{level}' * (len(levels) > 1)}.json")
        write_whole(paths[-1], json.dumps(problems, indent=1))
    return paths
