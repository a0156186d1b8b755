"""Conversion of a user's event table to `Events`, and of a query table to `Queries` about them."""

from collections.abc import Mapping, Sequence

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int64Array,
    append_sentinel_row,
    create_constant_column,
    mask_to_indexer,
    take_rows,
)
from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.schema import EventColumns, ParseOptions, QueryColumns, Schema
from tinymesh.fold.index.columns import Events, Names, Queries, extend_vocabulary
from tinymesh.fold.records import to_tuple
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.tasks.io.cells import NULL_TOKENS
from tinymesh.tasks.io.duplicates import mark_duplicate_events
from tinymesh.tasks.io.id_matching import match_reference_ids
from tinymesh.tasks.io.labels import LabelColumn
from tinymesh.tasks.io.loading import load_table
from tinymesh.tasks.io.missing import RequiredField, count_nonzero_masks, select_complete_rows
from tinymesh.tasks.io.options import validate_numeric_column_count, validate_parse_options
from tinymesh.tasks.io.parsing import DEFAULT_NODE, parse_id_tuples, parse_ids, parse_matrix, parse_nodes
from tinymesh.tasks.io.table import Table
from tinymesh.tasks.io.ticks import scale_ticks, to_local_seconds, validate_time_unit
from tinymesh.tasks.io.time_columns import TickColumn, parse_time_column

LOG_TYPE_ERROR = "the events must come from `read_events`"
CODE_COLUMNS = frozendict(nodes="node", actors="actor", categories="category", episodes="episode")
"""The column of `Events` that holds the codes of each field of `Names`."""


@frozen(eq=False, repr=False)
class Log:
    """Events that were read from a table.

    Attributes:
        events: The events, in the fold's order.
        schema: The columns and parse options, with which a model reads new tables.
        sources: The SHA-256 checksum of each source.
        masks: The counts of rows that were dropped or merged, and of missing cells.
        row_indices: The zero-based row of each event in its table.
        last_poll_times: For vehicle positions, the last feed time of each state, from which a stream continues.
    """

    events: Events
    schema: Schema
    sources: Mapping[str, Json] = field(factory=dict)
    masks: Mapping[str, int] = field(factory=dict)
    row_indices: Int64Array | None = None
    last_poll_times: Mapping[str, int] = field(factory=dict)

    def __len__(self) -> int:
        return len(self.events)

    def __repr__(self) -> str:
        names = self.events.names
        fields = [f"events={len(self)}", f"nodes={len(names.nodes)}", f"actors={len(names.actors)}"]
        if len(self):
            fields.append(
                f"{self._format_ticks(self.events.time.min())} to {self._format_ticks(self.events.time.max())}"
            )
        if self.masks:
            fields.append(f"masks={dict(self.masks)}")
        return f"Log({', '.join(fields)})"

    def _format_ticks(self, ticks: np.int64) -> str:
        """Format `ticks` as a UTC timestamp, or as seconds if the times are a counter."""
        seconds = int(ticks) // self.schema.ticks_per_second
        return self.schema.format_time(seconds) if self.schema.has_timestamps else f"{seconds} s"

    def select_events(self, keep_mask: BoolArray) -> Log:
        """Return a log of the events in `keep_mask`, which is this log if that is all of them."""
        if keep_mask.all():
            return self
        row_indices = None if self.row_indices is None else self.row_indices[keep_mask]
        return evolve(self, events=self.events[keep_mask], row_indices=row_indices)

    def to_tick_rate(self, ticks_per_second: int) -> Log:
        """Return the same events with at least `ticks_per_second`."""
        factor = ticks_per_second // self.schema.ticks_per_second
        if factor <= 1:
            return self
        events = evolve(
            self.events, time=scale_ticks(self.events.time, factor), delay=scale_ticks(self.events.delay, factor)
        )
        return evolve(self, events=events, schema=evolve(self.schema, ticks_per_second=ticks_per_second))


