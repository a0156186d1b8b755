"""The `Subject` protocol: whether a query is about a node, an actor, or a pair of both."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, override

import numpy as np
from attrs import evolve, frozen
from rpds import HashTrieMap

from tinymesh.fold.common.array_ops import (
    NULL_INDEX,
    BoolArray,
    Int64Array,
    Mapper,
    append_sentinel_row,
    create_constant_column,
    get_run_bounds,
    map_serially,
    mark_run_starts,
)
from tinymesh.fold.common.errors import InputError
from tinymesh.fold.config.arms import MEMORYLESS, list_family_arms
from tinymesh.fold.evaluation.metrics import Forecast
from tinymesh.fold.index.actor_history import (
    ActorFeatures,
    ActorHistory,
    TransitionHistory,
    TransitionModel,
    create_summary_lookup,
)
from tinymesh.fold.index.asof_join import Horizon
from tinymesh.fold.index.columns import (
    Clock,
    Events,
    LastObservation,
    Names,
    Queries,
    compute_sort_key,
    extend_vocabulary,
    recode_events,
)
from tinymesh.fold.index.event_deltas import clear_out_of_order_actors, split_actor_runs
from tinymesh.fold.index.routes import Routes
from tinymesh.fold.records import Event, Id
from tinymesh.fold.targets.asof_context import AsOfContext, AsOfIndex, ForecastFunction
from tinymesh.fold.targets.label_feedback import (
    ActorFeedback,
    ArrivalFeedback,
    FeedbackTiming,
    LabelFeedback,
    NodeFeedback,
)
from tinymesh.fold.targets.measurements import Measurement

ACTOR_QUERY_CHUNK_SIZE = 100_000


class Subject(ABC):
    """What a query is about.

    `key_columns` are the ids that a query must have. `readers` maps each family of arms to the name of its context
    reader, and `controls` are the relations that run beside a custom arm. `provides` lists the feature requirements
    that the subject meets.
    """

    __slots__ = ()
    key_columns: ClassVar[tuple[str, ...]]
    readers: ClassVar[frozendict[str, str]]
    controls: ClassVar[tuple[str, ...]]
    provides: ClassVar[frozenset[str]]

    @abstractmethod
    def list_arms(self, *, has_actors: bool) -> tuple[str, ...]:
        """Return the labels of the learned arms. `has_actors` says whether any training event has an actor."""

    @abstractmethod
    def validate_task_inputs(self, names: Names, *, has_edges: bool) -> None:
        """Raise `InputError` if events with `names`, or user-supplied edges, do not suit this subject."""

    def validate_training_events(self, events: Events) -> None:  # noqa: B027
        """Raise `InputError` if the training `events` do not suit this subject."""

    @abstractmethod
    def validate_query_actor(self, actor: Id | None) -> None:
        """Raise `InputError` if a streamed query must not name `actor`, or lacks one."""

    def mark_relevant_events(self, events: Events) -> BoolArray:
        """Return a mask of the `events` that enter the fold."""
        return create_constant_column(len(events), np.True_)

    def is_relevant_event(self, event: Event) -> bool:
        """Return `mark_relevant_events` for one `event`."""
        return True

    def prepare_events(self, events: Events) -> Events:
        """Return `events` as the fold applies them."""
        return events

    @abstractmethod
    def index_events(
        self,
        events: Events,
        measurement: Measurement,
        ticks_per_second: int,
        max_age: int,
        mapper: Mapper = map_serially,
    ) -> AsOfIndex:
        """Index `events` for queries about this subject. An actor's state expires after `max_age` idle ticks."""

    @abstractmethod
    def create_default_queries(
        self, events: Events, rows: Int64Array, clock: Clock, vocabulary: Names
    ) -> tuple[Events, Queries]:
        """Return a query one tick after each of `rows`, and `events` with any node names that the queries add."""

    def locate_queries(self, queries: Queries, observation: LastObservation | None, unknown_node: int) -> Queries:
        """Return `queries` at the node and local time that a model receives, given their actors' `observation`."""
        return queries

    def resolve_nodes(self, queries: Queries, observation: LastObservation) -> Int64Array:
        """Return the node to report for each of `queries`, given their actors' `observation`."""
        return queries.node

    def answer_queries(self, queries: Queries, observation: LastObservation, forecast: ForecastFunction) -> Forecast:
        """Return the forecasts of `queries`, with any constraints between them applied."""
        return forecast(queries)

    def create_empty_features(self, queries: Queries) -> ActorFeatures | None:
        """Return the actor features of the empty batch `queries`, which fix their width; None for a node."""
        return None

    @abstractmethod
    def create_feedback(self, timing: FeedbackTiming) -> LabelFeedback:
        """Return the source of the labels to which the intervals of a model with `timing` adapt."""

    def get_routes(self) -> Routes:
        """Return the routes along which actors reach nodes, or raise `InputError` if the subject has none."""
        raise InputError("a board needs a model of arrivals: fit one on `next_arrival(log)`")


