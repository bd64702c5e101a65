"""Views, strides, alignment, joins and changes in place."""

import random

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.oracle import copied
from support import (
    COMPILED_OR_ON_HOPPER,
    agree,
    agree_each,
    exactly,
    kernels,
    kernels_on_hopper,
    plans,
)

VIEWS = {
    "transpose": lambda x: x.transpose(0, 2) + 1,
    "contiguous": lambda x: x.permute(1, 2, 0).contiguous(),
    "reshape": lambda x: x.transpose(1, 2).reshape(-1, 5) * 2,
    "slices": lambda x: x[1:, ::2, -7:-1] - x[:-1, 1::2, :6],
    "select": lambda x: x[2, :, 3, None] * x[0],
    "split": lambda x: [piece.neg() for piece in x.split(4, 2)],
    "diagonal": lambda x: x.diagonal(1, 1, 2).exp(),
    "unfold": lambda x: x.unfold(2, 3, 2).sum(-1),
    "flip": lambda x: x.flip(0, 2),
    "repeat": lambda x: x[0].repeat(2, 1, 3),
    "cat": lambda x: torch.cat([x, x[:, :0], x[:, 1:3].double()], 1),
    "cat_batch": lambda x: torch.cat([x, -x]).sum(2),
    "stack": lambda x: torch.stack([x, x * 2], -1),
    "pad": lambda x: F.pad(x, (2, -1, 0, 3), value=7.0),
    "triangles": lambda x: x.tril(1) + x.triu(-2),
    "made": lambda x: x * torch.arange(10, device=x.device) + torch.eye(6, 10, device=x.device),
    "filled": lambda x: (torch.ones_like(x), x.new_full((2, 3), 2.5), x.new_zeros(0)),
    "glu": lambda x: F.glu(x, 1),
}
INPUTS = {
    "dense": lambda x: x[:, :6, :10].contiguous(),
    "permuted": lambda x: x[:, :6, :10].permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "gaps": lambda x: x[:, 1:7, 3::2],
    "expanded": lambda x: x[:1, :6, 1:11].expand(4, 6, 10),
}


@pytest.mark.parametrize("layout", INPUTS)
def test_views(layout, device):
    agree_each(VIEWS, INPUTS[layout](torch.randn(4, 8, 23, device=device)))


def test_many_pieces_join(device):
    pieces = [torch.randn(3, 1 + n % 4, device=device) for n in range(70)]
    agree(lambda pieces: torch.cat(pieces, 1).relu(), pieces)


def test_long_chains_are_cut(device):
    def chain(x):
        for _ in range(400):
            x = x * 0.99 + 0.01
        return x

    def stencil(x):
        for _ in range(12):
            x = (x[1:, 1:] + x[:-1, 1:] + x[1:, :-1]) / 3
        return x

    assert 2 <= len(kernels(agree(chain, torch.randn(40, device=device)))) <= 8
    agree(stencil, torch.randn(20, 21, device=device))


def test_two_reductions_recompute_their_operand(device):
    fused = agree(lambda x: (x.exp().sum(0), x.exp().sum(1)), torch.randn(50, 60, device=device))
    assert [plan.workspace_bytes for plan in plans(fused)] == [0]


def test_outputs_alias_as_eagers_do(device):
    def outputs(x):
        y = x + 1
        return x, x[1:].T, y, y, y[0], y.clone(), x.clone()

    x = torch.randn(3, 4, device=device)
    same, view, y, y_again, row, y_copy, x_copy = agree(outputs, x)(x)
    assert same is x
    assert y_again is y
    assert view.data_ptr() == x[1:].data_ptr()
    assert row.data_ptr() == y.data_ptr() != y_copy.data_ptr()
    assert x_copy.data_ptr() != x.data_ptr()
    assert y.resize_(100).numel() == 100


def set_slices(x, y):
    x[1:, 2] = y[0, 0]
    x[0] *= 2
    x[:, ::2] += 1
    return x.sum()


def swap(x, y):
    held = x.clone()
    x.copy_(y)
    y.copy_(held)


def through_views(x, y):
    z = x + y
    row = z[1]
    z.T[2:4].mul_(3)
    z.diagonal().zero_()
    z.unsqueeze_(0)
    return row, z


def read_then_write(x, y):
    before = x.flip(0) + x.sum(0)
    torch.add(before, y, out=x)
    return before, y.clamp_(min=x.mean())


CHANGES = [
    lambda x, y: x.relu_().add_(y),
    lambda x, y: x.T.sub_(y.T.half()),
    lambda x, y: x.copy_(x.flip(1)),
    lambda x, y: x.masked_fill_(y > 0, 3).view(-1)[5:9].zero_(),
    set_slices,
    swap,
    through_views,
    read_then_write,
]


