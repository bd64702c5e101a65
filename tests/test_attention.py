"""Attention, as PyTorch's function and written out, against float64."""

import copy
import itertools
import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright.capture.scores import Scores
from fusewright.checking.promise import check
from fusewright.core.sizes import example
from support import (
    INF,
    NAN,
    Differentiated,
    agree,
    backward_plans,
    captures,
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


def operands(kind, queries, keys=None, *, batch=2, heads=3, key_heads=None, width=64):
    keys_shape = batch, key_heads or heads, keys or queries, width
    shapes = (batch, heads, queries, width), keys_shape, keys_shape
    return [torch.randn(shape, **kind) for shape in shapes]


def attention_in(some_plans):
    kernels = (kernel for plan in some_plans for kernel in plan.kernels)
    return [kernel for kernel in kernels if re.search(r"attention\.(h|cuh)", kernel.source)]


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


def positions(scores):
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None], columns


def written_out(change, weigh=lambda logits: logits.softmax(-1)):
    def model(q, k, v, *rest):
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        return weigh(change(scores, *rest)) @ v

    return model


def causal(scores):
    rows, columns = positions(scores)
    return scores.masked_fill(columns > rows, -INF)


def windowed(scores, reach=70):
    rows, columns = positions(scores)
    return scores.masked_fill((rows - columns).abs() > reach, -INF)


def alibi(scores):
    rows, columns = positions(scores)
    slopes = 0.5 ** torch.arange(1, scores.shape[1] + 1, device=scores.device)
    return causal(scores + (slopes[:, None, None] * (columns - rows)).to(scores.dtype))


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


