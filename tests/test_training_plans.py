"""What a large training step stores, and in which order. These are planned for a GPU."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.capture.session import Request, capture
from fusewright.core.sizes import at
from fusewright.core.targets import TARGETS
from fusewright.runtime.plans import Plan
from fusewright.wrappers import fuser_of
from support import hopper

pytestmark = pytest.mark.usefixtures("_with_gradients")
ROWS, WIDTH, CLASSES = 4096, 256, 2048


class Classifier(nn.Module):
    def __init__(self, depth, approximate="none"):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(approximate),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(depth)
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, classes):
        for block in self.blocks:
            x = x + block(x)
        return F.cross_entropy(self.head(x), classes)


class Stem(nn.Sequential):
    def forward(self, x):
        return super().forward(x).float().square().mean()


def planned_step(model, *inputs):
    step = fusewright.train_step(model, torch.optim.AdamW(model.parameters()))
    step._arrange()
    with torch.autocast("cpu", torch.bfloat16):
        whole = fuser_of(step._whole).target
        found = capture(Request(whole, inputs, {}, "torch", "step", TARGETS["sm_90"]))
    return Plan(found, found.sizes, TARGETS["sm_90"], compiles=False)


def batch(device="cpu"):
    return torch.randn(ROWS, WIDTH, device=device), torch.randint(CLASSES, (ROWS,), device=device)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_products_store_neither_an_activations_slope_nor_an_optimizers_state(approximate):
    plan = planned_step(Classifier(2, approximate), *batch())
    products = [kernel.source for kernel in plan.kernels if kernel.name == "fw_tma_gemm"]
    stored = {x for source in products for x in re.findall(r"out\d+, (\w+), buffer", source)}
    assert stored == {"bf16"}


def test_a_layers_gradients_die_before_the_next_layers_are_made():
    shallow, deep = (planned_step(Classifier(n), *batch()).workspace_bytes for n in (2, 6))
    # The norm's input and result, and the activation's.
    saved = ROWS * (WIDTH * (4 + 2) + 4 * WIDTH * (2 + 2))
    assert at(deep, ()) - at(shallow, ()) < 4 * 1.2 * saved


def test_a_max_pools_gradient_gathers_nothing():
    model = Stem(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    plan = planned_step(model, torch.randn(16, 8, 64, 64))
    sources = [x.source for x in plan.kernels if "aten.max_pool2d_with_indices_backward" in x.ops]
    assert sources
    assert not any("fw_guard_position" in source for source in sources)


def test_an_average_pools_gradient_is_gathered_once_for_a_batch_norm():
    model = Stem(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.AvgPool2d(3, 1, 1))
    plan = planned_step(model, torch.randn(16, 8, 64, 64))
    [kernel] = [x for x in plan.kernels if "aten.avg_pool2d_backward" in x.ops]
    assert kernel.name.startswith("fw_map")


def test_the_update_takes_no_more_launches_for_more_layers():
    def updates(depth):
        kernels = planned_step(Classifier(depth), *batch()).kernels
        return sum("fusewright.update" in kernel.ops for kernel in kernels)

    assert 0 < updates(2) == updates(10) <= 6


@pytest.mark.gpu
def test_more_parameters_of_one_size_than_a_launch_has_arguments_for():
    class Scales(nn.Module):
        def __init__(self, scales):
            super().__init__()
            self.scales = nn.ParameterList(scales)

        def forward(self, x):
            return sum((x[: len(scale)] * scale).sin().sum() for scale in self.scales)

    model = Scales(torch.randn(size, device="cuda") for size in [33, 4096, 33] * 60)
    twin, x = copy.deepcopy(model), torch.randn(4096, device="cuda")
    step = fusewright.train_step(model, torch.optim.AdamW(model.parameters(), 0.01), strict=True)
    optimizer = torch.optim.AdamW(twin.parameters(), 0.01)
    for _ in range(5):
        step(x)
        optimizer.zero_grad()
        twin(x).backward()
        optimizer.step()
    torch.testing.assert_close(list(model.scales), list(twin.scales), rtol=0, atol=1e-4)


@pytest.mark.gpu
@hopper
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_the_step_is_as_near_to_float64_as_eagers(approximate):
    model, (x, classes) = Classifier(2, approximate).cuda(), batch("cuda")
    start, eager, exact = copy.deepcopy(model), copy.deepcopy(model), copy.deepcopy(model).double()
    exact(x.double(), classes).backward()
    step = fusewright.train_step(model, torch.optim.SGD(model.parameters(), 100), strict=True)
    with torch.autocast("cuda", torch.bfloat16):
        step(x, classes)
        loss = eager(x, classes)
    loss.backward()
    for new, old, eagers, right in zip(
        *(each.parameters() for each in (model, start, eager, exact)), strict=True
    ):
        assert ((old - new) / 100 - right.grad).norm() < 2 * (eagers.grad - right.grad).norm()
