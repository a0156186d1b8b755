"""The `Distribution` protocol: the parameters that a head outputs, their loss, and their decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, IntArray, fill_nan
from tinymesh.fold.distributions.label_types import LabelType, NumericLabels
from tinymesh.fold.distributions.link_function import LinkFunction, LossInputs
from tinymesh.fold.evaluation.metrics import Criterion, Forecast

type LossName = Literal["huber", "pinball", "poisson", "cross_entropy", "squared_error", "survival"]
type QuantileLevels = tuple[float, ...]


@frozen(eq=False)
class TrainingLabels:
    """Training `labels` with their `anchor` forecasts, both `[samples]`, and a typical gap in seconds.

    `durations` and `censoring_time` are as in `LabeledQueries`.
    """

    labels: FloatArray
    anchor: FloatArray
    time_scale: float
    durations: FloatArray
    censoring_time: FloatArray

    @property
    def longest_duration(self) -> float:
        """The longest time for which any row was observed."""
        return float(fill_nan(self.durations, self.censoring_time).max(initial=0))


@frozen(eq=False)
class DecodingInputs:
    """What decoding needs besides a head's outputs.

    `anchor` is `[queries]`, and `elapsed` is `[queries, 1]`: the seconds since the last event of each query's subject.
    `resolution` is the clock's step in seconds. `dispersion` is the result of `Distribution.fit_dispersion`.
    `other_outputs` are the head's outputs after its quantiles. `longest_duration` is that of training.
    `ahead` is as in `Queries`.
    """

    link_function: LinkFunction
    quantile_levels: QuantileLevels
    dispersion: FloatArray
    anchor: FloatArray
    elapsed: FloatArray
    resolution: float
    other_outputs: FloatArray
    ahead: IntArray
    longest_duration: float = np.inf


class Distribution(ABC):
    """A family of predictive distributions.

    `name` selects the shell's output layer and row decoder. `provides` lists the feature requirements that it meets.
    """

    __slots__ = ()
    name: ClassVar[str]
    provides: ClassVar[frozenset[str]] = frozenset()

    @property
    def label_type(self) -> LabelType:
        """How labels and forecasts are represented and scored."""
        return NumericLabels()

    @property
    def output_dtype(self) -> type[np.floating[Any]]:
        """The precision in which head outputs are kept."""
        return self.label_type.output_dtype

    @property
    def event_grid(self) -> float | None:
        """The seconds between possible event times, if durations are modeled as intervals of that width."""
        return None

    def mark_usable_labels(self, labels: FloatArray) -> BoolArray:
        """Return a mask of the `labels` that the loss accepts. A censored label is NaN."""
        return ~np.isnan(labels)

    @property
    def selection_metrics(self) -> tuple[str, ...]:
        """The metrics that can select checkpoints."""
        return *self.label_type.criteria, "loss"

    def get_selection_metric(self, criterion: Criterion) -> str:
        """Return the metric that selects checkpoints in a task whose gate uses `criterion`."""
        return criterion if criterion in self.selection_metrics else self.selection_metrics[0]

    def locate_duration(self, durations: FloatArray, anchor: FloatArray, link: LinkFunction) -> FloatArray:
        """Return the residual at which a survival curve gives the probability of lasting at least `durations`."""
        return link.compute_residual(durations, anchor)

    @abstractmethod
    def resolve_levels(self, requested: QuantileLevels | None, default: QuantileLevels) -> QuantileLevels:
        """Return the quantile levels of a model, given those `requested` by the caller and its family's `default`."""

    def get_output_levels(self, levels: QuantileLevels) -> QuantileLevels:
        """Return the levels that the head itself must output for forecasts at `levels`."""
        return ()

    @abstractmethod
    def fit_link_function(self, training: TrainingLabels, max_offset: float) -> LinkFunction:
        """Fit the link function to `training`. The offset of a gap's link is at most `max_offset` seconds."""

    @abstractmethod
    def get_loss_name(self, levels: QuantileLevels) -> LossName:
        """Return the built-in loss of a model with quantiles at `levels`."""

    @abstractmethod
    def create_loss_inputs(self, loss: LossName | None, link: LinkFunction, training: TrainingLabels) -> LossInputs:
        """Return the inputs of the built-in `loss`, or of a custom loss if it is None."""

    def fit_dispersion(self, predict: Callable[[], FloatArray], labels: FloatArray, ahead: IntArray) -> FloatArray:
        """Fit the parameters that the head does not output.

        `predict` returns its predictions of the training `labels`, and `ahead` is as in `Queries`.
        """
        return np.zeros(0)

    @abstractmethod
    def decode_outputs(self, outputs: FloatArray, inputs: DecodingInputs) -> Forecast:
        """Return the forecast for a head's `outputs`, which are `[queries, parameters]`."""

    def get_elapsed_part(self, elapsed: FloatArray) -> FloatArray:
        """Return the part of each label that has already passed, `elapsed` seconds after its subject's last event."""
        return 0 * elapsed
