"""Attention, as PyTorch's function and written out, against float64."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from attending import (
    CHANGES,
    attention_in,
    causal,
    operands,
    windowed,
    with_weights_rounded,
    written_out,
)
from fusewright.checking.promise import check
from support import (
    INF,
    NAN,
    agree,
    backward_plans,
    exactly,
    gradients_agree,
    hopper,
    plans,
)

pytestmark = hopper
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
sdpa = F.scaled_dot_product_attention


@pytest.fixture(
    params=[
        pytest.param(("cpu", F32), id="cpu"),
        *(pytest.param(("cuda", x), id=str(x)[6:], marks=pytest.mark.gpu) for x in (BF16, F32)),
    ]
)
def kind(request):
    return {"device": request.param[0], "dtype": request.param[1]}


def attends(model, *inputs):
    fused = agree(model, *inputs)
    assert attention_in(plans(fused))
    return fused


def setting(kernel, name):
    return int(re.search(rf"#define FW_{name} (\d+)", kernel.source)[1])


def planned(model, *inputs):
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert not report.fallbacks
    assert not report.library
    return report.kernels


def random_case(seed, kind):
    """A function, and its operands as views of what a projection would give."""
    source = random.Random(seed)
    on_gpu = kind["device"] == "cuda"
    if kind["dtype"] == BF16:
        kind = kind | {"dtype": source.choice([BF16, F16])}
    batch, key_heads = source.randint(1, 3), source.randint(1, 3)
    heads = key_heads * (source.choice([1, 1, 2, 3]) if kind["dtype"] != F32 or not on_gpu else 1)
    queries = source.choice([source.randint(12, 70), source.randint(60, 420)])
    keys = source.choice([queries, source.randint(2, 600)])
    width = source.choice([16, 24, 32, 40, 64, 64, 80, 96, 128])
    q = torch.randn(batch, queries, heads, width, **kind)
    kv = torch.randn(batch, keys, 2, key_heads, width, **kind)
    masking = source.choice(["none", "causal", "padding", "boolean", "bias"])
    chances = torch.rand(batch, 1, queries, keys, device=kind["device"])
    lengths = torch.randint(1, keys + 1, (batch, 1, 1, 1), device=kind["device"])
    masks = {
        "padding": [torch.arange(keys, device=kind["device"]) < lengths],
        "boolean": [(chances < 0.7).index_fill(3, lengths.flatten() - 1, True)],
        "bias": [torch.randn(heads, queries, keys, **kind)[None]],
    }.get(masking, [])

    def model(q, kv):
        k, v = kv.permute(2, 0, 3, 1, 4)
        given = [x.to(q.dtype) if x.is_floating_point() else x for x in masks]
        options = {"is_causal": masking == "causal", "enable_gqa": heads != key_heads}
        return sdpa(q.transpose(1, 2), k, v, *given, **options).transpose(1, 2).flatten(2)

    return model, q, kv


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_masks(seed, kind):
    attends(*random_case(seed, kind))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("seed", range(100, 106))
def test_gradients_of_random_shapes_and_masks(seed, dtype):
    fused = gradients_agree(*random_case(seed, {"device": "cuda", "dtype": dtype}))
    assert len(attention_in(backward_plans(fused))) == 2


def test_gradients_on_a_cpu_are_the_librarys():
    model, *inputs = random_case(1, {"device": "cpu", "dtype": F32})
    fused = gradients_agree(model, *inputs, strict=False)
    assert attention_in(plans(fused))
    assert not fusewright.stats(fused).fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_blocks_that_take_many_tiles_give_the_same_bits_every_time(dtype):
    def model(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    inputs = operands({"device": "cuda", "dtype": dtype}, 620, batch=5, heads=14)
    fused = gradients_agree(model, *inputs)
    with torch.enable_grad():
        inputs = [x.requires_grad_() for x in inputs]
        runs = [torch.autograd.grad(fused(*inputs).square().sum(), inputs) for _ in range(3)]
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("width", [8, 160, 256])
def test_narrow_and_wide_heads(width, kind):
    attends(lambda *x: sdpa(*x, is_causal=True), *operands(kind, 131, width=width))


def test_values_of_another_width(kind):
    q, k, _ = operands(kind, 77, 200, width=96)
    attends(written_out(lambda scores: scores), q, k, torch.randn(2, 3, 200, 40, **kind))


@pytest.mark.parametrize("name", CHANGES)
def test_functions_of_scores_and_positions(name, kind):
    attends(with_weights_rounded(CHANGES[name]), *operands(kind, 523, batch=1, width=32))


def test_a_relu_in_place_of_the_softmax(kind):
    attends(written_out(causal, F.relu), *operands(kind, 450, batch=1, width=32))


def test_a_bias_and_a_mask_from_memory(kind):
    def change(scores, bias, seen):
        return (scores + bias).masked_fill(seen[:401, :401] == 0, -INF)

    rest = torch.randn(3, 401, 401, **kind), torch.ones(512, 512, **kind).tril()
    attends(written_out(change), *operands(kind, 401), *rest)


def test_einsum_with_scaled_queries(kind):
    def model(qkv):
        q, k, v = qkv.unbind(2)
        weights = torch.einsum("bqhd,bkhd->bhqk", q * 0.17, k).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)

    [plan] = plans(attends(model, torch.randn(2, 50, 3, 4, 32, **kind)))
    assert len(plan.kernels) == 1


def test_a_result_that_is_transposed(kind):
    attends(lambda q, k, v: v.mT @ (q @ k.mT / 6).softmax(-1).mT, *operands(kind, 70, 90))


def test_weights_that_are_also_returned_are_stored(kind):
    def model(q, k, v):
        weights = (q @ k.mT / 8).softmax(-1)
        return weights @ v, weights

    assert not attention_in(plans(agree(model, *operands(kind, 40), library=True)))


def test_scores_that_are_moved_are_stored(kind):
    model = written_out(lambda scores: scores + scores.mT)
    assert not attention_in(plans(agree(model, *operands(kind, 40), library=True)))


@pytest.mark.parametrize("masked", [False, True])
def test_pytorchs_modules(masked, kind):
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True, **kind).eval()
    slow = nn.MultiheadAttention(64, 2, **kind).eval()
    padding = (torch.arange(37) >= torch.tensor([[37], [20]])).to(kind["device"])
    padding = padding if masked else None

    class Model(nn.ModuleList):
        def forward(self, x):
            x = self[0](x, src_key_padding_mask=padding).transpose(0, 1)
            return self[1](x, x, x, key_padding_mask=padding)[0]

    fused = agree(Model([layer, slow]), torch.randn(2, 37, 64, **kind), library=True)
    assert len(attention_in(plans(fused))) == 2


def test_rows_that_are_masked_whole(kind):
    q, k, v = operands(kind, 400)
    seen = torch.ones(400, 400, dtype=torch.bool, device=kind["device"]).tril(-200)
    result = attends(sdpa, q, k, v, seen)(q, k, v, seen)
    torch.testing.assert_close(result, sdpa(q, k, v, seen), rtol=0.02, atol=0.02)
    model = written_out(lambda scores, seen: scores.masked_fill(~seen, -INF))
    assert attends(model, q, k, v, seen)(q, k, v, seen)[:, :, :200].isnan().all()


def test_the_lowest_number_as_a_mask(kind):
    def change(scores, seen):
        return scores.masked_fill(~seen, torch.finfo(kind["dtype"]).min)

    seen = torch.ones(450, 450, dtype=torch.bool, device=kind["device"]).tril(-20)
    attends(written_out(change), *operands(kind, 450), seen)
    attends(written_out(change), *operands(kind, 12, 450), seen[:1])


def test_nan_and_infinity(kind):
    q, k, v = operands(kind, 150)
    q[0, 0, 3, 5], k[0, 1, 140, 2], q[0, 2, 9, 0], v[1, 0, 7, 7], v[1, 1, 0, 1] = (
        NAN,
        NAN,
        INF,
        INF,
        NAN,
    )
    attends(written_out(lambda scores: scores), q, k, v)


@pytest.mark.parametrize("spelling", ["function", "filled", "added"])
def test_nan_and_infinity_spread_from_blocks_that_are_masked(spelling, kind):
    q, k, v = operands(kind, 520, batch=1, heads=6, width=32)
    seen = torch.ones(520, 520, dtype=torch.bool, device=kind["device"]).tril(-130)
    seen[:, 0] = spelling != "function"
    bias = torch.zeros(6, 520, 520, **kind)
    k[0, 0, 519, 3], v[0, 1, 515, 4], v[0, 2, 300, 5], q[0, 3, 2, 1] = NAN, NAN, INF, NAN
    bias[4, 7, 510] = NAN
    model = {
        "function": lambda q, k, v, seen, bias: sdpa(q, k, v, torch.where(seen, 0, -INF).to(q)),
        "filled": written_out(lambda s, seen, bias: (s + bias).masked_fill(~seen, -INF)),
        "added": written_out(lambda s, seen, bias: s + bias + torch.where(seen, 0, -INF).to(s)),
    }[spelling]
    fused = fusewright.fuse(model, strict=True)
    result = fused(q, k, v, seen, bias)
    assert attention_in(plans(fused))
    expected = model(q.double(), k.double(), v.double(), seen, bias.double())
    exactly(result.isnan(), expected.isnan())
    torch.testing.assert_close(result.double(), expected, rtol=0.03, atol=0.03, equal_nan=True)


@pytest.mark.gpu
def test_nan_spreads_from_padding_and_through_the_gradient():
    inputs = operands({"device": "cuda", "dtype": BF16}, 1024, batch=4, heads=12)
    seen = torch.arange(1024, device="cuda").expand(4, 1, 1, -1) < 200
    inputs[2][0, 1, 900, 5] = NAN
    gradient = torch.randn_like(inputs[0])
    gradient[1, 2, 3, 4] = NAN

    def nans(model, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            result = model(*leaves, seen)
        return [
            x.isnan() for x in (result, *torch.autograd.grad(result, leaves, gradient.to(dtype)))
        ]

    fused = fusewright.fuse(sdpa, strict=True)
    exactly(torch.stack(nans(fused, BF16)), torch.stack(nans(sdpa, torch.float64)))
    assert all(setting(kernel, "SKIPS") for kernel in attention_in(plans(fused)))


def test_huge_scores(kind):
    q, k, v = operands(kind, 150)
    fused = fusewright.fuse(sdpa, strict=True)
    picked = (q.double() @ k.double().mT).argmax(-1, keepdim=True).expand(v.shape)
    exactly(fused(q * 2.0**20, k * 2.0**20, v), v.gather(2, picked))


def test_float32_of_a_wide_range(device):
    q, k, v = operands({"device": device}, 200)
    scales = 10.0 ** torch.linspace(-15, 15, 64, device=device)
    fused = attends(lambda q, k, v: sdpa(q, k, v) / scales, q * scales, k / scales, v * scales)
    assert len(attention_in(plans(fused))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("queries", [1, 5])
def test_few_queries_share_a_cache_and_one_reads_its_filled_part(queries, dtype):
    def model(q, k, v, places):
        seen = torch.arange(k.shape[2], device=q.device) <= places[:, None]
        return sdpa(q, k, v, seen, enable_gqa=True)

    kind = {"device": "cuda", "dtype": dtype}
    q, k, v = operands(kind, queries, 3000, batch=1, heads=8, key_heads=2)
    places = torch.arange(queries, device="cuda")
    fused = attends(model, q, k, v, places + 700)
    [kernel] = attention_in(plans(fused))
    assert setting(kernel, "SPLITS") > 1
    assert check(model, fused, (q, k, v, places + 2995)).problem is None
    expected = fused(q, k, v, places)
    k[:, :, 300:] = v[:, :, 300:] = NAN
    exactly(fused(q, k, v, places), expected if queries == 1 else torch.full_like(expected, NAN))


def test_lengths_that_change(kind):
    def model(q, k, v, seen):
        return sdpa(q, k, v, seen[:, None, None]), written_out(causal)(q, k, v)

    fused = fusewright.fuse(model, strict=True)
    for batch, length in ((2, 70), (3, 97), (5, 131), (4, 300), (2, 64)):
        seen = torch.arange(length) < torch.randint(1, length, (batch, 1))
        inputs = *operands(kind, length, batch=batch, heads=2, width=32), seen.to(kind["device"])
        assert check(model, fused, inputs).problem is None
    assert fusewright.stats(fused).captures <= 3
    assert len(attention_in(plans(fused))) == 2 * len(plans(fused))


def test_operands_that_lie_badly_are_copied(kind):
    whole = torch.randn(3, 2, 3, 65, 50, **kind)
    attends(lambda x: written_out(causal)(*x[:, :, :, 1:].mT), whole)


def test_a_mask_that_the_model_then_changes(kind):
    def model(q, k, v, bias, places):
        result = sdpa(q, k, v, bias)
        bias.index_copy_(0, places, result[0, 0, :2, :40])
        return result

    places = torch.tensor([1, 5], device=kind["device"])
    attends(model, *operands(kind, 40), torch.randn(40, 40, **kind), places)


def test_a_packed_projection_is_read_in_place_and_the_heads_are_stored_together():
    def model(qkv):
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return sdpa(q, k, v).transpose(1, 2).flatten(2)

    [kernel] = planned(model, torch.empty(4, 197, 3, 6, 64, dtype=BF16))
    assert kernel.name == "fw_attention"


def test_repeated_keys_are_read_in_place():
    def model(q, k, v):
        return sdpa(q, *(x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v)))

    [kernel] = planned(model, *operands({"dtype": BF16}, 100, heads=8, key_heads=2))
    assert setting(kernel, "SHARING") == 4


def test_memory_is_linear_in_the_length():
    fused = fusewright.fuse(written_out(windowed), strict=True)
    q, k, v = operands({}, 20_000, batch=1, heads=2, width=8)
    result = fused(q, k, v)
    [plan] = plans(fused)
    assert plan.workspace_bytes < q.nbytes
    near = written_out(windowed)(*(x[:, :, :300] for x in (q, k, v)))
    torch.testing.assert_close(result[:, :, :200], near[:, :, :200])


def test_the_library_has_other_gpus_and_odd_widths():
    inputs = operands({"dtype": BF16}, 64)
    [call] = fusewright.explain(sdpa, *inputs, target="sm_80").library
    assert "other than Hopper" in call.reason
    [call] = fusewright.explain(sdpa, *operands({}, 64, width=20), target="sm_90").library
    assert "multiple of 8" in call.reason
