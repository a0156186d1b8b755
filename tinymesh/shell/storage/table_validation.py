"""Checks of the fitted tables of a loaded model: their shapes, and the range of every index that they hold."""

import math
from collections.abc import Mapping
from functools import singledispatch

import numpy as np
from attrs import astuple

from tinymesh.fold.baselines.anchor import Anchor
from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.baselines.timetable import Timetable
from tinymesh.fold.common.array_ops import NULL_INDEX, FloatArray
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.scalers import RobustScaler
from tinymesh.fold.index.columns import Names
from tinymesh.fold.index.reachability import Reach
from tinymesh.fold.index.routes import MAX_HOPS, Routes
from tinymesh.fold.relations import Relation
from tinymesh.shell.storage.requirements import (
    require_equal,
    require_positive,
    require_range,
    require_shapes,
    require_sorted,
    require_unique,
)

MAX_SERIES_CELLS = 20_000_000
MAX_SERIES_PERIOD = 10_080
GRID_SCALE_COUNT = 3
TABULAR_READERS = "table", "positions"
SERIES_VALUE_COUNT = 4
SINGLE_STEP_COVARIATE_COUNT = 11
MULTI_STEP_COVARIATE_COUNT = 15


def validate_tables(spec: FeatureSpec) -> None:
    """Check every fitted table of `spec`, of its context reader and of its label definition against the vocabulary."""
    validate_encodings(spec)
    validate_columns(spec)
    for record in spec, spec.context_reader, spec.label_definition:
        for value in astuple(record, recurse=False):
            validate_table(value, spec.vocabulary)


def validate_encodings(spec: FeatureSpec) -> None:
    """Check the vocabulary, and the one-hot and embedding tables that it indexes."""
    node_count = len(spec.vocabulary.nodes)
    category_count = len(spec.vocabulary.categories)
    require_range("the number of nodes", node_count, 1, math.inf)
    require_unique("nodes", spec.vocabulary.nodes)
    require_unique("categories", spec.vocabulary.categories)
    require_equal("the number of distinct category lengths", len(set(map(len, spec.vocabulary.categories))), 1)
    require_shapes("the one-hot table", (category_count + 1, len(spec.one_hot_names)), spec.one_hot)
    require_shapes("the node embedding rows", (node_count + 1,), spec.node_embedding_rows)
    # Format 1 has one embedding row for all categories.
    if len(spec.category_embedding_rows) != 1:
        require_shapes("the category embedding rows", (category_count + 1,), spec.category_embedding_rows)
    for rows in spec.node_embedding_rows, spec.category_embedding_rows:
        require_range("an embedding row", rows, 0, node_count + category_count + 2)


def validate_columns(spec: FeatureSpec) -> None:
    """Check that the stored column names match the widths of the scalers and categories."""
    event_columns = spec.schema.events
    if event_columns is not None:
        require_equal("the number of value columns", len(event_columns.values), spec.value_scaler.width)
        require_equal(
            "the number of category columns", len(event_columns.categories), len(spec.vocabulary.categories[0])
        )
    elif spec.schema.reader in TABULAR_READERS:
        raise InputError(f"a model with the reader {spec.schema.reader!r} must have event columns, got none")
    if spec.schema.queries is not None:
        require_equal("the number of known columns", len(spec.schema.queries.known), spec.covariate_scaler.width)


@singledispatch
def validate_table(table: object, vocabulary: Names) -> None:
    """Check `table` against `vocabulary`. A value of an unregistered type holds no indices."""


@validate_table.register
def validate_scaler(scaler: RobustScaler, vocabulary: Names) -> None:
    """Check that `scaler` has a positive scale for each center."""
    require_shapes("a scaler's scale", scaler.center.shape, scaler.scale)
    require_positive("a scaler's scale", scaler.scale)


@validate_table.register
def validate_anchor(anchor: Anchor, vocabulary: Names) -> None:
    """Check that each table of `anchor` has a row for each fold and a column for each key."""
    medians = anchor.seasonal_median
    row_count = len(medians.cv_fold_ends) + 1
    require_shapes("the medians by cell", (row_count, len(medians.cells) + 1), medians.by_cell)
    require_shapes("the medians by node", (row_count, len(vocabulary.nodes) + 1), medians.by_node)
    require_shapes("the medians by category", (row_count, len(vocabulary.categories) + 1), medians.by_category)
    require_shapes("the plan weights", (len(vocabulary.categories) + 1,), anchor.plan_weight)


@validate_table.register
def validate_relation(relation: Relation, vocabulary: Names) -> None:
    """Check that the edges of `relation` join its own nodes, and are sorted by target. It may have neither."""
    require_shapes("an edge column", relation.source.shape, relation.target, relation.weight)
    require_range("the node of an edge", [relation.source, relation.target], 0, len(relation.nodes))
    require_positive("the weight of an edge", relation.weight)
    require_sorted("the targets of the edges", relation.target)


