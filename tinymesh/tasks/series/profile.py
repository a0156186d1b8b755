"""A hierarchical seasonal profile of counts, fitted so that no training row's profile contains its label."""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
from attrs import frozen

from tinymesh.fold.baselines.seasonal import PhaseTable
from tinymesh.fold.common.array_ops import FloatArray, Int64Array, argsort_stable, mark_run_starts
from tinymesh.fold.common.cross_fitting import TimeFolds, assign_interleaved_folds, group_rows_by_fold
from tinymesh.tasks.series.decayed_sums import DECAY_FACTORS, compute_decayed_sums
from tinymesh.tasks.series.tables import ProfileSpec

DAY_TYPE_RATIO = 1.15
"""Days of the period whose mean totals differ by at most this factor have the same day type."""

PRIOR_COUNTS = (1.0, 6.0, 6.0, 10.0, 30.0)
"""The pseudo-count that shrinks each grouping toward the next coarser one."""

PRIMARY_GROUPING = 3
"""The index of the grouping that is the profile. The ratios of the other groupings to it are features."""

PARTS_PER_DAY = 8
SMOOTHING_COUNT = 0.01
CV_FOLD_COUNT = 24
PROFILE_CACHE_SIZE = 4


def assign_day_types(phase_sums: FloatArray, sample_counts: FloatArray, steps_per_day: int) -> Int64Array:
    """Return a type code for each day of the period, by clustering the mean totals of the days.

    `phase_sums` and `sample_counts` have shape `[period, nodes]`.
    """
    day_index = np.arange(len(phase_sums)) // steps_per_day
    steps_by_day = np.maximum(np.bincount(day_index, sample_counts.mean(1)), 1)
    mean_totals = np.bincount(day_index, phase_sums.sum(1)) / steps_by_day
    order = np.argsort(mean_totals, kind="stable")
    day_types = np.zeros(len(mean_totals), np.int64)
    sorted_totals = mean_totals[order]
    is_new_type = sorted_totals[1:] > DAY_TYPE_RATIO * sorted_totals[:-1]
    day_types[order[1:]] = np.cumsum(is_new_type)
    return day_types


def sum_within_groups(values: FloatArray, group_codes: Int64Array | None) -> FloatArray:
    """Replace each row of `values` with the sum over its group. If `group_codes` is None, each row is a group."""
    if group_codes is None:
        return values
    order = argsort_stable(group_codes)
    group_sums = np.empty_like(values)
    for rows in np.split(order, np.flatnonzero(mark_run_starts(group_codes[order]))[1:]):
        group_sums[rows] = values[rows].sum(0)
    return group_sums


