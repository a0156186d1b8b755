"""Synthetic training samples for service that is sparser than in training, on an unseen type of day, or unscheduled.

A model that has only seen busy weekdays relies on the time of day, and fails at night and at weekends. So it also
trains on segments of its log that keep every second or third actor, with the plan and the time-of-day neighbors
hidden. The samples are made from training events alone, and are never scored.
"""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import Int64Array, concatenate_ranges, get_run_bounds, mark_run_starts
from tinymesh.fold.features.context_reader import TrainingSamples
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.columns import Events
from tinymesh.fold.index.event_deltas import split_actor_runs
from tinymesh.fold.targets.label_builder import attach_labels

SYNTHETIC_RATIO = 0.15
THINNING_STRIDES = (2, 3, 1, 2, 3)
SEGMENT_TIME_SCALES = 40
MIN_SEGMENT_COUNT = 12
AUGMENTATION_SEED = 0


def augment_samples(spec: FeatureSpec, split: TrainingSplit, samples: TrainingSamples) -> TrainingSamples:
    """Append unusual queries to `samples`: on a thinned log if thinning changes labels, and otherwise copies."""
    task = split.task
    count = count_synthetic_samples(samples)
    first_episode = int(max(task.events.episode.max(), task.queries.episode.max())) + 1
    timeline = evolve(split.timeline, events=thin_actors(split.timeline.events, spec, first_episode))
    source = samples
    if (thinned_queries := spec.label_definition.resample_queries(timeline, count)) is not None:
        source = TrainingSamples(attach_labels(spec.label_definition, timeline, thinned_queries), (timeline.events,))
    return append_unusual_queries(samples, source)


def cover_missing_timetable(spec: FeatureSpec, samples: TrainingSamples) -> TrainingSamples:
    """Append unusual copies to `samples` if `spec` has a timetable, which can expire or lack an actor."""
    return samples if spec.timetable is None else append_unusual_queries(samples, samples)


def append_unusual_queries(samples: TrainingSamples, source: TrainingSamples) -> TrainingSamples:
    """Return `samples` followed by a random subset of `source`, marked as unusual and without a plan."""
    permutation = np.random.default_rng(AUGMENTATION_SEED).permutation(len(source.labeled))
    labeled = source.labeled[np.sort(permutation[: count_synthetic_samples(samples)])]
    queries = labeled.queries
    queries = evolve(queries, plan=np.full_like(queries.plan, np.nan), unusual=np.ones(len(queries), bool))
    return TrainingSamples(samples.labeled.append_rows(evolve(labeled, queries=queries)), source.logs)


def count_synthetic_samples(samples: TrainingSamples) -> int:
    """Return the maximum number of synthetic samples to append to `samples`."""
    return round(SYNTHETIC_RATIO * len(samples.labeled))


def thin_actors(events: Events, spec: FeatureSpec, first_episode: int) -> Events:
    """Return random segments of `events` as episodes from `first_episode` on, each with a subset of its actors."""
    segment_ticks = max(round(SEGMENT_TIME_SCALES * spec.time_scale * spec.schema.ticks_per_second), 1)
    segment = np.cumsum(mark_run_starts(events.episode, (events.time - events.time.min()) // segment_ticks)) - 1
    segment_count = int(segment[-1]) + 1
    permutation = np.random.default_rng(AUGMENTATION_SEED).permutation(segment_count)
    selected_segments = permutation[: max(segment_count // 4, MIN_SEGMENT_COUNT)]
    events = evolve(events, episode=first_episode + segment)[np.isin(segment, selected_segments)]
    stride = np.take(THINNING_STRIDES, np.cumsum(mark_run_starts(events.episode)) - 1, mode="wrap")
    return events[rank_runs_by_origin(events, spec.context_reader.max_age) % stride == 0]


def rank_runs_by_origin(events: Events, max_age: int) -> Int64Array:
    """Return, for each of `events`, the rank of its actor's run among the runs that start at the same node."""
    runs = split_actor_runs(evolve(events, episode=np.zeros_like(events.episode)), max_age)
    starts, lengths = get_run_bounds(runs.is_start)
    rows = runs.rows[:-1]
    origin = events.node[rows[starts]]
    order = np.lexsort((rows[starts], origin))
    _, run_counts = get_run_bounds(mark_run_starts(origin[order]))
    run_rank = np.empty(len(order), np.int64)
    run_rank[order] = concatenate_ranges(np.zeros_like(run_counts), run_counts)
    event_rank = np.zeros(len(events), np.int64)
    event_rank[rows] = np.repeat(run_rank, lengths)
    return event_rank
