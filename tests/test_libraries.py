"""Products that a vendor's library does: from C on a GPU, and through PyTorch on a CPU."""

import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright import runtime
from fusewright.checking.promise import check
from fusewright.ops import windows
from fusewright.runtime.plans import Plan, Preference
from support import FLOATS, ROOT, agree, kernels, plans

SIDES = [1, 2, 3, 8, 17, 64, 200]


@pytest.fixture(autouse=True)
def _in_the_library(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.LIBRARY)


def matrices(source, shape, device, dtype):
    """Row-major, transposed, cut from wider ones at any alignment, stepped or broadcast."""
    *count, rows, columns = shape
    wide = torch.randn(*count, 2 * rows + 3, 2 * columns + 3, device=device)
    # float64 has no wider reference, so it gets values whose sums are exact in any order.
    wide = (wide.half() if dtype == torch.float64 else wide).to(dtype)
    return source.choice(
        [
            wide[..., :rows, :columns].contiguous(),
            wide[..., :rows, :columns].mT.contiguous().mT,
            wide[..., 1 : rows + 1, 1 : columns + 1],
            wide[..., : 2 * rows : 2, : 2 * columns : 2],
            wide[..., :1, :columns].expand(shape),
            wide[..., :rows, :1].expand(shape),
        ]
    )


@pytest.mark.parametrize("seed", range(16))
def test_any_layout_dtype_and_addend(seed, device):
    source, dtype, cases = random.Random(seed), FLOATS[seed % 4], []
    for _ in range(12 if device.type == "cuda" else 2):
        count, (m, n) = source.choice([(), (), (1,), (3,)]), source.choices(SIDES, k=2)
        k = source.choice([*SIDES[1:], 3000])
        left, right, base = (
            matrices(source, (*count, *sides), device, dtype) for sides in ((m, k), (k, n), (m, n))
        )
        cases.append((left, right, source.choice([base, base.flatten(0, -2)[0], None])))

    def product(left, right, base):
        add = torch.addmm if left.dim() == 2 else torch.baddbmm
        return left @ right if base is None else add(base, left, right)

    fused = agree(lambda *cases: [product(*case) for case in cases], *cases, library=True)
    assert len(plans(fused)[0].library) == len(cases)
    assert plans(fused)[0].calls_from_c == (device.type == "cuda") or dtype.itemsize == 2
    assert not fusewright.stats(fused).fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_the_precision_is_pytorchs(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    x, weight = torch.full((256, 256), 1 + 2.0**-13, device="cuda"), torch.ones(256, 256).cuda()
    assert torch.equal(agree(F.linear, x, weight, library=True)(x, weight), F.linear(x, weight))
    agree(F.linear, torch.randn_like(x), torch.randn_like(weight), weight[0], library=True)


@pytest.mark.gpu
def test_more_matrices_than_a_grid_has_layers():
    agree(torch.bmm, *torch.randn(2, 70_001, 5, 5, device="cuda").half(), library=True)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_convolutions_by_cudnn(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", pick(["ieee", "tf32"]))
    space, groups = pick([1, 2, 2, 3]), pick([1, 1, 2])
    inputs, outputs = groups * pick([3, 16, 64]), groups * pick([5, 32])
    kind = getattr(nn, f"Conv{pick(['', '', 'Transpose'])}{space}d")
    settings = {"stride": pick([1, 2]), "dilation": pick([1, 1, 2]), "padding": pick([0, 1])}
    layouts = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d]
    placing = {
        "dtype": pick(FLOATS[:1] + FLOATS[2:]),
        "memory_format": layouts[pick([0, space - 1])],
    }
    model = nn.Sequential(kind(inputs, outputs, 3, groups=groups, **settings), nn.ReLU())
    fused = fusewright.fuse(model.to("cuda", **placing), strict=True)
    for batch in (9, 21):
        x = torch.randn(batch, inputs, *(12, 9, 7)[:space]).to("cuda", **placing)
        assert check(model, fused, [x]).problem is None
    assert all(plan.calls_from_c and not plan.externals for plan in plans(fused))


@pytest.mark.gpu
def test_pytorch_calls_cudnn_if_it_is_to_time_its_kernels(monkeypatch):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU()).cuda()
    x = torch.randn(2, 8, 9, 9, device="cuda")
    fused = agree(model, x, library=True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.testing.assert_close(fused(x), model(x))
    assert sorted(plan.calls_from_c for plan in plans(fused)) == [False, True]


class Shortcut(nn.Module):
    """cuDNN rounds its 3x3 convolutions, and its shortcut only if the channels are last."""

    def __init__(self):
        super().__init__()
        block = [layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU())]
        self.body, self.shortcut = nn.Sequential(*block), nn.Conv2d(64, 128, 1, 2, bias=False)

    def forward(self, x):
        inner = self.body[:2](x)
        return self.body[2:](inner).mean((2, 3)), self.shortcut(inner)


