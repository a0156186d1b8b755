"""The training split of a task, which is all that features and context readers are fitted to."""

from functools import cached_property

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import BoolArray, mask_to_indexer
from tinymesh.fold.evaluation.splits import TRAIN
from tinymesh.fold.targets.label_definition import Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.task import Task


@frozen(eq=False)
class TrainingSplit:
    """The training events and queries of `task`."""

    task: Task

    @cached_property
    def rows(self) -> BoolArray | slice:
        """The indexer of the uncensored training queries among the task's."""
        return mask_to_indexer((self.task.split == TRAIN) & ~np.isnan(self.task.target))

    @cached_property
    def timeline(self) -> Timeline:
        """The training events with the task's clock."""
        task = self.task
        events = task.events[mask_to_indexer(task.is_training_event)]
        end_time = None if task.censoring is None else min(task.boundaries[0], int(task.events.time.max()) + 1)
        return Timeline(events, task.clock, task.schema.ticks_per_second, task.time_resolution, end_time)

    @property
    def labeled(self) -> LabeledQueries:
        """The queries in `rows`, with rounded cutoffs, and their labels. This can be a copy, so it is not cached."""
        labeled = self.task.get_labeled(self.rows)
        queries = labeled.queries.round_cutoffs(self.task.time_resolution, self.task.schema.ticks_per_second)
        return evolve(labeled, queries=queries)
