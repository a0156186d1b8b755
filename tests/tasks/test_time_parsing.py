"""The instant that a cell denotes, in a table's column and as a single value."""

from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tinymesh
from tests.synthetic_logs import START_TIME
from tinymesh import InputError
from tinymesh.fold.config.schema import QueryColumns
from tinymesh.tasks.io.log import read_queries
from tinymesh.tasks.io.ticks import to_integer_ticks

NEW_YORK = "America/New_York"
WEEKS = pd.date_range("2019-01-07", periods=200, freq="7D") + pd.Timedelta("8h")


def read_times(*columns, node=None, **options):
    """Read a table whose time is in `columns`."""
    table = {f"t{index}": cells for index, cells in enumerate(columns)}
    nodes = {} if node is None else {"n": node}
    return tinymesh.read_events(table | nodes, time=list(table), node=list(nodes), **options)


def get_seconds(log):
    """Return the epoch seconds of the events in the table's row order."""
    return (log.events.time[np.argsort(log.row_indices)] / log.schema.ticks_per_second).tolist()


def parse_utc(*texts):
    return [datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in texts]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("2024-01-13 25:10:00",), "2024-01-14 01:10"),
        (("2024-01-13 24:00",), "2024-01-14"),
        (("2024/1/13 8:05 pm",), "2024-01-13 20:05"),
        (("13.01.2024, 12:05:01,5 AM",), "2024-01-13 00:05:01.5"),
        (("Sat, 13 Jan 2024 08:00:00 GMT",), "2024-01-13 08:00"),
        (("Sat Jan 13 08:00:00 2024",), "2024-01-13 08:00"),
        (("January 13th, 2024",), "2024-01-13"),
        (("13/Jan/2024:08:00:00 -0500",), "2024-01-13 13:00"),
        (("2024-01-13 08:00:00 UTC",), "2024-01-13 08:00"),
        (("2024-01-13T08:00:00-03:30",), "2024-01-13 11:30"),
        (("2024-01-13T08",), "2024-01-13 08:00"),
        (("20240113T080910Z",), "2024-01-13 08:09:10"),
        (("2024-W02",), "2024-01-08"),
        (("2024-W02-6T08:00",), "2024-01-13 08:00"),
        (("2024-02",), "2024-02-01"),
        (("02/2024",), "2024-02-01"),
        (("Feb 2024",), "2024-02-01"),
        (("13-Jan-24",), "2024-01-13"),
        (("01/14/69",), "1969-01-14"),
        ((20240113,), "2024-01-13"),
        (("2024011324",), "2024-01-14"),
        ((202401130809,), "2024-01-13 08:09"),
        ((20240113080910.0,), "2024-01-13 08:09:10"),
        (("2024-01-13", "8:30 PM"), "2024-01-13 20:30"),
        ((20240113, "25:10:00"), "2024-01-14 01:10"),
        ((date(2024, 1, 13), time(8, 30)), "2024-01-13 08:30"),
        ((pd.Timestamp("2024-01-13"), timedelta(hours=8, seconds=1)), "2024-01-13 08:00:01"),
        (("13.01.2024", 8), "2024-01-13 08:00"),
        ((2024, 2), "2024-02-01"),
        ((2024, "Feb", 3), "2024-02-03"),
        ((2024, 1, 13, 8, 5), "2024-01-13 08:05"),
        ((pd.Period("2024Q2"),), "2024-04-01"),
        ((np.datetime64("2024-02"),), "2024-02-01"),
        ((START_TIME * 10**3,), "2023-11-14 22:13:20"),
        ((str(START_TIME * 10**6),), "2023-11-14 22:13:20"),
        ((START_TIME * 10**9,), "2023-11-14 22:13:20"),
        ((3600,), "1970-01-01 01:00"),
    ],
    ids=str,
)
def test_column_and_single_value_give_the_same_instant(cells, expected):
    log = read_times(*(pd.Series([cell]) if isinstance(cell, pd.Period) else np.array([cell]) for cell in cells))
    assert get_seconds(log) == parse_utc(expected)
    assert to_integer_ticks(cells if len(cells) > 1 else cells[0], log.schema) == log.events.time[0]


