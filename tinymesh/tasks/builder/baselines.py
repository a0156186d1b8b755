"""The second stage of building a task: fit its anchor and its baselines."""

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.anchor import Anchor, AnchorSamples, find_last_cutoffs
from tinymesh.fold.baselines.censored_medians import CensoredSamples
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import Float32Array, FloatArray, Int64Array, mask_to_indexer, take_with_default
from tinymesh.fold.evaluation.splits import TRAIN, VALIDATION
from tinymesh.fold.index.asof_join import Horizon
from tinymesh.fold.targets.baselines import BaselineContext, Baselines
from tinymesh.tasks.builder.task_data import TaskData


@frozen(eq=False)
class FittedBaselines:
    """An `anchor` and `baselines`, with each query's `plan` and the `category` of its subject's last event.

    If labels can be censored, `event_probability` is the Kaplan-Meier estimate for each query.
    """

    anchor: Anchor
    baselines: Baselines
    plan: FloatArray
    category: Int64Array
    timetable: Timetable | None
    event_probability: Float32Array | None


def fit_baselines(
    data: TaskData, max_age: float | None = None, timetable: Timetable | None = None, *, has_external_plan: bool = False
) -> FittedBaselines:
    """Fit to the training split of `data`, with actor states that expire after `max_age` seconds.

    Plans come from `timetable`, or with `has_external_plan` from the queries themselves.
    """
    definition = data.label_definition
    ticks_per_second = data.schema.ticks_per_second
    split = data.partition.split
    queries = data.labeled.queries.round_cutoffs(data.training_timeline.time_resolution, ticks_per_second)
    max_age_ticks = max(round((max_age or 0) * ticks_per_second), 1)
    index = definition.subject.index_events(data.events, definition.measurement, ticks_per_second, max_age_ticks)
    context = index.read_queries(queries, Horizon.from_queries(index.events, queries))
    if timetable is not None:
        actor = timetable.encode_actors(data.events.names.actors)[queries.actor]
        now = queries.cutoff / ticks_per_second
        queries = evolve(
            queries, plan=definition.compute_plan(timetable, now, queries.node, actor, context.observation)
        )
    category = index.get_subject_category(context)
    persistence = index.measurements[context.latest_row]
    elapsed = (queries.cutoff - take_with_default(index.events.time, context.latest_row, 0)) / ticks_per_second
    del index
    labels = definition.distribution.label_type.get_numeric_labels(data.labeled.labels)
    is_resolved = ~np.isnan(data.labeled.labels)
    purge_until = data.labeled.label_time
    if data.labeled.censoring is not None:
        # Holding out every label that is pending during a fold would remove mostly long durations, and bias its anchor.
        purge_until = find_last_cutoffs(queries, purge_until)
    train, validation = (
        AnchorSamples(queries[rows], category[rows], persistence[rows], labels[rows], purge_until[rows])
        for rows in (
            mask_to_indexer((split == TRAIN) & is_resolved),
            mask_to_indexer((split == VALIDATION) & is_resolved),
        )
    )
    anchor = definition.fit_anchor(train, validation, data.vocabulary)
    seasonal, anchor_forecast = anchor.compute_forecasts(queries, category, persistence)
    event_probability = None
    if (censoring := data.labeled.censoring) is not None:
        samples = CensoredSamples.from_durations(np.flatnonzero(split == TRAIN), censoring.duration, censoring.limit)
        median, event_probability = samples.estimate_seasonal(anchor.seasonal_median, queries, category).T
        seasonal = median.copy()
        event_probability = event_probability.astype(np.float32)
    baseline_context = BaselineContext(
        labeled=evolve(data.labeled, queries=queries),
        split=split,
        vocabulary=data.vocabulary,
        persistence=persistence,
        elapsed=elapsed,
        actor_features=context.actor_features,
        anchor=anchor,
        seasonal=seasonal,
        # Equal forecasts share one array, which saves memory on large logs.
        anchor_forecast=seasonal if np.array_equal(anchor_forecast, seasonal) else anchor_forecast,
        has_timetable=timetable is not None,
        has_external_plan=has_external_plan,
    )
    baselines = definition.compute_baselines(baseline_context)
    return FittedBaselines(anchor, baselines, queries.plan, category, timetable, event_probability)
