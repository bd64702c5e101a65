"""Measures the speed targets, each beside its peers. docs/performance.md gives the method.

Usage: run.py [--no-compile] [SECTION | CASE]...

Sections: suite calls bandwidth chains voxel choice kernelbench contraction kernelbench-matmul plot
wide-data cvae training mcmc-metropolis mcmc judge saved-plans batches first-call model-first-call
depth kernelbench-first-call kernelbench-page cpu cpu-voxel cpu-choice cpu-cvae cpu-mcmc board size
kernelbench-faults evaluate lengths memory half-products few-rows gemm-choice half-rows
kernelbench-tf32 mcmc-many cpu-models cpu-saved-models attention attention-written-out
cpu-attention decoding generate cpu-generate unet timm model-training recurrent cpu-recurrent
saved-models kernelbench-3 cells

A CASE is a name or a pattern from suite_cases.py, such as bert-bf16-b1 or 'train-*', or else
timm/MODEL/BATCH or a KernelBench problem, as in level3/35. The suite needs transformers, timm and
torchvision, and with --no-compile it leaves torch.compile out.
The kernelbench sections need KERNELBENCH set to a checkout, and the mcmc ones JAX and NumPyro.
kernelbench-page rewrites the table and the plot of docs/kernelbench.md, and needs matplotlib.
"""

import functools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

import attention
import convolution
import cpu_models
import decoding
import fusewright
import gemm
import judge
import judge_faults
import kernelbench
import networks
import sampling
import saved_plans
import tma_gemm
from chart import chart
from common import (
    COMPILE_MODES,
    CPU,
    GPU,
    HERE,
    against,
    checked,
    first_call_in_new_process,
    launches,
    load,
    row,
    runners,
)
from fusewright.checking import timing
from fusewright.core.tables import table
from half_rows import half_rows
from lengths import lengths
from memory import memory
from recurrent import cpu_recurrent, recurrent
from suite import suite
from suite_cases import CASES, DRAWN, matching
from training import model_training

BANDWIDTH_CASES = [
    ((8, 4096, 8192), 0),
    ((65536, 4096), 0),
    ((4096, 65536), 1),
    ((16, 2**24), 1),
    ((2**24, 16), 1),
]
FIRST_CALL_CASES = ["bert-bf16-b1", "bert-f32-b64", "decoder-bf16-b1", "resnet50-bf16-b64"]
CPU_CASES = [
    ("logsumexp", {}),
    ("logsumexp", {"R": 8, "B": 1024, "D": 2048}),
    ("metropolis", {}),
    ("metropolis", {"chains": 2**18}),
]


def calls():
    rows = [["call", "eager", *COMPILE_MODES, "fused", "kernels", "vs best", "target", ""]]
    for name in ("logsumexp", "metropolis"):
        torch.compiler.reset()
        task = load(name, GPU)
        compiled = {mode: torch.compile(task.model, mode=mode) for mode in COMPILE_MODES}
        models = {"eager": task.model, **compiled, "fused": checked(task.model, task.inputs)}
        times = timing.call_times(runners(task.inputs, **models), GPU, rounds=21)
        best = min(times[mode] for mode in COMPILE_MODES)
        kernels = launches(task.model, task.inputs)
        rows.append([*row(name, times, *models), kernels, *against(best / times["fused"], 7)])
    return rows


def bandwidth():
    rows = [["logsumexp, device", "compile", "fused", "TB/s", "copy TB/s", "share", "target", ""]]
    for shape, axis in BANDWIDTH_CASES:
        torch.compiler.reset()
        x = torch.randn(shape, device=GPU)
        model, spare = functools.partial(torch.logsumexp, dim=axis), torch.empty_like(x)
        compiled = torch.compile(lambda x, axis=axis: torch.logsumexp(x, axis))
        peers = runners([x], compile=compiled, fused=checked(model, [x]))
        times = timing.device_times(peers, GPU)
        # Inside a graph a copy runs on the copy engines, which are slower than its kernel.
        copy = timing.call_times(runners([x], copy=spare.copy_), GPU)["copy"]
        rate, copy_rate = x.nbytes * (1 + 1 / shape[axis]) / times["fused"], 2 * x.nbytes / copy
        rates = [f"{rate / 1e12:.2f}", f"{copy_rate / 1e12:.2f}"]
        label = f"{shape} axis {axis}"
        rows.append([*row(label, times, *peers), *rates, *against(100 * rate / copy_rate, 88, "%")])
    return rows


def chains():
    torch.compiler.reset()
    task = load("metropolis", GPU, chains=2**21)
    models = {
        "eager": task.model,
        "compile": torch.compile(task.model),
        "fused": checked(task.model, task.inputs),
    }
    rows = [["metropolis, 2^21 chains", *models, "vs compile", "target", ""]]
    for label, measure in (("call", timing.call_times), ("device", timing.device_times)):
        times = measure(runners(task.inputs, **models), GPU)
        rows.append([*row(label, times, *models), *against(times["compile"] / times["fused"], 1.5)])
    return rows


def first_call():
    heading = ["first call", "compile", "fused", "second process", "it compiled"]
    rows = [[*heading, "vs compile", "target", ""]]
    for name in ("logsumexp", "metropolis"):
        with tempfile.TemporaryDirectory() as folder:
            peer, cold, warm = (
                first_call_in_new_process(HERE.parent / f"tasks/{name}.py", compiler, folder)
                for compiler in ("inductor", "fusewright", "fusewright")
            )
        seconds = [f"{run['seconds']:.2f} s" for run in (peer, cold, warm)]
        ratio = peer["seconds"] / cold["seconds"]
        rows.append([name, *seconds, f"{warm['compiled']} kernels", *against(ratio, 3)])
    return rows