def estimate_expected_counts(
    phase_sums: FloatArray, sample_counts: FloatArray, day_types: Int64Array, steps_per_day: int
) -> FloatArray:
    """Return the `[groupings, period, nodes]` expected counts, from the coarsest grouping to the finest.

    Each estimate is the previous one times a shrunken ratio of observed to expected counts. A node's phases are
    grouped all together, by part of day, by step of day, by day type and step of day, and individually.
    """
    phase = np.arange(len(phase_sums))
    step_of_day = phase % steps_per_day
    step_of_day_type = day_types[phase // steps_per_day] * steps_per_day + step_of_day
    part_of_day = step_of_day * PARTS_PER_DAY // steps_per_day
    groupings = (np.zeros_like(phase), part_of_day, step_of_day, step_of_day_type, None)

    expected = _estimate_network_mean(phase_sums, sample_counts, step_of_day_type)
    estimates = []
    for group_codes, prior_count in zip(groupings, PRIOR_COUNTS, strict=True):
        observed_total = sum_within_groups(phase_sums, group_codes) + prior_count
        expected_total = sum_within_groups(expected * sample_counts, group_codes) + prior_count
        expected = expected * observed_total / expected_total
        estimates.append(expected)
    return np.array(estimates)


def _estimate_network_mean(phase_sums: FloatArray, sample_counts: FloatArray, group_codes: Int64Array) -> FloatArray:
    """Return the `[period, 1]` smoothed mean count per node in the group of each phase."""
    mean_sums = phase_sums.mean(1, keepdims=True)
    mean_samples = sample_counts.mean(1, keepdims=True)
    prior_sum = SMOOTHING_COUNT * mean_sums.sum() / max(mean_samples.sum(), 1)
    group_sums = sum_within_groups(mean_sums, group_codes) + prior_sum
    group_samples = sum_within_groups(mean_samples, group_codes) + SMOOTHING_COUNT
    return np.asarray(group_sums / group_samples + SMOOTHING_COUNT**2)


@frozen(eq=False)
class Profile:
    """The `[groupings, period, nodes]` expected counts that were fitted on a subset of the training steps."""

    expected_counts: FloatArray

    @property
    def period(self) -> int:
        """The length of the profile in steps."""
        return int(self.expected_counts.shape[1])

    def get_expected_counts(self, steps: Int64Array) -> FloatArray:
        """Return the `[steps, nodes]` expected counts of the primary grouping."""
        return np.asarray(self.expected_counts[PRIMARY_GROUPING, steps % self.period])

    def get_alternative_counts(self, steps: Int64Array) -> list[FloatArray]:
        """Return the `[steps, nodes]` expected counts of each grouping other than the primary one."""
        phase = steps % self.period
        return [counts[phase] for index, counts in enumerate(self.expected_counts) if index != PRIMARY_GROUPING]

    def compute_expected_sums(self, cutoffs: Int64Array) -> FloatArray:
        """Return the decayed sums at `cutoffs` of a series that equals the profile from step 0."""
        cutoff = cutoffs[:, None, None]
        phase = cutoff % self.period
        # The contributions of the complete periods before the cutoff form a geometric series.
        phase_decay = DECAY_FACTORS**phase
        cutoff_decay = DECAY_FACTORS**cutoff
        period_decay = DECAY_FACTORS**self.period
        period_weight = (phase_decay - cutoff_decay) / (1 - period_decay)
        return np.asarray(self._period_sums[phase.ravel()] + period_weight * self._period_sums[-1])

    @cached_property
    def _period_sums(self) -> FloatArray:
        return compute_decayed_sums(self.expected_counts[PRIMARY_GROUPING], 0)


class ProfileEstimator:
    """Fits the profiles of a `ProfileSpec` on demand, and selects the profile that each step may use."""

    def __init__(self, spec: ProfileSpec) -> None:
        self.spec = spec
        self._training_length = len(spec.history)
        self._time_folds = TimeFolds.from_blocks(self._training_length, spec.steps_per_day, CV_FOLD_COUNT)
        self._get_profile = lru_cache(PROFILE_CACHE_SIZE)(self._fit_profile)

    def iterate_query_profiles(self, steps: Int64Array) -> Iterator[tuple[Int64Array, Profile]]:
        """Yield indices into `steps` with their cross-fitted profile, which excludes the day of each step."""
        for cv_fold, rows in group_rows_by_fold(self._assign_cv_folds(steps)):
            yield rows, self._get_profile(self._training_length, cv_fold)

    def iterate_event_profiles(self, steps: Int64Array) -> Iterator[tuple[Int64Array, Profile | None]]:
        """Yield indices into `steps` with a profile of earlier days, or None for the first days.

        Memory propagates an event to all later queries, so its profile must not contain their labels.
        The profile is refitted at most `CV_FOLD_COUNT` times within the training steps.
        """
        if not self.spec.options.causal_event_profiles:
            yield from self.iterate_query_profiles(steps)
            return
        for end_step, rows in group_rows_by_fold(self._time_folds.find_expanding_ends(steps)):
            yield rows, self._get_profile(end_step, CV_FOLD_COUNT) if end_step else None

    def impute_counts(self, steps: Int64Array) -> FloatArray:
        """Return the `[steps, nodes]` replacements for missing counts.

        After training they are the phase means. Those contain training labels, so a training step uses its
        training count instead, or 0 if that is missing.
        """
        counts = self._phase_means[steps % self.spec.period]
        is_training = steps < self._training_length
        counts[is_training] = np.nan_to_num(self.spec.history[steps[is_training]])
        return counts

    @cached_property
    def _phase_means(self) -> FloatArray:
        phase_sums, sample_counts = self._sum_by_phase(np.arange(self._training_length))
        return PhaseTable.from_totals(phase_sums.T, sample_counts.T).means.T

    def _assign_cv_folds(self, steps: Int64Array) -> Int64Array:
        return assign_interleaved_folds(steps, self._training_length, self.spec.steps_per_day, CV_FOLD_COUNT)

    def _fit_profile(self, end_step: int, held_out_fold: int) -> Profile:
        """Fit a profile on the steps before `end_step` that are not in `held_out_fold`."""
        steps = np.arange(end_step)
        totals = self._sum_by_phase(steps[self._assign_cv_folds(steps) != held_out_fold])
        day_type_totals = totals if self.spec.options.cross_fit_day_types else self._sum_by_phase(steps)
        day_types = assign_day_types(*day_type_totals, self.spec.steps_per_day)
        return Profile(estimate_expected_counts(*totals, day_types, self.spec.steps_per_day))

    def _sum_by_phase(self, steps: Int64Array) -> tuple[FloatArray, FloatArray]:
        """Return the sum and the number of non-missing counts of `steps` by phase, each `[period, nodes]`."""
        history = self.spec.history
        period_count = -(-self._training_length // self.spec.period)
        counts = np.full((period_count * self.spec.period, history.shape[1]), np.nan)
        counts[steps] = history[steps]
        counts_by_period = counts.reshape(period_count, self.spec.period, -1)
        is_observed = ~np.isnan(counts_by_period)
        return counts_by_period.sum(0, where=is_observed), is_observed.sum(0, dtype=np.float64)
