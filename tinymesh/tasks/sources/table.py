"""The source of models that were fitted on an event table."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import override

import numpy as np
from attrs import evolve

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.schema import MAX_TICKS, EventColumns, QueryColumns
from tinymesh.fold.index.columns import Names, Queries
from tinymesh.fold.records import to_tuple
from tinymesh.fold.task import Task
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.id_matching import match_ids
from tinymesh.tasks.io.loading import read_all_columns
from tinymesh.tasks.io.log import Log, read_log, read_queries, sort_events, to_column_names
from tinymesh.tasks.io.ticks import create_local_clock
from tinymesh.tasks.sources.protocol import EventBatch, Source


class TableSource(Source):
    """Reads a `Log`, or any table that has the columns of the training table."""

    @property
    def event_columns(self) -> EventColumns:
        """The columns of the training table."""
        assert self.schema.events is not None
        return self.schema.events

    @property
    @override
    def node_column_count(self) -> int:
        return len(to_tuple(self.event_columns.node))

    @override
    def read_data(self, data: object) -> InferenceInputs:
        """Return the events of `data` with a query after each, in the row order of `data`."""
        log = self.read_log(data)
        if self.schema.queries is not None:
            raise InputError(
                "queries is required because the model was fitted on a query table: "
                f"pass a table with the column {self.schema.queries.cutoff!r}"
            )
        rows = np.arange(len(log)) if log.row_indices is None else np.argsort(log.row_indices)
        spec = self.feature_spec
        clock = create_local_clock(log.schema)
        events, queries = spec.subject.create_default_queries(log.events, rows, clock, spec.vocabulary)
        return InferenceInputs(
            events,
            queries,
            log.schema.ticks_per_second,
            log.masks,
            row_indices=None if log.row_indices is None else log.row_indices[rows],
            actor_codes=events.actor[rows],
        )

    @override
    def read_with_queries(self, data: object, queries: object) -> InferenceInputs:
        columns = self._get_query_columns()
        log, query_rows = read_queries(
            self.read_log(data),
            queries,
            columns,
            known_nodes=self.feature_spec.vocabulary.nodes,
            requires_node="node" in self.feature_spec.subject.key_columns,
        )
        key_names = (*to_column_names(columns.cutoff), *to_column_names(columns.node))
        # The table is read again on demand, so a mutable one is copied now.
        query_table = queries.copy() if hasattr(queries, "copy") and not isinstance(queries, Path) else queries
        return InferenceInputs(
            log.events,
            query_rows.queries,
            log.schema.ticks_per_second,
            log.masks,
            row_indices=query_rows.row,
            read_query_table=partial(read_all_columns, query_table, key_names, log.schema.parse_options.encoding),
        )

    @override
    def read_history(self, data: object) -> InferenceInputs:
        if isinstance(data, Task):
            return self.read_task(data)
        log = self.read_log(data)
        no_queries = Queries.from_columns(log.events.time[:0], log.events.node[:0])
        return InferenceInputs(log.events, no_queries, log.schema.ticks_per_second, poll_times=log.last_poll_times)

    @override
    def read_batch(self, data: object, poll_times: Mapping[str, int]) -> EventBatch:
        """Return the rows of `data` as events, sorted by the start time of their episode and then by time."""
        if hasattr(data, "shape") and data.shape[0] == 0:
            return EventBatch((), poll_times, is_ordered=False)
        log = self.read_log(data)
        if log.schema.ticks_per_second > self.schema.ticks_per_second:
            raise InputError(
                "the table's times are finer than the stream's tick: create the stream with tick='ms', 'us' or 'ns'"
            )
        episode_starts = np.full(len(log.events.names.episodes), MAX_TICKS)
        np.minimum.at(episode_starts, log.events.episode, log.events.time)
        order = np.argsort(episode_starts[log.events.episode], kind="stable")
        return EventBatch(log.events[order].records(), poll_times, is_ordered=False)

    def parse_log(self, data: object) -> Log:
        """Parse `data` with the columns and parse options of the training table."""
        return read_log(data, self.event_columns, self.schema.parse_options)

    def read_log(self, data: object) -> Log:
        """Return `data` as a log with the model's ids, time zone and encoding, and at least its time resolution."""
        log = data if isinstance(data, Log) else self.parse_log(data)
        columns = log.schema.events
        assert columns is not None
        validate_column_order(columns.values, self.event_columns.values)
        validate_column_order(columns.categories, self.event_columns.categories)
        log = log.select_events(self.feature_spec.subject.mark_relevant_events(log.events))
        self.validate_events(log.events, has_actor_column=bool(columns.actor))
        options = self.schema.parse_options
        log = evolve(
            log, schema=log.schema.override_parse_options(timezone=options.timezone, encoding=options.encoding)
        )
        return align_ids(log, self.feature_spec.vocabulary).to_tick_rate(self.schema.ticks_per_second)

    def _get_query_columns(self) -> QueryColumns:
        """Return the query columns of training, else `cutoff` and the event columns that the subject requires."""
        key_columns = self.feature_spec.subject.key_columns
        return self.schema.queries or QueryColumns(
            "cutoff",
            self.event_columns.node if "node" in key_columns else (),
            actor=self.event_columns.actor if "actor" in key_columns else None,
            episode=self.event_columns.episode,
        )


def validate_column_order(actual: tuple[str, ...], expected: tuple[str, ...]) -> None:
    """Raise `InputError` if `actual` is a different permutation of the `expected` column names."""
    if actual != expected and set(actual) == set(expected):
        raise InputError(f"the log's columns must be in the training order {expected}, got {actual}")


def align_ids(log: Log, vocabulary: Names) -> Log:
    """Return `log` with each node and category id replaced by its equivalent in `vocabulary`, such as 7 by '007'."""
    names = log.events.names
    column_pairs = zip(zip(*names.categories, strict=True), zip(*vocabulary.categories, strict=True), strict=True)
    category_columns = [_align_category_column(column, training_column) for column, training_column in column_pairs]
    categories = tuple(zip(*category_columns, strict=True)) or names.categories
    aligned_names = evolve(names, nodes=match_ids(names.nodes, vocabulary.nodes), categories=categories)
    if aligned_names == names:
        return log
    # Ties are ordered by id, so the events must be sorted again.
    events, order = sort_events(evolve(log.events, names=aligned_names), np.arange(len(log.events)))
    return evolve(log, events=events, row_indices=None if log.row_indices is None else log.row_indices[order])


def _align_category_column(ids: Sequence[str], training_ids: Sequence[str]) -> list[str]:
    distinct_ids = sorted(set(ids) - {""})
    replacements = dict(zip(distinct_ids, match_ids(distinct_ids, training_ids), strict=True))
    return [replacements.get(category_id, "") for category_id in ids]
