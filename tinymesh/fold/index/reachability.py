"""The reach relation: from which locations actors reach a node, with what probability, and in what time."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    FloatArray,
    Int64Array,
    IntArray,
    append_sentinel_row,
    argsort_stable,
    compute_group_quantiles,
    concatenate_ranges,
    find_previous_occurrence,
    find_sorted,
    get_run_bounds,
    mark_run_starts,
)
from tinymesh.fold.index.columns import Events, Names
from tinymesh.fold.index.event_deltas import find_actor_moves, split_actor_runs
from tinymesh.fold.records import Id, Location
from tinymesh.fold.relations import compute_edge_offsets, get_edge_ranges, select_cheapest_edges

MAX_VISITORS = 3
"""The number of latest visits that are retained for each location, which bounds the cost of a query."""

MAX_HOPS = 32
MAX_IN_DEGREE = 48
MAX_LOCATIONS = 50_000
MAX_ORIGINS = 150_000
"""The approximate limit on the events from which paths are traced. It is divided equally among locations."""

MIN_ORIGINS_PER_LOCATION = 8
MIN_PROBABILITY = 0.05
MIN_PATH_COUNT = 2
MAX_AGE_IN_HOPS = 20
RANK_BITS = 22
MAX_RANK = 2**RANK_BITS - 1
RANKS_PER_MAX_AGE = 4096


@frozen(eq=False)
class Reach:
    """Edges from a location, `(source, category)`, to a node that actors reach from it, sorted by `target`.

    Attributes:
        names: The vocabulary that the codes index.
        source: The node code of each edge's location, shaped `[edges]` like the other arrays.
        category: The category code of each edge's location.
        target: The code of the destination node.
        chance: The fraction of the location's visitors that reach the destination.
        travel: The median travel time, in ticks.
        spread: The interquartile range of the travel time, in ticks.
        leave: The median ticks from a visit to the actor's next event at any node.
        max_age: The ticks without an event after which an actor expires.
        candidates: The maximum number of actors that a query reads.
    """

    names: Names
    source: Int64Array
    category: Int64Array
    target: Int64Array
    chance: FloatArray
    travel: FloatArray
    spread: FloatArray
    leave: FloatArray
    max_age: int
    candidates: int

    @classmethod
    def learn(cls, events: Events, known: Names, candidates: int, max_age: int | None = None) -> Reach:
        """Estimate the relation from the paths of actors, counting the first arrival at each node.

        Args:
            events: The training events.
            known: The training vocabulary, which contains every node and category of `events`.
            candidates: The maximum number of actors that a query reads.
            max_age: The ticks without an event after which an actor expires. By default, 20 median hops.

        Returns:
            The estimated relation.
        """
        max_age = estimate_max_age(events) if max_age is None else max_age
        runs = split_actor_runs(events, max_age)
        rows = runs.rows[:-1]
        nodes = events.node[rows]
        times = events.time[rows]
        category_count = len(known.categories)
        locations, location_index = np.unique(nodes * category_count + events.category[rows], return_inverse=True)

        origins = sample_origins(location_index)
        starts, ends = find_first_arrivals(nodes, origins, *get_run_bounds(runs.is_start))
        durations = (times[ends] - times[starts]).astype(np.float64)
        keys, path_counts, (lower_quartile, travel, upper_quartile) = compute_group_quantiles(
            nodes[ends] * len(locations) + location_index[starts], durations, 0.25, 0.5, 0.75
        )
        destinations, edge_location = np.divmod(keys, max(len(locations), 1))
        probability = path_counts / np.bincount(location_index[origins])[edge_location]
        is_single_hop = ends == starts + 1
        departed_locations, _, (dwell_times,) = compute_group_quantiles(
            location_index[starts[is_single_hop]], durations[is_single_hop], 0.5
        )

        edges = np.flatnonzero((path_counts >= MIN_PATH_COUNT) & (probability >= MIN_PROBABILITY))
        costs = travel[edges] / np.sqrt(probability[edges])
        edges = edges[select_cheapest_edges(destinations[edges], costs, MAX_IN_DEGREE)]
        source_locations = locations[edge_location[edges]]
        sources, categories = np.divmod(source_locations, category_count)
        return cls(
            names=known,
            source=sources,
            category=categories,
            target=destinations[edges],
            chance=probability[edges],
            travel=travel[edges],
            spread=(upper_quartile - lower_quartile)[edges],
            leave=dwell_times[find_sorted(departed_locations, edge_location[edges])],
            max_age=max_age,
            candidates=candidates,
        )

    def __len__(self) -> int:
        return len(self.source)

    def get_incoming_edges(self, nodes: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the index of the first incoming edge, and the in-degree, of each of the codes `nodes`."""
        return get_edge_ranges(compute_edge_offsets(self.target, len(self.names.nodes)), nodes)

    def reverse(self) -> Reach:
        """Return the `reverse` control, in which the direction of every edge is reversed."""
        return self._replace_endpoints(self.target, self.source)

    def relabel_nodes(self, permutation: Int64Array) -> Reach:
        """Return the `permuted` control, in which node `i` becomes `permutation[i]`."""
        return self._replace_endpoints(permutation[self.source], permutation[self.target])

    def rescale_ticks(self, factor: int) -> Reach:
        """Return the relation for a clock with `factor` times as many ticks per second."""
        return evolve(
            self,
            travel=self.travel * factor,
            spread=self.spread * factor,
            leave=self.leave * factor,
            max_age=self.max_age * factor,
        )

    def _replace_endpoints(self, sources: Int64Array, destinations: Int64Array) -> Reach:
        order = np.lexsort((self.category, sources, destinations))
        return evolve(
            self,
            source=sources[order],
            category=self.category[order],
            target=destinations[order],
            chance=self.chance[order],
            travel=self.travel[order],
            spread=self.spread[order],
            leave=self.leave[order],
        )

    @cached_property
    def incoming_locations(self) -> Mapping[Id, Mapping[Location, int]]:
        """For each destination node, the edge index of each location that reaches it."""
        edges_by_node: dict[Id, dict[Location, int]] = {}
        nodes = self.names.nodes
        rows = zip(self.source.tolist(), self.category.tolist(), self.target.tolist(), strict=True)
        for edge, (source, category, destination) in enumerate(rows):
            edges_by_node.setdefault(nodes[destination], {})[nodes[source], self.names.categories[category]] = edge
        return edges_by_node

    def encode_location(self, nodes: Int64Array, categories: Int64Array) -> Int64Array:
        """Return one code for each pair of `nodes` and `categories`, or `NULL_INDEX` if either is unknown."""
        category_count = len(self.names.categories)
        in_vocabulary = (nodes < len(self.names.nodes)) & (categories < category_count)
        return np.where(in_vocabulary, nodes * category_count + categories, NULL_INDEX)

    def find_edge(self, locations: Int64Array, destinations: Int64Array) -> Int64Array:
        """Return the index of the edge from each of `locations` to its destination, or `NULL_INDEX`."""
        keys = np.where(locations == NULL_INDEX, NULL_INDEX, self._encode_edge(locations, destinations))
        return find_sorted(self._edge_keys, keys)

    @cached_property
    def _edge_keys(self) -> Int64Array:
        return self._encode_edge(self.encode_location(self.source, self.category), self.target)

    def _encode_edge(self, locations: Int64Array, destinations: Int64Array) -> Int64Array:
        return destinations * (len(self.names.nodes) * len(self.names.categories)) + locations

    @cached_property
    def edge_statistics(self) -> FloatArray:
        """The rows `chance`, `travel`, `spread` and `leave`, shaped `[4, edges + 1]`, with zeros at `NULL_INDEX`."""
        return append_sentinel_row(np.stack([self.chance, self.travel, self.spread, self.leave], 1), 0).T.copy()

    def rank_candidates(self, edges: IntArray, ages: Int64Array, passed_counts: IntArray) -> Int64Array:
        """Return the rank of each candidate, in `[0, MAX_RANK]`. A lower rank means an earlier expected arrival."""
        statistics = self.chance[edges], self.travel[edges], self.leave[edges]
        ranks: FloatArray = compute_rank(statistics, ages, passed_counts, self.max_age, np.minimum)
        return ranks.astype(np.int64)

    def rank_candidate(self, edge: int, age: int, passed_count: int) -> int:
        """Return `rank_candidates` for one candidate, without the overhead of NumPy calls."""
        return int(compute_rank(self._rank_statistics[edge], age, passed_count, self.max_age, min))

    @cached_property
    def _rank_statistics(self) -> list[tuple[float, float, float]]:
        return list(zip(self.chance.tolist(), self.travel.tolist(), self.leave.tolist(), strict=True))


