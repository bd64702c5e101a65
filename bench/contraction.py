"""The contraction skeleton's targets."""

import torch
import torch.nn.functional as F

import fusewright
from common import GPU, HERE, against, checked, kernelbench_paths, load, row, runners
from fusewright import task_files, timing
from fusewright.tables import duration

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
    fused = checked(model, inputs, strict=False)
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


def with_tf32(left, right):
    torch.set_float32_matmul_precision("high")
    try:
        return left @ right
    finally:
        torch.set_float32_matmul_precision("highest")


def plot():
    """Draws error against speed in docs/contraction.svg. Needs matplotlib."""
    from matplotlib import pyplot

    models = {
        "cuBLAS float32": torch.mm,
        "cuBLAS TF32": with_tf32,
        "Fusewright": fusewright.fuse(torch.mm),
    }
    points, rows = (
        {name: [] for name in models},
        [["matmul", *(f"{name}: time, error" for name in models)]],
    )
    for m, k, n in ((2**20, 256, 768), (1024, 8192, 8192), (4096, 4096, 4096)):
        for data in (torch.rand, torch.randn):
            inputs = data(m, k, device=GPU), data(k, n, device=GPU)
            errors = relative_errors(torch.mm, inputs, *models.values())
            times = timing.call_times(runners(inputs, **models), GPU, rounds=5)
            rows.append([f"{m}x{k}x{n} {data.__name__}"])
            for name, error in zip(models, errors, strict=True):
                points[name].append((2 * m * k * n / times[name] / 1e12, error))
                rows[-1].append(f"{duration(times[name])}, {error:.1e}")
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    for (name, measurements), marker in zip(points.items(), "s^o", strict=True):
        axes.scatter(*zip(*measurements, strict=True), label=name, marker=marker)
    axes.set(xlabel="TFLOP/s", ylabel="Error against float64", yscale="log", xlim=(0, None))
    axes.set_title(torch.cuda.get_device_name())
    axes.legend()
    figure.savefig(HERE.parent / "docs/contraction.svg", metadata={"Date": None})
    return rows


def kernelbench():
    rows = [["KernelBench level 1", *HEADING]]
    for path in map(kernelbench_paths(1).get, range(1, 19)):
        task = task_files.load(path, GPU, {})
        rows.append(measured(path.stem[:40], task.model, task.inputs, 0.95))
    return rows


GPU_SECTIONS = {"contraction": contraction, "kernelbench-matmul": kernelbench, "plot": plot}
