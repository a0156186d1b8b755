"""Parsers for the GTFS field types: ids, numbers, times and dates."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, FloatArray, Int64Array, append_sentinel_row
from tinymesh.fold.common.time_units import HOUR
from tinymesh.fold.config.schema import ParseOptions
from tinymesh.fold.records import normalize_id
from tinymesh.tasks.gtfs.service_days import encode_date
from tinymesh.tasks.io import parsing
from tinymesh.tasks.io.cells import WHITESPACE, encode_cells, encode_dictionary, to_trimmed_text
from tinymesh.tasks.io.id_matching import keep_ids_distinct
from tinymesh.tasks.io.table import Table

TIME_PATTERN = re.compile(r"(\d{1,3}):([0-5]\d)(?::([0-5]\d)(?:\.0*)?)?", re.ASCII)
INVALID_TIME = -1


def parse_ids(table: Table, name: str) -> tuple[tuple[str, ...], Int64Array]:
    """Return the sorted distinct ids of column `name`, and each row's code (`NULL_INDEX` if blank).

    GTFS ids are strings, so only surrounding whitespace is removed: `2`, `02` and `2.0` are different ids.
    """
    texts, codes = encode_cells(table.columns[name])
    ids, id_codes = parsing.encode_sorted_ids([text.strip(WHITESPACE) for text in texts])
    return ids, append_sentinel_row(id_codes, NULL_INDEX)[codes]


def normalize_ids(ids: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct `ids` as other readers spell them, except where two would become equal."""
    return keep_ids_distinct(ids, [normalize_id(text) or text for text in ids])


def parse_references(table: Table, name: str, defined_ids: Sequence[str]) -> Int64Array:
    """Return each row's index in `defined_ids` for the foreign key `name`, or `NULL_INDEX` if it is undefined."""
    ids, codes = parse_ids(table, name)
    index_by_id = {defined_id: index for index, defined_id in enumerate(defined_ids)}
    indices = np.array([index_by_id.get(key, NULL_INDEX) for key in ids], np.int64)
    return append_sentinel_row(indices, NULL_INDEX)[codes]


def parse_required_references(table: Table, name: str, defined_ids: Sequence[str]) -> Int64Array:
    """Return `parse_references`, and reject a non-blank row that omits the foreign key `name`."""
    is_omitted = (parse_ids(table, name)[1] == NULL_INDEX) & ~parsing.mark_blank_rows(table)
    table.reject_rows(name, is_omitted, "is not an id, which this file requires in every row")
    return parse_references(table, name, defined_ids)


def parse_numbers(table: Table, name: str) -> FloatArray:
    """Return column `name` as floats, with NaN for blank cells."""
    return parsing.parse_numbers(table, name, ParseOptions())[0]


def parse_time(text: str) -> int:
    """Return the GTFS time `text` in seconds since the service day's origin, or `INVALID_TIME`.

    >>> [parse_time(text) for text in ("8:05:00", "25:10", "8 PM")]
    [29100, 90600, -1]
    """
    if not (match := TIME_PATTERN.fullmatch(text)):
        return INVALID_TIME
    hours, minutes, seconds = map(int, match.groups("0"))
    return hours * HOUR + minutes * 60 + seconds


def parse_times(table: Table, name: str) -> FloatArray:
    """Return column `name` in seconds since the service day's origin, with NaN for blank cells."""
    # A large feed has millions of rows, but only thousands of distinct times.
    dictionary, codes = encode_dictionary(table.columns[name])
    texts = to_trimmed_text(pa.chunked_array([dictionary])).to_pylist()
    times: FloatArray = np.array([np.nan if text is None else parse_time(text) for text in [*texts, None]])[codes]
    table.reject_rows(name, times == INVALID_TIME, "is not a GTFS time such as 08:05:00, or 25:10:00 after midnight")
    return times


def parse_dates(table: Table, name: str, is_required: BoolArray) -> Int64Array:
    """Return column `name` as YYYYMMDD integers. Rows in `is_required` must have a valid date."""
    texts, codes = parsing.parse_ids(table, name)
    distinct_dates = np.full(len(texts) + 1, NULL_INDEX)
    for index, text in enumerate(texts):
        with suppress(ValueError):
            distinct_dates[index] = encode_date(date.fromisoformat(text))
    dates: Int64Array = distinct_dates[codes]
    table.reject_rows(name, (dates == NULL_INDEX) & is_required, "is not a GTFS date such as 20240131")
    return dates
