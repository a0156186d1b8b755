"""The options and side effects of `fit`: callbacks, setting types, pickling and the caller's random state."""

import pickle

import attrs
import numpy as np
import pytest
from tinygrad import Tensor, nn

import tinymesh
from tests.api.conftest import COLUMNS, FAST_TRAINING
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh.fold.config.settings import SettingOverrides, Settings, Training


def test_callback_receives_the_curve_and_can_stop_training(task, model):
    curve = []

    def record_checkpoint(step, error):
        curve.append((step, error))
        return step >= 45

    stopped_model = tinymesh.fit(task, **FAST_TRAINING, callback=record_checkpoint)
    assert stopped_model.curve == tuple(curve)
    assert stopped_model.curve == model.curve[:4]
    assert (stopped_model.best_step, stopped_model.best_score) == min(curve, key=lambda checkpoint: checkpoint[1])


def test_best_score_is_the_selection_metric_of_the_returned_model(task):
    model = tinymesh.fit(task, **FAST_TRAINING, selection_metric="mae")
    validation_errors = np.abs(model.predict(task).prediction - task.target)[task.split == 1]
    assert np.nanmean(validation_errors) == pytest.approx(model.best_score)


def test_callback_exception_propagates(task):
    with pytest.raises(ZeroDivisionError):
        tinymesh.fit(task, **FAST_TRAINING, callback=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("anneal", "false", False),
        ("batch", np.int64(8), 8),
        ("widths", "8, 4", (8, 4)),
        ("steps", "1e3", 1000),
        ("learning_rate", 1, 1.0),
    ],
)
def test_setting_is_converted_to_its_declared_type(name, value, expected):
    assert repr(getattr(Settings().changed(**{name: value}).actor, name)) == repr(expected)


def test_setting_overrides_declare_every_training_option():
    prefixes = "", "topology_", "memory_", "actor_"
    training_keys = {f"{prefix}{option}" for prefix in prefixes for option in attrs.fields_dict(Training)}
    expected_difference = {
        "candidates",
        "max_age",
        "topology_hidden",
        "topology_window",
        "topology_pretrain",
        "actor_pretrain",
    }
    assert set(SettingOverrides.__annotations__) ^ training_keys == expected_difference


def test_pickled_model_gives_identical_quantiles(model, task):
    assert pickle.loads(pickle.dumps(model)).predict(task).quantiles.tolist() == model.predict(task).quantiles.tolist()


def test_pickled_stream_gives_an_identical_prediction(model):
    stream = model.stream(simulate_shuttles())
    assert pickle.loads(pickle.dumps(stream)).predict("s3").prediction == stream.predict("s3").prediction


def test_fit_preserves_the_tinygrad_random_state():
    task = tinymesh.next_gap(tinymesh.read_events(simulate_shuttles(40, seed=START_TIME), **COLUMNS))

    def sample_before_and_after(action):
        Tensor.manual_seed(7)
        first_sample = Tensor.rand(2).tolist()
        action()
        return first_sample, Tensor.rand(2).tolist()

    actual = sample_before_and_after(lambda: tinymesh.fit(task, "topology/true", head=nn.Linear, steps=0))
    assert actual == sample_before_and_after(lambda: None)
