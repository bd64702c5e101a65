"""Eager's rules for scalars, ranges, `out=`, strides and errors, each with its right value."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from support import INF, NAN, agree, agree_each, exactly, gradients_agree, output_of, start_python

HALVES = [torch.float16, torch.bfloat16]


def run(function, *inputs):
    return fusewright.fuse(function, strict=True)(*inputs)


def gradient(function, x):
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        y = function(x)
        return torch.autograd.grad(y, x, torch.ones_like(y))[0]


def error_of(function, *inputs):
    try:
        function(*(x.clone() for x in inputs))
    except Exception as error:
        return type(error)
    return None


def test_a_reduction_and_its_cast_are_both_stored(device):
    def both(x):
        y = x.any(0)
        return y, y.float()

    truth, number = run(both, torch.ones(3, 2, 2, device=device).transpose(1, 2))
    exactly(truth, [[True] * 2] * 2)
    exactly(number, [[1] * 2] * 2)


@pytest.mark.parametrize("length", [4, 8, 16])
def test_a_short_reduction_of_comparisons_takes_true_as_one(length, device):
    def counts(x):
        narrow = x.to(torch.uint8)
        return narrow.any(1).long(), narrow.all(1).long(), (x > 0).sum(1)

    truths = run(counts, torch.full((1, length), 7, device=device))
    exactly(torch.cat(truths), [1, 1, length])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_integers_meet_scalars_outside_their_range(dtype, device):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.min, 4, 120, limits.max], dtype=dtype, device=device)
    for scalar in (limits.max + 1, limits.min - 1, 2**40):
        for function in (
            lambda x, s=scalar: x.clamp(min(s, 0), max(s, 100)),
            lambda x, s=scalar: (x + s, x * s, x > s, x == s),
            lambda x, s=scalar: x.clone().fill_(s),
            lambda x, s=scalar: x.masked_fill(x > 5, s),
        ):
            if error := error_of(function, x):
                assert error_of(fusewright.fuse(function), x) is error
            else:
                torch.testing.assert_close(run(function, x), function(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scalars_are_rounded_to_half_where_eager_rounds_them(dtype, device):
    def steps(x):
        return (x + 0.7).relu(), 0.7 - x, x * 0.7, x.clamp(max=0.7), x >= 0.7, x.remainder(0.7)

    x = torch.tensor([-0.7, 0.7, 1.4, 3.3] * 16, dtype=dtype, device=device)
    torch.testing.assert_close(run(steps, x), steps(x), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e20, 1e-25])
def test_moments_have_eagers_range(scale, device):
    x = torch.randn(5, 40, device=device) * scale
    for function in (torch.std, lambda x: x.std(1), lambda x: F.batch_norm(x.T, *[None] * 4, True)):
        if device.type == "cpu":
            torch.testing.assert_close(run(function, x), function(x), rtol=1e-4, atol=0)
        else:
            exactly(run(function, x).isfinite(), function(x).isfinite())
    if device.type == "cpu":
        deviation = run(torch.std, torch.tensor([scale, -scale]))
        assert deviation.item() == pytest.approx(2**0.5 * scale, abs=0, rel=1e-6)


ACTIVATIONS = "hardtanh relu6 elu celu selu hardswish hardsigmoid hardshrink softshrink relu"
ACTIVATIONS += " leaky_relu softplus silu mish logsigmoid"


def test_gradients_at_nan_and_infinity(device):
    """The row is long since the scalar end of eager's CPU loop may differ from its vectors."""
    functions = [getattr(F, name) for name in ACTIVATIONS.split()]
    functions.append(lambda x: F.smooth_l1_loss(x, torch.ones_like(x), reduction="none"))

    def each(x):
        return torch.stack([function(row) for function, row in zip(functions, x, strict=True)])

    x = torch.tensor([NAN, INF, -INF, 0.5] * 16, device=device).repeat(len(functions), 1)
    actual = gradient(fusewright.fuse(each, strict=True), x)
    torch.testing.assert_close(actual, gradient(each, x), equal_nan=True)
    if device.type == "cpu":
        exactly(actual[[0, 2], 0], [0, NAN])


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_out_is_resized_and_cast_as_in_eager(device):
    def add(x, out):
        return torch.add(x, x, out=out)

    narrow = torch.tensor([-100], dtype=torch.int8, device=device)
    exactly(run(add, narrow, torch.zeros(1, dtype=torch.int64, device=device)), [56])
    out = torch.zeros(6, device=device)
    with pytest.warns(fusewright.FallbackWarning, match="another shape"):
        assert fusewright.fuse(add)(torch.ones(2, 3, device=device), out) is out
    exactly(out, [[2] * 3] * 2)


@pytest.mark.filterwarnings("ignore::fusewright.FallbackWarning")
def test_out_is_written_and_the_operand_is_not(device):
    x, part, out = (torch.full((rows, 3), n, device=device) for rows, n in ((2, 1), (1, 2), (2, 0)))
    fusewright.fuse(lambda *xs: torch.slice_scatter(*xs[:2], 0, 0, 1, out=xs[2]))(x, part, out)
    exactly(out, [[2] * 3, [1] * 3])
    exactly(x, [[1] * 3] * 2)


