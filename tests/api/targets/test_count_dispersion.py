"""The negative binomial dispersion that gives a count forecast its quantiles."""

import numpy as np
import pytest

from tinymesh.fold.distributions.negative_binomial import compute_count_quantiles, compute_dispersion, fit_dispersion


@pytest.mark.parametrize(("scale", "power"), [(0.2, 0.0), (0.5, 0.5), (2.0, 1.0)])
def test_mean_dependent_dispersion_is_recovered(scale, power):
    rng = np.random.default_rng(0)
    mean = rng.lognormal(2, 2, 20_000).clip(0.1, 2000)
    dispersion = compute_dispersion(mean, scale, power)
    counts = rng.negative_binomial(1 / dispersion, 1 / (1 + dispersion * mean))
    parameters = fit_dispersion(mean, counts)
    assert parameters == pytest.approx([scale, power], rel=0.15, abs=0.04)
    quantiles = compute_count_quantiles(mean, compute_dispersion(mean, *parameters), (0.1, 0.5, 0.9))
    assert (counts[:, None] <= quantiles)[mean > 50].mean(0) == pytest.approx([0.1, 0.5, 0.9], abs=0.03)
