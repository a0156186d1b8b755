"""Quantile regression: the head outputs one residual of the anchor for each quantile level."""

from abc import abstractmethod
from typing import ClassVar, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.distributions.distribution import (
    DecodingInputs,
    Distribution,
    LossName,
    QuantileLevels,
    TrainingLabels,
)
from tinymesh.fold.distributions.link_function import OFFSET_DIVISOR, LinkFunction, LossInputs
from tinymesh.fold.evaluation.metrics import Forecast

MEDIAN = 0.5
ANCHOR_ERRORS_PER_OUTPUT = 4
MIN_OUTPUT_SCALE = 0.05


class QuantileRegression(Distribution):
    """Quantiles trained with the pinball loss, or a point forecast trained with the Huber loss.

    Decoding is branch-free arithmetic, so a stream can compile it to scalar code.
    """

    __slots__ = ()
    name: ClassVar[str] = "quantiles"

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        return default if requested is None else requested

    @override
    def get_output_levels(self, levels: QuantileLevels) -> QuantileLevels:
        return tuple(sorted({*levels, MEDIAN})) if levels else ()

    @override
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        return "pinball" if levels else "huber"

    @override
    def create_loss_inputs(self, loss: LossName | None, link: LinkFunction, training: TrainingLabels) -> LossInputs:
        if loss is None:
            return link.create_scaled_loss_inputs(training.labels, training.anchor, 1.0)
        if loss == "huber" or link.offset is None:
            return link.create_residual_loss_inputs(training.labels, training.anchor)
        return link.create_scaled_loss_inputs(training.labels, training.anchor, self.get_pinball_unit(training))

    @override
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        levels = inputs.quantile_levels
        output_levels = self.get_output_levels(levels) or (MEDIAN,)
        values = inputs.link_function.apply_residual(outputs[:, : len(output_levels)], inputs.anchor[:, None])
        values = np.maximum(values, self.get_lower_bound(inputs))
        quantiles = values[:, [output_levels.index(level) for level in levels]] if levels else None
        return Forecast(values[:, output_levels.index(MEDIAN)], quantiles, levels)

    def fit_survival_link(self, training: TrainingLabels, max_offset: float, grid: float) -> LinkFunction:
        """Fit the link of a full distribution, whose offset must be at least the `grid` of the labels."""
        link = self.fit_link_function(training, max_offset)
        return evolve(link, offset=max(link.offset or 0, grid))

    def round_to_grid(self, forecast: Forecast, grid: float, inputs: DecodingInputs) -> Forecast:
        """Return `forecast` on the multiples of `grid`, if the labels are such multiples."""
        return forecast

    def get_pinball_unit(self, training: TrainingLabels) -> FloatArray | float:
        """Return the divisor of errors in the pinball loss, for all of `training` or for each sample."""
        return training.time_scale

    @abstractmethod
    def get_lower_bound(self, inputs: DecodingInputs) -> FloatArray | float:
        """Return the minimum of the support, as a scalar or as `[queries, 1]`."""


@frozen
class RealQuantiles(QuantileRegression):
    """Quantiles of a number of either sign."""

    provides: ClassVar[frozenset[str]] = frozenset({"linear_link"})

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return LinkFunction.fit_linear(training.labels, training.anchor)

    @override
    def get_lower_bound(self, inputs: DecodingInputs) -> float:
        return -np.inf


@frozen
class DurationQuantiles(QuantileRegression):
    """Quantiles of a non-negative duration in any unit."""

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return fit_heavy_tailed_link(training.labels)

    @override
    def fit_survival_link(self, training: TrainingLabels, max_offset: float, grid: float) -> LinkFunction:
        return LinkFunction.fit_logarithmic(training.labels, grid)

    @override
    def get_pinball_unit(self, training: TrainingLabels) -> float:
        return float(np.nanmean(training.labels)) or 1.0

    @override
    def get_lower_bound(self, inputs: DecodingInputs) -> float:
        return 0.0


@frozen
class WaitQuantiles(QuantileRegression):
    """Quantiles of the seconds from a cutoff to a node's next event."""

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return LinkFunction.fit_logarithmic(training.labels, min(max_offset, training.time_scale / OFFSET_DIVISOR))

    @override
    def get_lower_bound(self, inputs: DecodingInputs) -> FloatArray | float:
        return 0.0


@frozen
class GapQuantiles(WaitQuantiles):
    """Quantiles of the seconds between a node's last event and its next, which include the elapsed time."""

    @override
    def get_lower_bound(self, inputs: DecodingInputs) -> FloatArray:
        return np.maximum(inputs.elapsed, inputs.resolution)

    @override
    def round_to_grid(self, forecast: Forecast, grid: float, inputs: DecodingInputs) -> Forecast:
        """Round to a `grid` that is coarser than the clock, since no label could fall between its multiples."""
        if grid <= inputs.resolution:
            return forecast
        min_steps = -(-self.get_lower_bound(inputs) // grid)

        def round_values(values: FloatArray) -> FloatArray:
            steps: FloatArray = np.maximum((values + grid / 2) // grid, min_steps)
            return grid * steps

        quantiles = None if forecast.quantiles is None else round_values(forecast.quantiles)
        return evolve(forecast, prediction=round_values(forecast.prediction[:, None])[:, 0], quantiles=quantiles)

    @override
    def get_elapsed_part(self, elapsed: FloatArray) -> FloatArray:
        return elapsed


@frozen
class ActorGapQuantiles(GapQuantiles):
    """Quantiles of the seconds between an actor's events, which range from seconds to weeks."""

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return fit_heavy_tailed_link(training.labels)

    @override
    def fit_survival_link(self, training: TrainingLabels, max_offset: float, grid: float) -> LinkFunction:
        return LinkFunction.fit_logarithmic(training.labels, grid)


@frozen
class TravelTimeQuantiles(QuantileRegression):
    """Quantiles of the seconds along a route whose hops typically take `hop_seconds`."""

    hop_seconds: float

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        """Fit a link whose output scale is a multiple of the anchor's median error, since the anchor is accurate."""
        link = LinkFunction.fit_logarithmic(training.labels, self.hop_seconds)
        residuals = link.compute_residual(training.labels, training.anchor)
        median_error = float(np.median(np.abs(residuals))) * link.output_scale
        return evolve(link, output_scale=max(ANCHOR_ERRORS_PER_OUTPUT * median_error, MIN_OUTPUT_SCALE))

    @override
    def get_pinball_unit(self, training: TrainingLabels) -> FloatArray:
        """Return a unit that grows with the square root of the distance, as the error of a random walk does."""
        return np.sqrt((training.anchor + self.hop_seconds) * self.hop_seconds)

    @override
    def get_lower_bound(self, inputs: DecodingInputs) -> float:
        return 0.0


def fit_heavy_tailed_link(labels: FloatArray) -> LinkFunction:
    """Fit a logarithmic link whose offset is proportional to the mean, so that rare long `labels` stay in range."""
    return LinkFunction.fit_logarithmic(labels, float(labels.mean()) / OFFSET_DIVISOR or 1.0)
