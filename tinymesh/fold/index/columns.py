"""Events and queries in columnar form, for the vectorized passes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from attrs import asdict, astuple, evolve, field, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    IntArray,
    Mapper,
    append_sentinel_row,
    argsort_stable,
    concatenate_columns,
    create_chunk_slices,
    create_constant_column,
    is_constant_column,
    map_serially,
    mark_duplicates,
    mark_run_starts,
    take_rows,
)
from tinymesh.fold.records import Event, Id, Query

type Rows = IntArray | BoolArray | slice
type Clock = Callable[[Int64Array], Int64Array]
"""A function from ticks to local wall-clock seconds."""


@frozen
class Names:
    """The vocabulary that the integer codes of `Events` and `Queries` index.

    Attributes:
        nodes: The node ids.
        actors: The actor ids.
        categories: The distinct tuples of categorical attributes.
        episodes: The episode ids, in order.
    """

    nodes: Sequence[Id] = ()
    actors: tuple[Id, ...] = ()
    categories: tuple[tuple[str, ...], ...] = ((),)
    episodes: tuple[Id | None, ...] = (None,)


@frozen(eq=False)
class Events:
    """A table of events in the fold's order: by episode, ingestion time and content.

    Attributes:
        time: The ingestion time in ticks, shaped `[events]` like the other columns.
        node: The node codes.
        values: The measurements, shaped `[events, width]`.
        actor: The actor codes, with -1 for an event that has no actor.
        category: The category codes.
        episode: The episode codes.
        delay: The ticks from an event's occurrence to its ingestion.
        masked: Whether an event's measurement is invalid.
        names: The vocabulary that the codes index.
    """

    time: Int64Array
    node: Int64Array
    values: FloatArray
    actor: Int64Array
    category: Int64Array
    episode: Int64Array
    delay: Int64Array
    masked: BoolArray
    names: Names = field(repr=False)

    @classmethod
    def from_columns(
        cls,
        names: Names,
        time: Int64Array,
        node: Int64Array,
        *,
        values: FloatArray | None = None,
        actor: Int64Array | None = None,
        category: Int64Array | None = None,
        episode: Int64Array | None = None,
        delay: Int64Array | None = None,
        masked: BoolArray | None = None,
    ) -> Events:
        """Build sorted events from columns in any row order. An omitted column gets a constant default."""
        row_count = len(time)
        zeros = create_constant_column(row_count, np.int64(0))
        return cls(
            time=time,
            node=node,
            values=np.zeros((row_count, 0)) if values is None else values,
            actor=create_constant_column(row_count, np.int64(NULL_INDEX)) if actor is None else actor,
            category=zeros if category is None else category,
            episode=zeros if episode is None else episode,
            delay=zeros if delay is None else delay,
            masked=create_constant_column(row_count, np.False_) if masked is None else masked,
            names=names,
        ).sort_rows()

    def __len__(self) -> int:
        return len(self.time)

    def __iter__(self) -> Iterator[Event]:
        return self.records()

    def __getitem__(self, rows: Rows) -> Events:
        return evolve(self, **take_columns(self, rows))

    @property
    def event_time(self) -> Int64Array:
        """The time at which each event occurred, in ticks."""
        return self.time - self.delay

    def sort_rows(self) -> Events:
        """Return the events in the fold's order, which compares names and not codes."""
        return self.sort_with_order()[0]

    def sort_with_order(self, mapper: Mapper = map_serially) -> tuple[Events, Int64Array]:
        """Return `sort_rows()` and the stable permutation that produces it. `mapper` parallelizes over columns."""
        node_ranks = rank_names(self.names.nodes)
        order = argsort_stable(compute_sort_key(self.episode, self.time, remap_codes(node_ranks, self.node)))
        events = evolve(self, **take_columns(self, order, mapper))
        key_columns = events.episode, events.time, events.node
        tied_rows = np.flatnonzero(mark_duplicates(*key_columns))
        if len(tied_rows):
            tie_index = np.cumsum(mark_run_starts(*(column[tied_rows] for column in key_columns)))
            order[tied_rows] = self._sort_by_content(order[tied_rows], tie_index)
            for name, tied_values in take_columns(self, order[tied_rows]).items():
                if not is_constant_column(column := getattr(events, name)):
                    column[tied_rows] = tied_values
        return events, order

    def _sort_by_content(self, rows: Int64Array, tie_index: IntArray) -> Int64Array:
        """Sort `rows` by `tie_index`, and then in the order of `step.get_content_key`."""
        sort_columns = (
            tie_index,
            append_sentinel_row(rank_names(self.names.actors), NULL_INDEX)[self.actor[rows]],
            rank_names(self.names.categories)[self.category[rows]],
            -self.delay[rows],
            *self.values[rows].T,
            self.masked[rows],
        )
        return rows[np.lexsort(sort_columns[::-1])]

    def records(self) -> Iterator[Event]:
        """Convert the rows to records.

        Yields:
            An `Event` for each row, with ids in place of codes.
        """
        names = self.names
        columns = self.time, self.node, self.values, self.actor, self.category, self.episode, self.delay, self.masked
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for time, node, values, actor, category, episode, delay, masked in rows:
            yield Event(
                time - delay,
                names.nodes[node],
                values[0] if len(values) == 1 else tuple(values),
                None if actor == NULL_INDEX else names.actors[actor],
                names.categories[category],
                names.episodes[episode],
                time if delay else None,
                masked,
            )


