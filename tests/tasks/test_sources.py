"""A loaded model parses new tables with the options of its training table."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from attrs import evolve

import tinymesh
from tests import stored
from tests.synthetic_logs import START_TIME
from tinymesh import InputError
from tinymesh.tasks.io.id_matching import create_id_matcher, match_ids
from tinymesh.tasks.sources import create_source

TIMESTAMPS = pd.date_range("2023-11-20", periods=200, freq="37min")
DECEMBER_2_SECONDS = datetime(2023, 12, 2, 7, tzinfo=UTC).timestamp()


def read_event_records(forecaster, data):
    source = create_source(forecaster.model.feature_spec, forecaster.model.tables)
    return list(source.read_inputs(data).events.records())


@pytest.fixture(scope="module")
def german_csv(tmp_path_factory):
    """A file with semicolons, decimal commas, day-first dates and zero-padded ids."""
    path = tmp_path_factory.mktemp("german") / "events.csv"
    frame = pd.DataFrame({"day": TIMESTAMPS.strftime("%d.%m.%Y"), "clock": TIMESTAMPS.strftime("%H:%M")})
    frame.assign(stop=["001", "002"] * 100, line="07", load=np.arange(200) / 4).to_csv(path, sep=";", decimal=",")
    return path


@pytest.fixture(scope="module")
def model(german_csv):
    columns = {"time": ["day", "clock"], "node": "stop", "category": "line", "value": "load"}
    log = tinymesh.read_events(german_csv, **columns, timezone="Europe/Berlin")
    tinymesh.fit(tinymesh.next_gap(log), steps=5).save(german_csv.with_name("model"))
    return tinymesh.load(german_csv.with_name("model"))


@pytest.mark.parametrize(("file_name", "delimiter"), [("new.csv", ";"), ("new.tsv", "\t")])
def test_new_file_uses_training_date_order_decimal_mark_and_timezone(model, tmp_path, file_name, delimiter):
    path = tmp_path / file_name
    path.write_text("day;clock;stop;line;load\n02.12.2023;08:00;001;07;1.234\n".replace(";", delimiter))
    (event,) = read_event_records(model, path)
    assert (event.time, event.node, event.category, event.value) == (DECEMBER_2_SECONDS, "001", ("07",), 1234)


def test_numeric_ids_match_zero_padded_training_ids(model):
    table = {"day": ["02.12.2023"], "clock": ["08:00"], "stop": [1], "line": [7], "load": [1.0]}
    (event,) = read_event_records(model, table)
    assert (event.node, event.category) == ("001", ("07",))
    assert model.predict(table, {"cutoff": ["02.12.2023 08:00"], "stop": [2]}).node.tolist() == ["002"]


def test_stream_uses_training_date_order_and_timezone(model):
    stream = model.stream()
    stream.observe("02.12.2023 08:00", "001", category="07", value=1.0)
    assert stream.latest.time == DECEMBER_2_SECONDS


def test_data_frame_and_file_give_equal_forecasts(model, german_csv):
    frame = pd.read_csv(german_csv, sep=";", decimal=",")
    assert frame.stop[0] == 1
    assert model.predict(frame).prediction.tolist() == model.predict(german_csv).prediction.tolist()


def test_distinct_ids_are_not_merged():
    assert match_ids(["007", 7, 8, "09"], ["007", "008", "9"]) == ("007", "7", "008", "09")


def test_ambiguous_numeric_id_is_rejected():
    with pytest.raises(InputError, match="'1' could be '01' or '001'"):
        create_id_matcher(["01", "001"])(1)


@pytest.mark.parametrize(("ticks_per_second", "wrong_ticks_per_second"), [(1, 1000), (1000, 1)])
def test_numeric_times_must_have_training_unit(ticks_per_second, wrong_ticks_per_second):
    log = tinymesh.read_events({"t": (START_TIME + np.arange(99) * 9) * ticks_per_second}, time="t")
    model = tinymesh.fit(tinymesh.next_gap(log), steps=5)
    assert model.predict({"t": [START_TIME * ticks_per_second]}).cutoff.tolist() == [START_TIME * ticks_per_second + 1]
    with pytest.raises(InputError, match="as if its unit were"):
        model.predict({"t": [START_TIME * wrong_ticks_per_second]})
    with pytest.raises(InputError, match="as if its unit were"):
        model.stream().observe(START_TIME * wrong_ticks_per_second, "all")


def test_format_1_model_infers_no_unit_null_actor_or_duplicate():
    model = tinymesh.load(Path(stored.__file__).parent / "format-1-actor-gap.safetensors")
    table = {"time": [START_TIME * 1000] * 2, "stop": ["s0"] * 2, "trip": ["NA"] * 2, "line": ["red"] * 2}
    assert [(event.time, event.actor) for event in read_event_records(model, table)] == [(START_TIME * 1000, "NA")] * 2


def write_encoded_csv(path, encoding):
    frame = pd.DataFrame({"time": TIMESTAMPS, "stop": ["Łódź", "Kraków"] * 100})
    frame.to_csv(path, index=False, encoding=encoding)
    return path


@pytest.fixture(scope="module")
def cp1250_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cp1250")
    path = write_encoded_csv(directory / "events.csv", "cp1250")
    log = tinymesh.read_events(path, time="time", node="stop", encoding="cp1250")
    tinymesh.fit(tinymesh.next_gap(log), steps=0).save(directory / "model")
    return tinymesh.load(directory / "model")


@pytest.mark.parametrize(("file_encoding", "encoding_argument"), [("cp1250", None), ("utf-8", "utf-8")])
@pytest.mark.parametrize("events_are_log", [False, True])
def test_encoding_defaults_to_that_of_training(
    cp1250_model, tmp_path, file_encoding, encoding_argument, events_are_log
):
    events = write_encoded_csv(tmp_path / "events.csv", "utf-16" if events_are_log else file_encoding)
    if events_are_log:
        events = tinymesh.read_events(events, time="time", node="stop", encoding="utf-16")
    (tmp_path / "queries.csv").write_text("cutoff,stop,note\n2023-11-25,Łódź,żółty\n", file_encoding)
    predictions = cp1250_model.predict(events, tmp_path / "queries.csv", encoding=encoding_argument)
    assert predictions.node.tolist() == ["Łódź"]
    assert predictions.to_arrow()["note"].to_pylist() == ["żółty"]


def test_series_file_is_decoded_with_encoding(tmp_path):
    pd.DataFrame({"time": TIMESTAMPS, "Łódź": 1}).to_csv(tmp_path / "series.csv", index=False, encoding="cp1250")
    task = tinymesh.from_series(tmp_path / "series.csv", time="time", encoding="cp1250")
    assert task.events.names.nodes == ("Łódź",)


def test_unknown_reader_is_rejected(model):
    feature_spec = model.model.feature_spec
    with pytest.raises(InputError, match="got 'kafka'"):
        create_source(evolve(feature_spec, schema=evolve(feature_spec.schema, reader="kafka")), {})
