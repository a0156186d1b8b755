"""Parsing of table columns as ids and numbers."""

from collections.abc import Sequence, Set

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from toolz import frequencies

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    append_sentinel_row,
    create_constant_column,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import DecimalMark, ParseOptions
from tinymesh.fold.index.columns import compute_sort_key
from tinymesh.fold.records import normalize_id
from tinymesh.tasks.io.cells import (
    TEXT,
    WHITESPACE,
    encode_dictionary,
    is_numeric,
    match_regex,
    to_mask,
    to_text,
    to_trimmed_text,
    try_cast_text,
)
from tinymesh.tasks.io.id_matching import NumericId, parse_id
from tinymesh.tasks.io.sql import evaluate_sql
from tinymesh.tasks.io.table import Table

DEFAULT_NODE = "all"
"""The node of every row in a table with no node column."""

MAX_MAGNITUDE = 1e30
OTHER_MARK: frozendict[DecimalMark, DecimalMark] = frozendict({".": ",", ",": "."})
GROUPED_NUMBER = (
    r"^[-+]?((\d{{1,3}}([{separator} '\x{{a0}}\x{{202f}}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
)


def mark_blank_rows(table: Table) -> BoolArray:
    """Mark the rows in which every loaded cell is null or whitespace."""
    blank_mask = np.ones(len(table), bool)
    for column in table.columns.values():
        is_blank = to_mask(column.is_null())
        if column.type == TEXT:
            is_blank = is_blank | match_regex(column, f"^[{WHITESPACE}]*$")
        blank_mask &= is_blank
        if not blank_mask.any():
            break
    return blank_mask


def parse_ids(table: Table, name: str, null_tokens: Set[str] = frozenset()) -> tuple[tuple[str, ...], Int64Array]:
    """Return the sorted ids of column `name` and each row's code (`NULL_INDEX` if empty or in `null_tokens`)."""
    column = table.columns[name]
    if pa.types.is_floating(column.type):
        max_exact = 2.0 ** (np.finfo(f"float{column.type.bit_width}").nmant + 1)
        problem = "is a float too large to be an exact id: store the column as integers or text"
        table.reject_rows(name, np.abs(np.asarray(column)) > max_exact, problem)
    dictionary, codes = encode_dictionary(column)
    ids = format_ids(dictionary, WHITESPACE if table.delimiter else "")
    distinct_ids, new_codes = encode_sorted_ids([None if id_ in null_tokens else id_ for id_ in ids])
    return distinct_ids, append_sentinel_row(new_codes, NULL_INDEX)[codes]


def format_ids(values: pa.Array, padding: str) -> list[str | None]:
    """Return `values` as normalized ids, with the characters in `padding` stripped from text."""
    if values.type == TEXT:
        return [normalize_id(value.strip(padding)) for value in values.to_pylist()]
    has_python_spelling = pa.types.is_integer(values.type) or values.type in (pa.float64(), pa.bool_())
    # Saved vocabularies have DuckDB's spelling of the other types.
    cells = values.to_pylist() if has_python_spelling else evaluate_sql("cell::VARCHAR", values)[0].to_pylist()
    ids = list(map(normalize_id, cells))
    return [id_ and NumericId(id_) for id_ in ids] if is_numeric(values.type) else ids


def encode_sorted_ids(ids: Sequence[str | None]) -> tuple[tuple[str, ...], Int64Array]:
    """Return the sorted distinct values of `ids` and each item's code (`NULL_INDEX` for None)."""
    distinct_ids = tuple(sorted(filter(None, dict.fromkeys(ids))))
    code_by_id: dict[str | None, int] = {id_: code for code, id_ in enumerate(distinct_ids)}
    return distinct_ids, np.array([code_by_id.get(id_, NULL_INDEX) for id_ in ids], np.int64)


def parse_id_tuples(table: Table, names: Sequence[str]) -> tuple[tuple[tuple[str, ...], ...], Int64Array]:
    """Return the distinct tuples of ids in the columns `names` and each row's code. An empty cell has the id ''."""
    if not names:
        return ((),), create_constant_column(len(table), np.int64(0))
    columns = [parse_ids(table, name) for name in names]
    keys = compute_sort_key(*(codes for _, codes in columns))
    _, first_rows, tuple_codes = np.unique(keys, return_index=True, return_inverse=True)
    tuple_columns = [np.array([*ids, ""], object)[codes[first_rows]].tolist() for ids, codes in columns]
    return tuple(zip(*tuple_columns, strict=True)), tuple_codes


