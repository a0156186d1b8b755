"""The tasks on a log of events, one function for each target."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from numbers import Integral, Real
from typing import Literal

import numpy as np

from tinymesh.fold.common.errors import InputError, require_type
from tinymesh.fold.config.schema import MAX_TICKS, QueryColumns
from tinymesh.fold.index.routes import MAX_HOPS
from tinymesh.fold.records import to_tuple
from tinymesh.fold.targets import LABEL_DEFINITIONS, ActorGap, ArrivalTime, Gap, LabelDefinition, NextNode, Value, Wait
from tinymesh.fold.task import Task
from tinymesh.tasks.builder.edges import Edges
from tinymesh.tasks.builder.log_tasks import LogTaskBuilder, get_user_labels, label_log, resolve_boundaries
from tinymesh.tasks.io.labels import LABEL_KINDS, LabelColumn, LabelKind
from tinymesh.tasks.io.log import LOG_TYPE_ERROR, Log, read_queries, to_column_spec
from tinymesh.tasks.io.ticks import TimeLike

MAX_AHEAD_COUNT = 16

type Seconds = float | timedelta


def next_gap(
    log: Log,
    *,
    of: Literal["node", "actor"] = "node",
    max_gap: Seconds | None = None,
    edges: Edges | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting, one tick after each event, the seconds from it to the next.

    Args:
        log: The events, from `read_events` or `read_positions`.
        of: Whether the next event is that of the same node or of the same actor.
        max_gap: Longer gaps give no label. By default there is no limit.
        edges: A `Relation`, or a list of `(source, target)` or `(source, target, weight)`. By default the actors'
            moves in training are counted. It must be None if `of` is "actor".
        timetable: Scheduled events, from `read_gtfs` or `read_events`.
        validation_from: The time at which validation starts. By default the time span splits at 18 : 5 : 5.
        test_from: The time at which the test starts. Pass both boundaries or neither.

    Returns:
        A task for `fit`, `study` and `backtest`.

    Raises:
        InputError: If an argument is invalid, or the training or validation split has no labels.

    >>> from tinymesh import read_events
    >>> log = read_events({"t": [0, 10, 30, 60, 80, 95, 100, 140]}, time="t")
    >>> next_gap(log, validation_from=70, test_from=99).target
    array([10., 20., 30., nan, 15., nan, 40.])
    """
    if of not in ("node", "actor"):
        raise InputError(f"of must be 'node' or 'actor', got {of!r}")
    title, definition_type = ("Next gap", Gap) if of == "node" else ("Actor's next gap", ActorGap)
    definition = definition_type(parse_seconds(max_gap, "max_gap"))
    return build_event_task(title, log, definition, edges, timetable, validation_from, test_from)


