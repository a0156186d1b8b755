"""Counts: a mean trained with the Poisson loss, and quantiles of a negative binomial around it.

The variance is `mean + dispersion * mean**2`.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import FloatArray, IntArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.distribution import (
    DecodingInputs,
    Distribution,
    LossName,
    QuantileLevels,
    TrainingLabels,
)
from tinymesh.fold.distributions.link_function import LinkFunction, LossInputs
from tinymesh.fold.evaluation.metrics import DEFAULT_QUANTILE_LEVELS, Forecast

DISPERSION_GRID = np.geomspace(1e-6, 100, 49)
SCALE_GRID = np.geomspace(1e-6, 1e4, 241)
POWER_GRID = np.linspace(0, 1, 17)
LOG_MEAN_BIN_WIDTH = 0.25
STEP_GROUPS_PER_DOUBLING = 3
"""Distant steps ahead have similar errors, so they share a dispersion in groups of geometrically growing size."""

MAX_QUANTILE_MEAN = 10**7
"""Quantiles take time linear in the mean. This limit is 100 times the largest count label."""

MASS_CHUNK_SIZE = 2**18
MEAN_OFFSET = 0.01
MAX_COUNT = 100_000


@frozen
class NegativeBinomial(Distribution):
    """The head outputs the residual of the log mean. The dispersion of each step ahead is fitted after training."""

    name: ClassVar[str] = "negative_binomial"

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        return DEFAULT_QUANTILE_LEVELS if requested is None else requested

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return evolve(LinkFunction.fit_logarithmic(training.labels, MEAN_OFFSET), output_scale=1.0)

    @override
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        return "poisson"

    @override
    def create_loss_inputs(self, loss: LossName | None, link: LinkFunction, training: TrainingLabels) -> LossInputs:
        return LossInputs.from_columns(training.labels, training.anchor + MEAN_OFFSET, exponential=True)

    @override
    def fit_dispersion(self, predict: Callable[[], FloatArray], labels: FloatArray, ahead: IntArray) -> FloatArray:
        return fit_step_dispersions(predict(), labels, ahead).ravel()

    @override
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        mean = inputs.link_function.apply_residual(outputs[:, 0], inputs.anchor) + MEAN_OFFSET
        levels = inputs.quantile_levels
        if not (len(inputs.dispersion) and levels):
            return Forecast(mean)
        dispersion = compute_dispersion(mean, *select_step_parameters(inputs.dispersion, inputs.ahead))
        return Forecast(mean, compute_count_quantiles(mean, dispersion, levels), levels)


def compute_dispersion(mean: FloatArray, scale: FloatArray | float, power: FloatArray | float = 0.0) -> FloatArray:
    """Return `scale * mean**-power`, clipped to the grid. With `power` 1 the variance is proportional to `mean`."""
    return np.clip(scale * np.maximum(mean, MEAN_OFFSET) ** -power, DISPERSION_GRID[0], DISPERSION_GRID[-1])


def select_step_parameters(parameters: FloatArray, ahead: IntArray) -> FloatArray:
    """Return the arguments of `compute_dispersion` for each of `ahead`. Up to two `parameters` serve all steps."""
    if len(parameters) <= 2:
        return parameters
    return parameters.reshape(-1, 2).take(ahead - 1, 0, mode="clip").T


def fit_step_dispersions(mean: FloatArray, counts: FloatArray, ahead: IntArray) -> FloatArray:
    """Return `[steps, 2]`: `fit_dispersion` for each step up to the maximum of `ahead`, in which 0 counts as 1."""
    step_groups = np.floor(STEP_GROUPS_PER_DOUBLING * np.log2(np.arange(ahead.max(initial=1)) + 1))
    sample_groups = step_groups[np.maximum(ahead, 1) - 1]
    groups = np.unique(sample_groups)
    masks = (sample_groups == group for group in groups)
    parameters = np.array([fit_dispersion(mean[mask], counts[mask]) for mask in masks])
    return parameters.take(groups.searchsorted(step_groups), 0)


def fit_dispersion(mean: FloatArray, counts: FloatArray) -> FloatArray:
    """Return the maximum likelihood `[scale, power]` for `counts`. Samples in one bin of `mean` share a dispersion."""
    log_mean = np.log(np.maximum(mean, MEAN_OFFSET))
    bins = np.floor(log_mean / LOG_MEAN_BIN_WIDTH)
    log_likelihood = np.zeros((len(POWER_GRID), len(SCALE_GRID)))
    for bin_index in np.unique(bins):
        in_bin = bins == bin_index
        dispersions = compute_dispersion(np.exp(log_mean[in_bin].mean(keepdims=True)), SCALE_GRID, POWER_GRID[:, None])
        grid_likelihoods = compute_log_likelihoods(mean[in_bin], counts[in_bin])
        log_likelihood += np.interp(np.log(dispersions), np.log(DISPERSION_GRID), grid_likelihoods)
    power_index, scale_index = np.unravel_index(log_likelihood.argmax(), log_likelihood.shape)
    return np.array([SCALE_GRID[scale_index], POWER_GRID[power_index]])


def compute_log_likelihoods(mean: FloatArray, counts: FloatArray) -> list[float]:
    """Return the log-likelihood of `counts` at each point of `DISPERSION_GRID`, up to a constant."""
    exceedance_counts = np.cumsum(np.bincount(counts.astype(np.int64))[::-1])[::-1][1:]

    def compute_log_likelihood(dispersion: float) -> float:
        log_gamma_terms = exceedance_counts * np.log1p(dispersion * np.arange(len(exceedance_counts)))
        return float(log_gamma_terms.sum() - ((counts + 1 / dispersion) * np.log1p(dispersion * mean)).sum())

    return list(map(compute_log_likelihood, DISPERSION_GRID))


def compute_count_quantiles(mean: FloatArray, dispersion: FloatArray | float, levels: Sequence[float]) -> FloatArray:
    """Return `[len(mean), len(levels)]`: the smallest count whose cumulative probability reaches each level.

    >>> compute_count_quantiles(np.array([0.1, 4.0]), 1e-3, (0.1, 0.5, 0.9)).tolist()
    [[0.0, 0.0, 0.0], [2.0, 4.0, 7.0]]
    """
    if (mean > MAX_QUANTILE_MEAN).any():
        raise InputError(f"a count's forecast mean must be at most {MAX_QUANTILE_MEAN:,}, got {np.nanmax(mean):.3g}")
    quantiles = np.zeros((len(mean), len(levels)))
    rows = np.arange(len(mean))
    alpha = np.broadcast_to(dispersion, len(mean))[:, None]
    mean = mean[:, None]
    log_mass = -np.log1p(alpha * mean) / alpha
    cumulative = np.exp(log_mass)
    first_count = 0
    while (is_active := cumulative[:, -1] < max(levels)).any():
        rows, mean, alpha, log_mass, cumulative = (
            array[is_active] for array in (rows, mean, alpha, log_mass[:, -1:], cumulative[:, -1:])
        )
        # The block of counts doubles, so that a large mean needs few iterations.
        counts = first_count + np.arange(max(min(first_count + 4, MASS_CHUNK_SIZE // len(rows)), 1))
        log_mass = log_mass + np.log(mean * (1 + alpha * counts) / ((1 + alpha * mean) * (counts + 1))).cumsum(1)
        cumulative = np.hstack([cumulative, np.exp(log_mass)]).cumsum(1)
        first_count += len(counts)
        quantiles[rows] += np.stack([(cumulative[:, :-1] < level).sum(1) for level in levels], 1)
    return quantiles
