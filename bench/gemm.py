"""The contraction skeleton's targets."""

import sys

import torch
import torch.nn.functional as F

import fusewright
from common import GPU, HERE, against, checked, kernelbench_paths, load, row, runners, with_tf32
from fusewright.checking import timing
from fusewright.core import task_files
from fusewright.core.tables import duration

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
    owner = "library" if fusewright.explain(model, *inputs).library else "kernel"
    ratio = times["eager"] / times["fused"]
    return [*row(label, times, *times), *errors, owner, *against(ratio, target)]


HEADING = ["eager", "fused", "eager's error", "error", "multiplies", "vs eager", "target", ""]


def contraction():
    task, square = load("contraction", GPU), randn((4096, 4096), (4096, 4096))
    layer = randn((1024, 8192), (8192, 8192), 8192)
    rows = [["matmul, call", *HEADING], measured("contraction", task.model, task.inputs, 3)]
    rows.append(measured("Linear with GELU", linear_gelu, layer, 2.5))
    rows.append(measured("4096^3", torch.mm, square, 2.5))
    for left, right in ODD_SHAPES:
        rows.append(measured(f"{left} x {right}", torch.matmul, randn(left, right), 0.95))
    return rows


def rbf_kernel(x):
    return (-torch.cdist(x[:, :32], x[:, :32]).square()).exp()


# From two operands of normal data: the operands, and the speed-up wanted.
WIDE_DATA = {
    "normal": (lambda a, b: (a, b), 3.2),
    "softmax(5 x) by normal": (lambda a, b: ((5 * a).softmax(1), b), 1.5),
    "silu(8 x) by normal": (lambda a, b: (F.silu(8 * a), b), 1.5),
    "RBF kernel by normal": (lambda a, b: (rbf_kernel(a), b), 1.5),
    "softmax(5 x) by relu(x)": (lambda a, b: ((5 * a).softmax(1), b.relu()), 1.5),
    "RBF kernel by RBF kernel": (lambda a, b: (rbf_kernel(a), rbf_kernel(b).T), 1.5),
    "1e-24 x by normal": (lambda a, b: (1e-24 * a, b), 1),
    "subnormal by 1e30 x": (lambda a, b: (1e-41 * a.T, 1e30 * b), 1),
    "every exponent by normal": (lambda a, b: ((83 * a.erf()).exp(), b), 1),
    "subnormal to 1e36 by normal": (lambda a, b: ((92 * a.erf() - 9).exp(), b), 1),
    "overflowing": (lambda a, b: (1e30 * a.abs(), 1e30 * b.abs()), 1),
}


def wide_data():
    square, rows = randn((4096, 4096), (4096, 4096)), [["4096^3, call", *HEADING]]
    for label, (make, target) in WIDE_DATA.items():
        rows.append(measured(label, torch.mm, make(*square), target))
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows


def plot():
    """Draws error against speed in docs/contraction.svg. Needs matplotlib."""
    from matplotlib import pyplot

    models = {
        "cuBLAS float32": torch.mm,
        "cuBLAS TF32": with_tf32(torch.mm),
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
GPU_SECTIONS["wide-data"] = wide_data
