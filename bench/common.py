"""What the benchmarks share."""

import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

import fusewright
from fusewright.checking import promise
from fusewright.core import task_files
from fusewright.core.tables import duration

HERE = Path(__file__).parent
COMPILE_MODES = ["default", "reduce-overhead", "max-autotune"]
CPU, GPU = torch.device("cpu"), torch.device("cuda")
# The processes that compile side by side.
JOBS = max(os.cpu_count() * 2 // 3, 1)


def load(name, device, **sizes):
    return task_files.load(HERE.parent / "tasks" / f"{name}.py", device, sizes)


def kernelbench_paths(level):
    """By number."""
    paths = Path(os.environ["KERNELBENCH"], f"KernelBench/level{level}").glob("*.py")
    return dict(sorted((int(path.name.partition("_")[0]), path) for path in paths))


def checked(model, inputs, *, strict=True):
    """A wrong result is not worth timing."""
    fused = fusewright.fuse(model, strict=strict)
    if problem := promise.check(model, fused, inputs).problem:
        sys.exit(problem)
    return fused


def launches(model, inputs):
    return str(sum(kernel.launches for kernel in fusewright.explain(model, *inputs).kernels))


def with_tf32(call):
    def run(*inputs):
        torch.set_float32_matmul_precision("high")
        try:
            return call(*inputs)
        finally:
            torch.set_float32_matmul_precision("highest")

    return run


def runners(inputs, **models):
    return {name: functools.partial(model, *inputs) for name, model in models.items()}


def row(label, times, *names):
    return [label, *(duration(times[name]) for name in names)]


def against(figure, target, unit="x"):
    return [f"{figure:.2f}{unit}", f"{target}{unit}", "met" if figure >= target else "MISSED"]


def import_inductor():
    """What torch.compile would import during its first call, ahead of it, as Fusewright is."""
    for module in ("compile_fx", "scheduler", "codegen.triton", "codegen.cpp", "async_compile"):
        importlib.import_module(f"torch._inductor.{module}")


def empty_caches(folder):
    """An environment in which every compiler's cache lies in the folder."""
    caches = ("FUSEWRIGHT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    return {cache: f"{folder}/{cache}" for cache in caches}


def first_call_in_new_process(path, compiler, folder):
    environment = os.environ | empty_caches(folder)
    command = [sys.executable, HERE / "first_call.py", path, compiler]
    return json.loads(subprocess.check_output(command, env=environment))
