"""R-hat and effective sample size, after Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

from __future__ import annotations

import math

import numpy
import torch

Tensor = torch.Tensor

FEWEST_DRAWS = 4
# A histogram stands in for ranks, given enough draws and only a small share of them in any one bin.
# That moves an R-hat near 1 by well under _ESTIMATE_ERROR.
_BINS, _FEWEST_BINNED, _FULLEST_BIN, _ESTIMATE_ERROR = 4096, 1500, 0.01, 2e-3
_VALUES_AT_ONCE = 2**23
# The means of a chain's batches give a rough effective size, which may be _ROUGHNESS times too
# large. At most _MOST_MEASURED coordinates then get an exact one.
_BATCHES, _MOST_MEASURED, _ROUGHNESS = 10, 3, 2


def r_hat_of(means: Tensor, variances: Tensor, draws: int) -> Tensor:
    """From each chain's mean and variance, along the first axis."""
    if len(means) < 2:
        return means[0] * math.nan
    return ((draws - 1) / draws + means.var(0) / variances.mean(0)).sqrt()


def _halves(draws: Tensor) -> tuple[Tensor, Tensor]:
    half = draws.shape[1] // 2
    return draws[:, :half], draws[:, -half:]


def _scores_of_ties(counts: Tensor) -> Tensor:
    """From the sizes of groups of equal values, in order along the last axis: each one's score."""
    ranks = counts.cumsum(-1).double() - (counts - 1).double() / 2
    scores: Tensor = torch.special.ndtri((ranks - 3 / 8) / (counts.sum(-1, True).double() + 1 / 4))
    return scores


