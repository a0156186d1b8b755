"""Serialization of an Arrow table as Parquet, CSV or TSV."""

import csv
import io
import tempfile
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from tinymesh.fold.common.errors import InputError
from tinymesh.shell.storage.atomic_write import translate_write_errors

DELIMITERS = frozendict({".csv": ",", ".tsv": "\t"})
ESCAPE_FORMULA_SQL = (
    r"CASE WHEN regexp_matches({0}, '^\s*[-=+@]') AND TRY_CAST({0} AS DOUBLE) IS NULL THEN '''' || {0} ELSE {0} END"
)
"""Prefixes an apostrophe to a text cell that a spreadsheet would evaluate as a formula."""


def serialize_table(table: pa.Table, suffix: str) -> bytes:
    """Return `table` in the file format that `suffix` names."""
    if suffix.lower() == ".parquet":
        return serialize_parquet(table)
    if suffix.lower() in DELIMITERS:
        return serialize_delimited(table, DELIMITERS[suffix.lower()])
    raise InputError(f"path must end in .parquet, .csv or .tsv, got {suffix!r}")


def serialize_parquet(table: pa.Table) -> bytes:
    """Return `table` as a Parquet file."""
    buffer = pa.BufferOutputStream()
    pq.write_table(table, buffer, use_dictionary=[field.name for field in table.schema if field.type == pa.string()])
    return bytes(buffer.getvalue())


def serialize_delimited(table: pa.Table, delimiter: str) -> bytes:
    """Return `table` as delimited text with a header.

    DuckDB renames columns whose names differ only in case, so it receives positional names and writes no header.
    """
    header = io.StringIO()
    csv.writer(header, delimiter=delimiter, lineterminator="\n").writerow(table.column_names)
    table = table.rename_columns([f"column{index}" for index in range(table.num_columns)])
    expressions = [
        ESCAPE_FORMULA_SQL.format(field.name) if field.type == pa.string() else field.name for field in table.schema
    ]
    with (
        translate_write_errors(Path(tempfile.gettempdir()), duckdb.IOException),
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect() as connection,
    ):
        path = Path(directory, "rows")
        connection.execute("SET enable_progress_bar = false")
        rows = connection.from_arrow(table).project(", ".join(expressions))
        rows.write_csv(str(path), sep=delimiter, header=False)
        return header.getvalue().encode() + path.read_bytes()
