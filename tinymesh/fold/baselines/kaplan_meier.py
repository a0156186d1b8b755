"""The Kaplan-Meier estimator, for many groups of right-censored durations at once."""

import numpy as np

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array, get_run_bounds, mark_run_starts

LEVEL_TOLERANCE = 1e-9
MIN_STEP_SURVIVAL = 1e-12


def estimate_kaplan_meier(
    group: Int64Array, durations: FloatArray, is_censored: BoolArray
) -> tuple[Int64Array, FloatArray, FloatArray]:
    """Return each distinct `group`, its median given that the event occurs, and the probability that it occurs.

    Rows must be sorted by `group` and then by `durations`, which for a censored row is its lower bound. The event is
    taken never to occur if it has not by the group's longest duration. With no censored row the median is the usual
    one, and with no other row it is NaN.

    >>> estimate_kaplan_meier(np.zeros(4, int), np.array([1.0, 2.0, 3.0, 4.0]), np.array([0, 1, 0, 1], bool))[1:]
    (array([3.]), array([0.625]))
    """
    starts, lengths = get_run_bounds(mark_run_starts(group))
    if not len(starts):
        return group, np.zeros(0), np.zeros(0)
    at_risk = np.repeat(starts + lengths, lengths) - np.arange(len(group))
    log_steps = np.where(is_censored, 0, np.log(np.maximum(1 - 1 / at_risk, MIN_STEP_SURVIVAL)))
    cumulative = np.cumsum(log_steps)
    cdf = -np.expm1(cumulative - np.repeat(cumulative[starts] - log_steps[starts], lengths))
    event_probability = cdf[starts + lengths - 1]
    half = np.repeat(event_probability / 2, lengths)
    tolerance = LEVEL_TOLERANCE + np.finfo(float).eps * 4 * abs(cumulative[-1])
    lower, upper = (
        durations[starts + np.minimum(np.add.reduceat(cdf < level, starts, dtype=np.int64), lengths - 1)]
        for level in (half - tolerance, half + tolerance)
    )
    has_event = np.add.reduceat(~is_censored, starts, dtype=np.int64) > 0
    return group[starts], np.where(has_event, lower + (upper - lower) / 2, np.nan), event_probability
