"""The interface that each data source implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.index.columns import Events
from tinymesh.fold.records import Event, Id
from tinymesh.fold.task import Task
from tinymesh.tasks.inference_inputs import InferenceInputs

type StreamKind = Literal["events", "steps"]

QUERIES_UNSUPPORTED_MESSAGE = "queries must be None unless events is a table and the model was fitted on a table"


@frozen(eq=False)
class EventBatch:
    """The events that one call of `Stream.advance` adds.

    Attributes:
        events: The events in ingestion order, with times in the stream's ticks.
        poll_times: The deduplication state to pass to the next call of `Source.read_batch`.
        is_ordered: Whether the data defines an order. If not, a rejected event must not abort the batch.
    """

    events: Iterable[Event]
    poll_times: Mapping[str, int]
    is_ordered: bool


class Source(ABC):
    """Reads new data for the model that has `feature_spec` and `tables`. Only `read_data` must be overridden."""

    stream_kind: ClassVar[StreamKind] = "events"
    """Whether the model's stream ingests single events or complete steps of a series."""

    def __init__(self, feature_spec: FeatureSpec, tables: Mapping[str, FloatArray]) -> None:
        self.feature_spec = feature_spec
        self.schema = feature_spec.schema
        self.tables = tables

    @property
    def node_column_count(self) -> int:
        """The number of columns that form a node id."""
        return 1

    def read_inputs(self, data: object, queries: object = None) -> InferenceInputs:
        """Return the events of `data` with the table `queries`, else with a task's queries or the default ones."""
        if not isinstance(data, Task):
            return self.read_data(data) if queries is None else self.read_with_queries(data, queries)
        if queries is not None:
            raise InputError(QUERIES_UNSUPPORTED_MESSAGE)
        return self.read_task(data)

    @abstractmethod
    def read_data(self, data: object) -> InferenceInputs:
        """Return the events of `data` with the default queries, which follow the events."""

    def read_with_queries(self, data: object, queries: object) -> InferenceInputs:
        """Return the events of `data` with a query for each row of the table `queries`."""
        raise InputError(QUERIES_UNSUPPORTED_MESSAGE)

    def read_task(self, task: Task) -> InferenceInputs:
        """Return the events and queries of `task`, if they are compatible with the model."""
        ticks_per_second = task.schema.ticks_per_second
        if ticks_per_second < self.schema.ticks_per_second:
            raise InputError(
                f"the task has {ticks_per_second:,} ticks per second and the model requires at least "
                f"{self.schema.ticks_per_second:,}: pass the task's table instead"
            )
        expected_count = len(self.feature_spec.covariate_scaler.center)
        if (actual_count := task.queries.known.shape[1]) != expected_count:
            raise InputError(
                f"the task has {actual_count} known covariates and the model requires {expected_count}: "
                "pass the task's table instead"
            )
        self.validate_events(task.events)
        return InferenceInputs(task.events, task.queries, ticks_per_second, row_indices=task.row.astype(np.int64))

    def read_history(self, data: object) -> InferenceInputs:
        """Return the events that initialize a stream, with any queries that `data` defines."""
        return self.read_inputs(data)

    def read_batch(self, data: object, poll_times: Mapping[str, int]) -> EventBatch:
        """Return the events that `data` adds to a stream, given the `poll_times` of the previous batch."""
        raise InputError(
            f"events must be Event records because the model was not fitted on a table, got {type(data).__name__}"
        )

    def resolve_actors(self, actors: list[Id | None], poll_times: Mapping[str, int]) -> list[Id | None]:
        """Return the `actors` of a stream's queries as its events name them, given the stream's `poll_times`."""
        return actors

    def validate_events(self, events: Events, *, has_actor_column: bool = False) -> None:
        """Raise `InputError` unless `events` have the model's value count, category count and any required actors.

        If `has_actor_column`, the actors may all be missing.
        """
        spec = self.feature_spec
        expected = (len(spec.value_scaler.center), len(spec.vocabulary.categories[0]))
        actual = (events.values.shape[1], len(events.names.categories[0]))
        if actual != expected:
            raise InputError(
                f"events must have {expected[0]} values and {expected[1]} categories, got {actual[0]} and {actual[1]}"
            )
        spec.context_reader.validate_actors(has_actors=has_actor_column or bool(events.names.actors))
