"""`export`, and its plans run by C alone."""

import os
import shutil

import pytest
import torch
from torch import nn

import fusewright
from fusewright.cli.main import main
from fusewright.core import task_files
from fusewright.core.targets import TARGETS, Gpu
from running_plans import agrees, outputs_of, runner
from support import ROOT, plans

SMALLER = {"voxel_head": {"batch": 2, "depth": 3}, "contraction": {"batch": 2, "rows": 4}}


def exported(name, device, plan):
    path, sizes = ROOT / f"tasks/{name}.py", SMALLER.get(name, {})
    settings = [f"--set={size}={value}" for size, value in sizes.items()]
    assert main(["export", str(path), "-o", str(plan), "--device", device.type, *settings]) == 0
    return task_files.load(path, device, sizes)


@pytest.mark.parametrize("name", ["logsumexp", "voxel_head", "contraction"])
def test_tasks_run_with_no_compiler_and_then_at_other_batch_sizes(name, device, plan):
    task = exported(name, device, plan)
    cache = plan.with_name("cache")
    agrees(task.model, plan, *task.inputs, FUSEWRIGHT_CC="absent", FUSEWRIGHT_CACHE=str(cache))
    assert not cache.exists()
    x, *rest = task.inputs
    for batch in (1, 9):
        agrees(task.model, plan, torch.randn(batch, *x.shape[1:], device=device), *rest)


@pytest.mark.gpu
def test_half_precision_products_are_saved_with_their_tensor_maps(plan):
    model = nn.Sequential(nn.Linear(64, 264), nn.GELU(), nn.Linear(264, 40)).to("cuda", torch.half)
    inputs = [torch.randn(batch, 50, 64, device="cuda").half() for batch in (9, 60)]
    fusewright.export(model, (inputs[0],), plan)
    cache = plan.with_name("cache")
    for x in inputs:
        agrees(model, plan, x, FUSEWRIGHT_CACHE=str(cache))
    assert not cache.exists()


def test_metropolis_draws_from_its_seed(device, plan):
    task = exported("metropolis", device, plan)
    [x] = task.inputs
    (moved, accepted), same, other = (outputs_of(plan, [x], device, "--seed", s) for s in (1, 1, 2))
    assert torch.equal(moved, same[0])
    assert not torch.equal(moved, other[0])
    assert torch.equal((moved != x).any(1), accepted)
    assert (moved - x)[accepted].std().item() == pytest.approx(0.1, rel=0.03)
    assert accepted.float().mean().item() == pytest.approx(
        task.model(x)[1].float().mean().item(), abs=0.08
    )


def test_cvae(device, plan):
    task = exported("cvae", device, plan)
    for batch in (128, 77):
        inputs = [x[:batch] for x in task.inputs]
        (loss, rebuilt, kl), expected = outputs_of(plan, inputs, device), task.model(*inputs)
        torch.testing.assert_close(kl, expected[2])
        torch.testing.assert_close(rebuilt, expected[1], rtol=0.02, atol=0)
        torch.testing.assert_close(loss, rebuilt + kl)


