"""What a run returns."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.core.tables import table
from fusewright.core.trees import tensors_in
from fusewright.mcmc import diagnostics
from fusewright.mcmc import state as states
from fusewright.mcmc.derived import derived
from fusewright.mcmc.space import Point
from fusewright.mcmc.state import ACCEPTANCE, DIVERGENCES, STATISTICS, State, Tuning

Tensor = torch.Tensor

_MOST_ROWS = 100
_MOST_R_HAT = 1.01
# The R-hat of fewer chains is often small by chance, so their effective size is checked too.
_ENOUGH_CHAINS, _LEAST_ESS = 16, 400
# A chain is stuck if it accepts less than this share of what the median chain does, or hardly ever.
_STUCK_SHARE, _LEAST_ACCEPTANCE = 0.2, 0.01
_MOST_NAMED = 8
_REMEDY = (
    "The draws may be biased. Declare each parameter's constraint, write a hierarchical model in "
    "its non-centred form (theta = mu + tau * z), raise target_accept, run a longer warm-up, or "
    "sample in float64"
)
# A summary's columns, and how each prints.
_COLUMNS = {
    **dict.fromkeys(["mean", "sd", "q5", "median", "q95"], ".4g"),
    "mcse": ".2g",
    "r_hat": ".3f",
    "ess": ",.0f",
    "ess_tail": ",.0f",
}


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Each field has the form of one point, in float64 on the CPU. It prints as a table."""

    mean: Point
    sd: Point
    q5: Point
    median: Point
    q95: Point
    mcse: Point
    r_hat: Point
    ess: Point
    ess_tail: Point
    _labels: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        columns = [torch.cat([x.flatten() for x in tensors_in(getattr(self, n))]) for n in _COLUMNS]
        figures = torch.stack(columns, 1)[:_MOST_ROWS].tolist()
        rows = [
            [label, *map(format, row, _COLUMNS.values())]
            for label, row in zip(self._labels, figures, strict=False)
        ]
        hidden = len(self._labels) - len(rows)
        return table([["", *_COLUMNS], *rows]) + f"\nand {hidden} more" * bool(hidden)


