"""Products of few rows on Hopper, with their prologues and their writes to a cache."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from products import in_kernels, randn, setting
from support import INF, NAN, hopper, plans

pytestmark = pytest.mark.for_hopper
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
in_gemvs = functools.partial(in_kernels, "fw_gemv")


def kernel_count(model, *inputs):
    return len(fusewright.explain(model, *inputs, target="sm_90").kernels)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed, device):
    if device.type == "cpu" and seed > 2:
        pytest.skip("the first seeds compile every dtype")
    pick, dtype = random.Random(seed).choice, [BF16, F16, F32][seed % 3]
    m, (n, k) = (
        pick([1, 1, 2, 3, 5, 7]),
        pick([(4099, 16), (1001, 272), (40, 2048), (9, 20_016), (9000, 576)]),
    )
    margin = pick([0, 8])

    def model(x, weight, bias, rows):
        y = F.linear(x[:, margin:], weight[:, margin:], bias)
        return F.gelu(y) * rows, y + bias.flip(0)

    x, weight, *rest = randn(device, dtype, (m, k + margin), (n, k + margin), n, (m, 1))
    in_gemvs(model, x, weight * k**-0.5, *rest)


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
    m, k = pick([(1, 272), (1, 2048), (1, 8176), (2, 576), (3, 496), (7, 512), (5, 272)])
    widths = [pick([1050, 301, 520, 3000]) for _ in range(pick([1, 1, 3]))]
    x, *rest = randn(device, pick([BF16, F16, F32]), (m, k), k, k, *((n, k) for n in widths))

    def model(x, weight, bias, *matrices):
        normed = prologue(x, weight, bias)
        return [F.linear(normed, matrix) for matrix in matrices]

    inputs = pick(DATA)(x), *rest
    [source] = in_gemvs(model, *inputs)
    assert setting(source, "COMPUTES_LEFT")
    assert kernel_count(model, *inputs) == 1


def test_a_norm_that_something_else_reads_is_stored(device):
    def model(x, weight):
        normed = F.layer_norm(x, x.shape[1:])
        return normed + F.linear(normed, weight)

    [source] = in_gemvs(model, *randn(device, BF16, (2, 256), (256, 256)))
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
    m, (n, k) = (
        pick([1, 1, 7, 20, 32, 64]),
        pick([(1001, 272), (520, 2048), (64, 8208), (9000, 576)]),
    )
    inputs = randn(device, dtype, (m, k))[0], *quantised(device, dtype, n, k)
    [source] = in_gemvs(model, *inputs)
    assert setting(source, "WEIGHT_VECTOR") == 16
    assert kernel_count(model, *inputs) == 1


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.int8, BF16), (F16, BF16), (F32, BF16), (torch.int8, F32)], ids=str
)
def test_a_norm_and_a_gate_of_converted_weights(stored, dtype, device):
    def model(x, both):
        normed = F.rms_norm(x, x.shape[1:], eps=1e-5) / 64
        gate, up = (F.linear(normed, weight.to(x.dtype)) for weight in both)
        return F.silu(gate) * up

    both = (torch.randn(2, 1000, 496, device=device) * 9).to(stored)
    inputs = *randn(device, dtype, (3, 496)), both
    [source] = in_gemvs(model, *inputs)
    assert setting(source, "IS_PAIRED")
    assert kernel_count(model, *inputs) == 1


def test_nan_and_infinity_keep_to_their_rows_and_columns(device):
    def model(x, weight):
        return F.linear(x * 2, weight.to(x.dtype))

    x, weight = *randn(device, BF16, (4, 528)), torch.randn(600, 528, device=device)
    x[1, 527], x[3, 0], weight[599, 520], weight[7, 64] = NAN, INF, NAN, -INF
    [source] = in_gemvs(model, x, weight)
    assert (setting(source, "COMPUTES_LEFT"), setting(source, "WEIGHT_VECTOR")) == (1, 4)


def rotated(x, cosines, sines):
    first, second = x.chunk(2, -1)
    return x * cosines + torch.cat([-second, first], -1) * sines


@pytest.mark.parametrize(("width", "turned"), [(64, 64), (128, 128), (96, 96), (128, 32), (16, 8)])
def test_a_rotary_embedding_is_an_epilogue(width, turned, device):
    def model(x, weight, cosines, sines):
        heads = F.linear(x, weight).unflatten(1, (-1, width))
        return torch.cat([rotated(heads[..., :turned], cosines, sines), heads[..., turned:]], -1)

    inputs = randn(device, BF16, (2, 272), (5 * width, 272), *[(2, 1, turned)] * 2)
    in_gemvs(model, *inputs)
    assert kernel_count(model, *inputs) == 1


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
    assert len(in_gemvs(layer, *inputs)) == 4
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
    [source] = in_gemvs(model, *inputs, torch.tensor([7, 1], device=device))
    assert "FW_MAY_SCATTER" not in source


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


def test_a_cache_is_written_in_the_epilogue_of_more_rows(device):
    sources = in_kernels("fw_tma_gemm", layer, *layers_inputs(device, 20, 333))
    assert "FW_MAY_SCATTER" in sources[0]


@hopper
@pytest.mark.gpu
def test_weights_are_read_after_whatever_changes_them():
    def model(x, weight):
        for _ in range(3):
            x = F.linear(x, weight).tanh()
        return F.linear(x, weight.flip(0).cumsum(0) / 64)

    x, weight = randn("cuda", BF16, (1, 4096), (4096, 4096))
    fused, negate = fusewright.fuse(model, strict=True), fusewright.fuse(torch.Tensor.neg_)
    assert check(model, fused, (x, weight.div_(64))).problem is None
    layer_alone = fusewright.fuse(F.linear, strict=True)
    results = [(layer_alone(x, negate(weight)), fused(x, negate(weight))) for _ in range(40)]
    assert torch.equal(results[0][0], -layer_alone(x, weight))
    assert all(all(map(torch.equal, pair, results[0])) for pair in results)


@hopper
@pytest.mark.gpu
def test_rows_of_a_convolution_beside_two_sizes_that_change():
    def model(images, weight, other):
        return F.conv2d(images, weight).relu(), other.flatten().cumsum(0)

    fused, [weight] = fusewright.fuse(model, strict=True), randn("cuda", BF16, (512, 512, 1, 1))
    for batch, length in ((2, 3), (3, 5), (8, 9), (63, 11), (9, 12), (2, 9), (7, 9)):
        images, other = randn("cuda", BF16, (batch, 512, 1, 1), (batch, length))
        last = images.contiguous(memory_format=torch.channels_last)
        assert check(model, fused, (last, weight, other.float())).problem is None
