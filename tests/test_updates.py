"""Updates at run-time indices: in place, in order, and at the cost of what they touch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.ops import meeting_sums
from support import FLOATS, INF, NAN, agree, exactly, gradients_agree, kernels, plans


def same_effects(model, *inputs):
    """Eager and fused return the same, and leave the same in their inputs."""
    ours, eagers = ([x.clone() for x in inputs] for _ in range(2))
    fused = fusewright.fuse(model, strict=True)
    torch.testing.assert_close((fused(*ours), ours), (model(*eagers), eagers))
    return fused


def assigned(x, index, values):
    x[:, index] = values


UPDATES = {
    "index_copy_": lambda x, i, v: x.index_copy_(1, i, v),
    "index_copy": lambda x, i, v: x.index_copy(1, i, v) * 2,
    "assignment": assigned,
    "negative indices": lambda x, i, v: assigned(x, i - 50, v),
    "two indices": lambda x, i, v: x.index_put_((i[:2] % 2, i[2:4]), v[0, :2]),
    "indices apart": lambda x, i, v: x.__setitem__((i[:1] % 2, slice(None), i[:1] % 3), v[0, 0, 0]),
    "index_fill_": lambda x, i, v: x.index_fill_(1, i, 3),
    "through a view": lambda x, i, v: x[1].T.index_copy_(1, i, v[0].T),
    "scatter_": lambda x, i, v: x.scatter_(1, i[None, :, None].expand(2, -1, 2), v),
    "index_add_": lambda x, i, v: x.index_add_(1, i % 3, v, alpha=2),
    "accumulating": lambda x, i, v: x.transpose(0, 1).index_put_((i % 2,), v.transpose(0, 1), True),
    "scatter_add": lambda x, i, v: x.scatter_add(1, (i % 3)[None, :, None].expand(2, -1, 3), v),
}


def operands(device, dtype=torch.float32):
    x, values = (torch.randint(-9, 9, (2, n, 3), device=device).to(dtype) for n in (50, 5))
    return x, torch.randperm(50, device=device)[:5], values


@pytest.mark.parametrize("name", UPDATES)
def test_each_spelling(name, device):
    dtypes = [*FLOATS, torch.int32]
    same_effects(UPDATES[name], *operands(device, dtypes[list(UPDATES).index(name) % len(dtypes)]))


class Cached(nn.Module):
    def __init__(self, capacity):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 2, capacity, 8))

    def forward(self, x, place):
        self.keys[:, :, place] = x * 2
        self.values.index_copy_(2, place, x + 1)
        return F.scaled_dot_product_attention(x, self.keys, self.values)


def test_a_token_is_written_to_a_cache_with_no_copy_of_it(device):
    ours, eagers = Cached(1000).to(device), Cached(1000).to(device)
    fused = fusewright.fuse(ours)
    for step in range(5):
        x, place = torch.randn(1, 2, 1, 8, device=device), torch.tensor([step], device=device)
        torch.testing.assert_close(fused(x, place), eagers(x, place))
    exactly(ours.keys, eagers.keys)
    [plan] = plans(fused)
    assert sum(kernel.name != "fw_attention" for kernel in kernels(fused)) == 1
    assert plan.workspace_bytes < 1000
    assert all(buffer.elements < 1000 for buffer in plan.buffers if buffer.kind != "input")


def read_before(x, i, v):
    before = x.sum(1), x[:, i] + 1
    x[:, i] += v
    return before, x.sum(1)


def old_values_used_later(x, i, v):
    old = x.clone()
    return old + x.index_copy_(1, i, v)


def moved_within(x, i, _):
    x[:, i] = x[:, :5].clone()


def twice(x, i, v):
    x.index_copy_(1, i, v)
    between = x.amax(1)
    return between, x.index_add_(1, i.flip(0), between[:, None] * v).clone()


@pytest.mark.parametrize("model", [read_before, old_values_used_later, moved_within, twice])
def test_each_reader_sees_the_values_of_its_turn(model, device):
    same_effects(model, *operands(device))


@pytest.mark.parametrize("seed", range(12))
def test_random_orders_of_reads_and_updates(seed, device):
    source = random.Random(seed)
    steps = [[source.randrange(72) for _ in range(4)] for _ in range(8)]

    def model(x, y, i, weight):
        tensors, results = [x, y], []

        def step(kind, first, second, shift):
            a, b, shift = tensors[first % len(tensors)], tensors[second % len(tensors)], shift % 9
            chosen = (i + shift) % 9
            (
                [
                    lambda: a.index_copy_(0, chosen, b[shift // 2 :][:3].clone()),
                    lambda: a.index_add_(0, chosen % 2, b[chosen]),
                    lambda: a[1:].index_fill_(1, chosen[:1] % 4, shift),
                    lambda: a[shift].mul_(0.5),
                    lambda: tensors.append(a.clone()),
                    lambda: tensors.append(a.index_copy(0, chosen, b[:3] + 1)),
                    lambda: results.append(a.sum(0) * b[0]),
                    lambda: results.append((a @ weight).relu() @ weight),
                ][kind % 8]
            )()

        for choices in steps:
            step(*choices)
        return results, tensors[2:][-1:]

    x, y = torch.randn(2, 9, 4, device=device)
    same_effects(
        model, x, y, torch.randperm(9, device=device)[:3], torch.randn(4, 4, device=device)
    )


@pytest.mark.parametrize("seed", range(6))
def test_slices_that_a_product_reads_are_assigned_in_place(seed, device):
    source = random.Random(seed)
    starts, reads_old = [source.randrange(48) for _ in range(source.randint(1, 3))], seed % 2

    def model(x, _, values):
        totals = [x.sum(1)] * reads_old
        for number, start in enumerate(starts):
            x[number % 2 :, start : start + 2] = values[number % 2 :, number : number + 2]
            totals.append(values @ x[:, : start + 2].mT)
        return totals

    assert any(
        "FW_MAY_SCATTER" in x.source for x in kernels(same_effects(model, *operands(device)))
    )


@pytest.mark.filterwarnings("ignore:.*depend on a tensor's values")
@pytest.mark.usefixtures("_with_gradients")
def test_the_gradient_of_a_filling_value_counts_each_place_once(device):
    """PyTorch's formula takes the distinct indices, so their values decide a shape."""

    def model(x, index, value):
        return x.index_fill(0, index, value) * x

    fused, x = fusewright.fuse(model), torch.randn(6, 3, device=device)
    for places in ([0, 2, 5], [4, 4, 1]):
        index, value = torch.tensor(places, device=device), x.new_ones((), requires_grad=True)
        ours, eagers = (
            torch.autograd.grad(f(x, index, value).sum(), value) for f in (fused, model)
        )
        torch.testing.assert_close(ours, eagers)


