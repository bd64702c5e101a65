"""The contraction skeleton. `make sanitize-gpu` runs these."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.checking.promise import check
from fusewright.core import task_files
from fusewright.runtime.plans import Plan, Preference
from support import COMPILED_OR_ON_HOPPER, INF, NAN, ROOT, agree, exactly, hopper, kernels, plans

EPSILON = torch.finfo(torch.float32).eps
# Operands from the workspace, the right one streamed, and what is cheapest: mostly both streamed.
WAYS = [Preference.TENSOR_CORES, Preference.STREAMING, Preference.KERNELS]


@pytest.fixture(autouse=True)
def _in_kernels(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.TENSOR_CORES)


@pytest.fixture(params=WAYS)
def _each_way(request, _in_kernels):
    Plan.preference = request.param


def multiplied(left, right):
    return fusewright.fuse(torch.matmul, strict=True)(left.cuda(), right.cuda())


def spread(shape):
    return torch.randn(shape) * (torch.rand(shape) * 12 - 6).exp()


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("data", [torch.rand, torch.randn, spread])
@pytest.mark.parametrize("inner", [2, 63, 256, 4100, 32768])
@pytest.mark.usefixtures("_each_way")
def test_the_promise_on_numbers(inner, data):
    left, right = data((150, inner)).cuda(), data((inner, 140)).cuda()
    fused = fusewright.fuse(torch.matmul, strict=True)
    for scales in ((1, 1), (1e-30, 1e20), (1e30, 1e-30), (1e-15, 1e-15), (1e12, 1e12)):
        a, b = left * scales[0], right * scales[1]
        exact = a.double() @ b.double()
        ours, eagers = (((y - exact).norm() / exact.norm()).item() for y in (fused(a, b), a @ b))
        assert ours <= max(2 * eagers, 4 * EPSILON), (scales, ours, eagers)


@hopper
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("data", [torch.rand, torch.randn])
def test_the_longest_sums(data):
    left, right = data(512, 65536, device="cuda"), data(65536, 4096, device="cuda")
    exact = left.double() @ right.double()
    ours, eagers = ((y - exact).norm() for y in (multiplied(left, right), left @ right))
    assert ours <= max(2 * eagers, 4 * EPSILON * exact.norm())


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("decades", [4, 8, 30])
@pytest.mark.usefixtures("_each_way")
def test_each_element_when_a_row_mixes_magnitudes(decades):
    left = torch.randn(200, 192) * 10 ** (decades * (torch.rand(200, 192) - 0.5))
    for right in (torch.eye(192), torch.randn(192, 192) / left[0, :, None].abs()):
        exact, bound = (
            a.double() @ b.double() for a, b in ((left, right), (left.abs(), right.abs()))
        )
        assert ((multiplied(left, right).cpu() - exact).abs() <= 8 * EPSILON * bound).all()


@hopper
@pytest.mark.gpu
@pytest.mark.usefixtures("_each_way")
def test_values_that_halves_cannot_hold():
    left, right = torch.zeros(7, 2), torch.tensor([[1, 1e-30, 0], [1, 1e30, 0]])
    left[:6, 0] = torch.tensor([INF, -INF, NAN, 0, 1e-42, 1e30])
    left.view(torch.int32)[3, 0], left[5, 1] = 0x7F800001, 1e-30
    result = multiplied(left, right).cpu()
    exactly(result[:5], left[:5] @ right)
    assert result[5, 1].item() == pytest.approx(2)
    exactly(result[6], [0, 0, 0])


WIDE = {
    "softmax": lambda x: (5 * x).softmax(-1),
    "silu": lambda x: F.silu(8 * x),
    "relu": torch.relu,
    "every exponent": lambda x: (94 * x.erf() - 9).exp() * x.roll(1).sign(),
    "wide here and there": lambda x: torch.where(x.abs() > 3.8, 1e-20, x),
    "normal": lambda x: x,
}


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.usefixtures("_each_way")
def test_wide_data_in_either_operand(is_transposed):
    fused, tiny = fusewright.fuse(torch.matmul, strict=True), torch.finfo(torch.float32).tiny
    x, y = torch.randn(300, 452, device="cuda"), torch.randn(452, 270, device="cuda")
    for one, other in itertools.product(WIDE, repeat=2):
        left, right = (
            WIDE[one](x),
            WIDE[other](y) * (1e-38 if one == other == "every exponent" else 0.01),
        )
        if is_transposed:
            left, right = left.T.contiguous().T, right.T.contiguous().T
        exact, bound = (
            a.double() @ b.double() for a, b in ((left, right), (left.abs(), right.abs()))
        )
        ours, eagers = fused(left, right) - exact, left @ right - exact
        assert (ours.abs() <= 8 * EPSILON * (bound + 64 * tiny)).all(), (one, other)
        assert ours.norm() <= max(2 * eagers.norm(), 4 * EPSILON * exact.norm()), (one, other)


@hopper
@pytest.mark.gpu
@pytest.mark.parametrize("neighbour", [0, 1, 1e30])
@pytest.mark.usefixtures("_each_way")
def test_subnormals_keep_their_bits(neighbour):
    """The first row shares their tile."""
    left, right = torch.randn(200, 300) * 1e-41, torch.randn(300, 140) * 1e5
    left[0] = neighbour
    exact, bound = left.double() @ right.double(), left.double().abs() @ right.double().abs()
    for product in (multiplied(left, right), multiplied(right.T, left.T).T):
        assert ((product.cpu() - exact).abs() <= 8 * EPSILON * bound).all()


@hopper
@pytest.mark.gpu
@pytest.mark.usefixtures("_each_way")
def test_the_ends_of_float32():
    largest = torch.finfo(torch.float32).max
    left = torch.randint(-(2**31), 2**31, (140, 130)).int().view(torch.float32).nan_to_num()
    left[0], left[1, :4] = largest, torch.tensor([-largest, 2.0**-149, 3e-45, 1.1e-38])
    exactly(multiplied(left, torch.eye(130)), left)
    exactly(multiplied(torch.eye(140), left), left)
    huge = (1 + torch.rand(140, 140)) * 1e30
    exactly(multiplied(huge, -huge), torch.full((140, 140), -INF))
    assert multiplied(huge * torch.randn(140, 140), huge).isinf().all()


FORMS = {
    "ragged": (torch.mm, (301, 77), (77, 259)),
    "transposed": (lambda a, b: a.T @ b.T, (132, 270), (130, 132)),
    "batched": (torch.bmm, (5, 70, 68), (5, 68, 130)),
    "broadcast": (lambda a, b: a.expand(3, 40, 32) @ b, (1, 40, 32), (3, 32, 48)),
    "strided": (lambda a, b: a[1:, 1::2] @ b[:, 3:], (90, 131), (65, 40)),
    "einsum": (lambda a, b: torch.einsum("bijl,lk->bijk", a, b), (2, 30, 50, 64), (64, 384)),
    "factors": (lambda a, b, c: c.baddbmm(a, b, alpha=2, beta=-3), (2, 9, 8), (2, 8, 6), (9, 1)),
    "tail": (
        lambda x, w, b, skip: ((y := F.gelu(F.linear(x, w, b))) + skip, y > 0),
        *((3, 100, 72), (200, 72), (200,), (3, 100, 200)),
    ),
}


@hopper
@pytest.mark.parametrize("form", FORMS)
def test_one_kernel_does_it(form, device):
    model, *shapes = FORMS[form]
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert report.library == []
    [kernel] = report.kernels
    assert not re.search(r"C75\d\d", kernel.notes), "ptxas serialised products or ignored a limit"
    for Plan.preference in WAYS if device.type == "cuda" else ():
        agree(model, *inputs)


ROW_REDUCTIONS = {
    "sum": lambda y: y.sigmoid().sum(1),
    "max": lambda y: y.max(1).values,
    "logsumexp": lambda y: y.logsumexp(-1),
    "mean of all": lambda y: y.square().mean(),
}


@hopper
@pytest.mark.parametrize("columns", [5, 300])
@pytest.mark.parametrize("reduction", ROW_REDUCTIONS)
def test_a_row_reduction_does_not_store_the_product(reduction, columns, device):
    def model(x, weight, bias):
        return ROW_REDUCTIONS[reduction](F.linear(x, weight, bias))

    inputs = [torch.randn(shape, device=device) for shape in ((270, 40), (columns, 40), columns)]
    inputs[2][:3] -= 30 if reduction == "mean of all" else INF
    assert (
        "#define FW_POOL " in fusewright.explain(model, *inputs, target="sm_90").kernels[0].source
    )
    if device.type == "cuda":
        agree(model, *inputs)


@hopper
@pytest.mark.gpu
@pytest.mark.usefixtures("_each_way")
def test_layers_between_other_kernels_with_new_weights_and_batches():
    model = torch.nn.Sequential(
        torch.nn.LayerNorm(96),
        torch.nn.Linear(96, 160),
        torch.nn.ReLU(),
        torch.nn.Linear(160, 24),
        torch.nn.LogSoftmax(1),
    ).cuda()
    fused = fusewright.fuse(model, strict=True)
    for batch in (65, 257, 511):
        model[1].weight.normal_(std=0.1)
        assert check(model, fused, [torch.randn(batch, 96, device="cuda")]).problem is None
    assert len(kernels(fused)) == 4


@hopper
@pytest.mark.gpu
@pytest.mark.large
def test_contraction_in_several_chunks():
    task = task_files.load(ROOT / "tasks/contraction.py", torch.device("cuda"), {})
    [plan] = plans(agree(task.model, *task.inputs))
    assert plan.workspace_bytes < 0.05 * 4 * 8 * 256 * 512 * 768


@hopper
@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("form", ["ragged", "transposed", "batched"])
def test_spare_warps_split_the_next_chunk(form):
    with torch.device("cuda"):
        left = torch.randn(3, 90_001, 301) if form != "transposed" else torch.randn(301, 270_000).T
        right = torch.randn(3, 301, 770) if form == "batched" else torch.randn(301, 770)
    kernel = kernels(agree(lambda left, right: (left @ right).amax(-1), left, right))[0]
    assert "#define FW_OVERLAPS 1" in kernel.source


def test_a_deep_product_is_not_cut_into_chunks_too_small_for_the_gpu():
    Plan.preference = Preference.FASTER
    operands = torch.empty(4096, 50304), torch.empty(50304, 768)
    [kernel] = fusewright.explain(torch.mm, *operands, target="sm_90").kernels
    assert kernel.launches == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "reason"),
    [
        ((4096, 4096), torch.float32, None, "on a CPU"),
        ((4096, 4096), torch.float32, "sm_80", "Hopper"),
        ((4096, 4096), torch.float64, "sm_90", "float64"),
        ((1, 8191), torch.float32, "sm_90", "faster"),
    ],
)
def test_the_library_keeps_the_rest_and_explain_says_why(shape, dtype, target, reason):
    Plan.preference = Preference.FASTER
    x, weight = (torch.empty(rows, shape[1], dtype=dtype) for rows in shape)
    report = fusewright.explain(lambda x, w: F.linear(x, w).relu(), x, weight, target=target)
    assert [reason in fallback.reason for fallback in report.library] == [True]
    assert [kernel.ops for kernel in report.kernels] == [["aten.relu"]]


@hopper
@pytest.mark.gpu
def test_allowing_tf32_takes_effect():
    x, fused = torch.randn(256, 256, device="cuda"), fusewright.fuse(torch.mm)
    precise = fused(x, x)
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-4 < (fused(x, x) - precise).norm() / precise.norm() < 1e-3
    finally:
        torch.set_float32_matmul_precision("highest")
    exactly(fused(x, x), precise)


@pytest.mark.parametrize("preference", [Preference.STREAMING, Preference.KERNELS])
@pytest.mark.parametrize("form", ["rows", "columns", "batched"])
def test_streamed_operands(form, preference, device):
    Plan.preference = preference
    shapes = {"batched": ((5, 197, 70), (5, 70, 131))}.get(form, ((130, 200), (200, 600)))
    left, right = (torch.randn(shape, device=device) for shape in shapes)
    right = right.mT.contiguous().mT if form == "columns" else right

    def model(left, right):
        return (left @ right).tanh()

    [kernel] = fusewright.explain(model, left, right, target="sm_90").kernels
    streamed = 1 if preference == Preference.STREAMING else 2
    assert f"#define FW_STREAMED {streamed}" in kernel.source
    assert kernel.launches == 3 - streamed
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        agree(model, left, right)


@pytest.mark.parametrize("device", COMPILED_OR_ON_HOPPER)
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (768, 768, 4096, torch.float32),
        (130, 300, 50_257, torch.float32),
        (64, 256, 50_176, torch.bfloat16),
        (136, 200, 9001, torch.float16),
    ],
)
def test_a_deep_product_is_summed_in_runs(m, n, k, dtype, device, monkeypatch):
    def model(first, left, right):
        return torch.addmm(first[:n], left.T, right).tanh()

    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    shapes = (1000,), (k, m), (k, n)
    inputs = [torch.randn(shape, device=device, dtype=dtype) / 8 for shape in shapes]
    if device == "cuda":
        agree(model, *inputs, library=True)
    report = fusewright.explain(model, *inputs, target="sm_90")
    assert any(kernel.name == "fw_reduce_sum" for kernel in report.kernels)
