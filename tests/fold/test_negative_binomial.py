"""The negative binomial distribution agrees with NumPy's sampler."""

import numpy as np
import pytest

from tinymesh.fold.distributions.negative_binomial import compute_count_quantiles, compute_dispersion, fit_dispersion

MEAN = 12.0
DISPERSION = 0.25


@pytest.fixture(scope="module")
def samples():
    return np.random.default_rng(0).negative_binomial(1 / DISPERSION, 1 / (1 + DISPERSION * MEAN), 100_000) * 1.0


def test_dispersion_is_recovered_from_samples(samples):
    parameters = fit_dispersion(np.full(len(samples), MEAN), samples)
    assert compute_dispersion(np.array([MEAN]), *parameters) == pytest.approx([DISPERSION], rel=0.2)


def test_quantiles_equal_sample_quantiles(samples):
    levels = (0.1, 0.5, 0.9)
    (quantiles,) = compute_count_quantiles(np.array([MEAN]), DISPERSION, levels)
    np.testing.assert_array_equal(quantiles, np.quantile(samples, levels))
