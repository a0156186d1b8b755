"""The adaptive conformal scales of a model, in bulk over a log."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    FloatArray,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    find_sorted,
    mark_run_starts,
    take_with_default,
)
from tinymesh.fold.evaluation import conformal
from tinymesh.fold.index.asof_join import Horizon
from tinymesh.fold.index.columns import Events, Queries, compute_sort_key
from tinymesh.fold.targets.asof_context import AsOfIndex
from tinymesh.fold.targets.label_feedback import FeedbackLabels
from tinymesh.shell.inference.model import Model


def find_held_out_labels(model: Model, index: AsOfIndex) -> FeedbackLabels:
    """Return the labels among the events of `index` whose queries are after the training of `model`."""
    labels = model.label_feedback.find_labels(index)
    return labels.select_rows(np.asarray(model.is_after_training(index.events.time[labels.origin_rows])))


def match_queries(scored: Queries, required: Queries) -> Int64Array:
    """Return the index of each `required` query among the `scored` ones, or `NULL_INDEX`."""
    if not len(required):
        return np.zeros(0, np.int64)
    is_in_range = (scored.cutoff >= required.cutoff.min()) & (scored.cutoff <= required.cutoff.max())
    rows = np.flatnonzero(is_in_range)
    keys = compute_sort_key(
        np.concatenate([scored.episode[rows], required.episode]),
        np.concatenate([scored.cutoff[rows], required.cutoff]),
        np.concatenate([scored.node[rows], required.node]),
        np.concatenate([scored.actor[rows], required.actor]),
    )
    order = argsort_stable(keys[: len(rows)])
    return append_sentinel_row(rows[order], NULL_INDEX)[find_sorted(keys[order], keys[len(rows) :])]


def exclude_last_group(events: Events, horizon: Horizon) -> Horizon:
    """Return `horizon` without its last group of `events`, whose labels a stream could still have to revise."""
    group_starts = np.maximum.accumulate(np.arange(len(events)) * mark_run_starts(events.episode, events.time))
    return Horizon(horizon.first, np.maximum(append_sentinel_row(group_starts, 0)[horizon.last_row], horizon.first))


@frozen(eq=False)
class ScaleHistory:
    """`scales` is `[labels + 1, levels]`: the conformal scales after each of `label_rows`, then the initial ones."""

    label_rows: Int64Array
    scales: FloatArray

    @classmethod
    def create_empty(cls, model: Model) -> Self:
        """Return the history of `model` before any label."""
        return cls(np.zeros(0, np.int64), np.ones((1, len(model.output_levels))))

    def append_scores(self, model: Model, events: Events, label_rows: Int64Array, scores: FloatArray) -> ScaleHistory:
        """Return this history followed by the conformity `scores` of the labels at the later `label_rows`."""
        if not len(label_rows):
            return self
        episode = events.episode[label_rows]
        is_same_episode = len(self.label_rows) and events.episode[self.label_rows[-1]] == episode[0]
        first_scales = self.scales[-2 if is_same_episode else NULL_INDEX].tolist()
        scales = conformal.accumulate_conformal_scales(
            scores, episode, model.output_levels, model.adaptation_rate, first_scales
        )
        return ScaleHistory(np.append(self.label_rows, label_rows), np.concatenate([self.scales[:-1], scales]))

    def find_scales(self, horizon: Horizon) -> FloatArray:
        """Return `[queries, levels]`: the scales after the last label within each query's `horizon`."""
        last_label = self.label_rows.searchsorted(horizon.end) - 1
        is_in_episode = take_with_default(self.label_rows, last_label, NULL_INDEX) >= horizon.first
        return self.scales[np.where(is_in_episode, last_label, NULL_INDEX)]
