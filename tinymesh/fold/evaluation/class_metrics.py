"""Metrics of class forecasts."""

from collections.abc import Mapping

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray
from tinymesh.fold.evaluation.metrics import Forecast, Slicing


@frozen
class SliceLoss:
    """The log loss and accuracy of the `count` covered queries of one slice."""

    count: int
    log_loss: float
    accuracy: float


@frozen
class ClassScores:
    """The metrics of a class forecast, over the `covered` of its `targets` queries that have a prediction.

    `auc` is defined for two classes only, and treats the second as positive.
    """

    targets: int
    covered: int
    coverage: float
    log_loss: float
    accuracy: float
    macro_log_loss: float
    slices: Mapping[str, Mapping[str, SliceLoss]]
    auc: float | None = None
    censored_share: float | None = None
    censored_log_loss: float | None = None
    log_likelihood: float | None = None


def score_classes(
    forecast: Forecast, labels: FloatArray, slicings: Mapping[str, Slicing], macro_slicing: str
) -> ClassScores:
    """Compute every metric of `forecast`, which must cover at least one of the class codes `labels`."""
    assert forecast.probabilities is not None
    is_covered = forecast.is_covered & ~np.isnan(labels)
    losses = forecast.compute_losses("log_loss", labels)[is_covered]
    is_correct = (forecast.prediction == labels)[is_covered]
    slices = {
        name: {
            label: SliceLoss(count, *means)
            for label, (count, means) in slicing.compute_means(is_covered, losses, is_correct).items()
        }
        for name, slicing in slicings.items()
    }
    is_binary = forecast.probabilities.shape[1] == 2
    return ClassScores(
        targets=len(labels),
        covered=int(forecast.is_covered.sum()),
        coverage=float(forecast.is_covered.mean()),
        log_loss=float(losses.mean()),
        accuracy=float(is_correct.mean()),
        macro_log_loss=float(np.mean([slice_loss.log_loss for slice_loss in slices[macro_slicing].values()])),
        slices=slices,
        auc=compute_auc(forecast.probabilities[is_covered, 1], labels[is_covered] == 1) if is_binary else None,
        **forecast.compute_censored_scores("censored_log_loss", labels),
    )


def compute_auc(probabilities: Float32Array, is_positive: BoolArray) -> float | None:
    """Return the area under the ROC curve, counting ties as half, or None unless both classes occur.

    >>> compute_auc(np.array([0.1, 0.4, 0.4, 0.8]), np.array([False, False, True, True]))
    0.875
    """
    negatives = np.sort(probabilities[~is_positive])
    positives = probabilities[is_positive]
    if not len(positives) or not len(negatives):
        return None
    concordant_pairs = sum(int(negatives.searchsorted(positives, side).sum()) for side in ("left", "right")) / 2
    return concordant_pairs / (len(positives) * len(negatives))
