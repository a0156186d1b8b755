"""The MBTA next-headway task: its data source, splits and edges."""

from collections.abc import Mapping
from datetime import date, datetime
from functools import partial
from pathlib import Path

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import BoolArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.evaluation import splits
from tinymesh.fold.evaluation.metrics import SelectionCriteria, Slicing
from tinymesh.fold.index.columns import Events
from tinymesh.fold.relations import Relation
from tinymesh.fold.targets.label_builder import label_events
from tinymesh.fold.targets.label_definition import Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.fold.task import Task
from tinymesh.tasks.builder.baselines import fit_baselines
from tinymesh.tasks.builder.task_builder import create_task
from tinymesh.tasks.builder.task_data import Partition, TaskData
from tinymesh.tasks.io.download import resolve_data_directory
from tinymesh.tasks.io.ticks import TimeLike, create_local_clock, parse_split_boundaries
from tinymesh.tasks.io.timezones import get_timezone
from tinymesh.tasks.mbta.coverage import NO_PLAN_MESSAGE, report_dates
from tinymesh.tasks.mbta.downloads import download_missing_files, parse_service_dates
from tinymesh.tasks.mbta.files import TIMEZONE, list_service_dates
from tinymesh.tasks.mbta.headways import HEADWAY, SCHEMA, SubwayData, read_subway
from tinymesh.tasks.mbta.simulator import DEFAULT_DAY_COUNT, ensure_simulated_directory

SINGLE_DATE_BOUNDARY_HOURS = (16, 19)


@frozen(eq=False)
class SubwaySplit:
    """A `partition` of the events and queries, the mask of training moves, and the boundaries as facts."""

    partition: Partition
    is_training_move: BoolArray
    boundary_facts: Mapping[str, Json]


def mbta(
    data: str | Path | None = None,
    *,
    start: date | str | None = None,
    end: date | str | None = None,
    simulated_days: int | None = None,
    validation_from: TimeLike | None = None,
    test_from: TimeLike | None = None,
) -> Task:
    """Create the MBTA next-headway task.

    With `start` and `end`, the task covers those service dates, and missing files are downloaded. With only `data`,
    it covers every date in that directory. With neither, it uses the built-in simulated subway.

    Args:
        data: The data directory. For downloads, the default is `TINYMESH_DATA`, else the user's cache directory.
        start: The first service date.
        end: The last service date, inclusive.
        simulated_days: The number of simulated service dates, 28 by default.
        validation_from: The start of the validation split. By default, the dates are split 18 : 5 : 5.
        test_from: The start of the test split.

    Returns:
        A task that forecasts, one second after each departure, the headway in seconds until the lane's next one.

    Raises:
        InputError: If the arguments conflict, a file is invalid, or no service date is usable.
        DownloadError: If a required file cannot be downloaded.
    """
    has_dates = start is not None or end is not None
    if simulated_days is not None and (has_dates or data is not None):
        raise InputError(f"simulated_days={simulated_days} cannot be combined with data, start or end")
    if has_dates:
        directory = resolve_data_directory(data)
        service_dates = parse_service_dates(start, end)
        download_missing_files(directory, service_dates)
    else:
        day_count = DEFAULT_DAY_COUNT if simulated_days is None else simulated_days
        directory = ensure_simulated_directory(day_count) if data is None else Path(data).expanduser()
        service_dates = list_service_dates(directory)
    boundaries = parse_split_boundaries(SCHEMA, validation_from, test_from)
    subway = read_subway(directory, service_dates)
    if not len(subway.scheduled_events):
        report_dates(NO_PLAN_MESSAGE, subway.dates_without_plan)
    return build_headway_task(subway, boundaries)


def build_headway_task(subway: SubwayData, boundaries: tuple[int, int] | None) -> Task:
    """Build the task for `subway`, split at `boundaries` or, if that is None, by the default rule."""
    events = subway.events
    labeled, drop_counts = label_departures(subway)
    if boundaries is None and len(events.names.episodes) >= len(splits.SPLITS):
        split = split_by_date(subway, labeled)
    else:
        split = split_at_boundaries(subway, labeled, boundaries or compute_time_boundaries(events))
    relation = build_relation(subway.moves[split.is_training_move])
    data = TaskData.from_labels(SCHEMA, HEADWAY, events, labeled, split.partition, relation)
    settings = data.choose_settings()
    fitted_baselines = fit_baselines(data, settings.max_age, has_external_plan=True)
    unavailable = (
        {} if "plan" in fitted_baselines.baselines.forecasts else {"plan": "there is no Schedule for these dates"}
    )
    trunk_and_direction = [str(lane).rsplit(":", 2)[1:] for lane in data.vocabulary.nodes]
    return create_task(
        "Simulated subway headways" if subway.is_simulated else "MBTA subway headways",
        data,
        evolve(fitted_baselines, baselines=evolve(fitted_baselines.baselines, unavailable=unavailable)),
        settings,
        collect_facts(subway, split, labeled, drop_counts),
        partial(build_headway_task, subway),
        selection_criteria=SelectionCriteria(macro_slicing="route"),
        permutation_groups=np.unique(trunk_and_direction, axis=0, return_inverse=True)[1].ravel(),
        simulated=subway.is_simulated,
    )


