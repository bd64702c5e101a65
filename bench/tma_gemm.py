"""Products in half precision and TF32, beside cuBLAS and torch.compile."""

import os
import random
import re
import statistics
import sys

import torch
import torch.nn.functional as F

import fusewright
from common import GPU, against, checked, kernelbench_paths, row, runners
from fusewright.checking import timing
from fusewright.core import task_files
from fusewright.runtime.plans import Plan, Preference
from suite import keep_for_timing, measure_together

# M, N and K: a square, and the layers of BERT-base, ViT-B/16 and GPT-2 at the suite's batch sizes.
LAYERS = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
SHAPES = [(4096, 4096, 4096), *((m, n, k) for m in (8192, 12608) for n, k in LAYERS)]
SHAPES.append((8192, 50304, 768))

EPILOGUES = {
    "bare": lambda x, weight, bias, residual: F.linear(x, weight),
    "bias, GELU": lambda x, weight, bias, residual: F.gelu(F.linear(x, weight, bias)),
    "bias, residual": lambda x, weight, bias, residual: F.linear(x, weight, bias) + residual,
}


def gate(x, weight, bias, residual):
    """Two products, which together are as large as the bare one."""
    first, second = weight.chunk(2)
    return F.silu(F.linear(x, first)) * F.linear(x, second)


def randn(*shapes):
    return [torch.randn(shape, device=GPU, dtype=torch.bfloat16) for shape in shapes]


def operands(m, n, k):
    x, weight, *rest = randn((m, k), (n, k), (n,), (m, n))
    return [x, weight / k**0.5, *rest]


def half_products():
    models = EPILOGUES | {"gate": gate}
    rows = [["bfloat16 M, N, K; device", "cuBLAS, bare", *(f"{name}, over it" for name in models)]]
    for shape in SHAPES:
        inputs = operands(*shape)
        fused = {name: checked(model, inputs) for name, model in models.items()}
        times = timing.device_times(runners(inputs, cublas=models["bare"], **fused), GPU)
        ratios = (f"{times['cublas'] / times[name]:.2f}x" for name in models)
        rows.append([*row(str(shape), times, "cublas"), *ratios])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return rows


def berts_products(x, *weights):
    for first in range(0, len(weights), len(LAYERS)):
        qkv, merge, up, down = weights[first : first + len(LAYERS)]
        x = F.linear(F.linear(x, qkv)[:, : x.shape[1]], merge)
        x = F.linear(F.gelu(F.linear(x, up)), down)
    return x


def few_rows():
    weights = [weight / weight.shape[1] ** 0.5 for weight in randn(*LAYERS * 12)]
    inputs = [*randn((128, 768)), *weights]
    fused = checked(berts_products, inputs)
    times = timing.device_times(runners(inputs, eager=berts_products, fused=fused), GPU)
    verdict = "met" if times["fused"] <= 220e-6 else "MISSED"
    rows = [["128 tokens, device", "eager", "fused", "target", ""]]
    return [*rows, [*row("BERT-base's 48 products", times, *times), "220 us", verdict]]


def gemm_choice():
    """On shapes that the cost rule was not fitted to."""
    source = random.Random(4)
    rows = [["bfloat16, device", "kernel", "library", "chosen", "over the faster"]]
    for _ in range(40):
        m = round(2 ** source.uniform(0, 14))
        n, k = (8 * round(2 ** source.uniform(4, 10)) for _ in range(2))
        name, inputs, fused = source.choice(list(EPILOGUES)), operands(m, n, k), {}
        for preference in (Preference.KERNELS, Preference.LIBRARY, Preference.FASTER):
            Plan.preference = preference
            fused[preference.name] = fusewright.fuse(EPILOGUES[name], strict=True)
            fused[preference.name](*inputs)
        chosen = "LIBRARY" if fusewright.stats(fused.pop("FASTER")).library else "KERNELS"
        times = timing.device_times(runners(inputs, **fused), GPU)
        excess = f"{times[chosen] / min(times.values()) - 1:.0%}"
        rows.append([*row(f"{m, n, k} {name}", times, *fused), chosen.lower(), excess])
    return rows


def _prepare_with_tf32(path):
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    task = task_files.load(path, GPU, {})
    fused = checked(task.model, task.inputs, strict=False)
    keep_for_timing({"compile": torch.compile(task.model), "fused": fused}, task.inputs)


def kernelbench_tf32():
    paths = [p for p in kernelbench_paths(2).values() if re.search("Gemm|Matmul|BMM", p.name)]
    rows, ratios = [["TF32 allowed, device", "compile", "fused", "vs compile", "target", ""]], []
    for start in range(0, len(paths), os.cpu_count()):
        for path, times in measure_together(
            paths[start : start + os.cpu_count()], _prepare_with_tf32
        ):
            if isinstance(times, BaseException):
                rows.append([path.stem[:40], "FAILED", *[""] * 4])
            else:
                ratios.append(times["compile graph"] / times["fused graph"])
                cells = row(path.stem[:40], times, "compile graph", "fused graph")
                rows.append([*cells, *against(ratios[-1], 0.97)])
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return [*rows, ["geometric mean", "", "", *against(statistics.geometric_mean(ratios), 1.1)]]


GPU_SECTIONS = {"half-products": half_products, "few-rows": few_rows, "gemm-choice": gemm_choice}
GPU_SECTIONS["kernelbench-tf32"] = kernelbench_tf32
