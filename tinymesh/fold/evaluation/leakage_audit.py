"""The leakage audit: perturb the events after a cutoff, and check that the features of earlier queries are equal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from tinymesh.fold.common.array_ops import BoolArray, Int64Array, mark_run_starts
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.evaluation.frames import RecordTable, Table, require_column, wrap_table
from tinymesh.fold.records import Event, to_tuple

type Featurizer = Callable[[Any, Any], object]
type Perturbation = Callable[[Int64Array], Table]
"""A function from the event rows to perturb to the perturbed events."""


@frozen
class Leak:
    """The earliest query whose features changed under a perturbation.

    Attributes:
        alteration: The name of the perturbation.
        query: The row of the query.
        cutoff: The query's cutoff.
        event: The row of the event that causes the change, or None if later queries cause it.
        event_time: The time of that event, or None.
        before: The query's original features.
        after: The query's features under the perturbation.
    """

    alteration: str
    query: int
    cutoff: object
    event: int | None
    event_time: object
    before: tuple[object, ...]
    after: tuple[object, ...]

    def __str__(self) -> str:
        cause = "" if self.event is None else f"; the cause is the event in row {self.event}, at {self.event_time}"
        return (
            f"Leak: query {self.query} (cutoff {self.cutoff}) changes from {list(self.before)} to "
            f"{list(self.after)} on {self.alteration}{cause}."
        )


@frozen
class Audit:
    """The result of `audit`. Its truth value is `passed`.

    Attributes:
        leak: The first leak that was detected, or None.
        comparisons: The number of times that a query's features were compared.
        met_an_event: Whether any cutoff equals an event's time, which is required to distinguish `<=` from `<`.
    """

    leak: Leak | None
    comparisons: int
    met_an_event: bool = True

    @property
    def passed(self) -> bool:
        """Whether no leak was detected."""
        return self.leak is None

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        if self.leak is not None:
            return str(self.leak)
        summary = f"No leak found in {self.comparisons:,} comparisons."
        if self.met_an_event:
            return summary
        return f"{summary} No cutoff equals an event's time, so `<=` in place of `<` would not be detected."


def audit(
    features: Featurizer,
    events: Any,
    queries: Any,
    *,
    time: str = "time",
    cutoff: str = "cutoff",
    node: str = "node",
    known_at: str | None = None,
    values: str | Sequence[str] | None = None,
    cuts: int = 12,
    seed: int = 0,
) -> Audit:
    """Check that a feature function uses only the events before each query's cutoff.

    At sampled cutoffs, the audit deletes, changes and delays the events from that time on, and drops the later
    queries. It also reorders tied events. A pass is evidence and not proof.

    Args:
        features: A deterministic function `features(events, queries)` that returns one row for each query.
        events: A pandas or Polars data frame, a dict of arrays, or a list of records.
        queries: A table of any of those types.
        time: The name of the events' time column.
        cutoff: The name of the queries' cutoff column.
        node: The name of the node column of both tables, if they have one.
        known_at: The name of the column of times at which events became available, if any.
        values: The names of the columns to change. By default, the float columns and an integer "value" column.
        cuts: The number of evenly spaced cutoffs to test. As many that equal an event's time are also tested.
        seed: The seed for shuffling tied events.

    Returns:
        The result, with the first leak that was detected.

    Raises:
        InputError: If a table is empty or lacks a column, the times are not comparable, or `features` is
            nondeterministic or returns the wrong shape.
    """
    query_table = wrap_table(queries)
    cutoffs = require_column(query_table, cutoff)
    event_table = wrap_table(events)
    time_columns, times = read_ingestion_times(event_table, time, known_at)
    if not (len(times) and len(cutoffs) and cuts > 0):
        raise InputError(
            f"the audit needs at least one event, one query and one cut, got {len(times)}, {len(cutoffs)} and {cuts}"
        )
    dtype_kinds = {times.dtype.kind, cutoffs.dtype.kind}
    if not (dtype_kinds <= set("iuf") or dtype_kinds == {"M"}):
        raise InputError(
            f"{time_columns[-1]!r} and {cutoff!r} must both be numbers or both be timestamps, "
            f"got {times.dtype} and {cutoffs.dtype}"
        )
    if values is None:
        values = [name for name in list_value_columns(event_table) if name not in (*time_columns, cutoff, node)]
    test = PerturbationTest(features, event_table, query_table, times, cutoffs)
    is_coincident = mark_coincident_queries(event_table, query_table, node, times, cutoffs)
    perturbations = create_future_perturbations(event_table, times, time_columns, to_tuple(values))
    for cut in sample_cuts(cutoffs, is_coincident, cuts):
        if leak := test.find_leak_at(cut, perturbations):
            return Audit(leak, test.comparison_count)
    order = np.argsort(times, kind="stable")
    for name, perturbation in create_tie_perturbations(event_table, times[order], seed):
        if leak := test.find_event_leak(name, perturbation, order, np.ones(len(cutoffs), bool)):
            return Audit(leak, test.comparison_count)
    return Audit(None, test.comparison_count, bool(is_coincident.any()))


class PerturbationTest:
    """Compares the output of `featurizer` on perturbed tables with its output on the original ones."""

    def __init__(
        self, featurizer: Featurizer, events: Table, queries: Table, times: NDArray[Any], cutoffs: NDArray[Any]
    ) -> None:
        self._featurizer = featurizer
        self._events = events
        self._queries = queries
        self._times = times
        self._cutoffs = cutoffs
        self._expected = self._compute_features(events)
        self.comparison_count = 0
        if mark_changed_rows(self._expected, self._compute_features(events)).any():
            raise InputError("features must be deterministic, but gave two results for the same input: fix its seed")

    def find_leak_at(self, cut: Any, perturbations: Mapping[str, Perturbation]) -> Leak | None:
        """Delete and perturb the events from `cut` on, then drop the later queries, and return the first leak."""
        is_past = self._cutoffs <= cut
        future_rows = np.flatnonzero(self._times >= cut)
        future_times = self._times[future_rows]
        order = np.argsort(future_times, kind="stable")
        future_rows = future_rows[order]
        if len(future_rows) < len(self._times):
            perturbations = {"deleting later events": self._delete_events, **perturbations}
        if len(future_rows):
            for name, perturbation in perturbations.items():
                if leak := self.find_event_leak(name, perturbation, future_rows, is_past):
                    return leak
        return self._find_query_leak(is_past)

    def find_event_leak(
        self, name: str, perturbation: Perturbation, rows: Int64Array, query_mask: BoolArray
    ) -> Leak | None:
        """Perturb the events `rows`. If a query in `query_mask` changes, bisect for the shortest prefix that does."""
        self.comparison_count += int(query_mask.sum())
        actual = self._compute_features(perturbation(rows))
        query = self._find_earliest_query(mark_changed_rows(self._expected, actual) & query_mask)
        if query is None:
            return None
        passing_length = 0
        failing_length = len(rows)
        while failing_length - passing_length > 1:
            length = (passing_length + failing_length) // 2
            prefix_features = self._compute_features(perturbation(rows[:length]))
            if mark_changed_rows(self._expected, prefix_features)[query]:
                failing_length = length
                actual = prefix_features
            else:
                passing_length = length
        return self._create_leak(name, query, int(rows[failing_length - 1]), actual)

    def _find_query_leak(self, is_past: BoolArray) -> Leak | None:
        """Drop the queries outside `is_past`, since later queries can reveal later events."""
        past_features = self._compute_features(self._events, np.flatnonzero(is_past))
        actual = self._expected.copy()
        if past_features.shape[1] != actual.shape[1]:
            raise InputError(
                "the columns of features must not depend on the queries, "
                f"but it returned {actual.shape[1]} and then {past_features.shape[1]} columns"
            )
        actual[is_past] = past_features
        query = self._find_earliest_query(mark_changed_rows(self._expected, actual))
        return None if query is None else self._create_leak("dropping later queries", query, None, actual)

    def _delete_events(self, rows: Int64Array) -> Table:
        return self._events.take_rows(np.setdiff1d(np.arange(len(self._times)), rows))

    def _create_leak(self, name: str, query: int, event: int | None, actual: NDArray[Any]) -> Leak:
        return Leak(
            alteration=name,
            query=query,
            cutoff=self._cutoffs[query],
            event=event,
            event_time=None if event is None else self._times[event],
            before=tuple(self._expected[query].tolist()),
            after=tuple(actual[query].tolist()),
        )

    def _find_earliest_query(self, query_mask: BoolArray) -> int | None:
        rows = np.flatnonzero(query_mask)
        return int(rows[np.argmin(self._cutoffs[rows])]) if len(rows) else None

    def _compute_features(self, events: Table, query_rows: Int64Array | None = None) -> NDArray[Any]:
        """Return the features of `query_rows`, by default all, shaped `[queries, columns]`."""
        if query_rows is None:
            query_rows = np.arange(len(self._cutoffs))
        # The featurizer receives copies, so that it cannot modify the tables of later runs.
        events = events.take_rows(np.arange(len(events.read_column(events.column_names[0]))))
        output = self._featurizer(events.native, self._queries.take_rows(query_rows).native)
        matrix = np.column_stack(list(output.values())) if isinstance(output, Mapping) else np.asarray(output)
        if matrix.shape[:1] != query_rows.shape:
            raise InputError(
                f"features must return a row for each of {len(query_rows)} queries, got shape {matrix.shape}"
            )
        return matrix.reshape(len(query_rows), -1)


def mark_changed_rows(expected: NDArray[Any], actual: NDArray[Any]) -> BoolArray:
    """Mark the rows of `actual` that differ from `expected` by more than rounding error. NaN equals NaN."""
    if expected.shape != actual.shape:
        return np.ones(len(expected), bool)
    if expected.dtype.kind == actual.dtype.kind == "f":
        is_equal = np.isclose(expected, actual, 64 * np.finfo(expected.dtype).eps, 1e-12, equal_nan=True)
    else:
        compare_elements = np.frompyfunc(lambda left, right: repr(left) == repr(right) or (left == right) is True, 2, 1)
        is_equal = compare_elements(expected, actual).astype(bool)
    is_changed: BoolArray = ~is_equal.all(1)
    return is_changed


def read_ingestion_times(events: Table, time: str, known_at: str | None) -> tuple[list[str], NDArray[Any]]:
    """Return the names of the time columns of `events`, and the time at which each event became available."""
    if isinstance(events, RecordTable) and "known_at" in events.column_names:
        return ["time", "known_at"], np.array([event.ingestion_time for event in events.native])
    time_columns = [time, known_at] if known_at else [time]
    require_column(events, time)
    return time_columns, require_column(events, time_columns[-1])


def list_value_columns(events: Table) -> list[str]:
    """Return the names of the float columns of `events`, and "value" if it is numeric."""
    if isinstance(events, RecordTable) and isinstance(events.native[0], Event):
        return ["value"]
    dtype_kinds = {name: events.read_column(name).dtype.kind for name in events.column_names}
    return [name for name, kind in dtype_kinds.items() if kind == "f" or (name == "value" and kind in "iu")]


def mark_coincident_queries(
    events: Table, queries: Table, node: str, times: NDArray[Any], cutoffs: NDArray[Any]
) -> BoolArray:
    """Mark the queries whose cutoff equals the time of an event at their `node`; if none does, of any event."""
    if node in events.column_names and node in queries.column_names:
        dtype = np.promote_types(times.dtype, cutoffs.dtype)
        event_keys = set(zip(events.read_column(node).tolist(), times.astype(dtype).tolist(), strict=True))
        query_keys = zip(queries.read_column(node).tolist(), cutoffs.astype(dtype).tolist(), strict=True)
        is_coincident = np.array([key in event_keys for key in query_keys])
        if is_coincident.any():
            return is_coincident
    return np.isin(cutoffs, times)


def sample_cuts(cutoffs: NDArray[Any], is_coincident: BoolArray, count: int) -> NDArray[Any]:
    """Return `count` evenly spaced `cutoffs`, and `count` more from those that `is_coincident` marks."""
    pools = [pool for pool in (np.unique(cutoffs), np.unique(cutoffs[is_coincident])) if len(pool)]
    samples = [pool[np.linspace(0, len(pool) - 1, count).astype(int)] for pool in pools]
    return np.unique(np.concatenate(samples))


def create_future_perturbations(
    events: Table, times: NDArray[Any], time_columns: Sequence[str], value_columns: Sequence[str]
) -> dict[str, Perturbation]:
    """Return, by name, the perturbations that change `value_columns` and that delay `time_columns`."""
    all_rows = np.arange(len(times))

    def shift_columns(names: Sequence[str], offsets: Any, rows: Int64Array) -> Table:
        table = events
        for name in names:
            table = table.add_offsets(name, np.isin(all_rows, rows) * offsets)
        return table

    for name in value_columns:
        require_column(events, name)
    perturbations: dict[str, Perturbation] = {}
    if value_columns:
        perturbations["changing later values"] = partial(shift_columns, value_columns, 1000 + all_rows % 7)
    unit = np.timedelta64(1, "D") if times.dtype.kind == "M" else 1
    delay = (int((times.max() - times.min()) // unit) + 1) * unit
    perturbations["delaying later events"] = partial(shift_columns, time_columns, delay)
    return perturbations


def create_tie_perturbations(
    events: Table, sorted_times: NDArray[Any], seed: int
) -> Iterator[tuple[str, Perturbation]]:
    """Yield the named perturbations that reorder tied `events`. Each takes a prefix of the rows in time order."""
    is_start = mark_run_starts(sorted_times)
    tie_index = np.cumsum(is_start)
    event_count = len(sorted_times)

    def reorder_ties(ranks: NDArray[Any], rows: Int64Array) -> Table:
        source_rows = np.arange(event_count)
        source_rows[rows] = rows[np.lexsort((ranks[: len(rows)], tie_index[: len(rows)]))]
        return events.take_rows(source_rows)

    if not is_start.all():
        yield "reversing tied events", partial(reorder_ties, -np.arange(event_count))
        yield "shuffling tied events", partial(reorder_ties, np.random.default_rng(seed).random(event_count))
