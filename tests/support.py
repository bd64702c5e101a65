"""What the tests share."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import fusewright
from fusewright.checking.promise import check
from fusewright.core.trees import tensors_in
from fusewright.wrappers import fuser_of

ROOT = Path(__file__).parents[1]
NAN, INF = float("nan"), float("inf")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
hopper = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="needs a Hopper GPU",
)
COMPILED_OR_ON_HOPPER = [
    pytest.param("cpu", marks=pytest.mark.slow),
    pytest.param("cuda", marks=[pytest.mark.gpu, hopper]),
]


def compiles_cuda():
    return "FUSEWRIGHT_TEST_FULL" in os.environ and not torch.cuda.is_available()


def agree(model, *inputs, strict=True, library=False):
    """Holds the fused model to the promise on numbers, and returns it.

    With `strict`, a product must be in a kernel unless `library` is set. Where there is no GPU to
    run them, a full run compiles the CUDA kernels.
    """
    fused = fusewright.fuse(model, strict=strict)
    assert check(model, fused, inputs).problem is None
    assert library or not strict or not fusewright.stats(fused).library
    if compiles_cuda() and tensors_in(inputs):
        report = fusewright.explain(model, *inputs, target="sm_90")
        is_captured = all(fallback.op != "the whole model" for fallback in report.fallbacks)
        assert is_captured or not strict, report
        assert (
            report.kernels
            or report.fallbacks
            or report.library
            or not fusewright.stats(fused).compiled
        )
        assert all("registers" in kernel.notes for kernel in report.kernels)
    return fused


def agree_each(functions, *inputs):
    """Checks many functions of the same inputs, in few kernels. A failure names its function."""
    fused = fusewright.fuse(lambda *xs: [f(*xs) for f in functions.values()], strict=True)
    results = fused(*inputs)
    problems = {
        name: check(function, lambda *_, result=result: result, inputs).problem
        for (name, function), result in zip(functions.items(), results, strict=True)
    }
    assert {name: problem for name, problem in problems.items() if problem} == {}
    assert not fusewright.stats(fused).library
    if compiles_cuda():
        assert fusewright.explain(fused, *inputs, target="sm_90").kernels


def exactly(actual, expected):
    expected = torch.as_tensor(expected, dtype=None if torch.is_tensor(expected) else actual.dtype)
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def captures(fused):
    return [item for items in fuser_of(fused).compiled.values() for item in items]


def plans(fused):
    return [plan for item in captures(fused) for plan in item.plans]


def kernels(fused):
    [plan] = plans(fused)
    return plan.kernels


def start_python(code, **options):
    prelude = "import torch, fusewright\ntorch.set_grad_enabled(False)\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def output_of(process):
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return printed.strip()


def run_two_ranks(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={port}", *arguments]
    subprocess.run(command, check=True, timeout=240)


class Differentiated(torch.nn.Module):
    """Returns a model's outputs, then the gradients of a fixed mix of them."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        with torch.enable_grad():
            outputs = [y for y in tensors_in(self.model(*inputs)) if y.requires_grad]
        mixes = [
            (torch.arange(y.numel(), device=y.device) % 7 - 2).view(y.shape).to(y.dtype)
            for y in outputs
        ]
        wanted = [x for x in (*inputs, *self.parameters()) if x.requires_grad]
        gradients = torch.autograd.grad(outputs, wanted, mixes, allow_unused=True)
        return [y.detach() for y in outputs], [
            g if g is None else g.contiguous() for g in gradients
        ]


def gradients_agree(model, *inputs, strict=True):
    fused = fusewright.fuse(model, strict=strict)
    assert check(Differentiated(model), Differentiated(fused), inputs).problem is None
    assert not strict or not fusewright.stats(fused).library
    return fused


def backward_plans(fused):
    passes = [
        each
        for item in captures(fused)
        for part in item.backwards.passes
        for each in part.fused.values()
    ]
    return [plan for each in passes for plan in plans(each)]


def kernels_on_hopper(model, *inputs):
    """Checks the model on a GPU, and with none compiles it."""
    if inputs[0].is_cuda:
        return kernels(agree(model, *inputs))
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert not report.library
    assert not report.fallbacks
    return report.kernels
