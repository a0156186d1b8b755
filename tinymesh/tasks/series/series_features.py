"""Conversion of a series to events and queries, for all steps at once (batch) or one step at a time (stream)."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import FloatArray, Int64Array, mask_to_indexer
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.time_units import DAY
from tinymesh.fold.index.columns import Events, Names, Queries
from tinymesh.tasks.series.decayed_sums import (
    DECAY_TIME_CONSTANTS,
    MAX_DECAY_STEPS,
    DecayedSums,
    compute_decayed_sums,
)
from tinymesh.tasks.series.profile import PRIOR_COUNTS, SMOOTHING_COUNT, Profile, ProfileEstimator
from tinymesh.tasks.series.tables import ProfileSpec

NETWORK_RATIO_COUNT = 3
"""The number of time constants, from the shortest, for which the ratio over all nodes is a feature."""

NODE_PRIOR_COUNT = 3.0
NETWORK_PRIOR_COUNT = 30.0
RATIO_FEATURE_COUNT = len(PRIOR_COUNTS) - 1 + len(DECAY_TIME_CONSTANTS) + NETWORK_RATIO_COUNT


def create_step_events(node_names: tuple[str, ...], first_step: int, values: FloatArray) -> Events:
    """Create an event for each cell of the `[steps, nodes, channels]` `values` whose first channel is not NaN."""
    step, node = np.divmod(np.arange(len(values) * len(node_names)), len(node_names))
    observed_rows = mask_to_indexer(~np.isnan(values[..., 0].ravel()))
    event_values = values.reshape(-1, values.shape[2])[observed_rows]
    time = step[observed_rows] + first_step
    return Events.from_columns(Names(node_names), time, node[observed_rows], values=event_values)


def create_step_queries(first_cutoff: int, cutoff_count: int, node_count: int, horizon: int) -> Queries:
    """Create a query for each cutoff, node and step ahead, in that sort order."""
    cutoff, node, lead = np.indices((cutoff_count, node_count, horizon)).reshape(3, -1)
    return Queries.from_columns(cutoff + first_cutoff, node, ahead=lead + 1 if horizon > 1 else None)


class SeriesFeaturizer:
    """Computes event and query features that compare counts with the seasonal profile of the training steps."""

    def __init__(self, profile_spec: ProfileSpec, node_names: tuple[str, ...], horizon: int) -> None:
        self.node_names = node_names
        self.horizon = horizon
        self._spec = profile_spec
        self._estimator = ProfileEstimator(profile_spec)

    def featurize_series(self, values: FloatArray, first_step: int = 0) -> tuple[Events, Queries]:
        """Return the events of the `[steps, nodes]` `values` from `first_step`, and the queries after each step."""
        events, state = self.advance_steps(self.create_initial_sums(first_step), values)
        return events, self.build_queries(state.drop_first())

    def compute_clock_seconds(self, cutoff: Int64Array) -> Int64Array:
        """Convert `cutoff` from steps to local seconds, so that a day of the series is 86,400 seconds."""
        return cutoff * DAY // self._spec.steps_per_day

    def create_initial_sums(self, first_step: int) -> DecayedSums:
        """Return the state before a series that starts at `first_step` of the training grid."""
        training_length = len(self._spec.history)
        if 0 <= first_step <= training_length:
            profile_step = first_step
        else:
            profile_step = training_length + (first_step - training_length) % self._spec.period
        zero_sums = np.zeros((1, len(DECAY_TIME_CONSTANTS), len(self.node_names)))
        return self.skip_steps(DecayedSums(first_step - profile_step, 0, zero_sums), profile_step)

    def skip_steps(self, state: DecayedSums, step_count: int) -> DecayedSums:
        """Return `state` after `step_count` missing steps. Only the last `MAX_DECAY_STEPS` are imputed."""
        ignored_count = max(step_count - MAX_DECAY_STEPS, 0)
        steps = np.arange(state.profile_step + ignored_count, state.profile_step + step_count)
        sums = compute_decayed_sums(self._estimator.impute_counts(steps), 0 if ignored_count else state.sums[0])
        return DecayedSums(state.cutoff + ignored_count, state.profile_step + ignored_count, sums).take_last()

    def advance_steps(self, state: DecayedSums, values: FloatArray) -> tuple[Events, DecayedSums]:
        """Return the events of the next `[steps, nodes]` `values`, and the sums before each step and after the last."""
        if (values < 0).any():
            raise InputError(
                f"series values must be non-negative because the training steps are counts, got {np.nanmin(values)}"
            )
        steps = state.profile_step + np.arange(len(values))
        is_missing = np.isnan(values)
        counts = np.where(is_missing, self._estimator.impute_counts(steps), values) if is_missing.any() else values
        expected = np.empty(counts.shape)
        for rows, profile in self._estimator.iterate_event_profiles(steps):
            expected[rows] = counts[rows] if profile is None else profile.get_expected_counts(steps[rows])
        pearson_residual = (counts - expected) / np.sqrt(expected + 0.5)
        log_expected = np.log(expected + SMOOTHING_COUNT)
        channels = np.stack([values, pearson_residual, log_expected, compute_network_log_ratio(counts, expected)], 2)
        events = create_step_events(self.node_names, state.cutoff, channels)
        return events, evolve(state, sums=compute_decayed_sums(counts, state.sums[0]))

    def build_queries(self, state: DecayedSums) -> Queries:
        """Return the queries at each cutoff of `state`. A query's plan is the expected count at its target step."""
        shape = (len(state.sums), len(self.node_names), self.horizon)
        cutoff_index, lead = np.divmod(np.arange(len(state.sums) * self.horizon), self.horizon)
        cutoffs = state.profile_step + cutoff_index
        target_steps = cutoffs + lead
        lead_features = self._compute_lead_features(target_steps, lead)
        plan = np.full((*shape, 2), np.nan)
        covariates = np.empty((*shape, RATIO_FEATURE_COUNT + lead_features.shape[1]))
        covariates[cutoff_index, :, lead, RATIO_FEATURE_COUNT:] = lead_features[:, None]
        for rows, profile in self._estimator.iterate_query_profiles(target_steps):
            ratios = compute_ratio_features(profile, state.sums[cutoff_index[rows]], cutoffs[rows], target_steps[rows])
            covariates[cutoff_index[rows], :, lead[rows], :RATIO_FEATURE_COUNT] = ratios
            plan[cutoff_index[rows], :, lead[rows], 0] = profile.get_expected_counts(target_steps[rows])
        queries = create_step_queries(state.cutoff, *shape)
        return evolve(
            queries,
            local=self.compute_clock_seconds(queries.cutoff),
            known=covariates.reshape(len(queries), -1),
            plan=plan.reshape(-1, 2),
        )

    def _compute_lead_features(self, target_steps: Int64Array, lead: Int64Array) -> FloatArray:
        """Encode the `lead` in steps and the target's time of day. There are no columns if `horizon` is 1."""
        if self.horizon == 1:
            return np.zeros((len(target_steps), 0))
        steps_per_day = self._spec.steps_per_day
        angle = target_steps % steps_per_day * (2 * np.pi / steps_per_day)
        return np.stack([np.log1p(lead), 1 / (1 + lead), np.sin(angle), np.cos(angle)], 1)


