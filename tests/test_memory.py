"""What a plan stores, and where."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from support import agree, kernels, plans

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


def test_a_residual_in_half_precision_is_stored_in_half_precision(device):
    def model(x, weight):
        for _ in range(5):
            x = x + F.layer_norm(x, [48]) @ weight
        return x

    x, weight = (torch.randn(rows, 48, device=device).bfloat16() / 7 for rows in (300, 48))
    [plan] = plans(agree(model, x, weight, library=True))
    assert torch.float32 not in {buffer.dtype for buffer in plan.buffers}


def test_a_pool_that_several_kernels_use_is_computed_once(device):
    def model(x):
        pooled = F.max_pool2d(x, 3, 2, 1)
        first = pooled.relu().sort(1).values
        return (first * pooled).sort(1).values + pooled

    fused = agree(model, torch.randn(2, 4, 16, 16, device=device), strict=False)
    assert sum(any("pool" in op for op in kernel.ops) for kernel in kernels(fused)) == 1