def test_an_op_left_to_pytorch_is_not_tried_on_counts_that_would_fail(device):
    def repeated(x, counts):
        return x.exp().repeat_interleave(counts, output_size=5)

    agree(
        repeated, torch.randn(2, device=device), torch.tensor([2, 3], device=device), strict=False
    )


def test_strides_are_eagers(device):
    def cleared(x):
        rolled = x.roll(1, 2)
        rolled.reshape(-1).zero_()
        return rolled.sum()

    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    agree_each({"roll": cleared, "logsigmoid": F.logsigmoid}, x)
    agree(lambda x: F.max_pool1d(x, 2), torch.randn(2, 6, 3, device=device).mT)
    other = torch.randn(x.shape, device=device)
    for function in (lambda x: F.batch_norm(x, *[None] * 4, True), lambda x: F.mse_loss(x, other)):
        actual = gradient(fusewright.fuse(function, strict=True), x)
        assert actual.stride() == gradient(function, x).stride()


REFUSED = {
    "a fill past float16": lambda x: x.half().masked_fill(x > 0, -1e9),
    "a fill past uint8": lambda x: x.byte().fill_(300),
    "a float into integers": lambda x: x.long().mul_(0.5),
    "overlap": lambda x: x[1:].add_(x[:-1]),
    "a write to a broadcast": lambda x: x[:1].expand(3).add_(1),
    "hardswish of integers": lambda x: F.hardswish(x.long()),
    "subtracting bools": lambda x: x.bool() - x.bool(),
}
BAD_VALUES = {
    "one_hot": "F.one_hot(x.long(), 3)",
    "a target of 3": "F.binary_cross_entropy(x.sigmoid(), x)",
    "a dropped row": "F.embedding(x.long(), x.new_ones(3, 2))[0]",
    "an index": "x[x.long() + 1]",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(name, device):
    x = torch.arange(4.0, device=device)
    error = error_of(REFUSED[name], x)
    assert error is not None
    assert error_of(fusewright.fuse(REFUSED[name]), x) is error


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_raise_eagers_error(name):
    function, x = eval(f"lambda x: {BAD_VALUES[name]}"), torch.arange(4.0)
    fused, error = fusewright.fuse(function, strict=True), error_of(function, x)
    torch.testing.assert_close(fused(x / 4), function(x / 4))
    assert error is not None
    assert error_of(fused, x) is error


@pytest.mark.gpu
@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_are_a_device_assertion(name):
    program = f"""
        import torch.nn.functional as F
        fused = fusewright.fuse(lambda x: {BAD_VALUES[name]}, strict=True)
        x = torch.arange(4.0, device="cuda")
        fused(x / 4).cpu()
        try:
            fused(x).cpu()
        except RuntimeError as error:
            print(error)
    """
    assert "assert" in output_of(start_python(program))


def test_cross_entropy_takes_uint8_labels(device):
    labels = torch.tensor([0, 2, 1], dtype=torch.uint8, device=device)
    agree(F.cross_entropy, torch.randn(3, 4, device=device), labels)


def test_a_gradient_with_no_memory(device):
    fused = fusewright.fuse(lambda x: x.exp() + 1, strict=True)
    weight = torch.randn(5, device=device)
    exactly(gradient(lambda x: fused(x).sgn() * weight, weight), [0] * 5)


IMAGE_OPS = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest, uneven": lambda x: F.interpolate(x, (7, 4), mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear, corners": lambda x: F.interpolate(x, (8, 5), mode="bilinear", align_corners=True),
    "reflection": lambda x: F.pad(x, (2, 1, 0, 3), "reflect"),
    "replication": lambda x: F.pad(x, (1, 3, 2, 0), "replicate"),
    "roll": lambda x: x.roll((2, -1), (2, 3)),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "slice_scatter": lambda x: x.slice_scatter(x[..., :3].exp(), 3, 1, None, 2),
    "select_scatter": lambda x: x.select_scatter(x[:, 0].exp(), 1, 2),
    "cross-entropy": lambda x: F.cross_entropy(x, (x[:, 0] > 0).long() * 3, ignore_index=0),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_ops_on_images_and_their_gradients(layout, device):
    x = torch.randn(2, 4, 5, 6, device=device).contiguous(memory_format=layout)
    agree_each(IMAGE_OPS, x)
    copies = [x.clone() for _ in IMAGE_OPS]
    gradients_agree(
        lambda *xs: [f(x) for f, x in zip(IMAGE_OPS.values(), xs, strict=True)], *copies
    )


def test_indexing_by_tensors(device):
    rows, columns = (torch.tensor(x, device=device) for x in ([[2], [-1]], [0, 3, -4]))
    functions = {
        "rows": lambda x, i, j: x[i],
        "adjacent": lambda x, i, j: x[:, i, j].exp(),
        "apart": lambda x, i, j: x[i, :, j].sum(-1),
    }
    agree_each(functions, torch.randn(3, 5, 4, device=device), rows, columns)


def test_a_product_of_depth_one_is_rounded_once(device):
    rates, positions = torch.rand(2, 32, 1, device=device), torch.arange(500.0, device=device)
    exactly(run(lambda a, b: a @ b.expand(2, 1, -1), rates, positions), rates * positions)
