"""R-hat and effective sample size, after Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021)."""

from __future__ import annotations

import math

import torch

Tensor = torch.Tensor

FEWEST_DRAWS = 4


def r_hat_of(means: Tensor, variances: Tensor, draws: int) -> Tensor:
    """From each chain's mean and variance, along the first axis."""
    if len(means) < 2:
        return means[0] * math.nan
    return ((draws - 1) / draws + means.var(0) / variances.mean(0)).sqrt()


def _halves(draws: Tensor) -> tuple[Tensor, Tensor]:
    half = draws.shape[1] // 2
    return draws[:, :half], draws[:, -half:]


def _normal_scores(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of the ranks, which are averaged among ties. Also gives the median."""
    ordered, order = values.flatten().sort()
    counts = ordered.unique_consecutive(return_counts=True)[1]
    ranks = counts.cumsum(0).double() - (counts - 1).double() / 2
    scores = torch.special.ndtri((ranks - 3 / 8) / (len(order) + 1 / 4)).repeat_interleave(counts)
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


def rank_r_hats(draws: Tensor) -> Tensor:
    """Of [chains, draws, coordinates]: each coordinate's rank-normalised split R-hat."""
    return torch.stack([_r_hat_and_scores(each)[0] for each in draws.unbind(2)])


def rank_diagnostics(draws: Tensor) -> tuple[float, float]:
    """Of one coordinate's [chains, draws]: that R-hat, and the bulk effective size."""
    if draws.shape[1] < FEWEST_DRAWS:
        return math.nan, math.nan
    r_hat, bulk = _r_hat_and_scores(draws)
    return float(r_hat), _effective_size(bulk)