def compute_ratio_features(
    profile: Profile, observed_sums: FloatArray, cutoffs: Int64Array, target_steps: Int64Array
) -> FloatArray:
    """Return `[cutoffs, nodes, RATIO_FEATURE_COUNT]` log ratios to `profile`.

    The numerators are its other groupings at `target_steps`, then `observed_sums` per node and over all nodes.
    """
    expected = profile.get_expected_counts(target_steps)
    alternatives = profile.get_alternative_counts(target_steps)
    expected_sums = profile.compute_expected_sums(cutoffs)
    ratios = [
        *(compute_log_ratio(alternative, expected, SMOOTHING_COUNT) for alternative in alternatives),
        *compute_log_ratio(observed_sums, expected_sums, NODE_PRIOR_COUNT).swapaxes(0, 1),
        *compute_network_log_ratio(observed_sums, expected_sums).swapaxes(0, 1)[:NETWORK_RATIO_COUNT],
    ]
    return np.stack(ratios, 2)


def compute_log_ratio(observed: FloatArray, expected: FloatArray, prior_count: float) -> FloatArray:
    """Return `log(observed / expected)`, shrunk toward zero by adding `prior_count` to both."""
    return np.log((observed + prior_count) / (expected + prior_count))


def compute_network_log_ratio(observed: FloatArray, expected: FloatArray) -> FloatArray:
    """Return the log ratio of the totals over the last (node) axis, broadcast to the shape of `observed`."""
    log_ratio = compute_log_ratio(observed.sum(-1), expected.sum(-1), NETWORK_PRIOR_COUNT)
    return np.broadcast_to(log_ratio[..., None], observed.shape)