class Products(nn.Module):
    """Transposed, broadcast, sliced and stepped operands, and sums over the batch."""

    def __init__(self):
        super().__init__()
        self.layer, self.vector = nn.Linear(20, 2100), nn.Parameter(torch.randn(10))

    def forward(self, x, stack):
        wide = self.layer(x)
        shared = stack @ stack[0].T
        return wide, x.T @ wide[:, 3:9], x[:, ::2] @ self.vector, shared.mT @ stack, x[0] @ x[-1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_products_go_to_blas(dtype, device, plan):
    model = Products().to(device, dtype)
    x, stack = (torch.randn(shape, device=device, dtype=dtype) for shape in ((6, 20), (3, 5, 7)))
    fusewright.export(model, (x, stack), plan)
    agrees(model, plan, x, stack)
    agrees(model, plan, x[:2], stack)


@pytest.mark.parametrize(
    ("layer", "space"),
    [
        (lambda: nn.Conv1d(1500, 70, 3, stride=2, padding=4, dilation=3), (9,)),
        (lambda: nn.Conv2d(1024, 130, (3, 2), stride=(1, 2), padding=(1, 0), groups=2), (5, 6)),
        (lambda: nn.Conv2d(2100, 300, 1, bias=False), (3, 5)),
        (lambda: nn.Conv3d(600, 40, 2, padding=1), (2, 1, 3)),
    ],
)
def test_wide_convolutions_go_to_blas(layer, space, device, plan):
    model = nn.Sequential(layer(), nn.Tanh()).to(device)
    x = torch.randn(3, model[0].in_channels, *space, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fusewright.export(model, x, plan)
        agrees(model, plan, x)
        agrees(model, plan, x[:1])


@pytest.mark.gpu
def test_convolutions_in_half_precision(plan):
    layers = nn.Conv2d(3, 32, 3, 2, 1), nn.Conv2d(32, 32, 5, groups=32), nn.Conv2d(32, 24, 3)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = model.to("cuda", torch.half, memory_format=torch.channels_last)
    x = torch.randn(3, 3, 30, 34, device="cuda", dtype=torch.half)
    fusewright.export(model, x, plan)
    agrees(model, plan, x)
    agrees(model, plan, x[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(dtype, device, plan):
    def model(q, k, mask):
        attend, keys = nn.functional.scaled_dot_product_attention, k.repeat(1, 2, 1, 1)
        return (
            attend(q, keys, keys.flip(2), mask).contiguous(),
            attend(q, k, -k, is_causal=True, scale=0.3, enable_gqa=True).contiguous(),
        )

    q, k = (torch.randn(3, heads, 16, 32, device=device, dtype=dtype) for heads in (4, 2))
    mask = (torch.rand(3, 1, 1, 16, device=device) < 0.5).index_fill(
        3, torch.tensor(0, device=device), True
    )
    fusewright.export(model, (q, k, mask), plan)
    agrees(model, plan, q, k, mask)
    agrees(model, plan, q[:2], k[:2], mask[:2])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5}),
        (nn.LSTM, {"proj_size": 3, "bias": False, "batch_first": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu", "batch_first": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers(kind, options, device, plan):
    model, x = kind(5, 8, **options).to(device).eval(), torch.randn(3, 4, 5, device=device)
    fusewright.export(model, x, plan)
    agrees(model, plan, x)
    if model.batch_first:
        agrees(model, plan, x[:1])
        agrees(model, plan, x[:2])


def test_another_target_compiles_the_graph(device, plan):
    model = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(24, 5)
    ).eval()
    fusewright.export(model, torch.randn(1, 2, 8), plan, targets=["sm_80", "sm_120"], batches=[9])
    agrees(model.to(device), plan, torch.randn(3, 2, 8, device=device))


def test_a_plan_of_version_1_runs(device, plan):
    shutil.copy(ROOT / "tests/saved/plan-1.fw", plan)
    weight, bias = torch.arange(24.0).view(3, 8) / 16 - 0.5, torch.tensor([1.0, 0, -1])
    for batch in (1, 5):
        x = torch.randn(batch, 8, device=device)
        agrees(lambda x: (x @ weight.to(x).T + bias.to(x)).logsumexp(1), plan, x)


@pytest.mark.gpu
def test_the_kernels_of_a_plan_of_version_1_run_with_no_compiler(plan):
    if Gpu.of(torch.device("cuda")) != TARGETS["sm_90"]:
        pytest.skip("they are for an H100")
    shutil.copy(ROOT / "tests/saved/plan-1-sm_90.fw", plan)
    net = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(24, 16), nn.Tanh(), nn.Linear(16, 5)
    ).to("cuda", torch.float64)
    for number, weight in enumerate(net.parameters()):
        values = (torch.arange(weight.numel()) ** 2 + 7 * number) % 101 / 500 - 0.1
        weight.copy_(values.view_as(weight))
    x, long, cache = torch.randn(3, 2, 8), torch.randn(3, 400_000), plan.with_name("cache")
    outputs = outputs_of(plan, [x, long], "cuda", FUSEWRIGHT_CACHE=str(cache))
    y = net(x.cuda().double())
    expected = y, long.cuda().double().softmax(1).amax(1), y @ net[-1].weight
    torch.testing.assert_close([z.double() for z in outputs], list(expected), rtol=1e-4, atol=1e-7)
    assert not cache.exists()


def test_ports_have_names_and_a_plan_knows_its_batch_sizes(plan):
    def model(image, extra, scale):
        if image.shape[0] * 4 > 3000:
            return image
        return {"a/b": image.T * scale, "same": [image, extra["mask"]]}

    fusewright.export(model, (torch.ones(3, 4), {"mask": torch.ones(2).bool()}, 2), plan)
    assert runner(plan).stdout.split("\n")[:-1] == [
        "input   image: f32 (batch, 4)",
        "input   extra.mask: bool (2,)",
        "output  a_b: f32 (4, batch)",
        "output  same.0: f32 (batch, 4)",
        "output  same.1: bool (2,)",
    ]
    x, mask = torch.randn(750, 4), torch.tensor([True, False])
    assert all(map(torch.equal, outputs_of(plan, [x, mask], "cpu"), (x.T * 2, x, mask)))
    with pytest.raises(AssertionError, match="batch sizes from 1 to 750, not 751"):
        outputs_of(plan, [torch.randn(751, 4), mask], "cpu")


class Sorting(nn.Module):
    def forward(self, x):
        return x.sort(1).values + x.kthvalue(2, 1, keepdim=True).values


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (lambda x: x.sort(1).values, r"aten\.sort.*test_saved_plans\.py"),
        (lambda x: x if x.sum() > 0 else -x, "the whole model"),
        (lambda x: (x + 1, {"cache": Sorting()}), "returns a Sorting"),
        (
            lambda x: torch.conv_transpose1d(x.double(), x.double().permute(1, 0, 2)),
            r"aten\.convolution",
        ),
        (
            nn.Sequential(Sorting(), Sorting()),
            r"(?s)aten\.sort.*\(2, 400, 5\)\. In \S*0, \S*1\n.*aten\.kthvalue",
        ),
    ],
)
def test_what_c_cannot_run_is_refused_by_name(model, said, plan):
    plan.write_text("as it was")
    with pytest.raises(fusewright.FusionError, match=said):
        fusewright.export(model, [torch.ones(2, 400, 5)], plan)
    assert (os.listdir(plan.parent), plan.read_text()) == ([plan.name], "as it was")


