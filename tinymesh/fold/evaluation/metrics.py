"""Forecasts, selection criteria and the paired bootstrap, which numeric and class metrics share."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from attrs import asdict, evolve, frozen

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray, Int64Array, IntArray

type Criterion = Literal["mae", "rmse", "log_loss", "censored_mae", "censored_log_loss"]

DEFAULT_QUANTILE_LEVELS = (0.1, 0.5, 0.9)
BOOTSTRAP_BLOCK_COUNT = 24
BOOTSTRAP_RESAMPLE_COUNT = 2000
MIN_PROBABILITY = 1e-6
"""The lower bound on a label's probability in the log loss. It also applies to classes absent from training."""


@frozen(eq=False)
class Slicing:
    """A grouping of queries by which metrics are reported: `codes` index `labels`. It is never a model input."""

    codes: IntArray
    labels: tuple[str, ...]

    def compute_means(self, rows: BoolArray, *columns: FloatArray | BoolArray) -> dict[str, tuple[int, list[float]]]:
        """Return the row count and the mean of each of `columns` for each slice that occurs in `rows`.

        `columns` hold one value for each selected row.
        """
        codes = self.codes[rows]
        counts = np.bincount(codes)
        sums = [np.bincount(codes, column) for column in columns]
        return {
            self.labels[code]: (int(counts[code]), [float(total[code] / counts[code]) for total in sums])
            for code in np.flatnonzero(counts).tolist()
        }


@frozen
class SelectionCriteria:
    """The rules of model selection: the first of `criteria` selects, and the incumbent must be beaten on all.

    If `incumbent` is None, it is the best baseline that covers every query, and is always scored on the test split.
    `macro_slicing` names the slicing over which macro metrics average.
    """

    criteria: tuple[Criterion, ...] = ("mae",)
    incumbent: str | None = "topology/true"
    macro_slicing: str = "category"

    @property
    def default_metric(self) -> Criterion:
        """The metric that is reported for slices and that breaks ties."""
        return "log_loss" if self.criteria[0].endswith("log_loss") else "mae"

    @property
    def control_metrics(self) -> tuple[str, ...]:
        """The additional metrics on which an arm is compared with its controls."""
        return ("macro_log_loss",) if self.default_metric == "log_loss" else ("macro_mae", "p90_error")


@frozen(eq=False)
class Forecast:
    """A `prediction` for each query, NaN where there is none, and optional `quantiles` shaped `[queries, levels]`.

    A class forecast has `probabilities` shaped `[queries, classes]`, and predicts the most probable class's code.

    Attributes:
        event_probability: The probability that a duration's event ever occurs, on which the others are conditional.
        unconditional_median: The median that is not conditional on that; infinite if the event is unlikely.
        curve_origins: `[queries, 2]`: the anchor and the elapsed time of each survival curve.
        curve_parameters: `[queries, 1 + parameters]`: the shift and the parameters of each survival curve.
        censoring_time: For scoring, the duration at which each label would be censored. A censored label is NaN.
        log_likelihood: For scoring, the log probability of each label's interval, or of its being censored.
        censored_log_loss: For scoring, the log loss of each class, given an event before `censoring_time`.
    """

    prediction: FloatArray
    quantiles: FloatArray | None = None
    quantile_levels: tuple[float, ...] = ()
    status: Int64Array | None = None
    probabilities: Float32Array | None = None
    event_probability: FloatArray | None = None
    unconditional_median: FloatArray | None = None
    curve_origins: FloatArray | None = None
    curve_parameters: Float32Array | None = None
    censoring_time: FloatArray | None = None
    log_likelihood: FloatArray | None = None
    censored_log_loss: FloatArray | None = None

    @classmethod
    def from_probabilities(cls, probabilities: Float32Array) -> Forecast:
        """Return the class forecast with `probabilities`, in which a row of NaN means no forecast."""
        prediction = np.where(np.isnan(probabilities[:, 0]), np.nan, probabilities.argmax(1))
        return cls(prediction, probabilities=probabilities)

    @classmethod
    def concatenate_rows(cls, forecasts: Sequence[Forecast]) -> Forecast:
        """Concatenate `forecasts`, which must have the same optional fields."""
        tables = [forecast.columns for forecast in forecasts]
        columns: dict[str, Any] = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        return evolve(forecasts[0], **columns)

    @property
    def columns(self) -> dict[str, Any]:
        """The fields that have a row for each query, by name."""
        return {name: value for name, value in asdict(self, recurse=False).items() if isinstance(value, np.ndarray)}

    def __getitem__(self, rows: BoolArray | Int64Array) -> Forecast:
        return evolve(self, **{name: column[rows] for name, column in self.columns.items()})

    @property
    def quantiles_by_level(self) -> dict[float, FloatArray]:
        """The column of `quantiles` for each of `quantile_levels`."""
        return {} if self.quantiles is None else dict(zip(self.quantile_levels, self.quantiles.T, strict=True))

    @property
    def is_covered(self) -> BoolArray:
        """The mask of queries that have a prediction."""
        return ~np.isnan(self.prediction)

    def mark_in_interval(self, labels: FloatArray) -> BoolArray | None:
        """Mark the `labels` between the lowest and highest quantile. Return None with fewer than two quantiles."""
        if self.quantiles is None or len(self.quantile_levels) < 2:
            return None
        in_interval: BoolArray = (self.quantiles[:, 0] <= labels) & (labels <= self.quantiles[:, -1])
        return in_interval

    def get_label_probability(self, labels: FloatArray) -> FloatArray:
        """Return the probability of each of the class codes `labels`, clipped to at least `MIN_PROBABILITY`."""
        assert self.probabilities is not None
        in_vocabulary = labels < self.probabilities.shape[1]
        codes = np.where(in_vocabulary, labels, 0).astype(np.int64)
        probability = np.where(in_vocabulary, self.probabilities[np.arange(len(labels)), codes], 0)
        return np.where(np.isnan(labels), np.nan, probability.astype(np.float64).clip(MIN_PROBABILITY))

    def compute_losses(self, criterion: Criterion, labels: FloatArray) -> FloatArray:
        """Return each query's loss under `criterion`. "mae" uses the 0.5 quantile if there is one.

        The loss of a censored label is NaN, except for "censored_mae". That is `|min(median, C) - min(label, C)|` at
        the censoring time C, which is proper without weights because C is known for every row.
        """
        if criterion == "censored_mae":
            limit = np.inf if self.censoring_time is None else self.censoring_time
            median = self.prediction if self.unconditional_median is None else self.unconditional_median
            # With no censoring time, an infinite median would have an infinite loss.
            median = np.where(np.isinf(np.minimum(median, limit)), self.prediction, np.minimum(median, limit))
            return np.abs(median - np.fmin(labels, limit))
        if criterion == "censored_log_loss" and self.censored_log_loss is not None:
            return np.where(np.isnan(labels), np.nan, np.minimum(self.censored_log_loss, -np.log(MIN_PROBABILITY)))
        if criterion.endswith("log_loss"):
            return -np.log(self.get_label_probability(labels))
        if criterion == "rmse":
            return (self.prediction - labels) ** 2
        return np.abs(self.quantiles_by_level.get(0.5, self.prediction) - labels)

    def compute_error(self, criterion: Criterion, labels: FloatArray, rows: BoolArray | slice = slice(None)) -> float:
        """Return the value of `criterion` over `rows`, all of which must have a prediction."""
        losses = self.compute_losses(criterion, labels)[rows]
        if criterion != "censored_mae":
            losses = losses[~np.isnan(labels[rows])]
        return float(finalize_metric(criterion, np.asarray(losses.mean()))) if len(losses) else np.nan

    def compute_censored_scores(self, criterion: Criterion, labels: FloatArray) -> dict[str, float]:
        """Return `criterion`, the censored share and any mean log-likelihood; nothing if no label can be censored."""
        if self.censoring_time is None:
            return {}
        scores = {
            "censored_share": float(np.isnan(labels).mean()),
            str(criterion): self.compute_error(criterion, labels, self.is_covered),
        }
        if self.log_likelihood is not None:
            scores["log_likelihood"] = float(self.log_likelihood.mean())
        return scores


