"""Numbers and classes: how each kind of label is validated, shown, scored and passed to an external estimator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, override

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.evaluation.class_metrics import ClassScores, score_classes
from tinymesh.fold.evaluation.metrics import Criterion, Forecast, Slicing
from tinymesh.fold.evaluation.numeric_metrics import Scores, score_numbers

PROBABILITY_TOLERANCE = 1e-3


class LabelType(ABC):
    """The representation of a distribution's labels. `name` selects the shell's tables and charts."""

    __slots__ = ()
    name: ClassVar[str]
    valid_prediction: ClassVar[str]
    """A description of one valid prediction, for error messages."""
    output_dtype: ClassVar[type[np.floating[Any]]]
    """The precision in which head outputs are decoded."""
    criteria: ClassVar[tuple[Criterion, ...]]
    """The metrics that a forecast alone determines."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class of each logit; empty for numbers."""
        return ()

    @abstractmethod
    def get_numeric_labels(self, labels: FloatArray) -> FloatArray:
        """Return `labels` as numbers that can be averaged, for the anchor."""

    @abstractmethod
    def format_labels(self, labels: FloatArray, names: Sequence[object]) -> NDArray[Any]:
        """Return a copy of `labels` as users see them. Class codes index `names`, and NaN becomes None."""

    @abstractmethod
    def parse_predictions(self, predictions: FloatArray, row_count: int) -> tuple[FloatArray, BoolArray]:
        """Return a user's `predictions` for `row_count` queries in the baseline layout, and a mask of valid rows."""

    @abstractmethod
    def create_forecast(self, predictions: FloatArray) -> Forecast:
        """Wrap `predictions` in the baseline layout: `[queries]` numbers or `[queries, classes]` probabilities."""

    @abstractmethod
    def score_forecast(
        self, forecast: Forecast, labels: FloatArray, slicings: Mapping[str, Slicing], macro_slicing: str
    ) -> Scores | ClassScores:
        """Return every metric of `forecast` against `labels`, overall and for each of `slicings`."""

    @abstractmethod
    def fit_estimator(self, estimator: Any, reads: Float32Array, labels: FloatArray) -> None:
        """Fit a scikit-learn style `estimator` to `reads`, which are `[samples, columns]`."""

    @abstractmethod
    def apply_estimator(self, estimator: Any, reads: Float32Array) -> Forecast:
        """Return a fitted `estimator`'s forecast for each row of `reads`."""


@frozen
class NumericLabels(LabelType):
    """Labels that are real numbers."""

    name: ClassVar[str] = "number"
    valid_prediction: ClassVar[str] = "a finite number"
    output_dtype: ClassVar[type[np.floating[Any]]] = np.float64
    criteria: ClassVar[tuple[Criterion, ...]] = ("mae", "rmse", "censored_mae")

    @override
    def get_numeric_labels(self, labels: FloatArray) -> FloatArray:
        return labels

    @override
    def format_labels(self, labels: FloatArray, names: Sequence[object]) -> NDArray[Any]:
        return labels.copy()

    @override
    def parse_predictions(self, predictions: FloatArray, row_count: int) -> tuple[FloatArray, BoolArray]:
        if predictions.shape != (row_count,):
            raise InputError(
                f"predictions must have one prediction for each of {row_count:,} queries, got shape {predictions.shape}"
            )
        return predictions, np.isfinite(predictions)

    @override
    def create_forecast(self, predictions: FloatArray) -> Forecast:
        return Forecast(predictions)

    @override
    def score_forecast(
        self, forecast: Forecast, labels: FloatArray, slicings: Mapping[str, Slicing], macro_slicing: str
    ) -> Scores:
        return score_numbers(forecast, labels, slicings, macro_slicing)

    @override
    def fit_estimator(self, estimator: Any, reads: Float32Array, labels: FloatArray) -> None:
        estimator.fit(reads, labels.astype(np.float64))

    @override
    def apply_estimator(self, estimator: Any, reads: Float32Array) -> Forecast:
        prediction = np.asarray(estimator.predict(reads), np.float64).ravel()
        if prediction.shape != (len(reads),) or not np.isfinite(prediction).all():
            raise InputError(
                f"learner.predict must return one finite number for each of {len(reads):,} rows, "
                f"got {np.isfinite(prediction).sum():,} finite numbers in shape {prediction.shape}"
            )
        return Forecast(prediction)


@frozen
class ClassLabels(LabelType):
    """Labels that are class codes. `class_names` are the classes of the training split."""

    class_names: tuple[str, ...]
    name: ClassVar[str] = "class"
    valid_prediction: ClassVar[str] = "probabilities that add up to one"
    output_dtype: ClassVar[type[np.floating[Any]]] = np.float32
    criteria: ClassVar[tuple[Criterion, ...]] = ("log_loss",)

    @property
    @override
    def classes(self) -> tuple[str, ...]:
        return self.class_names

    @override
    def get_numeric_labels(self, labels: FloatArray) -> FloatArray:
        return np.zeros(len(labels))

    @override
    def format_labels(self, labels: FloatArray, names: Sequence[object]) -> NDArray[Any]:
        codes: Int64Array = np.nan_to_num(labels, nan=-1).astype(np.int64)
        formatted_labels: NDArray[np.object_] = np.array([*names, None], object)[codes]
        return formatted_labels

    @override
    def parse_predictions(self, predictions: FloatArray, row_count: int) -> tuple[FloatArray, BoolArray]:
        class_count = len(self.class_names)
        if class_count == 2 and predictions.ndim == 1:
            predictions = np.stack([1 - predictions, predictions], 1)
        if predictions.shape != (row_count, class_count):
            raise InputError(
                f"predictions must have {class_count} probabilities for each of {row_count:,} queries, "
                f"got shape {predictions.shape}"
            )
        return predictions, (predictions >= 0).all(1) & (abs(predictions.sum(1) - 1) < PROBABILITY_TOLERANCE)

    @override
    def create_forecast(self, predictions: FloatArray) -> Forecast:
        return Forecast.from_probabilities(predictions.astype(np.float32))

    @override
    def score_forecast(
        self, forecast: Forecast, labels: FloatArray, slicings: Mapping[str, Slicing], macro_slicing: str
    ) -> ClassScores:
        return score_classes(forecast, labels, slicings, macro_slicing)

    @override
    def fit_estimator(self, estimator: Any, reads: Float32Array, labels: FloatArray) -> None:
        if not hasattr(estimator, "predict_proba"):
            raise InputError(f"learner must have `predict_proba` for class labels, got a {type(estimator).__name__}")
        estimator.fit(reads, labels.astype(np.int64))

    @override
    def apply_estimator(self, estimator: Any, reads: Float32Array) -> Forecast:
        probabilities = np.zeros((len(reads), len(self.class_names)), np.float32)
        probabilities[:, np.asarray(estimator.classes_, np.int64)] = estimator.predict_proba(reads)
        return Forecast.from_probabilities(probabilities)