def label_departures(subway: SubwayData) -> tuple[LabeledQueries, Mapping[str, int]]:
    """Return the labeled headway queries with their plan inputs and slicings, and the counts of dropped labels."""
    events = subway.events
    labels = label_events(HEADWAY, Timeline(events, create_local_clock(SCHEMA), SCHEMA.ticks_per_second))
    slicings = {
        "route": Slicing(events.category[labels.label_rows], tuple(route for (route,) in events.names.categories)),
        "schedule": Slicing(subway.is_resolved[labels.label_rows].astype(np.int64), ("unresolved", "resolved")),
    }
    queries = subway.add_plan_inputs(labels.labeled.queries)
    return evolve(labels.labeled, queries=queries, slicings=slicings), labels.drop_counts


def split_by_date(subway: SubwayData, labeled: LabeledQueries) -> SubwaySplit:
    """Assign whole service dates to the splits in the proportions 18 : 5 : 5."""
    events = subway.events
    date_splits = splits.split_by_episode(len(events.names.episodes))
    event_splits = date_splits[events.episode]
    validation_episode, test_episode = np.searchsorted(date_splits, [splits.VALIDATION, splits.TEST])
    validation_from = int(events.time[event_splits == splits.VALIDATION].min())
    test_from = int(events.time[event_splits == splits.TEST].min())
    return SubwaySplit(
        Partition(date_splits[labeled.queries.episode], event_splits == splits.TRAIN, (validation_from, test_from)),
        is_training_move=date_splits[subway.moves.episode] == splits.TRAIN,
        boundary_facts={
            "first_validation_date": events.names.episodes[validation_episode],
            "first_test_date": events.names.episodes[test_episode],
        },
    )


def split_at_boundaries(subway: SubwayData, labeled: LabeledQueries, boundaries: tuple[int, int]) -> SubwaySplit:
    """Split by time at `boundaries`, the starts of validation and test."""
    validation_from, test_from = boundaries
    return SubwaySplit(
        Partition.from_boundaries(subway.events, labeled, boundaries),
        is_training_move=subway.moves.time < validation_from,
        boundary_facts={"validation_from": validation_from, "test_from": test_from},
    )


def compute_time_boundaries(events: Events) -> tuple[int, int]:
    """Return the default boundaries: 18 : 5 : 5 of the time span for two dates, and fixed local hours for one."""
    if len(events.names.episodes) > 1:
        return splits.compute_default_boundaries(int(events.time.min()), int(events.time.max()))
    midnight = datetime.strptime(str(events.names.episodes[0]), "%Y%m%d").replace(tzinfo=get_timezone(TIMEZONE))
    validation_from, test_from = (int(midnight.replace(hour=hour).timestamp()) for hour in SINGLE_DATE_BOUNDARY_HOURS)
    return validation_from, test_from


def build_relation(moves: Events) -> Relation:
    """Return the edges between lanes, weighted by their counts in `moves`."""
    source = moves.values[:, 0].astype(np.int64)
    return Relation.from_codes(moves.names.nodes, source, moves.node, np.ones(len(moves)))


def collect_facts(
    subway: SubwayData, split: SubwaySplit, labeled: LabeledQueries, drop_counts: Mapping[str, int]
) -> dict[str, Json]:
    """Return the provenance and counts that `protocol.json` records."""
    return {
        "provider": "tinymesh's simulator" if subway.is_simulated else "MBTA LAMP, provided by MassDOT",
        "sources": subway.checksums,
        "service_dates": list(subway.events.names.episodes),
        "missing_dates": list(map(str, subway.skipped_dates)),
        "dates_without_plan": list(map(str, subway.dates_without_plan)),
        "masks": {
            **subway.masks,
            "boundary_only": drop_counts["boundary_only"],
            "simultaneous": drop_counts["simultaneous"],
            "same_time_as_previous": drop_counts.get("same_time_as_previous", 0),
        },
        "boundaries": split.boundary_facts,
        "target_seconds": int(labeled.labels.sum()),
    }
