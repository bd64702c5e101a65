"""Products in half precision and TF32 on Hopper. `make sanitize-gpu` runs these."""

import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.runtime.plans import Plan, Preference
from products import in_kernels, randn, setting
from support import (
    INF,
    NAN,
    Differentiated,
    agree,
    exactly,
    hopper,
    kernels,
    plans,
)

pytestmark = pytest.mark.for_hopper
BF16, F16, TF32 = torch.bfloat16, torch.float16, torch.float32
LAST = torch.channels_last
in_tma_gemms = functools.partial(in_kernels, "fw_tma_gemm")


@pytest.fixture(autouse=True)
def _in_kernels_with_tf32(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.KERNELS)
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


# Of a product, a value for each column, one for each row, and one for each element.
EPILOGUES = {
    "none": lambda y, column, row, whole: y,
    "gelu": lambda y, column, row, whole: F.gelu(y),
    "gelu by tanh": lambda y, column, row, whole: F.gelu(y, approximate="tanh"),
    "residual": lambda y, column, row, whole: whole + y * column,
    "float32 residual": lambda y, column, row, whole: whole.float() + y,
    "gate": lambda y, column, row, whole: F.silu(whole) * y,
    "two results": lambda y, column, row, whole: (y, (y * row).tanh()),
    "mask": lambda y, column, row, whole: y.masked_fill(whole > 0, -1).relu(),
    "flipped operand": lambda y, column, row, whole: y - whole.flip(-1),
    "row sum": lambda y, column, row, whole: (y.float() * whole).sum(-1),
    "logsumexp": lambda y, column, row, whole: y.float().logsumexp(-1),
}


