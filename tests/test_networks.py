"""The row-network skeleton. `make sanitize-gpu` runs these."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.checking.promise import check
from fusewright.core import task_files
from fusewright.core.sizes import at
from fusewright.runtime.plans import Plan, Preference
from networks import NETWORKS, random_network
from support import INF, NAN, ROOT, agree, exactly, kernels, plans


@pytest.fixture(autouse=True)
def _in_networks(monkeypatch):
    monkeypatch.setattr(Plan, "preference", Preference.NETWORKS)


def multiplied(left, right, device):
    return fusewright.fuse(torch.mm, strict=True)(left.to(device), right.to(device)).cpu()


@pytest.mark.parametrize("batch", [1, 128, 1003, 40_000])
def test_the_conditional_vae_is_one_kernel(batch, device):
    Plan.preference = Preference.FASTER if batch > 1 else Preference.NETWORKS
    task = task_files.load(ROOT / "tasks/cvae.py", device, {"batch_size": batch})
    fused = fusewright.fuse(task.model, strict=True)
    assert check(task.model, fused, task.inputs).problem is None
    assert [kernel.launches for kernel in kernels(fused)] == [1]
    # Two sums for each sample, and the blocks' flags: no activation reaches memory.
    assert at(plans(fused)[0].workspace_bytes, (batch,)) <= 48 * batch + 256
    torch.manual_seed(1)
    first = fused(*task.inputs)
    torch.manual_seed(1)
    exactly(torch.stack(fused(*task.inputs)), torch.stack(first))


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_it_compiles_for_each_gpu(target):
    task = task_files.load(ROOT / "tasks/cvae.py", torch.device("cpu"), {})
    report = fusewright.explain(task.model, *task.inputs, target=target)
    assert (len(report.kernels), report.fallbacks + report.library) == (1, [])


def test_a_submodule_or_a_method_is_fused_for_sampling(device):
    model = task_files.load(ROOT / "tasks/cvae.py", device, {}).model
    codes = torch.randn(50, 42, device=device)
    assert len(kernels(agree(model.dec, codes))) == 1
    assert (
        check(model.dec, fusewright.fuse(model.dec.forward, strict=True), [codes]).problem is None
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_one_kernel_does_it(name, device):
    model, inputs = NETWORKS[name](37, device)
    assert len(kernels(agree(model, *inputs))) == 1


@pytest.mark.parametrize("seed", range(8))
def test_random_networks(seed, device):
    model, inputs = random_network(seed, device)
    agree(model, *inputs)


def test_one_plan_serves_many_batch_sizes_and_new_weights(device):
    model, _ = NETWORKS["classifier"](64, device)
    fused = fusewright.fuse(model, strict=True)
    for batch in (65, 77, 511):
        next(model.parameters()).normal_(std=0.1)
        assert check(model, fused, NETWORKS["classifier"](batch, device)[1]).problem is None
    assert len(plans(fused)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["logits", "classifier", "towers", "tokens"])
def test_batches_that_crowd_the_gpu(name):
    model, inputs = NETWORKS[name](33_001, torch.device("cuda"))
    agree(model, *inputs)


def test_a_network_too_long_for_one_kernel(device):
    layers = [layer for _ in range(24) for layer in (nn.Linear(12, 12), nn.Tanh())]
    fused = agree(nn.Sequential(*layers).to(device), torch.randn(20, 12, device=device))
    assert len(kernels(fused)) == 2


def test_a_network_too_wide_for_the_chip(device):
    def model(x, weights):
        return torch.stack([(x @ weight).tanh() for weight in weights]).logsumexp(0)

    agree(model, torch.randn(9, 4, device=device), torch.randn(7, 4, 1200, device=device))


def test_work_across_samples_goes_through_memory(device):
    model = nn.Sequential(nn.Linear(30, 50), nn.BatchNorm1d(50), nn.ReLU(), nn.Linear(50, 9))
    agree(model.to(device), torch.randn(45, 30, device=device))
    x, weight = torch.randn(24, 24, device=device), torch.randn(24, 24, device=device)
    agree(lambda x, w: ((y := x @ w).T + y.flip(0)) @ y, x, weight)


LAYOUTS = {
    "rows": torch.randn,
    "columns": lambda k, n: torch.randn(n, k).T,
    "misaligned": lambda k, n: torch.randn(n * k + 1)[1:].view(n, k).T,
    "gaps": lambda k, n: torch.randn(2 * k, 3 * n)[::2, ::3],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_in_any_layout(layout, device):
    with device:
        operands = [
            (torch.randn(k, rows).T, LAYOUTS[layout](k, n))
            for rows, k, n in ((19, 1, 1), (19, 266, 34), (70, 64, 129))
        ]
    agree(lambda pairs: [x @ weight for x, weight in pairs], operands)


@pytest.mark.parametrize(("rows", "inner"), [(150, 3), (150, 1280), (33_000, 200)])
def test_the_promise_on_numbers(rows, inner, device):
    fused, epsilon = fusewright.fuse(torch.mm, strict=True), torch.finfo(torch.float32).eps
    for data in (torch.rand, torch.randn):
        for scales in ((1, 1), (1e-36, 1e30), (1e30, 1e-36), (1e12, 1e12)):
            a, b = data(rows, inner).to(device) * scales[0], data(inner, 140).to(device) * scales[1]
            exact = a.double() @ b.double()
            ours, eagers = (
                ((y - exact).norm() / exact.norm()).item() for y in (fused(a, b), a @ b)
            )
            assert ours <= max(2 * eagers, 4 * epsilon), (scales, ours, eagers)


@pytest.mark.parametrize("copies", [1, 5000])
def test_values_that_tensor_cores_cannot_split(copies, device):
    left, right = torch.zeros(8, 2), torch.tensor([[1, 1e-30, 0], [1, 1e30, 0]])
    left[:7, 0] = torch.tensor([INF, -INF, NAN, 0, 1e-42, 3.4028e38, 1e30])
    left.view(torch.int32)[3, 0], left[6, 1] = 0x7F800001, 1e-30
    left, right = left.repeat(copies, 1), right.repeat(1, 40)
    result = multiplied(left, right, device)
    torch.testing.assert_close(result, left @ right, rtol=5e-7, atol=0, equal_nan=True)
    assert result[6, 1].item() == pytest.approx(2)
    turned = multiplied(right.T.repeat(copies // 15 + 1, 1), left[:120].T, device)[:120]
    torch.testing.assert_close(turned, result[:120].T, rtol=5e-7, atol=0, equal_nan=True)


def test_cases_after_a_layer(device):
    """The rows of the reductions' own tests, computed by stages."""

    def model(x, scale, base):
        y = x @ scale + base
        return y.logsumexp(1), y.relu(), y.max(1).values, (y / 1e-6).softmax(1), y.var(1)

    rows = [[1, 2], [-INF, -INF], [INF, 0], [INF, -INF], [NAN, 0], [1e4, 1e4], [1e4, 1e4 + 2]]
    with device:
        inputs = torch.zeros(7, 3), torch.ones(3, 2), torch.tensor(rows)
    total, _, _, shares, variance = agree(model, *inputs)(*inputs)
    exactly(total[1:5], [-INF, INF, INF, NAN])
    exactly(shares[0], [0, 1])
    exactly(variance[6], 2)


