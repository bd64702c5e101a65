"""Draws the README's chart from the tables of docs/performance.md. Needs matplotlib."""

import re

from common import HERE

PAGE, CHART = HERE.parent / "docs/performance.md", HERE.parent / "docs/models.svg"
TIMES = "\N{MULTIPLICATION SIGN}"


def speedups():
    """Over the peer on the GPU: of calls, and of training steps."""
    text = PAGE.read_text(encoding="utf-8")
    calls = re.findall(rf"^\| `([\w-]+-b\d+)`.* µs \| ([\d.]+){TIMES} \|$", text, re.MULTILINE)
    steps = re.findall(r"`(train-[\w-]+)` \|", text)
    ratios = re.search(r"^\| \| Over the peer \|.*", text, re.MULTILINE)[0]
    return calls, list(zip(steps, re.findall(r"[\d.]+", ratios), strict=True))


def chart():
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "models"})
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for label, cases in zip(("Inference", "A training step"), speedups(), strict=True):
        ratios, names = zip(*sorted((float(x), name) for name, x in cases)[::-1], strict=True)
        axes.bar_label(axes.barh(names, ratios, label=label), fmt=f"%.2f{TIMES}", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Speed over the fastest of eager and torch.compile, with CUDA graphs")
    axes.set(title="Whole models on an H100")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.legend(loc="center right")
    figure.savefig(CHART, metadata={"Date": None})
    return [[f"Wrote {CHART.name}"]]
