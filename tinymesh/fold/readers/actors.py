"""The readers of the `actor` family: the likeliest next actors at a node, or the one actor that a query names."""

from collections.abc import Callable
from typing import ClassVar, Self, cast, override

import numpy as np
from attrs import evolve, frozen

from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.common.array_ops import NULL_INDEX, Float32Array, FloatArray, Int64Array, Mapper, map_serially
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import Family
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.features.candidates import CANDIDATE_FEATURES, CandidateContext, CandidateObservations
from tinymesh.fold.features.context_reader import PERMUTATION_SEED, ContextReader, TrainingSamples
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.features.registry import stack_columns
from tinymesh.fold.features.replay_index import QueryReads, ReplayIndex
from tinymesh.fold.features.status import compute_status
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.columns import Events
from tinymesh.fold.index.event_deltas import find_actor_transitions
from tinymesh.fold.index.reachability import Reach
from tinymesh.fold.readers.actor_index import ActorIndex
from tinymesh.fold.readers.augmentation import augment_samples, cover_missing_timetable
from tinymesh.fold.records import Arrival, Cell
from tinymesh.fold.relations import sample_permutation
from tinymesh.fold.step import Fold
from tinymesh.fold.targets.actor_targets import ActorTarget
from tinymesh.fold.targets.label_definition import Timeline

MIN_DAYS_FOR_DAILY_CYCLE = 3
"""With fewer training days, the time of day is a trend, which must not be extrapolated."""


@frozen(eq=False)
class ActorReader(ContextReader):
    """The base of readers with a memory for actors, which move along `reach`."""

    reach: Reach
    time_of_day: TimeOfDayNeighbors

    @classmethod
    @override
    def fit_split(cls, split: TrainingSplit, family: Family, settings: Settings) -> Self:
        timeline = split.timeline
        max_age = None if settings.max_age is None else max(round(settings.max_age * timeline.ticks_per_second), 1)
        reach = Reach.learn(timeline.events, split.task.vocabulary, settings.candidates, max_age)
        return cls(family, reach, split.task.label_definition.fit_time_of_day(timeline, split.labeled))

    @override
    def create_control(self, relation_name: str, permutation_groups: Int64Array) -> Self:
        match relation_name:
            case "reverse":
                return evolve(self, reach=self.reach.reverse())
            case "permuted":
                permutation = sample_permutation(permutation_groups, PERMUTATION_SEED)
                return evolve(self, reach=self.reach.relabel_nodes(permutation))
        return self

    @override
    def get_hop_seconds(self, timeline: Timeline) -> FloatArray:
        time = timeline.events.time
        origin_rows, destination_rows = find_actor_transitions(timeline.events)
        return (time[destination_rows] - time[origin_rows]) / timeline.ticks_per_second

    @property
    @override
    def provides(self) -> frozenset[str]:
        has_daily_cycle = len(self.time_of_day.days) >= MIN_DAYS_FOR_DAILY_CYCLE
        return frozenset({"actors", "daily_cycle"} if has_daily_cycle else {"actors"})

    @property
    @override
    def edge_count(self) -> int:
        return len(self.reach)

    @property
    @override
    def candidate_count(self) -> int:
        return self.reach.candidates

    @property
    @override
    def max_age(self) -> int:
        return self.reach.max_age

    @override
    def get_reach(self) -> Reach:
        return self.reach

    @override
    def get_time_of_day(self) -> TimeOfDayNeighbors:
        return self.time_of_day

    @override
    def validate_actors(self, *, has_actors: bool) -> None:
        if not has_actors:
            raise InputError("the model follows actors, but these events have none: name an actor column")

    @override
    def rescale_ticks(self, factor: int) -> Self:
        return evolve(self, reach=self.reach.rescale_ticks(factor))

    @override
    def index_events(self, spec: FeatureSpec, *logs: Events, mapper: Mapper = map_serially) -> ReplayIndex:
        return ActorIndex(spec, logs, mapper, self.reach)

    @override
    def create_fold[State](
        self, create_cell: Callable[[str], Cell[State]], is_measured: Callable[[Arrival], bool]
    ) -> Fold[State]:
        return Fold(create_cell("node"), None, create_cell("actor"), self.reach)

    @override
    def find_hop_edge(self, arrival: Arrival) -> int:
        if arrival.origin is None:
            return NULL_INDEX
        return self.reach.incoming_locations.get(arrival.event.node, {}).get(arrival.origin, NULL_INDEX)

    @override
    def list_candidate_columns(self, spec: FeatureSpec) -> tuple[str, ...]:
        observations = CandidateObservations.create_empty(spec)
        context = CandidateContext.from_observations(spec, QueryContext.create_empty(spec), observations)
        return tuple(CANDIDATE_FEATURES(spec, context))

    @override
    def encode_candidates(
        self, spec: FeatureSpec, query: QueryContext, observations: CandidateObservations | None
    ) -> Float32Array:
        assert observations is not None
        columns = CANDIDATE_FEATURES(spec, CandidateContext.from_observations(spec, query, observations))
        inputs: Float32Array = stack_columns(columns) * observations.is_present[..., None]
        return inputs.reshape(len(query.queries), -1)


@frozen(eq=False)
class CandidateActors(ActorReader):
    """Reads the node's state and the few actors that are likeliest to reach it next."""

    name: ClassVar[str] = "candidate_actors"

    @override
    def augment_samples(self, spec: FeatureSpec, split: TrainingSplit, samples: TrainingSamples) -> TrainingSamples:
        return augment_samples(spec, split, samples)

    @property
    @override
    def provides(self) -> frozenset[str]:
        return super().provides | {"node_baselines", "candidates"}

    @property
    @override
    def optional_candidate_count(self) -> int:
        return self.candidate_count


@frozen(eq=False)
class NamedActor(ActorReader):
    """Reads the state of the one actor that each query names, and not that of its node."""

    name: ClassVar[str] = "named_actor"

    @classmethod
    @override
    def fit_split(cls, split: TrainingSplit, family: Family, settings: Settings) -> Self:
        if settings.candidates != split.task.settings.candidates:
            raise InputError(
                f"the setting candidates={settings.candidates} has no effect, as each query names its actor: omit it"
            )
        return super().fit_split(split, family, evolve(settings, candidates=1))

    @override
    def augment_samples(self, spec: FeatureSpec, split: TrainingSplit, samples: TrainingSamples) -> TrainingSamples:
        return cover_missing_timetable(spec, samples)

    @override
    def select_trainable_rows(self, spec: FeatureSpec, reads: QueryReads) -> Int64Array:
        assert reads.actor_features is not None
        is_trainable = cast(ActorTarget, spec.label_definition).mark_trainable(reads.actor_features)
        return np.flatnonzero(is_trainable) if is_trainable.any() else np.arange(len(is_trainable))

    @property
    @override
    def memory_names(self) -> tuple[str, ...]:
        return ("actor",)

    @override
    def get_subject_age(self, spec: FeatureSpec, query: QueryContext) -> FloatArray:
        return query.get_actor_features().age

    @override
    def assess_queries(
        self, spec: FeatureSpec, query: QueryContext, idle_time: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        actor = query.get_actor_features()
        node_status = compute_status(spec, query.queries, np.zeros(len(actor.age)), idle_time)
        return np.where(actor.status, actor.status, node_status), actor.age
