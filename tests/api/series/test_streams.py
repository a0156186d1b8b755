"""A `SeriesStream` gives the forecasts of the batch path."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.api.series.helpers import FRAME, HORIZON, assert_stream_equals_batch, simulate_counts
from tests.stored import format_1
from tinymesh import InputError
from tinymesh.tasks.series.decayed_sums import MAX_DECAY_STEPS

FORMAT_1_PATH = Path(format_1.__file__).parent / "format-1-series.safetensors"


@pytest.mark.parametrize("history_length", [0, 1, 200, 280])
def test_stream_equals_batch_after_each_step(model, history_length):
    stream = model.stream(FRAME[:history_length] if history_length else None)
    batch = model.predict(FRAME)
    end_step = history_length + 20
    for step, (time, row) in enumerate(FRAME[history_length:end_step].iterrows(), history_length):
        argument_forms = [(row[::-1], time), (row.to_numpy(),), (row.dropna().to_dict(), str(time))]
        stream.observe(*argument_forms[step % len(argument_forms)])
        np.testing.assert_allclose(stream.predict().prediction, batch.prediction[batch.cutoff == step + 1], rtol=1e-4)
    assert_stream_equals_batch(stream, model, FRAME[:end_step])


def test_predict_selects_nodes_in_argument_order(model):
    stream = model.stream(FRAME)
    subset = stream.predict(["b", 1])
    assert subset.node.tolist() == ["b"] * HORIZON + ["01"] * HORIZON
    np.testing.assert_array_equal(subset.prediction, stream.predict().prediction.reshape(3, -1)[[2, 1]].ravel())


@pytest.mark.parametrize("start", ["2023-12-31 17:00", "2024-01-03 05:00", "2025-03-08 20:00", "2025-11-01 20:00"])
def test_timestamps_align_steps_across_gaps_and_daylight_saving_changes(model, start):
    frame = simulate_counts(MAX_DECAY_STEPS + 100, start).iloc[[*range(12), 15, 40, -2, -1]]
    stream = model.stream()
    for row_count, (time, row) in enumerate(frame.iterrows(), 1):
        stream.observe(row, time.tz_convert("Asia/Tokyo"))
        if row_count in (12, 14, 16):
            assert_stream_equals_batch(stream, model, frame[:row_count])


def test_consecutive_missing_steps_give_stale_status(model):
    frame = FRAME.copy()
    frame.iloc[-30:] = np.nan
    stream = model.stream(frame[:-2])
    stream.observe({})
    stream.observe([None, pd.NA, np.nan])
    assert set(stream.predict().status) == {"stale"}
    assert_stream_equals_batch(stream, model, frame)
    assert_stream_equals_batch(model.stream(frame[-5:]), model, frame[-5:])


@pytest.mark.parametrize(
    "convert_row", [np.asanyarray, list, lambda row: dict(zip(FRAME, row, strict=True))], ids=["array", "list", "dict"]
)
def test_masked_cell_is_missing(model, convert_row):
    frame = FRAME.copy()
    frame.iloc[-1] = [3, np.nan, 5]
    stream = model.stream(frame[:-1])
    stream.observe(convert_row(np.ma.masked_equal([3, 999, 5], 999)))
    assert_stream_equals_batch(stream, model, frame)


def test_stream_survives_save_and_pickle_at_any_step(task, model, tmp_path):
    path = tmp_path / "stream"
    stream = model.stream()
    file_sizes = {}
    for step, row in enumerate(FRAME.to_numpy()):
        if step in (0, 150, 299):
            stream.save(path)
            stream = pickle.loads(pickle.dumps(tinymesh.resume(path)))
            file_sizes[step] = path.stat().st_size
        stream.observe(row, None if step else FRAME.index[0])
    assert_stream_equals_batch(stream, model, FRAME)
    assert abs(file_sizes[299] - file_sizes[150]) < 500
    loaded = tinymesh.load(path)
    assert loaded.stream().cutoff is None
    assert_stream_equals_batch(loaded.stream(task), loaded, FRAME)


def test_concurrent_steps_are_atomic(model):
    stream = model.stream(FRAME)
    row = [9.0, 2.0, 4.0]

    def observe_and_predict(_):
        stream.observe(row)
        return stream.predict()

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(observe_and_predict, range(40)))
    appended_rows = pd.DataFrame([row] * 40, simulate_counts(340).index[300:], FRAME.columns)
    batch = model.predict(pd.concat([FRAME, appended_rows]))
    assert stream.cutoff == 340
    for result in results:
        np.testing.assert_allclose(result.prediction, batch.prediction[batch.cutoff == result.cutoff[0]], rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "time", "message"),
    [
        ([1, 2], None, "one row of 3 values"),
        ([[1, 2, 3]], None, r"got shape \(1, 3\)"),
        ({"c": 1, "x": 2}, None, "'x' is not a node"),
        ({"01": 1, 1: 2}, None, "two entries for node '01'"),
        ([1, 2, -1], None, "node b has -1"),
        ([1, 2, np.inf], None, "node b has inf"),
        (["many", 2, 3], None, "node c has 'many'"),
        ([1, 2, 3], FRAME.index[-1], "only moves forward"),
        ([1, 2, 3], "2024-02-01 00:20", "falls between"),
        ([1, 2, 3], "9024-02-01", "over the limit"),
        ([1, 2, 3], "soon", "not a time"),
    ],
)
def test_rejected_step_leaves_state_unchanged(model, values, time, message):
    stream = model.stream(FRAME)
    with pytest.raises(InputError, match=message):
        stream.observe(values, time)
    assert_stream_equals_batch(stream, model, FRAME)


@pytest.mark.parametrize(("nodes", "message"), [("x", "not a node"), ([], "at least one")])
def test_predict_rejects_invalid_nodes(model, nodes, message):
    stream = model.stream(FRAME)
    with pytest.raises(InputError, match=message):
        stream.predict(nodes)
    assert_stream_equals_batch(stream, model, FRAME)


def test_predict_before_first_step_is_rejected(model):
    with pytest.raises(InputError, match="no step"):
        model.stream().predict("b")


def test_first_step_of_dated_series_requires_time(model):
    with pytest.raises(InputError, match="the first step's time"):
        model.stream().observe([1, 2, 3])


def test_history_of_dated_series_requires_dates(model):
    with pytest.raises(InputError, match="not an array"):
        model.stream(FRAME.to_numpy())


@pytest.fixture(scope="module")
def format_1_model():
    return tinymesh.load(FORMAT_1_PATH)


def test_format_1_model_featurizes_task_with_its_profile_options(format_1_model):
    (counts,) = format_1.create_series_arguments()
    task = tinymesh.from_series(counts, day=6, period=42, nodes=["a", "b"], edges=[("a", "b")])
    actual = format_1_model.predict(task).prediction
    np.testing.assert_allclose(actual, format_1_model.predict(counts).prediction[: len(actual)], rtol=1e-6)


def test_format_1_stream_equals_batch(format_1_model, tmp_path):
    (counts,) = format_1.create_series_arguments()
    batch = format_1_model.predict(counts)
    stream = format_1_model.stream()
    stream.observe(counts[0])
    assert_stream_equals_batch(stream, format_1_model, counts[:1])
    format_1_model.stream(counts[:90]).save(tmp_path / "stream")
    stream = tinymesh.resume(tmp_path / "stream")
    for step, row in enumerate(counts[90:150], 90):
        stream.observe(row)
        np.testing.assert_allclose(stream.predict().prediction, batch.prediction[batch.cutoff == step + 1], rtol=1e-4)
    assert_stream_equals_batch(stream, format_1_model, counts[:150])


def test_undated_series_rejects_time(format_1_model):
    with pytest.raises(InputError, match="had no dates"):
        format_1_model.stream().observe([1, 2], "2024-01-01")
