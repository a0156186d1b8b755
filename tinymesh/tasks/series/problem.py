"""A validated series with its horizon, seasons and split boundaries, from which a task is built."""

from functools import cached_property

import numpy as np
from attrs import frozen

from tinymesh.fold.baselines.seasonal import get_target_step
from tinymesh.fold.common.array_ops import FloatArray, Int64Array
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.distributions.negative_binomial import MAX_COUNT
from tinymesh.fold.index.columns import Events, Names, Queries
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.tasks.io.series import Series
from tinymesh.tasks.series.series_features import SeriesFeaturizer, create_step_events, create_step_queries
from tinymesh.tasks.series.tables import ProfileSpec, SeriesTables


@frozen(eq=False, kw_only=True)
class SeriesProblem:
    """A `[steps, nodes]` series to forecast. `boundaries` holds the first validation step and the first test step.

    Row `r` is the query at cutoff `r + 1`.
    """

    series: Series
    node_names: tuple[str, ...]
    steps_per_day: int
    period: int
    horizon: int
    boundaries: tuple[int, int]

    @property
    def row_boundaries(self) -> tuple[int, int]:
        """The first validation row and the first test row, each at most the row count."""
        first_validation_row, first_test_row = (min(step, len(self.series.values)) - 1 for step in self.boundaries)
        return first_validation_row, first_test_row

    @property
    def training_values(self) -> FloatArray:
        """The `[steps, nodes]` values before the validation split."""
        return np.asarray(self.series.values[: self.row_boundaries[0] + 1])

    @cached_property
    def profile_spec(self) -> ProfileSpec | None:
        """The inputs of the seasonal profile; None unless the training values are counts."""
        values = np.nan_to_num(self.training_values)
        if (values < 0).any() or (values % 1).any() or values.max() > MAX_COUNT:
            return None
        return ProfileSpec(self.training_values, self.steps_per_day, self.period)

    def validate_training_labels(self) -> None:
        """Raise `InputError` if a node has no training label."""
        is_empty = np.isnan(self.training_values[1:]).all(0)
        if is_empty.any():
            node = self.node_names[is_empty.argmax()]
            raise InputError(f"node {node} has no value in the training steps: drop its column")

    def create_labeled_data(self) -> tuple[Events, LabeledQueries]:
        """Return the events, and the queries whose target step has a value."""
        events, queries = self._create_events_and_queries()
        label_time = get_target_step(queries)
        future_values = np.full((self.horizon, len(self.node_names)), np.nan)
        labels = np.vstack([self.series.values, future_values])[label_time, queries.node]
        rows = np.flatnonzero(~np.isnan(labels))
        return events, LabeledQueries(queries[rows], labels[rows], label_time[rows], {})

    def get_column_indices(self, vocabulary: Names) -> Int64Array:
        """Return the series column of each node code of `vocabulary`."""
        column_indices = {name: index for index, name in enumerate(self.node_names)}
        return np.array([column_indices[str(name)] for name in vocabulary.nodes])

    def create_tables(self, vocabulary: Names) -> SeriesTables:
        """Return the parameters that a model with the node codes of `vocabulary` needs to read a new series."""
        column_codes = np.argsort(self.get_column_indices(vocabulary))
        return SeriesTables(column_codes, self.series.grid, self.profile_spec, self.horizon)

    def _create_events_and_queries(self) -> tuple[Events, Queries]:
        values = self.series.values
        if self.profile_spec is not None:
            return SeriesFeaturizer(self.profile_spec, self.node_names, self.horizon).featurize_series(values)
        events = create_step_events(self.node_names, 0, values[..., None])
        return events, create_step_queries(1, len(values), len(self.node_names), self.horizon)
