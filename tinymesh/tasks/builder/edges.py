"""A task's edges: supplied by the user, or counted from the actors' moves in training."""

import numpy as np
from attrs import evolve

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.index.columns import Events
from tinymesh.fold.index.event_deltas import find_actor_moves
from tinymesh.fold.records import Id
from tinymesh.fold.relations import Relation
from tinymesh.tasks.io.id_matching import match_reference_ids, parse_id

MAX_LEARNED_IN_DEGREE = 32

type Edges = Relation | list[tuple[Id, Id] | tuple[Id, Id, float]]


def count_actor_moves(events: Events) -> Relation:
    """Return the moves of actors between nodes in `events`, weighted by count, with a limit on each in-degree."""
    origin_rows, destination_rows = find_actor_moves(events)
    weights = np.ones(len(destination_rows))
    moves = Relation.from_codes(events.names.nodes, events.node[origin_rows], events.node[destination_rows], weights)
    return moves.keep_strongest_edges(MAX_LEARNED_IN_DEGREE)


def parse_edges(edges: Edges, events: Events) -> Relation:
    """Return a user's `edges` with their ids matched to the nodes of `events`."""
    relation = edges if isinstance(edges, Relation) else parse_edge_rows(edges)
    relation = evolve(relation, nodes=match_reference_ids(relation.nodes, events.names.nodes))
    if len(relation) and set(relation.nodes).isdisjoint(events.names.nodes):
        raise InputError(
            f"no edge touches a node of the events: one edge has {relation.nodes[0]!r}, "
            f"and one event has {events.names.nodes[0]!r}"
        )
    return relation


def parse_edge_rows(edges: object) -> Relation:
    """Return the relation of a list or array of `edges`. A tuple is refused, since it could be rows or columns."""
    rows = edges.tolist() if isinstance(edges, np.ndarray) else edges
    if not (isinstance(rows, list) and all(isinstance(row, tuple | list) and len(row) in (2, 3) for row in rows)):
        raise InputError(
            "edges must be a list of (source, target) or (source, target, weight) rows, "
            f"got a {type(edges).__name__} of other items; for a table use `read_edges`"
        )
    return Relation.of((parse_id(row[0]) or "", parse_id(row[1]) or "", (*row, 1.0)[2]) for row in rows)