def read_log(source: object, columns: EventColumns, options: ParseOptions, *, use_column_timezone: bool = False) -> Log:
    """Read the events in `columns` of `source`. With `use_column_timezone`, a column's zone overrides `options`."""
    validate_parse_options(options)
    validate_numeric_column_count(columns.values)
    time_names = to_column_names(columns.time)
    node_names = to_column_names(columns.node)
    known_at_names = to_column_names(columns.known_at)
    if not time_names:
        raise InputError("time must name at least one column")
    if shared_names := set(time_names) & set(node_names):
        raise InputError(f"column {min(shared_names)!r} cannot be both the time and the node")
    names = *time_names, *node_names, *known_at_names, columns.actor, columns.episode, *columns.categories
    table = load_table(source, [*names, *columns.values], encoding=options.encoding)
    if use_column_timezone:
        options = evolve(options, timezone=table.get_timezone([*time_names, *known_at_names]) or options.timezone)
    log, keep_mask, repeated_count = parse_event_table(table, columns, options)
    del table  # The text is larger than the events, and sorting needs the memory.

    events, row_indices = sort_events(log.events[mask_to_indexer(keep_mask)], np.flatnonzero(keep_mask))
    masks = dict(log.masks)
    if not keep_mask.all():
        events = drop_unused_names(events)
    if options.merge_duplicates and (duplicate_mask := mark_duplicate_events(events)).any():
        events = events[~duplicate_mask]
        row_indices = row_indices[~duplicate_mask]
        masks |= count_nonzero_masks(repeated_rows=duplicate_mask)
    masks |= count_nonzero_masks(missing_values=np.isnan(events.values), times_in_repeated_hour=repeated_count)
    return evolve(log, events=events, masks=masks, row_indices=row_indices)


def parse_event_table(table: Table, columns: EventColumns, options: ParseOptions) -> tuple[Log, BoolArray, int]:
    """Return an unsorted log of every row, the mask of complete rows, and the count of times in a repeated hour."""
    time_names = to_column_names(columns.time)
    node_names = to_column_names(columns.node)
    known_at_names = to_column_names(columns.known_at)
    zeros = create_constant_column(len(table), np.int64(0))
    nodes, node = parse_nodes(table, node_names)
    time, known_at = parse_time_pair(table, time_names, known_at_names, options, node, "is before the event's own time")
    actors: tuple[str, ...] = ()
    actor = create_constant_column(len(table), np.int64(NULL_INDEX))
    if columns.actor is not None:
        actors, actor = parse_actors(table, columns.actor, options)
    episodes, episode = ((None,), zeros) if columns.episode is None else parse_ids(table, columns.episode)
    categories, category = parse_id_tuples(table, columns.categories)
    values, decimal_mark = parse_matrix(table, columns.values, options)
    required_fields = [
        RequiredField("time", time_names, time.missing_mask),
        RequiredField("time", known_at_names, known_at.missing_mask),
        RequiredField("node", node_names, node == NULL_INDEX),
        RequiredField("episode", to_column_names(columns.episode), episode == NULL_INDEX),
    ]
    keep_mask, masks = select_complete_rows(table, required_fields, "rows")
    events = Events(
        time=known_at.ticks,
        node=node,
        values=values,
        actor=actor,
        category=category,
        episode=episode,
        delay=known_at.ticks - time.ticks if known_at_names else zeros,
        masked=create_constant_column(len(table), np.False_),
        names=Names(nodes, actors, categories, episodes),
    )
    options = evolve(known_at.options, detected_decimal=options.detected_decimal or decimal_mark)
    schema = Schema("table", time.ticks_per_second, options, columns)
    return Log(events, schema, {"events": table.sha256}, masks), keep_mask, time.repeated_count


