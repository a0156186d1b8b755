"""A series model's inputs depend neither on later steps nor on their label. Injected leaks must be detected."""

import attrs
import numpy as np
import pytest

import tinymesh
from tests.api.series.helpers import FAST_SETTINGS, FRAME, create_task
from tinymesh.fold.baselines import seasonal
from tinymesh.fold.common.array_ops import append_sentinel_row
from tinymesh.fold.evaluation.splits import TRAIN
from tinymesh.tasks.series.profile import ProfileEstimator
from tinymesh.tasks.series.series_features import SeriesFeaturizer

FUTURE_LEAK_MESSAGE = "future leakage"
LABEL_LEAK_MESSAGE = "label leakage"
TRAINING_STEPS = (3, 60, 131, 209)


def perturb_steps(steps):
    frame = FRAME.copy()
    frame.iloc[steps] = 3 * frame.iloc[steps] + 50
    return frame


def stack_inputs_and_forecasts(model, task):
    baselines = [append_sentinel_row(arm.table, np.nan)[arm.index] for arm in task.baseline_forecasts.values()]
    return np.column_stack([model.reads(task).matrix, model.predict(task).quantiles, *baselines])


def assert_no_future_leakage(model):
    first_perturbed_step = 270
    task = create_task(FRAME)
    expected = stack_inputs_and_forecasts(model, task)
    actual = stack_inputs_and_forecasts(model, create_task(perturb_steps(slice(first_perturbed_step, None))))
    is_earlier = task.queries.cutoff <= first_perturbed_step
    assert (task.label_time[is_earlier] >= first_perturbed_step).sum() > 50
    np.testing.assert_array_equal(actual[is_earlier], expected[is_earlier], FUTURE_LEAK_MESSAGE)
    assert (actual != expected)[~is_earlier].any(1).all()


def test_later_steps_change_no_input_baseline_or_forecast(model):
    assert_no_future_leakage(model)


@pytest.mark.parametrize("cutoff", [100, 211, 250])
def test_truncating_or_perturbing_series_preserves_earlier_forecasts(model, cutoff):
    predictions = model.predict(FRAME)
    expected = predictions.prediction[predictions.cutoff <= cutoff]
    np.testing.assert_array_equal(model.predict(FRAME[:cutoff]).prediction[: len(expected)], expected)
    perturbed = model.predict(perturb_steps(slice(cutoff, None)))
    np.testing.assert_array_equal(perturbed.prediction[: len(expected)], expected)


def test_lag_relative_to_target_step_is_detected(model, monkeypatch):
    compute_lagged = seasonal.lagged

    def compute_lagged_from_target(events, queries, lag):
        shifted = attrs.evolve(queries, cutoff=seasonal.get_target_step(queries), ahead=np.zeros_like(queries.ahead))
        return compute_lagged(events, shifted, lag)

    monkeypatch.setattr(seasonal, "lagged", compute_lagged_from_target)
    with pytest.raises(AssertionError, match=FUTURE_LEAK_MESSAGE):
        assert_no_future_leakage(model)


def test_decayed_sums_from_next_cutoff_are_detected(model, monkeypatch):
    build_queries = SeriesFeaturizer.build_queries

    def build_queries_from_next_sums(featurizer, state):
        return build_queries(featurizer, attrs.evolve(state, sums=np.roll(state.sums, -1, 0)))

    monkeypatch.setattr(SeriesFeaturizer, "build_queries", build_queries_from_next_sums)
    with pytest.raises(AssertionError, match=FUTURE_LEAK_MESSAGE):
        assert_no_future_leakage(model)


def compute_label_inputs(model, task, row_mask):
    """Return the head inputs, the anchor and the seasonal median of the queries in `row_mask`."""
    median = task.anchor.seasonal_median.compute_forecast(task.queries[row_mask], np.zeros_like(task.row[row_mask]))
    return np.column_stack([model.reads(task).matrix[row_mask], task.anchor_forecast[row_mask], median])


def assert_no_label_leakage(model, step):
    task = create_task(FRAME)
    perturbed_task = create_task(perturb_steps(step))
    row_mask = task.label_time == step
    assert (task.split[row_mask] == TRAIN).all()
    assert (task.target != perturbed_task.target)[row_mask].all()
    actual = compute_label_inputs(model, perturbed_task, row_mask)
    np.testing.assert_array_equal(actual, compute_label_inputs(model, task, row_mask), LABEL_LEAK_MESSAGE)


@pytest.mark.parametrize("step", TRAINING_STEPS)
def test_training_inputs_are_independent_of_their_label(model, step):
    assert_no_label_leakage(model, step)


def test_noncausal_event_profiles_are_detected(model, monkeypatch):
    monkeypatch.setattr(ProfileEstimator, "iterate_event_profiles", ProfileEstimator.iterate_query_profiles)
    with pytest.raises(AssertionError, match=LABEL_LEAK_MESSAGE):
        assert_no_label_leakage(model, step=60)


def test_held_out_steps_do_not_affect_fitted_state(task, model):
    frame = FRAME.copy()
    frame.iloc[task.boundaries[0] :] += 1
    perturbed_task = create_task(frame)
    refitted = tinymesh.fit(perturbed_task, **FAST_SETTINGS)
    np.testing.assert_array_equal(
        perturbed_task.baseline_forecasts["hour_of_week"].table, task.baseline_forecasts["hour_of_week"].table
    )
    np.testing.assert_equal(refitted.weights, model.weights)
    np.testing.assert_equal(refitted.model.dispersion, model.model.dispersion)
    np.testing.assert_equal(dict(refitted.model.tables), dict(model.model.tables))
    is_training = task.split == TRAIN
    expected_inputs = model.reads(task).matrix[is_training]
    np.testing.assert_array_equal(refitted.reads(perturbed_task).matrix[is_training], expected_inputs)
