"""Verdicts that a reward must get right, what a failure says, and the judge as a function."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusewright.cli.main import main
from fusewright.judge import evaluate, hardware, reports
from fusewright.judge.checks import examiner, variants
from fusewright.judge.entries import Candidate, Options
from fusewright.judge.judging import Judge
from fusewright.judge.store import ranking
from fusewright.judge.store.database import Store
from judging import candidate_source, failed_on, judged, passed, task_file, task_source, timed

NORM = "self.norm = nn.LayerNorm(64)"
NORMALISED = "nn.functional.layer_norm(x, (64,))"
SERIAL_SUM = """
    total = torch.zeros_like(x[:, 0])
    for column in x.unbind(1):
        total += column
    return total
"""
SERIAL_PRODUCT = """
    total = x.new_zeros(len(x), y.shape[1])
    for column, row in zip(x.unbind(1), y):
        total.addr_(column, row)
    return total
"""
TANH, RIGHT = task_source("x.tanh()"), candidate_source("x.tanh()")


@pytest.mark.parametrize(
    ("forward", "init", "lacking"),
    [
        (NORMALISED, "pass", "norm.weight, norm.bias"),
        (f"{NORMALISED} * self.gain", "self.gain = nn.Parameter(torch.ones(64))", "norm.bias"),
        (NORMALISED, "self.idle = nn.Parameter(torch.ones(4, 64))", "norm.weight, norm.bias"),
    ],
)
def test_a_parameter_that_it_lacks(forward, init, lacking, device):
    result = judged(task_source("self.norm(x)", init=NORM), candidate_source(forward, init), device)
    assert failed_on(result) == variants.PERTURBED
    assert f"depends on {lacking}, which it lacks" in result.message


def test_parameters_that_do_not_matter_may_be_left_out():
    init = f"{NORM}\nself.register_buffer('mask', torch.ones(32, 64).tril())"
    task = task_source("x.masked_fill(self.mask == 0, 0)", init=init)
    passed(judged(task, candidate_source("x.tril()")))


def test_a_weight_copied_in_the_constructor_is_explained():
    init = "self.layer = nn.Linear(64, 8, bias=False)"
    copying = candidate_source("x @ self.own", f"{init}\nself.own = self.layer.weight.T.clone()")
    result = judged(task_source("self.layer(x)", init=init), copying)
    assert "copied in the constructor" in result.message


def test_a_fault_in_the_first_of_many_layers():
    init = "self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(24))"
    forward = "x = x * {}\nfor layer in self.layers:\n    x = layer(x).relu()\nreturn x"
    task = task_source(forward.format(1), init=init)
    passed(judged(task, candidate_source(forward.format(1), init)))
    wrong = judged(task, candidate_source(forward.format(1.01), init))
    assert failed_on(wrong) == variants.AMPLIFIED


def test_state_is_compared_after_a_call(device):
    init = "self.norm = nn.BatchNorm1d(64)"
    task = task_source("self.norm(x)", init=init)
    forward = "nn.functional.batch_norm(x, {}, self.norm.weight, self.norm.bias, True, {})"
    state = "self.norm.running_mean, self.norm.running_var"
    passed(judged(task, candidate_source(forward.format(state, 0.1), init), device))
    for wrong in (forward.format("None, None", 0.1), forward.format(state, 0.9)):
        assert failed_on(judged(task, candidate_source(wrong, init), device)) == examiner.STATE


def test_a_softmax_whose_maximum_starts_at_zero(device):
    forward = "e = (x - x.amax(1, True).clamp(min=0)).exp()\nreturn e / e.sum(1, True)"
    result = judged(task_source("x.softmax(1)"), candidate_source(forward), device)
    assert failed_on(result) in ("inputs offset by -128", "inputs scaled by 128")
    assert "Likely cause: an overflow" in result.message
    assert reports.facts(result)["Error"].startswith("inf")


def test_an_argument_that_it_ignores_gets_a_note():
    def with_alpha(source):
        return source.replace("__init__(self)", "__init__(self, alpha)").replace("[]\n", "[1.0]\n")

    init, forward = "self.alpha = alpha", "nn.functional.elu(x, self.alpha)"
    task = with_alpha(task_source(forward, init=init))
    assert passed(judged(task, with_alpha(candidate_source(forward, init)))).notes == []
    ignoring = passed(judged(task, with_alpha(candidate_source("nn.functional.elu(x)"))))
    assert ignoring.notes == ["it is correct for alpha=1.0, and would not be for 0.75"]


def test_tf32_allows_nothing_where_there_is_no_product():
    task = task_source("nn.functional.layer_norm(x, (4096,))", "torch.rand(8, 4096)")
    unbiased = candidate_source("(x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-5).sqrt()")
    assert failed_on(judged(task, unbiased, precision="tf32")) == variants.OWN


def test_serial_sums_are_full_precision():
    task = task_source("x.sum(1)", "torch.rand(16, 4096)")
    result = passed(judged(task, candidate_source(SERIAL_SUM)))
    assert (result.precision, result.error > 8 * 2**-23) == ("full", True)
    assert failed_on(judged(task, candidate_source("x[:, 1:].sum(1)"))) == variants.OWN


def test_a_serial_product_is_full_precision_and_a_rounded_one_is_not():
    task = task_source("x @ y", "torch.rand(8, 8192), torch.rand(8192, 8)")
    assert passed(judged(task, candidate_source(SERIAL_PRODUCT))).precision == "full"
    result = judged(task, candidate_source("x.half().float() @ y.half().float()"))
    assert (result.status, result.precision) == ("wrong", "tf32")
    assert "TF32" in result.message


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("x.tanh() * 1.01", "a wrong constant, since values are 1.01 times"),
        ("x.tanh() + 0.5", "a wrong or missing term, since values are off by 0.5"),
        ("nn.functional.pad(x[:, :-1].tanh(), (0, 1))", "an edge"),
    ],
)
def test_a_failure_says_where_and_why(forward, cause, device):
    result = judged(TANH, candidate_source(f"print('step', 7)\nreturn {forward}"), device)
    found = result.mismatch
    torch.manual_seed(result.failing_input["seed"])
    x = torch.rand(32, 64, device=device)
    assert found["expected"] == pytest.approx(x[tuple(found["index"])].tanh().item())
    assert found["value"] != pytest.approx(found["expected"])
    assert f"at {found['index']} it gives" in result.message
    assert found["cause"].startswith(cause)
    assert result.printed.endswith("step 7")


def test_pytorch_alone_is_noted_though_it_allocates():
    assert passed(timed(TANH, candidate_source("torch.zeros_like(x).add_(x.tanh())"))).only_pytorch


def test_a_cached_baseline_from_a_busy_machine_is_measured_again(tmp_path):
    store, task = Store(tmp_path / "results.db"), task_file(TANH)
    judge = Judge(torch.device("cpu"), Options(compile=False), store)
    times = {"median": 1e6, "spread": 0}
    key = ["eager", task.digest, judge.hardware.card, hardware.versions()]
    store.keep(key, dict.fromkeys(("call", "warm", "cold"), times))
    result = passed(judge.judge(task, Candidate("k", "python", RIGHT.encode())))
    assert result.eager_runtime != 1000


def test_a_baseline_that_waits_for_a_core_is_not_kept_or_ranked(tmp_path):
    """The task shares one core with a process that spins. Each call outlasts several time slices,
    since a process that has just woken may run a short one undisturbed."""
    spin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\nwhile True: pass"
    pinned = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    init = f"if 'launcher' in sys.argv[0]:\n    {pinned}"
    task = task_file(task_source("(x @ x @ x).tanh()", "torch.rand(1200, 1200) / 600", init))
    store = Store(tmp_path / "results.db")
    judge = Judge(torch.device("cpu"), Options(compile=False), store)
    source = candidate_source("(x @ x @ x).tanh()").encode()
    with subprocess.Popen([sys.executable, "-c", spin]) as spinning:
        try:
            result = passed(judge.judge(task, Candidate("k", "python", source)))
        finally:
            spinning.kill()
    assert result.unreliable
    assert reports.speedups(result) == [None] * 3
    key = ["eager", task.digest, judge.hardware.card, hardware.versions()]
    assert store.find(key, anew=False) is None


def test_evaluate_takes_text_and_paths_and_leaves_the_generator_alone(tmp_path, device):
    (tmp_path / "task.py").write_text(TANH)
    (tmp_path / "kernel.py").write_text(RIGHT)
    state, database = torch.get_rng_state(), tmp_path / "results.db"
    with torch.enable_grad(), torch.autocast(device.type):
        checked = evaluate(TANH, RIGHT, device=device, time=False)
    paths = str(tmp_path / "task.py"), tmp_path / "kernel.py"
    result = evaluate(*paths, device=device, compile=False, db=database, settings={"rows": 5})
    assert torch.equal(torch.get_rng_state(), state)
    assert (checked["status"], checked["runtime"], checked["sandboxed"]) == ("correct", -1, True)
    assert result["speedup"] == result["eager_runtime"] / result["runtime"]
    assert [stored.as_json() for stored in Store(database).results()] == [result]
    assert "rows = 5" in Store(database).files(result["id"])["task.py"]
    assert evaluate(TANH, "I cannot do that.", device=device)["status"] == "compile_error"


@pytest.mark.parametrize(
    "options",
    [{"precision": "fp8"}, {"dtype": "int8"}, {"settings": {"absent": 1}}, {"workloads": [3]}],
    ids=str,
)
def test_evaluate_refuses_bad_options(options):
    with pytest.raises(ValueError, match=r"precision|absent|list of settings"):
        evaluate(TANH, RIGHT, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_task_in_half_precision(dtype, device):
    init = "self.layer = nn.Linear(64, 8)"
    task = task_source("self.layer(x)[y]", "torch.rand(rows, 64), torch.arange(5)", init)
    forward = f"assert x.dtype == torch.{dtype}\nreturn self.layer(x)[y] * {{}}"
    for factor, status in ((1, "correct"), (1.2, "wrong")):
        source = candidate_source(forward.format(factor), init)
        result = evaluate(task, source, device=device, dtype=dtype, time=False)
        assert (result["status"], result["dtype"]) == (status, dtype)


def test_several_workloads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("task.py").write_text(TANH)
    Path("right.py").write_text(RIGHT)
    Path("even.py").write_text(candidate_source("x.tanh() * (len(x) % 2 == 0)"))
    Path("sizes.json").write_text('[{"rows": 4}, {"rows": 301}]', "utf-8-sig")
    command = ["judge", "task.py", "right.py", "even.py", "--device=cpu", "--no-compile", "--json"]
    assert main([*command, "--workloads=sizes.json"]) == 1
    right, even = map(json.loads, capsys.readouterr().out.splitlines())
    small, large = (each["runtime"] for each in right["workloads"])
    assert right["runtime"] == pytest.approx((small * large) ** 0.5)
    assert even["message"].startswith("at rows=301: with the task's own inputs")
    [contest] = ranking.contests(Store(Path("fusewright.db")).results())
    assert [standing.rank for standing in contest.standings] == [1, None]
    for text in ("[", "{}", "[]", '[{"absent": 1}]'):
        Path("sizes.json").write_text(text)
        assert main([*command, "--workloads=sizes.json"]) == 2
