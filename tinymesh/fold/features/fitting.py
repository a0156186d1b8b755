"""Fitting a `FeatureSpec` to a training split."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    IntArray,
    append_sentinel_row,
    mark_run_starts,
)
from tinymesh.fold.distributions.distribution import Distribution, TrainingLabels
from tinymesh.fold.features import actor_features
from tinymesh.fold.features.candidates import CANDIDATE_FEATURES
from tinymesh.fold.features.context_reader import ContextReader
from tinymesh.fold.features.events import EVENT_FEATURES, EventContext
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QUERY_FEATURES, QueryContext
from tinymesh.fold.features.scalers import RobustScaler
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.asof_join import Horizon, Sequences

MAX_ONE_HOT_VALUES = 32
MAX_EMBEDDED_IDS = 4096
HOP_TIME_SCALE_FACTOR = 5
FEATURE_REGISTRIES = EVENT_FEATURES, QUERY_FEATURES, CANDIDATE_FEATURES


def select_features(spec: FeatureSpec, feature_names: Mapping[str, tuple[str, ...]]) -> FeatureSpec:
    """Return `spec` with `feature_names`, and with the names of the columns that those features return."""
    spec = evolve(spec, feature_names=feature_names)
    event_columns = tuple(EVENT_FEATURES(spec, EventContext.create_empty(spec)))
    spec = evolve(spec, column_names=frozendict(events=event_columns))
    query_columns = tuple(QUERY_FEATURES(spec, QueryContext.create_empty(spec)))
    candidate_columns = spec.context_reader.list_candidate_columns(spec)
    return evolve(
        spec, column_names=frozendict(events=event_columns, queries=query_columns, candidates=candidate_columns)
    )


def count_prior_columns(spec: FeatureSpec) -> int:
    """Return the number of query columns of `spec` that are added to a head's logits."""
    return sum(name.startswith(actor_features.LOG_PRIOR_PREFIX) for name in spec.column_names["queries"])


def collect_satisfied_requirements(spec: FeatureSpec) -> frozenset[str]:
    """Return the feature requirements that the data and the protocol implementations of `spec` meet."""
    event_columns = spec.schema.events
    query_columns = spec.schema.queries
    data_properties = {
        "values": spec.value_scaler.width,
        "missing_values": spec.value_scaler.has_missing,
        "covariates": spec.covariate_scaler.width,
        "missing_covariates": spec.covariate_scaler.has_missing,
        "ingestion_delay": event_columns and event_columns.known_at,
        "arbitrary_cutoffs": query_columns,
        "wide_hops": query_columns and query_columns.actor,
        "timetable": spec.timetable,
        "hop_scaler": spec.hop_scaler,
    }
    parts = spec.label_definition, spec.subject, spec.distribution, spec.context_reader
    return frozenset(filter(data_properties.get, data_properties)).union(*(part.provides for part in parts))


