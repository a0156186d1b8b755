"""For each target, forecasts ignore later events, and a stream equals the batch path."""

import pickle

import numpy as np
import pytest

import tinymesh
from tests.api.targets.helpers import fit_target, sample_queries

pytestmark = pytest.mark.parametrize("target", ["wait", "arrival", "node", "actor-gap"])

PERTURBATIONS = {
    "drop": lambda table, mask: table[~mask],
    "delay": lambda table, mask: table.assign(
        time=table.time.mask(mask, table.time + 77), known=table.known.mask(mask, table.known + 77)
    ),
    "replace node": lambda table, mask: table.assign(stop=table.stop.mask(mask, table.stop[0])),
}


def get_forecast_matrix(predictions):
    return predictions.probabilities if predictions.classes else predictions.quantiles


@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_later_events_change_no_forecast(target, perturbation):
    table, _, model = fit_target(target)
    queries = sample_queries(table)
    cutoff = queries.cutoff[75]
    expected = get_forecast_matrix(model.predict(table, queries))
    actual = get_forecast_matrix(model.predict(PERTURBATIONS[perturbation](table, table.known >= cutoff), queries))
    is_earlier = (queries.cutoff <= cutoff).to_numpy()
    np.testing.assert_array_equal(actual[is_earlier], expected[is_earlier])
    assert not np.array_equal(actual[~is_earlier], expected[~is_earlier], equal_nan=True)


def test_stream_of_loaded_model_equals_batch(target, tmp_path):
    table, _, model = fit_target(target)
    queries = sample_queries(table)
    batch = model.predict(table, queries)
    model.save(tmp_path / "model")
    next_known_time = queries.cutoff[0]
    stream = tinymesh.load(tmp_path / "model").stream(table[table.known < next_known_time])
    results = []
    for index, query in enumerate(queries.itertuples()):
        # Events at the cutoff are ingested too, and must not affect the forecast.
        for event in table[table.known.between(next_known_time, query.cutoff)].sort_values("known").itertuples():
            category = getattr(event, "line", None)
            stream.observe(event.time, event.stop, actor=event.trip, category=category, known_at=event.known)
        results.append(stream.predict(query.stop, query.cutoff, actor=None if target == "wait" else query.trip))
        next_known_time = max(next_known_time, query.cutoff + 1)
        if index == 70:
            stream.save(tmp_path / "stream")
            stream = pickle.loads(pickle.dumps(tinymesh.resume(tmp_path / "stream")))
    assert (batch.status == "ok").sum() > 50
    assert [result.status[0] for result in results] == batch.status.tolist()
    assert [result.node[0] for result in results] == batch.node.tolist()
    actual = np.vstack([get_forecast_matrix(result) for result in results])
    np.testing.assert_allclose(actual, get_forecast_matrix(batch), rtol=1e-3, atol=1e-3)
