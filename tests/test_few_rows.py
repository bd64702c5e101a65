"""Products of few rows on Hopper, with their prologues and their writes to a cache."""

import random

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from support import COMPILED_OR_ON_HOPPER, INF, NAN, hopper, plans
from tma_gemms import in_tma_gemms, randn, setting

BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def _in_kernels(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)


@pytest.fixture(params=COMPILED_OR_ON_HOPPER)
def device(request):
    return torch.device(request.param)


def kernel_count(model, *inputs):
    return len(fusewright.explain(model, *inputs, target="sm_90").kernels)


def rms_norm_by_hand(x, weight, bias):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


PROLOGUES = {
    "layer norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "rms norm": lambda x, weight, bias: F.rms_norm(x, weight.shape, weight, 1e-5),
    "by hand": rms_norm_by_hand,
    "softmax": lambda x, weight, bias: (x * weight / 64).softmax(-1),
    "pointwise": lambda x, weight, bias: (x + bias).relu() / 64,
}
# Activations have outliers, and may lie far from zero.
DATA = [lambda x: x, lambda x: x + 100, lambda x: x.index_fill(1, x.new_ones(1).long(), 900)]


@pytest.mark.parametrize("seed", range(25))
def test_a_norm_is_a_prologue(seed, device):
    if device.type == "cpu" and seed >= len(PROLOGUES):
        pytest.skip("the first seeds compile every prologue")
    pick = random.Random(seed).choice
    prologue = list(PROLOGUES.values())[seed % len(PROLOGUES)]
    m, k = pick(
        [(1, 48), (1, 2048), (1, 8208), (2, 576), (3, 4096), (8, 2048), (13, 272), (32, 768)]
    )
    widths = [pick([8, 100, 520, 3000]) for _ in range(pick([1, 1, 3]))]
    x, *rest = randn(device, pick([BF16, F16]), (m, k), k, k, *((n, k) for n in widths))

    def model(x, weight, bias, *matrices):
        normed = prologue(x, weight, bias)
        return [F.linear(normed, matrix) for matrix in matrices]

    inputs = pick(DATA)(x), *rest
    [source] = in_tma_gemms(model, *inputs)
    assert setting(source, "COMPUTES_LEFT")
    assert kernel_count(model, *inputs) == 1


def test_a_norm_that_something_else_reads_is_stored(device):
    def model(x, weight):
        normed = F.layer_norm(x, x.shape[1:])
        return normed + F.linear(normed, weight)

    [source] = in_tma_gemms(model, *randn(device, BF16, (2, 256), (256, 256)))
    assert not setting(source, "COMPUTES_LEFT")


def by_groups(x, weight, scales):
    grouped = weight.unflatten(1, (-1, 16)).to(x.dtype) * scales[:, 1:, None]
    return F.linear(x, grouped.flatten(1))


# Of int8 weights, and scales with a column for each row and one for each group.
CONVERSIONS = {
    "scaled after": lambda x, weight, scales: F.linear(x, weight.to(x.dtype)) * scales[:, 0],
    "scaled before": lambda x, weight, scales: F.linear(x, weight.to(x.dtype) * scales[:, :1]),
    "with a zero": lambda x, weight, scales: F.linear(x, (weight.to(x.dtype) - 3) / 128),
    "by groups": by_groups,
}


