"""The Montevideo task and its JSON reader, on simulated data."""

import math

import numpy as np
import pytest

import tinymesh
from tests.bus_data import simulate_bus_graph, write_bus_graph
from tinymesh.tasks.series import montevideo


def run_study(data_directory, graph):
    """Return the bytes of the `hour_of_week` table and of the output files of a study of `graph`."""
    task = tinymesh.montevideo(write_bus_graph(data_directory, graph))
    output_directory = data_directory / "output"
    tinymesh.study(task, arms="memory/true", seeds=[0], steps=60, out=output_directory, test=True)
    names = ("validation.json", "model.safetensors", "test.json")
    artifacts = {name: (output_directory / name).read_bytes() for name in names}
    return artifacts | {"hour_of_week": task.baseline_forecasts["hour_of_week"].table.tobytes()}


def test_test_split_does_not_affect_fitted_state(tmp_path):
    perturbed_graph = simulate_bus_graph()
    for node in perturbed_graph["nodes"]:
        node["y"][320:] = [1000 * count + 0.5 for count in node["y"][320:]]
    original = run_study(tmp_path / "original", simulate_bus_graph())
    perturbed = run_study(tmp_path / "perturbed", perturbed_graph)
    assert [name for name in original if original[name] != perturbed[name]] == ["test.json"]


def test_loaded_model_reproduces_task_forecasts_from_json(tmp_path):
    task = tinymesh.montevideo(write_bus_graph(tmp_path, simulate_bus_graph()))
    model = tinymesh.fit(task, steps=60)
    model.save(tmp_path / "model")
    expected = model.predict(task)
    actual = tinymesh.load(tmp_path / "model").predict(tmp_path / montevideo.RELATIVE_PATH)
    prediction_by_key = dict(zip(zip(actual.node, actual.cutoff, strict=True), actual.prediction, strict=True))
    task_keys = zip(expected.node, expected.cutoff, strict=True)
    np.testing.assert_allclose([prediction_by_key[key] for key in task_keys], expected.prediction, rtol=1e-6)
    assert actual.cutoff.max() == 400
    assert (np.diff(expected.quantiles) >= 0).all()
    assert not (expected.quantiles % 1).any()


CORRUPTIONS = {
    "duplicate stop": lambda graph: graph["nodes"].append(graph["nodes"][0]),
    "duplicate link": lambda graph: graph["links"].append(graph["links"][0]),
    "unknown stop 99": lambda graph: graph["links"][0].update(target=99),
    "equal lengths": lambda graph: graph["nodes"][1]["y"].pop(),
    "node 23 has nan at step 0": lambda graph: graph["nodes"][1].update(y=[math.nan] * 400),
    "required field 'links'": lambda graph: graph.pop("links"),
    "stop id must be a number": lambda graph: graph["nodes"][1].update(bus_stop=None),
    "negative": lambda graph: graph["nodes"][1].update(y=[-1] * 400),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_invalid_file_is_rejected(tmp_path, cli_error, message):
    graph = simulate_bus_graph()
    CORRUPTIONS[message](graph)
    assert message in cli_error("montevideo", "--data", write_bus_graph(tmp_path, graph))


def test_oversized_file_is_rejected(tmp_path, cli_error, monkeypatch):
    monkeypatch.setattr(montevideo, "MAX_FILE_BYTES", 100)
    assert "over the limit" in cli_error("montevideo", "--data", write_bus_graph(tmp_path, simulate_bus_graph()))
