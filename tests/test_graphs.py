"""Seeded random graphs agree with float64, with nothing but layers left to PyTorch.

FUSEWRIGHT_TEST_SEEDS=START:STOP runs other seeds, and FUSEWRIGHT_CC another compiler.
"""

import os
import random
import re

import pytest
import torch

import fusewright
import random_graphs as graphs
from fusewright.checking.promise import check
from support import INTEGERS, Differentiated, compiles_cuda

SEEDS = range(*map(int, os.environ.get("FUSEWRIGHT_TEST_SEEDS", "12").split(":")))


def input_sets(seed, device, dtypes=(torch.float32,) * 2):
    """At two batch sizes."""
    source = random.Random(-seed)
    shape = [source.choice(graphs.EXTENTS) for _ in range(source.randint(1, 3))]
    for _ in range(2):
        sources = [random.Random(seed + n) for n in (0, 10**6)]
        pairs = zip(sources, dtypes, strict=True)
        tensors = [graphs.random_input(each, shape, device, dtype) for each, dtype in pairs]
        yield *tensors, torch.randn(graphs.WEIGHTS, device=device)
        shape[0] += source.randint(1, 3)


@pytest.mark.parametrize("seed", SEEDS)
def test_floats(seed, device):
    model = graphs.random_model(seed, graphs.FLOAT_STEPS)
    fused = fusewright.fuse(model, strict=True)
    for inputs in input_sets(seed, device):
        assert check(model, fused, inputs).problem is None
    if compiles_cuda() and seed < 12:
        report = fusewright.explain(model, *inputs, target="sm_90")
        assert not report.fallbacks
        assert all("registers" in kernel.notes for kernel in report.kernels)


@pytest.mark.parametrize("seed", SEEDS)
def test_narrow_integers(seed, device):
    model = graphs.random_model(seed, graphs.INTEGER_STEPS)
    fused = fusewright.fuse(model)
    for inputs in input_sets(seed, device, random.Random(seed).choices(INTEGERS[:4], k=2)):
        try:
            expected = model(*inputs)
        except RuntimeError as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                fused(*inputs)
        else:
            torch.testing.assert_close(fused(*inputs), expected, rtol=0, atol=0)
            assert not fusewright.stats(fused).fallbacks


@pytest.mark.parametrize("has_gradients", [False, True], ids=["forward", "gradients"])
@pytest.mark.parametrize("seed", SEEDS)
def test_products_and_convolutions(seed, has_gradients, device):
    layers = [graphs.multiplied, graphs.convolved]
    model = graphs.random_model(2 * seed + has_gradients + 10**7, graphs.FLOAT_STEPS, layers)
    fused, wrap = fusewright.fuse(model), Differentiated if has_gradients else lambda f: f
    inputs = next(input_sets(seed, device))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert check(wrap(model), wrap(fused), inputs).problem is None
    assert all(re.search("mm|mv|convolution", x.op) for x in fusewright.stats(fused).fallbacks)
