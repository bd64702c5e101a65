"""Whole models, beside eager and torch.compile, each with and without a CUDA graph.

Each case has a process. Several compile side by side, and then each is timed while the others wait.
"""

import copy
import functools
import math
import multiprocessing
import statistics
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

import fusewright
from common import GPU, JOBS, against, checked, row
from fusewright.checking import timing
from suite_cases import F32, case_named

# The columns of the table. A peer's graph is a peer too. Ours is shown only to explain our calls.
PEERS = ["eager", "eager graph", "compile", "compile graph"]
OURS = ["fused", "fused graph"]
# Training steps whose loss is compared with eager's, and by how much it may differ.
CHECKED_STEPS, LOSS_TOLERANCE = 3, {torch.float32: 1e-3, torch.bfloat16: 2e-2}

# In a case's process: what is to be timed, by name.
_runners = {}


def _adamw(model, **options):
    on_gpu = next(model.parameters()).is_cuda
    return torch.optim.AdamW(model.parameters(), 1e-4, capturable=on_gpu, **options)


def usual_step(model, forward, autocast):
    """With PyTorch's fused AdamW, which is its fastest."""
    optimizer = _adamw(model, fused=True)

    def step(*inputs):
        optimizer.zero_grad()
        with autocast():
            loss = forward(*inputs)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def fused_step(model, autocast):
    optimizer = _adamw(model)
    fused = fusewright.train_step(model, optimizer)

    def step(*inputs):
        with autocast():
            return fused(*inputs)

    return step


def autocast_to(dtype):
    return functools.partial(torch.autocast, "cuda", dtype, dtype != F32, False)


def check_loss(ours, theirs, tolerance, steps):
    if not math.isclose(ours.item(), theirs.item(), rel_tol=tolerance):
        sys.exit(f"after {steps} steps the loss is {ours.item()}, and the peer's {theirs.item()}")


def checked_steps(case, model, inputs, with_compile, tolerance=None):
    tolerance = tolerance or LOSS_TOLERANCE[case.dtype]
    autocast = autocast_to(case.dtype)
    steps = {"fused": fused_step(copy.deepcopy(model), autocast)}
    if with_compile:
        twin = copy.deepcopy(model)
        steps["compile"] = usual_step(twin, torch.compile(twin), autocast)
    steps["eager"] = usual_step(model, model, autocast)
    for number in range(CHECKED_STEPS):
        check_loss(*(steps[name](*inputs) for name in ("fused", "eager")), tolerance, number)
    return steps


def _calls(model, inputs, with_compile):
    calls = {"fused": checked(model, inputs, strict=False), "eager": model}
    return calls | ({"compile": torch.compile(model)} if with_compile else {})


def keep_for_timing(calls, inputs):
    for label, call in calls.items():
        _runners[label] = functools.partial(call, *inputs)
        _runners[label]()
    torch.cuda.empty_cache()


def _prepare(name, with_compile):
    warnings.simplefilter("error", fusewright.FallbackWarning)
    case = case_named(name)
    torch.set_grad_enabled(case.trains)
    arguments = *case.load(GPU), with_compile
    keep_for_timing(
        checked_steps(case, *arguments) if case.trains else _calls(*arguments), arguments[1]
    )


def _measure():
    times = timing.call_times(_runners, GPU, seconds=0.05)
    for label, run in _runners.items():
        times[f"{label} graph"] = timing.device_times({label: run}, GPU)[label]
        torch.cuda.empty_cache()
    return times


def measure_together(names, prepare, measure=_measure):
    context = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, context) for name in names}
    prepared = {name: workers[name].submit(prepare, name) for name in names}
    errors = {name: each.exception() for name, each in prepared.items()}
    for name, worker in workers.items():
        with worker:
            if not errors[name]:
                measured = worker.submit(measure)
                errors[name] = measured.exception()
            yield name, errors[name] or measured.result()


def suite(names, *, with_compile=True):
    columns = [*(PEERS if with_compile else PEERS[:2]), *OURS]
    verdict = ["vs peer", "target", ""] if with_compile else []
    rows, ratios = [["whole model", *columns, *verdict]], []
    prepare = functools.partial(_prepare, with_compile=with_compile)
    for start in range(0, len(names), JOBS):
        for name, times in measure_together(names[start : start + JOBS], prepare):
            if isinstance(times, BaseException):
                print(f"{name} FAILED: {times!r}", file=sys.stderr, flush=True)
                rows.append([name, "FAILED", *[""] * (len(rows[0]) - 2)])
                continue
            rows.append(row(name, times, *columns))
            if with_compile:
                ratios.append(min(times[peer] for peer in PEERS) / times["fused"])
                rows[-1] += against(ratios[-1], case_named(name).target)
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    if len(ratios) == len(names) > 1:
        mean = f"{statistics.geometric_mean(ratios):.2f}x"
        rows.append(["geometric mean", *[""] * len(columns), mean, "", ""])
    return rows
