"""Models, streams and study directories that release 0.2.0 wrote open unchanged."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from attrs import evolve
from toolz import dissoc

import tinymesh
from tests.stored.format_2 import CASES, DIRECTORY, STUDIES, create_gap_task
from tinymesh.fold import FolderError, InputError

FORECASTS = json.loads((DIRECTORY / "forecasts.json").read_text())


def assert_same_forecasts(actual, expected):
    assert actual["columns"] == expected["columns"]
    assert actual["text"] == expected["text"]
    np.testing.assert_allclose(actual["numbers"], expected["numbers"], rtol=1e-4, atol=1e-3)


def read_record(path):
    return json.loads(safetensors.numpy.load_file(path)["record"].tobytes())


def list_key_paths(document, path=""):
    """Return the path of every leaf of a JSON document, in order."""
    if isinstance(document, dict):
        return [*list_key_paths(value, f"{path}/{key}") for key, value in document.items()]
    if isinstance(document, list):
        return [*list_key_paths(value, f"{path}/{index}") for index, value in enumerate(document)]
    return [path]


@pytest.mark.parametrize("name", CASES)
def test_stored_model_gives_stored_forecasts(name):
    model = tinymesh.load(DIRECTORY / f"{name}.safetensors")
    assert_same_forecasts(CASES[name].predict_batch(model), FORECASTS[name]["batch"])


@pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")
@pytest.mark.parametrize("name", CASES)
def test_stored_stream_gives_stored_forecasts(name):
    stream = tinymesh.resume(DIRECTORY / f"{name}.safetensors")
    for actual, expected in zip(CASES[name].continue_stream(stream), FORECASTS[name]["stream"], strict=True):
        assert_same_forecasts(actual, expected)


def assert_same_tensors(actual_path, expected_path):
    actual, expected = map(safetensors.numpy.load_file, (actual_path, expected_path))
    assert read_record(actual_path) == read_record(expected_path)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_resume_then_save_reproduces_stored_tensors(name, tmp_path):
    path = DIRECTORY / f"{name}.safetensors"
    tinymesh.resume(path).save(tmp_path / "copy")
    assert_same_tensors(tmp_path / "copy", path)


def test_load_then_save_reproduces_stored_tensors(tmp_path):
    (path,) = DIRECTORY.glob("sealed/*/model.safetensors")
    tinymesh.load(path).save(tmp_path / "copy")
    assert_same_tensors(tmp_path / "copy", path)


def test_stored_model_has_no_survival_curve():
    model = tinymesh.load(DIRECTORY / "gap-actor.safetensors")
    forecast = model.predict(create_gap_task())
    assert forecast.event_probability is None
    with pytest.raises(InputError, match="no survival curve"):
        forecast.compute_survival(60)


def extract_stored_names(record):
    """Return the weight, feature, column, graph operation and graph input names of a stored model."""
    model = record["model"]
    graphs = [model["network"]["head"], *(cell["step"] for cell in model["network"]["memories"].values())]
    return {
        "weights": list(model["weights"]),
        "features": model["features"]["inputs"],
        "columns": model["features"]["columns"],
        "graph_nodes": [{(operation, name) for operation, _, name, _ in graph["nodes"]} for graph in graphs],
        "graph_outputs": [graph["outputs"] for graph in graphs],
    }


@pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")
@pytest.mark.parametrize("name", ["value", "queries-class"])
def test_new_model_uses_stored_names(name, tmp_path):
    CASES[name].fit_model().save(tmp_path / "model")
    expected = extract_stored_names(read_record(DIRECTORY / f"{name}.safetensors"))
    assert extract_stored_names(read_record(tmp_path / "model")) == expected


@pytest.mark.filterwarnings("ignore::tinymesh.TinymeshWarning")
@pytest.mark.parametrize("relation", ["node_local", "self", "reverse", "permuted"])
def test_control_arm_passes_validation_on_load(relation, tmp_path):
    case = evolve(CASES["gap-memory"], arm=f"memory/{relation}")
    model = case.fit_model()
    model.save(tmp_path / "model")
    assert_same_forecasts(case.predict_batch(tinymesh.load(tmp_path / "model")), case.predict_batch(model))


@pytest.fixture(scope="module", params=STUDIES)
def study_directories(request, tmp_path_factory):
    """The output directory of a new run, and that of the same study from 0.2.0."""
    (stored_directory,) = (DIRECTORY / request.param).iterdir()
    return STUDIES[request.param](under=tmp_path_factory.mktemp("results")).folder, stored_directory


def test_protocol_is_reproduced_except_for_censoring(study_directories):
    actual, expected = (json.loads((directory / "protocol.json").read_text()) for directory in study_directories)
    changed_keys = "format_version", "vector_width", "censored", "splits", "straddling", "population", "rules"
    assert dissoc(actual, *changed_keys) == dissoc(expected, *changed_keys)
    assert {name: count - actual["censored"][name] for name, count in actual["splits"].items()} == expected["splits"]


def test_result_files_have_stored_keys(study_directories):
    actual, expected = (
        {
            f"{path.name}{key}"
            for path in directory.glob("*.json")
            for key in list_key_paths(json.loads(path.read_text()))
        }
        for directory in study_directories
    )
    # The number of warnings depends on the results.
    assert {key for key in expected - actual if "/doubts/" not in key} == set()


def test_resolved_rows_match_stored_rows(study_directories):
    actual, expected = (pd.read_parquet(directory / "predictions.parquet") for directory in study_directories)
    actual = actual[actual.target.notna()].reset_index(drop=True)
    keys = ["split", "arm", "seed", "node", "cutoff", "target"]
    pd.testing.assert_frame_equal(actual[keys], expected[keys])
    is_unchanged = ~expected.arm.str.contains("/|temporal")
    pd.testing.assert_series_equal(actual.prediction[is_unchanged], expected.prediction[is_unchanged])


def test_sealed_directory_accepts_the_same_study(tmp_path):
    (stored_directory,) = (DIRECTORY / "sealed").iterdir()
    directory = shutil.copytree(stored_directory, tmp_path / "copy")
    STUDIES["sealed"](out=directory)
    for path in stored_directory.iterdir():
        assert (directory / "version-2" / path.name).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["tested", "backtest"])
def test_stored_test_split_is_not_scored_again(name, tmp_path):
    (stored_directory,) = (DIRECTORY / name).iterdir()
    with pytest.raises(FolderError, match="already opened"):
        STUDIES[name](out=shutil.copytree(stored_directory, tmp_path / "copy"))


def test_sealed_directory_of_release_0_1_accepts_the_same_study(tmp_path):
    stored_directory = DIRECTORY.with_name("format-1-study")
    directory = shutil.copytree(stored_directory, tmp_path / "copy")
    tinymesh.study(create_gap_task(), arms=["persistence", "temporal"], test=True, out=directory)
    assert (directory / "test.json").exists()
    assert (directory / "version-1/protocol.json").read_bytes() == (stored_directory / "protocol.json").read_bytes()
