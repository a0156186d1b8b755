"""Element-wise operations on Arrow columns."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, Int64Array

TEXT = pa.large_string()
"""The type of every text column of a `Table`."""

NULL_TOKENS = frozenset(
    ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", r"\N", "-", "?"]
)
"""The spellings of a missing value in R, pandas, databases and spreadsheets."""

WHITESPACE = " \t\xa0"
SAMPLE_SIZE = 100
SAMPLE_CHUNK_SIZE = 4096


def is_numeric(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, floating-point or decimal type."""
    return bool(pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type))


def get_type_timezone(data_type: pa.DataType) -> str | None:
    """Return the time zone of a timestamp type, or None for a naive timestamp and any other type."""
    return data_type.tz if pa.types.is_timestamp(data_type) else None


def to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to text. Zoned timestamps are formatted in UTC."""
    if get_type_timezone(column.type):
        column = column.cast(pa.timestamp(column.type.unit))
    return column.cast(TEXT)


def to_trimmed_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return `column` as text without surrounding whitespace, with null for `NULL_TOKENS` in any letter case."""
    text = pc.utf8_trim(to_text(column), WHITESPACE)
    is_null = pc.is_in(pc.ascii_lower(text), pa.array([token.lower() for token in NULL_TOKENS], TEXT))
    return pc.if_else(is_null, None, text)


def sample_text(column: pa.ChunkedArray) -> list[str]:
    """Return the first `SAMPLE_SIZE` non-null cells of `to_trimmed_text(column)`."""
    sample: list[str] = []
    for start in range(0, len(column), SAMPLE_CHUNK_SIZE):
        chunk = to_trimmed_text(column.slice(start, SAMPLE_CHUNK_SIZE))
        sample += chunk.drop_null().slice(0, SAMPLE_SIZE - len(sample)).to_pylist()
        if len(sample) == SAMPLE_SIZE:
            break
    return sample


def try_cast_text(column: pa.ChunkedArray, data_type: pa.DataType) -> pa.ChunkedArray | None:
    """Return `to_trimmed_text(column).cast(data_type)`, or None if any cell is invalid."""
    # Most columns need no trimming, which costs more than the cast.
    with suppress(pa.ArrowInvalid):
        return column.cast(data_type)
    with suppress(pa.ArrowInvalid):
        return to_trimmed_text(column).cast(data_type)
    return None


def match_regex(text: pa.ChunkedArray, pattern: str) -> BoolArray:
    """Mark the cells of `text` that contain a match of the RE2 `pattern`. Null cells do not match."""
    return to_mask(pc.match_substring_regex(text, pattern))


def to_mask(column: pa.ChunkedArray) -> BoolArray:
    """Convert a boolean column to a NumPy mask, with False for null."""
    return np.asarray(column.fill_null(False) if column.null_count else column, bool)


def to_int64(column: pa.Array | pa.ChunkedArray, fill_value: int = 0) -> Int64Array:
    """Convert an integer or temporal column to a NumPy array, which may be read-only, with `fill_value` for null."""
    integers = column.cast(pa.int64())
    return np.asarray(integers.fill_null(fill_value) if integers.null_count else integers, np.int64)


def encode_dictionary(column: pa.ChunkedArray) -> tuple[pa.Array, Int64Array]:
    """Return the distinct values of `column` and each row's code (`NULL_INDEX` for null)."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary, to_int64(encoded.indices, NULL_INDEX)


def encode_cells(column: pa.ChunkedArray) -> tuple[list[Any], Int64Array]:
    """Return `encode_dictionary(column)` with the distinct values as Python objects."""
    dictionary, codes = encode_dictionary(column)
    return dictionary.to_pylist(), codes