@frozen
class NodeSubject(Subject):
    """A node. A query may also name the actor that comes next, if that is known in advance."""

    key_columns: ClassVar[tuple[str, ...]] = ("node",)
    readers: ClassVar[frozendict[str, str]] = frozendict(
        topology="neighbor_messages", memory="neighbor_messages", actor="candidate_actors"
    )
    controls: ClassVar[tuple[str, ...]] = ("reverse", "permuted")
    provides: ClassVar[frozenset[str]] = frozenset({"node_history"})

    @override
    def list_arms(self, *, has_actors: bool) -> tuple[str, ...]:
        return list_family_arms(*self.readers) if has_actors else list_family_arms("topology", "memory")

    @override
    def validate_task_inputs(self, names: Names, *, has_edges: bool) -> None:
        """Accept any events and edges."""

    @override
    def validate_query_actor(self, actor: Id | None) -> None:
        """Accept a query with or without an actor."""

    @override
    def index_events(
        self,
        events: Events,
        measurement: Measurement,
        ticks_per_second: int,
        max_age: int,
        mapper: Mapper = map_serially,
    ) -> AsOfIndex:
        return AsOfIndex(events, measurement, ticks_per_second)

    @override
    def create_default_queries(
        self, events: Events, rows: Int64Array, clock: Clock, vocabulary: Names
    ) -> tuple[Events, Queries]:
        return events, Queries.from_events(events, rows, clock)

    @override
    def create_feedback(self, timing: FeedbackTiming) -> LabelFeedback:
        return NodeFeedback()


@frozen
class AnyActorNodeSubject(NodeSubject):
    """A node whose next event may be by any actor."""

    @override
    def validate_query_actor(self, actor: Id | None) -> None:
        if actor is not None:
            raise InputError(
                f"actor must be None, since a wait is for any actor, got {actor!r}: "
                "to name one, fit a model on `next_arrival`"
            )


