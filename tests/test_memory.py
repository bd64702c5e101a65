"""What a plan stores, and where."""

import gc

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from fusewright.core.sizes import at
from support import agree, hopper, kernels, plans

kept = []


@torch.library.custom_op("fusewright_tests::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    kept.append(x)
    return x + 1


keep.register_fake(torch.empty_like)


def with_room(x):
    """Its first kernels leave a workspace that is larger than x."""
    wide = x.repeat(1, 1, 1, 8).softmax(-1)
    return wide.cumsum(-2).softmax(-1)[..., : x.shape[-1]].cumsum(-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_operands_of_attention_take_room_that_the_workspace_has(dtype, device):
    """Heads as wide as these stay with PyTorch."""

    def model(x):
        q, k = with_room(x).chunk(2, -1)
        return F.scaled_dot_product_attention(q, k, q * k).relu()

    fused = fusewright.fuse(model)
    for batch, length in [(2, 16), (3, 40), (5, 27), *[(2, 16)] * 4]:
        x = torch.randn(batch, 2, length, 640, device=device, dtype=dtype)
        assert check(model, fused, [x]).problem is None
    for plan in plans(fused):
        [step] = plan.externals.values()
        assert "workspace" in {plan.buffers[number].kind for number in step.operands}


def test_an_op_that_keeps_its_operand_has_memory_of_its_own(device):
    fused = fusewright.fuse(lambda x: with_room(keep(with_room(x))))
    inputs = torch.randn(6, 2, 2, 16, 32, device=device)
    for x in inputs:
        fused(x)
    torch.testing.assert_close(kept[-6:], list(map(with_room, inputs)))
    kept.clear()


def test_a_large_workspace_on_a_cpu_is_shared_and_goes_with_its_model():
    def model(x):
        wide = x.repeat(1, 8).softmax(-1).cumsum(0)
        return (wide.cumsum(-1) / wide.amax()).sum(0)

    def workspaces():
        gc.collect()
        return sum(
            type(x) is torch.Tensor
            and x.dtype == torch.uint8
            and len(x.shape) == 1
            and len(x) >= 32 << 20
            for x in gc.get_objects()
        )

    models = [fusewright.fuse(model, strict=True) for _ in range(2)]
    for rows in (1100, 1200, 1100):
        for fused in models:
            assert check(model, fused, [torch.randn(rows, 1024)]).problem is None
    assert workspaces() == 1
    del fused, models
    assert workspaces() == 0


def test_a_residual_in_half_precision_is_stored_in_half_precision(device):
    def model(x, weight):
        for _ in range(5):
            x = x + F.layer_norm(x, [48]) @ weight
        return x

    x, weight = (torch.randn(rows, 48, device=device).bfloat16() / 7 for rows in (300, 48))
    [plan] = plans(agree(model, x, weight, library=True))
    assert torch.float32 not in {buffer.dtype for buffer in plan.buffers}


@pytest.mark.parametrize("padding", [0, 1])
def test_a_pool_that_several_kernels_use_is_computed_once(padding, device):
    def model(x):
        pooled = F.max_pool2d(x, 3, 2, padding)
        first = pooled.relu().sort(1).values
        return (first * pooled).sort(1).values + pooled

    fused = agree(model, torch.randn(2, 4, 16, 16, device=device), strict=False)
    pools = sum(any("pool" in op for op in kernel.ops) for kernel in kernels(fused))
    # A CPU pads in a kernel of its own.
    assert pools == 1 + (padding and device.type == "cpu")


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("turn", "buffers"), [(lambda y: y, 1), (lambda y: y + y.flip(0), 2)])
def test_a_result_takes_the_place_of_an_operand_read_in_order(turn, buffers):
    def model(x, first, second):
        y = x @ first
        return (turn(y) * (y @ second)[:, :1]).sin() @ second

    shapes = (4099, 64), (64, 2056), (2056, 64)
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 8 for shape in shapes]
    [plan] = plans(agree(model, *inputs, library=True))
    of_a_row = at(plan.workspace_bytes, (4099,)) - at(plan.workspace_bytes, (4098,))
    assert of_a_row // (2056 * 2) == buffers