def _normal_scores(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of the ranks, which are averaged among ties. Also gives the median."""
    ordered, order = values.flatten().sort()
    counts = ordered.unique_consecutive(return_counts=True)[1]
    scores = _scores_of_ties(counts).repeat_interleave(counts)
    median = (ordered[(len(order) - 1) // 2] + ordered[len(order) // 2]) / 2
    return torch.empty_like(scores).scatter_(0, order, scores).view(values.shape), median


def _plain_r_hat(chains: Tensor) -> Tensor:
    return r_hat_of(chains.mean(1), chains.var(1), chains.shape[1])


def _effective_size(chains: Tensor) -> float:
    """Sums autocorrelations by Geyer's initial monotone sequence."""
    length, means = chains.shape[1], chains.mean(1, keepdim=True)
    power = torch.fft.rfft(chains - means, 2 * length).abs().square().mean(0)
    covariance = torch.fft.irfft(power, 2 * length)[:length] / length
    within, pooled = covariance[0] * length / (length - 1), covariance[0] + means.var()
    if not pooled > 0:
        return math.nan
    correlation = (1 - (within - covariance) / pooled).cpu()
    correlation[0] = 1
    pairs = correlation[: 2 * max((length - 1) // 2, 1)].view(-1, 2).sum(1)
    last = min(int((pairs > 0).long().cumprod(0).sum()), len(pairs) - 1)
    rest = correlation[2 * last] if pairs[last] >= 0 else correlation[2 * last].clamp(min=0)
    time = -1 + 2 * pairs[:last].cummin(0).values.sum() + rest
    return chains.numel() / max(float(time), 1 / math.log10(chains.numel()))


def _r_hat_and_scores(draws: Tensor) -> tuple[Tensor, Tensor]:
    halves = torch.cat(_halves(draws))
    bulk, median = _normal_scores(halves)
    tails, _ = _normal_scores((halves.double() - median).abs())
    return torch.maximum(_plain_r_hat(bulk), _plain_r_hat(tails)), bulk


def _binned_r_hats(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of [coordinates, half chains, draws] with a spread near 1: R-hats of ranks in which a bin's
    values tie, and the medians. An R-hat that cannot be trusted is infinite."""
    per_radian = (_BINS - 1) / math.pi
    bins = values.atan().mul_(per_radian).add_(_BINS / 2).nan_to_num_().long().flatten(1)
    counts = bins.new_zeros(len(bins), _BINS).scatter_add_(
        1, bins, bins.new_ones(()).expand_as(bins)
    )
    scores = _scores_of_ties(counts).float().gather(1, bins).view(values.shape)
    means = scores.mean(2, keepdim=True)
    variances = scores.sub_(means).square_().sum(2) / (values.shape[2] - 1)
    r_hats = r_hat_of(means[..., 0].T, variances.T, values.shape[2])
    middle = (counts.cumsum(1) < bins.shape[1] / 2).sum(1)
    medians = ((middle + 0.5 - _BINS / 2) / per_radian).tan()
    trusted = (counts.amax(1) <= _FULLEST_BIN * bins.shape[1]) & (bins.shape[1] >= _FEWEST_BINNED)
    return r_hats.where(trusted, math.inf), medians


def _estimated_r_hats(draws: Tensor) -> Tensor:
    values = torch.cat([half.permute(2, 0, 1) for half in _halves(draws)], 1).contiguous()
    few = values.flatten(1)[:, :: max(values[0].numel() // 256, 1)]
    centres = few.median(1, keepdim=True).values
    spreads = (few - centres).abs().median(1, keepdim=True).values
    values = values.sub_(centres[..., None]).div_(spreads[..., None]).float()
    bulk, medians = _binned_r_hats(values)
    return torch.maximum(bulk, _binned_r_hats(values.sub_(medians[:, None, None]).abs_())[0])


def rank_r_hats(draws: Tensor, exact_from: float) -> Tensor:
    """Of [chains, draws, coordinates]: each coordinate's rank-normalised split R-hat. Sorting takes
    longer than sampling, so one that is clearly under `exact_from` is estimated by a histogram."""
    at_once = max(_VALUES_AT_ONCE // max(draws[..., 0].numel(), _BINS), 1)
    r_hats = torch.cat([_estimated_r_hats(part) for part in draws.split(at_once, 2)]).double()
    for place in (~(r_hats < exact_from - _ESTIMATE_ERROR)).nonzero()[:, 0].tolist():
        r_hats[place] = _r_hat_and_scores(draws[..., place])[0]
    return r_hats


def rank_diagnostics(draws: Tensor) -> tuple[float, float]:
    """Of one coordinate's [chains, draws]: that R-hat, and the bulk effective size."""
    if draws.shape[1] < FEWEST_DRAWS:
        return math.nan, math.nan
    r_hat, bulk = _r_hat_and_scores(draws)
    return float(r_hat), _effective_size(bulk)


def scarcest(draws: Tensor, enough: float) -> tuple[float, int]:
    """Of [chains, draws, coordinates]: the least bulk effective size, and its coordinate. Only the
    few that batch means put nearest to `enough` are measured, so it is infinite if none is near."""
    length = max(draws.shape[1] // _BATCHES, 1)
    means = draws.unfold(1, length, length).mean(3).flatten(0, 1)
    rough = len(means) * draws.flatten(0, 1).var(0) / means.var(0)
    sizes, places = rough.nan_to_num(math.inf).topk(min(_MOST_MEASURED, len(rough)), largest=False)
    near = places[sizes < _ROUGHNESS * enough].tolist()
    found = [(rank_diagnostics(draws[..., at])[1], at) for at in near]
    return min(found, default=(math.inf, 0))


def quantiles(draws: Tensor) -> list[float]:
    """At 5%, 50% and 95%."""
    if not draws.numel():
        return [math.nan] * 3
    return numpy.quantile(draws.cpu().numpy(), [0.05, 0.5, 0.95]).tolist()  # type: ignore[no-any-return]


def split_size(draws: Tensor) -> float:
    """The effective size for the mean of these very values."""
    if draws.shape[1] < FEWEST_DRAWS:
        return math.nan
    return _effective_size(torch.cat(_halves(draws)).double())