def read_queries(
    log: Log,
    source: object,
    columns: QueryColumns,
    labels: LabelColumn | None = None,
    *,
    known_nodes: Sequence[object] = (),
    requires_node: bool = True,
) -> tuple[Log, LabeledQueries]:
    """Read the queries in `columns` of `source`, with their `labels` if given.

    The returned log has the queries' tick rate if that is finer, and also their ids, masks and checksum.
    """
    require_type(log, Log, LOG_TYPE_ERROR)
    options = log.schema.parse_options
    columns = evolve(columns, cutoff=to_column_spec(columns.cutoff), node=to_column_spec(columns.node))
    label_name = None if labels is None else labels.column
    validate_query_columns(log, columns, label_name, requires_node)
    cutoff_names = to_column_names(columns.cutoff)
    node_names = to_column_names(columns.node)
    label_time_names = () if labels is None else to_column_names(labels.time)
    column_names = *cutoff_names, *node_names, *label_time_names, columns.actor, columns.episode, label_name
    censored_name = None if labels is None else labels.censored
    table = load_table(source, [*column_names, censored_name, *columns.known], encoding=options.encoding)

    names, node, actor, episode = parse_query_ids(table, columns, log, known_nodes)
    problem = "is before the query's cutoff, so the label is no forecast"
    cutoff, label_time = parse_time_pair(table, cutoff_names, label_time_names, options, node, problem)
    covariates, decimal_mark = parse_matrix(table, columns.known, options)
    values, classes = (np.full(len(table), np.nan), ()) if labels is None else labels.parse_labels(table, options)
    required_fields = [
        RequiredField("time", cutoff_names, cutoff.missing_mask),
        # A pending outcome has neither a label nor a label time.
        RequiredField("time", label_time_names, label_time.missing_mask & ~np.isnan(values)),
        RequiredField("node", node_names, node == NULL_INDEX),
        RequiredField("episode", to_column_names(columns.episode), episode == NULL_INDEX),
    ]
    keep_mask, masks = select_complete_rows(table, required_fields, "queries")
    masks |= count_nonzero_masks(
        missing_known_inputs=np.isnan(covariates[keep_mask]),
        missing_labels=0 if labels is None else np.isnan(values[keep_mask]),
        cutoffs_in_repeated_hour=cutoff.repeated_count,
    )

    log = log.to_tick_rate(cutoff.ticks_per_second)
    factor = log.schema.ticks_per_second // cutoff.ticks_per_second
    cutoff_ticks = scale_ticks(cutoff.ticks[keep_mask], factor)
    label_ticks = scale_ticks(np.where(label_time.missing_mask, cutoff.ticks, label_time.ticks)[keep_mask], factor)
    validate_time_unit(int(cutoff_ticks.max()), int(log.events.time.max()), log.schema)
    options = evolve(label_time.options, detected_decimal=options.detected_decimal or decimal_mark)
    schema = evolve(log.schema, queries=columns, parse_options=options)
    sources = {**log.sources, "queries": table.sha256}
    log = Log(evolve(log.events, names=names), schema, sources, {**log.masks, **masks}, log.row_indices)
    queries = Queries.from_columns(
        cutoff_ticks,
        node[keep_mask],
        episode=take_rows(episode, keep_mask),
        actor=take_rows(actor, keep_mask),
        local=to_local_seconds(cutoff_ticks, schema),
        known=covariates[keep_mask],
    )
    labeled = LabeledQueries(queries, values[keep_mask], label_ticks, {}, np.flatnonzero(keep_mask), classes)
    return log, labeled if labels is None else labeled.censor_rows(labels.parse_censored(table, values)[keep_mask])


def validate_query_columns(log: Log, columns: QueryColumns, label_name: str | None, requires_node: bool) -> None:
    """Raise `InputError` if the query `columns` are incomplete, or are inconsistent with `log` or the label."""
    validate_parse_options(log.schema.parse_options)
    validate_numeric_column_count(columns.known)
    names = log.events.names
    if not columns.cutoff:
        raise InputError("cutoff must name at least one column")
    if (columns.episode is None) != (names.episodes == (None,)):
        raise InputError("episode must name a column for both the events and the queries, or for neither")
    if requires_node and not columns.node and tuple(names.nodes) != (DEFAULT_NODE,):
        raise InputError("these events have nodes, so node must name the queries' node column too")
    if label_name is not None and label_name in (*columns.known, *to_column_names(columns.cutoff)):
        raise InputError(f"the label {label_name!r} cannot also be an input that is known in advance")


def parse_query_ids(
    table: Table, columns: QueryColumns, log: Log, known_nodes: Sequence[object]
) -> tuple[Names, Int64Array, Int64Array, Int64Array]:
    """Return the names of `log` extended by the queries' ids, and each query's node, actor and episode code."""
    names = log.events.names
    nodes, node = merge_ids(names.nodes, *parse_nodes(table, to_column_names(columns.node)), known_nodes)
    names = evolve(names, nodes=nodes)
    actor = create_constant_column(len(table), np.int64(NULL_INDEX))
    if columns.actor is not None:
        actors, actor = merge_ids(names.actors, *parse_actors(table, columns.actor, log.schema.parse_options))
        names = evolve(names, actors=actors)
    episode = create_constant_column(len(table), np.int64(0))
    if columns.episode is not None:
        episodes, episode = merge_ids(names.episodes, *parse_ids(table, columns.episode))
        names = evolve(names, episodes=episodes)
    return names, node, actor, episode


