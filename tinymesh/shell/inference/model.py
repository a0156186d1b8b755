"""A fitted arm as plain data, and the decoding of its head's outputs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray, Int64Array, IntArray
from tinymesh.fold.common.forecast_status import NO_HISTORY, STALE, TIMETABLE_EXPIRED
from tinymesh.fold.distributions.distribution import DecodingInputs
from tinymesh.fold.evaluation import conformal
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.status import widen_to_marginal
from tinymesh.fold.index.columns import ColumnarRecord
from tinymesh.fold.targets.label_feedback import ActorFeedback, FeedbackTiming, LabelFeedback, NodeFeedback
from tinymesh.shell.compiler.ir import Graph
from tinymesh.shell.compiler.parameter_layout import Network
from tinymesh.shell.inference.input_buffers import InputBuffers

type LearningCurve = tuple[tuple[int, float], ...]
"""The (step, validation error) of each checkpoint."""


@frozen(eq=False)
class HeadOutputs(ColumnarRecord):
    """`outputs`, `[queries, parameters]`, with each query's columns of `InputBuffers`."""

    outputs: FloatArray
    anchor: FloatArray
    status: Int64Array
    elapsed: FloatArray
    ahead: IntArray

    @classmethod
    def from_buffers(cls, outputs: Float32Array, buffers: InputBuffers) -> Self:
        """Pair `outputs` with a copy of the current content of `buffers`."""
        dtype = buffers.feature_spec.distribution.output_dtype
        converted: Any = outputs.astype(dtype, copy=False)
        return cls(
            converted, buffers.anchor.copy(), buffers.status.copy(), buffers.elapsed.copy(), buffers.ahead.copy()
        )


@frozen
class TrainingSummary:
    """The labels that a model was trained on. Times are seconds, or for a series steps.

    Attributes:
        targets: The number of training labels.
        first: The first training cutoff.
        last: The time at which the last training label became known.
        validated_until: The time at which the last label that chose the checkpoint became known.
    """

    targets: int
    first: float
    last: float
    validated_until: float


@frozen
class ModelOptions:
    """Behavior that a model keeps for life. A migration sets the options that reproduce a file's stored answers.

    Attributes:
        adapts_intervals: Whether prediction intervals adapt to the labels among the events.
        bounds_by_elapsed_time: Whether a forecast of a gap is at least the time that has already elapsed.
        merges_repeated_events: Whether a stream drops an event that repeats an earlier one.
    """

    adapts_intervals: bool = True
    bounds_by_elapsed_time: bool = True
    merges_repeated_events: bool = True


