"""Results as plain text."""

from __future__ import annotations

import textwrap
from typing import Any

from fusewright.core import tables
from fusewright.judge.messages import printable
from fusewright.judge.results import Result, Statistics
from fusewright.judge.store.ranking import Contest


def status(result: Result) -> str:
    return result.status.replace("_", " ")


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def runtime(milliseconds: float | None) -> str:
    return tables.duration(milliseconds / 1e3) if milliseconds and milliseconds > 0 else "-"


def _spread(times: Statistics) -> str:
    return f"{tables.duration(times['median'] / 1e6)} ± {times['spread'] / 2:.2g}"


def _times(times: dict[str, Statistics], *, on_gpu: bool) -> str:
    single = "device" if on_gpu else "single call"
    return (
        f"call {_spread(times['call'])}; {single} {_spread(times['warm'])} warm, "
        f"{_spread(times['cold'])} cold"
    )


def _yes(value: bool | None) -> str | None:
    return None if value is None else "passes" if value else "fails"


def _workload(fields: dict[str, Any]) -> str:
    sizes = ", ".join(f"{name}={value}" for name, value in fields["settings"].items())
    return f"{sizes}: {runtime(fields['runtime']) if fields['runtime'] > 0 else fields['status']}"


def facts(result: Result) -> dict[str, str]:
    """What was measured, by name, without what was not."""
    on_gpu, peers = result.kernel_count is not None, result.baseline_times_us
    measured = result.error is not None and result.eager_error is not None
    found = {
        "Error": measured and f"{result.error:.2g}, where eager's is {result.eager_error:.2g}",
        "Largest difference": result.largest_difference is not None
        and f"{result.largest_difference:.3g}",
        "Precision": result.precision,
        "KernelBench's allclose": _yes(result.allclose),
        "Set aside near a tie": result.set_aside and str(result.set_aside),
        "Random draws": result.random,
        "Not perturbed, for want of a match": ", ".join(result.unmatched_parameters),
        "Robustness": "; ".join(f"{name}: {said}" for name, said in result.robustness.items()),
        "Time": result.times_us and _times(result.times_us, on_gpu=on_gpu),
        "Eager": "eager" in peers and _times(peers["eager"], on_gpu=on_gpu),
        "torch.compile": "compile" in peers and _times(peers["compile"], on_gpu=on_gpu),
        "torch.compile with TF32": "compile_tf32" in peers
        and _times(peers["compile_tf32"], on_gpu=on_gpu),
        "torch.compile in a CUDA graph": "compile_graph" in peers
        and _times(peers["compile_graph"], on_gpu=on_gpu),
        "Workloads": "; ".join(map(_workload, result.workloads)),
        "Share of the roofline": result.roofline_share and f"{100 * result.roofline_share:.3g}%",
        "Kernels": on_gpu and str(result.kernel_count),
        "Left to PyTorch": result.fallbacks is not None
        and (", ".join(result.fallbacks) or "nothing"),
        "Sandbox": not result.sandboxed and "none",
        "Peak memory": result.peak_bytes is not None and f"{result.peak_bytes:,} bytes",
    }
    return {name: text for name, text in found.items() if text and isinstance(text, str)}


def headline(result: Result) -> str:
    if result.runtime <= 0:
        return status(result)
    peers = (
        ("eager", result.speedup),
        ("torch.compile", result.compile_speedup),
        ("it in a CUDA graph", result.compile_graph_speedup),
    )
    said = [f"{ratio(speedup)} {name}" for name, speedup in peers if speedup]
    said += ["unreliable"] * result.unreliable
    return ", ".join([status(result), runtime(result.runtime), *said])


def details(result: Result) -> list[str]:
    lines = result.message.splitlines() if result.message else []
    if result.status == "run_error" and result.failing_input:
        lines.append("with {name} (seed {seed})".format(**result.failing_input))
    lines += [f"{name}: {text}" for name, text in facts(result).items()]
    if result.printed:
        lines += ["It printed:", *textwrap.indent(result.printed, "  ").splitlines()]
    return lines + [f"Note: {note}" for note in result.notes]


def described(result: Result) -> str:
    title = f"{result.candidate} on {result.task}, {result.hardware}: {headline(result)}"
    lines = [*details(result), f"Result {result.id}, by --seed {result.seed}"]
    return printable(f"{title}\n{textwrap.indent(chr(10).join(lines), '  ')}")


def speedups(result: Result) -> list[float | None]:
    """As they rank: over eager, torch.compile, and that in a CUDA graph."""
    return list(
        map(result.ranked, (result.speedup, result.compile_speedup, result.compile_graph_speedup))
    )


def writer(result: Result) -> str:
    return ", ".join(filter(None, (result.author, result.model)))


def ranking(contest: Contest, most: int | None = None) -> str:
    rows = [
        ["kernel", "rank", "verdict", "time", "eager", "torch.compile", "graphed", "by", "result"]
    ]
    for standing in contest.standings[:most]:
        result = standing.result
        row = [result.candidate, str(standing.rank or "-"), status(result), runtime(result.runtime)]
        row += [*map(ratio, speedups(result)), writer(result) or "-"]
        rows.append([" ".join(printable(cell).split()) for cell in (*row, result.id)])
    return (
        f"{printable(contest.title)} on {printable(contest.first.hardware)}\n{tables.table(rows)}"
    )
