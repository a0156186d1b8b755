"""Every container and file format of one table gives the same task."""

import itertools
import uuid
from datetime import date
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import tinymesh
from tinymesh import InputError
from tinymesh.fold.config.schema import TICKS_PER_SECOND

TIMEZONES = (None, "UTC", "America/New_York", "Australia/Lord_Howe", "+05:30")
ROW_COUNT = 60


def simulate_columns(seed, step_nanoseconds):
    """Return distinct nanosecond times, around New York's spring clock change or 1970, and the other columns."""
    rng = np.random.default_rng(seed)
    start = np.datetime64("2024-03-09" if seed % 3 else "1969-12-31", "ns").astype(np.int64)
    max_steps = max(1, 3600 * 10**9 // step_nanoseconds)
    nanoseconds = start + step_nanoseconds * rng.permutation(np.cumsum(rng.integers(1, max_steps + 2, ROW_COUNT)))
    columns = {
        "stop": rng.choice(["007", "7", "CO₂"], ROW_COUNT),
        "trip": rng.integers(5, size=ROW_COUNT),
        "load": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT).round(3)),
    }
    return nanoseconds, columns


def generate_sources(time, columns, directory):
    """Yield a table with the Arrow array `time` in each container and file format."""
    table = pa.table({"time": time, **columns})
    frame = table.to_pandas()
    parquet.write_table(table, directory / "arrow.parquet")
    frame.set_index("time").to_parquet(directory / "pandas.parquet")
    frame.to_csv(directory / "pandas.csv")
    yield from (table, table.to_reader(), frame, frame.set_index("time"), dict(frame), frame.to_dict())
    yield frame.astype({"time": "category", "stop": "category", "trip": "Int64"})
    yield table.to_pandas(types_mapper=pd.ArrowDtype)
    yield {**columns, "time": list(frame.time)}
    yield duckdb.connect().from_arrow(table)
    yield from (directory / name for name in ("arrow.parquet", "pandas.parquet", "pandas.csv"))
    timezone = getattr(time.type, "tz", None)
    if timezone is None:
        yield {**columns, "time": time.to_numpy(zero_copy_only=False)}
        yield frame.to_records()
    if timezone != "+05:30":
        polars_frame = pl.from_arrow(table)
        polars_frame.write_parquet(directory / "polars.parquet")
        polars_frame.write_csv(directory / "polars.csv")
        yield polars_frame.cast({"stop": pl.Categorical}).with_columns(unread=pl.lit(1, pl.Int128))
        yield from (polars_frame, polars_frame.lazy(), polars_frame.to_dict())
        yield from (directory / "polars.parquet", directory / "polars.csv")


def summarize_task(source, **options):
    """Return the arrays of the `next_gap` task of `source`."""
    log = tinymesh.read_events(source, time="time", node="stop", actor="trip", value="load", **options)
    task = tinymesh.next_gap(log)
    return {
        "ticks_per_second": task.schema.ticks_per_second,
        "names": task.events.names,
        "time": task.events.time,
        "events": (task.events.node, task.events.actor, task.events.values),
        "queries": (task.queries.cutoff, task.queries.local, task.target, task.split),
        "log": (log.row_indices, log.masks),
    }


def summarize_integer_task(nanoseconds, columns, unit, timezone):
    """Return `summarize_task` for integer times in `unit`, after checking that it has exactly those times."""
    ticks = nanoseconds // (10**9 // TICKS_PER_SECOND[unit])
    summary = summarize_task({"time": ticks, **columns}, unit=unit, timezone=timezone)
    assert summary["time"].tolist() == sorted(ticks.tolist())
    return summary


