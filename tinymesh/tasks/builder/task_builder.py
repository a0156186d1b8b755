"""The last stage of building a task: combine its data, baselines and study design into a `Task`."""

from collections.abc import Callable, Mapping

import numpy as np
from attrs import evolve

from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray, Int64Array
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.evaluation.metrics import SelectionCriteria, Slicing
from tinymesh.fold.index.columns import Names
from tinymesh.fold.task import Task
from tinymesh.tasks.builder.baselines import FittedBaselines
from tinymesh.tasks.builder.task_data import TaskData

MAX_CATEGORY_SLICES = 64


def create_task(
    title: str,
    data: TaskData,
    fitted_baselines: FittedBaselines,
    settings: Settings,
    facts: Mapping[str, Json],
    resplit: Callable[[tuple[int, int]], Task],
    *,
    learned_arms: tuple[str, ...] | None = None,
    selection_criteria: SelectionCriteria | None = None,
    slicings: Mapping[str, Slicing] | None = None,
    permutation_groups: Int64Array | None = None,
    tables: Mapping[str, FloatArray] = frozendict(),
    simulated: bool = False,
) -> Task:
    """Return the task of `data`. Each keyword is the `Task` field of that name; None means its default for `data`."""
    definition = data.label_definition
    labeled = data.labeled
    assert labeled.row is not None
    return Task(
        title=title,
        schema=data.schema,
        label_definition=definition,
        distribution=data.choose_distribution(),
        censoring=labeled.censoring,
        baseline_event_probability=fitted_baselines.event_probability,
        events=data.events,
        is_training_event=data.partition.is_training_event,
        vocabulary=data.vocabulary,
        queries=evolve(labeled.queries, plan=fitted_baselines.plan),
        target=labeled.labels,
        label_time=labeled.label_time,
        split=data.partition.split.astype(np.int8),
        row=labeled.row.astype(np.int32),
        time_resolution=data.training_timeline.time_resolution,
        clock=data.training_timeline.clock,
        boundaries=data.partition.boundaries,
        resplit=resplit,
        relation=data.relation,
        permutation_groups=data.relation.label_components() if permutation_groups is None else permutation_groups,
        anchor=fitted_baselines.anchor,
        anchor_forecast=fitted_baselines.baselines.anchor_forecast,
        baseline_forecasts=fitted_baselines.baselines.forecasts,
        unavailable=fitted_baselines.baselines.unavailable,
        timetable=fitted_baselines.timetable,
        learned_arms=data.list_arms() if learned_arms is None else learned_arms,
        settings=settings,
        class_names=labeled.classes,
        slicings=choose_slicings(data, fitted_baselines.category) if slicings is None else slicings,
        facts={**facts, **data.counts},
        unit=definition.unit,
        selection_criteria=selection_criteria or data.choose_criteria(),
        tables=tables,
        simulated=simulated,
    )


def choose_slicings(data: TaskData, category: Int64Array) -> dict[str, Slicing]:
    """Return the slicings of the labels in `data`, after one by `category` if there are none or actors are named."""
    slicings = data.labeled.slicings
    if slicings and not data.mark_named_training_queries().any():
        return dict(slicings)
    return {"category": slice_by_category(data.vocabulary, category), **slicings}


def slice_by_category(vocabulary: Names, category: Int64Array) -> Slicing:
    """Slice by `category`. Those after the first `MAX_CATEGORY_SLICES` of `vocabulary` share one slice."""
    labels = list(map(format_category, vocabulary.categories[:MAX_CATEGORY_SLICES]))
    is_other = (category == NULL_INDEX) | (category >= len(labels))
    return Slicing(np.where(is_other, len(labels), category).astype(np.int8), (*labels, "(other)"))


def format_category(values: tuple[str, ...]) -> str:
    """Return the slice label for one combination of category `values`."""
    if not values:
        return "all"
    return " / ".join(values) if any(values) else "(empty)"