@pytest.mark.parametrize("change", CHANGES)
def test_changes_in_place(change, device):
    inputs = torch.randn(6, 7, device=device), torch.randn(6, 7, device=device)
    agree(change, *inputs)
    ours, eagers = copied(inputs), copied(inputs)
    versions = [x._version for x in ours]
    fusewright.fuse(change, strict=True)(*ours)
    change(*eagers)
    torch.testing.assert_close(ours, eagers)
    for x, before, version in zip(ours, inputs, versions, strict=True):
        assert (x._version > version) == (not torch.equal(x, before))


def test_an_elementwise_change_needs_no_copy(device):
    fused = agree(lambda x: x.mul_(2).relu_(), torch.randn(100, device=device))
    assert len(kernels(fused)) == 1
    assert plans(fused)[0].workspace_bytes == 0


def test_pytorch_may_change_a_tensor_between_kernels(device):
    def scatter(x, index):
        y = x * 2
        y[:, 1:].index_add_(0, index, x[:2, 1:])
        x.renorm_(2, 0, 1.0)
        return y + x

    x, index = torch.randn(4, 5, device=device), torch.tensor([3, 0], device=device)
    ours, eagers = x.clone(), x.clone()
    torch.testing.assert_close(fusewright.fuse(scatter)(ours, index), scatter(eagers, index))
    exactly(ours, eagers)


def test_overlapping_arguments_are_noticed_at_each_call(device):
    def shift(x, y):
        x.add_(1)
        return x * y

    fused, whole = fusewright.fuse(shift), torch.arange(12.0, device=device)
    exactly(fused(whole[:8].clone(), whole[4:].clone()), (whole[:8] + 1) * whole[4:])
    twin = whole.clone()
    with pytest.warns(fusewright.FallbackWarning, match="shares memory"):
        exactly(fused(whole[:8], whole[4:]), shift(twin[:8], twin[4:]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_positions_from_a_tensor(dtype, device):
    def model(table, rows, columns):
        return (
            F.embedding(rows, table.T) * 2,
            table[1:].index_select(1, rows[0]).sum(0),
            table.gather(1, columns),
            table.scatter(1, columns[:, :1], 7.0),
            F.one_hot(columns, 9),
        )

    with device:
        inputs = torch.randn(6, 9), torch.randint(9, (4, 3), dtype=dtype), torch.randint(9, (6, 2))
    agree(model, *inputs)


@pytest.mark.gpu
def test_small_tensors_on_the_cpu_go_by_value():
    def model(x, scale, mix):
        return (x * scale) @ mix.to(x.device), mix.to(x.device).sort().values

    x, scale, mix = torch.randn(40, 3, device="cuda"), torch.tensor(2.0), torch.randn(3, 3)
    fused = agree(model, x, scale, mix, strict=False)
    assert [step.external.fallback.op for step in plans(fused)[0].externals.values()] == [
        "aten.sort.default"
    ]
    exactly(fused(x, scale.zero_(), mix)[0], torch.zeros(40, 3))


def test_writes_that_read_each_other_share_a_kernel(device):
    def model(a, b, c):
        a.add_(b)
        b.mul_(a).sub_(c)
        c.copy_(a - b)
        return a * 1, b * 1, c * 1

    def in_place(a, b, c):
        model(a, b, c)

    inputs = [torch.randn(1001, device=device) for _ in range(3)]
    expected, fused = model(*(x.clone() for x in inputs)), fusewright.fuse(in_place, strict=True)
    fused(*inputs)
    exactly(torch.stack(inputs), torch.stack(expected))
    assert len(kernels(fused)) == 1


@pytest.mark.parametrize("device", COMPILED_OR_ON_HOPPER)
@pytest.mark.parametrize("seed", range(16))
def test_warps_take_patches_of_a_transposition(seed, device):
    draw = random.Random(seed)
    dtype = (torch.float32, torch.bfloat16, torch.float64, torch.int8)[seed % 4]
    shape = (
        draw.choice((1, 3, 70)),
        draw.choice((17, 24, 64, 100)),
        draw.choice((18, 49, 256, 1000)),
    )
    x = (9 * torch.randn(shape, device=device)).to(dtype)
    other = x.flip(1).mT.contiguous()

    def model(x, other):
        turned = (x + x[:1, :, :1]).mT
        return (other * turned if seed % 3 else turned).contiguous()

    assert any("FW_LINE " in kernel.source for kernel in kernels_on_hopper(model, x, other))
