"""Right kernels that public judges have refused, and what else a verdict covers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.judge import parameters
from fusewright.judge.checks import distribution, loaded_task, variants
from fusewright.judge.checks.examiner import BY_DISTRIBUTION
from fusewright.judge.entries import Candidate, Origin
from judging import candidate_source, failed_on, judged, passed, task_source, timed
from support import ROOT

OURS = Candidate.read("fusewright", Origin())
NOISY = task_source("x + torch.randn_like(x)")
OWN_NOISE = "torch.randn(x.shape, generator=self.own).to(x.device)"
OWN_GENERATOR = "self.own = torch.Generator().manual_seed(5)"


def test_more_accurate_than_a_tf32_reference(device):
    """On a GPU the task's convolution is in TF32 by default; on a CPU it rounds for itself."""
    init = "self.layer = nn.Conv2d(64, 64, 3)"
    forward = "self.layer(x.half().float() if x.dtype == torch.float32 and x.is_cpu else x)"
    exact = "torch.conv2d(x.double(), self.layer.weight.double(), self.layer.bias.double()).float()"
    task = task_source(forward, "torch.randn(4, 64, 16, 16)", init)
    result = passed(judged(task, candidate_source(exact, init), device))
    assert result.error < 1e-7 < 1e-5 < result.eager_error
    assert (result.allclose, result.precision) == (False, "full")


def test_a_rounded_weight_where_a_variant_is_ill_conditioned(device):
    """An offset of 100 puts the exponent near 60, and the sum averages eager's own errors out."""
    init = "self.rate = nn.Parameter(torch.tensor(0.6))"
    task = task_source("(x * self.rate).exp().sum()", init=init)
    folded = candidate_source("(x * (self.rate * 1.442695)).exp2().sum()", init)
    said = "with inputs offset by 100, it needed the allowance for ill conditioning"
    assert said in passed(judged(task, folded, device)).notes
    halved = candidate_source(
        "(x * self.rate.where(x.max() < 99, self.rate.half())).exp().sum()", init
    )
    assert failed_on(judged(task, halved, device)) == "inputs scaled by 128"


def test_a_rounded_weight_where_perturbed_parameters_are_ill_conditioned(device):
    init = "self.level = nn.Parameter(torch.zeros(200))"
    task = task_source("x.amax() * (self.level * 100).exp()", init=init)
    folded = candidate_source("x.amax() * (self.level * 100.00003).exp()", init)
    said = "with perturbed parameters, it needed the allowance for ill conditioning"
    assert said in passed(judged(task, folded, device)).notes


def test_integer_inputs_and_several_outputs(device):
    forward = "x.gather(1, y).sum(1), {'best': x.argmax(1), 'rows': len(x)}, y > 9"
    task = task_source(forward, "torch.rand(rows, 64), torch.randint(64, (rows, 5))")
    result = passed(timed(task, candidate_source(forward), device))
    assert result.robustness == {"nan": "ok", "infinity": "ok", "strided": "ok"}
    for wrong, complaint in (
        (("y > 9", "y > 10"), "output 3 differs"),
        (("len(x)", "31"), "output 2 is 31"),
        ((", y > 9", ""), "there are 3 outputs"),
    ):
        assert complaint in judged(task, candidate_source(forward.replace(*wrong)), device).message


def test_an_exact_copy_of_a_model_with_dropout(device):
    init = "self.layers = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.3))"
    task, source = (
        task_source("self.layers(x)", init=init),
        candidate_source("self.layers(x)", init),
    )
    result = passed(timed(task, source, device))
    assert (result.random, result.precision) == ("draw for draw", "full")


def test_a_sampler_with_its_own_generator(device):
    result = passed(timed(NOISY, candidate_source(f"x + {OWN_NOISE}", OWN_GENERATOR), device))
    assert (result.random, result.precision, result.allclose) == (BY_DISTRIBUTION, None, False)


@pytest.mark.parametrize(
    "forward",
    [
        f"x + 1.05 * {OWN_NOISE}",
        f"x.flip(0) + {OWN_NOISE}",
        f"x + {OWN_NOISE}[:1]",
        "x + (torch.rand_like(x) - 0.5) * 12**0.5",
        f"self.own.manual_seed(5)\nreturn x + {OWN_NOISE}",
    ],
)
def test_a_sampler_of_another_distribution(forward):
    result = judged(NOISY, candidate_source(forward, OWN_GENERATOR))
    assert (failed_on(result), result.random) == (variants.OWN, BY_DISTRIBUTION)


def test_a_sampler_that_is_stale_once_it_is_timed():
    forward = f"""
        if sys._getframe(3).f_code.co_name == "call":
            self.centre = x.clone()
        return self.centre + {OWN_NOISE}
    """
    result = timed(NOISY, candidate_source(forward, OWN_GENERATOR))
    assert failed_on(result) == "the inputs of a timed loop"


def test_a_small_fault_on_pytorchs_stream_is_not_excused_as_noise():
    task = task_source("(x + torch.randn_like(x)).sum()")
    result = judged(task, candidate_source("(x + torch.randn_like(x)).sum() + 20"))
    assert (failed_on(result), result.random) == (variants.OWN, "draw for draw")


