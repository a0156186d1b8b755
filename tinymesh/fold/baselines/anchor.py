"""The anchor forecast: seasonal medians, blended with a timetable and with persistence."""

from collections.abc import Iterator, Sequence

import numpy as np
from attrs import evolve, field, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    append_sentinel_row,
    argsort_stable,
    fill_nan,
    find_sorted,
    gather_rows,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.common.cross_fitting import TimeFolds
from tinymesh.fold.common.time_units import HOUR, WEEK
from tinymesh.fold.index.columns import Names, Queries, compute_sort_key

BIN_HOURS = (1, 2, 4)
MIN_SUPPORTS = (4, 16, 64)
BLEND_WEIGHTS = np.linspace(0, 1, 21)
NO_FOLDS = TimeFolds(np.zeros(0, np.int64))


@frozen(eq=False)
class AnchorSamples:
    """Labeled queries, with the `category` and the measurement, `persistence`, of each node's latest event.

    Cross-fitting holds a row out of the folds from its outcome's first cutoff to its `label_time`.
    """

    queries: Queries
    category: Int64Array
    persistence: FloatArray
    target: FloatArray
    label_time: Int64Array


def find_first_cutoffs(queries: Queries, label_time: Int64Array) -> Int64Array:
    """Return, for each query, the earliest cutoff among `queries` with the same node and `label_time`."""
    outcome_keys = compute_sort_key(queries.node, label_time)
    order = argsort_stable(outcome_keys)
    starts, lengths = get_run_bounds(mark_run_starts(outcome_keys[order]))
    first_cutoffs = np.empty_like(label_time)
    first_cutoffs[order] = np.repeat(np.minimum.reduceat(queries.cutoff[order], starts), lengths)
    return first_cutoffs


def find_last_cutoffs(queries: Queries, label_time: Int64Array) -> Int64Array:
    """Return, for each query, the latest cutoff among `queries` with the same node and `label_time`."""
    return -find_first_cutoffs(evolve(queries, cutoff=-queries.cutoff), label_time)