def parse_nodes(table: Table, names: Sequence[str]) -> tuple[tuple[str, ...], Int64Array]:
    """Return `parse_ids` for the columns `names` joined by colons. With no column, every row is at `DEFAULT_NODE`."""
    if not names:
        return (DEFAULT_NODE,), np.zeros(len(table), np.int64)
    if len(names) == 1:
        return parse_ids(table, names[0])
    id_tuples, codes = parse_id_tuples(table, names)
    nodes = list(map(parse_id, id_tuples))
    if collisions := [node for node, count in frequencies(nodes).items() if node and count > 1]:
        raise InputError(f"two different nodes would both be called {min(collisions)!r}: join {names} into one column")
    distinct_nodes, new_codes = encode_sorted_ids(nodes)
    return distinct_nodes, new_codes[codes]


def normalize_numerals(text: pa.ChunkedArray, mark: DecimalMark) -> pa.ChunkedArray:
    """Rewrite numbers with the decimal `mark` to have a point and no digit grouping. Other cells become null."""
    separator = OTHER_MARK[mark]
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    is_number = pc.match_substring_regex(text, GROUPED_NUMBER.format(mark=mark, separator=separator))
    is_number = pc.and_not(is_number, pc.match_substring_regex(text, f"^[-+]?0+[{separator}]"))
    digits = pc.replace_substring_regex(pc.if_else(is_number, text, None), f"[^-+0-9eE{mark}]", "")
    return pc.replace_substring(digits, ",", ".")


def parse_numerals(table: Table, name: str, options: ParseOptions) -> tuple[pa.ChunkedArray, DecimalMark | None]:
    """Return `normalize_numerals` of column `name`, and the decimal mark if the options or the cells determine it."""
    text = to_trimmed_text(table.columns[name])
    if match_regex(text, r"^-?\d+$").sum() == len(text) - text.null_count:
        return text, None
    if options.decimal is not None:
        return normalize_numerals(text, options.decimal), options.decimal
    numerals = {mark: normalize_numerals(text, mark) for mark in OTHER_MARK}
    if numerals["."].null_count != numerals[","].null_count:
        best_mark = min(numerals, key=lambda mark: numerals[mark].null_count)
        return numerals[best_mark], best_mark
    if options.detected_decimal is not None:
        return numerals[options.detected_decimal], None
    mark = get_default_decimal(table)
    is_ambiguous = pc.and_(pc.match_substring(text, OTHER_MARK[mark]), pc.not_equal(numerals["."], numerals[","]))
    table.reject_rows(name, to_mask(is_ambiguous), "could be a fraction or thousands: set decimal to '.' or ','")
    return numerals[mark], mark if pc.any(pc.match_substring(text, mark)).as_py() else None


def get_default_decimal(table: Table) -> DecimalMark:
    """Return ',' for a semicolon-delimited file, as spreadsheets with a decimal comma write, and otherwise '.'."""
    return "," if table.delimiter == ";" else "."


def parse_text_numbers(table: Table, name: str, options: ParseOptions) -> tuple[FloatArray, DecimalMark | None]:
    """Return text column `name` as floats (NaN if missing, infinite if invalid), and its decimal mark if it has one."""
    text = table.columns[name]
    detected_mark = None if table.delimiter == "," else options.detected_decimal
    expected_mark = options.decimal or detected_mark or get_default_decimal(table)
    if expected_mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    # Most columns have ungrouped numbers with the expected mark, which need no regular expression.
    if (numbers := try_cast_text(text, pa.float64())) is not None:
        values = np.array(numbers)
        return values, expected_mark if (np.floor(values) < values).any() else None
    numerals, mark = parse_numerals(table, name, options)
    is_invalid = pc.and_(numerals.is_null(), to_trimmed_text(table.columns[name]).is_valid())
    return np.where(to_mask(is_invalid), np.inf, np.asarray(numerals.cast(pa.float64()))), mark


def parse_numbers(table: Table, name: str, options: ParseOptions) -> tuple[FloatArray, DecimalMark | None]:
    """Return column `name` as floats with NaN for missing cells, and the decimal mark of its text if it has one."""
    column = table.columns[name]
    mark = None
    if column.type == TEXT:
        values, mark = parse_text_numbers(table, name, options)
    elif pa.types.is_decimal(column.type):
        values = np.array(to_text(column).cast(pa.float64()))
    elif is_numeric(column.type) or pa.types.is_boolean(column.type):
        values = np.array(column.cast(pa.float64(), safe=False))
    else:
        values = np.where(to_mask(column.is_valid()), np.inf, np.nan)
    table.reject_rows(name, np.isinf(values), "is not a finite number; leave the cell empty if it is missing")
    table.reject_rows(name, np.abs(values) > MAX_MAGNITUDE, f"is beyond the limit of {MAX_MAGNITUDE:g}")
    return values, mark


def parse_matrix(table: Table, names: Sequence[str], options: ParseOptions) -> tuple[FloatArray, DecimalMark | None]:
    """Return the columns `names` as a `[rows, len(names)]` array, and the first decimal mark in them."""
    values = np.empty((len(table), len(names)))
    first_mark = None
    for index, name in enumerate(names):
        values[:, index], mark = parse_numbers(table, name, options)
        first_mark = first_mark or mark
    return values, first_mark
