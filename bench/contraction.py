"""The contraction skeleton's targets."""

import os
from pathlib import Path

import torch
import torch.nn.functional as F

import fusewright
from common import GPU, against, load, row, runners
from fusewright import task_files, timing

ODD_SHAPES = [
    ((1001, 1003), (1003, 997)),
    ((2049, 511), (511, 3001)),
    ((777, 8191), (8191, 555)),
    ((50_000, 64), (64, 200)),
    ((8192, 8192), (8192, 16)),
    ((16, 8192), (8192, 8192)),
    ((64, 197, 64), (64, 64, 197)),
    ((32, 513, 257), (32, 257, 385)),
    ((4096, 32, 32), (4096, 32, 32)),
    ((64, 64), (64, 64)),
    ((512, 512), (512, 512)),
    ((1024, 1024), (1024, 1024)),
]


def randn(*shapes):
    return [torch.randn(shape, device=GPU) for shape in shapes]


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def relative_errors(model, inputs, *candidates):
    exact = model(*(x.double() if torch.is_tensor(x) else x for x in inputs))
    return [((f(*inputs) - exact).norm() / exact.norm()).item() for f in candidates]


def measured(label, model, inputs, target):
    fused = fusewright.fuse(model)
    errors = [f"{error:.1e}" for error in relative_errors(model, inputs, model, fused)]
    times = timing.call_times(runners(inputs, eager=model, fused=fused), GPU, rounds=5)
    owner = "library" if fusewright.explain(model, *inputs).fallbacks else "kernel"
    ratio = times["eager"] / times["fused"]
    return [*row(label, times, *times), *errors, owner, *against(ratio, target)]


HEADING = ["eager", "fused", "eager's error", "error", "multiplies", "vs eager", "target", ""]


def contraction():
    task, square = load("contraction", GPU), randn((4096, 4096), (4096, 4096))
    layer = randn((1024, 8192), (8192, 8192), 8192)
    rows = [["matmul, call", *HEADING], measured("contraction", task.model, task.inputs, 3)]
    rows.append(measured("Linear with GELU", linear_gelu, layer, 2.5))
    rows.append(measured("4096^3", torch.mm, square, 2.5))
    square[0][:, ::64] *= 1e-12
    rows.append(measured("4096^3, every row too wide for halves", torch.mm, square, 0))
    for left, right in ODD_SHAPES:
        rows.append(measured(f"{left} x {right}", torch.matmul, randn(left, right), 0.95))
    return rows


def kernelbench():
    if "KERNELBENCH" not in os.environ:
        return [["kernelbench-matmul: skipped, needs KERNELBENCH set to a checkout"]]
    rows = [["KernelBench level 1", *HEADING]]
    for number in range(1, 19):
        [path] = Path(os.environ["KERNELBENCH"], "KernelBench/level1").glob(f"{number}_*.py")
        task = task_files.load(path, GPU, {})
        rows.append(measured(path.stem[:40], task.model, task.inputs, 0.95))
    return rows


GPU_SECTIONS = {"contraction": contraction, "kernelbench-matmul": kernelbench}