def quantised(device, dtype, n, k):
    weight = torch.randint(-128, 128, (n, k), dtype=torch.int8, device=device)
    return weight, torch.rand(n, 1 + k // 16, dtype=dtype, device=device) / 128


@pytest.mark.parametrize("seed", range(20))
def test_int8_weights_are_read_as_int8(seed, device):
    if device.type == "cpu" and seed >= len(CONVERSIONS):
        pytest.skip("the first seeds compile every conversion")
    pick = random.Random(seed).choice
    model, dtype = list(CONVERSIONS.values())[seed % len(CONVERSIONS)], pick([BF16, F16])
    m, (n, k) = pick([1, 1, 7, 32, 64]), pick([(1001, 272), (520, 2048), (64, 8208), (9000, 576)])
    inputs = randn(device, dtype, (m, k))[0], *quantised(device, dtype, n, k)
    [source] = in_tma_gemms(model, *inputs)
    assert setting(source, "WEIGHT_BYTES") == 1
    assert kernel_count(model, *inputs) == 1


@pytest.mark.parametrize("stored", [torch.int8, torch.float16, torch.float32], ids=str)
def test_a_norm_and_a_gate_of_converted_weights(stored, device):
    def model(x, both):
        normed = F.rms_norm(x, x.shape[1:], eps=1e-5) / 64
        gate, up = (F.linear(normed, weight.to(x.dtype)) for weight in both)
        return F.silu(gate) * up

    both = (torch.randn(2, 1000, 1040, device=device) * 9).to(stored)
    inputs = *randn(device, BF16, (3, 1040)), both
    [source] = in_tma_gemms(model, *inputs)
    assert all(setting(source, name) for name in ("IS_PAIRED", "COMPUTES_LEFT", "COMPUTES_RIGHT"))
    assert kernel_count(model, *inputs) == 1


def test_nan_and_infinity_keep_to_their_rows_and_columns(device):
    def model(x, weight):
        return F.linear(x * 2, weight.to(x.dtype))

    x, weight = *randn(device, BF16, (5, 528)), torch.randn(600, 528, device=device)
    x[1, 527], x[3, 0], weight[599, 520], weight[7, 64] = NAN, INF, NAN, -INF
    [source] = in_tma_gemms(model, x, weight)
    assert setting(source, "COMPUTES_LEFT") == setting(source, "COMPUTES_RIGHT") == 1


def rotated(x, cosines, sines):
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


def layer(x, places, cosines, sines, keys, values, qkv, merge, gate, up, down):
    normed = F.rms_norm(x, x.shape[2:], eps=1e-5)
    q, k, v = (
        F.linear(normed, w).unflatten(2, (-1, 64)).transpose(1, 2)
        for w in qkv.split([256, 128, 128])
    )
    keys.index_copy_(2, places, rotated(k, cosines, sines))
    values[:, :, places] = v
    seen = torch.arange(keys.shape[2], device=x.device) <= places[:, None]
    mixed = F.scaled_dot_product_attention(
        rotated(q, cosines, sines), keys, values, seen, enable_gqa=True
    )
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), merge)
    normed = F.rms_norm(x, x.shape[2:], eps=1e-5)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def layers_inputs(device, batch, place):
    shapes = (512, 256), (256, 256), (720, 256), (720, 256), (256, 720)
    weights = [weight / 16 for weight in randn(device, BF16, *shapes)]
    x, *rest = randn(device, BF16, (batch, 1, 256), 64, 64, *[(batch, 2, 700, 64)] * 2)
    return x, torch.tensor([place], device=device), *rest, *weights


@pytest.mark.parametrize("batch", [1, 5])
def test_a_layer_of_decoding_is_five_launches(batch, device):
    inputs = layers_inputs(device, batch, 333)
    assert len(in_tma_gemms(layer, *inputs)) == 4
    kernels = fusewright.explain(layer, *inputs, target="sm_90").kernels
    # The first checks the place, once for all layers.
    assert sum(kernel.launches for kernel in kernels[1:]) == 5


def test_a_write_waits_for_what_reads_the_old_values(device):
    def model(x, weight, cache, places):
        y = F.linear(x, weight)
        before = cache.sum(0) * y
        cache.index_copy_(0, places, y)
        return before, cache * 2

    inputs = randn(device, BF16, (2, 64), (100, 64), (9, 100))
    [source] = in_tma_gemms(model, *inputs, torch.tensor([7, 1], device=device))
    assert setting(source, "PRODUCT_COUNT") == 1


@hopper
@pytest.mark.gpu
def test_steps_of_changing_batches_give_the_same_bits_when_replayed():
    fused = fusewright.fuse(layer, strict=True)
    for batch, place in ((1, 0), (2, 699), (3, 64), (7, 500), (20, 129), (32, 1)):
        inputs = layers_inputs("cuda", batch, place)
        assert check(layer, fused, inputs).problem is None
        first = fused(*inputs)
        assert all(torch.equal(fused(*inputs), first) for _ in range(20))
    assert all(len(plan.kernels) <= 8 for plan in plans(fused))