@frozen(eq=False, kw_only=True)
class Model:
    """A feature spec, a traced network and its weights.

    Attributes:
        quantile_levels: The levels of the quantiles that it forecasts.
        dispersion: The result of its distribution's `fit_dispersion`.
        marginal_quantiles: The training labels' quantiles at `quantile_levels`.
        calibration: A scale for each output level's distance from the median. Only a model that selected step 0 has
            one, since its intervals are untrained.
        adaptation_rate: The learning rate of its adaptive intervals.
        feedback_names: The names of the kinds of `LabelFeedback` to which its intervals may adapt.
        training_summary: What it was trained on, or None if its file does not record that.
        parameter_count: The number of weights that were trained with its head.
        best_step: The checkpoint of `curve` whose weights it has.
        tables: Arrays that its data source needs.
        longest_duration: The longest observed in training, which bounds the quantiles of a duration's distribution.
        survival_graph: The traced log survival function of a duration's distribution.
    """

    arm: str
    seed: int
    title: str
    simulated: bool
    feature_spec: FeatureSpec = field(repr=False)
    network: Network = field(repr=False)
    weights: Mapping[str, Float32Array] = field(repr=False)
    quantile_levels: tuple[float, ...] = ()
    dispersion: FloatArray = field(factory=lambda: np.zeros(0), repr=False)
    marginal_quantiles: FloatArray = field(factory=lambda: np.zeros(0), repr=False)
    calibration: tuple[float, ...] = ()
    adaptation_rate: float = conformal.LEARNING_RATE
    feedback_names: tuple[str, ...] = (NodeFeedback.name, ActorFeedback.name)
    training_summary: TrainingSummary | None = None
    options: ModelOptions = ModelOptions()
    parameter_count: int = 0
    best_step: int | None = None
    curve: LearningCurve = field(default=(), repr=False)
    tables: Mapping[str, FloatArray] = field(factory=frozendict, repr=False)
    longest_duration: float = np.inf
    survival_graph: Graph | None = field(default=None, repr=False)

    @cached_property
    def output_levels(self) -> tuple[float, ...]:
        """The quantile levels that the head outputs."""
        return self.feature_spec.distribution.get_output_levels(self.quantile_levels)

    @cached_property
    def label_feedback(self) -> LabelFeedback:
        """The source of the labels to which its intervals adapt, if `has_adaptive_intervals`."""
        spec = self.feature_spec
        timing = FeedbackTiming(
            spec.context_reader.max_age,
            spec.label_definition.max_gap,
            spec.time_resolution,
            spec.schema.ticks_per_second,
        )
        return spec.subject.create_feedback(timing)

    @cached_property
    def has_adaptive_intervals(self) -> bool:
        """Whether intervals adapt, which requires a head that outputs quantiles, and labels among the events."""
        is_enabled = self.options.adapts_intervals and self.label_feedback.name in self.feedback_names
        return is_enabled and self.feature_spec.schema.queries is None and len(self.output_levels) > 1

    def is_after_training(self, time: Int64Array | int) -> BoolArray | bool:
        """Return whether a query after an event at tick `time` is later than every training label."""
        assert self.training_summary is not None
        return time / self.feature_spec.schema.ticks_per_second >= self.training_summary.last

    def decode_outputs(
        self, outputs: FloatArray, anchor: FloatArray, elapsed: FloatArray, ahead: IntArray, scales: FloatArray | None
    ) -> Forecast:
        """Return the forecast for head `outputs`, with its intervals widened by any conformal `scales`."""
        spec = self.feature_spec
        leading_outputs = self._calibrate_quantiles(outputs)
        if scales is not None:
            leading_outputs = conformal.scale_quantiles(leading_outputs, scales, self.output_levels)
        inputs = DecodingInputs(
            spec.link_function,
            self.quantile_levels,
            self.dispersion,
            anchor,
            elapsed[:, None] if self.options.bounds_by_elapsed_time else np.zeros((len(anchor), 1)),
            spec.time_resolution / spec.schema.ticks_per_second,
            outputs[:, leading_outputs.shape[1] :],
            ahead,
            longest_duration=self.longest_duration,
        )
        return spec.distribution.decode_outputs(leading_outputs, inputs)

    def create_forecast(self, head: HeadOutputs, scales: FloatArray | None = None) -> Forecast:
        """Decode `head`, add each query's status, and widen the intervals of queries unlike those of training."""
        forecast = self.decode_outputs(head.outputs, head.anchor, head.elapsed, head.ahead, scales)
        if head.status.any() and len(self.marginal_quantiles):
            # Training covers a missing timetable, and for a user's queries also a node with no event yet.
            last_trained_status = TIMETABLE_EXPIRED if self.feature_spec.schema.queries is None else NO_HISTORY
            rows = np.flatnonzero(head.status > last_trained_status)
            stale_elapsed = np.where(head.status[rows] == STALE, head.elapsed[rows], 0)
            offset = self.feature_spec.distribution.get_elapsed_part(stale_elapsed)
            forecast = widen_to_marginal(forecast, rows, self.marginal_quantiles + offset[:, None])
        return evolve(forecast, status=head.status)

    def compute_conformity_scores(self, outputs: FloatArray, anchor: FloatArray, labels: FloatArray) -> FloatArray:
        """Return `[labels, output_levels]`: the conformity scores of `labels` under head `outputs`."""
        residuals = self.feature_spec.link_function.compute_residual(labels, anchor)
        return conformal.compute_conformity_scores(self._calibrate_quantiles(outputs), residuals, self.output_levels)

    def create_pending_rows(self, head: HeadOutputs, conditions: Int64Array) -> list[tuple[float, ...]]:
        """Return each query's quantile outputs, anchor and integer `conditions`, which await its label in a stream."""
        rows = np.column_stack([head.outputs[:, : len(self.output_levels)], head.anchor]).tolist()
        return [(*row, *integers) for row, integers in zip(rows, conditions.tolist(), strict=True)]

    def _calibrate_quantiles(self, outputs: FloatArray) -> FloatArray:
        """Return the quantiles among `outputs`, scaled by any `calibration`; all `outputs` if there are no levels."""
        if not self.output_levels:
            return outputs
        quantiles = outputs[:, : len(self.output_levels)].astype(np.float64, copy=False)
        if not self.calibration:
            return quantiles
        return conformal.scale_quantiles(quantiles, np.array(self.calibration), self.output_levels)