def test_the_library_gets_eagers_layout_in_a_network_that_has_moved_its_channels(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    monkeypatch.setattr(windows, "eager_rounds_convolution", lambda _, x, w, __: w.shape[-1] > 1)
    made = mock.Mock(wraps=runtime.plans.as_external)
    monkeypatch.setattr(runtime.plans, "as_external", made)
    report = fusewright.explain(Shortcut(), torch.empty(2, 64, 56, 56), target="sm_90")
    assert "fw_tma_gemm" in [kernel.name for kernel in report.kernels]
    [(call, _)] = [each.args for each in made.call_args_list]
    assert runtime.libraries._layout(call.operands[0]).strides[1:] == (56 * 56, 56, 1)


@pytest.mark.gpu
def test_a_shortcut_rounds_only_as_eagers_does(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.FASTER)
    model = Shortcut().cuda()
    # So that the shortcut's input is exact on all sides.
    nn.init.dirac_(model.body[0].weight)
    nn.init.zeros_(model.body[0].bias)
    agree(model, torch.rand(2, 64, 56, 56, device="cuda").half().float(), library=True)


def test_explain_lists_them_apart_from_fallbacks():
    def model(x, weight, image, filters):
        return F.linear(x, weight, weight[0]).sort().values, F.conv2d(image, filters).relu()

    inputs = torch.randn(4, 8), torch.randn(8, 8), torch.randn(1, 2, 5, 5), torch.randn(3, 2, 1, 1)
    for target in (None, "sm_90"):
        report = fusewright.explain(model, *inputs, target=target)
        assert [x.op for x in report.library] == ["aten.addmm.default", "aten.convolution.default"]
        assert [x.op for x in report.fallbacks] == ["aten.sort.default"]
        assert all(__file__ in x.line and "library" in x.reason for x in report.library)
        assert "2 library calls, 1 op left to PyTorch" in str(report)


def test_our_declarations_agree_with_nvidias_headers():
    folders = [Path("/usr/local/cuda/include")]
    folders += [each for path in sys.path for each in Path(path).glob("nvidia/*/include")]
    needed = "cuda.h", "nvrtc.h", "cublasLt.h", "cudnn.h", "crt/host_defines.h"
    if not all(any((folder / name).exists() for folder in folders) for name in needed):
        pytest.skip("needs NVIDIA's headers")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{ROOT}/src"]
    command += [f"-isystem{folder}" for folder in folders]
    subprocess.run([*command, ROOT / "tests/nvidia_headers.cpp"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("m", "k", "n"), [(3, 3, 3), (4, 4, 1), (3, 2, 70), (50, 4, 2)])
def test_a_batch_of_tiny_matrices_needs_none(m, k, n, dtype, device):
    left, right = (
        torch.randn(shape, device=device).to(dtype) for shape in [(300, k, m), (300, k, n)]
    )
    assert len(kernels(agree(lambda a, b: (a.mT @ b).relu(), left, right))) == 1