class Result:
    """Made by `sample`, `resume` and `load`."""

    def __init__(self, state: State) -> None:
        assert state.kept is not None
        assert state.tallies is not None
        self._state, self._kept, self._tallies = state, state.kept, state.tallies

    @property
    def draws(self) -> Point:
        """`(chains, draws, ...)`, or a dict of such."""
        if self._state.moments_only:
            raise ValueError("a run with moments_only=True keeps no draws: use summary()")
        return self._state.space.unflatten(self._kept)

    @property
    def acceptance(self) -> Tensor:
        """Each chain's mean acceptance probability after warm-up."""
        return self._tallies[:, ACCEPTANCE] / max(self._state.step - self._state.warmup, 0)

    @property
    def divergences(self) -> Tensor:
        """How many of each chain's steps diverged after warm-up."""
        return self._tallies[:, DIVERGENCES].long()

    @property
    def sample_stats(self) -> dict[str, Tensor]:
        """Of the step that made each draw, as `(chains, draws)` under ArviZ's names."""
        if self._state.statistics is None:
            raise ValueError("a run with moments_only=True keeps no draws: use summary()")
        found = dict(zip(STATISTICS, self._state.statistics.unbind(2), strict=True))
        counts = torch.nn.functional.pad(found["diverging"], (1, 0))
        return found | {"diverging": counts.diff() > 0}

    def derive(
        self, function: Callable[..., Any], *, data: Any = None, seed: int | None = None
    ) -> Any:
        """Applies a function to each draw: a derived quantity, or a predictive draw.

        Args:
            function: Takes one point, and `data` if that is given. Returns tensors, in any
                containers, each of which gains the axes `(chains, draws)`.
            data: Its second argument.
            seed: For what it draws. By default, PyTorch's generator is used as it stands.
        """
        return derived(function, self.draws, () if data is None else (data,), seed)

    @property
    def tuning(self) -> Tuning:
        return self._state.unpacked_tuning()

    @property
    def finished(self) -> bool:
        """False if Ctrl-C stopped the run."""
        return self._state.step == self._state.steps

    def _from_moments(self) -> dict[str, Tensor]:
        count, (means, squares) = self._state.drawn, self._kept.unbind(1)
        unknown = dict.fromkeys(_COLUMNS, means[0] * math.nan)
        if not count:
            return unknown
        between = (means - means.mean(0)).square().sum(0)
        variance = (squares.sum(0) + count * between) / (count * len(means) - 1)
        r_hat = diagnostics.r_hat_of(means, squares / (count - 1), count)
        ess = len(means) * variance / (between / (len(means) - 1))
        known = {"mean": means.mean(0), "sd": variance.sqrt(), "r_hat": r_hat, "ess": ess}
        return unknown | known | {"mcse": (variance / ess).sqrt()}

    def _from_draws(self) -> dict[str, Tensor]:
        rows = []
        for draws in self._kept.unbind(2):
            wide = draws.double()
            sd = float(wide.std()) if wide.numel() > 1 else math.nan
            low, median, high = diagnostics.quantiles(wide)
            mcse = sd / math.sqrt(diagnostics.split_size(wide))
            tail = min(diagnostics.split_size(wide <= end) for end in (low, high))
            ranked = diagnostics.rank_diagnostics(draws)
            rows.append([float(wide.mean()), sd, low, median, high, mcse, *ranked, tail])
        figures = torch.tensor(rows, dtype=torch.float64, device="cpu").T
        return dict(zip(_COLUMNS, figures, strict=True))

    def summary(self) -> Summary:
        """Moments and quantiles, the mean's Monte Carlo error, R-hat and effective sample sizes."""
        figures = self._from_moments() if self._state.moments_only else self._from_draws()
        space = self._state.space
        points = {name: space.unflatten(x.cpu().contiguous()) for name, x in figures.items()}
        return Summary(**points, _labels=space.labels())

    def _doubts(self) -> list[str]:
        state, doubts = self._state, []
        if not self.finished:
            doubts.append(f"the run was interrupted, with {state.drawn} of {state.draws} draws")
        if state.drawn < diagnostics.FEWEST_DRAWS:
            return doubts
        if not state.moments_only or len(self._kept) > 1:
            doubts += self._poor_mixing()
        doubts += self._troubled_chains()
        return [*doubts, _REMEDY] if len(doubts) > (not self.finished) else doubts

    def _poor_mixing(self) -> list[str]:
        state = self._state
        places = state.space.varies().nonzero()[:, 0]
        if state.moments_only:
            r_hat = self._from_moments()["r_hat"][places]
        else:
            kept = self._kept if len(places) == state.space.values else self._kept[..., places]
            r_hat = diagnostics.rank_r_hats(kept, _MOST_R_HAT)
        worst, place = r_hat.nan_to_num(math.inf, math.inf).max(0)
        if worst > _MOST_R_HAT:
            label = state.space.labels()[int(places[int(place)])]
            return [f"the chains have not converged: {label} has R-hat {worst:.3f}"]
        if not state.moments_only and len(kept) < _ENOUGH_CHAINS:
            size, scarce = diagnostics.scarcest(kept, _LEAST_ESS)
            if size < _LEAST_ESS:
                label = state.space.labels()[int(places[scarce])]
                return [f"more chains or draws are needed: {label} has ESS {size:.0f}"]
        return []

    def _troubled_chains(self) -> list[str]:
        tallies, troubles = self._tallies.cpu(), []
        divergences, accepted = tallies[:, DIVERGENCES], tallies[:, ACCEPTANCE]
        if self._state.method in ("hmc", "nuts") and (count := int(divergences.sum())):
            chains = self._named(divergences > 0)
            troubles.append(
                f"after warm-up, {count} of the trajectories diverged or left the support, "
                f"in {chains}"
            )
        steps = self._state.step - self._state.warmup
        stuck = accepted < max(_STUCK_SHARE * float(accepted.median()), _LEAST_ACCEPTANCE * steps)
        return troubles + [f"stuck, with hardly any step accepted: {self._named(stuck)}"] * bool(
            stuck.any()
        )

    @staticmethod
    def _named(chosen: Tensor) -> str:
        numbers = chosen.nonzero().flatten().tolist()
        more = f" and {len(numbers) - _MOST_NAMED} more" * (len(numbers) > _MOST_NAMED)
        return f"chain{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_NAMED]))}{more}"

    def to_arviz(self, **groups: Mapping[str, Tensor]) -> Any:
        """The draws and their statistics in ArviZ's container. A point that is one tensor is "x".

        Args:
            groups: Dicts from `derive`, under the names of ArviZ's groups, such as `posterior` and
                `posterior_predictive`.
        """
        try:
            import arviz
        except ImportError as error:
            raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
        draws = self.draws
        own = {"posterior": draws if isinstance(draws, dict) else {"x": draws}}
        own["sample_stats"] = self.sample_stats
        arrays = {
            group: {
                name: x.cpu().numpy()
                for name, x in {**own.get(group, {}), **groups.get(group, {})}.items()
            }
            for group in own | groups
        }
        if "posterior" in inspect.signature(arviz.from_dict).parameters:
            return arviz.from_dict(**arrays)
        return arviz.from_dict(arrays)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the draws and all that `resume` needs, but for the density and its data."""
        states.save(self._state, path)

    def __repr__(self) -> str:
        state = self._state
        return f"<Result of {state.method}: {len(state.position)} chains of {state.drawn} draws>"


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Result:
    """Reads what `Result.save` wrote. No code in the file is run."""
    state = states.load(path)
    for name in ("position", "tallies", "kept", "statistics")[: 4 - state.moments_only]:
        setattr(state, name, getattr(state, name).to(device).contiguous())
    return Result(state)
