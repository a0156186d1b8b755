"""The estimators and scores for censored durations."""

import numpy as np
import pytest

from tinymesh.fold.baselines.kaplan_meier import estimate_kaplan_meier
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.targets.user_durations import impute_dropout_times


def estimate_by_loop(durations, is_censored):
    survival = np.cumprod([1 - (not flag) / (len(durations) - index) for index, flag in enumerate(is_censored)])
    event_probability = 1 - survival[-1]
    return durations[np.argmax(1 - survival >= event_probability / 2)], event_probability


@pytest.mark.parametrize("seed", range(5))
def test_kaplan_meier_matches_a_loop_over_each_group(seed):
    rng = np.random.default_rng(seed)
    durations = np.sort(rng.exponential(size=(3, 41)), 1)
    is_censored = rng.random((3, 41)) < 0.4
    _, *estimates = estimate_kaplan_meier(np.arange(3).repeat(41), durations.ravel(), is_censored.ravel())
    np.testing.assert_allclose(
        np.transpose(estimates), list(map(estimate_by_loop, durations, is_censored, strict=True))
    )


@pytest.mark.parametrize("mean_censoring_time", [1, 2, 9])
@pytest.mark.parametrize("is_imputed", [False, True])
def test_censored_mae_is_lowest_at_the_true_median(mean_censoring_time, is_imputed):
    rng = np.random.default_rng(0)
    durations = rng.lognormal(0, 1, 40_000)
    limit = rng.exponential(mean_censoring_time, 40_000)
    labels = np.where(durations < limit, durations, np.nan)
    if is_imputed:
        limit = impute_dropout_times(np.minimum(durations, limit), np.isnan(labels))
    errors = {
        median: Forecast(np.full(40_000, median), censoring_time=limit).compute_error("censored_mae", labels)
        for median in (0.7, 0.85, 1.0, 1.2, 1.5)
    }
    assert min(errors, key=errors.get) == 1.0