def finalize_metric(criterion: Criterion, mean_loss: FloatArray) -> FloatArray:
    """Convert `mean_loss`, a mean of `Forecast.compute_losses`, to the value of `criterion`."""
    return np.sqrt(mean_loss) if criterion == "rmse" else mean_loss


@frozen
class Gain:
    """An arm's reduction in `criterion` relative to the arm `over`, with the 95% interval `[low, high]`."""

    over: str
    criterion: Criterion
    mean: float
    low: float
    high: float


def bootstrap_gain(
    forecasts: Sequence[Forecast],
    rival: str,
    rival_forecasts: Sequence[Forecast],
    labels: FloatArray,
    criterion: Criterion,
) -> Gain:
    """Estimate the gain of `forecasts` over `rival_forecasts`, each averaged over seeds, by a paired bootstrap.

    Rows are in time order and their errors are autocorrelated, so blocks of consecutive rows are resampled.
    """
    is_covered = np.logical_and.reduce([forecast.is_covered for forecast in (*forecasts, *rival_forecasts)])
    is_covered &= ~np.isnan(forecasts[0].compute_losses(criterion, labels))
    row_count = int(is_covered.sum())
    block_count = min(BOOTSTRAP_BLOCK_COUNT, row_count)
    block_index = np.arange(row_count) * block_count // row_count
    rng = np.random.default_rng(0)
    resamples = rng.multinomial(block_count, np.full(block_count, 1 / block_count), BOOTSTRAP_RESAMPLE_COUNT)
    # Row 0 is the original sample.
    block_weights = np.vstack([np.ones(block_count), resamples])
    sample_sizes = (block_weights * np.bincount(block_index)).sum(1)

    def compute_resampled_errors(forecast: Forecast) -> FloatArray:
        block_losses = np.bincount(block_index, forecast.compute_losses(criterion, labels)[is_covered])
        return finalize_metric(criterion, (block_weights * block_losses).sum(1) / sample_sizes)

    errors = np.mean(list(map(compute_resampled_errors, forecasts)), 0)
    rival_errors = np.mean(list(map(compute_resampled_errors, rival_forecasts)), 0)
    gains = rival_errors - errors
    low, high = np.quantile(gains[1:], (0.025, 0.975)).tolist()
    return Gain(rival, criterion, float(gains[0]), low, high)