def test_the_draft_of_a_killed_export_is_removed_by_the_next(plan):
    names = [f".model.fw.{writer}" for writer in (f"{2**30}.partial", "1.partial", 2**30)]
    for name in names:
        plan.with_name(name).touch()
    fusewright.export(torch.neg, torch.ones(2), plan)
    assert {*os.listdir(plan.parent)} == {plan.name, *names[1:]}


def test_bad_files_are_refused(plan):
    whole = (ROOT / "tests/saved/plan-1.fw").read_bytes()
    for content, said in (
        (b"", "it is not a saved plan"),
        (whole.replace(b"\r\n", b"\n"), "it is not a saved plan"),
        (whole[:20], "cut short"),
        (whole[:-1], "cut short"),
        (whole + b"x", "too long"),
        (whole[:8] + b"\3" + whole[9:], "format version 3, and this release reads up to 2"),
        (whole[:-9] + b"x" + whole[-8:], "checksum does not match"),
    ):
        plan.write_bytes(content)
        done = runner(plan, "--device", "cpu")
        assert (done.returncode, said in done.stderr, str(plan) in done.stderr) == (1, True, True)
    plan.write_bytes(whole[:16] + (1 << 40).to_bytes(8, "little") + whole[24:])
    os.truncate(plan, 1 << 40)
    assert "over the limit of 64 GiB" in runner(plan, "--device", "cpu").stderr
    plan.unlink()


@pytest.mark.parametrize("name", ["logsumexp", "metropolis", "cvae", "voxel_head", "contraction"])
def test_200_batch_sizes_compile_at_most_five_sets_of_kernels(name, device):
    sizes = {"depth": 1, "height": 4, "width": 4} if name == "voxel_head" else {}
    sizes |= (
        {"rows": 1, "columns": 64 if device.type == "cuda" else 2} if name == "contraction" else {}
    )
    task = task_files.load(ROOT / f"tasks/{name}.py", device, sizes)
    fused, first = fusewright.fuse(task.model, rng="fast"), task.inputs[0]
    for batch in range(1, 201):
        fused(
            *(x.new_ones(batch, *x.shape[1:]) if len(x) == len(first) else x for x in task.inputs)
        )
    sets = {tuple(kernel.source for kernel in each.kernels) for each in plans(fused)}
    assert 1 <= len(sets) <= 5
