"""The public table readers."""

from collections.abc import Sequence

import numpy as np

from tinymesh.fold.common.array_ops import NULL_INDEX
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import DateOrder, DecimalMark, EventColumns, ParseOptions, RepeatedHour, Unit
from tinymesh.fold.index.columns import extend_vocabulary
from tinymesh.fold.relations import Relation
from tinymesh.tasks.io.loading import load_table
from tinymesh.tasks.io.log import Log, read_log, to_column_names, to_column_spec
from tinymesh.tasks.io.options import validate_parse_options
from tinymesh.tasks.io.parsing import mark_blank_rows, parse_nodes, parse_numbers


def read_events(
    source: object,
    *,
    time: str | Sequence[str],
    node: str | Sequence[str] | None = None,
    actor: str | None = None,
    category: str | Sequence[str] | None = None,
    value: str | Sequence[str] | None = None,
    episode: str | None = None,
    known_at: str | Sequence[str] | None = None,
    timezone: str | None = None,
    unit: Unit | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
    repeated_hour: RepeatedHour | None = None,
    encoding: str = "utf-8",
) -> Log:
    """Read events from a table whose rows are in any order.

    Args:
        source: A delimited text or Parquet file; a list, directory or glob pattern of files; a data frame, an Arrow
            table, a DuckDB relation, a NumPy record array or a dict of columns.
        time: The column of timestamps or numbers, or several columns, such as a date and a clock time.
        node: The column of node ids, or several that are joined with colons. By default there is one node, `all`.
        actor: The column of actor ids.
        category: The columns of categorical inputs.
        value: The columns of numeric inputs.
        episode: The column of episode ids. Each episode starts with empty memory.
        known_at: The column or columns of the time at which each event became known. No earlier query reads it.
        timezone: An IANA name or a fixed offset, for times with no offset and for calendar inputs. The default is the
            time column's zone, or else UTC.
        unit: The unit of numeric times. By default it is inferred.
        date_order: The order of day, month and year, if the dates are ambiguous.
        decimal: The decimal mark, if the numbers are ambiguous.
        repeated_hour: How to resolve a local time that a clock change repeats.
        encoding: The encoding of text files, as a Python codec name.

    Returns:
        The sorted events, with the options that a fitted model uses for new tables, and counts of dropped rows.

    Raises:
        InputError: If an argument is invalid, the source cannot be read, or a cell is invalid or ambiguous.
    """
    columns = EventColumns(
        time=to_column_spec(time),
        node=to_column_spec(node),
        actor=actor,
        categories=to_column_names(category),
        values=to_column_names(value),
        episode=episode,
        known_at=to_column_spec(known_at) or None,
    )
    options = ParseOptions(
        timezone=str(timezone or "UTC"),
        unit=unit,
        date_order=date_order,
        decimal=decimal,
        repeated_hour=repeated_hour,
        encoding=encoding,
    )
    return read_log(source, columns, options, use_column_timezone=timezone is None)


def read_edges(
    table: object,
    *,
    source: str | Sequence[str] = "source",
    target: str | Sequence[str] = "target",
    weight: str | None = None,
    decimal: DecimalMark | None = None,
    encoding: str = "utf-8",
) -> Relation:
    """Read directed, weighted edges from a table.

    Args:
        table: Any source that `read_events` accepts.
        source: The column or columns of each edge's source node.
        target: The column or columns of each edge's destination node.
        weight: The column of weights. By default every weight is 1.
        decimal: The decimal mark, if the weights are ambiguous.
        encoding: The encoding of text files, as a Python codec name.

    Returns:
        The relation, in which the weights of repeated edges are summed.

    Raises:
        InputError: If the table cannot be read or has no edges, or a row lacks a node or its weight.
    """
    options = ParseOptions(decimal=decimal, encoding=encoding)
    validate_parse_options(options)
    source_names = to_column_names(source)
    target_names = to_column_names(target)
    if not source_names or not target_names:
        raise InputError("source and target must each name at least one column")
    edges = load_table(table, [*source_names, *target_names, weight], encoding=encoding)
    source_ids, source_codes = parse_nodes(edges, source_names)
    target_ids, target_codes = parse_nodes(edges, target_names)
    weights = np.ones(len(edges)) if weight is None else parse_numbers(edges, weight, options)[0]
    keep_mask = ~mark_blank_rows(edges)
    if not keep_mask.any():
        raise InputError("the table of edges has no rows")
    for names, missing_mask in (
        (source_names, source_codes == NULL_INDEX),
        (target_names, target_codes == NULL_INDEX),
        (to_column_names(weight), np.isnan(weights)),
    ):
        edges.reject_rows(names, missing_mask & keep_mask, "leaves the edge incomplete")
    nodes, new_codes = extend_vocabulary(source_ids, target_ids)
    return Relation.from_codes(nodes, source_codes[keep_mask], new_codes[target_codes[keep_mask]], weights[keep_mask])
