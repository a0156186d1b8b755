"""The features of a query at a node, which a head receives beside the memory states and the candidates."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import Float32Array, FloatArray, Int64Array, fill_nan, gather_rows
from tinymesh.fold.common.time_encoding import encode_linear_duration, encode_log_duration, encode_signed_duration
from tinymesh.fold.common.time_units import DAY, get_weekday
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.registry import Columns, FeatureRegistry, split_columns
from tinymesh.fold.index.actor_history import ActorFeatures
from tinymesh.fold.index.columns import Queries

NEIGHBOR_RADIUS_FACTOR = 4
"""A time-of-day neighbor is at most this many time scales from the query's time of day."""
SATURDAY, SUNDAY = 5, 6


@frozen(eq=False)
class QueryContext:
    """What `queries` read at their nodes, with the `seasonal` and `anchor` forecasts.

    `category`, `persistence`, `age` and `latest_inputs` describe the node's last event. `upstream` and `upstream_age`
    are the weighted means over its incoming messages. Ages are ticks, and NaN if there is no such event.
    """

    queries: Queries
    category: Int64Array
    persistence: FloatArray
    age: FloatArray
    latest_inputs: Float32Array
    upstream: FloatArray
    upstream_age: FloatArray
    seasonal: FloatArray
    anchor: FloatArray
    actor_features: ActorFeatures | None = None

    @classmethod
    def from_reads(
        cls,
        spec: FeatureSpec,
        queries: Queries,
        category: Int64Array,
        persistence: FloatArray,
        age: FloatArray,
        latest_inputs: Float32Array,
        upstream: FloatArray,
        upstream_age: FloatArray,
        actor_features: ActorFeatures | None = None,
    ) -> Self:
        """Add the forecasts of the anchor in `spec`. An anchor in `actor_features` takes precedence."""
        seasonal, anchor = spec.anchor.compute_forecasts(queries, category, persistence)
        if actor_features is not None:
            anchor = fill_nan(actor_features.anchor, anchor)
        return cls(
            queries, category, persistence, age, latest_inputs, upstream, upstream_age, seasonal, anchor, actor_features
        )

    @classmethod
    def create_empty(cls, spec: FeatureSpec) -> Self:
        """Return a context with no rows and the widths of `spec`."""
        codes = np.zeros(0, np.int64)
        numbers = np.zeros(0)
        queries = Queries.from_columns(codes, codes, known=np.zeros((0, spec.covariate_scaler.width)))
        latest_inputs = np.zeros((0, len(spec.column_names["events"])), np.float32)
        actor_features = spec.subject.create_empty_features(queries)
        return cls.from_reads(spec, queries, codes, numbers, numbers, latest_inputs, numbers, numbers, actor_features)

    def get_actor_features(self) -> ActorFeatures:
        """Return `actor_features`, which only queries about actors have."""
        assert self.actor_features is not None
        return self.actor_features

    def get_elapsed_seconds(self, spec: FeatureSpec) -> FloatArray:
        """Return the seconds since each node's last event; zero if it has none."""
        return fill_nan(self.age, 0) / spec.schema.ticks_per_second


QUERY_FEATURES = FeatureRegistry[QueryContext]("queries")


