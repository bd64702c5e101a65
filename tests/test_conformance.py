"""A seeded sample of `make conformance`, and proof that it sees faults."""

import re
import subprocess
import sys

import pytest
import torch

import fusewright
from conformance import comparing
from support import ROOT


@pytest.mark.slow
def test_a_sample_of_pytorchs_own_tests(device):
    """In another process, since importing the databases changes PyTorch."""
    pytest.importorskip("expecttest")
    options = ["--device", device.type, "--sets=240", "--limit=1", "--jobs=1"]
    command = [sys.executable, "-m", "conformance", *options]
    done = subprocess.run(command, cwd=ROOT / "tests", capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"^all +\d+ +(\d+)", done.stdout, re.M)[1]) > 50


@pytest.mark.parametrize(
    ("impostor", "fault"),
    [
        (lambda x: x.exp() * 1.0001, "values"),
        (lambda x: x.exp().fill_diagonal_(torch.nan), "NaN"),
        (lambda x: x.exp().double(), "form"),
        (lambda x: x.exp().T.contiguous().T, "form"),
        (lambda x: x.exp_(), "aliasing"),
        (lambda x: x[9], "error"),
    ],
)
def test_a_fault_is_seen(impostor, fault, monkeypatch):
    fused = fusewright.fuse(impostor)
    monkeypatch.setattr(fusewright, "fuse", lambda _: fused)
    assert comparing.compare(comparing.Case(torch.exp, (torch.randn(3, 3),), {}))[0].startswith(
        fault
    )
