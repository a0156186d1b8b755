"""The seasonal profile of a count series, and its stored form."""

import numpy as np
import pytest

from tinymesh.tasks.io.time_grid import Grid
from tinymesh.tasks.series.decayed_sums import compute_decayed_sums
from tinymesh.tasks.series.profile import ProfileEstimator
from tinymesh.tasks.series.tables import ProfileOptions, ProfileSpec, SeriesTables

HISTORY = np.random.default_rng(0).poisson(4, (40, 2)).astype(float)


def test_closed_form_expected_sums_equal_recurrence():
    ((_, profile),) = ProfileEstimator(ProfileSpec(HISTORY, 2, 6)).iterate_query_profiles(np.array([50]))
    expected = compute_decayed_sums(profile.get_expected_counts(np.arange(500)), 0)
    np.testing.assert_allclose(profile.compute_expected_sums(np.arange(501)), expected, atol=1e-9)


@pytest.mark.parametrize("causal_event_profiles", [True, False])
@pytest.mark.parametrize("cross_fit_day_types", [True, False])
def test_tables_round_trip_through_arrays(causal_event_profiles, cross_fit_day_types):
    options = ProfileOptions(causal_event_profiles, cross_fit_day_types)
    tables = SeriesTables(np.array([1, 0]), Grid(0, 100, 10), ProfileSpec(HISTORY, 2, 6, options), horizon=3)
    parsed = SeriesTables.from_arrays(tables.to_arrays())
    assert parsed.profile_spec.options == options
    np.testing.assert_equal(parsed.to_arrays(), tables.to_arrays())