def compute_rank(
    statistics: tuple[Any, Any, Any], age: Any, passed_count: Any, max_age: int, minimum: Callable[[Any, Any], Any]
) -> Any:
    """Return the unrounded rank: the remaining travel time, plus half the overdue time, plus an uncertainty penalty.

    `statistics` is `(chance, travel, leave)`. Arguments are scalars with `minimum=min`, or arrays with `np.minimum`.
    """
    probability, travel_time, dwell_time = statistics
    moving_time = minimum(age, dwell_time)
    remaining_time = travel_time - minimum(moving_time, travel_time)
    penalty = (1 - probability + passed_count) * (max_age / 4)
    score = remaining_time + (age - moving_time) / 2 + penalty
    return minimum(score * (RANKS_PER_MAX_AGE / max_age), MAX_RANK)


def estimate_max_age(events: Events) -> int:
    """Return `MAX_AGE_IN_HOPS` times the median positive duration of a move between nodes, in ticks."""
    start_rows, end_rows = find_actor_moves(events)
    durations = events.time[end_rows] - events.time[start_rows]
    return int(MAX_AGE_IN_HOPS * np.median(durations[durations > 0])) if durations.any() else 1


def sample_origins(locations: Int64Array) -> Int64Array:
    """Return sorted indices into `locations`, evenly spaced within each of the `MAX_LOCATIONS` most frequent."""
    order = argsort_stable(locations)
    starts, counts = get_run_bounds(mark_run_starts(locations[order]))
    quota = max(MAX_ORIGINS // max(len(counts), 1), MIN_ORIGINS_PER_LOCATION)
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_LOCATIONS]
    starts = starts[most_frequent]
    counts = counts[most_frequent]
    sample_sizes = np.minimum(counts, quota)
    sample_index = concatenate_ranges(np.zeros_like(sample_sizes), sample_sizes)
    offsets = sample_index * np.repeat(counts, sample_sizes) // np.repeat(sample_sizes, sample_sizes)
    origins: Int64Array = order[np.repeat(starts, sample_sizes) + offsets]
    return np.sort(origins)


def find_first_arrivals(
    nodes: Int64Array, origins: Int64Array, run_starts: Int64Array, run_lengths: Int64Array
) -> tuple[Int64Array, Int64Array]:
    """Pair each of `origins` with the first later index of each node in its run, within `MAX_HOPS` events."""
    run_ends = np.repeat(run_starts + run_lengths, run_lengths)
    hop_counts = run_ends[origins] - origins - 1
    hop_counts = np.minimum(hop_counts, MAX_HOPS)
    starts = np.repeat(origins, hop_counts)
    ends = concatenate_ranges(origins + 1, hop_counts)
    first_arrivals = np.flatnonzero(find_previous_occurrence(nodes)[ends] <= starts)
    return starts[first_arrivals], ends[first_arrivals]