@frozen
class NamedActorSubject(Subject):
    """The base of subjects that name an actor. `transitions` summarizes what recent actors did."""

    transitions: TransitionModel
    readers: ClassVar[frozendict[str, str]] = frozendict(actor="named_actor")
    controls: ClassVar[tuple[str, ...]] = (MEMORYLESS,)

    @override
    def list_arms(self, *, has_actors: bool) -> tuple[str, ...]:
        return "actor/true", f"actor/{MEMORYLESS}"

    @override
    def validate_training_events(self, events: Events) -> None:
        if (events.actor == NULL_INDEX).all():
            raise InputError("this target follows actors, but no training event has one: name an actor column")

    @override
    def validate_task_inputs(self, names: Names, *, has_edges: bool) -> None:
        if not names.actors:
            raise InputError("this target follows actors, but no event of log has one: name an actor column")
        if has_edges:
            raise InputError("edges must be None when of='actor', since this target reads no edges")

    @override
    def validate_query_actor(self, actor: Id | None) -> None:
        if actor is None:
            raise InputError("actor is required, since this model forecasts for one actor: name it with actor=")

    @override
    def prepare_events(self, events: Events) -> Events:
        return clear_out_of_order_actors(events)

    @override
    def index_events(
        self,
        events: Events,
        measurement: Measurement,
        ticks_per_second: int,
        max_age: int,
        mapper: Mapper = map_serially,
    ) -> AsOfIndex:
        return ActorAsOfIndex(self.prepare_events(events), measurement, ticks_per_second, self, max_age, mapper)

    @override
    def create_default_queries(
        self, events: Events, rows: Int64Array, clock: Clock, vocabulary: Names
    ) -> tuple[Events, Queries]:
        nodes, _ = extend_vocabulary(events.names.nodes, vocabulary.nodes)
        events = evolve(events, names=evolve(events.names, nodes=nodes))
        return events, evolve(Queries.from_events(events, rows, clock), actor=events.actor[rows])

    @override
    def create_empty_features(self, queries: Queries) -> ActorFeatures:
        codes = np.zeros(0, np.int64)
        observation = LastObservation(codes, codes, np.zeros(0), codes, np.zeros(0))
        lookup = create_summary_lookup(self.transitions, HashTrieMap())
        return self.transitions.compute_actor_features(queries, observation, lookup, 1)


@frozen
class ActorSubject(NamedActorSubject):
    """An actor. A query is at the node and the local time of the actor's last event, and masked events are ignored."""

    key_columns: ClassVar[tuple[str, ...]] = ("actor",)
    provides: ClassVar[frozenset[str]] = frozenset({"actor_timeline", "wide_hops"})

    @override
    def mark_relevant_events(self, events: Events) -> BoolArray:
        return ~events.masked

    @override
    def is_relevant_event(self, event: Event) -> bool:
        return not event.masked

    @override
    def locate_queries(self, queries: Queries, observation: LastObservation | None, unknown_node: int) -> Queries:
        assert observation is not None
        local = queries.local - np.nan_to_num(np.ceil(observation.age) - 1).astype(np.int64)
        node = np.where(observation.node == NULL_INDEX, unknown_node, observation.node)
        return evolve(queries, node=node, local=local)

    @override
    def resolve_nodes(self, queries: Queries, observation: LastObservation) -> Int64Array:
        return observation.node

    @override
    def create_feedback(self, timing: FeedbackTiming) -> LabelFeedback:
        return ActorFeedback(timing)


