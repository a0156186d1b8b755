"""Parquet files keep their exact values, whichever program wrote them."""

from datetime import UTC, date, datetime

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tinymesh
from tinymesh import InputError

START_TIME = 1_700_000_000
NEW_YORK = "America/New_York"


def write_parts(directory, **parts_by_column):
    """Write one file for each item of the lists in `parts_by_column`."""
    for index, columns in enumerate(zip(*parts_by_column.values(), strict=True)):
        parquet.write_table(pa.table(dict(zip(parts_by_column, columns, strict=True))), directory / f"{index}.parquet")
    return directory


@pytest.mark.parametrize("store_schema", [True, False])
@pytest.mark.parametrize(
    ("ticks", "unit"),
    [(START_TIME, "s"), (START_TIME * 10**9 + 1, "ns"), (int(datetime(2500, 1, 1, tzinfo=UTC).timestamp()), "s")],
)
def test_int96_timestamps_are_instants(tmp_path, store_schema, ticks, unit):
    table = pa.table({"t": pa.array([ticks], pa.timestamp(unit, NEW_YORK))})
    parquet.write_table(table, tmp_path / "events.parquet", flavor="spark", store_schema=store_schema)
    assert tinymesh.read_events(tmp_path, time="t", timezone=NEW_YORK).events.time.tolist() == [ticks]


def test_int96_timestamps_that_the_writer_marks_naive_are_local(tmp_path):
    parquet.write_table(
        pa.table({"t": pa.array([START_TIME], pa.timestamp("s"))}), tmp_path / "a.parquet", flavor="spark"
    )
    assert tinymesh.read_events(tmp_path, time="t", timezone=NEW_YORK).events.time.tolist() == [START_TIME + 5 * 3600]


@pytest.mark.parametrize(("name", "expected"), [("t", 1.0), ("T", 20.5), ("a.b", 3.0)])
def test_column_names_are_exact(tmp_path, name, expected):
    write_parts(tmp_path, time=[[1]], t=[[1.0]], T=[[20.5]], a=[[{"b": 4.0}]], **{"a.b": [[3.0]]})
    assert tinymesh.read_events(tmp_path, time="time", value=name).events.values.tolist() == [[expected]]


@pytest.mark.parametrize(("cell", "expected"), [(7.0, "7"), (7.5, "7.5"), ("007", "007")])
def test_integer_ids_stay_exact_beside_another_type(tmp_path, cell, expected):
    write_parts(tmp_path, t=[[1, 2], [3]], n=[[2**60 + 1, 2**60 + 2], [cell]])
    nodes = [event.node for event in tinymesh.read_events(tmp_path, time="t", node="n").events.records()]
    assert nodes == [str(2**60 + 1), str(2**60 + 2), expected]


def test_nanosecond_integers_stay_exact_beside_floats(tmp_path):
    write_parts(tmp_path, t=[[START_TIME * 10**9 + 1], [float((START_TIME + 1) * 10**9)]])
    assert tinymesh.read_events(tmp_path, time="t").events.time.tolist() == [
        START_TIME * 10**9 + 1,
        (START_TIME + 1) * 10**9,
    ]


def test_dates_and_timestamps_of_different_units_are_concatenated(tmp_path):
    write_parts(tmp_path, t=[[date(1970, 1, 2)], pa.array([1], pa.timestamp("ms")), pa.array([1], pa.timestamp("us"))])
    assert tinymesh.read_events(tmp_path, time="t").events.time.tolist() == [1, 1000, 86_400 * 10**6]


def test_all_null_file_takes_the_type_of_the_others(tmp_path):
    write_parts(tmp_path, t=[[1], [2], [3]], v=[[None], [1], [2.5]])
    np.testing.assert_equal(tinymesh.read_events(tmp_path, time="t", value="v").events.values[:, 0], [np.nan, 1, 2.5])


def test_naive_and_zoned_files_are_rejected(tmp_path):
    write_parts(tmp_path, t=[pa.array([1], pa.timestamp("s")), pa.array([1], pa.timestamp("s", "UTC"))])
    with pytest.raises(InputError, match=r"no zone in .*0.parquet, but times with a zone in .*1.parquet"):
        tinymesh.read_events(tmp_path, time="t")


def test_partition_keys_are_text_columns(tmp_path):
    pd.DataFrame({"t": [1, 2, 3], "stop": ["007", "7", "a/b c"]}).to_parquet(tmp_path, partition_cols=["stop"])
    log = tinymesh.read_events(tmp_path, time="t", node="stop")
    assert [event.node for event in log.events.records()] == ["007", "7", "a/b c"]


def test_periods_and_durations_are_not_read_as_integers(tmp_path):
    frame = pd.DataFrame({"day": pd.period_range("1970-01-02", periods=2), "clock": pd.to_timedelta([8, 25], "h")})
    frame.to_parquet(tmp_path / "periods.parquet")
    assert (tinymesh.read_events(tmp_path, time=["day", "clock"]).events.time / 3600).tolist() == [24 + 8, 48 + 25]


def test_duckdb_interval_is_a_duration(tmp_path):
    duckdb.connect().sql("SELECT INTERVAL 25 HOUR AS t").write_parquet(str(tmp_path / "events.parquet"))
    assert tinymesh.read_events(tmp_path, time="t").events.time.tolist() == [25 * 3600]


def test_file_name_is_not_a_pattern(tmp_path):
    path = tmp_path / "it's [a] table*.parquet"
    parquet.write_table(pa.table({"t": [1]}), path)
    assert tinymesh.read_events(path, time="t").events.time.tolist() == [1]
