"""The dates of a series determine its order, gaps, phase and seasons."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tinymesh
from tinymesh import InputError
from tinymesh.fold.config.schema import ParseOptions
from tinymesh.tasks.io.series import read_series
from tinymesh.tasks.io.time_grid import get_step_index


def simulate_counts(index):
    """Return simulated counts for two nodes, with a peak at 08:00 in the zone of `index`."""
    rng = np.random.default_rng(0)
    columns = {"01": rng.poisson(2 + 60 * (index.hour == 8)), "b": rng.poisson(5, len(index))}
    return pd.DataFrame(columns, index=index.rename("date"))


def get_labels(task):
    """Return the labels of `task` by node and cutoff."""
    table = task.table()
    return dict(zip(zip(table["node"], table["cutoff"].tolist(), strict=True), table["target"], strict=True))


FRAME = simulate_counts(pd.date_range("2024-01-01", periods=24 * 42, freq="h"))
REVERSED = FRAME[::-1]
CONTAINERS = {
    "reversed": REVERSED,
    "shuffled": FRAME.sample(frac=1, random_state=0),
    "periods": REVERSED.to_period("h"),
    "duplicated": pd.concat([FRAME] * 2),
    "text index": REVERSED.set_axis(REVERSED.index.astype(str)),
    "date column": REVERSED.reset_index(),
    "Arrow": pa.table(REVERSED),
    "Polars": pl.from_pandas(REVERSED.reset_index()),
}


@pytest.fixture(scope="module")
def array_task():
    return tinymesh.from_series(FRAME.to_numpy(), nodes=list(FRAME))


def assert_tasks_equal(actual, expected):
    assert get_labels(actual) == get_labels(expected)
    np.testing.assert_array_equal(actual.queries.known, expected.queries.known)


@pytest.mark.parametrize("source", CONTAINERS.values(), ids=CONTAINERS)
def test_dated_container_equals_the_array(array_task, source):
    assert_tasks_equal(tinymesh.from_series(source), array_task)


def test_csv_file_equals_the_array(array_task, tmp_path):
    REVERSED.to_csv(tmp_path / "series.csv", sep=";", date_format="%d.%m.%Y %H:%M")
    assert_tasks_equal(tinymesh.from_series(tmp_path / "series.csv", time="date"), array_task)


def test_parquet_file_equals_the_array(array_task, tmp_path):
    REVERSED.to_parquet(tmp_path / "series.parquet")
    assert_tasks_equal(tinymesh.from_series(tmp_path / "series.parquet", time="date"), array_task)


def test_missing_rows_and_cells_are_gaps(array_task):
    frame = FRAME.drop(FRAME.index[500:505]).astype(float)
    frame.loc[FRAME.index[900], "b"] = np.nan
    task = tinymesh.from_series(frame)
    expected = {key: label for key, label in get_labels(array_task).items() if key[1] not in range(500, 505)}
    del expected["b", 900]
    assert get_labels(task) == expected
    assert task.facts["masks"] == {"missing_steps": 5, "missing_values": 1}
    assert np.isfinite(task.queries.known).all()
    assert np.isfinite(task.events.values).all()


@pytest.mark.parametrize("convert", [np.ma.copy, list, lambda rows: {"a": rows[:, 0]}], ids=["array", "rows", "dict"])
def test_masked_cells_are_missing(convert):
    values = np.ma.masked_equal([[1], [-9999], [3]], -9999)
    np.testing.assert_equal(read_series(convert(values), [], ParseOptions()).values, [[1], [np.nan], [3]])


def test_text_column_is_counted_as_unread():
    task = tinymesh.from_series(FRAME.assign(remarks="checked"))
    assert task.vocabulary.nodes == ("01", "b")
    assert task.facts["masks"] == {"unread_columns": 1}


def test_word_in_a_numeric_column_is_rejected():
    with pytest.raises(InputError, match="row 1, column 'c'"):
        tinymesh.from_series(FRAME.assign(c=["many", *range(1007)]))


def test_index_of_dates_without_year_is_rejected():
    with pytest.raises(InputError, match="has no year"):
        tinymesh.from_series(FRAME.set_axis(FRAME.index.strftime("%b %d %H:%M")))


def test_time_that_overflows_microseconds_is_rejected():
    with pytest.raises(InputError, match="out of range: check its unit"):
        tinymesh.from_series({"t": 10**18 + np.arange(30), "a": np.arange(30)}, time="t", unit="s")


def test_gap_does_not_leak_a_label_into_its_inputs():
    frame = FRAME.drop(FRAME.index[176 + 168])
    perturbed = frame.copy()
    perturbed.iloc[176] += 5
    expected = tinymesh.from_series(frame).queries
    actual = tinymesh.from_series(perturbed).queries
    rows = expected.cutoff == 176
    np.testing.assert_array_equal(actual.plan[rows], expected.plan[rows])


@pytest.mark.parametrize("source_kind", ["zoned", "offsets in text", "naive"])
@pytest.mark.parametrize(("start", "mask_name"), [("02-20", "missing_steps"), ("10-15", "rows_in_repeated_hour")])
def test_phase_follows_the_local_clock(tmp_path, start, mask_name, source_kind):
    frame = simulate_counts(pd.date_range(f"2024-{start}", periods=24 * 42, freq="h", tz="America/New_York"))
    frame.to_csv(tmp_path / "series.csv")
    source = {"zoned": frame, "offsets in text": tmp_path / "series.csv", "naive": frame.tz_localize(None)}[source_kind]
    task = tinymesh.from_series(source, time="date", timezone="America/New_York" if source_kind == "naive" else None)
    assert set(task.queries.cutoff[task.target > 30] % 24) == {8}
    assert task.facts["masks"] == {mask_name: 1}


@pytest.mark.parametrize(
    ("step", "options", "expected"),
    [
        ("30min", {}, [48, 336]),
        ("D", {}, [1, 7]),
        ("W", {}, [1, 52]),
        ("2W", {}, [1, 26]),
        ("4W", {}, [1, 13]),
        ("ME", {}, [1, 12]),
        ("QS", {}, [1, 4]),
        ("YS", {}, [1, 1]),
        ("YS", {"period": 11}, [1, 11]),
        ("h", {"day": 6, "period": 12}, [6, 12]),
        ("B", {"day": 1, "period": 5}, [1, 7]),
    ],
    ids=str,
)
def test_step_determines_the_seasons(step, options, expected):
    task = tinymesh.from_series(simulate_counts(pd.date_range("1990-01-01", periods=120, freq=step)), **options)
    assert task.tables["steps"].tolist() == expected
    assert len(task.target) == 2 * 119


@pytest.mark.parametrize(("times", "expected"), [(range(1900, 2020), [1, 1]), (range(120), [24, 168])], ids=str)
def test_integer_years_are_annual_and_a_counter_is_not(times, expected):
    task = tinymesh.from_series({"year": times, "a": np.arange(120) % 5}, time="year")
    assert task.tables["steps"].tolist() == expected


NEW_YORK_HOURS = pd.date_range("2024-03-08", periods=96, freq="h", tz="America/New_York")
TIME_COLUMNS = {
    "zoned": NEW_YORK_HOURS,
    "local": NEW_YORK_HOURS.tz_localize(None),
    "text with offsets": NEW_YORK_HOURS.astype(str),
    "day first": pd.date_range("2024-01-10", periods=96, freq="h").strftime("%d.%m.%Y %H:%M"),
    "milliseconds": NEW_YORK_HOURS.as_unit("ms").asi8,
    "five hours apart": pd.date_range("2024-03-08", periods=40, freq="5h", tz="America/New_York"),
    "month ends": pd.date_range("2024-01-01", periods=30, freq="ME"),
    "months": pd.period_range("2024-01", periods=30, freq="M"),
    "years": range(1990, 2020),
    "durations": pd.timedelta_range(0, periods=30, freq="15min"),
}


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York"])
@pytest.mark.parametrize("times", TIME_COLUMNS.values(), ids=TIME_COLUMNS)
def test_single_time_has_the_step_index_of_its_row(times, timezone):
    series = read_series(pd.DataFrame({"date": times, "a": 1}), ["date"], ParseOptions(timezone))
    steps = [get_step_index(time, series.grid, series.schema)[0] for time in times]
    assert steps == np.flatnonzero(series.values == 1).tolist()


@pytest.fixture(scope="module")
def tokyo_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("series") / "model"
    tinymesh.fit(tinymesh.from_series(FRAME.tz_localize("Asia/Tokyo")), steps=5).save(path)
    return tinymesh.load(path)


@pytest.mark.parametrize("start", ["2024-01-20 03:00", "2031-06-01 17:00", "2023-12-01 11:00"])
def test_model_finds_the_phase_of_any_date_range(tokyo_model, start):
    frame = simulate_counts(pd.date_range(start, periods=100, freq="h", tz="Asia/Tokyo"))
    forecasts = tokyo_model.predict(frame.drop(frame.index[30:33])[::-1].tz_convert("UTC").rename(columns={"01": 1}))
    last_step = (frame.index[-1] - FRAME.index[0].tz_localize("Asia/Tokyo")) / pd.Timedelta("1h")
    assert set(forecasts.cutoff[forecasts.prediction > 30] % 24) == {8}
    assert forecasts.cutoff.max() == last_step + 1


@pytest.mark.parametrize(
    ("time", "message"),
    [("2024-01-05 00:20", "falls between"), ("2024-01-05", "time of another row"), ("9024-01-05", "steps long")],
)
def test_row_without_a_valid_step_is_rejected(time, message):
    with pytest.raises(InputError, match=f"row 1009, column 'date'.*{message}"):
        tinymesh.from_series(pd.concat([FRAME, simulate_counts(pd.DatetimeIndex([time])) + 100]))