@frozen(eq=False)
class ActorNodePair(NamedActorSubject):
    """An actor and a node ahead of it on its `routes`, which are None until they are fitted."""

    routes: Routes | None
    key_columns: ClassVar[tuple[str, ...]] = ("actor", "node")
    provides: ClassVar[frozenset[str]] = frozenset({"node_history"})

    @override
    def get_routes(self) -> Routes:
        assert self.routes is not None
        return self.routes

    @override
    def create_feedback(self, timing: FeedbackTiming) -> LabelFeedback:
        return ArrivalFeedback(timing, self.get_routes())

    @override
    def create_default_queries(
        self, events: Events, rows: Int64Array, clock: Clock, vocabulary: Names
    ) -> tuple[Events, Queries]:
        """Query each actor's next stop, or the event's node if the routes have none."""
        events, queries = super().create_default_queries(events, rows, clock, vocabulary)
        routes = self.get_routes()
        recoded_events, _ = recode_events(events, vocabulary)
        next_stop = routes.find_next_stop(
            routes.encode_location(recoded_events.node[rows], recoded_events.category[rows])
        )
        _, event_node_codes = extend_vocabulary(events.names.nodes, vocabulary.nodes)
        stop_node = append_sentinel_row(event_node_codes, NULL_INDEX)[next_stop]
        return events, evolve(queries, node=np.where(next_stop == NULL_INDEX, queries.node, stop_node))

    @override
    def answer_queries(self, queries: Queries, observation: LastObservation, forecast: ForecastFunction) -> Forecast:
        """Also forecast each stop on the way, and take the maximum, so that no node is reached before those stops."""
        query_rows, node = self._list_intermediate_stops(queries, observation)
        trip_key = compute_sort_key(queries.episode, queries.cutoff, queries.actor)
        pair_key = compute_sort_key(trip_key[query_rows], node)
        _, unique_rows, inverse = np.unique(pair_key, return_index=True, return_inverse=True)
        stop_forecast = forecast(evolve(queries[query_rows[unique_rows]], node=node[unique_rows]))[inverse]
        starts, _ = get_run_bounds(mark_run_starts(query_rows))
        result = stop_forecast[starts]
        if len(starts):
            quantiles = stop_forecast.quantiles
            medians = stop_forecast.unconditional_median
            result = evolve(
                result,
                prediction=np.maximum.reduceat(stop_forecast.prediction, starts),
                unconditional_median=None if medians is None else np.maximum.reduceat(medians, starts),
                quantiles=None if quantiles is None else np.maximum.reduceat(quantiles, starts),
            )
        return result[np.argsort(query_rows[starts])]

    def _list_intermediate_stops(self, queries: Queries, observation: LastObservation) -> tuple[Int64Array, Int64Array]:
        """Return (query row, node) pairs: each query's node, followed by the stops that precede it on its route."""
        routes = self.get_routes()
        leg = routes.find_leg(routes.encode_location(observation.node, observation.category), queries.node)
        routed_rows = np.flatnonzero(leg != NULL_INDEX)
        unrouted_rows = np.flatnonzero(leg == NULL_INDEX)
        partial_legs, starts = routes.expand_legs(leg[routed_rows])
        node = routes.legs[partial_legs] % routes.node_count
        query_rows = np.repeat(routed_rows, routes.depth[leg[routed_rows]])
        keep_mask = routes.is_stop[node]
        keep_mask[starts] = True
        return np.append(query_rows[keep_mask], unrouted_rows), np.append(node[keep_mask], queries.node[unrouted_rows])


@frozen(eq=False)
class ActorAsOfIndex(AsOfIndex):
    """An index for queries about a `subject` that names an actor, whose state expires after `max_age` idle ticks."""

    subject: NamedActorSubject
    max_age: int
    mapper: Mapper

    @cached_property
    def history(self) -> ActorHistory:
        """The actors' runs and transitions."""
        runs = split_actor_runs(self.events, self.max_age)
        return ActorHistory(
            self.subject.transitions, self.events, runs, self.max_age, self.ticks_per_second, self.mapper
        )

    @override
    def read_queries(self, queries: Queries, horizon: Horizon) -> AsOfContext:
        observation = self.history.find_last_observations(queries, horizon)
        queries = self.subject.locate_queries(queries, observation, len(self.events.names.nodes))
        actor_features = self.history.compute_actor_features(queries, horizon, observation)
        return AsOfContext(queries, self.find_latest_rows(queries.node, horizon), observation, actor_features)

    @override
    def get_subject_category(self, context: AsOfContext) -> Int64Array:
        assert context.observation is not None
        return context.observation.category

    @override
    def resolve_nodes(self, queries: Queries) -> Int64Array:
        observation = self.history.find_last_observations(queries, Horizon.from_queries(self.events, queries))
        return self.subject.resolve_nodes(queries, observation)

    @override
    def answer_queries(self, queries: Queries, time_resolution: int, forecast: ForecastFunction) -> Forecast:
        def answer_chunk(chunk: Queries) -> Forecast:
            rounded = chunk.round_cutoffs(time_resolution, self.ticks_per_second)
            observation = self.history.find_last_observations(rounded, Horizon.from_queries(self.events, chunk))
            return self.subject.answer_queries(chunk, observation, forecast)

        return Forecast.concatenate_rows(list(map(answer_chunk, queries.iterate_chunks(ACTOR_QUERY_CHUNK_SIZE))))

    @override
    def get_transition_history(self) -> TransitionHistory:
        return self.history.get_transition_history()
