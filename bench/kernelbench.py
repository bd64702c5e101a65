"""KernelBench's levels 1 and 2: the table and the plot in docs/kernelbench.md, and first calls."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from common import HERE, against, first_call_in_new_process, kernelbench_paths
from kernelbench_times import measure_all

PAGE = HERE.parent / "docs/kernelbench.md"
GENERATED = "<!-- The rest of this page is written by bench/kernelbench.py. -->\n"
LEVELS = (1, 2)
COLLAPSED, LEFT_WHOLLY = "Collapsed", "All left to PyTorch"
TIMES = "\N{MULTIPLICATION SIGN}"
PEERS = {"eager": "Eager", "compile": "torch.compile", "compile_tf32": "With TF32"}


class Row(NamedTuple):
    level: int
    number: int
    name: str
    microseconds: float
    speedups: tuple[float, ...]  # over each peer; none for a problem that failed
    note: str


def note_on(measured):
    if not measured.kernels:
        return LEFT_WHOLLY
    if measured.left_ops:
        return "Left: " + ", ".join(dict.fromkeys(op.split(".")[1] for op in measured.left_ops))
    reduces_only = all(name.startswith(("fw_map", "fw_reduce")) for name in measured.kernels)
    return COLLAPSED if "compile_tf32" in measured.times and reduces_only else ""


def row_of(level, path, measured):
    number, *words = filter(None, path.stem.split("_"))
    problem = level, int(number), " ".join(words)
    if isinstance(measured, str):
        print(f"{path} FAILED: {measured}", file=sys.stderr, flush=True)
        return Row(*problem, 0, (), "**Failed**")
    # Allowing TF32 changes only matrix products.
    times = {"compile_tf32": measured.times["compile"]} | measured.times
    speedups = tuple(times[peer] / times["fused"] for peer in PEERS)
    return Row(*problem, 1e6 * times["fused"], speedups, note_on(measured))


def markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def summary(rows):
    def mean(own, peer, *, collapsed=True):
        kept = [r.speedups[peer] for r in own if r.speedups and (collapsed or r.note != COLLAPSED)]
        return f"{statistics.geometric_mean(kept):.2f}{TIMES}" if kept else ""

    def slowest(own, peer):
        timed = [row for row in own if row.speedups]
        row = min(timed, key=lambda row: row.speedups[peer], default=None)
        return f"{row.speedups[peer]:.2f}{TIMES} (problem {row.number})" if row else ""

    figures = {
        "Problems": len,
        "Agree with float64": lambda own: sum(bool(row.speedups) for row in own),
        LEFT_WHOLLY: lambda own: sum(row.note == LEFT_WHOLLY for row in own),
        COLLAPSED: lambda own: sum(row.note == COLLAPSED for row in own),
        "Over eager": lambda own: mean(own, 0),
        "Over torch.compile": lambda own: mean(own, 1),
        "Over torch.compile, without the collapsed": lambda own: mean(own, 1, collapsed=False),
        "Over torch.compile with TF32": lambda own: mean(own, 2),
        "With TF32, without the collapsed": lambda own: mean(own, 2, collapsed=False),
        "Least over eager": lambda own: slowest(own, 0),
        "Least over torch.compile": lambda own: slowest(own, 1),
        "Least with TF32": lambda own: slowest(own, 2),
    }
    levels = [[row for row in rows if row.level == level] for level in LEVELS]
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


def publish(rows, card):
    written = PAGE.read_text(encoding="utf-8").partition(GENERATED)[0]
    heading = [card, *(f"Level {level}" for level in LEVELS)]
    parts = ["## Results", markdown(heading, summary(rows)), "![Speed-ups](kernelbench.svg)"]
    for level in sorted({row.level for row in rows}):
        cells = [
            [row.number, row.name, f"{row.microseconds:,.0f}"]
            + ([f"{each:.2f}{TIMES}" for each in row.speedups] or [""] * len(PEERS))
            + [row.note]
            for row in rows
            if row.level == level
        ]
        parts += [
            f"## Level {level}",
            markdown(["", "Problem", "µs", *PEERS.values(), "Note"], cells),
        ]
    text = written + GENERATED + "".join(f"\n{part.strip()}\n" for part in parts)
    PAGE.write_text(text, encoding="utf-8")
    draw(rows)
    return [heading, *summary(rows)]


def page():
    problems = [(level, path) for level in LEVELS for path in kernelbench_paths(level).values()]
    outcomes = zip(problems, measure_all([path for _, path in problems]), strict=True)
    rows = [row_of(*problem, measured) for problem, measured in outcomes]
    return publish(rows, torch.cuda.get_device_name())


def first_calls():
    """Every tenth problem, four at a time."""
    paths = [p for level in LEVELS for n, p in kernelbench_paths(level).items() if n % 10 == 0]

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


GPU_SECTIONS = {"kernelbench-first-call": first_calls, "kernelbench-page": page}
