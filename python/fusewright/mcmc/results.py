"""What a run returns."""

from __future__ import annotations

import inspect
import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.core.tables import table
from fusewright.mcmc import diagnostics
from fusewright.mcmc import state as states
from fusewright.mcmc.space import Point
from fusewright.mcmc.state import ACCEPTANCE, DIVERGENCES, State, Tuning

Tensor = torch.Tensor

_MOST_ROWS = 100
_MOST_R_HAT = 1.01
# A chain is stuck if it accepts less than this share of what the median chain does, or hardly ever.
_STUCK_SHARE, _LEAST_ACCEPTANCE = 0.2, 0.01
_MOST_NAMED = 8
_REMEDY = (
    "The draws may be biased. Declare each parameter's constraint, write a hierarchical model in "
    "its non-centred form (theta = mu + tau * z), or run a longer warm-up"
)


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Each field has the form of one point, in float64 on the CPU. It prints as a table."""

    mean: Point
    sd: Point
    r_hat: Point
    ess: Point
    _labels: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        columns = [
            torch.cat([x.flatten() for x in (each.values() if isinstance(each, dict) else [each])])
            for each in (self.mean, self.sd, self.r_hat, self.ess)
        ]
        figures = torch.stack(columns, 1)[:_MOST_ROWS].tolist()
        rows = [
            [label, f"{mean:.4g}", f"{sd:.4g}", f"{r_hat:.3f}", f"{ess:,.0f}"]
            for label, (mean, sd, r_hat, ess) in zip(self._labels, figures, strict=False)
        ]
        hidden = len(self._labels) - len(rows)
        return table([["", "mean", "sd", "r_hat", "ess"], *rows]) + f"\nand {hidden} more" * bool(
            hidden
        )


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
    def tuning(self) -> Tuning:
        return self._state.unpacked_tuning()

    @property
    def finished(self) -> bool:
        """False if Ctrl-C stopped the run."""
        return self._state.step == self._state.steps

    def _from_moments(self) -> Tensor:
        count, (means, squares) = self._state.drawn, self._kept.unbind(1)
        if not count:
            return means.new_full((4, means.shape[1]), math.nan)
        between = (means - means.mean(0)).square().sum(0)
        variance = (squares.sum(0) + count * between) / (count * len(means) - 1)
        r_hat = diagnostics.r_hat_of(means, squares / (count - 1), count)
        ess = len(means) * variance / (between / (len(means) - 1))
        return torch.stack([means.mean(0), variance.sqrt(), r_hat, ess])

    def _from_draws(self) -> Tensor:
        rows = []
        for draws in self._kept.unbind(2):
            wide = draws.double()
            sd = float(wide.std()) if wide.numel() > 1 else math.nan
            rows.append([float(wide.mean()), sd, *diagnostics.rank_diagnostics(draws)])
        return torch.tensor(rows, dtype=torch.float64, device="cpu").T

    def summary(self) -> Summary:
        """The mean, sd, rank-normalised split R-hat and bulk effective sample size."""
        figures = self._from_moments() if self._state.moments_only else self._from_draws()
        mean, sd, r_hat, ess = map(self._state.space.unflatten, figures.cpu().contiguous())
        return Summary(mean, sd, r_hat, ess, self._state.space.labels())

    def _doubts(self) -> list[str]:
        state, doubts = self._state, []
        if not self.finished:
            doubts.append(f"the run was interrupted, with {state.drawn} of {state.draws} draws")
        if state.drawn < diagnostics.FEWEST_DRAWS:
            return doubts
        if not state.moments_only or len(self._kept) > 1:
            r_hat = (
                self._from_moments()[2]
                if state.moments_only
                else diagnostics.rank_r_hats(self._kept, _MOST_R_HAT)
            )
            worst, place = r_hat.nan_to_num(math.inf, math.inf).max(0)
            if worst > _MOST_R_HAT:
                label = state.space.labels()[int(place)]
                doubts.append(f"the chains have not converged: {label} has R-hat {worst:.3f}")
        doubts += self._troubled_chains()
        return [*doubts, _REMEDY] if len(doubts) > (not self.finished) else doubts

    def _troubled_chains(self) -> list[str]:
        tallies, troubles = self._tallies.cpu(), []
        divergences, accepted = tallies[:, DIVERGENCES], tallies[:, ACCEPTANCE]
        if self._state.method == "hmc" and (count := int(divergences.sum())):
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

    def to_arviz(self) -> Any:
        """The draws as the posterior of ArviZ's container. A point that is one tensor is "x"."""
        try:
            import arviz
        except ImportError as error:
            raise ImportError("to_arviz needs ArviZ: pip install arviz") from error
        draws = self.draws
        named = draws if isinstance(draws, dict) else {"x": draws}
        posterior = {name: x.cpu().numpy() for name, x in named.items()}
        if "posterior" in inspect.signature(arviz.from_dict).parameters:
            return arviz.from_dict(posterior=posterior)
        return arviz.from_dict({"posterior": posterior})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the draws and all that `resume` needs, but for the density and its data."""
        states.save(self._state, path)

    def __repr__(self) -> str:
        state = self._state
        return f"<Result of {state.method}: {len(state.position)} chains of {state.drawn} draws>"


def load(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Result:
    """Reads what `Result.save` wrote. No code in the file is run."""
    state = states.load(path)
    for name in ("position", "tallies", "kept"):
        setattr(state, name, getattr(state, name).to(device).contiguous())
    return Result(state)