def test_losses_at_their_limits(device):
    def model(x, weight, target):
        return F.binary_cross_entropy(x @ weight, target), (x @ weight + 0.1).sum()

    with device:
        inputs = torch.zeros(10_000, 4), torch.ones(4, 100), torch.ones(10_000, 100)
    loss, total = fusewright.fuse(model, strict=True)(*inputs)
    assert (loss.item(), total.item()) == (100, pytest.approx(100_000, abs=0.1))


def test_an_index_out_of_range_is_an_error():
    model, (x, labels) = NETWORKS["classifier"](5, torch.device("cpu"))
    fused = fusewright.fuse(model, strict=True)
    for bad in (-1, 10):
        with pytest.raises(IndexError, match=r"out of (range|bounds)"):
            fused(x, labels.index_fill(0, torch.tensor(2), bad))
    assert check(model, fused, [x, labels]).problem is None


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_closing_sums():
    model, inputs = NETWORKS["classifier"](300, torch.device("cuda"))
    fused, graph = fusewright.fuse(model, strict=True), torch.cuda.CUDAGraph()
    fused(*inputs)
    with torch.cuda.graph(graph):
        loss, _ = fused(*inputs)
    for _ in range(3):
        inputs[0].normal_()
        graph.replay()
        exactly(loss, fused(*inputs)[0])


@pytest.mark.parametrize(("rows", "depth", "width"), [(37, 3, 9), (5, 8, 300), (20_000, 5, 200)])
def test_a_short_sum_has_the_error_of_plain_float32(rows, depth, width, device):
    left, right = torch.randn(rows, depth), torch.randn(depth, width)
    exact = left.double() @ right.double()
    assert (multiplied(left, right, device) - exact).norm() < 1.2 * (left @ right - exact).norm()
