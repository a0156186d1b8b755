"""The features of a query about one named actor. They are registered after those of `queries`."""

import numpy as np

from tinymesh.fold.common.array_ops import FloatArray, fill_nan
from tinymesh.fold.common.time_encoding import encode_linear_duration, encode_log_duration, encode_signed_duration
from tinymesh.fold.common.time_units import DAY, get_weekday
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QUERY_FEATURES, QueryContext
from tinymesh.fold.features.registry import Columns, split_columns
from tinymesh.fold.targets.arrivals import LegColumn, estimate_remaining_seconds

LOG_PRIOR_PREFIX = "log_share"
"""The last columns with this prefix, one or more for each class, are added to a head's logits."""
FRIDAY = 4


def encode_anchor_residual(spec: FeatureSpec, context: QueryContext, forecast: FloatArray) -> FloatArray:
    """Return the compressed residual of `forecast` from the anchor; zero where `forecast` is NaN."""
    return np.nan_to_num(np.arcsinh(spec.link_function.compute_residual(np.maximum(forecast, 0), context.anchor)))


@QUERY_FEATURES.register_feature("leg", requires=["routes"])
def encode_leg(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the length of the actor's remaining route, and the other estimates of its duration."""
    actor = context.get_actor_features()
    summaries = actor.summaries
    hop_count = np.nan_to_num(summaries[:, LegColumn.HOPS])
    estimates = {"usual": LegColumn.MEDIAN, "latest": LegColumn.LATEST, "last_three": LegColumn.LAST_THREE}
    return {
        "routed": hop_count > 0,
        "remaining": spec.link_function.standardize_values(context.anchor),
        "hops": np.log1p(hop_count) - 1,
        "unseen_hops": np.nan_to_num(summaries[:, LegColumn.UNSEEN_HOPS]) / np.maximum(hop_count, 1),
        "scatter": encode_anchor_residual(spec, context, context.anchor + np.sqrt(summaries[:, LegColumn.VARIANCE])),
        **{
            name: encode_anchor_residual(spec, context, estimate_remaining_seconds(summaries, column, actor.age))
            for name, column in estimates.items()
        },
    }


@QUERY_FEATURES.register_feature("progress", requires=["routes"])
def encode_hop_progress(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the actor's progress through its current hop, and its expected headway at the query's node."""
    actor = context.get_actor_features()
    first_hop = actor.summaries[:, LegColumn.FIRST_HOP]
    hop_scale = 4 * (spec.link_function.offset or 1)
    headway = context.age / spec.schema.ticks_per_second + context.anchor
    columns = {
        "since_seen": encode_signed_duration(actor.age, hop_scale),
        "first_hop": encode_signed_duration(first_hop, hop_scale),
        "first_scatter": encode_signed_duration(actor.summaries[:, LegColumn.FIRST_HOP_RANGE], hop_scale),
        "overdue": encode_signed_duration(actor.age - first_hop, hop_scale),
        "passed_share": np.minimum(actor.age / (first_hop + hop_scale / 100), 3),
        "headway": encode_log_duration(headway, spec.time_scale),
    }
    return {name: np.nan_to_num(column) for name, column in columns.items()}


@QUERY_FEATURES.register_feature("planned", requires=["actor_plan", "timetable"])
def encode_plan(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the timetable's two forecasts."""
    return {
        f"planned{index}": encode_anchor_residual(spec, context, forecast)
        for index, forecast in enumerate(context.queries.plan.T)
    }


@QUERY_FEATURES.register_feature("office_hours", requires=["actor_timeline", "daily_cycle"])
def encode_working_hours(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode higher harmonics of the time of day, and the position in the working week."""
    day_fraction = context.queries.local % DAY / DAY
    columns: Columns = {}
    for harmonic in 2, 3:
        angle = 2 * np.pi * harmonic * day_fraction
        columns |= {f"hour_sin{harmonic}": np.sin(angle), f"hour_cos{harmonic}": np.cos(angle)}
    weekday = get_weekday(context.queries.local)
    return {**columns, "day_share": 4 * day_fraction - 2, "weekday": weekday / 3 - 1, "friday": weekday == FRIDAY}


@QUERY_FEATURES.register_feature("so_far", requires=["actor_timeline", "hop_scaler"])
def encode_run_length(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the number of events in the actor's run, and the time that they span."""
    assert spec.hop_scaler is not None
    actor = context.get_actor_features()
    elapsed = np.nan_to_num(actor.elapsed)
    return {
        "events_so_far": np.log1p(actor.event_count) - 1.5,
        "elapsed": spec.hop_scaler(np.log1p(elapsed)[:, None])[:, 0],
        "elapsed_linear": encode_linear_duration(elapsed, 2 * spec.time_scale),
    }


@QUERY_FEATURES.register_feature("stays", requires=["dwell_times"])
def encode_dwell_times(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the median dwell time at the actor's node, and the mean and range of the recent ones."""
    link = spec.link_function
    mean, value_range = np.nan_to_num(link.standardize_values(context.get_actor_features().summaries)).T
    return {"usual_stay": link.standardize_values(context.anchor), "recent_stay": mean, "recent_scatter": value_range}


@QUERY_FEATURES.register_feature("successors", requires=["successors"])
def encode_successors(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Encode the log shares of recent successors. These must end the head's columns: see `LOG_PRIOR_PREFIX`."""
    log_shares, latest_log_shares = np.split(np.log(context.get_actor_features().summaries), 2, 1)
    return split_columns(LOG_PRIOR_PREFIX, np.hstack([log_shares, (latest_log_shares - log_shares) / 2]))


@QUERY_FEATURES.register_feature("survival_origin", requires=["survival"])
def locate_survival_origin(spec: FeatureSpec, context: QueryContext) -> Columns:
    """Return the residual of the elapsed time. The output layer reads this last column, and the head does not."""
    elapsed = spec.distribution.get_elapsed_part(fill_nan(spec.context_reader.get_subject_age(spec, context), 0))
    return {"survival_origin": spec.distribution.locate_duration(elapsed, context.anchor, spec.link_function)}
