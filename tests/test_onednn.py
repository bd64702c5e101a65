"""A CPU's saved plans, whose convolutions and products with constant weights go to oneDNN."""

import ctypes.util
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from running_plans import agrees, outputs_of, runner

pytestmark = pytest.mark.skipif(not ctypes.util.find_library("dnnl"), reason="needs oneDNN")


def primitives(plan, inputs):
    """The kinds that oneDNN runs, over many runs."""
    outputs_of(plan, inputs, "cpu")
    paths = [plan.with_name(f"input{number}.npy") for number in range(len(inputs))]
    done = runner(plan, *paths, "--time", "--device", "cpu", ONEDNN_VERBOSE="1")
    lines = [line.split(",exec,cpu,") for line in done.stdout.splitlines()]
    return [line[1].partition(",")[0] for line in lines if len(line) > 1]


def random_layer(source, rank, inputs, is_transposed):
    def each_axis(*choices):
        return [source.choice(choices) for _ in range(rank)]

    groups = source.choice([1, 1, 2, inputs])
    outputs = inputs if groups == inputs else source.choice([34, 64, 90])
    stride, dilation = each_axis(1, 1, 2, 3), each_axis(1, 1, 2)
    options = {"stride": stride, "dilation": dilation, "padding": each_axis(0, 1, 2)}
    if is_transposed:
        options["output_padding"] = [source.randrange(each) for each in stride]
    kind = getattr(nn, f"Conv{'Transpose' * is_transposed}{rank}d")
    return kind(inputs, outputs, each_axis(1, 2, 3), groups=groups, **options)


def random_network(seed):
    source, rank = random.Random(seed), 1 + seed % 3
    layers = [getattr(nn, f"Conv{rank}d")(32, 48, 1)]
    for number in range(4):
        layers += [nn.Tanh(), random_layer(source, rank, layers[-1].out_channels, number % 2)]
    space = [source.randint(12, 16) for _ in range(rank)]
    return nn.Sequential(*layers), torch.randn(2, 32, *space)


@pytest.mark.parametrize("seed", range(6))
def test_random_networks(seed, plan):
    model, x = random_network(seed)
    fusewright.export(model, x, plan)
    agrees(model, plan, x)
    assert "convolution" in primitives(plan, [x])


@pytest.mark.parametrize(
    ("layer", "shape", "bound"),
    [
        (lambda: nn.Conv2d(512, 64, 3, padding=1), (2, 512, 7, 7), 8),
        (lambda: nn.Conv2d(1024, 64, 3, groups=2), (1, 1024, 7, 7), 8),
        (lambda: nn.ConvTranspose2d(1024, 40, 3), (1, 1024, 9, 9), 8),
        (lambda: nn.Linear(3072, 300), (50, 3072), 4),
        (lambda: nn.Linear(2053, 300), (50, 2053), 4),
    ],
)
def test_deep_sums_keep_the_promise_whatever_eagers_error(layer, shape, bound, plan):
    model, x = layer(), torch.randn(shape)
    fusewright.export(model, x, plan)
    [y], expected = outputs_of(plan, [x], "cpu"), model.double()(x.double())
    assert (y - expected).norm() < bound * torch.finfo(y.dtype).eps * expected.norm()


@pytest.mark.parametrize("groups", [1, 2])
def test_a_wide_transposed_convolution(groups, plan):
    model = nn.ConvTranspose2d(500, 6, (3, 2), (2, 3), (0, 1), (1, 2), groups)
    x = torch.randn(2, 500, 3, 4)
    fusewright.export(model, x, plan)
    agrees(model, plan, x)
    assert "deconvolution" in primitives(plan, [x])


class Tied(nn.Module):
    """Reads one weight in three ways."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1400, 1400) / 40)

    def forward(self, x):
        return (F.linear(x, self.weight).tanh() @ self.weight) @ self.weight[:, 100:700]


def test_constant_weights_are_reordered_once(plan):
    model, x = Tied(), torch.randn(3, 1400)
    fusewright.export(model, x, plan)
    agrees(model, plan, x)
    ran = primitives(plan, [x])
    assert ran.count("reorder") == 3 < ran.count("convolution")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_are_inputs_or_repeat(dtype, plan):
    def model(x, weight):
        return F.conv1d(x, weight[1:]), F.conv1d(x, weight[:1].expand(40, -1, -1))

    inputs = torch.randn(2, 1500, 9, dtype=dtype), torch.randn(41, 1500, 3, dtype=dtype)
    fusewright.export(model, inputs, plan)
    agrees(model, plan, *inputs)
    ran = primitives(plan, inputs)
    assert ran.count("reorder") >= ran.count("convolution") > 0


@pytest.mark.skipif(not ctypes.util.find_library("openblas"), reason="needs OpenBLAS")
def test_without_onednn_a_plan_is_compiled_again_or_names_it(plan):
    model, x = nn.Conv1d(1500, 70, 3), torch.randn(2, 1500, 9)
    fusewright.export(model, x, plan)
    without = {"FUSEWRIGHT_BLAS": ctypes.util.find_library("openblas")}
    agrees(model, plan, x, **without)
    cache = str(plan.with_name("cache"))
    with pytest.raises(AssertionError, match="install oneDNN"):
        outputs_of(plan, [x], "cpu", **without, FUSEWRIGHT_CC="false", FUSEWRIGHT_CACHE=cache)
