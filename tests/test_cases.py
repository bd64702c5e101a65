"""Inputs that have broken fusing compilers, each with its right value."""

import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright
from fusewright.core import task_files
from support import INF, NAN, ROOT, agree, exactly


def run(function, *inputs, strict=True):
    return fusewright.fuse(function, strict=strict)(*inputs)


def test_logsumexp_of_special_rows(device):
    rows = [(1, 2), (-INF, -INF), (INF, 0), (INF, -INF), (NAN, 0), (1e4, 1e4)]
    actual = run(lambda x: x.logsumexp(1), torch.tensor(rows, device=device))
    expected = torch.tensor([2.3132617, -INF, INF, INF, NAN, 10000.693], device=device)
    torch.testing.assert_close(actual, expected, rtol=2e-7, atol=0, equal_nan=True)


def test_logsumexp_of_nothing(device):
    exactly(run(lambda x: x.logsumexp(1), torch.empty(3, 0, device=device)), [-INF] * 3)


@pytest.mark.parametrize("width", [3, 33, 5001])
def test_softmax_of_narrow_and_of_scaled_rows(width, device):
    x = torch.randn(9, width, device=device)
    for shares in run(lambda x: (x.softmax(1), (x / 1e-6).softmax(1)), x):
        torch.testing.assert_close(shares.sum(1), torch.ones(9, device=device))


@pytest.mark.parametrize("shape", [(1_000_000,), (1_000_000, 4), (1_000_000, 1)])
def test_sum_of_a_million_tenths(shape, device):
    total = run(lambda x: x.sum(0), torch.full(shape, 0.1, device=device))
    assert (total - 100_000).abs().max() <= 0.1


def test_variance_far_from_zero(device):
    exactly(run(torch.var, torch.tensor([1e4, 1e4 + 1, 1e4 + 2], device=device)), 1)


def test_nan_passes_through_extremes(device):
    x = torch.tensor([1, NAN, -1, 2], device=device)
    outputs = run(lambda x: (x.relu()[1], x.max(), x.clamp(0, 1)[1], x.maximum(x.flip(0))[2]), x)
    assert all(output.isnan() for output in outputs)
    assert run(lambda x: F.max_pool1d(x[None] * 2, 2), x)[0, 0].isnan()


