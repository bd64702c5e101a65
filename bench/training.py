"""Training beside torch.compile: in a plain loop, in memory, at first, and at changing lengths."""

import copy
import functools
import os
import random
import sys
import tempfile

import torch

import fusewright
from common import GPU, against, empty_caches, import_inductor, row
from fusewright.checking import timing
from lengths import padded_batch
from memory import peak_of
from suite import LOSS_TOLERANCE, autocast_to, check_loss, fused_step, measure_together, usual_step
from suite_cases import BF16, CASES, bert_loss

BATCH, LENGTHS, BATCHES = 32, (16, 128), 16
FINE_TUNING = "bert-fine-tuning"

# In a case's process: what is to be timed, and what was measured while it was prepared.
_runners, _figures = {}, {}


def _steps(dtype):
    """What makes each kind of step of a model."""
    autocast = autocast_to(dtype)
    return {
        "fused": lambda model: fused_step(model, autocast),
        "compile": lambda model: usual_step(model, torch.compile(model), autocast),
        "loop": lambda model: usual_step(model, fusewright.fuse(model), autocast),
    }


def _prepare_case(name):
    """An eager step comes first, and loads PyTorch's libraries."""
    case = CASES[name]
    model, inputs = case.load(GPU)
    usual_step(model, model, autocast_to(case.dtype))(*inputs)
    model.zero_grad()
    for label, make in _steps(case.dtype).items():
        held = torch.cuda.memory_allocated()
        step = make(copy.deepcopy(model))
        _runners[label] = functools.partial(step, *inputs)
        _figures[f"{label} first"] = timing.elapsed([_runners[label]], timing.waiter(GPU))
        _figures[f"{label} peak"] = peak_of(step, inputs) - held
        torch.cuda.empty_cache()
    losses = {label: run() for label, run in _runners.items()}
    for label in ("fused", "loop"):
        check_loss(losses[label], losses["compile"], LOSS_TOLERANCE[case.dtype], "a few")


def _prepare_fine_tuning(name):
    """The peer takes each batch as it is, or padded to the longest length."""
    source, labels = random.Random(0), torch.randint(2, (BATCH,), device=GPU)
    batches = [padded_batch(BATCH, source.randint(*LENGTHS)) for _ in range(BATCHES)]
    with GPU:
        model = bert_loss().train()
    if name.endswith("padded"):
        pad = torch.nn.functional.pad
        batches = [[pad(x, (0, LENGTHS[1] - x.shape[1])) for x in batch] for batch in batches]
        label, step = "padded", _steps(BF16)["compile"](model)
    elif name.endswith("dynamic"):
        compiled = torch.compile(model, dynamic=True)
        label, step = "dynamic", usual_step(model, compiled, autocast_to(BF16))
    else:
        label, step = "fused", _steps(BF16)["fused"](model)
    _runners[label] = lambda: [step(*batch, labels) for batch in batches]
    _runners[label]()


def _prepare(name, folder):
    os.environ.update(empty_caches(f"{folder}/{name}"))
    import_inductor()
    (_prepare_case if name in CASES else _prepare_fine_tuning)(name)


def _measure():
    times = timing.call_times(_runners, GPU, rounds=3, seconds=0.05)
    for label in _runners.keys() & {"compile", "padded"}:
        times[f"{label} graph"] = timing.device_times({label: _runners[label]}, GPU)[label]
    return times | _figures


def _case_rows(name, figures):
    peer = min(figures["compile"], figures["compile graph"])
    peaks = [f"{figures[f'{label} peak'] / 1e6:.0f} MB" for label in ("compile", "fused", "loop")]
    memory = figures["compile peak"] / figures["fused peak"]
    firsts = row(f"{name}: first step", figures, "compile first", "fused first", "loop first")
    return [
        [
            *row(f"{name}: a step", figures | {"peer": peer}, "peer", "fused", "loop"),
            *against(peer / figures["fused"], CASES[name].target),
        ],
        [f"{name}: peak memory", *peaks, *against(memory, 1)],
        [*firsts, *against(figures["compile first"] / figures["fused first"], 3)],
    ]


def _fine_tuning_rows(times):
    times = {label: seconds / BATCHES for label, seconds in times.items()}
    return [
        [
            *row(f"{FINE_TUNING}: {peer}", times, peer, "fused"),
            "",
            *against(times[peer] / times["fused"], 1.5),
        ]
        for peer in sorted(times.keys() - {"fused"})
    ]


def model_training():
    names = [name for name, case in CASES.items() if case.trains]
    names += [f"{FINE_TUNING}-{kind}" for kind in ("fused", "dynamic", "padded")]
    rows = [["training", "compile", "train_step", "fuse, in a loop", "vs compile", "target", ""]]
    fine_tuning = {}
    with tempfile.TemporaryDirectory() as folder:
        prepare = functools.partial(_prepare, folder=folder)
        for name, figures in measure_together(names, prepare, _measure):
            if isinstance(figures, BaseException):
                rows.append([name, f"FAILED: {figures!r}", *[""] * 5])
            elif name in CASES:
                rows += _case_rows(name, figures)
            else:
                fine_tuning |= figures
            print(name, figures, file=sys.stderr, flush=True)
    return rows + _fine_tuning_rows(fine_tuning)
