"""DuckDB connections, quoting, and retrieval of query results as arrays."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError

Connection = duckdb.DuckDBPyConnection


@contextmanager
def connect() -> Iterator[Connection]:
    """Open a private in-memory database that uses UTC, installs no extensions and writes no temporary files."""
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""}) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET arrow_large_buffer_size = true")
        yield connection


@contextmanager
def translate_duckdb_errors(source_label: object) -> Iterator[None]:
    """Convert a DuckDB error to a one-line `InputError` that names `source_label`."""
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error as error:
        message = str(error).split("Possible ")[0].split("LINE ")[0]
        raise InputError(f"cannot read {source_label}: {' '.join(message.split())[:300]}") from None


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def quote_string(text: str) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def escape_glob(path: Path) -> str:
    """Return a glob pattern that matches only `path`."""
    return glob.escape(str(path.absolute()))


def evaluate_sql(select_list: str, column: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Evaluate `select_list` for each row of `column`, which it refers to as `cell`."""
    with connect() as connection:
        connection.register("cells", pa.Table.from_arrays([column], ["cell"]))
        try:
            return connection.sql(f"SELECT {select_list} FROM cells").to_arrow_table()
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None


def fetch_counts(connection: Connection, query: str) -> tuple[int, ...]:
    """Return the first row of `query` as integers, with 0 for NULL."""
    return tuple(int(value or 0) for value in connection.execute(query).fetchall()[0])


def fetch_integers(connection: Connection, expression: str, table: str) -> Int64Array:
    """Return the integer `expression` for each row of `table`, in row order."""
    query = f"SELECT ({expression})::BIGINT AS x FROM {table}"
    return np.asarray(connection.execute(query).fetchnumpy()["x"], np.int64)


def fetch_floats(connection: Connection, expression: str, table: str) -> FloatArray:
    """Return the numeric `expression` for each row of `table`, with NaN for NULL."""
    query = f"SELECT coalesce(({expression})::DOUBLE, 'NaN') AS x FROM {table}"
    return np.asarray(connection.execute(query).fetchnumpy()["x"], np.float64)


def fetch_codes(connection: Connection, expression: str, table: str) -> tuple[tuple[str, ...], Int64Array]:
    """Return the sorted distinct values of the text `expression`, and each row's code (`NULL_INDEX` for NULL)."""
    distinct = f"SELECT DISTINCT {expression} AS x FROM {table} WHERE ({expression}) IS NOT NULL ORDER BY x"
    connection.execute(f"DROP TYPE IF EXISTS code; CREATE TYPE code AS ENUM ({distinct})")
    values = tuple(connection.execute("SELECT enum_range(NULL::code)").fetchall()[0][0])
    codes = fetch_integers(connection, f"coalesce(enum_code(({expression})::code)::BIGINT, {NULL_INDEX})", table)
    return values, codes
