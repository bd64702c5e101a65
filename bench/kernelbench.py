"""KernelBench's levels 1 and 2: the table and the plot in docs/kernelbench.md, and first calls."""

import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from common import HERE, against, first_call_in_new_process, kernelbench_paths
from fusewright.judge.store.database import Store

PAGE = HERE.parent / "docs/kernelbench.md"
GENERATED = "<!-- The rest of this page is written by bench/kernelbench.py. -->\n"
TARGETS = {1: 1.3, 2: 2}
PROBLEMS = 100
COLLAPSED, LEFT_WHOLLY = "Collapsed", "All left to PyTorch"
TIMES = "\N{MULTIPLICATION SIGN}"
PEERS = ("Eager", "torch.compile", "With TF32")


class Row(NamedTuple):
    level: int
    number: int
    name: str
    microseconds: float
    speedups: tuple[float, ...]  # over each peer; none for a problem that failed
    note: str


def note_on(result):
    if not result.correctness:
        return f"**{result.status.replace('_', ' ')}**"
    if result.only_pytorch:
        return LEFT_WHOLLY
    if result.fallbacks:
        return "Left: " + ", ".join(dict.fromkeys(op.split(".")[1] for op in result.fallbacks))
    times = result.baseline_times_us
    multiplies = any(
        name in ("fw_gemm", "fw_tma_gemm", "fw_network") for name in result.kernel_names
    )
    return COLLAPSED if times["compile_tf32"] != times["compile"] and not multiplies else ""


def judged_rows(database):
    for result in Store(database, create=False).results():
        peers = result.eager_runtime, result.compile_runtime, result.compile_tf32_runtime
        is_wanted = result.candidate == "fusewright" and result.level in TARGETS
        if is_wanted and not result.settings and (all(peers) or not result.correctness):
            name = " ".join(filter(None, result.task.split("_")[1:]))
            speedups = tuple(round(peer / result.runtime, 2) for peer in peers if peer)
            time = max(result.runtime * 1e3, 0)
            yield Row(result.level, result.problem_id, name, time, speedups, note_on(result))


def published_rows(text):
    level = 0
    for line in text.splitlines():
        level = int(found[1]) if (found := re.fullmatch(r"## Level (\d)", line)) else level
        if level and re.match(r"\| \d", line):
            number, name, time, *speedups, note = (cell.strip() for cell in line.split("|")[1:-1])
            ratios = tuple(float(cell.removesuffix(TIMES)) for cell in speedups if cell)
            yield Row(level, int(number), name, float(time.replace(",", "")), ratios, note)


def markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def summary(rows):
    def mean(own, peer, *, collapsed=True):
        kept = [r.speedups[peer] for r in own if r.speedups and (collapsed or r.note != COLLAPSED)]
        return f"{statistics.geometric_mean(kept):.2f}{TIMES}" if kept else ""

    def slowest(own):
        timed = [row for row in own if row.speedups]
        row = min(timed, key=lambda row: row.speedups[0], default=None)
        return f"{row.speedups[0]:.2f}{TIMES} (problem {row.number})" if row else ""

    figures = {
        f"Judged, of {PROBLEMS}": len,
        "Correct": lambda own: sum(bool(row.speedups) for row in own),
        LEFT_WHOLLY: lambda own: sum(row.note == LEFT_WHOLLY for row in own),
        COLLAPSED: lambda own: sum(row.note == COLLAPSED for row in own),
        "Over eager": lambda own: mean(own, 0),
        "Over torch.compile": lambda own: mean(own, 1),
        "Over torch.compile, without the collapsed": lambda own: mean(own, 1, collapsed=False),
        "Over torch.compile with TF32": lambda own: mean(own, 2),
        "With TF32, without the collapsed": lambda own: mean(own, 2, collapsed=False),
        "Least over eager": slowest,
    }
    levels = [[row for row in rows if row.level == level] for level in TARGETS]
    return [[label, *(str(find(own)) for own in levels)] for label, find in figures.items()]


def draw(rows):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kernelbench"})
    levels = sorted({row.level for row in rows})
    figure, [panels] = pyplot.subplots(
        1, len(levels), figsize=(8, 3.4), sharey=True, squeeze=False, layout="constrained"
    )
    for level, axes in zip(levels, panels, strict=True):
        own = [row.speedups for row in rows if row.level == level and row.speedups]
        for peer, label in ((1, "torch.compile"), (2, "torch.compile with TF32 matmuls")):
            ratios = sorted(each[peer] for each in own)
            axes.plot(range(1, len(own) + 1), ratios, ".-", label=f"Over {label}")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=f"KernelBench level {level}: {len(own)} problems", yscale="log")
        axes.set(xlabel="Problems, sorted by speed-up", yticks=[0.5, 1, 2, 4, 8, 16, 32])
        axes.yaxis.set_major_formatter("{x:g}" + TIMES)
        axes.minorticks_off()
    panels[0].legend()
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None})


def publish():
    """A sweep may be made in parts, so the page keeps the rows that the database lacks."""
    database = Path(os.environ.get("RESULTS", "fusewright.db"))
    if not database.exists():
        return [[f"kernelbench-page: skipped, needs a sweep's {database}"]]
    written, _, generated = PAGE.read_text(encoding="utf-8").partition(GENERATED)
    latest = {row[:2]: row for row in (*published_rows(generated), *judged_rows(database))}
    rows, heading = sorted(latest.values()), ["", *(f"Level {level}" for level in TARGETS)]
    parts = ["## Results", markdown(heading, summary(rows)), "![Speed-ups](kernelbench.svg)"]
    for level in sorted({row.level for row in rows}):
        cells = [
            [row.number, row.name, f"{row.microseconds:,.0f}"]
            + ([f"{each:.2f}{TIMES}" for each in row.speedups] or [""] * len(PEERS))
            + [row.note]
            for row in rows
            if row.level == level
        ]
        parts += [f"## Level {level}", markdown(["", "Problem", "µs", *PEERS, "Note"], cells)]
    text = written + GENERATED + "".join(f"\n{part.strip()}\n" for part in parts)
    PAGE.write_text(text, encoding="utf-8")
    draw(rows)
    return [heading, *summary(rows)]


def first_calls():
    """Every tenth problem, four at a time."""
    paths = [p for level in TARGETS for n, p in kernelbench_paths(level).items() if n % 10 == 0]

    def measure(path):
        with TemporaryDirectory() as folder:
            compilers = ("inductor", "fusewright")
            return [first_call_in_new_process(path, each, folder)["seconds"] for each in compilers]

    with ThreadPoolExecutor(4) as threads:
        times = list(threads.map(measure, paths))
    rows = [["first call", "compile", "fused", "vs compile", "target", ""]]
    for path, pair in zip(paths, times, strict=True):
        rows.append(
            [f"{path.parent.name} {path.stem[:40]}", *(f"{t:.2f} s" for t in pair), *[""] * 3]
        )
    peer, ours = map(statistics.median, zip(*times, strict=True))
    return [*rows, ["median", f"{peer:.2f} s", f"{ours:.2f} s", *against(peer / ours, 2)]]


GPU_SECTIONS = {"kernelbench-first-call": first_calls}
CPU_SECTIONS = {"kernelbench-page": publish}
