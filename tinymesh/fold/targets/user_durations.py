"""Censoring the durations that users label, whose unit is not declared."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, fill_nan
from tinymesh.fold.common.time_units import DAY, HOUR, WEEK
from tinymesh.fold.targets.labeled_queries import Censoring, LabeledQueries

UNIT_SECONDS = (1e-3, 1, 60, HOUR, DAY, WEEK)
MIN_MATCHING_SHARE = 0.99
RELATIVE_TOLERANCE = 0.01
IMPUTATION_SEED = 0


def censor_durations(labeled: LabeledQueries, boundaries: tuple[int, int], ticks_per_second: int) -> LabeledQueries:
    """Return `labeled` with each row's censoring time, and with the rows that straddle `boundaries` censored there.

    That requires labels that measure the time from `cutoff` to `label_time`. Other straddling rows are unchanged.
    """
    censoring = labeled.get_censoring()
    cutoff = labeled.queries.cutoff
    bounds = fill_nan(censoring.duration, censoring.limit)
    is_train = labeled.label_time < boundaries[0]
    unit = infer_unit((labeled.label_time - cutoff)[is_train] / ticks_per_second, bounds[is_train])
    split = np.searchsorted(boundaries, cutoff, "right")
    split_end = np.append(boundaries, np.iinfo(np.int64).max)[split]
    is_straddling = labeled.label_time >= split_end
    is_dropout = np.isnan(labeled.labels) & ~is_straddling
    limit = np.full(len(labeled), np.inf)
    label_time = labeled.label_time
    labels = labeled.labels
    if unit is not None:
        is_bounded = split_end < np.iinfo(np.int64).max - 1
        limit[is_bounded] = (split_end - cutoff)[is_bounded] / (ticks_per_second * unit)
        bounds = np.where(is_straddling, limit, bounds)
        limit = np.maximum(limit, bounds)
        label_time = np.minimum(label_time, split_end - 1)
        labels = np.where(is_straddling, np.nan, labels)
    for code in np.unique(split):
        rows = np.flatnonzero((split == code) & (label_time < split_end))
        limit[rows] = np.minimum(limit[rows], impute_dropout_times(bounds[rows], is_dropout[rows]))
    return evolve(labeled, labels=labels, label_time=label_time, censoring=Censoring(labels, limit))


def infer_unit(seconds: FloatArray, labels: FloatArray) -> float | None:
    """Return the unit, in seconds, in which `labels` equal `seconds` up to rounding; None if there is none.

    >>> infer_unit(np.array([7200.0, 19800.0]), np.array([2.0, 5.0])), infer_unit(np.full(2, 9e3), np.array([3.0, 70]))
    (3600, None)
    """
    if not (labels.sum() > 0 and seconds.sum() > 0):
        return None
    unit = min(UNIT_SECONDS, key=lambda candidate: abs(np.log(seconds.sum() / labels.sum() / candidate)))
    rounding = 1 if not (labels % 1).any() else max(1 / unit, RELATIVE_TOLERANCE)
    is_matching = np.abs(seconds / unit - labels) <= rounding + RELATIVE_TOLERANCE * labels
    return unit if is_matching.mean() >= MIN_MATCHING_SHARE else None


def impute_dropout_times(bounds: FloatArray, is_dropout: BoolArray) -> FloatArray:
    """Return each dropout's own bound, and for other rows a later time drawn from the dropouts' estimated hazard.

    The censored MAE is proper only if every row has a censoring time, and a table has it only for censored rows.
    """
    order = np.lexsort((is_dropout, bounds))
    cumulative_hazard = np.cumsum(is_dropout[order] / np.arange(len(order), 0, -1))
    thresholds = cumulative_hazard + np.random.default_rng(IMPUTATION_SEED).exponential(size=len(order))
    times = np.empty(len(order))
    times[order] = np.append(bounds[order], np.inf)[cumulative_hazard.searchsorted(thresholds)]
    return np.where(is_dropout, bounds, times)
