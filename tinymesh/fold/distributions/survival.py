"""Full distributions of a duration that may be censored, and of which class of event ends it.

The head parameterizes the distribution of the duration's residual in the link space, and a probability that the event
never occurs. Events happen on a `grid` of seconds, so a label `t` stands for the interval `[t - grid/2, t + grid/2)`.
"""

from abc import abstractmethod
from enum import IntEnum
from typing import Any, ClassVar, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, fill_nan
from tinymesh.fold.distributions.categorical import Categorical
from tinymesh.fold.distributions.distribution import (
    DecodingInputs,
    Distribution,
    LossName,
    QuantileLevels,
    TrainingLabels,
)
from tinymesh.fold.distributions.label_types import LabelType
from tinymesh.fold.distributions.link_function import LinkFunction, LossInputs
from tinymesh.fold.distributions.quantiles import MEDIAN, QuantileRegression
from tinymesh.fold.evaluation.metrics import DEFAULT_QUANTILE_LEVELS, Criterion, Forecast

MAX_RESIDUAL = 24.0
"""Residuals are clipped to this magnitude, which stands for an infinite duration."""
MAX_UPPER_QUANTILE_FACTOR = 10.0
GRID_TOLERANCE = 1e-6
SURVIVAL_POINT_COUNT = 2
"""A stored survival function is evaluated at the elapsed time and at the end of a horizon."""


class LossColumn(IntEnum):
    """The columns of a survival loss's inputs. Positions and widths are residuals in the link space."""

    START = 0
    """The start of the label's interval; for a censored row, the position of its censoring time."""
    WIDTH = 1
    IS_CENSORED = 2
    CENSORING_POSITION = 3
    ERROR_SCALE = 4
    """With `OUTPUT_SCALE`, maps a residual `x` to `ERROR_SCALE * exp(OUTPUT_SCALE * x)`, in units of typical error."""
    OUTPUT_SCALE = 5
    CLASS_CODE = 6
    OBSERVATION_END = 7
    """The position of the longest duration that any row was observed for."""


class OutputColumn(IntEnum):
    """The outputs that follow the quantiles or the logits. The duration's parameters start at `PARAMETERS`."""

    EVENT_PROBABILITY = 0
    UNCONDITIONAL_MEDIAN = 1
    SHIFT = 2
    """The context block's estimate, which is subtracted from a residual before the parameters apply."""
    PARAMETERS = 3


