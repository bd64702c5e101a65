"""Runs saved plans with fusewright-run."""

import ctypes.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from fusewright.checking.promise import Expectation

RUNNER = Path(sys.executable).with_name("fusewright-run")


def with_blas():
    """Where OpenBLAS is not installed, PyTorch's own library has a BLAS."""
    if ctypes.util.find_library("openblas"):
        return dict(os.environ)
    return os.environ | {
        "FUSEWRIGHT_BLAS": str(Path(torch.__file__).parent / "lib/libtorch_cpu.so")
    }


def runner(*arguments, **environment):
    command = [RUNNER, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=with_blas() | environment, check=False
    )


def outputs_of(plan, inputs, device, *options, **environment):
    paths = [plan.with_name(f"input{number}.npy") for number in range(len(inputs))]
    for path, x in zip(paths, inputs, strict=True):
        np.save(path, (x.float() if x.dtype == torch.bfloat16 else x).cpu().numpy())
    done = runner(
        plan, *paths, "-o", plan.with_name("out"), "--device", device, *options, **environment
    )
    assert done.returncode == 0, done.stderr
    names = [line.rpartition(": ")[0] for line in done.stdout.splitlines()]
    return [torch.from_numpy(np.load(name)).to(device) for name in names]


def agrees(model, plan, *inputs, **environment):
    expectation = Expectation(model, inputs, 0)
    outputs = outputs_of(plan, inputs, inputs[0].device, **environment)
    outputs = [y.to(x.dtype) for x, y in zip(expectation.eager, outputs, strict=True)]
    assert expectation.judge(outputs).problem is None
