"""A regular series as a task: each step is one group of events, and each query is for one of the next steps."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from attrs import evolve

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.arms import list_family_arms
from tinymesh.fold.config.schema import DateOrder, DecimalMark, ParseOptions, Unit
from tinymesh.fold.config.settings import Settings, Training
from tinymesh.fold.evaluation.metrics import SelectionCriteria, Slicing
from tinymesh.fold.records import Id, normalize_id, to_tuple
from tinymesh.fold.relations import Relation
from tinymesh.fold.targets import Count, Value
from tinymesh.fold.task import Task
from tinymesh.tasks.builder.edges import Edges, parse_edges
from tinymesh.tasks.builder.task_builder import create_task
from tinymesh.tasks.builder.task_data import Partition, TaskData
from tinymesh.tasks.io.log import to_column_names
from tinymesh.tasks.io.series import MAX_CELLS, read_series
from tinymesh.tasks.io.time_grid import infer_seasons
from tinymesh.tasks.series.baselines import fit_series_baselines
from tinymesh.tasks.series.problem import SeriesProblem
from tinymesh.tasks.series.validation import validate_horizon, validate_query_count, validate_seasons, validate_series

MAX_PERIOD = 10_080
TRAINING_TENTHS = 7
VALIDATION_TENTHS = 1
NODE_SIZE_LABELS = ("smallest third", "middle third", "largest third")
SELECTION_CRITERIA = SelectionCriteria(("rmse", "mae"), incumbent=None, macro_slicing="node size")
SETTINGS = Settings(
    memory=Training(widths=(32, 32), hidden=8, steps=1500, checkpoints=6, batch=2048, anneal=True, weight_decay=1.0)
)


def from_series(
    series: object,
    *,
    horizon: int = 1,
    day: int | None = None,
    period: int | None = None,
    nodes: Sequence[Id] | None = None,
    edges: Edges | None = None,
    title: str | None = None,
    facts: Mapping[str, Json] | None = None,
    time: str | Sequence[str] | None = None,
    timezone: str | None = None,
    unit: Unit | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalMark | None = None,
    encoding: str = "utf-8",
) -> Task:
    """Create the task of forecasting the next `horizon` steps of each column of a regular series.

    The steps split 7 : 1 : 2 into training, validation and test. Every series gets the seasonal and delayed-edge
    baselines. If the training values are integer counts up to 100,000, it also gets the `memory` arms.

    Args:
        series: An array of shape `[steps, nodes]`, or a table or file with one column per node. NaN and masked
            cells are missing. A table's dates, in its index or a column, determine its row order, gaps and seasons.
        horizon: The number of steps to forecast from each cutoff, at most the length of the validation split.
        day: The number of steps per day. By default it follows from the dates, and is 24 without dates.
        period: The number of steps per seasonal period. By default it follows from the dates, and is 168 without.
        nodes: One distinct id per column; by default the column names, or the column indices of an array.
        edges: A list of `(source, target)` or `(source, target, weight)` tuples of node ids, or a `Relation`.
        title: The task's title in reports.
        facts: JSON values to record in a study's protocol.
        time: The name of the date column, or of several columns that together form a timestamp. A file requires it.
        timezone: The time zone whose local clock the steps follow; by default that of the dates, else UTC.
        unit: The unit of numeric times; by default it is inferred.
        date_order: The order of day, month and year in text dates, if they are ambiguous.
        decimal: The decimal mark of text numbers, if they are ambiguous.
        encoding: The encoding of a text file.

    Returns:
        A task with one query for each cutoff, node and step ahead whose target value is not missing. Its times are
        step indices: the query at cutoff `c` sees the steps before `c`, and its target is step `c + ahead - 1`.

    Raises:
        InputError: If `series` is not numeric and regular, `steps * nodes * horizon` exceeds 20 million, or another
            argument is invalid.
    """
    options = ParseOptions(str(timezone or "UTC"), unit, date_order, decimal, encoding=encoding)
    parsed = read_series(series, to_column_names(time), options, use_column_timezone=timezone is None)
    node_ids = parsed.names if nodes is None else to_tuple(nodes)
    parsed = validate_series(evolve(parsed, schema=evolve(parsed.schema, time_axis="steps")), node_ids)
    step_count, node_count = parsed.values.shape
    max_period = min(MAX_PERIOD, MAX_CELLS // node_count)
    day, period = infer_seasons(parsed.grid, parsed.values, day, period, max_period)
    validate_seasons(day, period, max_period)
    first_validation_step, first_test_step = compute_boundaries(step_count)
    horizon = validate_horizon(horizon, first_test_step - first_validation_step)
    validate_query_count(parsed.values.size, horizon)
    problem = SeriesProblem(
        series=parsed,
        node_names=tuple(str(normalize_id(node)) for node in (range(node_count) if node_ids is None else node_ids)),
        steps_per_day=day,
        period=period,
        horizon=horizon,
        boundaries=(first_validation_step, first_test_step),
    )
    title = title or ("Next step" if horizon == 1 else f"Next {horizon} steps")
    return build_series_task(title, problem, [] if edges is None else edges, facts or {}, problem.boundaries)


def compute_boundaries(step_count: int) -> tuple[int, int]:
    """Return the default first validation step and first test step. Validation has at least one step."""
    row_count = step_count - 1
    first_validation_step = row_count * TRAINING_TENTHS // 10 + 1
    first_test_step = row_count * (TRAINING_TENTHS + VALIDATION_TENTHS) // 10 + 1
    return first_validation_step, max(first_test_step, first_validation_step + 1)


def build_series_task(
    title: str, problem: SeriesProblem, edges: Edges, facts: Mapping[str, Json], boundaries: tuple[int, int]
) -> Task:
    """Build the task of `problem`, with validation and test starting at the steps `boundaries`."""
    problem = evolve(problem, boundaries=boundaries)
    data = prepare_task_data(problem, edges)
    return create_task(
        title,
        data,
        fit_series_baselines(problem, data),
        SETTINGS,
        collect_facts(problem, facts),
        partial(build_series_task, title, problem, edges, facts),
        learned_arms=() if problem.profile_spec is None else list_family_arms("memory"),
        selection_criteria=SELECTION_CRITERIA,
        slicings=create_slicings(problem, data),
        tables=problem.create_tables(data.vocabulary).to_arrays(),
    )


def prepare_task_data(problem: SeriesProblem, edges: Edges) -> TaskData:
    """Return the sorted and split events and labeled queries of `problem`, with `edges` as the relation."""
    problem.validate_training_labels()
    events, labeled = problem.create_labeled_data()
    relation = parse_edges(edges, events)
    validate_edge_nodes(relation, problem.node_names)
    definition = Value() if problem.profile_spec is None else Count()
    partition = Partition.from_boundaries(events, labeled, problem.boundaries)
    return TaskData.from_labels(problem.series.schema, definition, events, labeled, partition, relation)


def validate_edge_nodes(relation: Relation, node_names: Sequence[str]) -> None:
    """Raise `InputError` if an edge of `relation` has an endpoint that is not in `node_names`."""
    endpoints = {str(relation.nodes[code]) for code in np.union1d(relation.source, relation.target).tolist()}
    if unknown_nodes := endpoints.difference(node_names):
        raise InputError(f"edges contains {min(unknown_nodes)!r}, which is not a node of the series")


def collect_facts(problem: SeriesProblem, user_facts: Mapping[str, Json]) -> dict[str, Json]:
    """Return `user_facts` with the masks, checksum, boundaries and horizon of `problem`."""
    facts: dict[str, Json] = {}
    if problem.series.masks:
        facts["masks"] = problem.series.masks
    if problem.series.sha256:
        facts["sources"] = {"series": problem.series.sha256}
    facts |= user_facts
    first_validation_row, first_test_row = problem.row_boundaries
    facts["boundaries"] = {"first_validation_row": first_validation_row, "first_test_row": first_test_row}
    if problem.horizon > 1:
        facts["horizon"] = problem.horizon
    return facts


def create_slicings(problem: SeriesProblem, data: TaskData) -> dict[str, Slicing]:
    """Slice the queries by steps ahead, if the horizon exceeds 1, and by the tercile of the node's training mean."""
    queries = data.labeled.queries
    slicings = {}
    if problem.horizon > 1:
        step_labels = tuple(map(str, range(1, problem.horizon + 1)))
        slicings["steps ahead"] = Slicing(data.labeled.label_time - queries.cutoff, step_labels)
    size_ranks = np.argsort(np.argsort(np.nanmean(problem.training_values, 0), kind="stable"))
    tercile_by_column = size_ranks * len(NODE_SIZE_LABELS) // len(size_ranks)
    query_columns = problem.get_column_indices(data.vocabulary)[queries.node]
    slicings[SELECTION_CRITERIA.macro_slicing] = Slicing(tercile_by_column[query_columns], NODE_SIZE_LABELS)
    return slicings
