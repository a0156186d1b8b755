"""The targets about an actor's next event: `next_node` and `next_gap(of="actor")`."""

import numpy as np
import pytest

from tests.api.targets.helpers import fit_target


def create_check_queries(table):
    """Return a query after each of the last 100 `check` events, with the index of that event."""
    events = table.query("stop == 'check'")[-100:]
    return events.assign(cutoff=events.time + 1)[["cutoff", "trip"]]


def test_default_settings_cover_complete_cases():
    settings = fit_target("node").task.settings
    assert settings.actor.window == 8
    assert settings.max_age > 6000


def test_dependency_three_events_back_is_learned():
    table, _, model = fit_target("node")
    queries = create_check_queries(table)
    predictions = model.predict(table, queries)
    assert (predictions.prediction == table.stop[queries.index + 1]).all()
    assert (predictions.node == "check").all()
    assert (predictions.happened() == predictions.prediction).all()
    assert predictions.table()["probability"].mean() > 0.9
    np.testing.assert_allclose(predictions.probabilities.sum(1), 1, rtol=1e-5)


def test_actor_gap_is_learned():
    table, _, model = fit_target("actor-gap")
    predictions = model.predict(table, create_check_queries(table))
    assert predictions.happened().std() > 2000
    assert np.abs(predictions.prediction - predictions.happened()).mean() < 300


@pytest.mark.parametrize("elapsed", [999, 9999])
def test_actor_gap_is_at_least_elapsed_time(elapsed):
    table, _, model = fit_target("actor-gap")
    query = create_check_queries(table)[-1:]
    initial = model.predict(table, query)
    truncated_table = table[table.time < query.cutoff.item()]
    later = model.predict(truncated_table, query.assign(cutoff=query.cutoff + elapsed))
    assert later.prediction >= initial.prediction
    assert later.quantiles.min() > elapsed