@pytest.mark.parametrize(
    ("seed", "unit", "timezone"),
    [(seed, *case) for seed, case in enumerate(itertools.product(TICKS_PER_SECOND, TIMEZONES))],
)
def test_timestamps_equal_integer_times(tmp_path, seed, unit, timezone):
    step = 10**9 // TICKS_PER_SECOND[unit]
    nanoseconds, columns = simulate_columns(seed, step)
    expected = summarize_integer_task(nanoseconds, columns, unit, timezone)
    for source in generate_sources(pa.array(nanoseconds // step, pa.timestamp(unit, timezone)), columns, tmp_path):
        lacks_timezone_name = isinstance(source, duckdb.DuckDBPyRelation) or getattr(source, "suffix", "") == ".csv"
        actual = summarize_task(source, timezone=timezone if lacks_timezone_name else None)
        np.testing.assert_equal(actual, expected, repr(source))


@pytest.mark.parametrize("unit", TICKS_PER_SECOND)
def test_unit_of_integer_times_is_inferred(tmp_path, unit):
    step = 10**9 // TICKS_PER_SECOND[unit]
    nanoseconds, columns = simulate_columns(1, step)
    expected = summarize_integer_task(nanoseconds, columns, unit, None)
    for source in generate_sources(pa.array(nanoseconds // step), columns, tmp_path):
        np.testing.assert_equal(summarize_task(source), expected, repr(source))


def test_dates_and_periods_equal_integer_times(tmp_path):
    nanoseconds, columns = simulate_columns(2, 86_400 * 10**9)
    expected = summarize_integer_task(nanoseconds, columns, "s", None)
    days = nanoseconds.astype("M8[ns]").astype("M8[D]")
    periods = pd.DataFrame({"time": pd.PeriodIndex(days, freq="D"), **columns})
    periods.to_parquet(tmp_path / "periods.parquet")
    for source in itertools.chain(
        generate_sources(pa.array(days), columns, tmp_path),
        generate_sources(pa.array(days).cast(pa.date64()), columns, tmp_path),
        [periods, periods.set_index("time"), pa.table(periods), tmp_path / "periods.parquet"],
        ({**columns, "time": days.astype(f"M8[{unit}]")} for unit in "Dhm"),
    ):
        np.testing.assert_equal(summarize_task(source), expected, repr(source))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (pd.cut([-1.0, 1.0], [-99, 0, 99]), ["(-99, 0]", "(0, 99]"]),
        (np.array([0.1, 7], np.float32), ["0.1", "7"]),
        (pa.array([Decimal("1.50"), Decimal("2.00")]), ["1.50", "2.00"]),
        ([date(2024, 1, 1), date(2024, 1, 2)], ["2024-01-01", "2024-01-02"]),
        ([uuid.UUID(int=1), uuid.UUID(int=2)], [str(uuid.UUID(int=1)), str(uuid.UUID(int=2))]),
        ([b"a", b"b"], ["a", "b"]),
        ([True, False], ["true", "false"]),
        ([2**60 + 1, 7.0], [str(2**60 + 1), "7"]),
    ],
    ids=["interval", "float32", "decimal", "date", "uuid", "bytes", "bool", "int and float"],
)
def test_typed_ids_are_spelled_as_text(cells, expected):
    log = tinymesh.read_events({"t": [1, 2], "n": cells}, time="t", node="n")
    assert [event.node for event in log.events.records()] == expected


def test_unselected_period_column_is_not_converted():
    frame = pd.DataFrame({"t": [1, 2], "unread": pd.period_range("2020", periods=2)})
    assert tinymesh.read_events(frame, time="t").events.time.tolist() == [1, 2]


@pytest.mark.parametrize("convert", [np.ma.copy, list], ids=["array", "list"])
def test_masked_cells_are_missing(convert):
    load = convert(np.ma.masked_equal([1.0, -9999.0], -9999))
    log = tinymesh.read_events({"t": [1, 2], "load": load}, time="t", value="load")
    np.testing.assert_equal(log.events.values[:, 0], [1, np.nan])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "a table must be"),
        (None, "a table must be"),
        (np.zeros((3, 4)), "a table must be"),
        ({"t": [1, 2], "n": "a"}, "one cell for each row"),
        ({"t": [1, 2], "n": ["a"]}, "the same length"),
        ({"t": [1, 2], "n": ["a", np.nan]}, "row 2, column 'n'"),
        ({"t": [1, 2], "n": [7.0, 2.0**60]}, "row 2, column 'n'.*too large to be an exact id"),
        (pd.DataFrame({"t": [], "n": []}), "has no rows"),
        (pl.LazyFrame({"t": ["a"], "n": ["a"]}).cast({"t": pl.Int64}), "could not be computed"),
    ],
)
def test_invalid_container_is_rejected(source, message):
    with pytest.raises(InputError, match=message):
        tinymesh.read_events(source, time="t", node="n")


def test_infinite_duckdb_timestamp_is_rejected():
    with pytest.raises(InputError, match="is not a time"):
        tinymesh.read_events(duckdb.connect().sql("SELECT 'infinity'::TIMESTAMP AS t"), time="t")


def test_log_repr_is_a_summary():
    log = tinymesh.read_events({"t": [1_700_000_000] * 2, "a": ["x", "x"]}, time="t", actor="a")
    assert repr(log) == (
        "Log(events=1, nodes=1, actors=1, 2023-11-14T22:13:20Z to 2023-11-14T22:13:20Z, masks={'repeated_rows': 1})"
    )
