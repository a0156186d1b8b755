"""The base of targets about one named actor, which draw on the transitions of recent actors."""

from abc import abstractmethod
from typing import ClassVar, override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray, FloatArray, Int64Array
from tinymesh.fold.config import presets
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.evaluation.metrics import SelectionCriteria
from tinymesh.fold.index.actor_history import ActorFeatures, SummaryLookup
from tinymesh.fold.index.columns import LastObservation, Queries
from tinymesh.fold.targets.label_definition import LabelDefinition, Timeline


@frozen
class ActorTarget(LabelDefinition):
    """A label definition that is also a `TransitionModel`.

    Each transition of an actor records one value under a key, and the fold keeps each key's last `history_length`.
    """

    history_length: ClassVar[int]
    actor_preset: ClassVar = staticmethod(presets.apply_next_step_preset)
    selection_criteria: ClassVar[SelectionCriteria] = SelectionCriteria(incumbent=None)
    censored_criteria: ClassVar[SelectionCriteria | None] = SelectionCriteria(("censored_mae",), incumbent=None)

    @override
    def choose_settings(self, timeline: Timeline, has_actor: BoolArray) -> Settings:
        return presets.choose_settings(
            timeline.events, timeline.ticks_per_second, self.max_gap, self.actor_preset, has_named_actors=True
        )

    @abstractmethod
    def encode_transitions(
        self, origin: Int64Array, node: Int64Array, seconds: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        """Return the key, or `NULL_INDEX`, and the value of each transition from `origin` to `node`."""

    @abstractmethod
    def summarize_history(self, history: FloatArray) -> FloatArray:
        """Return `[keys, columns]` for `history`, which is `[keys, history_length]`, newest first and NaN-padded."""

    @abstractmethod
    def compute_actor_features(
        self, queries: Queries, observation: LastObservation, lookup: SummaryLookup, ticks_per_second: int
    ) -> ActorFeatures:
        """Return the features of `queries`, from their actors' last `observation` and the summaries in `lookup`."""

    def mark_trainable(self, features: ActorFeatures) -> BoolArray:
        """Return a mask of the queries with `features` that training may sample."""
        return np.ones(len(features.age), bool)


def compute_interquartile_statistics(history: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the count, interquartile mean and interquartile range of each row of `history`, ignoring NaN.

    >>> [column.tolist() for column in compute_interquartile_statistics(np.array([[1.0, 90.0, 3.0, 5.0, np.nan]]))]
    [[4.0], [4.0], [2.0]]
    """
    sorted_values = np.sort(history, 1)
    count = (~np.isnan(history)).sum(1)
    start = count // 4
    end = count - start
    rank = np.arange(history.shape[1])
    rows = np.arange(len(history))
    is_inner: BoolArray = (start[:, None] <= rank) & (rank < end[:, None])
    inner_count: Int64Array = end - start
    mean = np.where(is_inner, sorted_values, 0).sum(1) / np.where(count, inner_count, np.nan)
    return count.astype(np.float64), mean, sorted_values[rows, end - 1] - sorted_values[rows, start]