@pytest.mark.parametrize(
    ("cells", "options", "expected_ticks", "expected_rate"),
    [
        (["1970-01-01 00:00:01.25"], {}, [1250], 1000),
        ([1.25], {}, [1250], 1000),
        ([2.9999999999999996], {}, [3], 1),
        ([1250], {"unit": "ms"}, [1250], 1000),
        (["2023-11-14T22:13:20.000000001Z"], {}, [START_TIME * 10**9 + 1], 10**9),
        ([np.datetime64(START_TIME * 10**9 + 1, "ns")], {}, [START_TIME * 10**9 + 1], 10**9),
        ([START_TIME * 1000, START_TIME * 1000 + 60_000], {}, [START_TIME * 1000, START_TIME * 1000 + 60_000], 1000),
    ],
    ids=str,
)
def test_tick_rate_is_the_coarsest_exact_one(cells, options, expected_ticks, expected_rate):
    log = read_times(np.array(cells), **options)
    assert log.events.time.tolist() == expected_ticks
    assert log.schema.ticks_per_second == expected_rate


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([202401, 202402], "could be a month or seconds: set date_order"),
        ([START_TIME, START_TIME + 1, START_TIME * 1000], "row 3.* unit"),
        ([START_TIME * 1000, START_TIME * 1000, START_TIME], "row 3.* as if its unit were s"),
        ([3 * 10**11], "thousands of years away as seconds: set unit"),
        ([*range(20240201, 20240231)], "'20240230' is not a time"),
        (["03/04/2025 08:00", "05/04/2025 08:00"], "'03/04/2025 08:00' could be read two ways.*date_order"),
        (["11/25/68", "12/30/68", "01/14/69"], "could be 1968 or 2068"),
        (["2024-01-13 08:00 EST"], "is not a time"),
        (["2024-01-13 13:00 PM"], "is not a time"),
        (["2024-01-13", "0000-01-01"], "'0000-01-01' is not a time"),
        (["08:00:00"], "is not a time"),
        ([time(8)], "name the date's column too"),
        ([True], "is not a time"),
        ([[1, 2]], "holds lists"),
        ([2**70], "is not a time"),
        (["1", "0x1F", "3"], "'0x1F' is not a time"),
    ],
    ids=str,
)
def test_invalid_or_ambiguous_column_is_rejected(cells, message):
    with pytest.raises(InputError, match=message):
        read_times(cells)


@pytest.mark.parametrize(
    "text", ["Aug 19 23:50:00", "19 Aug 23:50", "Mon Aug 19", "08/19 23:50", "Jan-24", "25-Nov-55"]
)
def test_missing_or_ambiguous_year_is_rejected(text):
    with pytest.raises(InputError, match="write the year with four digits"):
        read_times([text])
    with pytest.raises(InputError, match="write the year with four digits"):
        to_integer_ticks(text, read_times([START_TIME]).schema)


@pytest.mark.parametrize("cells", [(8, 19, 23), ("Aug", 19, 23), ("Aug", 19, "23:50")], ids=str)
def test_multi_column_time_without_year_is_rejected(cells):
    with pytest.raises(InputError, match="has no four-digit year"):
        read_times(*([cell] for cell in cells))


@pytest.mark.parametrize(
    ("time_format", "name"),
    [
        ("%Y", "YYYY"),
        ("%G%V", "YYYYWW"),
        ("%Y%j", "YYYYDDD"),
        ("%y%m%d", "YYMMDD"),
        ("%d%m%y", "DDMMYY"),
        ("%m%d%y", "MMDDYY"),
        ("%d%m%Y", "DDMMYYYY"),
        ("%m%d%Y", "MMDDYYYY"),
        ("%y%m%d%H", "YYMMDDhh"),
        ("%y%m%d%H%M", "YYMMDDhhmm"),
    ],
)
def test_integer_dates_in_other_formats_need_a_unit(time_format, name):
    integers = WEEKS.strftime(time_format).astype(int)
    with pytest.raises(InputError, match=rf"could be seconds or a date .*\b{name}\b"):
        read_times(integers)
    assert get_seconds(read_times(integers, unit="s")) == integers.tolist()


@pytest.mark.parametrize("cutoff", [20240113, 240113, 45304.5])
def test_date_like_numbers_are_not_epoch_cutoffs(cutoff):
    with pytest.raises(InputError, match="looks like a date, but the events have epoch times"):
        read_queries(read_times([START_TIME]), {"cutoff": [cutoff]}, QueryColumns("cutoff", ()))


@pytest.mark.parametrize("start", [0, 1900, 30_600, 100_100, 201_900, 20_240_101, 1_704_060_000])
@pytest.mark.parametrize("step", [1, 60, 100])
def test_counter_is_not_a_date(start, step):
    counter = start + step * np.arange(300)
    assert get_seconds(read_times(counter)) == counter.tolist()


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([202401, 202402], {"date_order": "ymd"}, parse_utc("2024-01-01", "2024-02-01")),
        ([2023, 2024], {"date_order": "ymd"}, parse_utc("2023-01-01", "2024-01-01")),
        ([202312, 202401], {}, parse_utc("2023-12-01", "2024-01-01")),
        (["12.2023", "01.2024"], {}, parse_utc("2023-12-01", "2024-01-01")),
        (["12/31/99", "01/01/00"], {}, parse_utc("1999-12-31", "2000-01-01")),
        (["03/04/2025"], {"date_order": "dmy"}, parse_utc("2025-04-03")),
        (["03/04/2025"], {"date_order": "mdy"}, parse_utc("2025-03-04")),
        ([20240113], {"unit": "s"}, [20240113]),
        ([START_TIME + 10**12], {"unit": "s"}, [START_TIME + 10**12]),
        ([*range(20240101, 20240201)], {}, [*range(20240101, 20240201)]),
    ],
)
def test_option_or_other_rows_resolve_an_ambiguous_cell(cells, options, expected):
    assert get_seconds(read_times(cells, **options)) == expected