def random_factor(pick, device, dtype, count, lines, k):
    """`lines` by K, with gaps or without, and in half precision perhaps transposed."""
    is_transposed = dtype != TF32 and pick([False, True])
    outer, inner = (k, lines) if is_transposed else (lines, k)
    margin = pick([0, 8])
    room = torch.randn(*count, outer, -(-inner // 8) * 8 + margin, device=device, dtype=dtype)
    factor = room.mul_(k**-0.25)[..., margin : margin + inner]
    return factor.mT if is_transposed else factor


@pytest.mark.parametrize("seed", range(66))
def test_random_shapes_and_epilogues(seed, device):
    if device.type == "cpu" and seed >= len(EPILOGUES):
        pytest.skip("the first seeds compile every epilogue")
    pick = random.Random(seed).choice
    dtype, count = pick([BF16, BF16, F16, TF32]), pick([(), (), (), (3,), (40,)])
    m = pick([2, 7, 64, 130, 300] if count else [1, 9, 50, 128, 197, 1000, 4100, 20_000])
    n, k = pick([8, 36, 100, 201, 256, 520, 1030, 1536]), pick([8, 50, 64, 200, 768, 2056])
    if dtype == TF32:
        # Otherwise cuBLAS does not round, and so nor may a kernel.
        m, n, k = max(m, 300), max(n, 201), max(k, 768)
    left = random_factor(pick, device, dtype, count, m, k)
    right = random_factor(pick, device, dtype, pick([count, count[:0]]), n, k).mT
    epilogue, has_bias = list(EPILOGUES.values())[seed % len(EPILOGUES)], pick([False, True])

    def model(left, right, bias, *operands):
        multiply, add = (torch.bmm, torch.baddbmm) if count else (torch.mm, torch.addmm)
        factors = left, right.expand(*count, k, n)
        return epilogue(add(bias, *factors) if has_bias else multiply(*factors), *operands)

    operands = randn(device, dtype, n, n, (*count, m, 1), (*count, m, n))
    in_tma_gemms(model, left, right, *operands)


@pytest.mark.parametrize("dtype", [BF16, TF32])
@pytest.mark.parametrize(
    ("m", "n", "k", "is_persistent", "is_split"),
    [
        (8200, 3072, 264, True, False),
        (12608, 768, 520, True, False),
        (4096, 4096, 2048, True, False),
        (128, 768, 3072, False, True),
        (48, 512, 8192, False, True),
        (128, 4096, 256, False, False),
    ],
)
def test_each_form_gives_the_same_bits_each_time(m, n, k, is_persistent, is_split, dtype, device):
    def model(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    inputs = randn(device, dtype, (m, k), (n, k), n, (m, n))
    [source] = in_tma_gemms(model, *inputs)
    assert setting(source, "IS_PERSISTENT") == is_persistent
    assert (setting(source, "SPLITS") > 1) == is_split
    if device.type == "cuda":
        fused = fusewright.fuse(model, strict=True)
        first = fused(*inputs)
        assert all(torch.equal(fused(*inputs), first) for _ in range(20))


@pytest.mark.parametrize("rows", [3, 200, 9000])
def test_products_that_share_an_input_are_one_launch(rows, device):
    def model(x, q, k, v, bias):
        return F.linear(x, q, bias) * 0.5, F.linear(x, k), F.linear(x, v, bias[:130]).relu()

    shapes = (rows, 256), (520, 256), (72, 256), (130, 256), 520
    [source] = in_tma_gemms(model, *randn(device, BF16, *shapes))
    assert setting(source, "PRODUCT_COUNT") == 3


@pytest.mark.parametrize("dtype", [BF16, TF32])
@pytest.mark.parametrize("rows", [70, 9000])
def test_a_gate_over_two_products_is_one_launch(rows, dtype, device):
    def model(x, gate, up, bias):
        gates = F.silu(F.linear(x, gate, bias))
        return gates * F.linear(x, up), gates if dtype == TF32 else None

    inputs = randn(device, dtype, (rows, 512), (1000, 512), (1000, 512), 1000)
    [source] = in_tma_gemms(model, *inputs)
    assert setting(source, "IS_PAIRED")


def by_halves(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def by_neighbours(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@pytest.mark.parametrize(
    ("turn", "length", "width"),
    [(by_halves, 20, 64), (by_halves, 3000, 128), (by_halves, 900, 96), (by_neighbours, 700, 40)],
)
def test_a_rotary_embedding_is_an_epilogue(turn, length, width, device):
    def model(x, q, k, bias, cosines, sines):
        heads = [y.unflatten(-1, (-1, width)) for y in (F.linear(x, q, bias), F.linear(x, k))]
        return [(y * cosines + turn(y) * sines).transpose(1, 2) for y in heads]

    shapes = (3, length, 128), (6 * width, 128), (2 * width, 128), 6 * width
    inputs = randn(device, BF16, *shapes, *[(length, 1, width)] * 2)
    in_tma_gemms(model, *inputs)
    assert len(fusewright.explain(model, *inputs, target="sm_90").kernels) == 1


@pytest.mark.parametrize("count", [(), (3,)])
@pytest.mark.parametrize("turns_left", [False, True])
def test_tf32_factors_that_do_not_run_along_k_are_copied(turns_left, count, device):
    left, right = randn(device, TF32, (*count, 1024, 1024), (*count, 1024, 520))
    in_tma_gemms(lambda x, y: (x @ y).relu(), left.mT if turns_left else left, right)


def test_such_a_copy_is_made_only_for_an_epilogue_that_saves_more():
    Plan.preference = Preference.FASTER

    def library_calls(model, rows):
        inputs = torch.empty(rows, 768), torch.empty(768, 3072)
        return len(fusewright.explain(model, *inputs, target="sm_90").library)

    assert library_calls(lambda x, y: F.gelu(x @ y), 8192) == 0
    assert library_calls(lambda x, y: F.gelu(x @ y), 512) == 1
    assert library_calls(torch.mm, 8192) == 1


def loss_of_head(x, weight, bias, classes):
    return F.cross_entropy(F.linear(x, weight, bias), classes, reduction="none")


@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
@pytest.mark.parametrize(("rows", "classes"), [(70, 2052), (3001, 5000)])
def test_a_cross_entropys_sums_are_taken_beside_its_logits(rows, classes, dtype, device):
    x, weight, bias = randn(device, dtype, (rows, 256), (classes, 256), (classes,))
    inputs = x, weight, bias, torch.randint(classes, (rows,), device=device)
    [source] = in_tma_gemms(loss_of_head, *inputs)
    assert setting(source, "POOLS_SOFTMAX")


@pytest.mark.gpu
@hopper
def test_a_cross_entropy_of_masked_huge_and_odd_logits():
    x, weight, bias = randn("cuda", BF16, (300, 64), (4096, 64), (4096,))
    classes = torch.randint(1000, (300,), device="cuda")
    x[3, 0], x[5, 1] = NAN, INF
    fused = fusewright.fuse(loss_of_head, strict=True)
    for odd in (
        bias,
        bias.index_fill(0, torch.arange(1000, 3000, device="cuda"), -INF),
        bias - 1e9,
    ):
        torch.testing.assert_close(
            fused(x, weight, odd, classes), loss_of_head(x, weight, odd, classes), equal_nan=True
        )
    assert setting(kernels(fused)[0].source, "POOLS_SOFTMAX")


def test_a_norms_input_is_stored_once_and_in_half_precision():
    def model(x, weight):
        return F.rms_norm(x + F.linear(x, weight), x.shape[1:])

    inputs = randn("cpu", BF16, (4096, 512), (512, 512))
    source = fusewright.explain(model, *inputs, target="sm_90").kernels[0].source
    assert re.findall(r"X\(0, out\d, (\w+),", source) == ["bf16"]


@pytest.mark.parametrize("seed", range(16))
def test_few_rows_in_exact_float32(seed, device):
    if device.type == "cpu" and seed > 1:
        pytest.skip("the first seeds show that it compiles")
    torch.set_float32_matmul_precision("highest")
    pick = random.Random(seed).choice
    m, n, k = pick([1, 5, 32, 100, 197]), pick([384, 1001, 3072]), pick([384, 1000, 4096])
    scales = pick([(1, 1), (1e-30, 1e20), (1e30, 1e-38), (1e-18, 1e-18)])
    make = pick([torch.rand, torch.randn])
    x, weight = (make(lines, k, device=device) * scales[i] for i, lines in enumerate((m, n)))
    if seed % 4 == 3:
        x[0, 9], weight[7, 0], weight[8, 300], weight[n - 1, k - 1] = INF, NAN, -INF, 3.4028234e38
    [source] = in_tma_gemms(F.linear, x, weight)
    assert setting(source, "IS_EXACT")


def test_a_product_waits_for_one_whose_result_it_reads(device):
    def model(x, first, second):
        return F.linear(x, first).flip(1) * F.linear(x, second)

    assert len(in_tma_gemms(model, *randn(device, F16, (300, 128), (384, 128), (384, 128)))) == 2


@pytest.mark.parametrize(
    ("layer", "shape", "layout"),
    [
        (nn.Conv2d(3, 96, 16, 16), (5, 3, 64, 50), torch.contiguous_format),
        (nn.Conv2d(24, 40, 2, 2), (3, 24, 9, 14), LAST),
        (nn.Conv2d(64, 100, 1), (3, 64, 7, 9), LAST),
        (nn.Conv2d(64, 32, 1, 2, bias=False), (1, 64, 7, 9), LAST),
        (nn.Conv1d(4, 16, 2, 3), (2, 4, 31), torch.contiguous_format),
        (nn.Conv3d(2, 16, (1, 2, 4), (1, 2, 4)), (2, 2, 3, 4, 9), torch.contiguous_format),
    ],
)
def test_a_convolution_whose_windows_do_not_overlap(layer, shape, layout, device):
    Plan.preference = Preference.CHANNELS_LAST
    model = nn.Sequential(layer, nn.ReLU()).to(device, BF16, memory_format=layout)
    in_tma_gemms(model, randn(device, BF16, shape)[0].contiguous(memory_format=layout))


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("rows", [256, 9000])
@pytest.mark.parametrize("dtype", [BF16, F16, TF32])
def test_nan_and_infinity_reach_just_their_rows_and_columns(rows, dtype):
    x, weight, bias = randn("cuda", dtype, (rows, 200), (520, 200), 520)
    x[1, 199], x[3, 0], weight[7, 64], bias[519] = NAN, INF, -INF, INF
    in_tma_gemms(lambda *operands: F.gelu(F.linear(*operands)), x, weight, bias)


@hopper
@pytest.mark.gpu
def test_the_bias_is_added_before_the_sum_is_rounded():
    x = torch.full((9000, 64), 40.0, device="cuda", dtype=F16)
    bias = torch.full((520,), -60_000.0, device="cuda", dtype=F16)
    fused = fusewright.fuse(F.linear, strict=True)
    exactly(fused(x, x[:520], bias), x.new_full((9000, 520), 64 * 40 * 40 - 60_000))


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_in_an_epilogue_has_float32s_accuracy(approximate):
    """The product adds nothing, so the result is the GELU of the bias."""
    bias = torch.linspace(-12, 12, 1 << 16, device="cuda")
    zeros = torch.zeros(1 << 16, 64, device="cuda")
    fused = fusewright.fuse(lambda *xs: F.gelu(F.linear(*xs), approximate=approximate), strict=True)
    exact = F.gelu(bias.double(), approximate=approximate)
    error = (fused(zeros[:128], zeros, bias)[0] - exact).abs()
    assert "gelu(" in kernels(fused)[0].source
    assert (error <= 2 * torch.finfo(TF32).eps * bias.abs()).all()


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_gelu_of_every_half_is_within_a_rounding(dtype):
    bias = torch.arange(-(2**15), 2**15, device="cuda").short().view(dtype)
    zeros = torch.zeros(len(bias), 8, device="cuda", dtype=dtype)
    ours = fusewright.fuse(lambda *xs: F.gelu(F.linear(*xs)), strict=True)(zeros[:2], zeros, bias)
    exact = F.gelu(bias.double()).to(dtype)
    torch.testing.assert_close(
        ours[0], exact, rtol=torch.finfo(dtype).eps, atol=2e-6, equal_nan=True
    )


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_tf32_is_used_only_where_eager_uses_it(seed):
    pick = random.Random(seed).choice
    n, k = pick([8, 36, 256, 520]), pick([8, 50, 64, 768])
    weight, bias = randn("cuda", TF32, (n, k + 2 * (k == 50)), n)

    def model(x, weight, bias):
        return F.linear(x, weight[:, :k], bias if seed % 2 else None).relu()

    fused = fusewright.fuse(model, strict=True)
    for m in (3000, 128, 40, 2, 1):
        assert check(model, fused, [*randn("cuda", TF32, (m, k)), weight, bias]).problem is None


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 5000])
def test_a_product_waits_for_the_kernel_that_writes_its_weights(rows):
    def model(x, weight):
        for _ in range(6):
            x = F.linear(x, weight).tanh() + x
            weight = (weight.T + x[:1] / 64).contiguous()
        return x

    x, weight = randn("cuda", BF16, (rows, 512), (512, 512))
    fused = agree(model, x, weight := weight / 32)
    first = fused(x, weight)
    assert all(torch.equal(fused(x, weight), first) for _ in range(30))


@hopper
@pytest.mark.gpu
def test_changing_sizes_and_weights():
    model = nn.Sequential(nn.Linear(64, 264), nn.GELU(), nn.Linear(264, 64)).to("cuda", BF16)
    fused, pick = fusewright.fuse(model, strict=True), random.Random(0).randint
    for _ in range(24):
        model[0].weight.data.neg_()
        inputs = randn("cuda", BF16, (pick(1, 20), pick(1, 700), 64))
        assert check(model, fused, inputs).problem is None
    assert not fusewright.stats(fused).library
    assert len(plans(fused)) < 20


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("rows", [24, 5000])
def test_float32_weights_under_autocast_with_gradients(rows):
    class Block(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cuda", BF16):
                return x + super().forward(x)

    model = Block(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)).cuda()
    fused = fusewright.fuse(model, strict=True)
    for more in (0, 3):
        inputs = randn("cuda", TF32, (rows + more, 128))
        assert check(Differentiated(model), Differentiated(fused), inputs).problem is None
    assert not fusewright.stats(fused).library


@pytest.mark.parametrize(
    ("dtype", "make", "reason"),
    [
        (BF16, lambda x: (x[:, 1:], x[1:]), "16 bytes"),
        (TF32, lambda x: (x, x), "along K"),
    ],
)
def test_what_tma_cannot_read_stays_with_the_library(dtype, make, reason):
    Plan.preference = Preference.FASTER
    inputs = make(torch.empty(1024, 1024, dtype=dtype))
    [call] = fusewright.explain(torch.mm, *inputs, target="sm_90").library
    assert reason in call.reason


def test_sines_that_layers_share_are_computed_once():
    def model(x, weight, angles):
        sines = angles.sin().to(BF16)
        for _ in range(6):
            x = (x @ weight).flip(1) * sines
        return x

    inputs = *randn("cpu", BF16, (64, 128), (128, 128)), torch.randn(128)
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert sum(any("sin" in op for op in kernel.ops) for kernel in report.kernels) == 1


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_a_gelus_slope_in_an_epilogue_has_float32s_accuracy(approximate):
    def slope(x, weight, bias, given):
        return torch.ops.aten.gelu_backward(
            F.linear(x, weight, bias), given, approximate=approximate
        )

    given = torch.linspace(-12, 12, 1 << 16, device="cuda").view(128, -1)
    given[0, :4] = torch.tensor([1e15, -1e15, float("inf"), float("nan")])
    zeros, ones = torch.zeros(512, 512, device="cuda"), torch.ones(512, device="cuda")
    inputs = zeros[:128], zeros, ones, given
    fused = fusewright.fuse(slope, strict=True)
    exact = slope(*(x.double() for x in inputs))
    torch.testing.assert_close(fused(*inputs).double(), exact, rtol=0, atol=2.5e-6, equal_nan=True)
    assert "gelu_slope(" in kernels(fused)[0].source
