"""What holds for every CUDA skeleton, on a typical use of each."""

import os
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.runtime.plans import Plan, Preference
from support import ROOT


def network(x, first, second):
    return (F.linear(x, first).relu() @ second).softmax(1)


def pooled(x, weight):
    return F.max_pool2d(F.conv2d(x, weight).relu(), 2)


def in_halves(x, weight, residual):
    return multiplied(x.bfloat16(), weight.bfloat16()) + residual


def normed_and_converted(x, weight):
    return multiplied(F.rms_norm(x, x.shape[1:]).bfloat16(), weight.bfloat16())


def convolved(x, weight):
    return F.conv2d(x, weight, padding=1).relu()


def multiplied(x, weight):
    return F.gelu(F.linear(x, weight))


# A kernel's name, a function that needs it, the shapes of its arguments, and a preference.
USES = {
    "map": ("fw_map", torch.sigmoid, [(4096, 4096)], Preference.FASTER),
    "reduce": ("fw_reduce", lambda x: x.softmax(1), [(4096, 4096)], Preference.FASTER),
    "reduce in clusters": (
        "fw_reduce",
        lambda x: x.softmax(1),
        [(512, 1 << 17)],
        Preference.FASTER,
    ),
    "scan": ("fw_scan", lambda x: x.exp().cumsum(1), [(4096, 4096)], Preference.FASTER),
    "GEMM": ("fw_gemm", multiplied, [(4096, 4096)] * 2, Preference.TENSOR_CORES),
    "streamed GEMM": ("fw_gemm", multiplied, [(128, 4096), (8192, 4096)], Preference.STREAMING),
    "TMA GEMM": ("fw_tma", in_halves, [(4096, 4096)] * 3, Preference.KERNELS),
    "TMA GEMM of few rows": (
        "fw_tma",
        in_halves,
        [(64, 2048), (512, 2048), (64, 512)],
        Preference.KERNELS,
    ),
    "exact TMA GEMM": ("fw_tma", multiplied, [(128, 768), (3072, 768)], Preference.KERNELS),
    "GEMV": ("fw_gemv", normed_and_converted, [(1, 4096), (4096, 4096)], Preference.FASTER),
    "exact GEMV": ("fw_gemv", multiplied, [(4, 4096), (4096, 4096)], Preference.FASTER),
    "direct convolution": (
        "fw_convolution",
        pooled,
        [(64, 3, 64, 64), (16, 3, 3, 3)],
        Preference.KERNELS,
    ),
    "implicit GEMM": (
        "fw_implicit_gemm",
        convolved,
        [(64, 64, 56, 56), (64, 64, 3, 3)],
        Preference.IMPLICIT_GEMM,
    ),
    "network": ("fw_network", network, [(128, 256), (128, 256), (128, 10)], Preference.NETWORKS),
    "wide network": (
        "fw_network",
        network,
        [(65536, 256), (128, 256), (128, 16)],
        Preference.NETWORKS,
    ),
}
# With 512 threads, a block leaves its multiplying warps too few registers.
SPILLED_BYTES = {"streamed GEMM": 96}


@pytest.mark.parametrize("use", USES)
def test_no_register_spills(use, monkeypatch):
    """tests/test_densities.py checks the sampler's."""
    name, function, shapes, preference = USES[use]
    monkeypatch.setattr(Plan, "preference", preference)
    kernel = fusewright.explain(function, *map(torch.empty, shapes), target="sm_90").kernels[-1]
    assert kernel.name.startswith(name)
    spilled = max(map(int, re.findall(r"(\d+) bytes spill", kernel.notes)))
    assert "serialized" not in kernel.notes
    assert spilled <= SPILLED_BYTES.get(use, 0), kernel.notes


def test_each_kernel_of_a_plan_first_waits_for_the_one_before():
    """But for those that fetch weights first. Their tests replay chains of kernels."""
    entries = [
        (path.parent.name, " ".join(body.split()))
        for path in (ROOT / "kernels/cuda").rglob("*.cuh")
        for body in re.findall(r"FW_KERNEL\(.*\) {\n([^;]*;)", path.read_text())
        if path.parent.name not in ("mcmc", "attention", "gemv")
    ]
    assert {body for folder, body in entries if folder != "loop"} == {"await_previous_kernel();"}
    # A loop admits the next kernel only at its end. One that follows another waits at its end.
    loops = {body for folder, body in entries if folder == "loop"}
    assert loops == {"await_kernels_ahead();", "if (!FW_FOLLOWS) await_kernels_ahead();"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("file", "chosen"),
    [
        ("test_models.py", "founding"),
        ("test_networks.py", "one_kernel or losses"),
        ("test_convolutions.py", "voxel or depthwise or batch_sizes"),
        ("test_scans.py", "cuda"),
        ("test_saved_plans.py", "recurrent"),
        ("test_replays.py", "fresh or eagers or schedule"),
    ],
)
def test_the_kernels_for_sm_80_run_through_ptx(file, chosen):
    if torch.cuda.get_device_capability() <= (8, 0):
        pytest.skip("the other tests run them")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "-k",
        chosen,
        ROOT / "tests" / file,
    ]
    environment = os.environ | {"FUSEWRIGHT_ARCHITECTURE": "80"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:]


def test_an_imposed_architecture_gives_ptx(monkeypatch):
    """Only the compiler of machine code counts registers."""
    x = torch.empty(3)
    assert "registers" in fusewright.explain(torch.exp, x, target="sm_80").kernels[0].notes
    monkeypatch.setenv("FUSEWRIGHT_ARCHITECTURE", "80")
    assert "registers" not in fusewright.explain(torch.exp, x, target="sm_80").kernels[0].notes