@frozen(eq=False)
class GroupMedians:
    """The count and the median of each key's labels in each fold's training rows, shaped `[folds, keys]`."""

    keys: Int64Array
    counts: Int64Array
    medians: FloatArray

    @classmethod
    def from_labels(cls, keys: Int64Array, sorted_labels: FloatArray, masks: Sequence[BoolArray]) -> GroupMedians:
        """Group the ascending `sorted_labels` by `keys`, once for each of the training `masks`."""
        order = argsort_stable(keys)
        keys = keys[order]
        labels = append_sentinel_row(sorted_labels[order], np.nan)
        starts, _ = get_run_bounds(mark_run_starts(keys))
        counts = []
        medians = []
        for mask in masks:
            sorted_mask = mask[order]
            rows = append_sentinel_row(np.flatnonzero(sorted_mask), NULL_INDEX)
            count = np.add.reduceat(sorted_mask, starts, dtype=np.int64)
            offsets = np.cumsum(count) - count
            lower = labels[rows[offsets + (count - 1) // 2]]
            upper = labels[rows[offsets + count // 2]]
            counts.append(count)
            medians.append(lower + (upper - lower) / 2)
        return cls(keys[starts], np.array(counts), np.array(medians))

    def build_table(self, min_support: int, key_count: int, default: FloatArray | float) -> FloatArray:
        """Return medians shaped `[folds, key_count + 1]`, with `default` below `min_support` and for unknown keys."""
        table = np.full((len(self.counts), key_count + 1), default)
        table[:, self.keys] = np.where(self.counts >= min_support, self.medians, default)
        table[:, key_count:] = default
        return table


@frozen(eq=False)
class SeasonalMedian:
    """Training medians by node and time-of-week bin, falling back to the node, the category and the global median.

    Each table is `[folds + 1, keys + 1]`, with NaN below `support` labels and a last column for unknown keys.
    A query in a cross-fitting fold reads medians that exclude every label that was pending during that fold.
    A query after `cv_fold_ends` reads the last row, which uses all labels.
    """

    bin_hours: int
    support: int
    cells: Int64Array
    by_cell: FloatArray = field(converter=np.atleast_2d)
    by_node: FloatArray = field(converter=np.atleast_2d)
    by_category: FloatArray = field(converter=np.atleast_2d)
    cv_fold_ends: Int64Array = NO_FOLDS.ends

    @classmethod
    def fit_samples(cls, train: AnchorSamples, validation: AnchorSamples, vocabulary: Names) -> SeasonalMedian:
        """Select the bin width and support by MAE on `validation`, or by cross-fitting if that is empty."""
        cv_folds = TimeFolds.from_quantiles(train.queries.cutoff, round_up=True)
        grid = SeasonalMedianGrid.from_samples(train, vocabulary)
        if not len(validation.target):
            return min(grid.fit_models(cv_folds), key=lambda model: model.compute_mae(train))
        best_model = min(grid.fit_models(NO_FOLDS), key=lambda model: model.compute_mae(validation))
        return next(grid.fit_models(cv_folds, [best_model.bin_hours], [best_model.support]))

    @property
    def in_sample(self) -> SeasonalMedian:
        """The model without cross-fitting, in which every query reads the medians of all training labels."""
        return SeasonalMedian(
            self.bin_hours, self.support, self.cells, self.by_cell[-1], self.by_node[-1], self.by_category[-1]
        )

    def compute_forecast(self, queries: Queries, category: Int64Array) -> FloatArray:
        """Return the most specific median that has enough support for each of `queries`."""
        cv_fold = TimeFolds(self.cv_fold_ends).find_folds(queries.cutoff)

        def gather_medians(table: FloatArray, keys: Int64Array) -> FloatArray:
            return gather_rows(table, cv_fold, np.minimum(keys, table.shape[1] - 1))

        cell_index = find_sorted(self.cells, encode_cell(queries, self.bin_hours))
        fallback = fill_nan(gather_medians(self.by_node, queries.node), gather_medians(self.by_category, category))
        return fill_nan(gather_medians(self.by_cell, cell_index), fallback)

    def compute_mae(self, samples: AnchorSamples) -> float:
        """Return the mean absolute error on `samples`."""
        return float(np.abs(self.compute_forecast(samples.queries, samples.category) - samples.target).mean())


@frozen(eq=False)
class SeasonalMedianGrid:
    """Training samples sorted by label, from which a `SeasonalMedian` is fitted for each hyperparameter pair."""

    queries: Queries
    labels: FloatArray
    category: Int64Array
    first_cutoff: Int64Array
    label_time: Int64Array
    vocabulary: Names

    @classmethod
    def from_samples(cls, samples: AnchorSamples, vocabulary: Names) -> SeasonalMedianGrid:
        """Sort `samples` by label, and map a missing category to the code after those of `vocabulary`."""
        order = np.argsort(samples.target)
        category = samples.category[order]
        return cls(
            queries=samples.queries[order],
            labels=samples.target[order],
            category=np.where(category == NULL_INDEX, len(vocabulary.categories), category),
            first_cutoff=find_first_cutoffs(samples.queries, samples.label_time)[order],
            label_time=samples.label_time[order],
            vocabulary=vocabulary,
        )

    def fit_models(
        self, cv_folds: TimeFolds, bin_widths: Sequence[int] = BIN_HOURS, min_supports: Sequence[int] = MIN_SUPPORTS
    ) -> Iterator[SeasonalMedian]:
        """Yield a model, cross-fitted on `cv_folds`, for each of `bin_widths` in hours and each of `min_supports`."""
        masks = cv_folds.create_purged_masks(self.first_cutoff, self.label_time)
        node_medians = GroupMedians.from_labels(self.queries.node, self.labels, masks)
        category_medians = GroupMedians.from_labels(self.category, self.labels, masks)
        global_medians = np.array([[np.median(self.labels[mask] if mask.any() else self.labels)] for mask in masks])
        for bin_hours in bin_widths:
            cells = GroupMedians.from_labels(encode_cell(self.queries, bin_hours), self.labels, masks)
            for min_support in min_supports:
                keep_mask = cells.counts[-1] >= min_support
                cell_count = int(keep_mask.sum())
                cell_medians = GroupMedians(
                    np.arange(cell_count), cells.counts[:, keep_mask], cells.medians[:, keep_mask]
                )
                yield SeasonalMedian(
                    bin_hours=bin_hours,
                    support=min_support,
                    cells=cells.keys[keep_mask],
                    by_cell=cell_medians.build_table(min_support, cell_count, np.nan),
                    by_node=node_medians.build_table(min_support, len(self.vocabulary.nodes), np.nan),
                    by_category=category_medians.build_table(
                        min_support, len(self.vocabulary.categories), global_medians
                    ),
                    cv_fold_ends=cv_folds.ends,
                )


def encode_cell(queries: Queries, bin_hours: int) -> Int64Array:
    """Return one code for each query's node and time-of-week bin of `bin_hours` hours."""
    return queries.node * (WEEK // HOUR) + queries.local % WEEK // (bin_hours * HOUR)


@frozen(eq=False)
class Anchor:
    """The forecast whose residual the learned arms predict.

    It blends `seasonal_median` with the timetable by `plan_weight`, which has an entry for each category and a last
    one for unknown categories. It then blends the result with persistence by `persistence_weight`.
    """

    seasonal_median: SeasonalMedian
    plan_weight: FloatArray
    persistence_weight: float = 0.0

    @classmethod
    def fit_samples(
        cls, train: AnchorSamples, validation: AnchorSamples, vocabulary: Names, *, fit_persistence: bool = False
    ) -> Anchor:
        """Fit the medians, and then the weights by MAE on `train`. `persistence_weight` needs `fit_persistence`."""
        seasonal_median = SeasonalMedian.fit_samples(train, validation, vocabulary)
        anchor = cls(seasonal_median, fit_plan_weights(seasonal_median, train, len(vocabulary.categories)))
        if not fit_persistence:
            return anchor
        _, forecast = anchor.compute_forecasts(train.queries, train.category, train.persistence)
        errors = [
            np.abs(blend_forecasts(forecast, train.persistence, weight) - train.target).mean()
            for weight in BLEND_WEIGHTS
        ]
        return evolve(anchor, persistence_weight=float(BLEND_WEIGHTS[np.argmin(errors)]))

    def rescale_ticks(self, factor: int) -> Anchor:
        """Return the anchor for a clock with `factor` times as many ticks per second."""
        cv_fold_ends = self.seasonal_median.cv_fold_ends * factor
        return evolve(self, seasonal_median=evolve(self.seasonal_median, cv_fold_ends=cv_fold_ends))

    def compute_forecasts(
        self, queries: Queries, category: Int64Array, persistence: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the seasonal median and the anchor forecast of each of `queries`."""
        median = self.seasonal_median.compute_forecast(queries, category)
        plan_weight = gather_rows(self.plan_weight, np.minimum(category, len(self.plan_weight) - 1))
        forecast = blend_forecasts(median, queries.plan[:, 0], plan_weight)
        if self.persistence_weight:
            forecast = blend_forecasts(forecast, persistence, self.persistence_weight)
        return median, forecast


def fit_plan_weights(seasonal_median: SeasonalMedian, train: AnchorSamples, category_count: int) -> FloatArray:
    """Return the timetable weight with the lowest error on `train` for each category, and 0 for unknown ones."""
    rows = np.flatnonzero(~np.isnan(train.queries.plan[:, 0]) & (train.category != NULL_INDEX))
    queries = train.queries[rows]
    category = train.category[rows]
    median = seasonal_median.in_sample.compute_forecast(queries, category)

    def sum_errors(weight: float) -> FloatArray:
        errors = np.abs(blend_forecasts(median, queries.plan[:, 0], weight) - train.target[rows])
        return np.bincount(category, errors, category_count + 1)

    best_index: Int64Array = np.argmin([sum_errors(weight) for weight in BLEND_WEIGHTS], 0)
    return BLEND_WEIGHTS[best_index]


def blend_forecasts(base: FloatArray, alternative: FloatArray, weight: FloatArray | float) -> FloatArray:
    """Interpolate from `base` toward `alternative` by `weight`, keeping `base` where `alternative` is NaN."""
    return fill_nan(base + weight * (alternative - base), base)
