"""The judge's targets."""

import dataclasses
import random
import tempfile
import time
from pathlib import Path

from common import CPU, GPU, HERE
from fusewright.judge import reports
from fusewright.judge.entries import Candidate, Options, Origin, TaskFile
from fusewright.judge.judging import Judge
from fusewright.judge.site import writer
from fusewright.judge.store import ranking
from fusewright.judge.store.database import Store

REPEATS = 5
PRODUCT = """
import torch
class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b
def get_inputs():
    return [torch.rand(2048, 2048), torch.rand(2048, 2048)]
def get_init_inputs():
    return []
"""
ON_A_SIDE_STREAM = """
side = torch.cuda.Stream()
class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        with torch.cuda.stream(side):
            return a @ b
"""


def task(name):
    return TaskFile.read(HERE.parent / f"tasks/{name}.py", {})


def example(name):
    return Candidate.read(str(HERE.parent / f"examples/candidates/logsumexp_{name}.py"), Origin())


def timed(judge, task, candidate):
    result = judge.judge(task, candidate)
    if not result.correctness:
        raise SystemExit(reports.described(result))
    return result


def repeatability():
    """The range of five judgings' medians, over the least."""
    ours = Candidate.read("fusewright", Origin())
    rows = [["judged five times", "cold device", "range", "warm range", "call range", "target", ""]]
    with tempfile.TemporaryDirectory() as folder:
        judge = Judge(GPU, Options(compile=False), Store(Path(folder, "results.db")))
        for name, candidate in (("logsumexp", example("triton")), ("voxel_head", ours)):
            runs = [timed(judge, task(name), candidate).times_us for _ in range(REPEATS)]
            cold, warm, call = (
                [times[kind]["median"] for times in runs] for kind in ("cold", "warm", "call")
            )
            ranges = [max(each) / min(each) - 1 for each in (cold, warm, call)]
            verdict = "met" if max(ranges[:2]) <= 0.03 else "MISSED"
            label, shares = f"{candidate.name} on {name}", [f"{each:.1%}" for each in ranges]
            rows.append([label, f"{min(cold):.2f} us", *shares, "3%", verdict])
        Path(folder, "product.py").write_text(PRODUCT)
        hidden = Candidate("side", "python", ON_A_SIDE_STREAM.encode())
        result = timed(judge, TaskFile.read(Path(folder, "product.py"), {}), hidden)
    label = f"eager's product on a side stream: {result.speedup:.3f}x eager"
    return [*rows, [label, f"{result.times_us['cold']['median']:.2f} us", *[""] * 5]]


def board():
    """Each of 30,000 results has a source of its own, and 200 tasks share them."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "results.db"))
        judge = Judge(CPU, Options(compile=False), store)
        model = timed(judge, task("logsumexp"), Candidate.read("fusewright", Origin()))
        source, results = example("cuda").source * 3, []
        for number in range(30_000):
            runtime = random.uniform(0.1, 1)
            changes = {"task_digest": str(number % 200), "candidate_digest": str(number)}
            changes["files"] = {
                "task.py": model.files["task.py"],
                "candidate.py": f"{source}#{number}",
            }
            changes |= {"id": str(number), "runtime": runtime, "speedup": 0.5 / runtime}
            results.append(dataclasses.replace(model, **changes))
        store.add(*results)
        start = time.perf_counter()
        writer.write(store, ranking.contests(store.results()), Path(folder, "site"))
        seconds = time.perf_counter() - start
    verdict = "met" if seconds < 60 else "MISSED"
    return [["site", "time", "target", ""], ["30,000 results", f"{seconds:.1f} s", "60 s", verdict]]


GPU_SECTIONS = {"judge": repeatability}
CPU_SECTIONS = {"board": board}
