"""The reader of the `topology` and `memory` families: the last message along each incoming edge."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Self, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, FloatArray, Int64Array, Mapper, map_serially
from tinymesh.fold.config.arms import Family
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.context_reader import PERMUTATION_SEED, ContextReader, TrainingSamples
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.features.replay_index import MessageIndex, QueryReads, ReplayIndex
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.asof_join import Horizon, Messages, Sequences, partition_queries
from tinymesh.fold.index.columns import Events, Queries
from tinymesh.fold.readers.augmentation import cover_missing_timetable
from tinymesh.fold.records import Arrival, Cell
from tinymesh.fold.relations import Relation
from tinymesh.fold.step import Fold
from tinymesh.fold.targets.asof_context import AsOfContext


@frozen(eq=False)
class NeighborMessages(ContextReader):
    """Reads the weighted mean of the neighbors in `relation`. Only measured events update a node's state."""

    relation: Relation
    name: ClassVar[str] = "neighbor_messages"
    max_link_offset: ClassVar[float] = 1.0

    @classmethod
    @override
    def fit_split(cls, split: TrainingSplit, family: Family, settings: Settings) -> Self:
        return cls(family, split.task.relation)

    @override
    def create_control(self, relation_name: str, permutation_groups: Int64Array) -> Self:
        match relation_name:
            case "node_local":
                return evolve(self, relation=Relation.of([]))
            case "self":
                return evolve(self, relation=self.relation.loops())
            case "reverse":
                return evolve(self, relation=self.relation.reverse())
            case "permuted":
                return evolve(self, relation=self.relation.permuted(PERMUTATION_SEED, permutation_groups))
        return self

    @override
    def augment_samples(self, spec: FeatureSpec, split: TrainingSplit, samples: TrainingSamples) -> TrainingSamples:
        return cover_missing_timetable(spec, samples)

    @property
    @override
    def provides(self) -> frozenset[str]:
        provided = frozenset({"node_baselines", "messages", "daily_cycle"})
        return provided if self.memory_names else provided | {"stateless_messages"}

    @property
    @override
    def edge_count(self) -> int:
        return len(self.relation)

    @override
    def index_events(self, spec: FeatureSpec, *logs: Events, mapper: Mapper = map_serially) -> ReplayIndex:
        return NeighborIndex(spec, logs, mapper, self.relation)

    @override
    def create_fold[State](
        self, create_cell: Callable[[str], Cell[State]], is_measured: Callable[[Arrival], bool]
    ) -> Fold[State]:
        return Fold(evolve(create_cell("node"), accepts=is_measured), self.relation)

    @override
    def find_hop_edge(self, arrival: Arrival) -> int:
        return NULL_INDEX

    @override
    def list_candidate_columns(self, spec: FeatureSpec) -> tuple[str, ...]:
        return ()

    @override
    def encode_candidates(
        self, spec: FeatureSpec, query: QueryContext, observations: CandidateObservations | None
    ) -> Float32Array:
        return np.zeros((len(query.queries), 0), np.float32)


@frozen(eq=False)
class RelationMessages(MessageIndex):
    """The messages along `relation` into each query's `node` within its `horizon`, as positions in `sequences`."""

    relation: Relation
    sequences: Sequences
    node: Int64Array
    horizon: Horizon
    mapper: Mapper

    @override
    def map_messages[Result](self, function: Callable[[Messages], Result]) -> list[Result]:
        def process_chunk(rows: slice) -> Result:
            return function(Messages.from_relation(self.relation, self.sequences, self.node, self.horizon, rows))

        return list(self.mapper(process_chunk, partition_queries(self.relation, self.node)))

    @override
    def compute_depths(self) -> Int64Array:
        return self.sequences.compute_depths()


@frozen(eq=False)
class NeighborIndex(ReplayIndex):
    """The index of `NeighborMessages`."""

    relation: Relation

    @override
    def group_memory_events(self) -> Mapping[str, Sequences]:
        is_measured = ~np.isnan(self.asof_index.measurements[:-1])
        return {"node": Sequences.from_events(self.events, self.events.node, is_measured)}

    @override
    def get_previous_actor_rows(self) -> Int64Array:
        return np.full(len(self.events), NULL_INDEX)

    @override
    def find_hop_edges(self, origin_rows: Int64Array, node: Int64Array) -> Int64Array:
        return np.full(len(node), NULL_INDEX)

    @override
    def read_context(self, queries: Queries, horizon: Horizon, context: AsOfContext) -> QueryReads:
        sequences = self.sequences["node"]
        messages = RelationMessages(self.relation, sequences, queries.node, horizon, self.mapper)
        upstream, message_count = self._average_messages(messages, queries.cutoff)
        positions = sequences.find_latest(queries.node, horizon).astype(np.int32)[:, None]
        _, in_degree = self.relation.get_incoming_edges(queries.node)
        return QueryReads(
            queries=queries,
            horizon=horizon,
            latest_row=context.latest_row,
            actor_features=context.actor_features,
            state_positions=positions,
            state_depths=self.depths["node"][positions],
            upstream=upstream,
            messages=messages,
            events=self.events,
            measurements=self.asof_index.measurements,
            event_inputs=np.zeros((len(self.events) + 1, 0), np.float32),
            incidence_count=int(in_degree.sum()),
            message_count=message_count,
        )

    def _average_messages(self, index: RelationMessages, cutoff: Int64Array) -> tuple[FloatArray, int]:
        """Return `[2, queries]`, the messages' mean measurement and mean age at `cutoff`, and their total count."""
        means = np.empty((2, len(cutoff)))
        time = self.events.time
        measurements = self.asof_index.measurements

        def average_chunk(messages: Messages) -> int:
            event_rows = index.sequences.rows[messages.position]
            age = np.repeat(cutoff[messages.rows], messages.counts) - time[event_rows]
            means[0, messages.rows] = messages.compute_mean(measurements[event_rows])
            means[1, messages.rows] = messages.compute_mean(age)
            return len(event_rows)

        return means, sum(index.map_messages(average_chunk))
