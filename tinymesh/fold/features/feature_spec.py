"""Everything in a model that is fitted before its weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.baselines.anchor import Anchor
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import BoolArray, Int64Array
from tinymesh.fold.config.schema import Schema
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.link_function import LinkFunction
from tinymesh.fold.features.scalers import RobustScaler
from tinymesh.fold.index.columns import LastObservation, Names, Queries
from tinymesh.fold.targets import LabelDefinition
from tinymesh.fold.targets.measurements import Measurement
from tinymesh.fold.targets.subjects import Subject

if TYPE_CHECKING:
    from tinymesh.fold.features.context_reader import ContextReader


@frozen(eq=False, kw_only=True)
class FeatureSpec:
    """The statistics from which a model's inputs are computed, and the names of those inputs.

    Attributes:
        time_scale: A typical gap in seconds.
        one_hot: `[categories + 1, len(one_hot_names)]`: the indicators of each category, then of an unknown one.
        node_embedding_rows: The embedding row of each node, then of an unknown one.
        category_embedding_rows: The same for categories.
        has_plan: Whether any training query had a planned value.
        time_resolution: Training times are multiples of this many ticks. Cutoffs are rounded up to it.
        max_node_age: The longest time in training, in seconds, for which one node had no event.
        max_idle_time: The longest time in training, in seconds, for which no node had an event.
        timetable_expires: Whether a query after the last scheduled time has no plan, and a status that says so.
        hop_time_scale: A multiple of the median duration of an actor's transition, in seconds.
        hop_scaler: Standardizes the logarithm of such durations.
        feature_names: For each of `events`, `queries` and `candidates`, the names of the feature functions.
        column_names: The names of the columns that those functions return.
    """

    context_reader: ContextReader
    schema: Schema
    label_definition: LabelDefinition
    distribution: Distribution
    vocabulary: Names
    anchor: Anchor
    link_function: LinkFunction
    time_scale: float
    value_scaler: RobustScaler
    covariate_scaler: RobustScaler
    one_hot_names: tuple[str, ...]
    one_hot: BoolArray
    node_embedding_rows: Int64Array
    category_embedding_rows: Int64Array = field(factory=lambda: np.zeros(1, np.int64))
    has_plan: bool
    time_resolution: int = 1
    max_node_age: float = float("inf")
    max_idle_time: float = float("inf")
    timetable: Timetable | None = None
    timetable_expires: bool = True
    hop_time_scale: float | None = None
    hop_scaler: RobustScaler | None = None
    feature_names: Mapping[str, tuple[str, ...]] = field(factory=frozendict)
    column_names: Mapping[str, tuple[str, ...]] = field(factory=frozendict)

    @cached_property
    def subject(self) -> Subject:
        """What each query is about."""
        return self.label_definition.subject

    @cached_property
    def measurement(self) -> Measurement:
        """What each event contributes to its node's history."""
        return self.label_definition.measurement

    @cached_property
    def actor_time_scale(self) -> float:
        """The scale of actors' durations, in seconds."""
        hop_time_scale = self.hop_time_scale or self.context_reader.max_age / self.schema.ticks_per_second / 4
        return self.measurement.choose_actor_time_scale(self.time_scale, hop_time_scale)

    @property
    def needs_plan(self) -> bool:
        """Whether each query must supply its plan, since the model reads one and has no timetable."""
        return self.has_plan and self.timetable is None

    @property
    def embedding_count(self) -> int:
        """The number of rows in the embedding table."""
        return int(max(self.node_embedding_rows.max(), self.category_embedding_rows.max())) + 1

    @property
    def candidate_count(self) -> int:
        """The number of actors that each query reads."""
        return self.context_reader.candidate_count

    @cached_property
    def timetable_end(self) -> float:
        """The last scheduled time in seconds; infinite if there is no timetable that expires."""
        return float(self.timetable.time.max()) if self.timetable and self.timetable_expires else float("inf")

    def mark_expired(self, queries: Queries) -> BoolArray:
        """Return a mask of the `queries` whose cutoff is after `timetable_end`."""
        return queries.cutoff / self.schema.ticks_per_second > self.timetable_end

    def attach_plan(self, queries: Queries, observation: LastObservation | None, actor: Int64Array) -> Queries:
        """Return `queries` with the timetable's plan, if there is a timetable. `actor` has the timetable's codes."""
        if self.timetable is None:
            return queries
        now = queries.cutoff / self.schema.ticks_per_second
        plan = self.label_definition.compute_plan(self.timetable, now, queries.node, actor, observation)
        # Feeds reuse trip ids, so an expired timetable would match an actor to its trip on an earlier day.
        is_hidden = queries.unusual | self.mark_expired(queries)
        return evolve(queries, plan=np.where(is_hidden[:, None], np.nan, plan))

    def prepare_queries(self, queries: Queries, observation: LastObservation | None, actor: Int64Array) -> Queries:
        """Return `queries` at the node that the subject resolves, and with `attach_plan` applied."""
        queries = self.subject.locate_queries(queries, observation, len(self.vocabulary.nodes))
        return self.attach_plan(queries, observation, actor)

    def rescale_ticks(self, ticks_per_second: int) -> FeatureSpec:
        """Return this spec for a clock with at least `ticks_per_second`."""
        if (factor := ticks_per_second // self.schema.ticks_per_second) <= 1:
            return self
        return evolve(
            self,
            schema=evolve(self.schema, ticks_per_second=ticks_per_second),
            context_reader=self.context_reader.rescale_ticks(factor),
            anchor=self.anchor.rescale_ticks(factor),
            time_resolution=self.time_resolution * factor,
        )
