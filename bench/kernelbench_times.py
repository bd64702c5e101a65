"""Checks and times problems of KernelBench, beside eager and torch.compile with and without TF32.

Several processes share the GPU as far as its memory goes, and each times alone.
"""

import functools
import gc
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import fusewright
from common import GPU, JOBS, runners, with_tf32
from fusewright.checking import promise, timing
from fusewright.core.task_files import SEED
from fusewright.judge import hardware
from fusewright.judge.checks.loaded_task import LoadedTask
from fusewright.judge.entries import TaskFile
from fusewright.judge.timing.device_sharing import SharedDevice, bytes_to_judge

# Of the memory that a check in float64 takes.
SHARE_TO_COMPILE = 1 / 3


class Measured(NamedTuple):
    times: dict[str, float]
    kernels: list[str]
    left_ops: list[str]


class Output(torch.Tensor):
    """A large task is compared some rows at a time."""

    def narrowed(self, rows):
        return self[rows]


def compiled(task):
    """Each has had its first call."""
    model, inputs = task.model, task.inputs(SEED)
    calls = {"fused": fusewright.fuse(model), "eager": model, "compile": torch.compile(model)}
    if task.multiplies:
        calls["compile_tf32"] = with_tf32(torch.compile(model))
    for call in calls.values():
        call(*inputs)
    return calls, inputs


def fill_caches(task, _):
    compiled(task)


def measure(task, device):
    calls, inputs = compiled(task)
    outputs = [x.as_subclass(Output) for x in promise.seeded(calls["fused"], inputs, SEED)]
    verdict = task.verdict(task.model, inputs, SEED, outputs, is_variant=False, any_order=False)
    if not verdict.admitted("full"):
        raise ValueError(verdict.problem)
    del outputs
    report = fusewright.explain(task.model, *inputs)
    with device.alone():
        times = timing.call_times(runners(inputs, **calls), GPU)
    left = [each.op for each in report.library + report.fallbacks]
    return Measured(times, [kernel.name for kernel in report.kernels], left)


def loaded(file):
    """Large weights are drawn much faster on the GPU."""
    with GPU:
        return LoadedTask(file, GPU)


@torch.no_grad()
def beside_the_others(work, share, locks, path):
    """Gives what `work` returns, or as text why it failed."""
    file, device = TaskFile.read(path, {}), SharedDevice(locks)
    with device.sharing(share * bytes_to_judge(file) / hardware.memory_bytes(GPU)):
        try:
            outcome = work(loaded(file), device)
        except Exception as error:
            outcome = repr(error)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return outcome


def measure_all(paths):
    """Compiling comes first, since more problems fit in memory at once for that."""
    with (
        # Inductor would give each of these processes a pool of its own, as large as the machine.
        mock.patch.dict(os.environ, TORCHINDUCTOR_COMPILE_THREADS="1"),
        tempfile.TemporaryDirectory() as locks,
        ProcessPoolExecutor(JOBS, multiprocessing.get_context("spawn")) as workers,
    ):

        def on_each(work, share):
            return workers.map(
                functools.partial(beside_the_others, work, share, Path(locks)), paths
            )

        list(on_each(fill_caches, SHARE_TO_COMPILE))
        yield from on_each(measure, 1)
