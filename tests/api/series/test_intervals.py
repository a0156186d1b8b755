"""The prediction intervals of a series hold for each step ahead."""

import numpy as np
import pytest

import tinymesh
from tests.api.series.helpers import FAST_SETTINGS, HORIZON, create_task, simulate_counts
from tinymesh.fold.distributions.negative_binomial import fit_step_dispersions


def test_intervals_cover_the_nearest_and_the_farthest_step():
    # Large counts make the level's drift dominate the Poisson noise, and the quantiles nearly continuous.
    level = simulate_counts(1500).fillna(0).sum(axis=1).ewm(alpha=0.3).mean().to_numpy()
    frame = simulate_counts(1500)
    frame[:] = np.random.default_rng(0).poisson(np.outer(level, [8, 2, 4]))
    task = create_task(frame)
    lower, _, upper = tinymesh.fit(task, **FAST_SETTINGS | {"steps": 300}).predict(task).quantiles.T
    is_covered = (lower <= task.target) & (task.target <= upper)
    coverage = [is_covered[(task.split > 0) & (task.queries.ahead == ahead)].mean() for ahead in (1, HORIZON)]
    assert coverage == pytest.approx([0.8, 0.8], abs=0.06)


def test_step_with_no_samples_uses_the_dispersion_of_the_next_step():
    rng = np.random.default_rng(0)
    ahead = np.repeat([1, 3], 2000)
    shape = np.where(ahead == 1, 20, 2)
    parameters = fit_step_dispersions(np.full(4000, 50.0), rng.poisson(rng.gamma(shape, 50 / shape)), ahead)
    assert parameters[:, 0] * 50 ** -parameters[:, 1] == pytest.approx([0.05, 0.5, 0.5], rel=0.15)
