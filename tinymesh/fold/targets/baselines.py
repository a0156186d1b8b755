"""The baseline forecasts that label definitions choose from."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from attrs import field, frozen

from tinymesh.fold.baselines.anchor import Anchor
from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.common.array_ops import FloatArray, Int32Array, Int64Array, fill_nan
from tinymesh.fold.evaluation.splits import TRAIN
from tinymesh.fold.index.actor_history import ActorFeatures
from tinymesh.fold.index.columns import Names
from tinymesh.fold.targets.labeled_queries import LabeledQueries


@frozen(eq=False)
class Baselines:
    """The baseline `forecasts` by arm, and why others are `unavailable`. Models predict the residual of the anchor."""

    forecasts: Mapping[str, BaselineForecast]
    anchor_forecast: FloatArray
    unavailable: Mapping[str, str] = field(factory=frozendict)


@frozen(eq=False, kw_only=True)
class BaselineContext:
    """The inputs of baselines. Each array has one row for each of the `labeled` queries.

    `persistence` is the last measurement at the query's node, `elapsed` seconds before the cutoff. `seasonal` and
    `anchor_forecast` are the two forecasts of `anchor`. `has_external_plan` says that the source supplies each
    query's plan itself, in place of a timetable.
    """

    labeled: LabeledQueries
    split: Int64Array
    vocabulary: Names
    persistence: FloatArray
    elapsed: FloatArray
    actor_features: ActorFeatures | None
    anchor: Anchor
    seasonal: FloatArray
    anchor_forecast: FloatArray
    has_timetable: bool
    has_external_plan: bool

    @cached_property
    def has_plan(self) -> bool:
        """Whether any query has a planned value."""
        return not np.isnan(self.labeled.queries.plan[:, 0]).all()

    @property
    def unavailable(self) -> dict[str, str]:
        """The reason that a timetable gives no `plan` baseline, if that is so."""
        if self.has_timetable and not self.has_plan:
            return {"plan": "the timetable forecasts none of these targets"}
        return {}

    @cached_property
    def _row_index(self) -> Int32Array:
        return np.arange(len(self.labeled), dtype=np.int32)

    def get_actor_features(self) -> ActorFeatures:
        """Return `actor_features`, which only queries about actors have."""
        assert self.actor_features is not None
        return self.actor_features

    def wrap_forecast(self, values: FloatArray) -> BaselineForecast:
        """Return one of `values` for each query as a baseline. NaN means no forecast."""
        return BaselineForecast(values, self._row_index)

    def fill_with_seasonal(self, values: FloatArray) -> BaselineForecast:
        """Return `values` as a baseline, with the seasonal median in place of NaN."""
        return self.wrap_forecast(fill_nan(values, self.seasonal))

    def create_plan_baseline(self) -> dict[str, BaselineForecast]:
        """Return the `plan` baseline, if any query has a plan."""
        return {"plan": self.wrap_forecast(self.labeled.queries.plan[:, 0])} if self.has_plan else {}

    def create_anchor_baselines(self) -> dict[str, BaselineForecast]:
        """Return `temporal`, any `plan`, and `anchor` if that blends `temporal` with another forecast."""
        median = self.anchor.seasonal_median
        temporal_metadata = {"bin_hours": median.bin_hours, "support": median.support}
        baselines = {"temporal": BaselineForecast(self.seasonal, self._row_index, temporal_metadata)}
        baselines |= self.create_plan_baseline()
        blends_plan = self.has_external_plan or self.has_plan
        if blends_plan or self.anchor.persistence_weight:
            category_names = map(" / ".join, self.vocabulary.categories)
            plan_weights = dict(zip(category_names, self.anchor.plan_weight.tolist(), strict=False))
            baselines["anchor"] = BaselineForecast(
                self.anchor_forecast,
                self._row_index,
                {"plan_weights": plan_weights if blends_plan else None, "carry": self.anchor.persistence_weight},
            )
        return baselines

    def create_frequency_baselines(self, class_count: int) -> dict[str, BaselineForecast]:
        """Return the class frequencies of the training labels: overall, and by node with one overall pseudo-count."""
        node = np.minimum(self.labeled.queries.node, len(self.vocabulary.nodes))
        is_train = (self.split == TRAIN) & ~np.isnan(self.labeled.labels)
        distinct_nodes, node_index = np.unique(node, return_inverse=True)
        cells = node_index[is_train] * class_count + self.labeled.labels[is_train].astype(np.int64)
        counts = np.bincount(cells, minlength=len(distinct_nodes) * class_count).reshape(-1, class_count)
        overall = (counts.sum(0, keepdims=True) + 1 / class_count) / (counts.sum() + 1)
        by_node = (counts + overall) / (counts.sum(1, keepdims=True) + 1)
        return {
            "frequency": BaselineForecast(overall, np.zeros(len(node), np.int64)),
            "by_node": BaselineForecast(by_node, node_index),
        }
