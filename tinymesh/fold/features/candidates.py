"""The features of each candidate actor of a query. The values of an absent candidate are undefined."""

from typing import Self

import numpy as np
from attrs import frozen

from tinymesh.fold.common.array_ops import BoolArray, Float32Array, FloatArray, Int64Array, fill_nan, gather_rows
from tinymesh.fold.common.time_encoding import encode_linear_duration, encode_log_duration, encode_signed_duration
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.features.registry import Columns, FeatureRegistry, split_columns

PRESENT_COLUMN = 0
"""Whether the candidate exists."""
ESTIMATE_COLUMN = 1
"""The residual of the anchor that the candidate implies."""


@frozen(eq=False)
class CandidateObservations:
    """The last event of each candidate, as `[queries, candidates]` arrays.

    `age` is in ticks, `edge` is the reach edge to the query's node, and `passed` counts later visitors of the
    candidate's location. `latest_inputs` has the event's features on a third axis.
    """

    is_present: BoolArray
    edge: Int64Array
    age: Int64Array
    passed: Int64Array
    category: Int64Array
    measurement: FloatArray
    latest_inputs: Float32Array

    @classmethod
    def create_empty(cls, spec: FeatureSpec) -> Self:
        """Return observations with no rows and the widths of `spec`."""
        codes = np.zeros((0, spec.candidate_count), np.int64)
        latest_inputs = np.zeros((*codes.shape, len(spec.column_names["events"])), np.float32)
        return cls(codes > 0, codes, codes, codes, codes, np.zeros(codes.shape), latest_inputs)


@frozen(eq=False)
class CandidateContext:
    """`observations` with their reach edges' statistics in seconds, and the label `estimate` that each implies."""

    query: QueryContext
    observations: CandidateObservations
    probability: FloatArray
    travel_time: FloatArray
    travel_range: FloatArray
    departure_time: FloatArray
    age: FloatArray
    overdue: FloatArray
    remaining: FloatArray
    estimate: FloatArray | None

    @classmethod
    def from_observations(cls, spec: FeatureSpec, query: QueryContext, observations: CandidateObservations) -> Self:
        """Look up the edges. An actor is assumed to advance until its next event is overdue."""
        ticks_per_second = spec.schema.ticks_per_second
        edge_statistics = spec.context_reader.get_reach().edge_statistics
        probability, *tick_columns = (gather_rows(column, observations.edge) for column in edge_statistics)
        travel_time, travel_range, departure_time = (ticks / ticks_per_second for ticks in tick_columns)
        age = observations.age / ticks_per_second
        moving_time = np.minimum(age, departure_time)
        remaining = np.maximum(travel_time - moving_time, 0)
        estimate = spec.label_definition.estimate_from_candidate(remaining, query.get_elapsed_seconds(spec)[:, None])
        overdue = age - moving_time
        return cls(
            query,
            observations,
            probability,
            travel_time,
            travel_range,
            departure_time,
            age,
            overdue,
            remaining,
            estimate,
        )


CANDIDATE_FEATURES = FeatureRegistry[CandidateContext]("candidates")


@CANDIDATE_FEATURES.register_feature("guess", requires=["candidates"])
def encode_estimate(spec: FeatureSpec, context: CandidateContext) -> Columns:
    """Return `PRESENT_COLUMN` and `ESTIMATE_COLUMN`."""
    if context.estimate is None:
        residual = 0 * context.remaining
    else:
        residual = spec.link_function.compute_residual(context.estimate, context.query.anchor[:, None])
    return {"present": context.observations.is_present, "guess": residual}


@CANDIDATE_FEATURES.register_feature("timing", requires=["candidates"])
def encode_timing(spec: FeatureSpec, context: CandidateContext) -> Columns:
    """Encode the candidate's remaining travel time and the age of its last event."""
    time_scale = spec.actor_time_scale
    return {
        "remaining": encode_log_duration(context.remaining, time_scale),
        "remaining_linear": encode_linear_duration(context.remaining, time_scale),
        "due": encode_signed_duration(context.travel_time - context.age, time_scale),
        "overdue": encode_signed_duration(context.overdue, time_scale),
        "age": encode_signed_duration(context.age, time_scale),
    }


@CANDIDATE_FEATURES.register_feature("reach", requires=["candidates"])
def encode_reach_edge(spec: FeatureSpec, context: CandidateContext) -> Columns:
    """Encode the training statistics of the edge from the candidate's location to the query's node."""
    return {
        "chance": context.probability,
        "spread": encode_signed_duration(context.travel_range, spec.actor_time_scale),
        "leave": encode_signed_duration(context.departure_time, spec.actor_time_scale),
    }


@CANDIDATE_FEATURES.register_feature("standing", requires=["candidates"])
def encode_relative_position(spec: FeatureSpec, context: CandidateContext) -> Columns:
    """Encode the overtaking count, category match, excess of its last gap over its estimate, and candidate rank."""
    observations = context.observations
    zeros = 0 * context.remaining
    is_known_category = observations.category < len(spec.vocabulary.categories)
    gap_excess = zeros if context.estimate is None else fill_nan(observations.measurement - context.estimate, 0)
    return {
        "passed": observations.passed,
        "same_category": (observations.category == context.query.category[:, None]) & is_known_category,
        "leader_excess": encode_signed_duration(gap_excess, spec.actor_time_scale),
        "rank": np.log1p(np.arange(zeros.shape[-1])) + zeros,
    }


@CANDIDATE_FEATURES.register_feature("latest", requires=["actors"])
def get_latest_inputs(spec: FeatureSpec, context: CandidateContext) -> Columns:
    """Return the features of the candidate's last event."""
    return split_columns("latest", context.observations.latest_inputs)
