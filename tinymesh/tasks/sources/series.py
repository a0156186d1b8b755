"""The source of models that were fitted on a regular series."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import override

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.index.columns import rank_names, recode_events
from tinymesh.fold.task import Task
from tinymesh.tasks.inference_inputs import InferenceInputs
from tinymesh.tasks.io.series import Series, read_series
from tinymesh.tasks.series.montevideo import read_bus_network
from tinymesh.tasks.series.series_features import SeriesFeaturizer
from tinymesh.tasks.series.tables import ProfileSpec, SeriesTables
from tinymesh.tasks.series.validation import validate_query_count, validate_series
from tinymesh.tasks.sources.protocol import Source


class SeriesSource(Source):
    """Reads an array, a table with a column per node, a series task, or Montevideo's JSON file."""

    stream_kind = "steps"

    def __init__(self, feature_spec: FeatureSpec, tables: Mapping[str, FloatArray]) -> None:
        super().__init__(feature_spec, tables)
        series_tables = SeriesTables.from_arrays(tables)
        if series_tables is None or series_tables.profile_spec is None:
            raise InputError("the model has no seasonal profile: it must be fitted on a series of counts")
        self.grid = series_tables.grid
        self._node_names = series_tables.get_node_names(feature_spec.vocabulary)
        self._profile_options = series_tables.profile_spec.options
        self.featurizer = SeriesFeaturizer(series_tables.profile_spec, self._node_names, series_tables.horizon)

    @override
    def read_data(self, data: object) -> InferenceInputs:
        """Return the events of the series `data`, with the queries after each step."""
        series = self.read_series(data)
        validate_query_count(series.values.size, self.featurizer.horizon)
        events, queries = self.featurizer.featurize_series(series.values, series.first_step)
        return InferenceInputs(events, queries, self.schema.ticks_per_second, series.masks)

    @override
    def read_task(self, task: Task) -> InferenceInputs:
        """Return the events and queries of `task`, featurized with the model's profile options."""
        task_tables = SeriesTables.from_arrays(task.tables)
        if task_tables is None or task_tables.profile_spec is None:
            return super().read_task(task)
        horizon = self.featurizer.horizon
        if (max_ahead := int(task.queries.ahead.max())) > horizon:
            raise InputError(f"the task has horizon={max_ahead}, but the model was fitted with horizon={horizon}")
        if task_tables.profile_spec.options != self._profile_options:
            profile_spec = evolve(task_tables.profile_spec, options=self._profile_options)
            task = recompute_features(task, task_tables, profile_spec)
        return super().read_task(task)

    def read_series(self, data: object) -> Series:
        """Return `data` with the model's column order. A series without dates starts at step 0."""
        if isinstance(data, Task):
            return Series(self._read_task_values(data), self._node_names, self.schema)
        if isinstance(data, str | os.PathLike) and not self.schema.series_time:
            return Series(self._read_json_counts(Path(data)), self._node_names, self.schema)
        if self.grid is not None and isinstance(data, np.ndarray) and data.dtype.names is None:
            raise InputError("the training series had dates, so the new series must be a dated table, not an array")
        series = read_series(
            data,
            self.schema.series_time,
            self.schema.parse_options,
            use_column_timezone=self.grid is None,
            grid=self.grid,
            nodes=self._node_names,
        )
        return validate_series(series, self._node_names, min_steps=1)

    def _read_task_values(self, task: Task) -> FloatArray:
        task_tables = SeriesTables.from_arrays(task.tables)
        has_same_nodes = set(task.events.names.nodes) == set(self._node_names)
        if task_tables is None or task_tables.grid != self.grid or not has_same_nodes:
            raise InputError("the task's nodes or time grid differ from the model's: pass the task's table instead")
        return extract_series_values(task, self._node_names)

    def _read_json_counts(self, path: Path) -> FloatArray:
        network = read_bus_network(path)
        if set(network.stops) != set(self._node_names):
            raise InputError(f"the stops in {path} must be the model's {len(self._node_names)} nodes")
        return network.counts[:, np.argsort(rank_names(network.stops))[rank_names(self._node_names)]]


def extract_series_values(task: Task, node_names: tuple[str, ...]) -> FloatArray:
    """Return the `[steps, nodes]` series of `task` up to its last event, with the columns `node_names`."""
    events = task.events
    column_indices = {name: index for index, name in enumerate(node_names)}
    column_by_code = np.array([column_indices[str(name)] for name in events.names.nodes])
    values = np.full((events.time[-1] + 1, len(node_names)), np.nan)
    values[events.time, column_by_code[events.node]] = events.values[:, 0]
    return values


def recompute_features(task: Task, tables: SeriesTables, profile_spec: ProfileSpec) -> Task:
    """Return `task`, whose parsed tables are `tables`, with the event and query features of `profile_spec`."""
    node_names = tables.get_node_names(task.vocabulary)
    featurizer = SeriesFeaturizer(profile_spec, node_names, tables.horizon)
    events, all_queries = featurizer.featurize_series(extract_series_values(task, node_names))
    column = np.argsort(tables.column_codes)[task.queries.node]
    lead = task.label_time - task.queries.cutoff
    rows = ((task.queries.cutoff - 1) * len(node_names) + column) * tables.horizon + lead
    queries = evolve(all_queries[rows], node=task.queries.node)
    return evolve(task, events=recode_events(events, task.vocabulary)[0], queries=queries)