@frozen(eq=False)
class FeatureFitter:
    """Fits the feature specs of one task to its training `split`, and caches the statistics that they share."""

    split: TrainingSplit

    def fit_spec(self, reader: ContextReader, distribution: Distribution) -> FeatureSpec:
        """Return the spec of a model with `reader` and `distribution`, and every feature that they support."""
        task = self.split.task
        queries = self.split.labeled.queries
        training_labels = self._collect_labels()
        one_hot_names, one_hot = self._one_hot_encoding
        node_embedding_rows, category_embedding_rows = self._embedding_rows
        max_node_age, max_idle_time = self._max_ages
        hop_time_scale, hop_scaler = fit_hop_scales(reader.get_hop_seconds(self.split.timeline))
        spec = FeatureSpec(
            context_reader=reader,
            schema=task.schema,
            label_definition=task.label_definition,
            distribution=distribution,
            vocabulary=task.vocabulary,
            anchor=task.anchor,
            link_function=distribution.fit_link_function(training_labels, reader.max_link_offset),
            time_scale=training_labels.time_scale,
            value_scaler=RobustScaler.fit_columns(self.split.timeline.events.values),
            covariate_scaler=RobustScaler.fit_columns(queries.known),
            one_hot_names=one_hot_names,
            one_hot=one_hot,
            node_embedding_rows=node_embedding_rows,
            category_embedding_rows=category_embedding_rows,
            has_plan=not np.isnan(queries.plan[:, 0]).all(),
            timetable=task.timetable,
            time_resolution=task.time_resolution,
            max_node_age=max_node_age,
            max_idle_time=max_idle_time,
            hop_time_scale=hop_time_scale,
            hop_scaler=hop_scaler,
        )
        provided = collect_satisfied_requirements(spec)
        return select_features(
            spec, frozendict((kind.name, kind.select_names(provided)) for kind in FEATURE_REGISTRIES)
        )

    def _collect_labels(self) -> TrainingLabels:
        """Return the uncensored training labels as numbers."""
        task = self.split.task
        labeled = self.split.labeled
        labels = task.label_type.get_numeric_labels(labeled.labels)
        time_scale = task.label_definition.estimate_time_scale(self.split.timeline, labels)
        censoring = labeled.get_censoring()
        anchor = task.anchor_forecast[self.split.rows]
        return TrainingLabels(labels, anchor, time_scale, censoring.duration, censoring.limit)

    @cached_property
    def _max_ages(self) -> tuple[float, float]:
        """The maximum seconds from a node's last event, and from any last event, to a training event or cutoff."""
        events = self.split.timeline.events
        queries = self.split.labeled.queries
        time = append_sentinel_row(events.time, 0)

        def compute_max_age(rows_before_events: Int64Array, rows_before_queries: IntArray) -> float:
            pairs = (events.time, rows_before_events), (queries.cutoff, rows_before_queries)
            ticks = max(int((now - time[rows])[rows != NULL_INDEX].max(initial=0)) for now, rows in pairs)
            return ticks / self.split.timeline.ticks_per_second or np.inf

        horizon = Horizon.from_queries(events, queries)
        by_node = Sequences.from_events(events, events.node)
        latest_node_rows = by_node.rows[by_node.find_latest(queries.node, horizon)]
        previous_rows = np.where(mark_run_starts(events.episode), NULL_INDEX, np.arange(len(events)) - 1)
        max_node_age = compute_max_age(by_node.get_previous_rows(len(events)), latest_node_rows)
        return max_node_age, compute_max_age(previous_rows, horizon.last_row)

    @cached_property
    def _one_hot_encoding(self) -> tuple[tuple[str, ...], BoolArray]:
        """The names and the table of indicators for the most frequent values of each category column."""
        categories = self.split.task.vocabulary.categories
        counts = np.bincount(self.split.timeline.events.category, minlength=len(categories))
        names: list[str] = []
        blocks = [np.zeros((len(categories), 0), bool)]
        for column_index, column_values in enumerate(zip(*categories, strict=True)):
            distinct_values, codes = np.unique(column_values, return_inverse=True)
            frequent_codes = select_most_frequent(np.bincount(codes, counts), MAX_ONE_HOT_VALUES)
            names += [f"category{column_index}={value}" for value in distinct_values[frequent_codes]]
            blocks.append(codes[:, None] == frequent_codes)
        return tuple(names), append_sentinel_row(np.hstack(blocks), False)

    @cached_property
    def _embedding_rows(self) -> tuple[Int64Array, Int64Array]:
        """The embedding rows of nodes, and then of categories. Row zero serves rare and unknown ids."""
        vocabulary = self.split.task.vocabulary
        events = self.split.timeline.events
        node_codes = np.concatenate([self.split.labeled.queries.node, events.node])
        node_rows = assign_embedding_rows(node_codes, len(vocabulary.nodes), 1)
        return node_rows, assign_embedding_rows(events.category, len(vocabulary.categories), int(node_rows.max()) + 1)


def fit_hop_scales(hop_seconds: FloatArray) -> tuple[float | None, RobustScaler | None]:
    """Return the time scale and the log scaler of `hop_seconds`, or None for both if no hop takes any time."""
    if not hop_seconds.any():
        return None, None
    time_scale = HOP_TIME_SCALE_FACTOR * float(np.median(hop_seconds[hop_seconds > 0]))
    return time_scale, RobustScaler.fit_columns(np.log1p(hop_seconds)[:, None])


def select_most_frequent(counts: IntArray | FloatArray, max_count: int) -> Int64Array:
    """Return the indexes of the `max_count` largest `counts`, in ascending order."""
    return np.sort(np.argsort(-counts, kind="stable")[:max_count])


def assign_embedding_rows(codes: Int64Array, id_count: int, first_row: int) -> Int64Array:
    """Return `[id_count + 1]`: consecutive rows from `first_row` for the most frequent `codes`, and zero otherwise."""
    counts = np.bincount(codes, minlength=id_count)
    embedded_ids = select_most_frequent(counts, min(MAX_EMBEDDED_IDS, int(np.count_nonzero(counts))))
    rows = np.zeros(id_count + 1, np.int64)
    rows[embedded_ids] = first_row + np.arange(len(embedded_ids))
    return rows