@frozen(eq=False)
class Queries:
    """A table of queries, in any order, with the inputs that are known in advance.

    Attributes:
        cutoff: The cutoff in ticks, shaped `[queries]` like the other columns.
        node: The node codes.
        episode: The episode codes.
        actor: The actor codes, with -1 for a query that names no actor.
        local: The cutoff in local wall-clock seconds.
        known: The known covariates, shaped `[queries, covariates]`.
        plan: The timetable's forecast and the scheduled wait, or NaN, shaped `[queries, 2]`.
        unusual: Whether to treat the query's day as a day type that is absent from training.
        ahead: The forecast horizon in steps, from 1, for a multi-step series; otherwise 0.
    """

    cutoff: Int64Array
    node: Int64Array
    episode: Int64Array
    actor: Int64Array
    local: Int64Array
    known: FloatArray
    plan: FloatArray
    unusual: BoolArray
    ahead: Int64Array

    @classmethod
    def from_columns(
        cls,
        cutoff: Int64Array,
        node: Int64Array,
        *,
        episode: Int64Array | None = None,
        actor: Int64Array | None = None,
        local: Int64Array | None = None,
        known: FloatArray | None = None,
        plan: FloatArray | None = None,
        ahead: Int64Array | None = None,
    ) -> Queries:
        """Build queries from columns. `local` defaults to `cutoff`, and any other omitted column to a constant."""
        row_count = len(cutoff)
        return cls(
            cutoff=cutoff,
            node=node,
            episode=create_constant_column(row_count, np.int64(0)) if episode is None else episode,
            actor=create_constant_column(row_count, np.int64(NULL_INDEX)) if actor is None else actor,
            local=cutoff if local is None else local,
            known=np.zeros((row_count, 0)) if known is None else known,
            plan=np.broadcast_to(np.nan, (row_count, 2)) if plan is None else plan,
            unusual=create_constant_column(row_count, np.False_),
            ahead=create_constant_column(row_count, np.int64(0)) if ahead is None else ahead,
        )

    @classmethod
    def from_events(cls, events: Events, rows: IntArray, clock: Clock) -> Queries:
        """Build a query at the node of each of `events[rows]`, one tick after its ingestion."""
        cutoff = events.time[rows] + 1
        return cls.from_columns(cutoff, events.node[rows], episode=take_rows(events.episode, rows), local=clock(cutoff))

    def __len__(self) -> int:
        return len(self.cutoff)

    def __getitem__(self, rows: Rows) -> Queries:
        return evolve(self, **take_columns(self, rows))

    def iterate_chunks(self, chunk_size: int) -> Iterator[Queries]:
        """Return consecutive chunks of at most `chunk_size` queries. An empty table gives one empty chunk."""
        return (self[rows] for rows in create_chunk_slices(len(self), chunk_size) or [slice(0)])

    def round_cutoffs(self, time_resolution: int, ticks_per_second: int) -> Queries:
        """Return a copy with each cutoff rounded up to a multiple of `time_resolution` ticks."""
        if time_resolution == 1:
            return self
        cutoff = -(-self.cutoff // time_resolution) * time_resolution
        added_seconds = cutoff // ticks_per_second - self.cutoff // ticks_per_second
        return evolve(self, cutoff=cutoff, local=self.local + added_seconds)

    def records(self, names: Names) -> Iterator[Query]:
        """Convert the rows to records.

        Args:
            names: The vocabulary that the codes index.

        Yields:
            A `Query` for each row, with ids in place of codes.
        """
        columns = self.cutoff, self.node, self.episode, self.actor
        for cutoff, node, episode, actor in zip(*(column.tolist() for column in columns), strict=True):
            actor_id = None if actor == NULL_INDEX else names.actors[actor]
            yield Query(cutoff, names.nodes[node], names.episodes[episode], actor_id)


def concatenate_rows[T: (Events, Queries)](first: T, second: T) -> T:
    """Return the rows of `first` followed by those of `second`, without sorting."""
    if not len(second):
        return first
    second_columns = get_columns(second)
    columns: dict[str, Any] = {
        name: concatenate_columns(column, second_columns[name]) for name, column in get_columns(first).items()
    }
    return evolve(first, **columns)


def get_columns(table: Events | Queries) -> dict[str, Any]:
    """Return the array fields of `table` by name."""
    return {name: value for name, value in asdict(table, recurse=False).items() if isinstance(value, np.ndarray)}


def take_columns(table: Events | Queries, rows: Rows, mapper: Mapper = map_serially) -> dict[str, Any]:
    """Return `rows` of each column of `table`, by name. Columns that alias one array still do in the result."""
    columns = get_columns(table)
    unique_columns = {id(column): column for column in columns.values()}
    selections = mapper(lambda column: take_rows(column, rows), unique_columns.values())
    selections_by_id = dict(zip(unique_columns, selections, strict=True))
    return {name: selections_by_id[id(column)] for name, column in columns.items()}


def rank_names[T: Id | tuple[str, ...]](names: Sequence[T]) -> Int64Array:
    """Return the index of each of `names` in sorted order."""
    ranks = np.arange(len(names))
    if isinstance(names, range):
        return ranks
    ranks[sorted(range(len(names)), key=names.__getitem__)] = ranks.copy()
    return ranks


def compute_sort_key(*columns: Int64Array) -> Int64Array:
    """Return one non-negative integer for each row, whose order is the lexicographic order of `columns`."""
    key = np.zeros(len(columns[0]), np.int64)
    if not len(key):
        return key
    key_range = 1
    for column in columns:
        if is_constant_column(column):
            continue
        minimum = int(column.min())
        column_range = int(column.max()) - minimum + 1
        if column_range * key_range >= 2**63:
            # Dense ranks preserve the order and avoid overflow.
            unique_keys, key = np.unique(key, return_inverse=True)
            unique_values, column = np.unique(column, return_inverse=True)
            key_range = len(unique_keys)
            column_range = len(unique_values)
            minimum = 0
        if column_range > 1:
            if key_range > 1:
                key *= column_range
            key -= minimum
            key += column
            key_range *= column_range
    return key


def extend_vocabulary[T: Id | tuple[str, ...]](
    vocabulary: Iterable[T], names: Sequence[T]
) -> tuple[tuple[T, ...], Int64Array]:
    """Return `vocabulary` followed by the `names` that it lacks, and the resulting code of each of `names`.

    >>> extend_vocabulary(["c"], ["a", "c"])
    (('c', 'a'), array([1, 0]))
    """
    codes = {name: code for code, name in enumerate(dict.fromkeys([*vocabulary, *names]))}
    return tuple(codes), np.array([codes[name] for name in names], np.int64)


def recode_events(events: Events, vocabulary: Names) -> tuple[Events, Int64Array]:
    """Return `events` with node and category codes that extend `vocabulary`, and the map from old node codes."""
    nodes, node_map = extend_vocabulary(vocabulary.nodes, events.names.nodes)
    categories, category_map = extend_vocabulary(vocabulary.categories, events.names.categories)
    recoded_events = evolve(
        events,
        node=remap_codes(node_map, events.node),
        category=remap_codes(category_map, events.category),
        names=evolve(events.names, nodes=nodes, categories=categories),
    )
    return recoded_events, node_map


def remap_codes(code_map: Int64Array, codes: Int64Array) -> Int64Array:
    """Return `code_map[codes]`, without a copy if `code_map` is the identity."""
    return codes if (code_map == np.arange(len(code_map))).all() else code_map[codes]


class ColumnarRecord:
    """A mixin for an attrs class whose fields are all arrays with one row for each query."""

    __slots__ = ()

    @classmethod
    def concatenate_rows(cls, records: Sequence[Self]) -> Self:
        """Concatenate `records` field by field."""
        return cls(*map(np.concatenate, zip(*map(ColumnarRecord._get_columns, records), strict=True)))

    def __getitem__(self, rows: IntArray | BoolArray | slice) -> Self:
        return type(self)(*(column[rows] for column in self._get_columns()))

    def _get_columns(self: Any) -> tuple[Any, ...]:
        return astuple(self, recurse=False)


@frozen(eq=False)
class LastObservation(ColumnarRecord):
    """The location and `age` in seconds of each query's actor; `NULL_INDEX` and NaN if it is not in memory.

    Up to that observation, the actor's run had `event_count` events over `elapsed` seconds.
    """

    node: Int64Array
    category: Int64Array
    age: FloatArray
    event_count: Int64Array
    elapsed: FloatArray
