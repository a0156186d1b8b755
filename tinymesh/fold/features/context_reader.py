"""The `ContextReader` protocol: what a query reads besides its own node, and how that is indexed and encoded."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
from attrs import frozen

from tinymesh.fold.baselines.time_of_day import TimeOfDayNeighbors
from tinymesh.fold.common.array_ops import Float32Array, FloatArray, Int64Array, Mapper, map_serially
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import Family
from tinymesh.fold.config.settings import Settings
from tinymesh.fold.features.candidates import CandidateObservations
from tinymesh.fold.features.feature_spec import FeatureSpec
from tinymesh.fold.features.queries import QueryContext
from tinymesh.fold.features.replay_index import QueryReads, ReplayIndex
from tinymesh.fold.features.status import compute_status
from tinymesh.fold.features.training_split import TrainingSplit
from tinymesh.fold.index.columns import Events
from tinymesh.fold.index.reachability import Reach
from tinymesh.fold.records import Arrival, Cell
from tinymesh.fold.step import Fold
from tinymesh.fold.targets.label_definition import Timeline
from tinymesh.fold.targets.labeled_queries import LabeledQueries

PERMUTATION_SEED = 0


@frozen(eq=False)
class TrainingSamples:
    """`labeled` training queries, with any synthetic `logs` that some of them are about."""

    labeled: LabeledQueries
    logs: tuple[Events, ...] = ()


@frozen(eq=False)
class ContextReader(ABC):
    """The fitted context of an arm of `family`.

    `name` selects the shell's decoder block and stream scorer. A gap's link has an offset of at most
    `max_link_offset` seconds.
    """

    family: Family
    name: ClassVar[str]
    max_link_offset: ClassVar[float] = float("inf")

    # Fitting

    @classmethod
    @abstractmethod
    def fit_split(cls, split: TrainingSplit, family: Family, settings: Settings) -> Self:
        """Fit the reader of the `true` relation to `split`."""

    @abstractmethod
    def create_control(self, relation_name: str, permutation_groups: Int64Array) -> Self:
        """Return this reader for `relation_name`. A permutation keeps nodes within their `permutation_groups`."""

    def get_hop_seconds(self, timeline: Timeline) -> FloatArray:
        """Return the durations of the actor transitions in `timeline` from which hop features are scaled."""
        return np.zeros(0)

    def augment_samples(self, spec: FeatureSpec, split: TrainingSplit, samples: TrainingSamples) -> TrainingSamples:
        """Return `samples` followed by any synthetic ones, which are made from `split` alone."""
        return samples

    def select_trainable_rows(self, spec: FeatureSpec, reads: QueryReads) -> Int64Array:
        """Return the rows of the training `reads` from which batches are drawn."""
        return np.arange(len(reads.queries))

    # Declarations

    @property
    @abstractmethod
    def provides(self) -> frozenset[str]:
        """The feature requirements that the reader meets."""

    @property
    @abstractmethod
    def edge_count(self) -> int:
        """The number of edges that queries read along."""

    @property
    def memory_names(self) -> tuple[str, ...]:
        """The memories whose learned states the decoder reads."""
        return self.family.memories

    @property
    def candidate_count(self) -> int:
        """The number of actors that each query reads."""
        return 0

    @property
    def optional_candidate_count(self) -> int:
        """The number of candidates without any one of which a query still has a forecast."""
        return 0

    @property
    def max_age(self) -> int:
        """The idle ticks after which an actor's state expires; zero if no actor state is stored."""
        return 0

    def get_reach(self) -> Reach:
        """Return the reach relation, or raise `InputError` if the reader has none."""
        raise InputError(f"the {self.family.name} arms read no actors, so they have none to show: use `reads` instead")

    def get_time_of_day(self) -> TimeOfDayNeighbors:
        """Return the training labels by time of day, or raise `InputError` if the reader has none."""
        raise InputError(f"the {self.family.name} arms keep no labels by time of day")

    # Reading

    def validate_actors(self, *, has_actors: bool) -> None:  # noqa: B027
        """Raise `InputError` if the reader needs actors, unless new events `has_actors`."""

    def rescale_ticks(self, factor: int) -> Self:
        """Return this reader for a clock with `factor` times as many ticks per second."""
        return self

    @abstractmethod
    def index_events(self, spec: FeatureSpec, *logs: Events, mapper: Mapper = map_serially) -> ReplayIndex:
        """Index the concatenation of `logs` for the batch path."""

    @abstractmethod
    def create_fold[State](
        self, create_cell: Callable[[str], Cell[State]], is_measured: Callable[[Arrival], bool]
    ) -> Fold[State]:
        """Return the fold that `index_events` equals. `create_cell` returns the cell for a memory's name."""

    @abstractmethod
    def find_hop_edge(self, arrival: Arrival) -> int:
        """Return the reach edge that the actor of `arrival` traversed, or `NULL_INDEX`."""

    @abstractmethod
    def list_candidate_columns(self, spec: FeatureSpec) -> tuple[str, ...]:
        """Return the names of one candidate's input columns."""

    @abstractmethod
    def encode_candidates(
        self, spec: FeatureSpec, query: QueryContext, observations: CandidateObservations | None
    ) -> Float32Array:
        """Return the inputs `[queries, candidates * columns]`, with zeros for an absent candidate."""

    def get_subject_age(self, spec: FeatureSpec, query: QueryContext) -> FloatArray:
        """Return the seconds since the last event of each query's subject, or NaN."""
        return query.age / spec.schema.ticks_per_second

    def assess_queries(
        self, spec: FeatureSpec, query: QueryContext, idle_time: FloatArray
    ) -> tuple[Int64Array, FloatArray]:
        """Return each query's status and the age of its subject. That and `idle_time` are in seconds."""
        age = self.get_subject_age(spec, query)
        return compute_status(spec, query.queries, age, idle_time), age