@QUERY_FEATURES.register_feature("baselines", requires=["node_baselines"])
def encode_baselines(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the baselines' forecasts, with the seasonal median in place of a missing one."""
    link = spec.link_function
    columns: Columns = {"temporal": link.encode_forecast(context.seasonal, context.anchor)}
    for name, forecast in ("plan", context.queries.plan[:, 0]), ("persistence", context.persistence):
        is_missing = np.isnan(forecast)
        columns[name] = link.encode_forecast(np.where(is_missing, context.seasonal, forecast), context.anchor)
        columns[f"has_{name}"] = ~is_missing
    return columns


@QUERY_FEATURES.register_feature("day_of_week", requires=["messages"])
def encode_day_of_week(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the weekday as a point on a circle."""
    angle = get_weekday(context.queries.local) * (2 * np.pi / 7)
    return {"weekday_sin": np.sin(angle), "weekday_cos": np.cos(angle)}


@QUERY_FEATURES.register_feature("weekend", requires=["actors"])
def encode_weekend(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Mark Saturday and Sunday."""
    weekday = get_weekday(context.queries.local)
    return {"saturday": weekday == SATURDAY, "sunday": weekday == SUNDAY}


@QUERY_FEATURES.register_feature("hour", requires=["daily_cycle"])
def encode_hour(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the time of day as a point on a circle."""
    angle = context.queries.local % DAY * (2 * np.pi / DAY)
    return {"hour_sin": np.sin(angle), "hour_cos": np.cos(angle)}


@QUERY_FEATURES.register_feature("categories", requires=["node_history"])
def encode_categories(spec: FeatureSpec, context: QueryContext) -> Columns:
    """One-hot encode the categories of the node's last event."""
    indicators = gather_rows(spec.one_hot, np.minimum(context.category, len(spec.one_hot) - 1))
    return dict(zip(spec.one_hot_names, indicators.T, strict=True))


@QUERY_FEATURES.register_feature("known", requires=["covariates"])
def encode_covariates(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Standardize the query's known covariates."""
    return split_columns("known", spec.covariate_scaler(context.queries.known))


@QUERY_FEATURES.register_feature("missing_known", requires=["missing_covariates"])
def mark_missing_covariates(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Mark each of the query's known covariates that is NaN."""
    return split_columns("missing_known", np.isnan(context.queries.known))


@QUERY_FEATURES.register_feature("anchor", requires=["linear_link"])
def encode_anchor(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the anchor, since a linear link encodes the other forecasts relative to it."""
    return {"anchor": spec.link_function.standardize_values(context.anchor)}


@QUERY_FEATURES.register_feature("age", requires=["arbitrary_cutoffs"])
def encode_age(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the time since the node's last event."""
    return {"age": fill_nan(encode_log_duration(context.age / spec.schema.ticks_per_second, spec.time_scale), 0)}


@QUERY_FEATURES.register_feature("time_of_day", requires=["candidates", "seasonal_labels"])
def encode_time_of_day_label(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the median label at this time of day on other days of the same type."""
    link = spec.link_function
    label, wait, offset = compute_neighbor_medians(spec, context.queries, context.queries.local)
    return {
        "has_habit": ~np.isnan(label),
        "habit": fill_nan(link.encode_forecast(label, context.anchor), 0),
        "habit_offset": fill_nan(encode_signed_duration(offset, spec.time_scale), 0),
        **spec.measurement.encode_waits({"habit_wait": wait, "plan_wait": context.queries.plan[:, 1]}, link),
    }


@QUERY_FEATURES.register_feature("usual_wait", requires=["candidates", "seasonal_gaps"])
def encode_time_of_day_wait(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the remainder of the median gap that followed the last event's time of day on other days."""
    elapsed = context.get_elapsed_seconds(spec)
    gap, wait, offset = compute_neighbor_medians(
        spec, context.queries, context.queries.local - elapsed.astype(np.int64)
    )
    columns = {
        "habit": spec.link_function.standardize_values(gap),
        "habit_offset": encode_signed_duration(offset, spec.time_scale),
        "habit_wait": spec.link_function.standardize_values(wait - elapsed),
        "habit_due": encode_signed_duration(wait - elapsed, spec.time_scale),
    }
    return {"has_habit": ~np.isnan(gap), **{name: fill_nan(column, 0) for name, column in columns.items()}}


def compute_neighbor_medians(spec: FeatureSpec, queries: Queries, local: Int64Array) -> FloatArray:
    """Return `[3, queries]`: the time-of-day neighbors' median label, wait and offset; NaN for unusual `queries`."""
    neighbors = spec.context_reader.get_time_of_day()
    medians = neighbors.compute_medians(queries.node, local, NEIGHBOR_RADIUS_FACTOR * spec.time_scale)
    return medians * np.where(queries.unusual, np.nan, 1.0)


@QUERY_FEATURES.register_feature("latest", requires=["actors", "node_history"])
def get_latest_inputs(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Return the features of the node's last event."""
    return split_columns("latest", context.latest_inputs)


@QUERY_FEATURES.register_feature("upstream", requires=["stateless_messages"])
def encode_upstream(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the mean of the neighbors' last measurements, for a model with no memory states."""
    upstream = spec.link_function.encode_forecast(context.upstream, context.anchor)
    return {"upstream": np.where(np.isnan(context.upstream_age), 0, upstream)}


@QUERY_FEATURES.register_feature("upstream_age", requires=["messages"])
def encode_upstream_age(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the mean age of the neighbors' messages, and whether there are any."""
    has_messages = ~np.isnan(context.upstream_age)
    seconds = context.upstream_age / spec.schema.ticks_per_second
    age = spec.measurement.encode_duration(seconds, spec.link_function, spec.time_scale)
    return {"upstream_age": np.where(has_messages, age, 0), "has_upstream": has_messages}


@QUERY_FEATURES.register_feature("waited", requires=["remaining_time"])
def encode_elapsed_time(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the time since the node's last event on a linear scale, and the remainder of its last gap."""
    elapsed = context.get_elapsed_seconds(spec)
    remainder = fill_nan(context.persistence - elapsed, 0)
    return {
        "waited": encode_linear_duration(elapsed, spec.time_scale),
        "gap_left": encode_signed_duration(remainder, 4 * spec.time_scale),
    }


@QUERY_FEATURES.register_feature("timetable", requires=["timetable"])
def encode_planned_wait(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the timetable's wait, and whether it has one."""
    wait = context.queries.plan[:, 1]
    return {
        "planned_wait": fill_nan(encode_log_duration(wait, spec.time_scale), 0),
        "has_planned_wait": ~np.isnan(wait),
    }