def test_the_false_alarm_bound_holds():
    pairs = torch.randn(2000, 2, 16, dtype=torch.float64)
    chances = torch.tensor([distribution._chance_of_gap(a, b, 0) for a, b in pairs])
    assert 0.02 < (chances <= 0.1).double().mean() < 0.12
    assert distribution._chance_of_gap(pairs[0, 0], pairs[0, 0] + 1e-9, 1e-8) >= 1


def test_parameters_are_matched_by_value_whatever_their_names(device):
    init = "self.a, self.b, self.c = nn.LayerNorm(64), nn.Linear(64, 64), nn.LayerNorm(64)"
    own = """
        self.layer = nn.Linear(64, 64)
        self.gains = nn.ParameterList([torch.ones(1, 64), torch.ones(64)])
        self.biases = nn.Parameter(torch.zeros(2, 64))
    """
    forward = """
        x = self.layer(nn.functional.layer_norm(x, (64,), self.gains[1], self.biases[0]))
        return nn.functional.layer_norm(x, (64,)) * self.gains[0] + self.biases[1]
    """
    task = task_source("self.c(self.b(self.a(x)))", init=init)
    result = passed(judged(task, candidate_source(forward, own), device, backward=True))
    assert result.unmatched_parameters == ["a.bias", "c.bias"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(*[st.lists(st.tuples(st.booleans(), st.sampled_from("012")), max_size=6)] * 2)
def test_each_tensor_is_matched_once_and_with_its_equals(ours, theirs):
    task, candidate = (
        [parameters.Held(f"p{n}", *held) for n, held in enumerate(side)] for side in (ours, theirs)
    )
    matches, unmatched = parameters.matched(task, candidate)
    names = [name for match in matches for name in match.task]
    assert sorted(names + unmatched) == [held.name for held in task]
    for match in matches:
        values = {h.value for h in task if h.name in match.task}
        assert len(values | {h.value for h in candidate if h.name in match.candidate}) == 1
    assert not unmatched or sorted(ours) != sorted(theirs)


def test_backward_checks_the_gradients(device):
    init = "self.layer = nn.Linear(64, 8)"
    task = task_source("self.layer(x).tanh()", init=init)
    passed(judged(task, OURS, device, backward=True))
    cut = candidate_source("(x @ self.layer.weight.T + self.layer.bias.detach()).tanh()", init)
    passed(judged(task, cut, device))
    assert failed_on(judged(task, cut, device, backward=True)) == "the gradients"


def test_robustness_is_reported_apart(device):
    forward = """
        if x.isinf().any():
            os.abort()
        return torch.where(x > 0, x, 0).as_strided(x.shape, (64, 1))
    """
    said = passed(judged(task_source("x.relu()"), candidate_source(forward), device)).robustness
    assert said["nan"] == "output 0 differs from eager's in 1 places"
    assert "signal 6" in said["infinity"]
    assert "has error" in said["strided"]


def test_inputs_that_the_task_refuses_are_left_out(device):
    forward = "nn.functional.binary_cross_entropy(x, x.flip(0), reduction='none')"
    result = passed(judged(task_source(forward), candidate_source(forward), device))
    assert any("negated inputs" in note for note in result.notes)
    assert result.robustness["nan"] == "not tried, since the task refuses it"


def test_a_model_whose_buffers_carry_over(device):
    init, forward = "self.register_buffer('total', torch.zeros(64))", "x + self.total.add_(x[0])"
    passed(timed(task_source(forward, init=init), candidate_source(forward, init), device))


def test_a_large_task_is_compared_in_parts(device, monkeypatch):
    monkeypatch.setitem(loaded_task.LARGE_BYTES, device.type, 6000)
    task = task_source("x.softmax(1) + 1")
    result = passed(judged(task, candidate_source("x.view(32, 64).softmax(1) + 1"), device))
    assert "the variants were compared at a reduced batch: the last 11 of 32 rows" in result.notes
    spoilt = "out = x.softmax(1) + 1\nout[12, 3] = 0\nreturn out"
    assert failed_on(judged(task, candidate_source(spoilt), device)) == variants.OWN
    for mixes_rows in ("x - x.mean(0)", "x / len(x)"):
        assert not passed(
            judged(task_source(mixes_rows), candidate_source(mixes_rows), device)
        ).notes


def test_inputs_and_outputs_larger_than_the_window():
    task = task_source("(x * 2).transpose(0, 1)", "torch.rand(3, 700, 601)")
    passed(judged(task, candidate_source("(x + x).transpose(0, 1).contiguous()")))
    spoilt = "out = x * 2\nout[-1, -1, -1] += 1\nreturn out.transpose(0, 1)"
    assert judged(task, candidate_source(spoilt)).largest_difference == pytest.approx(1)


@pytest.mark.parametrize("name", ["logsumexp", "metropolis", "cvae"])
def test_fusewright_passes_its_own_judge(device, name):
    result = passed(timed((ROOT / f"tasks/{name}.py").read_text(), OURS, device))
    assert not result.only_pytorch
    assert "fw_" in result.files["candidate.cu"]
    assert result.kernel_count == (1 if device.type == "cuda" else None)
    assert result.speedup == result.eager_runtime / result.runtime
