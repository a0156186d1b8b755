"""Parsing of the ids and times that a caller passes to a `Stream`."""

from collections.abc import Iterable

from tinymesh.fold.common.errors import InputError
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.records import Event, Id, normalize_id, to_tuple
from tinymesh.shell.streaming.normalization import EventNormalizer, cache_text_ids
from tinymesh.tasks.io.cells import NULL_TOKENS
from tinymesh.tasks.io.id_matching import create_id_matcher
from tinymesh.tasks.io.parsing import DEFAULT_NODE
from tinymesh.tasks.io.ticks import TimeLike, to_integer_ticks, validate_time_unit


class ArgumentParser:
    """Parses arguments as the training table was parsed. A node id spans `node_column_count` columns."""

    def __init__(self, feature_spec: FeatureSpec, node_column_count: int) -> None:
        vocabulary = feature_spec.vocabulary
        self._spec = feature_spec
        self._node_column_count = node_column_count
        columns = feature_spec.schema.events
        self._actor_column_count = 1 if columns is None else len(to_tuple(columns.actor))
        self._null_actors = NULL_TOKENS if feature_spec.schema.parse_options.parse_null_actors else frozenset()
        self._match_node = cache_text_ids(create_id_matcher(vocabulary.nodes))
        self._match_actor = cache_text_ids(self._parse_actor)
        category_matchers = [
            cache_text_ids(create_id_matcher(labels)) for labels in zip(*vocabulary.categories, strict=True)
        ]
        value_count = len(feature_spec.value_scaler.center)
        self.normalizer = EventNormalizer(value_count, self._match_node, self._match_actor, category_matchers)

    def validate_node(self, node: object) -> None:
        """Raise `InputError` if `node` was omitted although the training table had a node column."""
        if node is DEFAULT_NODE and DEFAULT_NODE not in self._spec.vocabulary.nodes:
            raise InputError("node is required because the model's events have nodes")

    def parse_nodes(self, nodes: Id | Iterable[Id]) -> list[Id]:
        """Return the model's id for each of `nodes`."""
        if isinstance(nodes, str):
            return [str(self._match_node(nodes))]
        if not (raw_nodes := split_ids(nodes, self._node_column_count)):
            raise InputError("nodes must contain at least one node")
        return [str(self._match_node(node)) for node in raw_nodes]

    def parse_subjects(
        self, nodes: Id | Iterable[Id], actor: Id | Iterable[Id] | None
    ) -> tuple[list[Id], list[Id | None]]:
        """Return the node and the actor of each query. A single node or actor is broadcast."""
        subject = self._spec.subject
        if "node" in subject.key_columns:
            self.validate_node(nodes)
        query_nodes = self.parse_nodes(nodes)
        actors: list[Id | None] = [None]
        if actor is not None:
            actors = [self._match_actor(name) for name in split_ids(actor, self._actor_column_count)]
        for actor_id in actors:
            subject.validate_query_actor(actor_id)
        if len(actors) == 1:
            return query_nodes, actors * len(query_nodes)
        if not actors or len(query_nodes) not in (1, len(actors)):
            raise InputError(
                "actor must be one id or one id for each of nodes, or nodes must be one id: "
                f"got {len(actors)} actors and {len(query_nodes)} nodes"
            )
        return query_nodes * (len(actors) // len(query_nodes)), actors

    def parse_time(self, time: TimeLike, latest: Event | None) -> int:
        """Return `time` in ticks. Its unit is validated against the stream's `latest` event."""
        ticks = to_integer_ticks(time, self._spec.schema)
        if latest is not None:
            validate_time_unit(ticks, latest.ingestion_time, self._spec.schema)
        return ticks

    def parse_cutoff(self, cutoff: TimeLike | None, latest: Event | None) -> int:
        """Return `cutoff` in ticks; by default one tick after the stream's `latest` event."""
        if cutoff is not None:
            return self.parse_time(cutoff, latest)
        if latest is None:
            raise InputError("cutoff is required because the stream has no event yet")
        return latest.ingestion_time + 1

    def _parse_actor(self, actor: object) -> str | None:
        actor_id = None if actor is None else normalize_id(actor)
        return None if actor_id in self._null_actors else actor_id


def split_ids(ids: Id | Iterable[Id], column_count: int) -> tuple[object, ...]:
    """Return the ids in `ids`. A flat tuple is one id if ids span several columns."""
    if isinstance(ids, str):
        return (ids,)
    is_one_id = isinstance(ids, tuple) and column_count > 1 and len(ids) > 0 and not isinstance(ids[0], tuple)
    return (ids,) if is_one_id else to_tuple(ids)