def model_first_call():
    """The cases run side by side."""
    heading = ["first call", "compile", "fused", "it compiled", "second process", "vs compile"]
    rows = [[*heading, "target", ""]]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:

        def first_calls(compiler):
            def measure(name):
                return first_call_in_new_process(name, compiler, f"{folder}/{name}")

            return list(threads.map(measure, FIRST_CALL_CASES))

        runs = map(first_calls, ("inductor", "fusewright", "fusewright"))
        for name, peer, cold, warm in zip(FIRST_CALL_CASES, *runs, strict=True):
            cells = [f"{run['seconds']:.2f} s" for run in (peer, cold, warm)]
            cells.insert(2, f"{cold['compiled']} kernels")
            rows.append([name, *cells, *against(peer["seconds"] / cold["seconds"], 4)])
    return rows


def depth():
    rows = [["first call of a deep model", "time", "added memory", "target", ""]]
    for what in ("layers:500", "layers:1000", "step:500", "step:1000"):
        with tempfile.TemporaryDirectory() as folder:
            run = first_call_in_new_process(what, "fusewright", folder)
        figures = f"{run['seconds']:.1f} s", f"{run['bytes'] / 1e6:.0f} MB"
        rows.append([what, *figures, "500 MB", "met" if run["bytes"] < 500e6 else "MISSED"])
    return rows


def cpu():
    heading = f"CPU call, {torch.get_num_threads()} threads"
    rows = [[heading, "eager", "compile", "fused", "vs faster", "target", ""]]
    for name, sizes in CPU_CASES:
        torch.compiler.reset()
        task = load(name, CPU, **sizes)
        checked(task.model, task.inputs)
        fused = fusewright.fuse(task.model, rng="fast", strict=True)
        models = {"eager": task.model, "compile": torch.compile(task.model), "fused": fused}
        times = timing.call_times(runners(task.inputs, **models), CPU, seconds=0.05)
        ratio = min(times["eager"], times["compile"]) / times["fused"]
        label = f"{name} {tuple(task.inputs[0].shape)}"
        rows.append([*row(label, times, *models), *against(ratio, 1)])
    return rows


GPU_SECTIONS = {"calls": calls, "bandwidth": bandwidth, "chains": chains}
GPU_SECTIONS |= convolution.GPU_SECTIONS | gemm.GPU_SECTIONS | networks.GPU_SECTIONS
GPU_SECTIONS |= sampling.GPU_SECTIONS | judge.GPU_SECTIONS | saved_plans.GPU_SECTIONS
GPU_SECTIONS |= kernelbench.GPU_SECTIONS | {"model-first-call": model_first_call}
GPU_SECTIONS |= {
    "lengths": lengths,
    "memory": memory,
    "recurrent": recurrent,
    "model-training": model_training,
    "half-rows": half_rows,
    "unet": functools.partial(suite, ["unet"]),
    "cells": functools.partial(suite, ["cell/normed-lstm", "cell/gru"]),
    "kernelbench-3": functools.partial(suite, [f"level3/{number}" for number in range(1, 51)]),
    "timm": functools.partial(suite, [f"timm/{name}/{b}" for name in DRAWN for b in (1, 64)]),
} | tma_gemm.GPU_SECTIONS
GPU_SECTIONS |= attention.GPU_SECTIONS | decoding.GPU_SECTIONS
SECTIONS = GPU_SECTIONS | {
    "first-call": first_call,
    "depth": depth,
    "chart": chart,
    "cpu": cpu,
    "cpu-recurrent": cpu_recurrent,
}
SECTIONS |= convolution.CPU_SECTIONS | cpu_models.CPU_SECTIONS | attention.CPU_SECTIONS
SECTIONS |= decoding.CPU_SECTIONS
SECTIONS |= networks.CPU_SECTIONS | sampling.CPU_SECTIONS | judge.CPU_SECTIONS
SECTIONS |= saved_plans.CPU_SECTIONS | judge_faults.CPU_SECTIONS


def lacking(name):
    if name in ("suite", *GPU_SECTIONS) and not torch.cuda.is_available():
        return "a GPU"
    if name.startswith("kernelbench") and "KERNELBENCH" not in os.environ:
        return "KERNELBENCH set to a checkout"
    return None


@torch.no_grad()
def main(arguments):
    wanted = [name for name in arguments if name != "--no-compile"] or ["suite", *SECTIONS]
    patterns = ["*" if name == "suite" else name for name in wanted if name not in SECTIONS]
    if not all(matching([pattern]) for pattern in patterns):
        sys.exit(f"{__doc__}\nCases: {' '.join(CASES)}")
    sections = {name: SECTIONS[name] for name in wanted if name in SECTIONS}
    if patterns:
        with_compile = "--no-compile" not in arguments
        sections["suite"] = functools.partial(suite, matching(patterns), with_compile=with_compile)
    has_gpu = torch.cuda.is_available()
    print(f"PyTorch {torch.__version__}, {torch.cuda.get_device_name() if has_gpu else 'no GPU'}")
    for name, section in sections.items():
        need = lacking(name)
        text = f"{name}: skipped, needs {need}" if need else table(section())
        print(f"\n{text}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
