"""The features of an event, which are a cell's inputs."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array, gather_rows
from tinymesh.fold.common.time_encoding import encode_linear_duration, encode_log_duration, encode_signed_duration
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.registry import Columns, FeatureRegistry, split_columns


@frozen(eq=False)
class EventContext:
    """What earlier events say of each event. `gap`, `delay` and `hop` are ticks, and `values` is `[events, width]`.

    `hop` and its reach `edge` are `NULL_INDEX` if the actor has no earlier event.
    """

    measurement: FloatArray
    gap: Int64Array
    delay: Int64Array
    values: FloatArray
    hop: Int64Array
    edge: Int64Array

    @classmethod
    def create_empty(cls, spec: FeatureSpec) -> Self:
        """Return a context with no rows and the widths of `spec`."""
        ticks = np.zeros(0, np.int64)
        return cls(np.zeros(0), ticks, ticks, np.zeros((0, spec.value_scaler.width)), ticks, ticks)

    def get_gap_seconds(self, spec: FeatureSpec) -> FloatArray:
        """Return each event's gap at its node, as the measurement of `spec` defines it."""
        ticks_per_second = spec.schema.ticks_per_second
        return spec.measurement.get_gap_seconds(self.measurement, self.gap, ticks_per_second, spec.time_scale)


EVENT_FEATURES = FeatureRegistry[EventContext]("events")


@EVENT_FEATURES.register_feature("gap")
def encode_gap(spec: FeatureSpec, events: EventContext) -> Columns:
    """Encode the time since the node's last event. This must be the first column, which `TimeEncodedCell` reads."""
    return {"gap": spec.measurement.encode_duration(events.get_gap_seconds(spec), spec.link_function, spec.time_scale)}


@EVENT_FEATURES.register_feature("gap_linear", requires=["actors"])
def encode_linear_gap(spec: FeatureSpec, events: EventContext) -> Columns:
    """Encode the gap on a linear scale, and whether the event has a measurement."""
    return {
        "gap_linear": encode_linear_duration(events.get_gap_seconds(spec), spec.time_scale),
        "exact": ~np.isnan(events.measurement),
    }


@EVENT_FEATURES.register_feature("hop", requires=["actors", "node_history"])
def encode_hop(spec: FeatureSpec, events: EventContext) -> Columns:
    """Encode the duration of the actor's transition, and its excess over the reach edge's median."""
    ticks_per_second = spec.schema.ticks_per_second
    seconds = events.hop / ticks_per_second
    has_edge = events.edge != NULL_INDEX
    median_ticks = gather_rows(spec.context_reader.get_reach().edge_statistics[1], events.edge)
    excess = (seconds - median_ticks / ticks_per_second) * has_edge
    return {
        "hop": encode_log_duration(seconds, spec.actor_time_scale) * (events.hop != NULL_INDEX),
        "hop_expected": has_edge,
        "hop_excess": encode_signed_duration(excess, spec.actor_time_scale),
    }


@EVENT_FEATURES.register_feature("wide_hop", requires=["wide_hops", "hop_scaler"])
def encode_wide_hop(spec: FeatureSpec, events: EventContext) -> Columns:
    """Encode the transition's duration on a scale from seconds to weeks, and whether the actor's run starts here."""
    assert spec.hop_scaler is not None
    seconds = np.where(events.hop == NULL_INDEX, np.nan, events.hop / spec.schema.ticks_per_second)
    return {"wide_hop": spec.hop_scaler(np.log1p(seconds)[:, None])[:, 0], "begins": events.hop == NULL_INDEX}


@EVENT_FEATURES.register_feature("delay", requires=["ingestion_delay"])
def encode_delay(spec: FeatureSpec, events: EventContext) -> Columns:
    """Encode the time from the event until it became known."""
    return {"delay": encode_signed_duration(events.delay / spec.schema.ticks_per_second, spec.time_scale)}


@EVENT_FEATURES.register_feature("values", requires=["values"])
def encode_values(spec: FeatureSpec, events: EventContext) -> Columns:
    """Standardize the event's values."""
    return split_columns("value", spec.value_scaler(events.values))


@EVENT_FEATURES.register_feature("missing_values", requires=["missing_values"])
def mark_missing_values(spec: FeatureSpec, events: EventContext) -> Columns:
    """Mark each of the event's values that is NaN."""
    return split_columns("missing_value", np.isnan(events.values))