@frozen
class SurvivalDistribution(Distribution):
    """The base of distributions that are trained on censored durations, and conditioned on the elapsed time."""

    grid: float
    provides: ClassVar[frozenset[str]] = frozenset({"survival"})

    @property
    @override
    def event_grid(self) -> float:
        return self.grid

    @property
    @override
    def output_dtype(self) -> type[np.floating[Any]]:
        return np.float32

    @override
    def mark_usable_labels(self, labels: FloatArray) -> BoolArray:
        return np.ones(len(labels), bool)

    @override
    def get_selection_metric(self, criterion: Criterion) -> str:
        """Select by the loss, since the error of a median does not respond to the rest of the curve."""
        return "loss"

    @override
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        return "survival"

    @abstractmethod
    def get_center(self, anchor: FloatArray, link: LinkFunction) -> FloatArray:
        """Return the duration whose residual is zero, given each query's `anchor`."""

    def get_error_unit(self, training: TrainingLabels) -> FloatArray | float:
        """Return the divisor of the median's absolute error in the loss."""
        return training.time_scale

    @override
    def locate_duration(self, durations: FloatArray, anchor: FloatArray, link: LinkFunction) -> FloatArray:
        first_possible = -((GRID_TOLERANCE - durations / self.grid) // 1) * self.grid
        return link.compute_residual(first_possible - self.grid / 2, self.get_center(anchor, link))

    @override
    def create_loss_inputs(self, loss: LossName | None, link: LinkFunction, training: TrainingLabels) -> LossInputs:
        assert link.offset is not None
        center = self.get_center(training.anchor, link)
        is_censored = np.isnan(training.durations)
        is_limited = np.isfinite(training.censoring_time)
        limit = self.locate_duration(np.where(is_limited, training.censoring_time, 0), training.anchor, link)
        limit = np.where(is_limited, np.minimum(limit, MAX_RESIDUAL), MAX_RESIDUAL)
        start_seconds = fill_nan(training.durations, self.grid) - self.grid / 2
        table = np.zeros((len(center), len(LossColumn)), np.float32)
        table[:, LossColumn.START] = np.where(is_censored, limit, link.compute_residual(start_seconds, center))
        table[:, LossColumn.WIDTH] = np.log1p(self.grid / (start_seconds + link.offset)) / link.output_scale
        table[:, LossColumn.IS_CENSORED] = is_censored
        table[:, LossColumn.CENSORING_POSITION] = limit
        table[:, LossColumn.ERROR_SCALE] = (center + link.offset) / self.get_error_unit(training)
        table[:, LossColumn.OUTPUT_SCALE] = link.output_scale
        table[:, LossColumn.CLASS_CODE] = fill_nan(training.labels, 0)
        observation_end = np.array([training.longest_duration + self.grid])
        table[:, LossColumn.OBSERVATION_END] = link.compute_residual(observation_end, center)
        return LossInputs(table, exponential=True)

    def attach_curves(self, forecast: Forecast, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        """Return `forecast` with the survival curves in `outputs`, whose columns are those of `OutputColumn`."""
        link = inputs.link_function
        elapsed = self.get_elapsed_part(inputs.elapsed[:, 0])
        event_probability = outputs[:, OutputColumn.EVENT_PROBABILITY].astype(np.float64)
        median = link.apply_residual(
            outputs[:, OutputColumn.UNCONDITIONAL_MEDIAN].astype(np.float64), self.get_center(inputs.anchor, link)
        )
        return evolve(
            forecast,
            event_probability=event_probability,
            unconditional_median=np.where(event_probability > MEDIAN, np.maximum(median, elapsed), np.inf),
            curve_origins=np.stack([inputs.anchor, elapsed], 1),
            curve_parameters=outputs[:, OutputColumn.SHIFT :].astype(np.float32),
        )


@frozen
class CensoredDuration(SurvivalDistribution):
    """A duration with the link and the support of `base`. Its quantiles are conditional on the event occurring."""

    base: QuantileRegression
    name: ClassVar[str] = "duration"

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        return DEFAULT_QUANTILE_LEVELS if requested is None else requested

    @override
    def get_output_levels(self, levels: QuantileLevels) -> QuantileLevels:
        return self.base.get_output_levels(levels) or (MEDIAN,)

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return self.base.fit_survival_link(training, max_offset, self.grid)

    @override
    def get_center(self, anchor: FloatArray, link: LinkFunction) -> FloatArray:
        return anchor

    @override
    def get_error_unit(self, training: TrainingLabels) -> FloatArray | float:
        return self.base.get_pinball_unit(training)

    @override
    def get_elapsed_part(self, elapsed: FloatArray) -> FloatArray:
        return self.base.get_elapsed_part(elapsed)

    @override
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        # Training keeps the median within the observed durations, but only for inputs like those of training.
        levels = self.get_output_levels(inputs.quantile_levels)
        factors = np.array([MAX_UPPER_QUANTILE_FACTOR if level > MEDIAN else 1.0 for level in levels])
        limits = factors * (self.get_elapsed_part(inputs.elapsed) + inputs.longest_duration)
        outputs = np.minimum(outputs, inputs.link_function.compute_residual(limits, inputs.anchor[:, None]))
        forecast = self.base.round_to_grid(self.base.decode_outputs(outputs, inputs), self.grid, inputs)
        return self.attach_curves(forecast, inputs.other_outputs, inputs)


@frozen
class CompetingRisks(SurvivalDistribution):
    """Which of the classes of `base` occurs first, and when. Probabilities are conditional on an event occurring."""

    base: Categorical
    name: ClassVar[str] = "competing_risks"

    @property
    @override
    def label_type(self) -> LabelType:
        return self.base.label_type

    @override
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        return self.base.resolve_levels(requested, default)

    @override
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        return LinkFunction.fit_logarithmic(training.durations, self.grid)

    @override
    def get_center(self, anchor: FloatArray, link: LinkFunction) -> FloatArray:
        """Return the geometric mean of the training durations, since the anchor of classes is zero."""
        assert link.offset is not None
        return anchor + (float(np.exp(link.center)) - link.offset)

    @override
    def get_elapsed_part(self, elapsed: FloatArray) -> FloatArray:
        return elapsed

    @override
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        class_count = len(self.base.classes)
        forecast = self.base.decode_outputs(outputs[:, :class_count], inputs)
        return self.attach_curves(forecast, outputs[:, class_count:], inputs)