def next_value(
    log: Log,
    *,
    max_gap: Seconds | None = None,
    edges: Edges | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting, one tick after each event, the first value of its node's next event.

    Args:
        log: The events, with at least one value column.
        max_gap: An event that follows its node's last by more than this gives no label.
        edges: As for `next_gap`.
        timetable: As for `next_gap`.
        validation_from: As for `next_gap`.
        test_from: As for `next_gap`.

    Returns:
        A task for `fit`, `study` and `backtest`.

    Raises:
        InputError: If `log` has no value column, an argument is invalid, or a split has no labels.
    """
    require_type(log, Log, LOG_TYPE_ERROR)
    if log.schema.events is None or not log.schema.events.values:
        raise InputError("log has no value to forecast: name a value column when reading it")
    title = f"Next {log.schema.events.values[0]}"
    definition = Value(parse_seconds(max_gap, "max_gap"))
    return build_event_task(title, log, definition, edges, timetable, validation_from, test_from)


def next_wait(
    log: Log,
    every: Seconds = 600,
    *,
    max_gap: Seconds | None = None,
    edges: Edges | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting, at any cutoff, the seconds until a node's next event.

    Args:
        log: The events.
        every: A study queries each node at the multiples of this many seconds.
        max_gap: Cutoffs within a longer gap give no label.
        edges: As for `next_gap`.
        timetable: As for `next_gap`.
        validation_from: As for `next_gap`.
        test_from: As for `next_gap`.

    Returns:
        A task for `fit`, `study` and `backtest`.

    Raises:
        InputError: If `every` is not a whole number of ticks, another argument is invalid, or a split has no labels.

    >>> from tinymesh import read_events
    >>> log = read_events({"t": [0, 25, 38, 50, 75]}, time="t")
    >>> next_wait(log, every=10, validation_from=39, test_from=51).target
    array([15.,  5.,  8., 10.,  0., 15.,  5.])
    """
    require_type(log, Log, LOG_TYPE_ERROR)
    period_seconds = parse_seconds(every, "every")
    period_ticks = period_seconds * log.schema.ticks_per_second
    if not (1 <= period_ticks < MAX_TICKS and abs(period_ticks - round(period_ticks)) < 1e-6 * period_ticks):
        raise InputError(
            f"every must be a whole number of the log's ticks, {1 / log.schema.ticks_per_second:g} s, got {every}"
        )
    definition = Wait(parse_seconds(max_gap, "max_gap"), period_seconds)
    return build_event_task("Wait", log, definition, edges, timetable, validation_from, test_from)


def next_arrival(
    log: Log,
    ahead: int | Sequence[int] = (1, 4, 8),
    *,
    max_gap: Seconds | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting, at any cutoff, the seconds until a named actor reaches a named node.

    Args:
        log: The events, with an actor column.
        ahead: One tick after each event, a study queries the nodes that its actor reaches this many events later.
        max_gap: Longer travel times give no label. By default there is no limit, but an actor starts a new trip once
            it has been idle for an hour and for 20 times the 90th percentile of the hops.
        timetable: As for `next_gap`.
        validation_from: As for `next_gap`.
        test_from: As for `next_gap`.

    Returns:
        A task for `fit`, `study` and `backtest`.

    Raises:
        InputError: If no actor moves between nodes in training, an argument is invalid, or a split has no labels.
    """
    hop_counts = to_tuple(ahead)
    are_valid = all(isinstance(count, Integral) and 0 < count <= MAX_HOPS for count in hop_counts)
    if not (are_valid and 0 < len(hop_counts) <= MAX_AHEAD_COUNT):
        raise InputError(f"ahead must be up to {MAX_AHEAD_COUNT} whole numbers from 1 to {MAX_HOPS}, got {ahead!r}")
    definition = ArrivalTime(parse_seconds(max_gap, "max_gap"), tuple(sorted(set(map(int, hop_counts)))))
    return build_event_task("Arrival", log, definition, None, timetable, validation_from, test_from)


def next_node(
    log: Log,
    *,
    max_gap: Seconds | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting, one tick after each of an actor's events, the node of its next event.

    Args:
        log: The events, with an actor column.
        max_gap: An event that follows its actor's last by more than this gives no label.
        timetable: As for `next_gap`.
        validation_from: As for `next_gap`.
        test_from: As for `next_gap`.

    Returns:
        A task whose `classes` are the nodes of the training split.

    Raises:
        InputError: If `log` has no actors, an argument is invalid, or a split has no labels.
    """
    definition = NextNode(parse_seconds(max_gap, "max_gap"))
    return build_event_task("Next node", log, definition, None, timetable, validation_from, test_from)


def from_queries(
    log: Log,
    queries: object,
    *,
    cutoff: str | Sequence[str],
    node: str | Sequence[str] | None = None,
    label: str,
    label_time: str | Sequence[str],
    kind: LabelKind | None = None,
    censored: str | None = None,
    known: str | Sequence[str] | None = None,
    actor: str | None = None,
    episode: str | None = None,
    edges: Edges | None = None,
    timetable: Log | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the task of forecasting custom labels, each from the events before its cutoff.

    The `persistence` baseline repeats the first value of the node's last event.

    Args:
        log: The events.
        queries: A table with one row for each label, in any form that `read_events` accepts.
        cutoff: The column with the time of each forecast, or a date column and a time-of-day column.
        node: The column or columns with each query's node. It may be None if `log` has no node column.
        label: The column to forecast. Rows in which it is missing are left out.
        label_time: The column or columns with the time at which each label became known.
        kind: "value", "mean", "duration", "count" or "class". By default, labels that are text, booleans, or all 0 or 1
            are classes, and others are values. The prediction of a value is its median.
        censored: For durations, a column of booleans that marks the labels that had not ended by their `label_time`.
        known: Numeric columns that are known at the cutoff, as further inputs.
        actor: The column with each query's actor, which must be known at the cutoff.
        episode: The column with each query's episode, if `log` has episodes.
        edges: As for `next_gap`.
        timetable: As for `next_gap`.
        validation_from: As for `next_gap`, but the default splits the span of the cutoffs.
        test_from: As for `next_gap`.

    Returns:
        A task for `fit`, `study` and `backtest`.

    Raises:
        InputError: If a column is missing or invalid, a label is known before its cutoff, or a split has no labels.
    """
    if kind not in (None, *LABEL_KINDS):
        raise InputError(f"kind must be one of {', '.join(map(repr, LABEL_KINDS))}, got {kind!r}")
    if censored is not None and kind != "duration":
        raise InputError(f"censored= requires kind='duration', got kind={kind!r}")
    columns = QueryColumns(to_column_spec(cutoff), to_column_spec(node), to_tuple(known), actor, episode)
    log, labeled = read_queries(log, queries, columns, LabelColumn(label, label_time, kind, censored))
    labeled = labeled[np.flatnonzero(~np.isnan(labeled.labels) | np.isfinite(labeled.get_censoring().limit))]
    boundaries = resolve_boundaries(log, labeled.queries.cutoff, validation_from, test_from)
    definition = LABEL_DEFINITIONS["class" if labeled.classes else kind or "value"]()
    builder = LogTaskBuilder(
        label, log, definition, partial(get_user_labels, log, definition, labeled), edges, timetable
    )
    return builder.build_task(boundaries)


def build_event_task(
    title: str,
    log: Log,
    definition: LabelDefinition,
    edges: Edges | None,
    timetable: Log | None,
    validation_from: TimeLike | None,
    test_from: TimeLike | None,
) -> Task:
    """Return the task of `definition`, whose labels come from the events of `log`."""
    require_type(log, Log, LOG_TYPE_ERROR)
    definition.subject.validate_task_inputs(log.events.names, has_edges=edges is not None)
    log = log.select_events(definition.subject.mark_relevant_events(log.events))
    boundaries = resolve_boundaries(log, log.events.time, validation_from, test_from)
    builder = LogTaskBuilder(title, log, definition, partial(label_log, log, definition), edges, timetable)
    return builder.build_task(boundaries)


def parse_seconds(duration: Seconds | None, parameter_name: str) -> float:
    """Return the positive `duration` in seconds, or infinity for None. Errors name `parameter_name`."""
    if duration is None:
        return float("inf")
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not (isinstance(seconds, Real) and float(seconds) > 0):
        raise InputError(f"{parameter_name} must be a positive number of seconds, got {seconds}")
    return float(seconds)
