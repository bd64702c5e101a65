"""Gradients of attention that a model writes out."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusewright
from attending import (
    CHANGES,
    attention_in,
    causal,
    operands,
    positions,
    with_weights_rounded,
    written_out,
)
from fusewright.capture.scores import Scores
from fusewright.checking.promise import check
from fusewright.core.sizes import example
from support import (
    INF,
    NAN,
    Differentiated,
    backward_plans,
    captures,
    exactly,
    gradients_agree,
    hopper,
    plans,
)

pytestmark = hopper
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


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
