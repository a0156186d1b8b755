"""Routes: the most probable path from each location to every node that is reachable from it."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import log

import numpy as np
from attrs import frozen
from toolz import groupby

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    FloatArray,
    Int64Array,
    append_sentinel_row,
    compute_group_quantiles,
    find_sorted,
    mark_run_starts,
    take_with_default,
)
from tinymesh.fold.common.cross_fitting import TimeFolds
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import Events, Names
from tinymesh.fold.index.event_deltas import find_actor_transitions
from tinymesh.fold.index.reachability import MAX_AGE_IN_HOPS

MIN_TRANSITION_PROBABILITY = 0.03
"""Routes exclude less probable transitions, unless they account for half of the destination's events."""

MAX_LEGS = 2_000_000
MAX_HOPS = 256

type Transition = tuple[int, int, float, float]
"""A source location, a destination location, the transition's probability, and its median seconds."""


@frozen(eq=False)
class Routes:
    """The routes of actors. A *hop* joins two adjacent nodes, and a *leg* joins a location to a reachable node.

    Attributes:
        category_count: The number of training categories.
        hops: The sorted hop keys, `source * node_count + destination`.
        median_seconds: The median duration of each hop in all earlier folds, or NaN, shaped `[folds + 1, hops]`.
        cv_fold_ends: The last time of each cross-fitting fold, in seconds.
        typical_hop_seconds: The median of all positive hop durations.
        locations: The sorted codes of the training locations.
        default_category: The most frequent category of each node.
        is_stop: Whether each node has an unmasked event.
        legs: The sorted leg keys, `location * node_count + destination`.
        last_hop: The index of each leg's last hop.
        parent_leg: The index of each leg without its last hop, or `NULL_INDEX`.
        depth: The number of hops in each leg.
    """

    category_count: int
    hops: Int64Array
    median_seconds: FloatArray
    cv_fold_ends: FloatArray
    typical_hop_seconds: float
    locations: Int64Array
    default_category: Int64Array
    is_stop: BoolArray
    legs: Int64Array
    last_hop: Int64Array
    parent_leg: Int64Array
    depth: Int64Array

    @classmethod
    def fit_events(cls, events: Events, vocabulary: Names, ticks_per_second: int, max_seconds: float) -> Routes:
        """Estimate routes from the training `events`. `max_seconds` bounds a hop, and a leg's median duration."""
        node_count = len(vocabulary.nodes)
        category_count = len(vocabulary.categories)
        event_locations = events.node * category_count + events.category
        start_rows, end_rows, seconds = find_moves(events, event_locations, ticks_per_second, max_seconds)

        hops, hop_index = np.unique(events.node[start_rows] * node_count + events.node[end_rows], return_inverse=True)
        cv_folds = TimeFolds.from_quantiles(events.time[end_rows], round_up=False)
        median_seconds = np.full((len(cv_folds.ends) + 1, len(hops)), np.nan)
        for cv_fold, mask in enumerate(cv_folds.create_expanding_masks(events.time[end_rows])):
            observed_hops, _, (medians,) = compute_group_quantiles(hop_index[mask], seconds[mask], 0.5)
            median_seconds[cv_fold, observed_hops] = medians

        transitions = estimate_transitions(
            event_locations[start_rows], event_locations[end_rows], seconds, events.node, vocabulary
        )
        origins, destinations, predecessors, depths = search_all_legs(transitions, category_count, max_seconds)
        legs = origins * node_count + destinations
        locations, visit_counts = np.unique(event_locations, return_counts=True)
        return cls(
            category_count=category_count,
            hops=hops,
            median_seconds=median_seconds,
            cv_fold_ends=cv_folds.ends / ticks_per_second,
            typical_hop_seconds=float(np.median(seconds[seconds > 0])),
            locations=locations,
            default_category=find_default_categories(locations, visit_counts, vocabulary),
            is_stop=np.bincount(events.node[~events.masked], minlength=node_count) > 0,
            legs=legs,
            last_hop=find_sorted(hops, predecessors * node_count + destinations),
            parent_leg=np.where(depths > 1, find_sorted(legs, origins * node_count + predecessors), NULL_INDEX),
            depth=depths,
        )

    @property
    def node_count(self) -> int:
        """The number of training nodes."""
        return len(self.default_category)

    def find_hop(self, sources: Int64Array, destinations: Int64Array) -> Int64Array:
        """Return the index of the hop from each of `sources` to its destination, or `NULL_INDEX`."""
        in_vocabulary = (sources < self.node_count) & (destinations < self.node_count)
        return find_sorted(self.hops, np.where(in_vocabulary, sources * self.node_count + destinations, NULL_INDEX))

    def encode_location(self, nodes: Int64Array, categories: Int64Array) -> Int64Array:
        """Return each location's code: `NULL_INDEX` for an unknown node, its default for an unknown category."""
        in_vocabulary = (nodes != NULL_INDEX) & (nodes < self.node_count)
        codes = np.where(categories < self.category_count, nodes * self.category_count + categories, NULL_INDEX)
        default_codes = nodes * self.category_count + self.default_category[nodes * in_vocabulary]
        codes = np.where(find_sorted(self.locations, codes) == NULL_INDEX, default_codes, codes)
        return np.where(in_vocabulary, codes, NULL_INDEX)

    def find_leg(self, locations: Int64Array, destinations: Int64Array) -> Int64Array:
        """Return the index of the leg from each of `locations` to its destination, or `NULL_INDEX`."""
        is_valid = (locations != NULL_INDEX) & (destinations < self.node_count)
        return find_sorted(self.legs, np.where(is_valid, locations * self.node_count + destinations, NULL_INDEX))

    def get_outgoing_legs(self, locations: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the index of the first leg, and the number of legs, from each of `locations`."""
        starts = self.legs.searchsorted(locations * self.node_count)
        return starts, self.legs.searchsorted((locations + 1) * self.node_count) - starts

    def find_next_stop(self, locations: Int64Array) -> Int64Array:
        """Return the stop that is the fewest hops from each of `locations`, or `NULL_INDEX`."""
        origins, destinations = np.divmod(self.legs, self.node_count)
        order = np.lexsort((self.depth, origins))
        order = order[self.is_stop[destinations[order]]]
        shortest_legs = order[mark_run_starts(origins[order])]
        next_stops: Int64Array = append_sentinel_row(destinations[shortest_legs], NULL_INDEX)
        return next_stops[find_sorted(origins[shortest_legs], locations)]

    @cached_property
    def actor_timeout(self) -> FloatArray:
        """For each node, the seconds without an event after which an actor that was last seen there expires."""
        max_hop_seconds = np.zeros(self.node_count)
        np.maximum.at(max_hop_seconds, self.hops // self.node_count, self.median_seconds[-1])
        return max_hop_seconds + MAX_AGE_IN_HOPS * self.typical_hop_seconds

    def expand_legs(self, legs: Int64Array) -> tuple[Int64Array, Int64Array]:
        """Return the concatenated `parent_leg` chains that start at each of `legs`, and each chain's offset."""
        depths = take_with_default(self.depth, legs, 0)
        offsets = np.cumsum(depths) - depths
        chains = np.empty(int(depths.sum()), np.int64)
        write_index = offsets[depths > 0]
        current_legs = legs[depths > 0]
        while len(current_legs):
            chains[write_index] = current_legs
            parents = self.parent_leg[current_legs]
            has_parent = parents != NULL_INDEX
            write_index = write_index[has_parent] + 1
            current_legs = parents[has_parent]
        return chains, offsets


def find_moves(
    events: Events, locations: Int64Array, ticks_per_second: int, max_seconds: float
) -> tuple[Int64Array, Int64Array, FloatArray]:
    """Return the start row, end row and seconds of each change of an actor's location within `max_seconds`."""
    start_rows, end_rows = find_actor_transitions(events)
    seconds = (events.event_time[end_rows] - events.event_time[start_rows]) / ticks_per_second
    is_move = (seconds >= 0) & (seconds <= max_seconds) & (locations[start_rows] != locations[end_rows])
    if not seconds[is_move].any():
        raise InputError("no actor moves between nodes within max_gap in the training split, so there are no routes")
    return start_rows[is_move], end_rows[is_move], seconds[is_move]


def estimate_transitions(
    sources: Int64Array, destinations: Int64Array, seconds: FloatArray, event_nodes: Int64Array, vocabulary: Names
) -> dict[int, list[Transition]]:
    """Aggregate moves between the locations `sources` and `destinations` into frequent transitions, by source."""
    category_count = len(vocabulary.categories)
    location_count = len(vocabulary.nodes) * category_count
    keys, counts, (medians,) = compute_group_quantiles(sources * location_count + destinations, seconds, 0.5)
    sources, destinations = np.divmod(keys, location_count)
    source_index = np.searchsorted(sources, sources)
    probabilities = counts / np.bincount(source_index, counts)[source_index]
    destination_counts = np.bincount(event_nodes)[destinations // category_count]
    keep_mask = (probabilities >= MIN_TRANSITION_PROBABILITY) | (2 * counts > np.maximum(destination_counts, 4))
    columns = [column[keep_mask].tolist() for column in (sources, destinations, probabilities, medians)]
    return dict(groupby(0, zip(*columns, strict=True)))


def search_all_legs(
    transitions: Mapping[int, Sequence[Transition]], category_count: int, max_seconds: float
) -> Int64Array:
    """Return `search_legs` from every source of `transitions`, shaped `[4, legs]` and sorted by leg key."""
    max_count = min(MAX_HOPS, MAX_LEGS // len(transitions))
    legs = [*search_legs(origin, transitions, category_count, max_seconds, max_count) for origin in transitions]
    table = np.array(legs, np.int64).reshape(-1, 4).T
    return table.take(np.lexsort((table[1], table[0])), 1)


def search_legs(
    origin: int,
    transitions: Mapping[int, Sequence[Transition]],
    category_count: int,
    max_seconds: float,
    max_count: int,
) -> Iterator[tuple[int, int, int, int]]:
    """Yield `(origin, node, predecessor, depth)` for the `max_count` most probable paths, by Dijkstra's algorithm."""
    frontier = [(0.0, 0.0, origin, NULL_INDEX, 0)]
    expanded_locations: set[int] = set()
    depths: dict[int, int] = {}
    while frontier and len(depths) < max_count:
        cost, seconds, location, predecessor, depth = heapq.heappop(frontier)
        node = location // category_count
        if predecessor not in (NULL_INDEX, node) and node not in depths:
            depths[node] = depth
            yield origin, node, predecessor, depth
        if location not in expanded_locations and seconds <= max_seconds:
            expanded_locations.add(location)
            next_depth = depths.get(node, 0) + 1
            for _, destination, probability, hop_seconds in transitions.get(location, ()):
                heapq.heappush(
                    frontier, (cost - log(probability), seconds + hop_seconds, destination, node, next_depth)
                )


def find_default_categories(locations: Int64Array, visit_counts: Int64Array, vocabulary: Names) -> Int64Array:
    """Return the category of each node's most visited location, or 0 for a node with none of `locations`."""
    nodes, categories = np.divmod(locations, len(vocabulary.categories))
    order = np.lexsort((-visit_counts, nodes))
    most_visited = order[mark_run_starts(nodes[order])]
    default_categories = np.zeros(len(vocabulary.nodes), np.int64)
    default_categories[nodes[most_visited]] = categories[most_visited]
    return default_categories
