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


def test_a_pools_gradient_is_gathered_once_for_a_batch_norm():
    class Stem(nn.Sequential):
        def forward(self, x):
            return super().forward(x).float().square().mean()

    model = Stem(nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    plan = planned_step(model, torch.randn(16, 8, 64, 64))
    [kernel] = [x for x in plan.kernels if "aten.max_pool2d_with_indices_backward" in x.ops]
    assert kernel.name.startswith("fw_map")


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