def merge_ids(
    vocabulary: Sequence[object], ids: Sequence[str], codes: Int64Array, known_ids: Sequence[object] = ()
) -> tuple[tuple[str, ...], Int64Array]:
    """Return `vocabulary` extended by a table's `ids`, and its `codes` translated. `known_ids` are spellings too."""
    matches = match_reference_ids(ids, [*vocabulary, *map(str, known_ids)])
    # A numeric id keeps its type, since edges and a timetable are matched against the result.
    spellings = (name if isinstance(name, str) else str(name) for name in vocabulary)
    merged, new_codes = extend_vocabulary(spellings, matches)
    return merged, append_sentinel_row(new_codes, NULL_INDEX)[codes]


def parse_time_pair(
    table: Table,
    names: Sequence[str],
    later_names: Sequence[str],
    options: ParseOptions,
    node: Int64Array,
    problem: str,
) -> tuple[TickColumn, TickColumn]:
    """Parse two times at a common tick rate, reporting `problem` if the second is earlier. It defaults to the first."""
    first = parse_time_column(table, names, options, node)
    if not later_names:
        return first, first
    second = parse_time_column(table, later_names, first.options, node)
    ticks_per_second = max(first.ticks_per_second, second.ticks_per_second)
    first = first.to_tick_rate(ticks_per_second)
    second = second.to_tick_rate(ticks_per_second)
    table.reject_rows(later_names, (second.ticks < first.ticks) & ~first.missing_mask & ~second.missing_mask, problem)
    return first, second


def parse_actors(table: Table, name: str, options: ParseOptions) -> tuple[tuple[str, ...], Int64Array]:
    """Return `parse_ids` of an actor column, in which `NULL_TOKENS` are missing if `options.parse_null_actors`."""
    return parse_ids(table, name, NULL_TOKENS if options.parse_null_actors else frozenset())


def align_timetable_ids(timetable: Log, event_names: Names) -> Log:
    """Return `timetable` with its nodes and actors spelled as in `event_names`."""
    require_type(timetable, Log, "a timetable must come from `read_gtfs` or `read_events`")
    if timetable.events.delay.any():
        raise InputError("a timetable is known in advance, so it has no known_at")
    names = timetable.events.names
    nodes = match_reference_ids(names.nodes, event_names.nodes)
    actors = match_reference_ids(names.actors, event_names.actors)
    return evolve(timetable, events=evolve(timetable.events, names=evolve(names, nodes=nodes, actors=actors)))


def sort_events(events: Events, row_indices: Int64Array) -> tuple[Events, Int64Array]:
    """Return `events` in the fold's order, and `row_indices` in the same order."""
    events, order = events.sort_with_order()
    return events, row_indices[order]


def drop_unused_names(events: Events) -> Events:
    """Return `events` without the node, actor, category and episode names that no event refers to."""
    names = {}
    columns = {}
    for field_name, column_name in CODE_COLUMNS.items():
        vocabulary = getattr(events.names, field_name)
        if len(vocabulary) > 1:
            codes = getattr(events, column_name)
            is_used = np.bincount(codes + 1, minlength=len(vocabulary) + 1)[1:] > 0
            names[field_name] = tuple(vocabulary[index] for index in np.flatnonzero(is_used))
            columns[column_name] = append_sentinel_row(np.cumsum(is_used) - 1, NULL_INDEX)[codes]
    return evolve(events, names=evolve(events.names, **names), **columns)


def to_column_names(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    """Return zero, one or several column names as a tuple."""
    names = to_tuple(columns)
    for name in names:
        require_type(name, str, "a column name must be a string")
    return names


def to_column_spec(columns: str | Sequence[str] | None) -> str | tuple[str, ...]:
    """Return `columns` as a schema stores them: a single name as a string, and otherwise a tuple."""
    names = to_column_names(columns)
    return names[0] if len(names) == 1 else names