@pytest.mark.parametrize(
    ("cells", "timezone", "expected"),
    [
        (["2024-07-01 08:00", "2024-07-01T08:00Z"], NEW_YORK, ["2024-07-01 12:00", "2024-07-01 08:00"]),
        (["2040-07-01 08:00"], NEW_YORK, ["2040-07-01 12:00"]),
        (["2024-03-10 02:30"], "-05:00", ["2024-03-10 07:30"]),
    ],
)
def test_timezone_applies_to_times_without_an_offset(cells, timezone, expected):
    assert get_seconds(read_times(cells, timezone=timezone)) == parse_utc(*expected)


def test_hours_above_24_use_the_offset_of_their_date():
    log = read_times(["2024-11-02 25:30", "2024-11-02 26:30", "2024-03-09 26:30"], timezone=NEW_YORK)
    assert get_seconds(log) == parse_utc("2024-11-03 05:30", "2024-11-03 06:30", "2024-03-10 07:30")


def get_local_hours(source, **options):
    return set(tinymesh.next_gap(tinymesh.read_events(source, time="t", **options)).queries.local // 3600 % 24)


ZONED_FRAME = pd.DataFrame({"t": pd.date_range("2024-03-01 08:00", periods=30, tz=NEW_YORK)})


@pytest.mark.parametrize("convert", [pd.DataFrame, lambda frame: frame.set_index("t"), pl.from_pandas, pa.table])
def test_column_timezone_is_the_default(convert):
    assert get_local_hours(convert(ZONED_FRAME)) == {8}


def test_parquet_timezone_is_the_default(tmp_path):
    ZONED_FRAME.to_parquet(tmp_path / "zoned.parquet")
    assert get_local_hours(tmp_path) == {8}


def test_timezone_argument_overrides_the_column_timezone():
    assert get_local_hours(ZONED_FRAME, timezone="UTC") == {12, 13}


def test_datetime_objects_keep_their_offsets():
    cells = [datetime(2024, 7, 1, 8, tzinfo=ZoneInfo(NEW_YORK)), datetime(2024, 7, 1, 8), pd.Timestamp(0, tz="UTC")]
    expected = parse_utc("2024-07-01 12:00", "2024-06-30 23:00", "1970-01-01")
    assert get_seconds(read_times(cells, timezone="Asia/Tokyo")) == expected


def test_leading_date_does_not_truncate_later_datetimes():
    log = read_times([date(2024, 1, 2), datetime(2024, 1, 1, 5)])
    assert get_seconds(log) == parse_utc("2024-01-02", "2024-01-01 05:00")


@pytest.mark.parametrize(("step", "repeated_count"), [("h", 4), ("20min", 12)])
@pytest.mark.parametrize("sort_columns", [["t"], ["n", "t"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_row_order_resolves_the_repeated_hour(step, repeated_count, sort_columns, ascending):
    timestamps = pd.date_range("2024-11-02 22:00", "2024-11-03 04:00", freq=step, tz=NEW_YORK)
    frame = pd.DataFrame([(timestamp, node) for timestamp in timestamps for node in "ab"], columns=["t", "n"])
    frame = frame.sort_values(sort_columns, ascending=ascending)
    log = read_times(frame.t.dt.tz_localize(None), node=frame.n, timezone=NEW_YORK, repeated_hour="in_order")
    assert get_seconds(log) == [timestamp.timestamp() for timestamp in frame.t]
    assert log.masks == {"times_in_repeated_hour": repeated_count}


@pytest.mark.parametrize(("option", "expected"), [("earlier", "2024-11-03 05:30"), ("later", "2024-11-03 06:30")])
def test_option_resolves_the_repeated_hour(option, expected):
    log = read_times(["2024-11-03 01:30"], timezone=NEW_YORK, repeated_hour=option)
    assert get_seconds(log) == parse_utc(expected)
    assert [to_integer_ticks("2024-11-03 01:30", log.schema)] == parse_utc(expected)


@pytest.mark.parametrize(
    ("cell", "option", "message"),
    [
        ("2024-11-03 01:30", None, "repeated by a clock change.*repeated_hour"),
        ("2024-11-03 01:30", "in_order", "does not resolve"),
        ("2024-03-10 02:30", "earlier", "skipped by a clock change"),
    ],
)
def test_unresolved_local_time_is_rejected(cell, option, message):
    with pytest.raises(InputError, match=message):
        read_times([cell], timezone=NEW_YORK, repeated_hour=option)
