"""Reductions, the softmax family, norms and losses, over any axes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from support import FLOATS, INF, NAN, agree, agree_each, exactly, kernels


def over_axes(axes):
    return {
        "sum": lambda x: x.sum(axes),
        "mean": lambda x: x.mean(axes, keepdim=True),
        "extremes": lambda x: (x.amax(axes), x.amin(axes)),
        "variance": lambda x: (x.var(axes), *torch.std_mean(x, axes, correction=0, keepdim=True)),
        "logsumexp": lambda x: x.logsumexp(axes),
        "norms": lambda x: [torch.linalg.vector_norm(x, p, axes) for p in (2, 1, INF, 3, 0)],
        "truth": lambda x: ((x > 1).any(axes), (x > -2).all(axes), (x > 0).sum(axes)),
    }


def along_axis(axis):
    return {
        "max": lambda x: (x.max(axis), x.min(axis, keepdim=True)),
        "argmax": lambda x: (x.argmax(axis), x.argmin(axis, keepdim=True)),
        "softmax": lambda x: x.softmax(axis),
        "log_softmax": lambda x: x.log_softmax(axis),
        "prod": lambda x: x.prod(axis),
    }


@pytest.mark.parametrize("axes", [(0,), (1,), (-1,), (0, 2), (1, 2), (0, 1, 2)])
def test_any_axes(axes, device):
    agree_each(over_axes(axes), torch.randn(6, 21, 40, device=device))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_one_axis(axis, device):
    agree_each(along_axis(axis), torch.randn(6, 21, 40, device=device))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_dtypes(dtype, device):
    agree_each(over_axes((1,)) | along_axis(1), torch.randn(9, 72, device=device).to(dtype))


def test_permuted_and_expanded_operands(device):
    x = torch.randn(5, 12, 18, device=device).permute(2, 0, 1)
    agree_each(over_axes((0,)) | along_axis(2) | {"flat": lambda x: (x.argmax(), x.max())}, x)
    agree_each(along_axis(0), torch.randn(1, 7, device=device).expand(3, 7))


@pytest.mark.parametrize("length", [5, 40_003])
@pytest.mark.parametrize("axis", [0, 1])
def test_special_values_fall_where_eagers_do(axis, length, device):
    x = torch.randn(8, length)
    x[0], x[1, 2], x[2, -1], x[3, 1:], x[4, 0] = -INF, INF, NAN, -INF, -INF
    x[5, 1], x[5, 3], x[6, 1], x[6, 4] = INF, -INF, NAN, NAN
    table = over_axes((axis,)) | along_axis(axis)
    table["variance"] = lambda x: x.var(axis)
    del table["prod"]
    agree_each(table, (x if axis else x.T.contiguous()).to(device))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64, torch.float32])
def test_the_first_of_equals_wins(dtype, device):
    x = torch.randint(3, (7, 3001), device=device).to(dtype)
    x[0] = 0
    table = {"ties": lambda x: (x.max(1), x.min(1), x.argmax(0), x.argmin(), x.sum(1))}
    agree_each(table, x)


def test_empty_and_scalar_operands(device):
    def reduce_all(x):
        return (
            x.sum(0),
            x.prod(0),
            x.mean(0),
            x.softmax(0),
            (x > 0).all(0),
            (x > 0).any(),
            x.sum(-1),
        )

    agree(reduce_all, torch.randn(0, 3, device=device))
    agree(reduce_all, torch.randn((), device=device))
    agree(reduce_all, torch.randn(1, 1, device=device))


@pytest.mark.parametrize("length", [30, 100_000])
def test_variance_about_a_large_mean(length, device):
    agree(lambda x: x.var(1), 1e4 + torch.randn(3, length, device=device))


def perturbed(layer, device):
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer.to(device)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(12),
        nn.LayerNorm((5, 12), elementwise_affine=False),
        nn.RMSNorm(12),
        nn.GroupNorm(2, 6),
        nn.BatchNorm2d(6).eval(),
        nn.BatchNorm2d(6),
        nn.InstanceNorm2d(6, affine=True),
    ],
    ids=str,
)
@pytest.mark.parametrize("memory", [torch.contiguous_format, torch.channels_last])
def test_norm_layers(layer, memory, device):
    x = (3 + torch.randn(4, 6, 5, 12, device=device)).contiguous(memory_format=memory)
    agree(perturbed(layer, device), x)


def test_batch_norm_updates_its_statistics(device):
    model, twin = nn.BatchNorm1d(5).to(device), nn.BatchNorm1d(5).to(device).double()
    fused = fusewright.fuse(model, strict=True)
    for batch in (9, 12, 9):
        x = 2 + torch.randn(batch, 5, device=device)
        torch.testing.assert_close(fused(x), twin(x.double()).float())
    torch.testing.assert_close(model.state_dict(), twin.float().state_dict())


@pytest.mark.parametrize("kind", ["none", "mean", "sum"])
def test_losses(kind, device):
    names = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy"
    table = {
        name: lambda x, y, name=name: getattr(F, name)(x, y, reduction=kind)
        for name in [*names.split(), "binary_cross_entropy_with_logits"]
    }
    agree_each(table, *torch.rand(2, 11, 24, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_cross_entropy_of_many_classes_picks_with_no_second_sweep(dtype, device):
    def loss(logits, classes):
        """As under autocast on a GPU."""
        return F.nll_loss(logits.log_softmax(1).to(dtype), classes, reduction="none")

    logits = torch.randn(40, 5000, device=device, dtype=torch.bfloat16)
    classes = torch.randint(5000, (40,), device=device)
    fused = fusewright.fuse(loss, strict=True)
    torch.testing.assert_close(fused(logits, classes), loss(logits, classes), rtol=2**-7, atol=0)
    assert any("fw_guard_position" in kernel.source for kernel in kernels(fused))


def test_reductions_over_the_same_axes_share_a_kernel(device):
    def block(x, residual):
        total = x + residual
        return total, F.layer_norm(total, (96,)).softmax(1), total.amax(1)

    fused = agree(block, *torch.randn(2, 33, 96, device=device))
    assert len(kernels(fused)) == 1


def test_equal_inputs_give_equal_bits_at_any_thread_count(device):
    fused = fusewright.fuse(lambda x: (x.sum(), x.logsumexp(0), x.var(1)), strict=True)
    x, threads = torch.randn(700, 3000, device=device), torch.get_num_threads()
    first = fused(x)
    try:
        torch.set_num_threads(3)
        for actual, expected in zip(fused(x), first, strict=True):
            exactly(actual, expected)
    finally:
        torch.set_num_threads(threads)
