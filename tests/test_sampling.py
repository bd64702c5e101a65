"""What sampling promises: the right moments, the same bits, and clear refusals."""

import itertools
import math
import os
import signal
import warnings

import pytest
import torch
from torch import distributions as dist

from densities import eight_schools_centred, posterior, unit_gaussian
from fusewright import FallbackWarning, mcmc
from fusewright.mcmc import chains, diagnostics, kernels
from support import ROOT, exactly, run_two_ranks

METHODS = ["metropolis", "mala", "hmc", "nuts"]
SHORT = {"warmup": 40, "draws": 20, "seed": 7}
pytestmark = pytest.mark.filterwarnings("ignore::fusewright.mcmc.ConvergenceWarning")


def gaussian(x, data):
    gap = x - data["mean"]
    return -0.5 * gap @ data["precision"] @ gap


def correlated(device, dimensions=4, dtype=torch.float32):
    places, sds = torch.arange(dimensions), torch.logspace(-1, 1, dimensions, dtype=torch.float64)
    covariance = 0.9 ** (places[:, None] - places).abs() * sds[:, None] * sds
    data = {"mean": 2 * sds, "precision": covariance.inverse().contiguous()}
    return {name: x.to(device, dtype) for name, x in data.items()}, covariance


@pytest.fixture
def _hears_ctrl_c():
    """A job in the background starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def start(count, device, dimensions=4):
    return torch.randn(count, dimensions).to(device)


@pytest.mark.parametrize(
    ("method", "dimensions", "dtype", "thin"),
    [
        ("metropolis", 4, torch.float32, 10),
        ("mala", 4, torch.float32, 3),
        ("hmc", 4, torch.float32, 1),
        ("hmc", 4, torch.float64, 1),
        ("hmc", 35, torch.float32, 1),
        ("nuts", 4, torch.float64, 1),
        ("nuts", 35, torch.float32, 1),
        ("nuts", 70, torch.float64, 1),
    ],
)
def test_a_correlated_gaussian(method, dimensions, dtype, thin, device):
    data, covariance = correlated(device, dimensions, dtype)
    init = start(48, device, dimensions).to(dtype)
    with warnings.catch_warnings(action="error"):
        result = mcmc.sample(gaussian, init, data=data, method=method, thin=thin, strict=True)
    assert (result.draws.shape, result.draws.dtype) == ((48, 1000, dimensions), dtype)
    draws, sds = result.draws.flatten(0, 1).double().cpu(), covariance.diag().sqrt()
    assert ((draws.mean(0) - data["mean"].cpu()) / sds).abs().max() < 0.04
    assert ((draws.T.cov() - covariance) / sds / sds[:, None]).abs().max() < 0.05


def test_constrained_parameters(device):
    def log_prob(point):
        beta = dist.Beta(2.0, 5.0).log_prob((point["bounded"] + 1) / 4)
        return beta + point["negative"] - point["positive"] + unit_gaussian(point["ordered"])

    ones = torch.ones(64, device=device)
    init = {"bounded": ones, "negative": -ones, "positive": ones}
    init["ordered"] = torch.stack([-ones, ones], 1)
    limits = {
        "bounded": (-1, 3),
        "negative": (None, 0),
        "positive": "positive",
        "ordered": "ordered",
    }
    result = mcmc.sample(log_prob, init, constraints=limits, strict=True)
    gap = 1 / math.sqrt(math.pi)
    due = {"bounded": 4 * 2 / 7 - 1, "negative": -1, "positive": 1, "ordered": [-gap, gap]}
    for name, mean in result.summary().mean.items():
        assert mean.tolist() == pytest.approx(due[name], abs=0.03)
    assert (result.draws["ordered"].diff() >= 0).all()


@pytest.mark.parametrize("method", ["metropolis", "hmc", "nuts"])
def test_proposals_outside_the_support_or_with_nan_are_refused(method, device, monkeypatch):
    # As torch.compile leaves it.
    monkeypatch.setattr(dist.Distribution, "_validate_args", False)

    def log_prob(x):
        return dist.Exponential(2.0).log_prob(x[0]) + (1 - x[1] ** 2).sqrt().log()

    result = mcmc.sample(log_prob, torch.full((64, 2), 0.5, device=device), method=method)
    first, second = result.draws.unbind(2)
    assert not dist.Distribution._validate_args
    assert first.min() >= 0
    assert second.abs().max() < 1
    assert [float(first.mean()), float(second.std())] == pytest.approx([0.5, 0.5], abs=0.04)


def test_a_bad_start_names_its_chain(device):
    init = torch.ones(20, 2, device=device)
    init[17, 1] = -1
    with pytest.raises(ValueError, match="chain 117 starts where the log density"):
        mcmc.sample(lambda x: x.log().sum(), init, first_chain=100)
    with pytest.raises(ValueError, match=r"chain 17 starts at a value .* constraint"):
        mcmc.sample(lambda x: x[0] * 0, init, constraints="positive")


@pytest.mark.parametrize("method", METHODS)
def test_a_chain_does_not_depend_on_the_others(method, device):
    data, init = correlated(device)[0], start(40, device)
    options = {"data": data, "method": method, "tuning": mcmc.Tuning(0.03, 0.3), **SHORT}
    whole = mcmc.sample(gaussian, init, **options).draws
    exactly(mcmc.sample(gaussian, init[21:24], first_chain=21, **options).draws, whole[21:24])
    assert len(whole[:, -1].unique(dim=0)) == 40
    assert not torch.equal(mcmc.sample(gaussian, init, **options | {"seed": 8}).draws, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["hmc", "nuts"])
@pytest.mark.parametrize("rows", [0, 50_000])
def test_lanes_leave_the_bits_alone(rows, method):
    def log_prob(x, y):
        return unit_gaussian(x) + (y - x[0]).cos().mean() if rows else unit_gaussian(x)

    init, y = start(20_000 if not rows else 300, "cuda", 30), torch.randn(rows, device="cuda")
    options = {"data": y, "tuning": mcmc.Tuning(0.3), "strict": True, "method": method, **SHORT}
    many = mcmc.sample(log_prob, init, **options).draws
    exactly(mcmc.sample(log_prob, init[5:8], first_chain=5, **options).draws, many[5:8])
    assert many[:, -1].var().item() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_wide_chain_repeats_its_bits(method, device):
    def log_prob(x, data):
        return unit_gaussian(x) + unit_gaussian(data["y"] - x[data["groups"]])

    data = {"y": torch.randn(3001, device=device), "groups": torch.randint(700, [3001]).to(device)}
    options = {"data": data, "tuning": mcmc.Tuning(0.01, 0.1), "method": method, **SHORT}
    init = start(40, device, 700)
    many = mcmc.sample(log_prob, init, strict=True, **options)
    few = mcmc.sample(log_prob, init[5:8], first_chain=5, **options)
    exactly(few.draws, many.draws[5:8])
    assert many.acceptance.min() > 0.1


def test_two_ranks_give_the_draws_of_one_process(tmp_path):
    run_two_ranks(ROOT / "tests/sampling_ranks.py", tmp_path)
    saved = torch.load(tmp_path / "draws.pt")
    exactly(saved["sharded"], saved["alone"])


def test_thinning_moments_and_seeding(device):
    data, init = correlated(device)[0], start(20, device)
    run = lambda **options: mcmc.sample(gaussian, init, data=data, **SHORT | options)  # noqa: E731
    every = run(draws=60)
    exactly(run(thin=3).draws, every.draws[:, 2::3])
    moments = run(draws=60, moments_only=True)
    for name in ("mean", "sd"):
        torch.testing.assert_close(getattr(moments.summary(), name), getattr(every.summary(), name))
    exactly(moments.acceptance, every.acceptance)
    with pytest.raises(ValueError, match="keeps no draws"):
        _ = moments.draws
    seeded = [(torch.manual_seed(1), run(seed=None).draws)[1] for _ in range(2)]
    exactly(*seeded)
    assert not torch.equal(run(seed=None).draws, seeded[0])


def test_new_data_compiles_nothing_and_nothing_is_stale(device, monkeypatch):
    settings = {"sd": 1.0, "shift": torch.zeros((), device=device)}

    def log_prob(x, y):
        return unit_gaussian((x - y.mean() - settings["shift"]) / settings["sd"])

    def moments(y):
        draws = mcmc.sample(log_prob, start(32, device, 1), data=y.to(device), strict=True).draws
        return pytest.approx([draws.mean().item(), draws.std().item()], abs=0.1)

    assert moments(torch.zeros(9)) == [0, 1]
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "_compile", None)
        settings["shift"] += 2
        assert moments(torch.full((9,), 3.0)) == [5, 1]
    settings["sd"] = 2.0
    assert moments(torch.zeros(9)) == [2, 2]


def test_new_bounds_take_effect():
    for low in (1.0, 2.0, torch.tensor(3.0), torch.tensor(4.0)):
        draws = mcmc.sample(unit_gaussian, 1, constraints=(low, None), strict=True, **SHORT).draws
        assert low < draws.min() < low + 0.2


def sorted_gaussian(x):
    return unit_gaussian(x.sort().values)


def branching_gaussian(x):
    return unit_gaussian(x if x[0] > 0 else -x)


@pytest.mark.parametrize(
    ("log_prob", "cause"), [(sorted_gaussian, r"aten\.sort"), (branching_gaussian, "values")]
)
def test_step_by_step_takes_the_same_steps(log_prob, cause, device):
    init, options = start(5, device, 2), {"warmup": 0, "draws": 12, "seed": 3}
    options["tuning"] = mcmc.Tuning(0.7)
    with pytest.warns(FallbackWarning, match=cause):
        stepwise = mcmc.sample(log_prob, init, **options)
    compiled = mcmc.sample(unit_gaussian, init, strict=True, **options)
    torch.testing.assert_close(stepwise.draws, compiled.draws, rtol=1e-3, atol=1e-3)


def test_step_by_step_adapts_and_keeps_to_the_support():
    def log_prob(x):
        return dist.Exponential(0.1).log_prob(x.sort().values).sum()

    with pytest.warns(FallbackWarning):
        result = mcmc.sample(
            log_prob, torch.ones(256, 2), method="metropolis", warmup=200, draws=200
        )
    assert result.draws.min() >= 0
    assert result.draws.mean().item() == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(("moments_only", "method"), [(False, "nuts"), (True, "hmc")])
@pytest.mark.parametrize("stop", [17, 340])
@pytest.mark.usefixtures("_hears_ctrl_c")
def test_ctrl_c_save_and_resume(stop, moments_only, method, device, tmp_path, monkeypatch):
    data, init = correlated(device)[0], start(70, device)
    options = {"data": data, "warmup": 500, "draws": 9, "thin": 2, "seed": 5, "method": method}
    whole = mcmc.sample(gaussian, init, moments_only=moments_only, **options | {"draws": 20})
    advance = chains._native.advance

    def interrupted(*arguments):
        step = advance(*arguments[:-1], arguments[-1] and 1e-9)
        if step >= stop:
            signal.raise_signal(signal.SIGINT)
        return step

    with monkeypatch.context() as patch:
        patch.setattr(chains._native, "advance", interrupted)
        with pytest.warns(mcmc.ConvergenceWarning, match="interrupted, with 0 of 9"):
            result = mcmc.sample(gaussian, init, moments_only=moments_only, **options)
    assert not result.finished
    for draws in (None, 20):
        result.save(tmp_path / "run")
        result = mcmc.resume(mcmc.load(tmp_path / "run", device), gaussian, data=data, draws=draws)
        assert result.finished
    exactly(result._kept, whole._kept)
    exactly(result.acceptance, whole.acceptance)
    assert os.listdir(tmp_path) == ["run"]
    with pytest.raises(ValueError, match="densities differ"):
        mcmc.resume(result, gaussian, data=data | {"mean": data["mean"] + 1}, draws=30)


@pytest.mark.usefixtures("_hears_ctrl_c")
def test_a_long_run_shows_progress_and_stops_with_its_draws(device, capfd, monkeypatch):
    init, options = start(16, device), {"warmup": 0, "thin": 1000, "seed": 1}
    first = mcmc.sample(unit_gaussian, init, draws=2, **options)
    monkeypatch.setattr(chains, "_SECONDS_BEFORE_A_BAR", 0)
    advance, calls = chains._native.advance, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return advance(*arguments)

    monkeypatch.setattr(chains._native, "advance", interrupted)
    result = mcmc.sample(unit_gaussian, init, draws=200_000, **options)
    assert 2 <= result.draws.shape[1] < 200_000
    exactly(result.draws[:, :2], first.draws)
    assert "sampling" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_run_saved_in_format_1_goes_on():
    """It was stopped during warm-up."""
    saved = mcmc.load(ROOT / "tests/saved/mcmc-1.pt")
    result = mcmc.resume(saved, lambda point: unit_gaussian(point["x"] - 3) - point["s"])
    assert result.draws["x"].shape == (8, 500, 2)
    assert result.draws["x"].mean().item() == pytest.approx(3, abs=0.1)
    assert result.draws["s"].mean().item() == pytest.approx(1, abs=0.15)


def test_statistics_and_derived_quantities(device):
    def log_prob(point):
        return unit_gaussian(point["x"])

    init = {"x": start(16, device, 3)}
    result = mcmc.sample(log_prob, init, method="nuts", draws=500, target_accept=0.95, seed=1)
    stats, x = result.sample_stats, result.draws["x"]
    torch.testing.assert_close(stats["lp"], -0.5 * x.square().sum(2))
    assert (stats["energy"] + stats["lp"]).mean().item() == pytest.approx(1.5, abs=0.08)
    assert stats["acceptance_rate"].mean().item() == pytest.approx(0.95, abs=0.02)
    assert 3 <= stats["n_steps"].mean() <= 15
    assert not stats["diverging"].any()

    def predict(point, noise):
        return {"sum": point["x"].sum(), "y": dist.Normal(point["x"][0], noise).sample((2,))}

    made, again = (result.derive(predict, data=2.0, seed=3) for _ in range(2))
    torch.testing.assert_close(made["sum"], x.sum(2))
    exactly(made["y"], again["y"])
    assert (made["y"] - x[..., :1]).std().item() == pytest.approx(2, abs=0.05)
    short = mcmc.sample(log_prob, init, method="nuts", **SHORT)
    exactly(
        short.derive(lambda p: p["x"] if p["x"][0] > 0 else -p["x"])[..., 0],
        short.draws["x"][..., 0].abs(),
    )
    with pytest.raises(ValueError, match="scale"):
        short.derive(lambda point: dist.Normal(0, point["x"], validate_args=True).sample())


def test_divergences_are_marked_at_their_draws():
    result = mcmc.sample(unit_gaussian, 2, method="hmc", tuning=mcmc.Tuning(2.4, 40), **SHORT)
    exactly(result.sample_stats["diverging"].sum(1), result.divergences)
    assert 0 < result.divergences.sum() < 80


def test_random_starts_are_a_chains_own_and_avoid_bad_points():
    def log_prob(x):
        return unit_gaussian(x) + x.log().sum()

    options = {"tuning": mcmc.Tuning(1e-9), "method": "mala", "warmup": 0, "draws": 1, "seed": 2}
    starts = mcmc.sample(log_prob, 2, chains=500, **options).draws[:, 0]
    exactly(mcmc.sample(log_prob, 2, chains=2, first_chain=7, **options).draws[:, 0], starts[7:9])
    assert [starts.min(), starts.mean(), starts.max()] == pytest.approx([0, 1, 2], abs=0.06)


def test_a_loaded_run_keeps_its_bounds(tmp_path):
    limits = {"a": lambda point: (point["b"].max(), 5), "b": (torch.tensor([0.0, 1]), 2)}
    arguments = lambda point: -point["a"], {"a": (), "b": 2}
    whole = mcmc.sample(*arguments, constraints=limits, **SHORT)
    mcmc.sample(*arguments, constraints=limits, **SHORT | {"draws": 5}).save(tmp_path / "run")
    saved = mcmc.load(tmp_path / "run")
    with pytest.raises(ValueError, match="give resume the same constraints"):
        mcmc.resume(saved, arguments[0])
    resumed = mcmc.resume(saved, arguments[0], draws=20, constraints=limits)
    torch.testing.assert_close(resumed.draws, whole.draws, rtol=0, atol=0)


def test_damaged_files_are_refused(tmp_path):
    path, whole = tmp_path / "run", (ROOT / "tests/saved/mcmc-1.pt").read_bytes()
    for contents in (b"", b"text", whole[: len(whole) // 2]):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="damaged"):
            mcmc.load(path)
    saved = torch.load(ROOT / "tests/saved/mcmc-1.pt")
    for change, words in (
        ({"version": 3}, "version 3"),
        ({"state": saved["state"] | {"tallies": torch.zeros(1)}}, "tallies"),
    ):
        torch.save(saved | change, path)
        with pytest.raises(ValueError, match=words):
            mcmc.load(path)


def test_separate_modes_give_a_warning():
    init = torch.tensor([[-20.0], [20.0]]).repeat(4, 1)
    for moments_only in (False, True):
        with pytest.warns(mcmc.ConvergenceWarning, match=r"x\[0\] has R-hat"):
            mcmc.sample(
                lambda x: unit_gaussian(x.abs() - 20),
                init,
                tuning=mcmc.Tuning(0.5),
                moments_only=moments_only,
            )


def test_centred_eight_schools_gives_a_warning():
    with pytest.warns(mcmc.ConvergenceWarning, match=r"diverged.* in chain.*non-centred"):
        mcmc.sample(
            eight_schools_centred, **posterior(eight_schools_centred, "cpu")[0], chains=16, seed=1
        )


def test_few_effective_draws_give_a_warning_where_r_hat_passes():
    options = {"method": "metropolis", "tuning": mcmc.Tuning(0.65), "chains": 4}
    passed = 0
    for seed in range(30):
        with warnings.catch_warnings(record=True, action="always") as caught:
            summary = mcmc.sample(unit_gaussian, 1, **options, seed=seed).summary()
        if summary.r_hat <= 1.01:
            passed += bool(summary.ess < 400)
            expected = [f"x[0] has ESS {float(summary.ess):.0f}"] * (summary.ess < 400)
            assert len(caught) == len(expected)
            assert all(text in str(caught[0].message) for text in expected)
    assert passed


def test_a_stuck_chain_is_named():
    init = torch.zeros(4, 1).index_fill_(0, torch.tensor(2), 50)

    def log_prob(x):
        return torch.logaddexp(unit_gaussian(x), unit_gaussian((x - 50) * 1e5))

    with pytest.warns(mcmc.ConvergenceWarning, match=r"[Ss]tuck.*: chain 2\b"):
        mcmc.sample(log_prob, init, method="metropolis", tuning=mcmc.Tuning(1.0), seed=1)


@pytest.mark.parametrize(("count", "draws"), [(4, 1000), (7, 101), (3, 9), (2, 4)])
@pytest.mark.parametrize("method", ["metropolis", "hmc"])
def test_the_summary_is_arvizs(method, count, draws):
    arviz = pytest.importorskip("arviz")
    data = correlated("cpu")[0]
    result = mcmc.sample(gaussian, start(count, "cpu"), data=data, method=method, draws=draws)
    summary, converted = result.summary(), result.to_arviz()
    assert summary.r_hat.tolist() == pytest.approx(arviz.rhat(converted)["x"].values.tolist(), 1e-4)
    assert summary.ess.tolist() == pytest.approx(arviz.ess(converted)["x"].values.tolist(), 1e-4)
    for ours, theirs in (
        (summary.ess_tail, arviz.ess(converted, method="tail")),
        (summary.mcse, arviz.mcse(converted)),
    ):
        assert draws < 10 or ours.tolist() == pytest.approx(theirs["x"].values.tolist(), 1e-3)
    levels = torch.tensor([0.05, 0.5, 0.95], dtype=torch.float64)
    due = result.draws.double().flatten(0, 1).quantile(levels, 0)
    torch.testing.assert_close(torch.stack([summary.q5, summary.median, summary.q95]), due)
    assert converted.sample_stats["diverging"].shape == (count, draws)
    torch.testing.assert_close(summary.sd, result.draws.double().std((0, 1)))
    assert str(summary).splitlines()[-1].startswith("x[3]")


@pytest.mark.parametrize(("count", "draws"), [(2, 1000), (4, 500), (64, 101), (40, 40), (3, 9)])
@pytest.mark.parametrize("disagreement", [0, 0.1, 0.15, 0.3])
def test_the_warnings_r_hat_is_arvizs_where_it_matters(count, draws, disagreement, device):
    arviz = pytest.importorskip("arviz")
    x = torch.randn(count, draws, 7) + disagreement * torch.randn(count, 1, 7)
    a, b, c, d, e, f, g = x.unbind(2)
    modes = 1e3 * torch.randint(2, (count, draws))
    x = torch.stack([a, (3 * b).exp(), c / a, 1e4 + d, e.round(), f + modes, 1e-30 * g.erf()], 2)
    right = torch.from_numpy(arviz.rhat(arviz.convert_to_dataset(x.numpy()))["x"].values)
    r_hats = diagnostics.rank_r_hats(x.to(device), 1.01).cpu()
    assert torch.equal(r_hats > 1.01, right > 1.01)
    assert ((r_hats - right).abs() < torch.where(right > 1.01, 1e-4 * right, 1e-3)).all()


@pytest.mark.parametrize(
    ("error", "words", "change"),
    [
        (MemoryError, "moments_only", {"draws": 10**11}),
        (ValueError, "method is one of", {"method": "gibbs"}),
        (ValueError, "thin is from 1", {"thin": 0}),
        (TypeError, "draws is an int", {"draws": 1e3}),
        (ValueError, "seed is from 0", {"seed": -1}),
        (TypeError, "float32 or float64", {"init": torch.zeros(2, 2, dtype=torch.long)}),
        (ValueError, "none that is empty", {"init": torch.zeros(0, 2)}),
        (ValueError, "differs", {"init": {"a": torch.zeros(2), "b": torch.zeros(3)}}),
        (
            ValueError,
            "names 'b'",
            {"init": {"a": torch.zeros(2)}, "constraints": {"b": "positive"}},
        ),
        (ValueError, "no room", {"constraints": (1, 1)}),
        (ValueError, "not 'sphere'", {"constraints": "sphere"}),
        (ValueError, "not Boolean", {"constraints": dist.constraints.boolean}),
        (ValueError, "a square matrix", {"constraints": "corr_cholesky"}),
        (ValueError, "chain 0 starts at a value", {"constraints": "simplex"}),
        (ValueError, r"shape \(3,\) does not fit", {"constraints": (torch.zeros(3), None)}),
        (ValueError, "read 'b'", {"init": {"a": ()}, "constraints": {"a": lambda p: p["b"]}}),
        (ValueError, "target_accept", {"target_accept": 1.0}),
        (ValueError, "chains is 3", {"chains": 3}),
        (TypeError, "only tensors or only shapes", {"init": {"a": torch.zeros(2), "b": ()}}),
        (ValueError, "100 random starts", {"init": 1, "log_prob": lambda x: (x - 9).log()}),
        (ValueError, "positive diagonal", {"tuning": mcmc.Tuning(1, scale=torch.zeros(2))}),
        (TypeError, "one floating-point value", {"log_prob": lambda x: -x}),
        (RuntimeError, "size", {"log_prob": lambda x: x @ torch.ones(3)}),
    ],
)
def test_bad_requests(error, words, change):
    with pytest.raises(error, match=words):
        mcmc.sample(**{"log_prob": unit_gaussian, "init": torch.zeros(2, 2)} | change)