CHANGES = {
    "causal": causal,
    "window": windowed,
    "alibi": alibi,
    "soft cap": lambda scores: 3 * torch.tanh(scores / 3),
    "in float32": lambda scores: causal(scores.float()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_functions_of_scores_and_positions(name, kind):
    attends(with_weights_rounded(CHANGES[name]), *operands(kind, 523, batch=1, width=32))


def with_weights_rounded(change):
    def model(q, k, v, *rest):
        return written_out(change, lambda logits: logits.softmax(-1).to(v.dtype))(q, k, v, *rest)

    return model


def by_einsum(q, k, v):
    weights = torch.einsum("bhqd,bhkd->bhqk", q * 0.17, k).softmax(-1)
    return torch.einsum("bhqk,bhkd->bqhd", weights, v).flatten(2)


def in_place(q, k, v):
    scores = q @ k.mT
    scores /= torch.tensor(32.0).sqrt()
    rows, columns = positions(scores)
    return scores.masked_fill_(columns > rows, -INF).softmax(-1) @ v


def with_rows_masked_whole(scores):
    rows, columns = positions(scores)
    return scores.masked_fill(columns > rows - 9, -6e4 if scores.dtype == F16 else -1e9)


def with_shared_keys(q, k, v):
    return written_out(causal)(q, k[:, :1], v[:, :1])


DIFFERENTIATED = {
    **{name: with_weights_rounded(change) for name, change in CHANGES.items()},
    "relu": written_out(causal, F.relu),
    "sigmoid": written_out(lambda scores: scores - 3, torch.sigmoid),
    "einsum": by_einsum,
    "in place": in_place,
    "rows masked whole": written_out(with_rows_masked_whole),
    "saturated": written_out(lambda scores: scores * 200),
    "shared keys": with_shared_keys,
    "frozen values": lambda q, k, v: written_out(causal)(q, k, v.detach()),
    "frozen keys": lambda q, k, v: written_out(causal)(q, k.detach(), v),
}


def has_hooked_slopes(kernels):
    return any("#define FW_HOOKS_SLOPES 1" in kernel.source for kernel in kernels)


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_no_scores_are_stored_for_the_gradient_of_what_is_written_out(name):
    inputs = [x.requires_grad_() for x in operands({"dtype": BF16}, 300, 261, width=32)]
    report = fusewright.explain(DIFFERENTIATED[name], *inputs, target="sm_90", backward=True)
    assert attention_in([report])
    assert has_hooked_slopes(report.backward.kernels)
    for part in (report, report.backward):
        assert not part.fallbacks + part.library
        assert not any("gemm" in kernel.name for kernel in part.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_gradients_of_what_is_written_out(name, dtype):
    source = random.Random(f"{name}{dtype}")
    kind = {"device": "cuda", "dtype": source.choice([BF16, F16]) if dtype == BF16 else dtype}
    queries, width = source.randint(70, 600), source.choice([24, 32, 64, 128])
    keys = queries if name == "window" else source.randint(70, 600)
    fused = gradients_agree(DIFFERENTIATED[name], *operands(kind, queries, keys, width=width))
    assert has_hooked_slopes(attention_in(backward_plans(fused)))


@pytest.fixture
def remakes_scores(device, monkeypatch):
    """A CPU has no kernel for the gradient, but it can follow the same recipes."""
    if device.type == "cpu":
        monkeypatch.setattr(Scores, "for_device", lambda memory, _: Scores(memory))


@pytest.mark.usefixtures("remakes_scores")
@pytest.mark.parametrize("name", ["soft cap", "in place", "frozen keys", "alibi"])
def test_scores_that_are_made_again_at_lengths_that_change(name, device):
    model = DIFFERENTIATED[name]
    fused = fusewright.fuse(model, strict=True)
    for length in (70, 97, 131):
        inputs = operands({"device": device}, length, width=16)
        assert check(Differentiated(model), Differentiated(fused), inputs).problem is None
    for item in captures(fused):
        [passes] = item.backwards.passes
        sizes = [example(blank.layout.elements) for blank in passes.segment.saved_blanks]
        assert max(sizes) < 2 * 3 * 70 * 70


@pytest.mark.usefixtures("remakes_scores")
@torch.enable_grad()
def test_a_bias_may_change_before_the_backward_pass_and_the_second_derivative(device):
    model = written_out(lambda scores, bias: scores + bias)
    inputs = [x.requires_grad_() for x in operands({"device": device}, 80, width=16)]
    start = torch.randn(80, 80, device=device)

    def derivatives(attend, *inputs):
        bias = start.to(inputs[0].dtype, copy=True)
        loss = attend(*inputs, bias).square().sum()
        bias.zero_()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), inputs)

    ours = derivatives(fusewright.fuse(model, strict=True), *inputs)
    exact = derivatives(model, *(x.double() for x in inputs))
    for own, expected in zip(ours, exact, strict=True):
        assert (own - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.usefixtures("remakes_scores")
@pytest.mark.parametrize(
    "name", ["returned", "penalised", "learnt bias", "changed bias", "turned bias"]
)
def test_gradients_where_the_scores_have_other_uses(name, device):
    def model(q, k, v, bias):
        offset = bias if name == "learnt bias" else bias.detach().clone()
        scores = q @ k.mT / 4 + offset
        if name == "changed bias":
            scores = scores + offset.mul_(2)
        if name == "turned bias":
            offset.t_()
        weights = causal(scores).softmax(-1)
        extra = {
            "returned": weights,
            "penalised": scores.square().mean(),
            "turned bias": v.mT @ offset,
        }
        return weights @ v, extra.get(name)

    inputs = *operands({"device": device}, 90, width=16), torch.randn(90, 90, device=device)
    assert not fusewright.stats(gradients_agree(model, *inputs, strict=False)).fallbacks


@pytest.mark.usefixtures("remakes_scores")
@pytest.mark.parametrize("second_output", [False, True])
@pytest.mark.parametrize(("start", "end"), list(itertools.combinations(range(5), 2)))
def test_a_checkpoint_round_any_part_of_what_is_written_out(start, end, second_output, device):
    def model(q, k, v):
        steps = [lambda x: x @ k.mT, lambda x: x.tanh(), lambda x: x.softmax(-1), lambda x: x @ v]

        def run(x, first, last):
            for step in steps[first:last]:
                x = step(x)
            return x

        given = q / 4
        inside = checkpoint(run, run(given, 0, start), start, end, use_reentrant=False)
        return run(inside, end, len(steps)), given if second_output else None

    gradients_agree(model, *operands({"device": device}, 70, width=16), strict=False)


NOTED = []


@torch.library.custom_op("attention_tests::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    NOTED.append(x.shape)


note.register_fake(lambda x: None)


@pytest.mark.usefixtures("remakes_scores")
@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
@torch.enable_grad()
def test_an_effect_on_the_scores_is_not_repeated_by_the_backward_pass(device):
    def noted(scores):
        note(scores.detach())
        return scores

    NOTED.clear()
    inputs = [x.requires_grad_() for x in operands({"device": device}, 70, width=16)]
    fusewright.fuse(written_out(noted))(*inputs).sum().backward()
    assert len(NOTED) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_a_training_step_of_what_is_written_out(autocast):
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", BF16, enabled=autocast):
                q, k, v = super().forward(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
                return written_out(causal)(q, k, v).float().square().mean()

    model, x = Model(64, 192, device="cuda"), torch.randn(4, 450, 64, device="cuda")
    with torch.enable_grad():
        exact = copy.deepcopy(model).double()
        exact(x.double()).backward()
        before = model.weight.detach().clone()
        step = fusewright.train_step(model, torch.optim.SGD(model.parameters(), 1e3), strict=True)
        step(x)
    error = (before - model.weight) / 1e3 - exact.weight.grad
    assert error.norm() < (2e-2 if autocast else 2e-6) * exact.weight.grad.norm()
    assert has_hooked_slopes(attention_in(plans(step._whole)))


@pytest.mark.gpu
def test_nan_in_the_gradient_of_what_is_written_out():
    inputs = operands({"device": "cuda", "dtype": BF16}, 520, batch=1, heads=5, width=32)
    inputs[0][0, 0, 200, 1], inputs[1][0, 1, 519, 3], inputs[2][0, 2, 515, 4] = NAN, NAN, NAN
    seen = torch.ones(5, 520, 520, dtype=torch.bool, device="cuda").tril()
    seen[3, 7] = False
    model = written_out(lambda scores: scores.masked_fill(~seen, -INF))

    def nans(attend, dtype):
        gradients = Differentiated(attend)(*(x.to(dtype) for x in inputs))[1]
        return torch.stack(gradients).isnan()

    exactly(nans(fusewright.fuse(model, strict=True), BF16), nans(model, torch.float64))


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
