"""The `Task` record, which data sources build and the shell studies."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import ArrayLike, NDArray

from tinymesh.fold.baselines.anchor import Anchor
from tinymesh.fold.baselines.forecast import BaselineForecast
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Float32Array,
    FloatArray,
    Int64Array,
    IntArray,
    mask_to_indexer,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import USER_PREFIX
from tinymesh.fold.config.schema import Schema
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.distributions.label_types import LabelType
from tinymesh.fold.evaluation.metrics import Forecast, SelectionCriteria, Slicing
from tinymesh.fold.evaluation.splits import SPLITS, TEST, TRAIN, count_splits
from tinymesh.fold.index.columns import Clock, Events, Names, Queries
from tinymesh.fold.relations import Relation
from tinymesh.fold.targets import LabelDefinition
from tinymesh.fold.targets.labeled_queries import Censoring, LabeledQueries


@frozen(eq=False, repr=False, kw_only=True)
class Task:
    """Events, labeled queries, edges and baselines: all that a study needs.

    Attributes:
        is_training_event: A mask of the `events` that anything may be fitted to.
        vocabulary: The nodes and categories of the training split, which have the lowest codes.
        target: `[queries]`: the labels. Class labels index `class_names`, which start with `classes`.
        label_time: The tick at which each label became known.
        split: Each query's index into `("train", "validation", "test")`.
        row: Each query's index before the task sorted them.
        permutation_groups: The group of each node of `vocabulary`, within which permuted controls relabel it.
        anchor_forecast: The `anchor`'s forecast for each query.
        baseline_forecasts: The arms that need no training, by label.
        learned_arms: The labels of the arms that can be trained.
        facts: Provenance and counts, which a study writes to its protocol.
        time_resolution: Training times are multiples of this many ticks.
        boundaries: The ticks at which validation and the test start.
        resplit: Builds the task again for other `boundaries`.
        censoring: The durations and censoring times, if labels can be censored. A censored `target` is NaN.
        baseline_event_probability: Then also the Kaplan-Meier probability that each query's event ever occurs.
        tables: Arrays that saved models keep for their source.
    """

    title: str
    schema: Schema
    label_definition: LabelDefinition
    distribution: Distribution
    events: Events
    is_training_event: BoolArray
    vocabulary: Names
    queries: Queries
    target: FloatArray
    label_time: Int64Array
    split: IntArray
    row: IntArray
    relation: Relation
    permutation_groups: Int64Array
    anchor: Anchor
    anchor_forecast: FloatArray
    baseline_forecasts: Mapping[str, BaselineForecast]
    learned_arms: tuple[str, ...]
    slicings: Mapping[str, Slicing]
    facts: Mapping[str, Json]
    clock: Clock
    time_resolution: int = 1
    boundaries: tuple[int, int] = (0, 0)
    resplit: Callable[[tuple[int, int]], Task] | None = None
    unit: str = "s"
    unavailable: Mapping[str, str] = field(factory=frozendict)
    selection_criteria: SelectionCriteria = SelectionCriteria()
    settings: Settings = field(factory=Settings)
    tables: Mapping[str, FloatArray] = field(factory=frozendict)
    simulated: bool = False
    timetable: Timetable | None = None
    class_names: tuple[str, ...] = ()
    censoring: Censoring | None = None
    baseline_event_probability: Float32Array | None = None

    def __repr__(self) -> str:
        origin = "simulated events" if self.simulated else "events"
        split_sizes = ", ".join(f"{name} {count:,}" for name, count in count_splits(self.split).items())
        node_count = len(self.events.names.nodes)
        return f"Task({self.title!r}, {len(self.events):,} {origin} at {node_count:,} nodes; targets: {split_sizes})"

    @property
    def label_type(self) -> LabelType:
        """How labels and forecasts are represented and scored."""
        return self.distribution.label_type

    @property
    def classes(self) -> tuple[str, ...]:
        """The class of each column of a forecast's probabilities; empty if the labels are numbers."""
        return self.label_type.classes

    @property
    def controls(self) -> tuple[str, ...]:
        """The relations that run as controls beside a custom arm."""
        return self.label_definition.subject.controls

    @property
    def default_arm(self) -> str:
        """The arm that `fit` trains unless another is named."""
        return "actor/true" if "actor/true" in self.learned_arms else "memory/true"

    @property
    def user_arms(self) -> list[str]:
        """The labels of the arms that `with_arm` added."""
        return [arm for arm, forecast in self.baseline_forecasts.items() if "own" in forecast.metadata]

    def get_split_rows(self, split: int) -> Int64Array:
        """Return the indexes of the queries in `split`."""
        return np.flatnonzero(self.split == split)

    def rebuild_with_boundaries(self, boundaries: tuple[int, int]) -> Task:
        """Return this task with validation and the test starting at `boundaries`, and with everything refitted."""
        if self.resplit is None:
            raise InputError(f"the task {self.title!r} cannot be split again, since its resplit is None")
        return evolve(
            self.resplit(boundaries),
            title=self.title,
            unit=self.unit,
            settings=self.settings,
            selection_criteria=self.selection_criteria,
        )

    def truncate_test(self, end: int) -> Task:
        """Return this task without the test queries whose cutoff is at or after tick `end`."""
        rows = mask_to_indexer((self.split != TEST) | (self.queries.cutoff < end))
        return evolve(
            self,
            queries=self.queries[rows],
            target=self.target[rows],
            label_time=self.label_time[rows],
            split=self.split[rows],
            row=self.row[rows],
            censoring=self.censoring and self.censoring[rows],
            baseline_event_probability=None
            if self.baseline_event_probability is None
            else self.baseline_event_probability[rows],
            anchor_forecast=self.anchor_forecast[rows],
            baseline_forecasts={
                arm: evolve(forecast, index=forecast.index[rows]) for arm, forecast in self.baseline_forecasts.items()
            },
            slicings={name: evolve(slicing, codes=slicing.codes[rows]) for name, slicing in self.slicings.items()},
        )

    def get_labeled(self, rows: Int64Array | BoolArray | slice) -> LabeledQueries:
        """Return the queries in `rows` with their labels."""
        censoring = self.censoring and self.censoring[rows]
        return LabeledQueries(self.queries[rows], self.target[rows], self.label_time[rows], censoring=censoring)

    def attach_censoring(self, forecast: Forecast, rows: Int64Array) -> Forecast:
        """Return the `forecast` of `rows` with what censored metrics need. A point forecast is given an event."""
        if self.censoring is None or self.baseline_event_probability is None:
            return forecast
        forecast = evolve(forecast, censoring_time=self.censoring.limit[rows])
        if forecast.unconditional_median is not None:
            return forecast
        median = np.where(self.baseline_event_probability[rows] > 0.5, forecast.prediction, np.inf)
        return evolve(forecast, unconditional_median=np.where(forecast.is_covered, median, np.nan))

    def estimate_pending_count(self) -> float:
        """Return the expected number of censored training labels whose events are still to come."""
        if self.baseline_event_probability is None:
            return 0.0
        return float(self.baseline_event_probability[np.isnan(self.target) & (self.split == TRAIN)].sum())

    def count_leaked_rows(self, seen: NDArray[np.object_]) -> int:
        """Return the number of queries whose split here is later than the one in which a model has `seen` them."""
        return int(sum(((seen == name) & (self.split > code)).sum() for code, name in enumerate(SPLITS)))

    def with_arm(self, name: str, predictions: ArrayLike, *, baseline: bool = False) -> Task:
        """Return this task with your predictions as one more arm.

        Args:
            name: The arm is the challenger `user/<name>`, or with `baseline` is called `name`.
            predictions: `[queries]`, in the order of `table()`. For classes, `[queries, classes]` probabilities; for
                two classes, the second one's probability suffices. Training rows are never read, and test rows only
                when the test is opened.
            baseline: Whether challengers must beat this arm, instead of competing with it.

        Raises:
            InputError: If `name` is taken, or `predictions` have the wrong shape, are invalid on a held-out row, or
                come from a model that has seen held-out labels.
        """
        label = name if baseline else USER_PREFIX + name
        if not name or label in self.baseline_forecasts or (baseline and "/" in name):
            raise InputError(f"name must be a new name, and have no slash for a baseline, got {name!r}")
        seen = getattr(predictions, "seen", None)
        values = self._parse_predictions(name, predictions)
        if seen is not None and (leaked_count := self.count_leaked_rows(seen)):
            raise InputError(
                f"arm {name!r} has seen the labels of {leaked_count:,} held-out rows: fit it on this task's splits"
            )
        forecast = BaselineForecast.from_array(values, own=True)
        return evolve(self, baseline_forecasts={**self.baseline_forecasts, label: forecast})

    def table(self) -> dict[str, NDArray[np.generic]]:
        """Return the queries as columns, in the task's order.

        Returns:
            `row` (the index in any table of queries that the task was made from), `node`, `cutoff` in ticks, `split`
            and `target`; also `actor` and `ahead` if queries have them. If labels can be censored, such a row has a
            missing `target`, and `censored_at` is the duration that it had reached.
        """
        names = self.events.names
        columns: dict[str, NDArray[np.generic]] = {
            "row": self.row.astype(np.int64),
            "node": np.array(names.nodes, object)[self.queries.node],
            "cutoff": self.queries.cutoff.copy(),
            "split": np.array(SPLITS, object)[self.split],
            "target": self.label_type.format_labels(self.target, self.class_names),
        }
        if self.censoring is not None:
            columns["censored_at"] = np.where(np.isnan(self.target), self.censoring.limit, np.nan)
        if (self.queries.actor != NULL_INDEX).any():
            columns["actor"] = np.array([*names.actors, None], object)[self.queries.actor]
        if self.queries.ahead.any():
            columns["ahead"] = self.queries.ahead.copy()
        return columns

    def _parse_predictions(self, name: str, predictions: ArrayLike) -> FloatArray:
        """Return the `predictions` of arm `name` as an array, after validating every held-out row."""
        try:
            numbers = np.array(predictions, np.float64)
        except TypeError, ValueError:
            raise InputError(f"arm {name!r} needs numbers as predictions; for classes, their probabilities") from None
        values, is_valid = self.label_type.parse_predictions(numbers, len(self.target))
        if len(invalid_rows := np.flatnonzero(~is_valid & (self.split != TRAIN))):
            row = invalid_rows[0]
            raise InputError(
                f"arm {name!r} has {values[row]} for {SPLITS[self.split[row]]} query {row}, "
                f"not {self.label_type.valid_prediction}"
            )
        return values
