"""With the model and the queries fixed, events after a cutoff change no forecast."""

import attrs
import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.synthetic_logs import simulate_shuttles
from tinymesh.fold.common.array_ops import take_with_default
from tinymesh.fold.evaluation.splits import VALIDATION
from tinymesh.fold.index.asof_join import Sequences
from tinymesh.fold.readers.neighbor_messages import NeighborIndex


@pytest.fixture(scope="module", params=["simulated", "real"])
def headway_task(request):
    if request.param == "real":
        return tinymesh.mbta(request.getfixturevalue("data")("lamp"))
    return tinymesh.mbta(request.getfixturevalue("subway"))


def assert_forecasts_are_causal(model, task):
    """Assert that deleting or delaying the events from a cutoff on changes only the forecasts after it."""
    events = task.events
    cutoffs = task.queries.cutoff
    expected = model.predict(task).prediction
    for cutoff in np.quantile(cutoffs[task.split == VALIDATION], [0.3, 0.7], method="nearest"):
        is_past_query = cutoffs <= cutoff
        is_future_event = events.time >= cutoff
        has_pending_label = cutoffs - 1 + task.target > cutoff
        assert has_pending_label[is_past_query].sum() > 50, "too few compared queries have a label after the cutoff"
        delayed_events = attrs.evolve(events, time=events.time + 77 * is_future_event).sort_rows()
        for perturbed_events in events[~is_future_event], delayed_events:
            actual = model.predict(attrs.evolve(task, events=perturbed_events)).prediction
            np.testing.assert_array_equal(actual[is_past_query], expected[is_past_query], "future events leaked")
            assert (actual != expected)[~is_past_query].any()


@pytest.mark.parametrize("arm", ["topology/true", "memory/true", "memory/self", "actor/true"])
def test_delaying_or_deleting_future_events_changes_no_forecast(headway_task, arm):
    assert_forecasts_are_causal(tinymesh.fit(headway_task, arm, **FAST_TRAINING), headway_task)


def test_causality_check_detects_ages_measured_at_the_next_event(headway_task, monkeypatch):
    average_messages = NeighborIndex._average_messages

    def average_messages_with_leak(self, index, cutoff):
        means, message_count = average_messages(self, index, cutoff)
        sequences = Sequences.from_events(self.events, self.events.node)
        next_rows = sequences.rows[sequences.find_latest(index.node, index.horizon) + 1]
        means[1] += np.clip(take_with_default(self.events.time, next_rows, 0) - cutoff, 0, 3600)
        return means, message_count

    monkeypatch.setattr(NeighborIndex, "_average_messages", average_messages_with_leak)
    with pytest.raises(AssertionError, match="future events leaked"):
        assert_forecasts_are_causal(tinymesh.fit(headway_task, "memory/self", **FAST_TRAINING), headway_task)


def test_model_reads_pass_the_audit(model):
    events = pd.DataFrame(simulate_shuttles())
    queries = pd.DataFrame({"cutoff": events.time, "stop": events.stop})[50::9]
    assert tinymesh.audit(lambda *tables: model.reads(*tables).matrix, events, queries, node="stop", cuts=3)


@pytest.mark.parametrize("arm", ["memory/true", "actor/true"])
def test_fitted_model_and_validation_scores_do_not_depend_on_the_test_split(tmp_path, arm):
    table = simulate_shuttles()
    validation_from, test_from = np.quantile(table["time"], [0.6, 0.8]).astype(int).tolist()
    is_test = table["time"] >= test_from
    perturbed_table = simulate_shuttles()
    perturbed_table["load"][is_test] *= 1000
    perturbed_table["stop"][is_test & (table["stop"] == "s3")] = "a new stop"
    perturbed_table["line"][is_test] = "a new line"
    perturbed_table["time"][is_test] += 12_345

    def run_study(source, output_directory):
        log = tinymesh.read_events(source, **COLUMNS, value="load")
        task = tinymesh.next_value(log, validation_from=validation_from, test_from=test_from)
        tinymesh.study(task, arms=arm, seeds=[0], out=output_directory, **FAST_TRAINING)
        return [(output_directory / name).read_bytes() for name in ("validation.json", "model.safetensors")]

    assert run_study(perturbed_table, tmp_path / "perturbed") == run_study(table, tmp_path / "original")