def test_uint8_wraps_before_a_cast(device):
    x = torch.tensor([128], dtype=torch.uint8, device=device)
    exactly(run(lambda x: (x * 2).to(torch.int16), x), [0])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_division_of_negatives(dtype, device):
    x = torch.tensor(-7, dtype=dtype, device=device)
    exactly(run(lambda x: torch.stack([x // 2, x % 2, x.fmod(2)]), x), [-4, 1, -1])


def test_rounding_goes_to_even(device):
    exactly(run(torch.round, torch.tensor([0.5, 1.5, 2.5], device=device)), [0, 2, 2])


def test_integer_division_by_zero_raises_on_a_cpu():
    fused, x = fusewright.fuse(torch.floor_divide, strict=True), torch.tensor([-(2**63), 7])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(x, torch.tensor([1, 0]))
    exactly(fused(x, torch.tensor([-1, 2])), [-(2**63), 3])


@pytest.mark.large
@pytest.mark.slow
def test_more_than_two_to_the_31_elements(device):
    x = torch.arange(251, dtype=torch.uint8, device=device).repeat(13_150_000)
    assert x.numel() > 3.3e9
    actual = run(lambda x: x * 3 + 1, x)
    for ours, piece in zip(actual.split(2**22), x.split(2**22), strict=True):
        assert torch.equal(ours, piece * 3 + 1)
    x[-5] = 255
    exactly(run(torch.argmax, x), x.numel() - 5)


@pytest.mark.large
def test_a_fused_offset_past_two_to_the_31(device):
    x = torch.randint(100, (50_000,), dtype=torch.uint8, device=device)
    actual = run(lambda x: (x[:, None] + x).view(-1)[-70_000:] * 2, x)
    exactly(actual, (x[-2:, None] + x).view(-1)[-70_000:] * 2)


def test_a_misaligned_view_after_a_fresh_vector(device):
    fused, x = (
        fusewright.fuse(lambda x: x * 2 + x.sum(), strict=True),
        torch.ones(4097, device=device),
    )
    for vector in (x[:4096].clone(), x[1:]):
        exactly(fused(vector), [4098] * 4096)


def test_products_of_expanded_and_empty_matrices(device):
    def product(a, b):
        return run(lambda a, b: (a @ b) * 1, a.to(device), b.to(device), strict=False)

    ones = torch.ones(1, 32, 32, device=device).expand(32, 32, 32)
    exactly(product(ones, torch.ones(32, 32, 32)), torch.full((32, 32, 32), 32.0))
    assert product(torch.ones(3, 0, 0), torch.ones(0, 0)).shape == (3, 0, 0)
    exactly(product(torch.ones(3, 0), torch.ones(0, 2)), torch.zeros(3, 2))
    exactly(product(torch.tensor([[INF]]), torch.ones(1, 1)), [[INF]])
    signalling = torch.tensor([[0x7F800001]], dtype=torch.int32).view(torch.float32)
    assert product(signalling, torch.ones(1, 1)).isnan()
    mixed = product(torch.tensor([[1e30, 1e-30]]), torch.tensor([[1e-30], [1e30]]))
    assert mixed.item() == pytest.approx(2)


def test_an_input_overwritten_with_its_own_transpose(device):
    x = torch.randn(80_000, 5, 5, device=device)
    expected = x.transpose(1, 2).clone()
    run(lambda x: x.copy_(x.transpose(1, 2).clone()), x)
    exactly(x, expected)


def test_one_tensor_as_two_arguments(device):
    fused = fusewright.fuse(lambda a, b: a.add_(1) * b, strict=True)
    x, y, z = (torch.full((4,), 2.0, device=device) for _ in range(3))
    exactly(fused(x, y), [6] * 4)
    exactly(fused(z, z), [9] * 4)
    exactly(fused(y, x), [9] * 4)


def test_a_kept_result_is_unchanged(device):
    fused = fusewright.fuse(lambda x: x - x.sum(0) - x.sum(1), strict=True)
    kept = fused(torch.ones(4, 4, device=device))
    fused(torch.zeros(4, 4, device=device))
    exactly(kept, [[-7] * 4] * 4)


def test_pooling_and_convolution_geometry_is_eagers(device):
    pool = nn.Sequential(nn.MaxPool3d(3, 3, 1, ceil_mode=True), nn.ReLU())
    x = torch.randn(1, 2, 3, 6, 5, device=device)
    assert agree(pool, x)(x).shape == (1, 2, 2, 3, 2)
    upsample = nn.ConvTranspose2d(1, 1, 2, padding=1).to(device)
    image = torch.ones(1, 1, 1, 1, device=device)
    try:
        expected = upsample(image)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="too small"):
            run(upsample, image, strict=False)
    else:
        exactly(run(upsample, image, strict=False), expected)


def test_voxel_head_with_a_zero_offset(device):
    task = task_files.load(ROOT / "tasks/voxel_head.py", device, {"batch": 2, "depth": 3})
    task.model.offset.zero_()
    agree(task.model, *task.inputs, strict=False)


@pytest.mark.parametrize(
    ("largest", "expected"),
    [(lambda x: x.max(0).values, [1, 0, 0]), (lambda x: x.amax(0), [0.5, 0.5, 0])],
)
def test_gradients_of_ties_are_eagers(largest, expected, device):
    x = torch.tensor([3.0, 3.0, 1.0], device=device, requires_grad=True)
    with torch.enable_grad():
        run(largest, x).backward()
    exactly(x.grad, expected)


def test_binary_cross_entropy_is_clamped(device):
    zero, one = torch.zeros(1, device=device), torch.ones(1, device=device)
    exactly(run(F.binary_cross_entropy, zero, one), 100)


class _Softmaxes(torch.utils.data.Dataset):
    def __init__(self):
        self.fused = fusewright.fuse(lambda x: x.softmax(1), strict=True)
        self.x = torch.randn(512, 2048)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        # The second shape is compiled in the worker.
        return self.fused(self.x[:, : 2048 - index])[0, :100]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_finishes():
    data = _Softmaxes()
    in_parent = data[0]
    loader = torch.utils.data.DataLoader(
        data, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    first, second = loader
    exactly(first[0], in_parent)
    torch.testing.assert_close(second[0], data.x[0, :-1].softmax(0)[:100])
    child = multiprocessing.get_context("fork").Process(target=data.fused, args=(data.x,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
