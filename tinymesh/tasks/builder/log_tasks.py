"""Building the task of a log: label it, split it by time, link its nodes, and fit its baselines."""

from collections.abc import Callable

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import Int64Array, mask_to_indexer
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.evaluation import splits
from tinymesh.fold.targets import LabelDefinition
from tinymesh.fold.targets.label_builder import label_events
from tinymesh.fold.targets.label_definition import DropCounts, Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.targets.user_durations import censor_durations
from tinymesh.fold.task import Task
from tinymesh.tasks.builder.baselines import fit_baselines
from tinymesh.tasks.builder.edges import Edges, count_actor_moves, parse_edges
from tinymesh.tasks.builder.task_builder import create_task
from tinymesh.tasks.builder.task_data import Partition, TaskData
from tinymesh.tasks.io.log import Log, align_timetable_ids
from tinymesh.tasks.io.ticks import TimeLike, create_local_clock, parse_split_boundaries

type Labeler = Callable[[tuple[int, int]], tuple[LabeledQueries, DropCounts]]
"""Returns the labeled queries for some split boundaries, and counts of the events that give no label."""


@frozen(eq=False)
class LogTaskBuilder:
    """All the arguments of a task on `log` except its split boundaries."""

    title: str
    log: Log
    definition: LabelDefinition
    labeler: Labeler
    edges: Edges | None
    timetable: Log | None

    def build_task(self, boundaries: tuple[int, int]) -> Task:
        """Return the task with validation and the test starting at the ticks `boundaries`."""
        timetable_log = None if self.timetable is None else align_timetable_ids(self.timetable, self.log.events.names)
        data, drop_counts = self._prepare_data(boundaries)
        settings = data.choose_settings()
        sources: dict[str, Json] = dict(self.log.sources)
        timetable = None
        if timetable_log is not None:
            sources["timetable"] = timetable_log.sources
            ticks_per_second = timetable_log.schema.ticks_per_second
            timetable = Timetable.from_events(timetable_log.events, ticks_per_second, data.vocabulary)
        facts: dict[str, Json] = {
            "sources": sources,
            "masks": {**self.log.masks, **drop_counts},
            "boundaries": dict(zip(("validation_from", "test_from"), boundaries, strict=True)),
        }
        fitted_baselines = fit_baselines(data, settings.max_age, timetable)
        return create_task(self.title, data, fitted_baselines, settings, facts, self.build_task)

    def _prepare_data(self, boundaries: tuple[int, int]) -> tuple[TaskData, DropCounts]:
        """Label and partition the log at `boundaries`. Also return counts of the events that give no label."""
        events = self.log.events
        labeled, drop_counts = self.labeler(boundaries)
        if np.isnan(labeled.labels).all():
            reasons = ", ".join(f"{reason.replace('_', ' ')} {count:,}" for reason, count in drop_counts.items())
            raise InputError(
                f"the train split has no targets: no node or actor has two events with a valid gap ({reasons})"
            )
        if events.names.actors:
            drop_counts = {**drop_counts, "events_with_no_actor": int((events.actor < 0).sum())}
        partition = Partition.from_boundaries(events, labeled, boundaries)
        if self.edges is None:
            relation = count_actor_moves(events[mask_to_indexer(partition.is_training_event)])
        else:
            relation = parse_edges(self.edges, events)
        return TaskData.from_labels(self.log.schema, self.definition, events, labeled, partition, relation), drop_counts


def label_log(log: Log, definition: LabelDefinition, boundaries: tuple[int, int]) -> tuple[LabeledQueries, DropCounts]:
    """Label the events of `log` by `definition`, with nothing known after one of `boundaries` crossing it."""
    timeline = Timeline(log.events, create_local_clock(log.schema), log.schema.ticks_per_second)
    if definition.censored_criteria is not None:
        timeline = evolve(timeline, end_time=int(log.events.time.max()) + 1)
    labels = label_events(definition, timeline, boundaries)
    return labels.labeled, labels.drop_counts


def get_user_labels(
    log: Log, definition: LabelDefinition, labeled: LabeledQueries, boundaries: tuple[int, int]
) -> tuple[LabeledQueries, DropCounts]:
    """Return the user's `labeled` queries, censored at `boundaries` if `definition` has censored labels."""
    if definition.censored_criteria is None:
        return labeled, {}
    return censor_durations(labeled, boundaries, log.schema.ticks_per_second), {}


def resolve_boundaries(
    log: Log, times: Int64Array, validation_from: TimeLike | None, test_from: TimeLike | None
) -> tuple[int, int]:
    """Return `validation_from` and `test_from` in the ticks of `log`, or by default a split of the span of `times`."""
    if not len(times):
        raise InputError("the train split has no targets: every label is missing")
    boundaries = parse_split_boundaries(log.schema, validation_from, test_from)
    return boundaries or splits.compute_default_boundaries(int(times.min()), int(times.max()))
