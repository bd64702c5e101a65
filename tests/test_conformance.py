"""A seeded sample of `make conformance`, and proof that it sees faults."""

import random

import pytest
import torch

import fusewright

pytest.importorskip("expecttest")

from conformance import cases, comparing, running

GROUPS, UNITS_IN_A_GROUP = 8, 30


@pytest.mark.parametrize("group", range(GROUPS))
def test_a_sample_of_pytorchs_own_tests(group, device):
    units = [unit for unit in cases.units() if unit.kind not in cases.EXTREME_KINDS]
    verdicts = [
        (unit, *verdict)
        for unit in random.Random(group).sample(units, UNITS_IN_A_GROUP)
        for verdict in running.run_unit(unit, device.type, 1, group)
    ]
    assert any(is_whole for *_, is_whole in verdicts)
    assert [v for v in verdicts if v[2] not in (None, *comparing.EXCUSES)] == []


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
    assert comparing.compare(cases.Case(torch.exp, (torch.randn(3, 3),), {}))[0].startswith(fault)