@validate_table.register
def validate_reach(reach: Reach, vocabulary: Names) -> None:
    """Check that the edges of `reach` join known locations, and are sorted by target."""
    require_equal("the nodes of the reach relation", tuple(reach.names.nodes), tuple(vocabulary.nodes))
    require_equal("the categories of the reach relation", reach.names.categories, vocabulary.categories)
    statistics = reach.chance, reach.travel, reach.spread, reach.leave
    require_shapes("a reach column", reach.source.shape, reach.category, reach.target, *statistics)
    require_range("the node of a reach edge", [reach.source, reach.target], 0, len(vocabulary.nodes))
    require_range("the category of a reach edge", reach.category, 0, len(vocabulary.categories))
    require_range("a statistic of a reach edge", statistics, 0, 2**63)
    require_sorted("the targets of the reach edges", reach.target)


@validate_table.register
def validate_time_of_day(neighbors: TimeOfDayNeighbors, vocabulary: Names) -> None:
    """Check that `neighbors` has a label for each key."""
    require_shapes("the time-of-day labels", neighbors.keys.shape, neighbors.labels)
    if neighbors.open_intervals is not None:
        require_shapes("the time-of-day intervals", (len(neighbors.keys), 2), neighbors.open_intervals)


@validate_table.register
def validate_timetable(timetable: Timetable, vocabulary: Names) -> None:
    """Check that the rows of `timetable` name known nodes and actors."""
    require_shapes("a timetable column", timetable.time.shape, timetable.node, timetable.actor)
    require_range("the number of timetable rows", len(timetable.time), 1, math.inf)
    require_range("a timetable time", timetable.time, -(2**63), 2**63)
    require_range("a timetable node", timetable.node, 0, len(vocabulary.nodes))
    require_range("a timetable actor", timetable.actor, NULL_INDEX, len(timetable.actors))


@validate_table.register
def validate_routes(routes: Routes, vocabulary: Names) -> None:
    """Check the indices of `routes`, and that its legs form a forest, since `expand_legs` follows their parents."""
    node_count = len(vocabulary.nodes)
    require_equal("the category count of the routes", routes.category_count, len(vocabulary.categories))
    require_shapes("a node column of the routes", (node_count,), routes.default_category, routes.is_stop)
    require_shapes("the hop medians", (len(routes.cv_fold_ends) + 1, len(routes.hops)), routes.median_seconds)
    require_shapes("a leg column", routes.legs.shape, routes.last_hop, routes.parent_leg, routes.depth)
    require_range("a default category", routes.default_category, 0, routes.category_count)
    require_range("a hop", routes.hops, 0, node_count**2)
    require_range("a leg", routes.legs, 0, routes.category_count * node_count**2)
    require_sorted("the legs", routes.legs)
    require_range("the last hop of a leg", routes.last_hop, 0, len(routes.hops))
    require_range("the parent of a leg", routes.parent_leg, NULL_INDEX, len(routes.legs))
    require_range("the depth of a leg", routes.depth, 1, MAX_HOPS + 1)
    parent_depths = np.append(routes.depth, 0)[routes.parent_leg]
    require_range("the depth of a leg minus that of its parent", routes.depth - parent_depths, 1, 2)


def validate_series_tables(tables: Mapping[str, FloatArray], spec: FeatureSpec) -> None:
    """Check the `tables` of a series model, whose values size the arrays of every forecast."""
    node_count = len(spec.vocabulary.nodes)
    require_equal("the columns of the series", sorted(tables["columns"].tolist()), list(range(node_count)))
    require_shapes("the history of the series", (*tables["history"].shape[:1], node_count), tables["history"])
    require_shapes("the seasons of the series", (2,), tables["steps"])
    max_period = min(MAX_SERIES_PERIOD, MAX_SERIES_CELLS // node_count)
    require_range("a season of the series", tables["steps"], 1, max_period + 1)
    if "horizon" in tables:
        require_shapes("the horizon of the series", (1,), tables["horizon"])
        require_range("the horizon of the series", tables["horizon"], 1, len(tables["history"]) + 1)
    is_multi_step = "horizon" in tables and tables["horizon"][0] >= 2
    covariate_count = MULTI_STEP_COVARIATE_COUNT if is_multi_step else SINGLE_STEP_COVARIATE_COUNT
    require_equal("the number of covariates of the series", spec.covariate_scaler.width, covariate_count)
    require_equal("the number of values of the series", spec.value_scaler.width, SERIES_VALUE_COUNT)
    if "stream_steps" in tables:
        require_range("a step of the stream", tables["stream_steps"], -(2**53), 2**53)
    if "grid" in tables:
        require_shapes("the time grid of the series", (3,), tables["grid"])
        scale, origin, step = tables["grid"]
        require_range("the scale of the time grid", scale, 0, GRID_SCALE_COUNT)
        require_range("the origin of the time grid", origin, -(2**62), 2**62)
        require_range("the step of the time grid", step, 1, 2**62)