@pytest.mark.parametrize("by_slice", [False, True])
@pytest.mark.parametrize("fails", [lambda t, i: t[i], lambda t, i: t.long() // (i - 9)])
def test_an_earlier_error_leaves_a_cache_as_it_was(fails, by_slice):
    def model(first, cache, table, index, values):
        places = torch.arange(3, 5)
        first[:, places] = values
        found = fails(table, index)
        cache[:, slice(3, 5) if by_slice else places] = values
        return values @ cache[:, :5].mT, found * 2

    fused, cache = fusewright.fuse(model, strict=True), torch.zeros(2, 50, 8)
    with pytest.raises((IndexError, RuntimeError)):
        fused(cache.clone(), cache, torch.ones(4), torch.tensor([9]), torch.ones(2, 2, 8))
    assert not cache.any()


def test_a_bad_index_raises_and_overwrites_nothing_else():
    x, index = torch.zeros(4, 3), torch.tensor([9])
    with pytest.raises(IndexError):
        fusewright.fuse(torch.Tensor.index_copy_, strict=True)(x, 0, index, torch.ones(1, 3))
    assert not x.any()


@pytest.fixture(params=["own way", "fixed point"])
def summing_device(request, device, monkeypatch):
    """A CPU sums in fixed point only for a saved plan."""
    if request.param == "fixed point":
        if device.type == "cuda":
            pytest.skip("that is a GPU's own way")
        monkeypatch.setattr(meeting_sums, "adds_floats", lambda call: False)
    return device


# Of a base [rows, 6], 3,000 rows' numbers and as many rows of terms.
SUMS = {
    "index_add": lambda x, i, v: x.index_add(0, i, v),
    "along the last axis": lambda x, i, v: x.T.clone().index_add_(1, i, v.T, alpha=3),
    "two indices": lambda x, i, v: x.index_put(
        (i.view(30, -1), i.view(30, -1) % 6), v[:100, 0], True
    ),
    "scatter_add": lambda x, i, v: x.scatter_add(
        0, i[:, None] * torch.arange(6, device=i.device) % 7, v
    ),
}


@pytest.mark.parametrize("rows", [7, 9000])
@pytest.mark.parametrize("name", SUMS)
def test_many_terms_give_the_same_bits_every_time(name, rows, summing_device):
    with summing_device:
        index = (torch.rand(3000) ** 4 * rows).long()
        inputs = torch.randn(rows, 6), index, torch.randn(3000, 6) * 10 ** torch.randn(3000, 1)
    fused = agree(SUMS[name], *inputs)
    assert all(torch.equal(fused(*inputs), fused(*inputs)) for _ in range(10))


@pytest.mark.parametrize("rows", [3, 9000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
def test_many_terms_are_added_in_place_at_any_count(dtype, rows, summing_device):
    fused = fusewright.fuse(lambda i, v, x: x[:, 1:].index_add_(0, i, v), strict=True)
    for count in (2000, 2777):
        with summing_device:
            x, terms = torch.randint(-2, 3, (rows, 4)), torch.randint(-1, 2, (count, 3))
            index, ours = torch.randint(3, (count,)), x.to(dtype)
        fused(index, terms.to(dtype), ours)
        x[:, 1:].index_add_(0, index, terms)
        exactly(ours, x.to(dtype))


def test_many_terms_keep_their_range(summing_device):
    meeting = [[INF, 1], [-INF, -INF], [INF, -INF], [NAN, INF], [3e38, 3e38], [3e38, -3e38]]
    meeting += [[1e-44, 3e-44], [1e-30, 1e-36], [1e20, 1e-20], [0, 0]]
    with summing_device:
        terms, base = F.pad(torch.tensor(meeting), (0, 300)), torch.zeros(len(meeting) + 1)
        index = torch.arange(len(meeting)).repeat_interleave(terms.shape[1])
    sums = fusewright.fuse(torch.index_add, strict=True)(base, 0, index, terms.flatten())
    exactly(sums, F.pad(terms.sum(1), (0, 1)))


def test_the_gradient_of_a_large_table(device):
    model = nn.Embedding(30_000, 16, padding_idx=1).to(device)
    gradients_agree(model, torch.randint(4, (1, 20), device=device))
    gradients_agree(model, torch.randint(900, (9, 200), device=device))
    gradients_agree(
        lambda x: x[torch.arange(6, device=x.device) % 4], torch.randn(1, 5, device=device).T
    )
