"""The first stage of building a task: sort and recode its rows, and fit its label definition."""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, BoolArray, Int64Array, argsort_stable, mask_to_indexer
from tinymesh.fold.common.json_types import Json
from tinymesh.fold.config.schema import TICKS_PER_SECOND, Schema
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.distributions.distribution import Distribution
from tinymesh.fold.evaluation import splits
from tinymesh.fold.evaluation.metrics import SelectionCriteria
from tinymesh.fold.index.columns import Events, Names, compute_sort_key, rank_names, recode_events, remap_codes
from tinymesh.fold.relations import Relation
from tinymesh.fold.targets import LabelDefinition
from tinymesh.fold.targets.label_definition import Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries
from tinymesh.tasks.io.ticks import create_local_clock


@frozen(eq=False)
class Partition:
    """The `split` of each query, a mask of the training events, and the ticks at which validation and test start."""

    split: Int64Array
    is_training_event: BoolArray
    boundaries: tuple[int, int]

    @classmethod
    def from_boundaries(cls, events: Events, labeled: LabeledQueries, boundaries: tuple[int, int]) -> Self:
        """Partition `events` and `labeled` by time."""
        split = splits.split_by_time(labeled.queries.cutoff, labeled.label_time, *boundaries)
        return cls(split, events.time < boundaries[0], boundaries)


@frozen(eq=False, kw_only=True)
class TaskData:
    """A task's rows in cutoff order, without straddling queries, and with the codes of the training `vocabulary`.

    `counts` are the protocol's `population` and `straddling`.
    """

    schema: Schema
    label_definition: LabelDefinition
    events: Events
    labeled: LabeledQueries
    partition: Partition
    vocabulary: Names
    relation: Relation
    training_timeline: Timeline
    counts: Mapping[str, Json]

    @classmethod
    def from_labels(
        cls,
        schema: Schema,
        definition: LabelDefinition,
        events: Events,
        labeled: LabeledQueries,
        partition: Partition,
        relation: Relation,
    ) -> Self:
        """Sort and recode `events`, `labeled` and `relation`, and fit `definition` to the training split."""
        resolved_split = partition.split[~np.isnan(labeled.labels)]
        splits.require_targets(resolved_split, splits.TRAIN)
        if partition.boundaries != splits.TRAIN_ONLY_BOUNDARIES:
            splits.require_targets(resolved_split, splits.VALIDATION)
        order = sort_queries(events.names, labeled, partition.split)
        population = {"events": len(events), "nodes": len(events.names.nodes), "targets": len(labeled)}
        counts: dict[str, Json] = {"population": population, "straddling": len(labeled) - len(order)}
        labeled = labeled[order]
        partition = evolve(partition, split=partition.split[order])
        is_train = partition.split == splits.TRAIN
        vocabulary = collect_vocabulary(events, partition.is_training_event, labeled.queries.node[is_train], relation)
        events, node_codes = recode_events(events, vocabulary)
        queries = evolve(labeled.queries, node=remap_codes(node_codes, labeled.queries.node))
        training_events = events[mask_to_indexer(partition.is_training_event)]
        training_times = [training_events.time, training_events.delay]
        if schema.queries is not None:
            training_times.append(queries.cutoff[is_train])
        resolution = infer_time_resolution(training_times, schema.ticks_per_second)
        timeline = Timeline(training_events, create_local_clock(schema), schema.ticks_per_second, resolution)
        if labeled.censoring is not None:
            timeline = evolve(timeline, end_time=min(partition.boundaries[0], int(events.time.max()) + 1))
        definition.subject.validate_training_events(training_events)
        definition, labeled = definition.fit_training_split(
            timeline, evolve(labeled, queries=queries), is_train, vocabulary
        )
        return cls(
            schema=schema,
            label_definition=definition,
            events=events,
            labeled=labeled,
            partition=partition,
            vocabulary=vocabulary,
            relation=recode_relation(relation, vocabulary),
            training_timeline=timeline,
            counts=counts,
        )

    def mark_named_training_queries(self) -> BoolArray:
        """Return, for each training query, whether it names an actor."""
        has_actor: BoolArray = self.labeled.queries.actor[self.partition.split == splits.TRAIN] != NULL_INDEX
        return has_actor

    def choose_distribution(self) -> Distribution:
        """Return the label definition's distribution, for censored labels if they can be."""
        definition = self.label_definition
        if self.labeled.censoring is None:
            return definition.distribution
        labels = self.labeled.censoring.duration[self.partition.split == splits.TRAIN]
        return definition.create_censored_distribution(definition.infer_grid(self.training_timeline, labels))

    def choose_criteria(self) -> SelectionCriteria:
        """Return the label definition's criteria, for censored labels if they can be."""
        definition = self.label_definition
        return (self.labeled.censoring and definition.censored_criteria) or definition.selection_criteria

    def choose_settings(self) -> Settings:
        """Return the label definition's default settings for the training split."""
        return self.label_definition.choose_settings(self.training_timeline, self.mark_named_training_queries())

    def list_arms(self) -> tuple[str, ...]:
        """Return the learned arms that the training events support."""
        has_actors = bool((self.training_timeline.events.actor != NULL_INDEX).any())
        return self.label_definition.subject.list_arms(has_actors=has_actors)


def sort_queries(names: Names, labeled: LabeledQueries, split: Int64Array) -> Int64Array:
    """Return the rows of `labeled` that do not straddle a boundary, sorted by episode, cutoff and node name."""
    queries = labeled.queries
    order = argsort_stable(compute_sort_key(queries.episode, queries.cutoff, rank_names(names.nodes)[queries.node]))
    rows: Int64Array = order[split[order] != splits.STRADDLING]
    return rows


def collect_vocabulary(events: Events, is_training: BoolArray, query_nodes: Int64Array, relation: Relation) -> Names:
    """Return the sorted nodes and categories of the training `events`, of `query_nodes` and of `relation`."""
    names = events.names
    event_nodes = np.flatnonzero(np.bincount(np.concatenate([events.node[is_training], query_nodes]))).tolist()
    linked_nodes = np.flatnonzero(np.bincount(np.concatenate([relation.source, relation.target]))).tolist()
    category_codes = np.flatnonzero(np.bincount(events.category[is_training])).tolist()
    nodes = {*(names.nodes[code] for code in event_nodes), *(relation.nodes[code] for code in linked_nodes)}
    categories = tuple(sorted(names.categories[code] for code in category_codes))
    return Names(tuple(sorted(nodes)), categories=categories or names.categories[:1])


def recode_relation(relation: Relation, vocabulary: Names) -> Relation:
    """Return `relation` with the node codes of `vocabulary`."""
    code_by_name = {name: code for code, name in enumerate(vocabulary.nodes)}
    codes = np.array([code_by_name.get(name, NULL_INDEX) for name in relation.nodes], np.int64)
    return Relation.from_codes(vocabulary.nodes, codes[relation.source], codes[relation.target], relation.weight)


def infer_time_resolution(time_columns: Sequence[Int64Array], ticks_per_second: int) -> int:
    """Return the ticks in the coarsest of s, ms, µs and ns that divides every value of `time_columns`."""
    units = (ticks_per_second // rate for rate in TICKS_PER_SECOND.values() if ticks_per_second > rate)
    return next((unit for unit in units if not any((column % unit).any() for column in time_columns)), 1)
