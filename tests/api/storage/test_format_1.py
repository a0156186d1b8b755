"""Files that release 0.1.0 saved are migrated, and give the forecasts that they gave then."""

import json

import numpy as np
import pytest

import tinymesh
from tests.stored.format_1 import CASES, DIRECTORY, CustomHead, compute_forecasts, create_events

CUSTOM_HEAD_PATH = DIRECTORY / "format-1-actor-own-head.safetensors"


@pytest.mark.parametrize("name", ["memory", "actor"])
def test_stream_gives_stored_forecasts(name):
    expected = json.loads((DIRECTORY / "format-1.json").read_text())[name]
    stream = tinymesh.resume(DIRECTORY / f"format-1-{name}.safetensors")
    stream.observe(stream.latest.time + 60, "s2", actor="t39", category="blue")
    np.testing.assert_allclose(stream.predict([f"s{index}" for index in range(6)]).prediction, expected, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_model_gives_stored_forecasts(name):
    expected = json.loads((DIRECTORY / "format-1-kinds.json").read_text())[name]
    np.testing.assert_allclose(compute_forecasts(name), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("head", "message"), [(None, "pass the same `head`"), (tinymesh.nn.MLP, "stored weight shapes")]
)
def test_custom_head_must_match_stored_weights(head, message):
    with pytest.raises(tinymesh.InputError, match=message):
        tinymesh.load(CUSTOM_HEAD_PATH, head=head)


def test_migrated_model_loads_without_its_head_after_saving(tmp_path):
    model = tinymesh.load(CUSTOM_HEAD_PATH, head=CustomHead)
    model.save(tmp_path / "model")
    actual = tinymesh.load(tmp_path / "model").predict(create_events())
    np.testing.assert_array_equal(actual.quantiles, model.predict(create_events()).quantiles)
