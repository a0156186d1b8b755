"""The number that each event contributes to its node's history: its gap, or its first value."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import override

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, FloatArray, Int64Array, fill_nan
from tinymesh.fold.common.time_encoding import encode_log_duration
from tinymesh.fold.distributions.link_function import LinkFunction
from tinymesh.fold.index.columns import Events
from tinymesh.fold.index.event_deltas import Gaps
from tinymesh.fold.records import Arrival


@frozen
class Measurement(ABC):
    """Measures events in bulk and one at a time. A gap is *valid* if it has no tie and is at most `max_gap` seconds."""

    max_gap: float

    def mark_valid_gaps(self, events: Events, gaps: Gaps, ticks_per_second: int) -> BoolArray:
        """Return a mask of the `events` that end a valid gap."""
        is_untied = (gaps.previous != NULL_INDEX) & ~gaps.tied & ~gaps.after_tie & ~events.masked
        is_valid: BoolArray = is_untied & (gaps.ticks > 0) & (gaps.ticks / ticks_per_second <= self.max_gap)
        return is_valid

    def has_valid_gap(self, arrival: Arrival, ticks_per_second: int) -> bool:
        """Return `mark_valid_gaps` for one `arrival`."""
        if arrival.tied or arrival.after_tie or arrival.event.masked:
            return False
        return 0 < (arrival.gap or 0) / ticks_per_second <= self.max_gap

    @abstractmethod
    def measure_events(self, events: Events, gaps: Gaps, ticks_per_second: int) -> FloatArray:
        """Return the measurement of each of `events`, or NaN if it has none."""

    @abstractmethod
    def measure_arrival(self, arrival: Arrival, ticks_per_second: int) -> float:
        """Return `measure_events` for one `arrival`."""

    @abstractmethod
    def get_gap_seconds(
        self, measurements: FloatArray, gap_ticks: Int64Array, ticks_per_second: int, time_scale: float
    ) -> FloatArray:
        """Return the gap of each event as a cell receives it. `time_scale` replaces an unmeasured gap."""

    @abstractmethod
    def encode_duration(self, seconds: FloatArray, link: LinkFunction, time_scale: float) -> FloatArray:
        """Return the gaps or ages `seconds` as a model input."""

    @abstractmethod
    def encode_waits(self, waits: Mapping[str, FloatArray], link: LinkFunction) -> dict[str, FloatArray]:
        """Return named estimates of the wait as model inputs, or nothing if they are not in the labels' unit."""

    @abstractmethod
    def choose_actor_time_scale(self, time_scale: float, hop_time_scale: float) -> float:
        """Return the scale of actors' durations: the nodes' `time_scale` or the actors' `hop_time_scale`."""


@frozen
class GapMeasurement(Measurement):
    """An event measures the seconds since its node's previous event."""

    @override
    def measure_events(self, events: Events, gaps: Gaps, ticks_per_second: int) -> FloatArray:
        return np.where(self.mark_valid_gaps(events, gaps, ticks_per_second), gaps.ticks / ticks_per_second, np.nan)

    @override
    def measure_arrival(self, arrival: Arrival, ticks_per_second: int) -> float:
        return (arrival.gap or 0) / ticks_per_second if self.has_valid_gap(arrival, ticks_per_second) else np.nan

    @override
    def get_gap_seconds(
        self, measurements: FloatArray, gap_ticks: Int64Array, ticks_per_second: int, time_scale: float
    ) -> FloatArray:
        return fill_nan(measurements, time_scale)

    @override
    def encode_duration(self, seconds: FloatArray, link: LinkFunction, time_scale: float) -> FloatArray:
        return link.standardize_values(seconds)

    @override
    def encode_waits(self, waits: Mapping[str, FloatArray], link: LinkFunction) -> dict[str, FloatArray]:
        return {name: fill_nan(link.standardize_values(seconds), 0) for name, seconds in waits.items()}

    @override
    def choose_actor_time_scale(self, time_scale: float, hop_time_scale: float) -> float:
        return time_scale


@frozen
class ValueMeasurement(Measurement):
    """An event measures its first value."""

    @override
    def measure_events(self, events: Events, gaps: Gaps, ticks_per_second: int) -> FloatArray:
        if not events.values.shape[1]:
            return np.full(len(events), np.nan)
        first_values = events.values[:, 0]
        return np.where(events.masked, np.nan, first_values)

    @override
    def measure_arrival(self, arrival: Arrival, ticks_per_second: int) -> float:
        if arrival.event.masked:
            return np.nan
        value = arrival.value
        return float((*value, np.nan)[0] if isinstance(value, tuple) else value)

    @override
    def get_gap_seconds(
        self, measurements: FloatArray, gap_ticks: Int64Array, ticks_per_second: int, time_scale: float
    ) -> FloatArray:
        return gap_ticks / ticks_per_second

    @override
    def encode_duration(self, seconds: FloatArray, link: LinkFunction, time_scale: float) -> FloatArray:
        return encode_log_duration(seconds, time_scale)

    @override
    def encode_waits(self, waits: Mapping[str, FloatArray], link: LinkFunction) -> dict[str, FloatArray]:
        return {}

    @override
    def choose_actor_time_scale(self, time_scale: float, hop_time_scale: float) -> float:
        return hop_time_scale
