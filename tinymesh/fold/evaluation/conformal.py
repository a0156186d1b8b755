"""Adaptive conformal inference: a scale on each quantile's distance from the median, updated by each label.

A label beyond a quantile increases its scale and any other label decreases it, by amounts that cancel at the nominal
miss rate. The scales are fold state: each episode starts at 1, and a query sees only labels before its cutoff.
"""

from collections.abc import Sequence

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray, Int64Array, get_run_bounds, mark_run_starts
from tinymesh.fold.records import Id

LEARNING_RATE = 0.01
RAMP_WIDTH = 0.1
"""The relative width of the linear ramp that replaces the 0/1 miss indicator, to make it robust to rounding."""

MIN_SCALE = 0.05
MAX_SCALE = 20.0


@frozen
class ConformalState:
    """A stream's `scales`, and for each node or actor the `pending` forecast whose label has not arrived.

    A forecast is a row of `Model.create_pending_rows`. `previous_scales` are the scales before the latest closed group.
    """

    scales: tuple[float, ...]
    pending: tuple[tuple[Id, tuple[float, ...]], ...] = ()
    previous_scales: tuple[float, ...] = ()


def compute_conformity_scores(outputs: FloatArray, labels: FloatArray, quantile_levels: Sequence[float]) -> FloatArray:
    """Return `(label - median) / (quantile - median)` for the quantiles `outputs`, shaped `[labels, levels]`."""
    median = outputs[:, quantile_levels.index(0.5), None]
    with np.errstate(all="ignore"):
        return np.nan_to_num((labels[:, None] - median) / (outputs - median))


def fit_conformal_scales(scores: FloatArray, quantile_levels: Sequence[float]) -> tuple[float, ...]:
    """Return the scale that gives each of `quantile_levels` its nominal miss rate on the conformity `scores`."""
    return tuple(
        1.0 if level == 0.5 else max(float(np.quantile(level_scores, max(level, 1 - level))), 0.0) + 1e-6
        for level_scores, level in zip(scores.T, quantile_levels, strict=True)
    )


def choose_learning_rate(pending_count: float) -> float:
    """Return the rate for a log in which about `pending_count` durations are open at once.

    Short durations end first, so about that many labels are unrepresentative. This bounds their total effect.
    """
    return min(LEARNING_RATE, 1 / max(pending_count, 1))


def update_conformal_scale(
    scale: float, scores: Sequence[float], level: float, rate: float = LEARNING_RATE
) -> list[float]:
    """Return the scale of the quantile at `level` after each of the conformity `scores`, starting from `scale`.

    >>> [round(scale, 4) for scale in update_conformal_scale(1.0, [3.0, 0.2], 0.9)]
    [1.009, 1.008]
    """
    miss_rate = min(level, 1 - level)
    scales = []
    # This loop runs once for each label, so it clips with conditional expressions, which are faster than calls.
    for score in scores:
        ramp = (score / scale - 1) / RAMP_WIDTH + 0.5
        miss = 0.0 if ramp < 0 else 1.0 if ramp > 1 else ramp
        scale *= 1 + rate * (miss - miss_rate)
        scale = MIN_SCALE if scale < MIN_SCALE else MAX_SCALE if scale > MAX_SCALE else scale
        scales.append(scale)
    return scales


def accumulate_conformal_scales(
    scores: FloatArray,
    episodes: Int64Array,
    quantile_levels: Sequence[float],
    rate: float,
    first_scales: Sequence[float],
) -> FloatArray:
    """Return the scales after each row of `scores`, and a last row of initial scales: `[labels + 1, levels]`.

    The first of `episodes` continues from `first_scales`, and the others start at 1.
    """
    scales = np.ones((len(scores) + 1, len(quantile_levels)))
    for start, length in zip(*get_run_bounds(mark_run_starts(episodes)), strict=True):
        rows = slice(start, start + length)
        for column, level in enumerate(quantile_levels):
            if level != 0.5:
                scale = 1.0 if start else first_scales[column]
                scales[rows, column] = update_conformal_scale(scale, scores[rows, column].tolist(), level, rate)
    return scales


def scale_quantiles(outputs: FloatArray, scales: FloatArray, quantile_levels: Sequence[float]) -> FloatArray:
    """Multiply the distance of each quantile in `outputs` from the median by `scales`, preventing crossing."""
    median_index = quantile_levels.index(0.5)
    median = outputs[:, median_index, None]
    quantiles = median + scales * (outputs - median)
    if len(quantile_levels) > 3 or median_index != 1:
        quantiles[:, median_index:] = np.maximum.accumulate(quantiles[:, median_index:], 1)
        quantiles[:, median_index::-1] = np.minimum.accumulate(quantiles[:, median_index::-1], 1)
    return quantiles
