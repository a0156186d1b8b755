"""Missing cells and duplicate rows: which rows remain, and what `masks` counts."""

import numpy as np
import pandas as pd
import pytest

import tinymesh
from tests.synthetic_logs import START_TIME, simulate_shuttles
from tinymesh import InputError
from tinymesh.fold.config.schema import QueryColumns
from tinymesh.tasks.io.labels import LabelColumn
from tinymesh.tasks.io.log import read_queries

FRAME = pd.DataFrame(simulate_shuttles(trips=20, stops=3))
TIMESTAMP_FRAME = FRAME.assign(time=pd.to_datetime(FRAME.time, unit="s"))
COLUMNS = {"time": "time", "node": "stop", "actor": "trip", "value": "load"}
NULL_TOKENS = ["", " ", "NA", "NaN", "n/a", "NULL", "#N/A"]
EDITED_ROW = 7


def read_with_cell(directory, column, token, frame=FRAME):
    """Read `frame` from a CSV file in which `column` of `EDITED_ROW` is `token`."""
    frame = frame.astype(object)
    frame.loc[EDITED_ROW, column] = token
    frame.to_csv(directory / "events.csv", index=False)
    return tinymesh.read_events(directory / "events.csv", **COLUMNS)


@pytest.mark.parametrize("token", NULL_TOKENS)
def test_null_value_is_nan(tmp_path, token):
    log = read_with_cell(tmp_path, "load", token)
    expected = FRAME.load.mask(FRAME.index == EDITED_ROW).to_numpy()
    np.testing.assert_equal(log.events.values[np.argsort(log.row_indices), 0], expected)
    assert log.masks == {"missing_values": 1}


@pytest.mark.parametrize("token", NULL_TOKENS)
def test_null_actor_is_no_actor(tmp_path, token):
    log = read_with_cell(tmp_path, "trip", token)
    assert log.row_indices[log.events.actor < 0].tolist() == [EDITED_ROW]
    assert len(log.events.names.actors) == 20


@pytest.mark.parametrize("frame", [FRAME, TIMESTAMP_FRAME], ids=["integers", "timestamps"])
@pytest.mark.parametrize("token", NULL_TOKENS)
def test_null_time_drops_its_row(tmp_path, token, frame):
    log = read_with_cell(tmp_path, "time", token, frame)
    assert log.events.time.tolist() == sorted(FRAME.time.drop(EDITED_ROW))
    assert log.events.time.tolist() == FRAME.time[log.row_indices].tolist()
    assert log.masks == {"rows_with_no_time": 1}


def test_na_is_a_valid_node(tmp_path):
    assert "NA" in read_with_cell(tmp_path, "stop", "NA").events.names.nodes


def test_empty_node_drops_its_row(tmp_path):
    assert read_with_cell(tmp_path, "stop", "").masks == {"rows_with_no_node": 1}


def test_ids_of_a_dropped_row_are_not_in_the_vocabulary():
    frame = pd.concat([pd.DataFrame({"time": [pd.NaT], "stop": "a", "trip": "a"}), TIMESTAMP_FRAME])
    actual = tinymesh.read_events(frame, **COLUMNS).events
    expected = tinymesh.read_events(TIMESTAMP_FRAME, **COLUMNS).events
    assert actual.names == expected.names
    assert list(actual.records()) == list(expected.records())


def test_more_than_a_tenth_of_rows_without_time_is_rejected():
    with pytest.raises(InputError, match=r"row 1, column 'time'.* 12 of 60 rows have none"):
        tinymesh.read_events(FRAME.assign(time=FRAME.time.where(FRAME.index % 5 > 0)), **COLUMNS)


def test_queries_keep_rows_with_missing_covariates_and_labels():
    times = START_TIME + np.arange(20.0)
    frame = pd.DataFrame({"cutoff": times, "stop": "s0", "x": 1.0, "y": 2.0, "label_time": times})
    frame.loc[1, "cutoff"] = np.nan
    frame.loc[2, "x"] = np.nan
    frame.loc[3, ["y", "label_time"]] = np.nan
    frame.loc[4, "label_time"] = np.nan
    log = tinymesh.read_events(FRAME, **COLUMNS)
    log, labeled = read_queries(
        log, frame, QueryColumns("cutoff", "stop", ("x",)), LabelColumn("y", "label_time", "value")
    )
    expected_rows = [0, 2, 3, *range(5, 20)]
    assert labeled.row.tolist() == expected_rows
    assert (labeled.queries.cutoff - START_TIME).tolist() == expected_rows
    assert np.flatnonzero(np.isnan(labeled.queries.known)).tolist() == [1]
    assert np.flatnonzero(np.isnan(labeled.labels)).tolist() == [2]
    assert log.masks == {"queries_with_no_time": 2, "missing_known_inputs": 1, "missing_labels": 1}


def test_edge_without_weight_is_rejected():
    with pytest.raises(InputError, match="row 2, column 'w'"):
        tinymesh.read_edges({"source": ["a", "b"], "target": ["b", "c"], "w": [1, None]}, weight="w")


def test_duplicate_rows_with_an_actor_are_merged():
    frame = FRAME.assign(load=FRAME.load.mask(FRAME.index == 3))
    distinct_rows = frame[5:6].assign(trip="another"), frame[6:7].assign(load=0.5)
    log = tinymesh.read_events(pd.concat([frame, frame[3:5], frame[3:4], *distinct_rows]), **COLUMNS)
    assert sorted(log.row_indices) == [*range(60), 63, 64]
    assert log.masks == {"repeated_rows": 3, "missing_values": 1}


def test_duplicate_with_the_earliest_known_at_is_retained():
    log = tinymesh.read_events({"t": [1, 1], "k": [9, 5], "a": ["x", "x"]}, time="t", actor="a", known_at="k")
    assert log.row_indices.tolist() == [1]


@pytest.mark.parametrize("times", [[1, 1, 2, 2], [1, 1, 2, 2, 3], [1, 1, 1, 2, 2, 2]], ids=str)
@pytest.mark.parametrize("actor", [None, "a"])
def test_duplicate_rows_without_an_actor_are_retained(times, actor):
    log = tinymesh.read_events({"t": times, "a": [None] * len(times)}, time="t", actor=actor)
    assert log.events.time.tolist() == times
    assert log.masks == {}
